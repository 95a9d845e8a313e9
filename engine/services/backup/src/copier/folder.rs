//! A directory or a bucket's prefix. An operation that fails is tried again, and its error names the object.

use std::io;
use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;
use weirline_archive::{Listing, ObjectStore};

use super::{Error, Host};
use crate::parts::is_intact;

const PAUSES: [Duration; 2] = [Duration::from_millis(500), Duration::from_secs(2)];
const READS: u32 = 3;

#[derive(Clone)]
pub(super) struct Folder {
    pub store: Rc<dyn ObjectStore>,
    pub host: Rc<dyn Host>,
    /// For a person to read.
    pub name: Rc<str>,
}

impl Folder {
    pub fn path(&self, name: &str) -> String {
        format!("{}/{name}", self.name.trim_end_matches('/'))
    }

    /// It is read back, because later backups build on it unseen.
    pub async fn put(&self, name: &str, bytes: Bytes) -> Result<(), Error> {
        let put = async || {
            self.store.put(name, bytes.clone()).await?;
            match self.store.get(name, None).await {
                Ok(kept) if kept == bytes => Ok(()),
                Ok(_) => Err(io::Error::other("the store gives other bytes back")),
                Err(error) => Err(io::Error::other(format!("it cannot be read back: {error}"))),
            }
        };
        self.attempt(put).await.map_err(|error| self.failure("write", name, &error))
    }

    /// A part of a backup. It is read again if it is damaged, and in the end given as it is.
    pub async fn get(&self, name: &str) -> Result<Bytes, Error> {
        let mut reads = 0;
        loop {
            let read = self.attempt(async || self.store.get(name, None).await).await;
            let bytes = read.map_err(|error| self.failure("read", name, &error))?;
            reads += 1;
            if reads == READS || is_intact(&bytes) {
                return Ok(bytes);
            }
        }
    }

    /// The objects in `folder`, by their whole names, with their sizes.
    pub async fn list(&self, folder: &str) -> Result<Vec<(String, u64)>, Error> {
        let objects = self.listing(folder).await?.objects;
        Ok(objects.into_iter().map(|(name, bytes)| (format!("{folder}/{name}"), bytes)).collect())
    }

    /// The names are without the folder's.
    pub async fn listing(&self, folder: &str) -> Result<Listing, Error> {
        self.attempt(async || self.store.list(folder).await).await.map_err(|error| self.failure("list", folder, &error))
    }

    pub async fn delete(&self, name: &str) -> Result<(), Error> {
        self.attempt(async || self.store.delete(name).await).await.map_err(|error| self.failure("delete", name, &error))
    }

    async fn attempt<T>(&self, operation: impl AsyncFn() -> io::Result<T>) -> io::Result<T> {
        use io::ErrorKind::{NotFound, PermissionDenied};
        for pause in PAUSES {
            match operation().await {
                Err(error) if !matches!(error.kind(), NotFound | PermissionDenied) => self.host.sleep(pause).await,
                outcome => return outcome,
            }
        }
        operation().await
    }

    fn failure(&self, verb: &str, name: &str, error: &io::Error) -> Error {
        Error::Failed(format!("cannot {verb} {}: {error}", self.path(name)))
    }
}
