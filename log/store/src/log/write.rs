//! The end of the open segment: group commit, sealing and resting. One synced write is in flight at a time, and the
//! next fills meanwhile.
//!
//! Every write starts on a fresh block, so a block that holds acknowledged data is never written again. A small commit
//! goes to the journal instead, and any write to the segment starts with all that has gone there.

use std::cell::RefCell;
use std::rc::Rc;

use futures_util::future::LocalBoxFuture;
use futures_util::lock::Mutex;

use super::catalog_store::CatalogStore;
use super::directory::LogDirectory;
use super::queue::WriteQueue;
use super::space::Allocator;
use crate::catalog::{Catalog, Phase};
use crate::format::padded_bytes;
use crate::journal::{Commit, Member, Membership};
use crate::names::Name;
use crate::pending::FinishedWrite;
use crate::{DiskFile, HardState, Journal, WriteError};

pub(super) struct Writer {
    pub directory: Rc<LogDirectory>,
    pub catalog: Rc<CatalogStore>,
    pub queue: Rc<RefCell<WriteQueue>>,
    pub allocator: Rc<Allocator>,
    /// Covers the end of the open segment.
    pub writing: Mutex<()>,
    /// Present while the catalog names a journal.
    pub membership: RefCell<Option<Membership>>,
}

impl Writer {
    pub async fn flush(self: &Rc<Self>) -> Result<(), WriteError> {
        let mark = self.queue.borrow().queued_mark();
        let _writing = self.writing.lock().await;
        self.check()?;
        while self.queue.borrow().synced_mark() < mark {
            if !self.journal_next().await? {
                self.write_next().await?;
            }
        }
        Ok(())
    }

    /// Leaves no backlog unless the log fails, even on a full disk. Needs the `writing` lock.
    pub async fn write_all(&self) -> Result<(), WriteError> {
        let mark = self.queue.borrow().queued_mark();
        self.check()?;
        while self.queue.borrow().synced_mark() < mark {
            self.write_next().await?;
        }
        self.write_backlog().await
    }

    /// Whether the end of the open segment is known, and may be written. Needs the `writing` lock.
    pub fn check(&self) -> Result<(), WriteError> {
        if self.queue.borrow().has_write_in_flight() {
            return Err(self.directory.poison("a write was abandoned before it ended"));
        }
        self.directory.check()
    }

    /// False if the next write must go to the segment.
    async fn journal_next(self: &Rc<Self>) -> Result<bool, WriteError> {
        let options = &self.directory.options;
        let Some(journal) = options.journal.as_ref().filter(|_| self.commit_bytes().is_some()) else {
            return Ok(false);
        };
        // Joining costs a manifest, which an election's empty entry is not worth.
        if self.live_membership().is_none() && self.queue.borrow().next_write_has_data() {
            self.join(journal).await?;
        }
        let Some(membership) = self.live_membership() else { return Ok(false) };
        Ok(journal.commit(membership, self.clone(), options.is_patient).await)
    }

    fn live_membership(&self) -> Option<Membership> {
        self.membership.borrow().clone().filter(|membership| !membership.is_retired())
    }

    async fn join(self: &Rc<Self>, journal: &Journal) -> Result<(), WriteError> {
        self.write_backlog().await?;
        let _keeping = self.catalog.keeping.lock().await;
        let Some(joined) = journal.join(Rc::<Writer>::downgrade(self), &self.directory.path) else { return Ok(()) };
        match self.catalog.commit(|catalog| catalog.journal = Some(joined.link)).await {
            Ok(()) => {
                self.leave_unnamed_journal();
                self.membership.replace(Some(joined));
            }
            Err(WriteError::Full) => joined.leave(),
            Err(error) => return Err(error),
        }
        Ok(())
    }

    /// Follows every durable change that may have taken the journal out of the catalog.
    pub fn leave_unnamed_journal(&self) {
        let named = self.catalog.get().journal;
        if let Some(membership) = self.membership.borrow_mut().take_if(|it| Some(it.link) != named) {
            membership.leave();
        }
    }

    async fn write_next(&self) -> Result<(), WriteError> {
        self.directory.check()?;
        let file = match self.allocator.file_with_room() {
            Some(file) => file,
            None => {
                self.write_backlog().await?;
                self.allocator.make_room_for_next_write().await?
            }
        };
        let (mark, write) = self.queue.borrow_mut().start_write(&self.catalog.get());
        self.write(&*file, write, Some(mark)).await
    }

    async fn write_backlog(&self) -> Result<(), WriteError> {
        if self.queue.borrow().backlog().is_empty() {
            return Ok(());
        }
        let file = self.allocator.open_file().expect("a log with a backlog is not at rest");
        let write = self.queue.borrow_mut().start_backlog_write(&self.catalog.get());
        self.write(&*file, write, None).await
    }

    async fn write(&self, file: &dyn DiskFile, write: FinishedWrite, mark: Option<u64>) -> Result<(), WriteError> {
        let FinishedWrite { parts, header, records } = write;
        self.directory.synced(file.write_synced(header.synced_bytes, parts).await)?;
        let HardState { term, vote, .. } = self.catalog.get().hard_state;
        self.catalog.get_mut().apply(&header, &records);
        self.queue.borrow_mut().finish_write(mark, (term, vote) != (header.hard_state.term, header.hard_state.vote));
        self.allocator.note_written(padded_bytes(header.content_bytes));
        self.membership.borrow().iter().for_each(Membership::note_written_out);
        self.leave_unnamed_journal();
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
                (catalog.phase, catalog.journal) = (Phase::Resting, None);
            })
            .await?;
        self.leave_unnamed_journal();
        self.allocator.note_sealed();
        Ok(())
    }

    pub async fn rest(&self) -> Result<(), WriteError> {
        let _writing = self.writing.lock().await;
        self.write_all().await?;
        let _keeping = self.catalog.keeping.lock().await;
        self.come_to_rest().await
    }

    /// Needs the `writing` and `keeping` locks, and follows [`Writer::write_all`].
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
            .commit(|catalog| {
                (catalog.phase, catalog.hard_state) = (Phase::Resting, hard_state);
                (catalog.spare, catalog.journal) = (None, None);
            })
            .await?;
        self.leave_unnamed_journal();
        self.allocator.let_files_go();
        self.directory.trim(Name::Segment(open), bytes).await?;
        self.directory.delete(spare.map(|spare| Name::Segment(spare.id))).await
    }
}

impl Member for Writer {
    fn commit_bytes(&self) -> Option<usize> {
        let bytes = self.queue.borrow().commit_bytes(&self.catalog.get())?;
        self.allocator.file_with_room().filter(|_| !self.directory.is_stopped()).map(|_| bytes)
    }

    fn start_commit(&self) -> Commit {
        self.queue.borrow_mut().start_commit(&self.catalog.get())
    }

    fn finish_commit(&self, is_synced: bool) {
        self.queue.borrow_mut().finish_commit(is_synced);
    }

    fn write_out(self: Rc<Self>) -> LocalBoxFuture<'static, Result<(), WriteError>> {
        Box::pin(async move {
            let _writing = self.writing.lock().await;
            // It may have left, or even been closed, while this waited.
            if self.membership.borrow().is_none() {
                return match self.directory.check() {
                    Err(WriteError::Closed) => Ok(()),
                    other => other,
                };
            }
            self.check()?;
            self.write_backlog().await?;
            if self.live_membership().is_none() {
                let _keeping = self.catalog.keeping.lock().await;
                self.catalog.commit(|catalog| catalog.journal = None).await?;
                self.leave_unnamed_journal();
            }
            Ok(())
        })
    }
}
