//! An object store, as the logic sees it: a directory, S3, or the simulator's.

use std::io;
use std::ops::Range;

use bytes::Bytes;
use futures_util::future::LocalBoxFuture;

/// An operation in progress. One that fails, or that is dropped, may still take effect at any later time.
pub type StoreFuture<T> = LocalBoxFuture<'static, io::Result<T>>;

/// What lies directly in a folder, by names without the folder's. Each list is sorted.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Listing {
    /// With the size of each.
    pub objects: Vec<(String, u64)>,
    pub folders: Vec<String>,
    /// What writes have left that are under way or were interrupted: an object's name, `#` and a number. They can only
    /// be deleted.
    pub unfinished: Vec<String>,
}

/// A name is parts joined by `/`. A folder exists while something is in it, and the outermost is named `""`.
pub trait ObjectStore {
    /// Makes or replaces an object, whole and durably.
    fn put(&self, name: &str, bytes: Bytes) -> StoreFuture<()>;
    /// An object, or a `range` that begins within it and is cut at its end. One that is missing is
    /// [`io::ErrorKind::NotFound`].
    fn get(&self, name: &str, range: Option<Range<u64>>) -> StoreFuture<Bytes>;
    fn list(&self, folder: &str) -> StoreFuture<Listing>;
    /// It is no error if there is no such object.
    fn delete(&self, name: &str) -> StoreFuture<()>;
}
