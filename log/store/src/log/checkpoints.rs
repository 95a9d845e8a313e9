//! The caller's checkpoint: the durable one, and the next, which waits until its entries are synced.

use std::cell::RefCell;
use std::rc::Rc;

use super::catalog_store::CatalogStore;
use super::directory::LogDirectory;
use super::queue::WriteQueue;
use crate::catalog::{Catalog, StoredCheckpoint};
use crate::format::VERSION;
use crate::names::Name;
use crate::{Checkpoint, Damage, OpenError, WriteError, files, inspect};

pub(super) struct Checkpoints {
    directory: Rc<LogDirectory>,
    catalog: Rc<CatalogStore>,
    queue: Rc<RefCell<WriteQueue>>,
    next: RefCell<Option<Checkpoint>>,
    damage: RefCell<Option<Damage>>,
}

impl Checkpoints {
    pub fn new(directory: Rc<LogDirectory>, catalog: Rc<CatalogStore>, queue: Rc<RefCell<WriteQueue>>) -> Checkpoints {
        Checkpoints { directory, catalog, queue, next: RefCell::new(None), damage: RefCell::new(None) }
    }

    pub fn stored_index(&self) -> u64 {
        self.catalog.get().checkpoint.map_or(0, |stored| stored.index)
    }

    /// The last entry that the log can do without. Until a damaged checkpoint is replaced, the entries are all that
    /// can rebuild it.
    pub fn covered_index(&self) -> u64 {
        if self.damage.borrow().is_some() { 0 } else { self.stored_index().min(self.queue.borrow().synced_index()) }
    }

    pub fn damage(&self) -> Option<Damage> {
        self.damage.borrow().clone()
    }

    pub fn is_wanted(&self, applied: u64) -> bool {
        let (next, catalog) = (self.next.borrow(), self.catalog.get());
        let covered = next.as_ref().map_or(self.stored_index(), |next| next.index);
        let segments = &catalog.segments;
        let next_seal = segments.get(segments.partition_point(|segment| segment.start.index <= covered));
        let replaces = self.damage.borrow().is_some() && next.is_none() && applied >= covered;
        replaces || next_seal.is_some_and(|next| next.start.index <= applied)
    }

    pub fn set_next(&self, next: Option<Checkpoint>) {
        self.next.replace(next);
    }

    /// A checkpoint waits for its entries: after a crash it must not describe a log that is not there.
    pub fn is_next_due(&self) -> bool {
        let queue = self.queue.borrow();
        self.next.borrow().as_ref().is_some_and(|next| next.index.min(queue.end().index) <= queue.synced_index())
    }

    /// Needs the `keeping` lock.
    pub async fn store_next(&self) -> Result<(), WriteError> {
        let Some(checkpoint) = self.next.borrow().clone().filter(|_| self.is_next_due()) else { return Ok(()) };
        let old = self.replace(&checkpoint, |_| {}).await?;
        self.next.borrow_mut().take_if(|next| next.index < checkpoint.index || *next == checkpoint);
        self.directory.delete(old).await
    }

    /// Stores a checkpoint, and makes `change` in the same manifest. Returns the old one's file, to be deleted.
    /// Needs the `keeping` lock.
    pub async fn replace(
        &self,
        checkpoint: &Checkpoint,
        change: impl Fn(&mut Catalog),
    ) -> Result<Option<Name>, WriteError> {
        self.directory.check()?;
        let old = self.catalog.get().checkpoint;
        let stored = StoredCheckpoint { generation: self.catalog.get().generation + 1, index: checkpoint.index };
        let copy = || files::frame(VERSION, &[&checkpoint.index.to_le_bytes(), &checkpoint.state]);
        let path = self.directory.path_of(Name::Checkpoint(stored.generation));
        self.directory.acquired(files::replace(&*self.directory.disk, &path, vec![copy(), copy()]).await)?;
        self.catalog
            .commit(|catalog| {
                change(catalog);
                catalog.checkpoint = Some(stored);
            })
            .await?;
        self.damage.take();
        Ok(old.map(|old| Name::Checkpoint(old.generation)))
    }

    /// Reads the checkpoint, and has upkeep store it again if one of its copies is bad.
    pub async fn load(&self) -> Result<Result<Option<Checkpoint>, Damage>, OpenError> {
        let _keeping = self.catalog.keeping.lock().await;
        let Some(stored) = self.catalog.get().checkpoint else { return Ok(Ok(None)) };
        let read = inspect::read_checkpoint(&*self.directory.disk, &self.directory.path, stored.generation).await?;
        self.damage.replace(read.as_ref().err().cloned());
        Ok(read.map(|(checkpoint, bad_copy)| {
            if bad_copy.is_some() {
                self.next.borrow_mut().get_or_insert(checkpoint.clone());
            }
            Some(checkpoint)
        }))
    }
}
