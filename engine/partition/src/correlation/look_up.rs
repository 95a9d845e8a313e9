//! Looking a hash up in one replica's index: in its tails and its files, once they cover what is asked for.

use std::collections::BTreeSet;
use std::io;
use std::ops::Range;
use std::rc::Rc;
use std::time::Duration;

use futures_util::{StreamExt, stream};
use weirline_core::Core;

use super::file::{IndexFile, Opened};
use super::{Indexes, matches};
use crate::replicas::Replica;
use crate::tiering::first_stored;

/// How long a look-up waits for holes to be filled.
pub(super) const INDEX_PATIENCE: Duration = Duration::from_secs(2);
pub(super) const READS_AT_ONCE: usize = 4;
const OPEN_FILES: usize = 128;

pub(super) struct Search {
    core: Rc<Core>,
    indexes: Rc<Indexes>,
}

impl Search {
    pub fn new(core: &Rc<Core>, indexes: &Rc<Indexes>) -> Search {
        Search { core: core.clone(), indexes: indexes.clone() }
    }

    fn unindexed_events(&self, replica: &Replica, end: u64) -> u64 {
        let (index, start) = (self.indexes.of(replica), first_stored(&self.core, replica));
        // The keeper has yet to forget what compaction has rewritten.
        if index.compacted.get().0 != crate::compaction::version_of(&self.core, replica.id) {
            return end.min(replica.group.end_offset().0).saturating_sub(start.0);
        }
        let holes = index.holes(start, &replica.group);
        holes.iter().map(|hole| hole.end.min(end).saturating_sub(hole.start)).sum()
    }

    /// Has the holes filled first, and waits up to `limit` for those below `end`.
    pub async fn fill(&self, replica: &Replica, end: u64, limit: Duration) {
        let is_filled = || self.unindexed_events(replica, end) == 0;
        if !is_filled() {
            self.indexes.of(replica).wanted.set(true);
            self.indexes.wake.notify();
            self.core.runtime.timeout(limit, self.indexes.progress.until(is_filled)).await;
        }
    }

    /// Gathers the first `most` offsets of the range that are noted under `hash`. An error says why some may be lacking.
    pub async fn look_up(
        &self,
        replica: &Replica,
        hash: u32,
        (Range { start, end }, most): (Range<u64>, usize),
        batches: &mut BTreeSet<u64>,
    ) -> Result<(), String> {
        let (index, give_up_at) = (self.indexes.of(replica), self.core.runtime.now() + INDEX_PATIENCE);
        let unindexed = || self.unindexed_events(replica, end);
        let mut add = |offset| {
            if (start..end).contains(&offset) && batches.insert(offset) && batches.len() > most {
                batches.pop_last();
            }
        };
        loop {
            self.fill(replica, end, give_up_at.saturating_sub(self.core.runtime.now())).await;
            // With no `await` between them, these three are one view of the index.
            let (missing, mut files) = (unindexed(), index.files.borrow().clone());
            for tail in index.tails.borrow().iter() {
                matches(tail.entries.iter().copied(), hash, tail.offsets.start).for_each(&mut add);
            }
            files.retain(|file| !file.damaged.get() && file.offsets.end > start);
            let search = async |file: Rc<IndexFile>| (self.look_up_in(&file, hash, (start, most)).await, file);
            let (mut searches, mut failure) = (stream::iter(files).map(search).buffered(READS_AT_ONCE), None);
            while let Some((outcome, file)) = searches.next().await {
                match outcome {
                    Ok(offsets) => offsets.into_iter().for_each(&mut add),
                    Err(error) => {
                        // One that is no longer listed has just been merged into another.
                        if index.files.borrow().iter().any(|listed| Rc::ptr_eq(listed, &file)) {
                            self.indexes.give_up(&file, &error);
                        }
                        failure = Some(error);
                    }
                }
            }
            match failure {
                Some(_) if self.core.runtime.now() < give_up_at => {
                    self.core.runtime.sleep(Duration::from_millis(10)).await
                }
                Some(error) => return Err(format!("a file of its index cannot be read: {error}")),
                None if missing > 0 => return Err(format!("{missing} of its events are not indexed yet")),
                None => return Ok(()),
            }
        }
    }

    async fn look_up_in(&self, file: &Rc<IndexFile>, hash: u32, (start, most): (u64, usize)) -> io::Result<Vec<u64>> {
        let opened = self.open_index_file(file).await?;
        let (mut wanted, mut entries, mut offsets) = (opened.bucket(hash), Vec::new(), Vec::new());
        while !wanted.is_empty() && offsets.len() < most {
            opened.read(&mut wanted, &mut entries).await?;
            offsets.extend(matches(entries.drain(..), hash, file.offsets.start).filter(|&offset| offset >= start));
            offsets.dedup();
        }
        Ok(offsets)
    }

    async fn open_index_file(&self, file: &Rc<IndexFile>) -> io::Result<Rc<Opened>> {
        if let Some(opened) = file.opened.borrow().clone() {
            return Ok(opened);
        }
        let opened = Rc::new(file.open(&*self.core.disk).await?);
        file.opened.replace(Some(opened.clone()));
        let mut open = self.indexes.opened.borrow_mut();
        open.push_back(Rc::downgrade(file));
        if open.len() > OPEN_FILES
            && let Some(oldest) = open.pop_front().and_then(|oldest| oldest.upgrade())
        {
            oldest.opened.take();
        }
        Ok(opened)
    }
}
