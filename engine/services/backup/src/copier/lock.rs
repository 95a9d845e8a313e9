//! Only one command at a time writes to a place where backups are kept.
//!
//! Each writes an object of its own and then looks for others. It deletes those that are old or whose process is over,
//! and gives way to any other. A holder that finds its object gone stops, so safety rests on no clock.

use weirline_record::time::format_rfc3339;

use super::folder::Folder;
use super::layout::{LOCKS, is_id};
use super::{Error, Every};

const RENEWAL_MS: u64 = 60_000;
const STALE_MS: u64 = 10 * RENEWAL_MS;

pub(super) struct Lock {
    folder: Folder,
    /// The end of each name that it has had.
    owner: String,
    name: String,
    renewals: Every,
}

/// The time and the process in the name of a lock.
pub(super) fn parse(name: &str) -> Option<(u64, &str)> {
    let (time_ms, owner) = name.strip_prefix(LOCKS)?.strip_prefix('/')?.split_once('-')?;
    let (id, process) = owner.split_once('-')?;
    Some((time_ms.parse().ok()?, process)).filter(|_| is_id(id))
}

impl Lock {
    pub async fn take(folder: &Folder) -> Result<Lock, Error> {
        let host = &*folder.host;
        let owner = format!("{:016x}-{}", host.random(), host.name());
        let name = format!("{LOCKS}/{}-{owner}", host.wall_ms());
        let lock = Lock { folder: folder.clone(), owner, name, renewals: Every::new(RENEWAL_MS, host) };
        folder.put(&lock.name, lock.owner.clone().into()).await?;
        if let Err(error) = lock.outlast_others().await {
            lock.release().await;
            return Err(error);
        }
        Ok(lock)
    }

    /// It looks again after each deletion, because the holder may just have renewed.
    async fn outlast_others(&self) -> Result<(), Error> {
        let (folder, host) = (&self.folder, &self.folder.host);
        loop {
            let names = folder.list(LOCKS).await?;
            let mut others = names.iter().filter(|(name, _)| *name != self.name);
            let Some((name, (time_ms, process))) = others.find_map(|(name, _)| Some((name, parse(name)?))) else {
                return Ok(());
            };
            if host.wall_ms().abs_diff(time_ms) < STALE_MS && process != host.name() && !host.has_ended(process) {
                return Err(Error::Failed(format!(
                    "{} is in use by process {process}, as of {}; if that has ended, wait {} minutes or delete {}",
                    folder.name,
                    format_rfc3339(time_ms),
                    STALE_MS / 60_000,
                    folder.path(name),
                )));
            }
            folder.delete(name).await?;
        }
    }

    /// Succeeds only if no other command has written since the lock was taken.
    pub async fn check(&self) -> Result<(), Error> {
        let is_there = self.folder.list(LOCKS).await?.iter().any(|(name, _)| *name == self.name);
        #[cfg(feature = "planted-faults")]
        let is_there = is_there || crate::planted::SKIP_LOCK_CHECK.get();
        match is_there {
            true => Ok(()),
            false => Err(Error::Failed(format!("another command has taken {} over; try again", self.folder.name))),
        }
    }

    /// To be called often.
    pub async fn keep(&mut self) -> Result<(), Error> {
        if self.renewals.is_due(&*self.folder.host) {
            let newer = format!("{LOCKS}/{}-{}", self.folder.host.wall_ms(), self.owner);
            self.folder.put(&newer, self.owner.clone().into()).await?;
            self.check().await?;
            self.folder.delete(&std::mem::replace(&mut self.name, newer)).await?;
        }
        Ok(())
    }

    /// What it fails to delete grows stale.
    pub async fn release(self) {
        for (name, _) in self.folder.list(LOCKS).await.unwrap_or_default() {
            if name.ends_with(&self.owner) {
                let _ = self.folder.delete(&name).await;
            }
        }
    }
}
