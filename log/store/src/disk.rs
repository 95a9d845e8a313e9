//! The disk, as the log sees it. The real back end and the simulated one both pass [`crate::conformance`].
//!
//! Nothing is durable until it is synced: a file's content and size by [`DiskFile::sync`] or
//! [`DiskFile::write_synced`], and its name by [`Disk::sync_directory`]. A full disk is
//! [`io::ErrorKind::StorageFull`], and a missing path is [`io::ErrorKind::NotFound`].

use std::io;
use std::path::Path;
use std::rc::Rc;

use bytes::Bytes;
use futures_util::future::LocalBoxFuture;

/// The unit of writing: every write starts and ends on a multiple of it.
pub const BLOCK_BYTES: usize = 4096;

/// The most parts that one write is given.
pub const MAX_WRITE_BUFFERS: usize = 1024;

/// An operation in progress. It need not start before it is first polled.
pub type DiskFuture<'a, T> = LocalBoxFuture<'a, io::Result<T>>;

/// Refuses a write unless its position, and each part's address and length, are multiples of [`BLOCK_BYTES`].
pub fn check_whole_blocks(position: u64, parts: &[Bytes]) -> io::Result<()> {
    let is_whole = |part: &Bytes| part.is_empty() || (part.as_ptr().addr() | part.len()).is_multiple_of(BLOCK_BYTES);
    if position.is_multiple_of(BLOCK_BYTES as u64) && parts.len() <= MAX_WRITE_BUFFERS && parts.iter().all(is_whole) {
        return Ok(());
    }
    Err(io::Error::new(io::ErrorKind::InvalidInput, "a direct write must be in whole blocks"))
}

/// What a back end can do. The conformance kit checks what it can observe of each.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Capabilities {
    /// Synced data survives a loss of power.
    pub durable: bool,
    /// Reads and writes bypass the page cache.
    pub direct: bool,
    /// [`DiskFile::allocate`] takes the space, so that a write into it cannot find the disk full.
    pub allocates: bool,
    /// [`Disk::free_bytes`] tells the truth.
    pub reports_free_space: bool,
}

impl Capabilities {
    pub const ALL: Capabilities =
        Capabilities { durable: true, direct: true, allocates: true, reports_free_space: true };
    pub const NONE: Capabilities =
        Capabilities { durable: false, direct: false, allocates: false, reports_free_space: false };

    /// Refuses a back end that lacks something in `needed`, and names it. Meant for start-up.
    pub fn require(self, needed: Capabilities) -> Result<(), String> {
        let missing = [
            (needed.durable && !self.durable, "keep synced data through a loss of power"),
            (needed.direct && !self.direct, "bypass the page cache"),
            (needed.allocates && !self.allocates, "allocate space ahead"),
            (needed.reports_free_space && !self.reports_free_space, "report its free space"),
        ];
        match missing.iter().find(|(is_missing, _)| *is_missing) {
            Some((_, ability)) => Err(format!("this storage back end cannot {ability}")),
            None => Ok(()),
        }
    }
}

/// One name in a directory.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct DirectoryEntry {
    pub name: String,
    pub is_directory: bool,
    /// A file's size. It means nothing for a directory.
    pub bytes: u64,
}

/// A file system, used from one core.
pub trait Disk {
    /// What it can do at best.
    fn capabilities(&self) -> Capabilities;
    /// What it can do in the directory `path`, whose file system may offer less.
    fn capabilities_at<'a>(&'a self, _path: &'a Path) -> DiskFuture<'a, Capabilities> {
        Box::pin(std::future::ready(Ok(self.capabilities())))
    }
    /// Makes an empty file, or empties the one that is there, and opens it to read and write.
    fn create<'a>(&'a self, path: &'a Path) -> DiskFuture<'a, Rc<dyn DiskFile>>;
    /// Opens an existing file to read and write.
    fn open<'a>(&'a self, path: &'a Path) -> DiskFuture<'a, Rc<dyn DiskFile>>;
    /// The whole of a file that will not be written again. The bytes outlive its removal.
    fn map<'a>(&'a self, path: &'a Path) -> DiskFuture<'a, Bytes>;
    /// Renames a file within its directory, replacing `to` atomically.
    fn rename<'a>(&'a self, from: &'a Path, to: &'a Path) -> DiskFuture<'a, ()>;
    /// Removes a file. Open handles go on working.
    fn remove<'a>(&'a self, path: &'a Path) -> DiskFuture<'a, ()>;
    /// Makes a directory and its missing parents, all durably. It may exist already.
    fn create_directory<'a>(&'a self, path: &'a Path) -> DiskFuture<'a, ()>;
    /// Removes an empty directory.
    fn remove_directory<'a>(&'a self, path: &'a Path) -> DiskFuture<'a, ()>;
    /// A directory's content, sorted by name.
    fn list<'a>(&'a self, path: &'a Path) -> DiskFuture<'a, Vec<DirectoryEntry>>;
    /// Makes earlier creations, renames and removals in this directory durable.
    fn sync_directory<'a>(&'a self, path: &'a Path) -> DiskFuture<'a, ()>;
    /// The bytes that can still be allocated on the file system that holds the directory `path`.
    fn free_bytes<'a>(&'a self, path: &'a Path) -> DiskFuture<'a, u64>;
}

/// An open file. Dropping it closes it. Several operations may be in progress at once.
pub trait DiskFile {
    fn size(&self) -> DiskFuture<'_, u64>;
    /// Reads at any position and length; the back end aligns. The result is short only at the end of the file.
    fn read(&self, position: u64, length: usize) -> DiskFuture<'_, Bytes>;
    /// Writes all of `parts`, one after another, as one vectored write, growing the file if need be. They must pass
    /// [`check_whole_blocks`]. If the future is dropped, they are kept for as long as the device may read them.
    fn write(&self, position: u64, parts: Vec<Bytes>) -> DiskFuture<'_, ()>;
    /// As [`DiskFile::write`], and these bytes are durable when it ends. Other writes may still not be.
    fn write_synced(&self, position: u64, parts: Vec<Bytes>) -> DiskFuture<'_, ()>;
    /// Makes the file's size, and every write that has ended, durable.
    fn sync(&self) -> DiskFuture<'_, ()>;
    /// Grows the file to at least `size` bytes and takes the space. New bytes read as zeros.
    fn allocate(&self, size: u64) -> DiskFuture<'_, ()>;
    /// Sets the file's size, and frees the space beyond it.
    fn truncate(&self, size: u64) -> DiskFuture<'_, ()>;
}
