//! The work that writes need not wait for: the manifest, checkpoints, indexes and retention.
//!
//! A file is durable before a manifest names it, and is deleted only after a manifest has stopped naming it.

use std::rc::Rc;

use bytes::Bytes;
use weirline_record::Offset;

use super::{Log, State};
use crate::catalog::{Catalog, StoredCheckpoint};
use crate::error::optional;
use crate::format::VERSION;
use crate::names::Name;
use crate::{Checkpoint, Tip, WriteError, files, manifest};

impl State {
    /// A checkpoint waits for its entries: after a crash it must not describe a log that is not there.
    fn has_checkpoint_to_store(&self) -> bool {
        let needed = |next: &Checkpoint| next.index.min(self.history.tip().index);
        self.next_checkpoint.as_ref().is_some_and(|next| needed(next) <= self.synced_index())
    }

    fn has_segments_to_index(&self) -> bool {
        self.catalog.sealed().iter().rev().any(|segment| segment.points.is_some())
    }
}

impl Log {
    pub fn needs_upkeep(&self) -> bool {
        let state = self.state();
        state.stopped.is_none()
            && !state.upkeep_waits
            && (self.should_grow()
                || self.should_prepare_spare()
                || state.has_checkpoint_to_store()
                || state.has_segments_to_index())
    }

    /// Allocates ahead, prepares the next segment, and stores indexes and the checkpoint. A flush does for itself
    /// whatever it needs of this, at the price of waiting.
    pub async fn upkeep(&self) -> Result<(), WriteError> {
        let _keeping = self.0.keeping.lock().await;
        self.state().check()?;
        // Each part runs even if an earlier one found the disk full: sealing frees space, and a checkpoint lets
        // retention free more.
        let results = [self.allocate_ahead().await, self.finish_sealed().await, self.store_checkpoint().await];
        self.state_mut().upkeep_waits = results[1..].contains(&Err(WriteError::Full));
        self.state().check()?;
        results.into_iter().collect()
    }

    /// Writes a manifest with `change`, and then makes the change in memory. Writes may end meanwhile, so `change` runs
    /// twice and must not depend on them. Needs the `keeping` lock.
    pub(super) async fn commit(&self, change: impl Fn(&mut Catalog)) -> Result<(), WriteError> {
        let (encoded, first) = {
            let state = &mut *self.state_mut();
            state.check()?;
            state.catalog.generation += 1;
            let mut next = state.catalog.clone();
            change(&mut next);
            (manifest::encode(&next), state.first_manifest)
        };
        let abandoned = PoisonUnlessEnded(self);
        let result = manifest::write(self.disk(), &self.0.directory, encoded, first).await;
        std::mem::forget(abandoned);
        self.acquired(result)?;
        change(&mut self.state_mut().catalog);
        Ok(())
    }

    /// Deletes files that no manifest names. The next opening deletes any that a crash brings back.
    pub(super) async fn delete(&self, names: impl IntoIterator<Item = Name>) -> Result<(), WriteError> {
        for name in names {
            if let Name::Segment(id) = name {
                self.0.options.pool.forget(self.0.key, |cached| cached == id);
                self.acquired(optional(self.disk().remove(&self.path(Name::Index(id))).await))?;
            }
            self.acquired(optional(self.disk().remove(&self.path(name)).await))?;
        }
        Ok(())
    }

    /// Records newly sealed segments, gives back their unused space, and moves their indexes to files.
    pub(super) async fn finish_sealed(&self) -> Result<(), WriteError> {
        let sealed: Vec<_> =
            self.state().catalog.sealed().iter().filter(|segment| segment.points.is_some()).cloned().collect();
        if sealed.is_empty() {
            return Ok(());
        }
        self.commit(|_| {}).await?;
        for segment in sealed {
            self.trim(Name::Segment(segment.id), segment.bytes).await?;
            let Some(points) = segment.points else { continue };
            let index = vec![points.to_file(segment.salt, segment.bytes)];
            self.acquired(files::replace(self.disk(), &self.path(Name::Index(segment.id)), index).await)?;
            self.0.options.pool.forget(self.0.key, |cached| cached == segment.id);
            let catalog = &mut self.state_mut().catalog;
            if let Some(at) = catalog.find(segment.id) {
                catalog.segments[at].points.take_if(|current| Rc::ptr_eq(current, &points));
            }
        }
        Ok(())
    }

    /// Gives back the space of a file beyond `bytes`.
    pub(super) async fn trim(&self, name: Name, bytes: u64) -> Result<(), WriteError> {
        if let Some(file) = self.acquired(optional(self.disk().open(&self.path(name)).await))?
            && self.acquired(file.size().await)? > bytes
        {
            self.acquired(file.truncate(bytes).await)?;
            self.synced(file.sync().await)?;
        }
        Ok(())
    }

    /// The index of the durable checkpoint; 0 if there is none.
    pub fn checkpoint_index(&self) -> u64 {
        self.state().catalog.checkpoint.map_or(0, |stored| stored.index)
    }

    /// Whether a checkpoint at `applied` would cover a sealed segment that none covers yet, or replace a damaged one.
    pub fn wants_checkpoint(&self, applied: u64) -> bool {
        let state = self.state();
        let covered = state.next_checkpoint.as_ref().map_or(self.checkpoint_index(), |next| next.index);
        let segments = &state.catalog.segments;
        let next_seal = segments.get(segments.partition_point(|segment| segment.start.index <= covered));
        let replaces = state.checkpoint_damage.is_some() && state.next_checkpoint.is_none() && applied >= covered;
        replaces || next_seal.is_some_and(|next| next.start.index <= applied)
    }

    /// Hands over the caller's state after the entry at `index`. Upkeep stores it once that entry is synced. One that
    /// is older than the durable checkpoint is ignored.
    pub fn checkpoint(&self, index: u64, state: Bytes) {
        if index >= self.checkpoint_index() {
            let mut log = self.state_mut();
            log.next_checkpoint = Some(Checkpoint { index, state });
            log.upkeep_waits = false;
        }
    }

    /// Needs the `keeping` lock.
    pub(super) async fn store_checkpoint(&self) -> Result<(), WriteError> {
        let next = Some(self.state()).filter(|state| state.has_checkpoint_to_store());
        let Some(checkpoint) = next.and_then(|state| state.next_checkpoint.clone()) else { return Ok(()) };
        let old = self.replace_checkpoint(&checkpoint, |_| {}).await?;
        let is_stored = |next: &mut Checkpoint| next.index < checkpoint.index || *next == checkpoint;
        self.state_mut().next_checkpoint.take_if(is_stored);
        self.delete(old).await
    }

    /// Stores a checkpoint, and makes `change` in the same manifest. Returns the old one's file, to be deleted.
    /// Needs the `keeping` lock.
    pub(super) async fn replace_checkpoint(
        &self,
        checkpoint: &Checkpoint,
        change: impl Fn(&mut Catalog),
    ) -> Result<Option<Name>, WriteError> {
        self.state().check()?;
        let old = self.state().catalog.checkpoint;
        let stored = StoredCheckpoint { generation: self.state().catalog.generation + 1, index: checkpoint.index };
        let copy = || files::frame(VERSION, &[&checkpoint.index.to_le_bytes(), &checkpoint.state]);
        let path = self.path(Name::Checkpoint(stored.generation));
        self.acquired(files::replace(self.disk(), &path, vec![copy(), copy()]).await)?;
        self.commit(|catalog| {
            change(catalog);
            catalog.checkpoint = Some(stored);
        })
        .await?;
        self.state_mut().checkpoint_damage = None;
        Ok(old.map(|old| Name::Checkpoint(old.generation)))
    }

    /// Deletes the sealed segments whose events all lie below `offset`, as far as the checkpoint covers them.
    pub async fn drop_before(&self, offset: Offset) -> Result<(), WriteError> {
        self.drop_while(|end| end.offset <= offset).await
    }

    /// Deletes the sealed segments with no entry after `index`, as far as the checkpoint covers them.
    pub async fn drop_through(&self, index: u64) -> Result<(), WriteError> {
        self.drop_while(|end| end.index <= index).await
    }

    async fn drop_while(&self, is_wanted: impl Fn(Tip) -> bool) -> Result<(), WriteError> {
        let _keeping = self.0.keeping.lock().await;
        self.drop_covered(&is_wanted).await?;
        // The checkpoint comes second because on a full disk it needs the space that the first round freed.
        if self.state().has_checkpoint_to_store() {
            self.store_checkpoint().await?;
            self.drop_covered(&is_wanted).await?;
        }
        Ok(())
    }

    async fn drop_covered(&self, is_wanted: impl Fn(Tip) -> bool) -> Result<(), WriteError> {
        let names: Vec<Name> = {
            let state = self.state();
            state.check()?;
            // Until a damaged checkpoint is replaced, the entries are all that can rebuild it.
            let checkpointed = if state.checkpoint_damage.is_some() { 0 } else { self.checkpoint_index() };
            let covered = checkpointed.min(state.synced_index());
            let pairs = state.catalog.segments.windows(2);
            let gone = pairs.take_while(|pair| pair[1].start.index <= covered && is_wanted(pair[1].start));
            gone.map(|pair| Name::Segment(pair[0].id)).collect()
        };
        if names.is_empty() {
            return Ok(());
        }
        self.commit(|catalog| {
            catalog.segments.drain(..names.len());
            catalog.history.forget_before(catalog.base().index);
        })
        .await?;
        let base = self.base();
        self.state_mut().history.forget_before(base.index);
        self.delete(names).await?;
        self.state_mut().upkeep_waits = false;
        self.look_at_free_space().await.map(drop)
    }
}

/// A manifest write that is dropped midway may still reach the disk, after a later one.
struct PoisonUnlessEnded<'a>(&'a Log);

impl Drop for PoisonUnlessEnded<'_> {
    fn drop(&mut self) {
        self.0.poison("a manifest write was abandoned before it ended");
    }
}
