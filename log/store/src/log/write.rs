//! The end of the open segment: group commit, sealing and resting. One synced write is in flight at a time, and the
//! next fills meanwhile.
//!
//! Every write starts on a fresh block, so a block that holds acknowledged data is never written again.

use std::cell::RefCell;
use std::rc::Rc;

use futures_util::lock::Mutex;

use super::catalog_store::CatalogStore;
use super::directory::LogDirectory;
use super::queue::WriteQueue;
use super::space::Allocator;
use crate::catalog::{Catalog, Phase};
use crate::names::Name;
use crate::pending::FinishedWrite;
use crate::{DiskFile, HardState, WriteError};

pub(super) struct Writer {
    pub directory: Rc<LogDirectory>,
    pub catalog: Rc<CatalogStore>,
    pub queue: Rc<RefCell<WriteQueue>>,
    pub allocator: Rc<Allocator>,
    /// Covers the end of the open segment.
    pub writing: Mutex<()>,
}

impl Writer {
    pub async fn flush(&self) -> Result<(), WriteError> {
        let mark = self.queue.borrow().queued_mark();
        let _writing = self.writing.lock().await;
        self.write_through(mark).await
    }

    /// Needs the `writing` lock.
    pub async fn write_all(&self) -> Result<(), WriteError> {
        let mark = self.queue.borrow().queued_mark();
        self.write_through(mark).await
    }

    /// Whether the end of the open segment is known, and may be written. Needs the `writing` lock.
    pub fn check(&self) -> Result<(), WriteError> {
        if self.queue.borrow().has_write_in_flight() {
            return Err(self.directory.poison("a write was abandoned before it ended"));
        }
        self.directory.check()
    }

    async fn write_through(&self, mark: u64) -> Result<(), WriteError> {
        self.check()?;
        while self.queue.borrow().synced_mark() < mark {
            let file = self.allocator.make_room_for_next_write().await?;
            self.write_next(file).await?;
        }
        Ok(())
    }

    async fn write_next(&self, file: Rc<dyn DiskFile>) -> Result<(), WriteError> {
        let (mark, FinishedWrite { parts, header, records }) = self.queue.borrow_mut().start_write(&self.catalog.get());
        self.directory.synced(file.write_synced(header.synced_bytes, parts).await)?;
        let HardState { term, vote, .. } = self.catalog.get().hard_state;
        self.catalog.get_mut().apply(&header, &records);
        let changed_vote = (term, vote) != (header.hard_state.term, header.hard_state.vote);
        let bytes = self.queue.borrow_mut().finish_write(mark, changed_vote);
        self.allocator.note_written(bytes);
        Ok(())
    }

    pub async fn roll_if(&self, is_due: impl Fn(&Catalog) -> bool) -> Result<(), WriteError> {
        let _writing = self.writing.lock().await;
        match self.write_all().await {
            Ok(()) | Err(WriteError::Full) => {}
            Err(error) => return Err(error),
        }
        if !is_due(&self.catalog.get()) || self.allocator.roll_into_spare() {
            return Ok(());
        }
        let _keeping = self.catalog.keeping.lock().await;
        if self.allocator.roll_into_spare() {
            return Ok(());
        }
        let next = self.catalog.new_segment();
        self.catalog
            .commit(|catalog| {
                catalog.roll(next, 0);
                catalog.phase = Phase::Resting;
            })
            .await?;
        self.allocator.note_sealed();
        Ok(())
    }

    pub async fn rest(&self) -> Result<(), WriteError> {
        let _writing = self.writing.lock().await;
        self.write_all().await?;
        let _keeping = self.catalog.keeping.lock().await;
        self.come_to_rest().await
    }

    /// Needs the `writing` and `keeping` locks.
    pub async fn come_to_rest(&self) -> Result<(), WriteError> {
        let (hard_state, spare, open, bytes) = {
            let catalog = self.catalog.get();
            let hard_state = self.queue.borrow().written_hard_state().unwrap_or(catalog.hard_state);
            if catalog.phase == Phase::Resting && hard_state == catalog.hard_state {
                return Ok(());
            }
            (hard_state, catalog.spare, catalog.open().id, catalog.open().bytes)
        };
        self.catalog
            .commit(|catalog| (catalog.phase, catalog.spare, catalog.hard_state) = (Phase::Resting, None, hard_state))
            .await?;
        self.allocator.let_files_go();
        self.directory.trim(Name::Segment(open), bytes).await?;
        self.directory.delete(spare.map(|spare| Name::Segment(spare.id))).await
    }
}
