//! Keeps a node and an offline command from having one log open together. A log that is being written would read as
//! damaged, and repairing it would destroy it.

use std::collections::BTreeSet;
use std::fs::{File, TryLockError};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, bail};
use weirline_io::DirectoryLock;

/// A log is `metadata` or `partitions/NAME` within its data directory.
const DEEPEST_LOG: usize = 2;
/// A killed node's lock lasts until the kernel has finished its writes.
const RELEASE_LIMIT: Duration = Duration::from_secs(2);
const RETRY_PAUSE: Duration = Duration::from_millis(50);

/// Locks the data directory of each log, until the files are dropped. A log that was copied out of one needs no lock.
///
/// It opens the node's lock file for reading, so that looking at a directory changes nothing in it.
pub fn data_directories(logs: &[PathBuf], exclusive: bool) -> anyhow::Result<Vec<File>> {
    let mut lock_files = BTreeSet::new();
    for log in logs {
        let log = log.canonicalize().with_context(|| format!("cannot read {}", log.display()))?;
        let candidates = log.ancestors().skip(1).take(DEEPEST_LOG).map(|above| above.join(DirectoryLock::FILE));
        lock_files.extend(candidates.filter(|file| file.is_file()).take(1));
    }
    lock_files.iter().map(|path| lock(path, exclusive)).collect()
}

fn lock(path: &Path, exclusive: bool) -> anyhow::Result<File> {
    let failed = || format!("cannot lock {}", path.display());
    let file = File::open(path).with_context(failed)?;
    let started = Instant::now();
    loop {
        match if exclusive { file.try_lock() } else { file.try_lock_shared() } {
            Ok(()) => return Ok(file),
            Err(TryLockError::WouldBlock) if started.elapsed() < RELEASE_LIMIT => std::thread::sleep(RETRY_PAUSE),
            Err(TryLockError::WouldBlock) => {
                bail!("{} is in use; stop its node first", path.parent().unwrap_or(path).display())
            }
            Err(TryLockError::Error(error)) => return Err(error).with_context(failed),
        }
    }
}
