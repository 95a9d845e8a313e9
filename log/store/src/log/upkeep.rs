//! The work that writes need not wait for: allocating ahead, indexes, checkpoints and retention.

use std::cell::RefCell;
use std::rc::Rc;

use super::catalog_store::CatalogStore;
use super::checkpoints::Checkpoints;
use super::directory::LogDirectory;
use super::queue::WriteQueue;
use super::space::Allocator;
use crate::names::Name;
use crate::{LogPosition, WriteError, files};

pub(super) struct Upkeep {
    pub directory: Rc<LogDirectory>,
    pub catalog: Rc<CatalogStore>,
    pub queue: Rc<RefCell<WriteQueue>>,
    pub allocator: Rc<Allocator>,
    pub checkpoints: Rc<Checkpoints>,
}

impl Upkeep {
    pub fn is_needed(&self) -> bool {
        !self.directory.is_stopped()
            && !self.allocator.upkeep_waits.get()
            && (self.allocator.should_grow()
                || self.allocator.should_prepare_spare()
                || self.checkpoints.is_next_due()
                || self.catalog.get().sealed().iter().rev().any(|segment| segment.points.is_some()))
    }

    pub async fn run(&self) -> Result<(), WriteError> {
        let _keeping = self.catalog.keeping.lock().await;
        self.directory.check()?;
        // Each part runs even if an earlier one found the disk full: sealing frees space, and a checkpoint lets
        // retention free more.
        let results =
            [self.allocator.allocate_ahead().await, self.finish_sealed().await, self.checkpoints.store_next().await];
        self.allocator.upkeep_waits.set(results[1..].contains(&Err(WriteError::Full)));
        self.directory.check()?;
        results.into_iter().collect()
    }

    /// Records newly sealed segments, gives back their unused space, and moves their indexes to files.
    pub async fn finish_sealed(&self) -> Result<(), WriteError> {
        let sealed: Vec<_> =
            self.catalog.get().sealed().iter().filter(|segment| segment.points.is_some()).cloned().collect();
        if sealed.is_empty() {
            return Ok(());
        }
        self.catalog.commit(|_| {}).await?;
        for segment in sealed {
            self.directory.trim(Name::Segment(segment.id), segment.bytes).await?;
            let Some(points) = segment.points else { continue };
            let index = vec![points.to_file(segment.salt, segment.bytes)];
            self.directory.acquired(
                files::replace(&*self.directory.disk, &self.directory.path_of(Name::Index(segment.id)), index).await,
            )?;
            self.directory.forget_readers(|cached| cached == segment.id);
            let mut catalog = self.catalog.get_mut();
            if let Some(at) = catalog.find(segment.id) {
                catalog.segments[at].points.take_if(|current| Rc::ptr_eq(current, &points));
            }
        }
        Ok(())
    }

    /// Deletes the first sealed segments whose ends are wanted, as far as the checkpoint covers them.
    pub async fn drop_while(&self, is_wanted: impl Fn(LogPosition) -> bool) -> Result<(), WriteError> {
        let _keeping = self.catalog.keeping.lock().await;
        self.drop_covered(&is_wanted).await?;
        // The checkpoint comes second because on a full disk it needs the space that the first round freed.
        if self.checkpoints.is_next_due() {
            self.checkpoints.store_next().await?;
            self.drop_covered(&is_wanted).await?;
        }
        Ok(())
    }

    async fn drop_covered(&self, is_wanted: impl Fn(LogPosition) -> bool) -> Result<(), WriteError> {
        self.directory.check()?;
        let names: Vec<Name> = {
            let (covered, catalog) = (self.checkpoints.covered_index(), self.catalog.get());
            let pairs = catalog.segments.windows(2);
            let gone = pairs.take_while(|pair| pair[1].start.index <= covered && is_wanted(pair[1].start));
            gone.map(|pair| Name::Segment(pair[0].id)).collect()
        };
        if names.is_empty() {
            return Ok(());
        }
        self.catalog
            .commit(|catalog| {
                catalog.segments.drain(..names.len());
                catalog.history.forget_before(catalog.base().index);
            })
            .await?;
        self.queue.borrow_mut().forget_before(self.catalog.get().base().index);
        self.directory.delete(names).await?;
        self.allocator.upkeep_waits.set(false);
        self.directory.look_at_free_space().await.map(drop)
    }
}
