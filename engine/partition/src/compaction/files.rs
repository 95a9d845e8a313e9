//! The files that compaction keeps in a replica's directory. Each gets its name only once it is whole and durable.

use std::io;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use weirline_store::{BLOCK_BYTES, Buffer, Disk, DiskFile};

use super::is_held;
use crate::replicas::{Replica, Replicas};

pub(super) const RUN_EXTENSION: &str = ".run";
pub(super) const TABLE_EXTENSION: &str = ".keys";
pub(super) const UNFINISHED_EXTENSION: &str = ".part";
const WRITE_BYTES: usize = 1 << 20;

/// Deletes them all, in the directory of a replica that is no longer held.
pub(crate) async fn remove_all(disk: &dyn Disk, directory: &Path) {
    let is_ours =
        |name: &str| [RUN_EXTENSION, TABLE_EXTENSION, UNFINISHED_EXTENSION].iter().any(|it| name.ends_with(it));
    for entry in disk.list(directory).await.unwrap_or_default().iter().filter(|entry| is_ours(&entry.name)) {
        let _ = disk.remove(&directory.join(&entry.name)).await;
    }
}

/// Where a new file's bytes go. It leaves the disk's reserve alone, unless told otherwise.
pub(super) struct Sink<'a> {
    replicas: &'a Replicas,
    replica: &'a Replica,
    file: Rc<dyn DiskFile>,
    position: u64,
    unwritten: Vec<u8>,
    /// The free space that it leaves.
    spared_bytes: u64,
}

impl Sink<'_> {
    /// For a pass, which is how a full disk gets room again. The logs may use more of the reserve than this.
    pub(super) fn use_reserve(&mut self) {
        self.spared_bytes = self.replicas.core.settings.raft.reserve_bytes / 8 * 5;
    }

    pub(super) async fn push(&mut self, bytes: &[u8]) -> io::Result<()> {
        for part in bytes.chunks(WRITE_BYTES) {
            self.unwritten.extend_from_slice(part);
            if self.unwritten.len() >= WRITE_BYTES {
                self.write(self.unwritten.len() / BLOCK_BYTES * BLOCK_BYTES).await?;
            }
        }
        Ok(())
    }

    async fn write(&mut self, length: usize) -> io::Result<()> {
        let core = &self.replicas.core;
        if !is_held(self.replicas, self.replica) {
            return Err(io::Error::other("its replica has closed"));
        }
        if length == 0 {
            return Ok(());
        }
        let buffer = Buffer::padded(&self.unwritten[..length]).freeze();
        let needed = self.spared_bytes + buffer.len() as u64;
        if core.disk.free_bytes(&self.replica.compaction.directory).await? < needed {
            return Err(io::ErrorKind::StorageFull.into());
        }
        self.file.write(self.position, vec![buffer]).await?;
        self.unwritten.drain(..length);
        self.position += length as u64;
        Ok(())
    }
}

/// Makes a file with what `fill` gives it, under the name that `fill` returns. A failure leaves none.
pub(super) async fn create(
    replicas: &Replicas,
    replica: &Replica,
    fill: impl AsyncFnOnce(&mut Sink<'_>) -> io::Result<String>,
) -> io::Result<PathBuf> {
    let (disk, directory) = (&*replicas.core.disk, &replica.compaction.directory);
    let unfinished = directory.join(format!("{:016x}{UNFINISHED_EXTENSION}", replicas.core.runtime.random()));
    let written: io::Result<PathBuf> = async {
        let file = disk.create(&unfinished).await?;
        let spared_bytes = replicas.core.settings.raft.reserve_bytes;
        let mut sink = Sink { replicas, replica, file, position: 0, unwritten: Vec::new(), spared_bytes };
        let path = directory.join(fill(&mut sink).await?);
        sink.write(sink.unwritten.len()).await?;
        sink.file.sync().await?;
        disk.rename(&unfinished, &path).await?;
        disk.sync_directory(directory).await?;
        Ok(path)
    }
    .await;
    if written.is_err() {
        // One that stays goes when the replica is next opened.
        let _ = disk.remove(&unfinished).await;
    }
    // The replica was deleted meanwhile, and this file may have kept its directory.
    if replicas.core.view.state().topics.has_retired(replica.id, replica.member.incarnation) {
        remove_all(disk, directory).await;
        let _ = disk.remove_directory(directory).await;
        return Err(io::Error::other("its replica has been deleted"));
    }
    written
}
