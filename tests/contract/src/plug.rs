//! Any disk, behind a plug that the kit can pull, and with fewer capabilities if a case asks for that.

use std::cell::{Cell, RefCell};
use std::io;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use bytes::Bytes;
use weirline_store::{Capabilities, DirectoryEntry, Disk, DiskFile, DiskFuture};

#[derive(Default)]
pub(crate) struct Plug {
    /// Every operation below these paths fails.
    pub dead: RefCell<Vec<PathBuf>>,
    /// Operations that have reached the disk and not yet ended.
    pub in_flight: Cell<usize>,
    pub claims: Cell<Option<Capabilities>>,
}

struct InFlight<'a>(&'a Plug);

impl Drop for InFlight<'_> {
    fn drop(&mut self) {
        self.0.in_flight.update(|count| count - 1);
    }
}

impl Plug {
    fn enter(&self, path: &Path) -> io::Result<InFlight<'_>> {
        if self.dead.borrow().iter().any(|dead| path.starts_with(dead)) {
            return Err(io::Error::other("the device is gone"));
        }
        self.in_flight.update(|count| count + 1);
        Ok(InFlight(self))
    }

    fn pass<'a, T: 'a>(&'a self, path: &'a Path, start: impl FnOnce() -> DiskFuture<'a, T> + 'a) -> DiskFuture<'a, T> {
        Box::pin(async move {
            let _in_flight = self.enter(path)?;
            start().await
        })
    }
}

pub(crate) struct Plugged {
    pub disk: Rc<dyn Disk>,
    pub plug: Rc<Plug>,
}

impl Plugged {
    fn file<'a>(
        &'a self,
        path: &'a Path,
        opened: DiskFuture<'a, Rc<dyn DiskFile>>,
    ) -> DiskFuture<'a, Rc<dyn DiskFile>> {
        Box::pin(async move {
            Ok(Rc::new(PluggedFile { file: opened.await?, path: path.to_owned(), plug: self.plug.clone() }) as _)
        })
    }
}

impl Disk for Plugged {
    fn capabilities(&self) -> Capabilities {
        self.plug.claims.get().unwrap_or(self.disk.capabilities())
    }

    fn capabilities_at<'a>(&'a self, path: &'a Path) -> DiskFuture<'a, Capabilities> {
        Box::pin(async move { Ok(self.plug.claims.get().unwrap_or(self.disk.capabilities_at(path).await?)) })
    }

    fn create<'a>(&'a self, path: &'a Path) -> DiskFuture<'a, Rc<dyn DiskFile>> {
        self.file(path, self.plug.pass(path, || self.disk.create(path)))
    }

    fn open<'a>(&'a self, path: &'a Path) -> DiskFuture<'a, Rc<dyn DiskFile>> {
        self.file(path, self.plug.pass(path, || self.disk.open(path)))
    }

    fn map<'a>(&'a self, path: &'a Path) -> DiskFuture<'a, Bytes> {
        self.plug.pass(path, || self.disk.map(path))
    }

    fn rename<'a>(&'a self, from: &'a Path, to: &'a Path) -> DiskFuture<'a, ()> {
        self.plug.pass(from, || self.disk.rename(from, to))
    }

    fn remove<'a>(&'a self, path: &'a Path) -> DiskFuture<'a, ()> {
        self.plug.pass(path, || self.disk.remove(path))
    }

    fn create_directory<'a>(&'a self, path: &'a Path) -> DiskFuture<'a, ()> {
        self.plug.pass(path, || self.disk.create_directory(path))
    }

    fn remove_directory<'a>(&'a self, path: &'a Path) -> DiskFuture<'a, ()> {
        self.plug.pass(path, || self.disk.remove_directory(path))
    }

    fn list<'a>(&'a self, path: &'a Path) -> DiskFuture<'a, Vec<DirectoryEntry>> {
        self.plug.pass(path, || self.disk.list(path))
    }

    fn sync_directory<'a>(&'a self, path: &'a Path) -> DiskFuture<'a, ()> {
        self.plug.pass(path, || self.disk.sync_directory(path))
    }

    fn free_bytes<'a>(&'a self, path: &'a Path) -> DiskFuture<'a, u64> {
        self.plug.pass(path, || self.disk.free_bytes(path))
    }
}

struct PluggedFile {
    file: Rc<dyn DiskFile>,
    path: PathBuf,
    plug: Rc<Plug>,
}

impl PluggedFile {
    fn pass_write(&self, position: u64, parts: Vec<Bytes>, synced: bool) -> DiskFuture<'_, ()> {
        Box::pin(async move {
            match self.plug.enter(&self.path) {
                Ok(_in_flight) if synced => self.file.write_synced(position, parts).await,
                Ok(_in_flight) => self.file.write(position, parts).await,
                Err(error) => Err(error),
            }
        })
    }
}

impl DiskFile for PluggedFile {
    fn size(&self) -> DiskFuture<'_, u64> {
        self.plug.pass(&self.path, || self.file.size())
    }

    fn read(&self, position: u64, length: usize) -> DiskFuture<'_, Bytes> {
        self.plug.pass(&self.path, move || self.file.read(position, length))
    }

    fn write(&self, position: u64, parts: Vec<Bytes>) -> DiskFuture<'_, ()> {
        self.pass_write(position, parts, false)
    }

    fn write_synced(&self, position: u64, parts: Vec<Bytes>) -> DiskFuture<'_, ()> {
        self.pass_write(position, parts, true)
    }

    fn sync(&self) -> DiskFuture<'_, ()> {
        self.plug.pass(&self.path, || self.file.sync())
    }

    fn allocate(&self, size: u64) -> DiskFuture<'_, ()> {
        self.plug.pass(&self.path, move || self.file.allocate(size))
    }

    fn truncate(&self, size: u64) -> DiskFuture<'_, ()> {
        self.plug.pass(&self.path, move || self.file.truncate(size))
    }
}
