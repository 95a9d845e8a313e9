//! The simulated device behind the [`Disk`] traits, for one boot.

use std::cell::RefMut;
use std::io;
use std::path::Path;
use std::rc::Rc;

use bytes::Bytes;

use super::tree::{self, not_found};
use super::{Device, Operation, SimDisk};
use crate::format::BLOCK;
use crate::scan::EIO;
use crate::{Capabilities, DirectoryEntry, Disk, DiskFile, DiskFuture, check_whole_blocks};

#[derive(Clone)]
pub(super) struct Handle {
    pub device: SimDisk,
    pub boot: u64,
}

fn power_lost() -> io::Error {
    io::Error::other("the simulated disk lost power")
}

impl Handle {
    /// Waits out the latency, and gives the device unless it has crashed.
    async fn look(&self, operation: Operation) -> io::Result<RefMut<'_, Device>> {
        let latency = self.device.0.borrow().latency.clone();
        if let Some(latency) = latency {
            latency(operation).await;
        }
        let device = self.device.0.borrow_mut();
        if device.boot == self.boot { Ok(device) } else { Err(power_lost()) }
    }

    /// As `look`, for an operation that changes something and so is a point to crash at.
    async fn change(&self, operation: Operation) -> io::Result<RefMut<'_, Device>> {
        let mut device = self.look(operation).await?;
        if device.operations_left == Some(0) {
            device.crash();
            return Err(power_lost());
        }
        device.operations_left = device.operations_left.map(|left| left - 1);
        device.counts.operations += 1;
        device.counts.syncs += u64::from(operation == Operation::Sync);
        Ok(device)
    }

    fn opened(&self, device: &mut Device, content: tree::File) -> Rc<dyn DiskFile> {
        device.counts.open_files += 1;
        Rc::new(SimFile { handle: self.clone(), content })
    }
}

impl Disk for Handle {
    fn capabilities(&self) -> Capabilities {
        Capabilities::ALL
    }

    fn create<'a>(&'a self, path: &'a Path) -> DiskFuture<'a, Rc<dyn DiskFile>> {
        Box::pin(async move {
            let mut device = self.change(Operation::Metadata).await?;
            let (directory, name) = device.tree.parent(path)?;
            let content = directory.current.get(&name).cloned().unwrap_or_default();
            content.borrow_mut().resize(0);
            directory.change(vec![(name, Some(content.clone()))]);
            Ok(self.opened(&mut device, content))
        })
    }

    fn open<'a>(&'a self, path: &'a Path) -> DiskFuture<'a, Rc<dyn DiskFile>> {
        Box::pin(async move {
            let mut device = self.look(Operation::Metadata).await?;
            let content = device.tree.file(path)?;
            Ok(self.opened(&mut device, content))
        })
    }

    fn map<'a>(&'a self, path: &'a Path) -> DiskFuture<'a, Bytes> {
        Box::pin(async move {
            let content = self.look(Operation::Metadata).await?.tree.file(path)?;
            Ok(content.borrow().read(0, usize::MAX).into())
        })
    }

    fn rename<'a>(&'a self, from: &'a Path, to: &'a Path) -> DiskFuture<'a, ()> {
        Box::pin(async move {
            let mut device = self.change(Operation::Metadata).await?;
            if from.parent() != to.parent() {
                return Err(io::ErrorKind::CrossesDevices.into());
            }
            let (content, new_name) = (device.tree.file(from)?, device.tree.parent(to)?.1);
            let (directory, old_name) = device.tree.parent(from)?;
            directory.change(vec![(old_name, None), (new_name, Some(content))]);
            Ok(())
        })
    }

    fn remove<'a>(&'a self, path: &'a Path) -> DiskFuture<'a, ()> {
        Box::pin(async move {
            let mut device = self.change(Operation::Metadata).await?;
            let (directory, name) = device.tree.parent(path)?;
            if !directory.current.contains_key(&name) {
                return Err(not_found(path));
            }
            directory.change(vec![(name, None)]);
            Ok(())
        })
    }

    fn create_directory<'a>(&'a self, path: &'a Path) -> DiskFuture<'a, ()> {
        Box::pin(async move { self.change(Operation::Sync).await.map(|mut device| device.tree.create_directory(path)) })
    }

    fn remove_directory<'a>(&'a self, path: &'a Path) -> DiskFuture<'a, ()> {
        Box::pin(async move { self.change(Operation::Metadata).await?.tree.remove_directory(path) })
    }

    fn list<'a>(&'a self, path: &'a Path) -> DiskFuture<'a, Vec<DirectoryEntry>> {
        Box::pin(async move { self.look(Operation::Metadata).await?.tree.list(path) })
    }

    fn sync_directory<'a>(&'a self, path: &'a Path) -> DiskFuture<'a, ()> {
        Box::pin(async move { self.change(Operation::Sync).await?.tree.sync_directory(path) })
    }

    fn free_bytes<'a>(&'a self, _: &'a Path) -> DiskFuture<'a, u64> {
        Box::pin(async move { Ok(self.look(Operation::Metadata).await?.free_bytes()) })
    }
}

struct SimFile {
    handle: Handle,
    content: tree::File,
}

impl Drop for SimFile {
    fn drop(&mut self) {
        self.handle.device.0.borrow_mut().counts.open_files -= 1;
    }
}

impl SimFile {
    fn check_room(&self, device: &Device, size: u64) -> io::Result<()> {
        let growth = size.saturating_sub(self.content.borrow().size());
        if growth > 0 && growth > device.free_bytes() { Err(io::ErrorKind::StorageFull.into()) } else { Ok(()) }
    }

    /// Makes an unsynced write, and says where it landed.
    async fn start_write(&self, position: u64, parts: &[Bytes]) -> io::Result<u64> {
        check_whole_blocks(position, parts)?;
        let bytes: usize = parts.iter().map(|part| part.len()).sum();
        let device = &mut *self.handle.change(Operation::Write { bytes }).await?;
        device.counts.writes += 1;
        self.check_room(device, position + bytes as u64)?;
        let mut content = self.content.borrow_mut();
        let places = content.size().saturating_sub(bytes as u64) / BLOCK;
        let strays = places > 0 && device.strikes(device.faults.misdirected_write);
        let position = if strays { device.random.u64(..=places) * BLOCK } else { position };
        content.write(position, parts.iter().map(|part| &part[..]), false);
        if device.strikes(device.faults.failed_write) {
            content.lose_unsynced(&mut device.random);
            return Err(io::Error::from_raw_os_error(EIO));
        }
        Ok(position)
    }

    async fn start_sync(&self) -> io::Result<()> {
        let device = &mut *self.handle.change(Operation::Sync).await?;
        if device.strikes(device.faults.failed_sync) {
            self.content.borrow_mut().lose_unsynced(&mut device.random);
            return Err(io::Error::from_raw_os_error(EIO));
        }
        Ok(())
    }
}

impl DiskFile for SimFile {
    fn size(&self) -> DiskFuture<'_, u64> {
        Box::pin(async move { self.handle.look(Operation::Metadata).await.map(|_| self.content.borrow().size()) })
    }

    fn read(&self, position: u64, length: usize) -> DiskFuture<'_, Bytes> {
        Box::pin(async move {
            let mut device = self.handle.look(Operation::Read { bytes: length }).await?;
            let content = self.content.borrow();
            let bytes = content.read(position, length);
            device.counts.read_bytes += bytes.len() as u64;
            let blocks = position / BLOCK..(position + bytes.len() as u64).div_ceil(BLOCK);
            match content.unreadable {
                Some(block) if blocks.contains(&block) => Err(io::Error::from_raw_os_error(EIO)),
                _ => Ok(bytes.into()),
            }
        })
    }

    fn write(&self, position: u64, parts: Vec<Bytes>) -> DiskFuture<'_, ()> {
        Box::pin(async move { self.start_write(position, &parts).await.map(drop) })
    }

    fn write_synced(&self, position: u64, parts: Vec<Bytes>) -> DiskFuture<'_, ()> {
        Box::pin(async move {
            let position = self.start_write(position, &parts).await?;
            self.start_sync().await?;
            self.content.borrow_mut().write(position, parts.iter().map(|part| &part[..]), true);
            Ok(())
        })
    }

    fn sync(&self) -> DiskFuture<'_, ()> {
        Box::pin(async move { self.start_sync().await.map(|()| self.content.borrow_mut().sync()) })
    }

    fn allocate(&self, size: u64) -> DiskFuture<'_, ()> {
        Box::pin(async move {
            let device = self.handle.change(Operation::Metadata).await?;
            self.check_room(&device, size)?;
            let mut content = self.content.borrow_mut();
            if size > content.size() {
                content.resize(size);
            }
            Ok(())
        })
    }

    fn truncate(&self, size: u64) -> DiskFuture<'_, ()> {
        Box::pin(async move {
            self.handle.change(Operation::Metadata).await.map(|_| self.content.borrow_mut().resize(size))
        })
    }
}
