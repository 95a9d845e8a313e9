//! One task a core does all the slow work of one subject's indexes: it writes tails to files, merges small files, deletes what
//! retention has passed, and fills holes from the log. Only it removes a tail or a file.

use std::io;
use std::ops::Range;
use std::path::Path;
use std::rc::Rc;
use std::time::Duration;

use weirline_core::{Core, Report};
use weirline_record::{Batch, Offset};
use weirline_store::Disk;

use super::file::{IndexFile, MOST_ENTRIES};
use super::{ENTRY_MEMORY_BYTES, Indexes, MOST_OFFSETS, Subject, Tail};
use crate::history;
use crate::replicas::{Replica, Replicas};
use crate::tiering::first_stored;

const IDLE: Duration = Duration::from_secs(1);
const RETRY_DELAY: Duration = Duration::from_secs(5);
/// Holes that no trace waits for are left alone for this long after a start, and then read at a limited pace.
const SETTLING: Duration = Duration::from_secs(5);
const PACE: Duration = Duration::from_millis(125);
const READS_A_ROUND: usize = 4;
const READ_BYTES: usize = 1 << 20;
/// Files are merged when that makes the oldest of them this many times larger, so an entry is seldom rewritten.
const GROWTH: usize = 8;
/// The index takes no space unless the disk has this much beyond its reserve. What is left is for events.
const HEADROOM_BYTES: u64 = 64 << 20;
/// At a clean stop, a tail that covers less log than this is quicker to reread than to write.
const WORTH_KEEPING_BYTES: u64 = 4 << 20;
const CLOSE_LIMIT: Duration = Duration::from_secs(2);

pub(crate) struct IndexKeeper {
    core: Rc<Core>,
    replicas: Rc<Replicas>,
    indexes: Rc<Indexes>,
}

impl IndexKeeper {
    pub(crate) fn new(core: &Rc<Core>, replicas: &Rc<Replicas>, indexes: &Rc<Indexes>) -> Rc<IndexKeeper> {
        Rc::new(IndexKeeper { core: core.clone(), replicas: replicas.clone(), indexes: indexes.clone() })
    }

    fn indexed(&self) -> Vec<Rc<Replica>> {
        let mut replicas = self.replicas.all_open();
        replicas.retain(|replica| self.indexes.of(replica).directory.borrow().is_some());
        replicas
    }

    pub(crate) fn start(self: &Rc<Self>) {
        if self.indexes.is_on {
            self.indexes.running.set(true);
            self.core.runtime.spawn(self.clone().keep());
        }
    }

    /// Gives the keeper a moment to write the tails out, and ends it.
    pub(crate) async fn close(&self) {
        let indexes = &self.indexes;
        indexes.closing.set(true);
        indexes.wake.notify();
        self.core.runtime.timeout(CLOSE_LIMIT, indexes.progress.until(|| !indexes.running.get())).await;
    }

    async fn keep(self: Rc<Self>) {
        let (indexes, settled_at) = (&self.indexes, self.core.runtime.now() + SETTLING);
        while !indexes.closing.get() {
            let (woken, replicas) = (indexes.wake.listen(), self.indexed());
            for replica in &replicas {
                self.prune(replica).await;
                self.write_tails(replica, |tail| {
                    tail.is_due(indexes) || self.indexes.of(replica).has_filed(tail.offsets.end)
                })
                .await;
                if !indexes.closing.get() && self.indexes.of(replica).changed.take() {
                    self.merge(replica).await;
                }
            }
            self.free_memory(&replicas).await;
            let keeps_up = |replica: &&Rc<Replica>| !indexes.of(replica).gives_way(self.core.runtime.now());
            let mut wait = IDLE * self.replicas.slowdown();
            if self.fill_holes(replicas.iter().filter(|replica| self.indexes.of(replica).wanted.get())).await {
                wait = Duration::ZERO;
            } else if self.core.runtime.now() >= settled_at && self.fill_holes(replicas.iter().filter(keeps_up)).await {
                wait = PACE;
            }
            drop(replicas);
            indexes.progress.notify();
            self.core.runtime.yield_now().await;
            if !wait.is_zero() {
                self.core.runtime.timeout(wait, woken).await;
            }
        }
        for replica in self.indexed() {
            self.write_tails(&replica, |tail| tail.log_bytes >= WORTH_KEEPING_BYTES).await;
        }
        indexes.running.set(false);
        indexes.progress.notify();
    }

    /// Drops what is damaged, what is no longer stored, and what another file holds too.
    async fn prune(&self, replica: &Replica) {
        let (index, Offset(start)) = (self.indexes.of(replica), first_stored(&self.core, replica));
        if let Some(partition) = self.core.view.state().topics.partition(replica.id) {
            index.forget_compacted(&partition.compacted);
        }
        index.tails.borrow_mut().retain(|tail| tail.offsets.end > start);
        let mut reached = start;
        let is_useless = |file: &mut Rc<IndexFile>| {
            let useless = file.damaged.get() || file.offsets.end <= reached;
            reached = if useless { reached } else { file.offsets.end };
            useless
        };
        let useless: Vec<_> = index.files.borrow_mut().extract_if(.., is_useless).collect();
        for file in useless {
            // One that stays is found again at the next start.
            let _ = self.core.disk.remove(&file.path).await;
        }
    }

    /// Writes the largest tails while they take much of the memory, so that a few idle partitions cannot keep it all.
    async fn free_memory(&self, replicas: &[Rc<Replica>]) {
        let size = |replica: &Replica| {
            self.indexes.of(replica).tails.borrow().iter().map(|it| it.entries.len()).sum::<usize>()
        };
        // Counted anew, since the tails of a replica that is closed go without a word.
        self.indexes.entries.set(replicas.iter().map(|replica| size(replica)).sum());
        if self.indexes.entries.get() <= self.indexes.most_entries / 2 {
            return;
        }
        let mut largest_first: Vec<&Rc<Replica>> = replicas.iter().collect();
        largest_first.sort_by_cached_key(|replica| std::cmp::Reverse(size(replica)));
        for replica in largest_first {
            if self.indexes.entries.get() > self.indexes.most_entries / 8 * 3 {
                self.write_tails(replica, |tail| !tail.entries.is_empty()).await;
            }
        }
    }

    async fn write_tails(&self, replica: &Replica, is_due: impl Fn(&Tail) -> bool) {
        let index = self.indexes.of(replica);
        let due: Vec<u64> =
            index.tails.borrow().iter().filter(|tail| is_due(tail)).map(|tail| tail.offsets.start).collect();
        for first in due {
            if self.core.runtime.now() < index.write_at.get() {
                return;
            }
            // A copy, because the tail must answer traces, and may grow, while the file is written.
            let Some(at) = index.tails.borrow().iter().position(|tail| tail.offsets.start == first) else { continue };
            let (offsets, entries, log_bytes) = {
                let tail = &index.tails.borrow()[at];
                (tail.offsets.clone(), tail.entries.clone(), tail.log_bytes)
            };
            if self.write(replica, offsets.clone(), &entries).await {
                let mut tails = index.tails.borrow_mut();
                let tail = &mut tails[at];
                tail.entries = tail.entries.split_off(entries.len());
                (tail.offsets.start, tail.log_bytes) = (offsets.end, tail.log_bytes - log_bytes);
                tails.retain(|tail| !tail.offsets.is_empty());
                self.indexes.entries.update(|all| all.saturating_sub(entries.len()));
            }
        }
    }

    /// Says whether a file now covers `offsets`.
    async fn write(&self, replica: &Replica, offsets: Range<u64>, entries: &[u64]) -> bool {
        let index = self.indexes.of(replica);
        let holds = |file: &&Rc<IndexFile>| file.offsets.start <= offsets.start && offsets.end <= file.offsets.end;
        // A damaged one may have the name that the new file needs, and goes in the next round.
        if let Some(file) = index.files.borrow().iter().find(holds) {
            return !file.damaged.get();
        }
        let is_held = || self.replicas.get(replica.id).is_ok_and(|held| Rc::ptr_eq(&held.machine, &replica.machine));
        let Some(directory) = index.directory.borrow().clone().filter(|_| is_held()) else { return false };
        let written = async {
            let needed = self.core.settings.raft.reserve_bytes + HEADROOM_BYTES + 8 * entries.len() as u64;
            if self.core.disk.free_bytes(&directory).await? < needed {
                return Err(io::ErrorKind::StorageFull.into());
            }
            IndexFile::write(
                &*self.core.disk,
                (directory.as_path(), self.indexes.subject),
                offsets,
                entries,
                async || self.core.runtime.yield_now().await,
            )
            .await
        };
        match (written.await, is_held()) {
            (Ok(file), true) => {
                index.insert(file);
                index.write_at.take();
                return true;
            }
            // The replica was deleted meanwhile, and this file may have kept its directory.
            (Ok(file), false) => {
                let _ = self.core.disk.remove(&file.path).await;
                let _ = self.core.disk.remove_directory(&directory).await;
            }
            (Err(error), true) => {
                if index.write_at.replace(self.core.runtime.now() + RETRY_DELAY).is_zero() {
                    tracing::warn!(directory = %directory.display(), %error, "the {} index cannot be written for now", self.indexes.subject.name());
                }
            }
            (Err(_), false) => {}
        }
        false
    }

    async fn merge(&self, replica: &Replica) {
        let index = self.indexes.of(replica);
        self.prune(replica).await;
        let files = index.files.borrow().clone();
        let sizes: Vec<_> = files.iter().map(|file| (file.offsets.clone(), file.weight())).collect();
        let Some(stretch) = stretch_to_merge(&sizes).filter(|_| self.core.runtime.now() >= index.write_at.get()) else {
            return;
        };
        let offsets = sizes[stretch.start].0.start..sizes[stretch.end - 1].0.end;
        let mut entries = Vec::with_capacity(sizes[stretch.clone()].iter().map(|(_, weight)| weight).sum());
        for file in &files[stretch] {
            let read = async {
                let opened = file.open(&*self.core.disk).await?;
                let mut wanted = opened.all();
                while !wanted.is_empty() {
                    opened.read(&mut wanted, &mut entries).await?;
                }
                Ok(())
            };
            if let Err(error) = read.await {
                return self.indexes.give_up(file, &error);
            }
        }
        if self.write(replica, offsets, &entries).await {
            self.prune(replica).await;
        }
    }

    /// Reads a few stretches of log that nothing covers, and says whether it did.
    async fn fill_holes(&self, replicas: impl Iterator<Item = &Rc<Replica>>) -> bool {
        let mut reads = 0;
        for replica in replicas {
            let (index, group) = (self.indexes.of(replica), &replica.group);
            while reads < READS_A_ROUND
                && self.core.runtime.now() >= index.read_at.get()
                && self.indexes.entries.get() < self.indexes.most_entries
            {
                // Runs are read only when a look-up asks for them, but for the ids in those that are on this disk.
                let has_local_ids = self.indexes.subject == Subject::Id && index.compacted.get().1 > Offset(0);
                let log_start = group.start_offset().max(index.compacted.get().1);
                let start =
                    if index.wanted.get() || has_local_ids { first_stored(&self.core, replica) } else { log_start };
                let Some(hole) = index.holes(start, group).into_iter().next() else {
                    index.wanted.set(false);
                    break;
                };
                reads += 1;
                let entries =
                    history::read(&self.replicas, replica, Offset(hole.start), READ_BYTES).await.unwrap_or_default();
                for entry in entries.iter().take_while(|entry| entry.offset.0 < hole.end) {
                    // An entry that a repair gave up is no batch, and has no events to find.
                    let hashes = Batch::trusted(entry.data.clone())
                        .map(|batch| self.indexes.subject.hashes_of(&batch))
                        .unwrap_or_default();
                    index.add(entry, &hashes);
                    self.indexes.rebuilt_events.add(entry.events.into());
                }
                if index.holes(start, group).first().is_some_and(|still| still.start == hole.start) {
                    index.read_at.set(self.core.runtime.now() + RETRY_DELAY);
                }
            }
        }
        reads > 0
    }

    pub(crate) fn report(&self, out: &mut Report) {
        let (mut bytes, mut unindexed) = (0, 0);
        for replica in self.indexed() {
            bytes += self.indexes.of(&replica).files.borrow().iter().map(|file| file.bytes).sum::<u64>();
            let log_start = replica.group.start_offset().max(self.indexes.of(&replica).compacted.get().1);
            unindexed += self.indexes.of(&replica).unindexed_events(log_start, &replica.group);
        }
        let indexes = &self.indexes;
        let memory_bytes = (indexes.entries.get() * ENTRY_MEMORY_BYTES) as u64;
        if indexes.subject == Subject::Id {
            out.gauge("id_index_file_bytes", "The size of the id index's files").add(bytes);
            out.gauge("id_index_memory_bytes", "The most memory that id index entries outside files can be holding")
                .add(memory_bytes);
            out.gauge("id_unindexed_events", "Stored events that the id index has yet to read").add(unindexed);
            out.counter("id_rebuilt_events", "Events reread from a log for the id index")
                .add(indexes.rebuilt_events.get());
            out.counter("id_discarded_files", "Id index files that could not be read, and are rebuilt")
                .add(indexes.discarded_files.get());
            return;
        }
        out.gauge("trace_index_file_bytes", "The size of the trace index's files").add(bytes);
        out.gauge("trace_index_memory_bytes", "The most memory that trace index entries outside files can be holding")
            .add(memory_bytes);
        out.gauge("trace_unindexed_events", "Stored events that the trace index has yet to read").add(unindexed);
        out.counter("trace_rebuilt_events", "Events reread from a log for the trace index")
            .add(indexes.rebuilt_events.get());
        out.counter("trace_discarded_files", "Trace index files that could not be read, and are rebuilt")
            .add(indexes.discarded_files.get());
    }
}

/// Deletes the index files in the directory of a replica that is no longer held.
pub(crate) async fn remove_all(disk: &dyn Disk, directory: &Path) {
    for entry in disk.list(directory).await.unwrap_or_default() {
        let named = |subject| IndexFile::named(directory, subject, &entry.name, entry.bytes);
        if let Some(file) = named(Subject::Flow).or_else(|| named(Subject::Id)) {
            let _ = disk.remove(&file.path).await;
        }
    }
}

/// The first stretch of adjoining files that is worth merging, from each one's offsets and weight.
fn stretch_to_merge(files: &[(Range<u64>, usize)]) -> Option<Range<usize>> {
    (0..files.len()).find_map(|first| {
        let ((offsets, oldest), mut end) = (&files[first], first + 1);
        let mut weight = *oldest;
        while let Some((next, more)) = files.get(end)
            && next.start <= files[end - 1].0.end
            && next.end - offsets.start <= MOST_OFFSETS
            && weight + more <= MOST_ENTRIES
        {
            (weight, end) = (weight + more, end + 1);
        }
        (weight >= oldest * GROWTH).then_some(first..end)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn adjoining(weights: &[usize]) -> Vec<(Range<u64>, usize)> {
        weights.iter().zip(0..).map(|(&weight, at)| (at * 10..at * 10 + 10, weight)).collect()
    }

    #[test]
    fn files_are_merged_only_when_they_adjoin_and_the_oldest_grows_enough() {
        assert_eq!(stretch_to_merge(&adjoining(&[5; 7])), None);
        assert_eq!(stretch_to_merge(&adjoining(&[40, 5, 5, 5, 5, 5, 5, 5, 5])), Some(1..9));
        assert_eq!(stretch_to_merge(&adjoining(&[MOST_ENTRIES / 4; 20])), None);
        let mut parted = adjoining(&[5; 9]);
        parted.remove(4);
        assert_eq!(stretch_to_merge(&parted), None);
    }
}
