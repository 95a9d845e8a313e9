//! The real [`Disk`]: direct I/O through io_uring for data, and helper threads for everything else.
//!
//! Invariant: no call here blocks the core.

mod file;
mod probe;
mod ring;

use std::fs::{self, File, OpenOptions};
use std::io;
use std::os::fd::AsFd;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::Path;
use std::rc::Rc;
use std::sync::{Mutex, PoisonError};

use bytes::Bytes;
use weirline_store::{Capabilities, DirectoryEntry, Disk, DiskFile, DiskFuture};

use self::file::RealFile;
use self::ring::Ring;
pub(crate) use self::ring::collect_completions;
use crate::DirectoryLock;
use crate::blocking::FILES;

/// One core's access to the file system.
pub struct RealDisk {
    ring: Rc<Ring>,
}

impl RealDisk {
    /// A disk for this core.
    ///
    /// With a `lock`, the kernel holds it until this disk's last write has ended, also if the process is killed. So a
    /// successor never recovers a log that a dead process's write has yet to reach.
    pub fn new(lock: Option<&DirectoryLock>) -> io::Result<RealDisk> {
        Ok(RealDisk { ring: Ring::new(lock.map(AsFd::as_fd))? })
    }

    fn open_direct<'a>(&'a self, path: &'a Path, create: bool) -> DiskFuture<'a, Rc<dyn DiskFile>> {
        let opened = off_core(path, move |path| {
            let mut options = OpenOptions::new();
            options.read(true).write(true).create(create).truncate(create).mode(0o640);
            options.custom_flags(libc::O_DIRECT).open(path)
        });
        Box::pin(async move { Ok(Rc::new(RealFile::new(self.ring.clone(), opened.await?)) as Rc<dyn DiskFile>) })
    }
}

fn off_core<'a, T: Send + 'static>(
    path: &'a Path,
    call: impl FnOnce(&Path) -> io::Result<T> + Send + 'static,
) -> DiskFuture<'a, T> {
    let path = path.to_owned();
    Box::pin(async move { FILES.run(move || call(&path).map_err(quota_is_full)).await })
}

/// To the log, a spent quota is a full disk.
fn quota_is_full(error: io::Error) -> io::Error {
    match error.kind() {
        io::ErrorKind::QuotaExceeded => io::Error::new(io::ErrorKind::StorageFull, error),
        _ => error,
    }
}

impl Disk for RealDisk {
    fn capabilities(&self) -> Capabilities {
        Capabilities::ALL
    }

    fn capabilities_at<'a>(&'a self, path: &'a Path) -> DiskFuture<'a, Capabilities> {
        off_core(path, probe::capabilities)
    }

    fn create<'a>(&'a self, path: &'a Path) -> DiskFuture<'a, Rc<dyn DiskFile>> {
        self.open_direct(path, true)
    }

    fn open<'a>(&'a self, path: &'a Path) -> DiskFuture<'a, Rc<dyn DiskFile>> {
        self.open_direct(path, false)
    }

    fn map<'a>(&'a self, path: &'a Path) -> DiskFuture<'a, Bytes> {
        off_core(path, |path| {
            // Populated here, so that the core does not stop for a page fault that reads the disk.
            // SAFETY: the caller promises that the file is never written again, and the directory's lock keeps other
            // nodes away from it.
            Ok(Bytes::from_owner(unsafe { memmap2::MmapOptions::new().populate().map(&File::open(path)?) }?))
        })
    }

    fn rename<'a>(&'a self, from: &'a Path, to: &'a Path) -> DiskFuture<'a, ()> {
        let to = to.to_owned();
        off_core(from, |from| fs::rename(from, to))
    }

    fn remove<'a>(&'a self, path: &'a Path) -> DiskFuture<'a, ()> {
        off_core(path, |path| fs::remove_file(path))
    }

    fn create_directory<'a>(&'a self, path: &'a Path) -> DiskFuture<'a, ()> {
        off_core(path, create_directory)
    }

    fn remove_directory<'a>(&'a self, path: &'a Path) -> DiskFuture<'a, ()> {
        off_core(path, |path| fs::remove_dir(path))
    }

    fn list<'a>(&'a self, path: &'a Path) -> DiskFuture<'a, Vec<DirectoryEntry>> {
        off_core(path, |path| {
            let mut entries = Vec::new();
            for entry in fs::read_dir(path)? {
                let entry = entry?;
                let metadata = match fs::metadata(entry.path()) {
                    Err(error) if error.kind() == io::ErrorKind::NotFound => continue,
                    result => result?,
                };
                let name = entry.file_name().to_string_lossy().into_owned();
                entries.push(DirectoryEntry { name, is_directory: metadata.is_dir(), bytes: metadata.len() });
            }
            entries.sort();
            Ok(entries)
        })
    }

    fn sync_directory<'a>(&'a self, path: &'a Path) -> DiskFuture<'a, ()> {
        off_core(path, |path| File::open(path)?.sync_all())
    }

    fn free_bytes<'a>(&'a self, path: &'a Path) -> DiskFuture<'a, u64> {
        off_core(path, probe::free_bytes)
    }
}

/// Makes a directory and its parents so that they survive a power cut. This blocks.
pub(crate) fn create_directory(path: &Path) -> io::Result<()> {
    /// Keeps a thread from relying on a parent that another has made and not yet synced.
    static PARENTS: Mutex<()> = Mutex::new(());

    let path = std::path::absolute(path)?;
    {
        let _alone = PARENTS.lock().unwrap_or_else(PoisonError::into_inner);
        let missing: Vec<_> = path.ancestors().skip(1).take_while(|parent| !parent.exists()).collect();
        missing.into_iter().rev().try_for_each(create_and_sync)?;
    }
    create_and_sync(&path)
}

fn create_and_sync(path: &Path) -> io::Result<()> {
    fs::DirBuilder::new().recursive(true).mode(0o750).create(path)?;
    match path.parent().map(File::open) {
        Some(Ok(parent)) => parent.sync_all(),
        // A parent that we may not read is the operator's, who also made the directory inside it.
        Some(Err(error)) if error.kind() != io::ErrorKind::PermissionDenied => Err(error),
        _ => Ok(()),
    }
}
