//! A directory or a bucket's prefix with numbered backups of one cluster, which share the chunks that they have in common.
//!
//! Each backup names all of its chunks, so none depends on another.

use std::collections::BTreeMap;
use std::rc::Rc;

use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};
use serde::Serialize;
use weirline_archive::{Listing, ObjectStore};

use super::folder::Folder;
use super::layout::{BACKUPS, EVENTS, LOCKS, Listed, SNAPSHOTS, UNFINISHED, chunk_name, is_prunable, snapshot_name};
use super::lock::Lock;
use super::upload::Upload;
use super::{Backup, Chunk, Cluster, Error, Host, Manifest, Source};
use crate::{GroupId, Snapshot};

const DELETED_AT_ONCE: usize = 32;

pub struct Repository {
    folder: Folder,
}

/// A backup stays if either asks for it. The newest always does.
#[derive(Clone, Copy, Debug, Default)]
pub struct Keep {
    pub newest: u64,
    pub within_ms: u64,
}

#[derive(Debug, Default, Serialize)]
pub struct Pruned {
    pub backups: u64,
    pub bytes: u64,
    pub kept: u64,
}

impl Repository {
    pub fn new(store: Rc<dyn ObjectStore>, host: Rc<dyn Host>, name: &str) -> Repository {
        Repository { folder: Folder { store, host, name: name.into() } }
    }

    /// Takes a backup. A full one uses no chunk of an earlier one.
    pub async fn add(&self, cluster: &impl Cluster, is_full: bool) -> Result<Manifest, Error> {
        let mut lock = Lock::take(&self.folder).await?;
        let outcome =
            super::take(cluster, &*self.folder.host, &mut Upload::new(&self.folder, &mut lock, is_full)).await;
        lock.release().await;
        outcome
    }

    /// Gives each backup to `look`, the oldest first.
    pub async fn visit(&self, mut look: impl FnMut(Result<Manifest, Error>)) -> Result<(), Error> {
        for listed in Listed::all(&self.folder).await? {
            look(listed.read(&self.folder).await);
        }
        Ok(())
    }

    /// The number of the newest backup from which a tenant's topic can be restored.
    pub async fn newest_with(&self, tenant: &str, topic: &str) -> Result<Option<u64>, Error> {
        for listed in Listed::all(&self.folder).await?.into_iter().rev() {
            let manifest = listed.read(&self.folder).await?;
            if manifest.outline.restorable.contains(&(tenant.to_owned(), topic.to_owned())) {
                return Ok(Some(listed.number));
            }
        }
        Ok(None)
    }

    /// The backup with this number, or else the newest.
    pub async fn open(&self, number: Option<u64>) -> Result<Backup, Error> {
        let (folder, all) = (&self.folder, Listed::all(&self.folder).await?);
        let Some(listed) = all.iter().rfind(|listed| number.is_none_or(|number| number == listed.number)) else {
            let wanted = number.map_or_else(|| "backups".to_owned(), |number| format!("backup {number}"));
            return Err(Error::Failed(format!("{} has no {wanted}", folder.name)));
        };
        let (manifest, name) = (listed.read(folder).await?, snapshot_name(listed.id));
        manifest.check_whole().map_err(|cause| Error::Failed(format!("backup {} {cause}", listed.number)))?;
        let snapshot = folder.get(&name).await?;
        let unusable = |cause: String| Error::Failed(format!("{} cannot be used: {cause}", folder.path(&name)));
        match Snapshot::decode(&snapshot) {
            Ok(found) if found.outline.id == listed.id => Ok(Backup { manifest, snapshot }),
            Ok(_) => Err(unusable("it is another backup's".into())),
            Err(error) => Err(unusable(error.to_string())),
        }
    }

    /// Deletes the backups that are not to be kept, and then all that no kept one needs.
    pub async fn prune(&self, keep: Keep) -> Result<Pruned, Error> {
        if self.folder.list(BACKUPS).await?.is_empty() && self.folder.list(EVENTS).await?.is_empty() {
            return Err(Error::Failed(format!("{} has no backups", self.folder.name)));
        }
        let mut lock = Lock::take(&self.folder).await?;
        let outcome = self.prune_under(&mut lock, keep).await;
        lock.release().await;
        outcome
    }

    async fn prune_under(&self, lock: &mut Lock, keep: Keep) -> Result<Pruned, Error> {
        let (folder, mut pruned) = (&self.folder, Pruned::default());
        let mut unused = BTreeMap::<String, u64>::new();
        for within in [BACKUPS, EVENTS, LOCKS, SNAPSHOTS] {
            let Listing { objects, unfinished, .. } = folder.listing(within).await?;
            let named = |(name, bytes): (String, u64)| (format!("{within}/{name}"), bytes);
            let found = objects.into_iter().chain(unfinished.into_iter().map(|name| (name, 0))).map(named);
            unused.extend(found.filter(|(name, _)| is_prunable(name)));
        }
        if unused.remove(UNFINISHED).is_some() {
            match Manifest::decode(&folder.get(UNFINISHED).await?) {
                // Its last write may yet arrive.
                Ok(manifest) if manifest.check_whole().is_ok() => spare(&mut unused, &manifest),
                _ => folder.delete(UNFINISHED).await?,
            }
        }
        let (now_ms, mut unwanted) = (folder.host.wall_ms(), Vec::new());
        for (listed, newer) in Listed::all(folder).await?.into_iter().rev().zip(0..) {
            lock.keep().await?;
            let is_recent = newer < keep.newest.max(1);
            let manifest = match is_recent || keep.within_ms > 0 {
                true => Some(listed.read(folder).await.map_err(|error| error.within("nothing is pruned"))?),
                false => None,
            };
            match manifest.filter(|it| is_recent || it.outline.taken_ms.saturating_add(keep.within_ms) > now_ms) {
                Some(manifest) => {
                    pruned.kept += 1;
                    spare(&mut unused, &manifest);
                }
                None => unwanted.push(listed.name()),
            }
        }
        // No backup has begun since the objects were listed, and none that begins from here on can come to need them.
        lock.check().await?;
        (pruned.backups, pruned.bytes) = (unwanted.len() as u64, unused.values().sum());
        for names in [unwanted, unused.into_keys().collect()] {
            let mut deletions = stream::iter(&names).map(|name| folder.delete(name)).buffer_unordered(DELETED_AT_ONCE);
            while deletions.try_next().await?.is_some() {
                lock.keep().await?;
            }
        }
        Ok(pruned)
    }
}

fn spare(unused: &mut BTreeMap<String, u64>, manifest: &Manifest) {
    unused.remove(&snapshot_name(manifest.outline.id));
    manifest.all_chunks().for_each(|(group, chunk)| _ = unused.remove(&chunk_name(group, chunk)));
}

impl Source for Repository {
    fn name_of(&self, group: GroupId, chunk: &Chunk) -> String {
        self.folder.path(&chunk_name(group, chunk))
    }

    async fn get(&self, group: GroupId, chunk: &Chunk) -> Result<Bytes, Error> {
        self.folder.get(&chunk_name(group, chunk)).await
    }
}
