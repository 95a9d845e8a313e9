//! Changes to a log as a whole: sealing on demand, resting, resetting, closing and deleting. Each is one manifest.

use std::io;
use std::path::Path;

use bytes::Bytes;

use super::Log;
use crate::catalog::{Catalog, Phase, Spare};
use crate::error::optional;
use crate::history::History;
use crate::names::{MANIFESTS, Name, SegmentId};
use crate::{Checkpoint, Disk, HardState, OpenError, Tip, WriteError, files, manifest};

impl Log {
    /// Seals the open segment if it holds synced entries, so that retention can drop them. It takes no space.
    pub async fn roll(&self) -> Result<(), WriteError> {
        self.roll_if(|catalog| catalog.history.tip().index > catalog.open().start.index).await
    }

    pub(super) async fn roll_if(&self, is_due: impl Fn(&Catalog) -> bool) -> Result<(), WriteError> {
        let _writing = self.0.writing.lock().await;
        match self.write_through(self.queued_mark()).await {
            Ok(()) | Err(WriteError::Full) => {}
            Err(error) => return Err(error),
        }
        if !is_due(&self.state().catalog) || self.state_mut().roll_into_spare() {
            return Ok(());
        }
        let _keeping = self.0.keeping.lock().await;
        if self.state_mut().roll_into_spare() {
            return Ok(());
        }
        let next = self.state_mut().new_segment();
        self.commit(|catalog| {
            catalog.roll(next, 0);
            catalog.phase = Phase::Resting;
        })
        .await?;
        let mut state = self.state_mut();
        (state.open_file, state.upkeep_waits) = (None, false);
        Ok(())
    }

    /// Flushes, leaves the mark of a clean close, and gives back the descriptors and the space allocated ahead. The log
    /// stays usable: its next write costs a few more syncs. Meant for a log that has been idle for a while.
    pub async fn rest(&self) -> Result<(), WriteError> {
        let _writing = self.0.writing.lock().await;
        self.write_through(self.queued_mark()).await?;
        let _keeping = self.0.keeping.lock().await;
        self.come_to_rest().await
    }

    /// Needs both locks.
    async fn come_to_rest(&self) -> Result<(), WriteError> {
        let (hard_state, spare, open, bytes) = {
            let state = self.state();
            let catalog = &state.catalog;
            let hard_state = match state.pending.is_empty() {
                true => {
                    HardState { commit: state.hard_state.commit.min(state.history.tip().index), ..state.hard_state }
                }
                false => catalog.hard_state,
            };
            if catalog.phase == Phase::Resting && hard_state == catalog.hard_state {
                return Ok(());
            }
            (hard_state, catalog.spare, catalog.open().id, catalog.open().bytes)
        };
        self.commit(|catalog| (catalog.phase, catalog.spare, catalog.hard_state) = (Phase::Resting, None, hard_state))
            .await?;
        self.let_files_go();
        self.trim(Name::Segment(open), bytes).await?;
        self.delete(spare.map(|spare| Name::Segment(spare.id))).await
    }

    fn let_files_go(&self) {
        let mut state = self.state_mut();
        (state.open_file, state.spare_file, state.recent_bytes) = (None, None, 0);
        self.0.options.pool.forget(self.0.key, |_| true);
    }

    /// Replaces the whole log with a snapshot taken at `start`. See [`Log::reset_with`].
    pub async fn reset(&self, start: Tip, state: Bytes) -> Result<(), WriteError> {
        self.reset_with(start, Checkpoint { index: start.index, state }).await
    }

    /// Drops every entry, starts the log after `start`, and stores the checkpoint and the current hard state, all at
    /// once. The checkpoint may be ahead of `start`. Entries that are appended before it ends are dropped too.
    pub async fn reset_with(&self, start: Tip, checkpoint: Checkpoint) -> Result<(), WriteError> {
        let _writing = self.0.writing.lock().await;
        self.write_through(0).await?;
        let _keeping = self.0.keeping.lock().await;
        let (first, old, hard_state) = {
            let mut state = self.state_mut();
            let catalog = &state.catalog;
            let ids = catalog.segments.iter().map(|segment| segment.id).chain(catalog.spare.map(|spare| spare.id));
            let old: Vec<Name> = ids.map(Name::Segment).collect();
            let hard_state = HardState { commit: state.hard_state.commit.min(start.index), ..state.hard_state };
            (state.new_segment(), old, hard_state)
        };
        let stored = self
            .replace_checkpoint(&checkpoint, |catalog| {
                let Catalog { generation, doubt, truncations, .. } = *catalog;
                let truncations = truncations + 1;
                *catalog = Catalog { generation, doubt, truncations, hard_state, ..Catalog::new(start, first) };
            })
            .await?;
        self.let_files_go();
        {
            let state = &mut *self.state_mut();
            state.history = History::starting_at(start);
            state.next_checkpoint = None;
            state.unsynced.clear();
            state.pending.clear();
            state.synced_mark = state.queued_mark;
        }
        // A term or a vote that was set meanwhile still has to be written.
        let latest = std::mem::replace(&mut self.state_mut().hard_state, hard_state);
        self.set_hard_state(latest);
        self.delete(old.into_iter().chain(stored)).await
    }

    /// Forgets the doubt, once the caller has settled it with its peers or has told the operator.
    pub async fn settle_doubt(&self) -> Result<(), WriteError> {
        let _keeping = self.0.keeping.lock().await;
        if self.doubt().is_none() {
            return Ok(());
        }
        self.commit(|catalog| catalog.doubt = None).await
    }

    /// Flushes, and leaves a mark so that nothing is doubtful at the next opening. Reads go on working.
    pub async fn close(&self) -> Result<(), WriteError> {
        let _writing = self.0.writing.lock().await;
        let flushed = self.write_through(self.queued_mark()).await;
        let _keeping = self.0.keeping.lock().await;
        let rested = self.come_to_rest().await;
        // Neither is needed for a clean close, so a full disk may prevent them.
        let _ = (self.finish_sealed().await, self.store_checkpoint().await);
        self.let_files_go();
        let mut state = self.state_mut();
        let unharmed = state.check();
        state.stopped.get_or_insert(WriteError::Closed);
        flushed.and(rested).and(unharmed)
    }

    /// Closes the log, whatever state it is in, and deletes its directory.
    pub async fn destroy(&self) -> io::Result<()> {
        self.state_mut().stopped.get_or_insert(WriteError::Closed);
        let _surveying = self.0.surveying.lock().await;
        let _writing = self.0.writing.lock().await;
        let _keeping = self.0.keeping.lock().await;
        self.let_files_go();
        Log::remove(self.disk(), &self.0.directory).await
    }

    /// Deletes a log that is not open, and its directory. A crash leaves either the whole log or none.
    pub async fn remove(disk: &dyn Disk, directory: &Path) -> io::Result<()> {
        if !clear(disk, directory).await? {
            return Ok(());
        }
        match disk.remove_directory(directory).await {
            // Files that are not the log's are left to their owner.
            Err(error) if error.kind() == io::ErrorKind::DirectoryNotEmpty => Ok(()),
            Err(error) => Err(error),
            Ok(()) => disk.sync_directory(files::parent(directory)).await,
        }
    }
}

/// Marks a log as destroyed and deletes its files, the manifests last. False if there is no such directory.
pub(super) async fn clear(disk: &dyn Disk, directory: &Path) -> io::Result<bool> {
    let Some(entries) = optional(disk.list(directory).await)? else { return Ok(false) };
    match manifest::read(disk, directory).await {
        Ok(Some(stored)) => {
            let mut tombstone =
                Catalog::new(Tip::default(), Spare { id: SegmentId { number: 0, revision: 0 }, salt: 0 });
            (tombstone.generation, tombstone.phase) = (stored.catalog.generation + 1, Phase::Destroyed);
            manifest::write(disk, directory, manifest::encode(&tombstone), stored.behind.unwrap_or(0)).await?;
        }
        Ok(None) => {}
        Err(OpenError::Io(error)) => return Err(error),
        Err(other) => return Err(io::Error::other(other)),
    }
    let is_data = |name: &str| Name::parse(name).is_some() || Name::is_temporary(name);
    let (data, other): (Vec<_>, Vec<_>) = entries.into_iter().map(|entry| entry.name).partition(|name| is_data(name));
    let manifests: Vec<_> = other.into_iter().filter(|name| MANIFESTS.contains(&name.as_str())).collect();
    for names in [data, manifests].into_iter().filter(|names| !names.is_empty()) {
        for name in names {
            disk.remove(&directory.join(name)).await?;
        }
        disk.sync_directory(directory).await?;
    }
    Ok(true)
}
