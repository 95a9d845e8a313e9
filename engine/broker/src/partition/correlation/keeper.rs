//! One task a core does all the slow work of the trace indexes: it writes tails to files, merges small files, deletes what
//! retention has passed, and fills holes from the log. Only it removes a tail or a file.

use std::io;
use std::ops::Range;
use std::path::Path;
use std::rc::Rc;
use std::time::Duration;

use weirline_record::{Batch, Offset};

use super::file::{IndexFile, MOST_ENTRIES};
use super::{Index, MOST_OFFSETS, Tail, hashes_of, most_entries};
use crate::partition::Replica;
use crate::shard::Shard;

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

pub(super) fn indexed(shard: &Shard) -> Vec<Rc<Replica>> {
    let mut replicas = shard.partitions.open_replicas();
    replicas.retain(|replica| replica.ledger.index.directory.borrow().is_some());
    replicas
}

pub(in crate::partition) fn start(shard: &Rc<Shard>) {
    if shard.settings.observability.trace_index {
        shard.indexes.running.set(true);
        shard.runtime.spawn(keep(shard.clone()));
    }
}

/// Gives the keeper a moment to write the tails out, and ends it.
pub(in crate::partition) async fn close(shard: &Shard) {
    let indexes = &shard.indexes;
    indexes.closing.set(true);
    indexes.wake.notify();
    shard.runtime.timeout(CLOSE_LIMIT, indexes.progress.until(|| !indexes.running.get())).await;
}

/// Deletes the index files in the directory of a replica that is no longer held.
pub(in crate::partition) async fn remove(shard: &Shard, directory: &Path) {
    for entry in shard.disk.list(directory).await.unwrap_or_default() {
        if let Some(file) = IndexFile::named(directory, &entry.name, entry.bytes) {
            let _ = shard.disk.remove(&file.path).await;
        }
    }
}

async fn keep(shard: Rc<Shard>) {
    let (indexes, settled_at) = (&shard.indexes, shard.runtime.now() + SETTLING);
    while !indexes.closing.get() {
        let (woken, replicas) = (indexes.wake.listen(), indexed(&shard));
        for replica in &replicas {
            prune(&shard, replica).await;
            write_tails(&shard, replica, |tail| {
                tail.is_due(&shard) || replica.ledger.index.has_filed(tail.offsets.end)
            })
            .await;
            if !indexes.closing.get() && replica.ledger.index.changed.take() {
                merge(&shard, replica).await;
            }
        }
        free_memory(&shard, &replicas).await;
        let mut wait = IDLE * shard.partitions.slowdown();
        if fill_holes(&shard, replicas.iter().filter(|replica| replica.ledger.index.wanted.get())).await {
            wait = Duration::ZERO;
        } else if shard.runtime.now() >= settled_at && fill_holes(&shard, replicas.iter()).await {
            wait = PACE;
        }
        drop(replicas);
        indexes.progress.notify();
        shard.runtime.yield_now().await;
        if !wait.is_zero() {
            shard.runtime.timeout(wait, woken).await;
        }
    }
    for replica in indexed(&shard) {
        write_tails(&shard, &replica, |tail| tail.log_bytes >= WORTH_KEEPING_BYTES).await;
    }
    indexes.running.set(false);
    indexes.progress.notify();
}

impl Index {
    fn has_filed(&self, offset: u64) -> bool {
        self.files
            .borrow()
            .iter()
            .rev()
            .take_while(|file| file.offsets.end > offset)
            .any(|file| file.offsets.start <= offset)
    }
}

/// Drops what is damaged, what lies below the log's start, and what another file holds too.
async fn prune(shard: &Shard, replica: &Replica) {
    let (index, Offset(start)) = (&replica.ledger.index, replica.group.start_offset());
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
        let _ = shard.disk.remove(&file.path).await;
    }
}

/// Writes the largest tails while they take much of the memory, so that a few idle partitions cannot keep it all.
async fn free_memory(shard: &Shard, replicas: &[Rc<Replica>]) {
    let size = |replica: &Replica| replica.ledger.index.tails.borrow().iter().map(|it| it.entries.len()).sum::<usize>();
    // Counted anew, since the tails of a replica that is closed go without a word.
    shard.indexes.entries.set(replicas.iter().map(|replica| size(replica)).sum());
    if shard.indexes.entries.get() <= most_entries(shard) / 2 {
        return;
    }
    let mut largest_first: Vec<&Rc<Replica>> = replicas.iter().collect();
    largest_first.sort_by_cached_key(|replica| std::cmp::Reverse(size(replica)));
    for replica in largest_first {
        if shard.indexes.entries.get() > most_entries(shard) / 8 * 3 {
            write_tails(shard, replica, |tail| !tail.entries.is_empty()).await;
        }
    }
}

async fn write_tails(shard: &Shard, replica: &Replica, is_due: impl Fn(&Tail) -> bool) {
    let index = &replica.ledger.index;
    let due: Vec<u64> =
        index.tails.borrow().iter().filter(|tail| is_due(tail)).map(|tail| tail.offsets.start).collect();
    for first in due {
        if shard.runtime.now() < index.write_at.get() {
            return;
        }
        // A copy, because the tail must answer traces, and may grow, while the file is written.
        let Some(at) = index.tails.borrow().iter().position(|tail| tail.offsets.start == first) else { continue };
        let (offsets, entries, log_bytes) = {
            let tail = &index.tails.borrow()[at];
            (tail.offsets.clone(), tail.entries.clone(), tail.log_bytes)
        };
        if write(shard, replica, offsets.clone(), &entries).await {
            let mut tails = index.tails.borrow_mut();
            let tail = &mut tails[at];
            tail.entries = tail.entries.split_off(entries.len());
            (tail.offsets.start, tail.log_bytes) = (offsets.end, tail.log_bytes - log_bytes);
            tails.retain(|tail| !tail.offsets.is_empty());
            shard.indexes.entries.update(|all| all.saturating_sub(entries.len()));
        }
    }
}

/// Says whether a file now covers `offsets`.
async fn write(shard: &Shard, replica: &Replica, offsets: Range<u64>, entries: &[u64]) -> bool {
    let index = &replica.ledger.index;
    let holds = |file: &&Rc<IndexFile>| file.offsets.start <= offsets.start && offsets.end <= file.offsets.end;
    // A damaged one may have the name that the new file needs, and goes in the next round.
    if let Some(file) = index.files.borrow().iter().find(holds) {
        return !file.damaged.get();
    }
    let is_held = || shard.replica(replica.id).is_ok_and(|held| Rc::ptr_eq(&held.ledger, &replica.ledger));
    let Some(directory) = index.directory.borrow().clone().filter(|_| is_held()) else { return false };
    let written = async {
        let needed = shard.settings.hub.reserve_bytes + HEADROOM_BYTES + 8 * entries.len() as u64;
        if shard.disk.free_bytes(&directory).await? < needed {
            return Err(io::ErrorKind::StorageFull.into());
        }
        IndexFile::write(&*shard.disk, &directory, offsets, entries, async || shard.runtime.yield_now().await).await
    };
    match (written.await, is_held()) {
        (Ok(file), true) => {
            index.insert(file);
            index.write_at.take();
            return true;
        }
        // The replica was deleted meanwhile, and this file may have kept its directory.
        (Ok(file), false) => {
            let _ = shard.disk.remove(&file.path).await;
            let _ = shard.disk.remove_directory(&directory).await;
        }
        (Err(error), true) => {
            if index.write_at.replace(shard.runtime.now() + RETRY_DELAY).is_zero() {
                tracing::warn!(directory = %directory.display(), %error, "the trace index cannot be written for now");
            }
        }
        (Err(_), false) => {}
    }
    false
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

async fn merge(shard: &Shard, replica: &Replica) {
    let index = &replica.ledger.index;
    prune(shard, replica).await;
    let files = index.files.borrow().clone();
    let sizes: Vec<_> = files.iter().map(|file| (file.offsets.clone(), file.weight())).collect();
    let Some(stretch) = stretch_to_merge(&sizes).filter(|_| shard.runtime.now() >= index.write_at.get()) else {
        return;
    };
    let offsets = sizes[stretch.start].0.start..sizes[stretch.end - 1].0.end;
    let mut entries = Vec::with_capacity(sizes[stretch.clone()].iter().map(|(_, weight)| weight).sum());
    for file in &files[stretch] {
        let read = async {
            let opened = file.open(&*shard.disk).await?;
            let mut wanted = opened.all();
            while !wanted.is_empty() {
                opened.read(&mut wanted, &mut entries).await?;
            }
            Ok(())
        };
        if let Err(error) = read.await {
            return shard.give_up_index_file(file, &error);
        }
    }
    if write(shard, replica, offsets, &entries).await {
        prune(shard, replica).await;
    }
}

impl Shard {
    /// Has a file that could not be read rebuilt, unless the fault was the process's own lack of descriptors.
    pub(super) fn give_up_index_file(&self, file: &IndexFile, error: &io::Error) {
        const TOO_MANY_FILES: [i32; 2] = [23, 24];
        if !error.raw_os_error().is_some_and(|code| TOO_MANY_FILES.contains(&code)) && !file.damaged.replace(true) {
            tracing::warn!(file = %file.path.display(), %error, "a file of the trace index is rebuilt from the log");
            self.indexes.discarded_files.add(1);
            self.indexes.wake.notify();
        }
    }
}

/// Reads a few stretches of log that nothing covers, and says whether it did.
async fn fill_holes(shard: &Shard, replicas: impl Iterator<Item = &Rc<Replica>>) -> bool {
    let mut reads = 0;
    for replica in replicas {
        let (index, group) = (&replica.ledger.index, &replica.group);
        while reads < READS_A_ROUND
            && shard.runtime.now() >= index.read_at.get()
            && shard.indexes.entries.get() < most_entries(shard)
        {
            let Some(hole) = index.holes(group).into_iter().next() else {
                index.wanted.set(false);
                break;
            };
            reads += 1;
            let entries = group.read(Offset(hole.start), READ_BYTES).await.unwrap_or_default();
            for entry in entries.iter().take_while(|entry| entry.offset.0 < hole.end) {
                // An entry that a repair gave up is no batch, and has no events to find.
                let hashes = Batch::trusted(entry.data.clone()).map(|batch| hashes_of(&batch)).unwrap_or_default();
                index.add(shard, entry, &hashes);
                shard.indexes.rebuilt_events.add(entry.events.into());
            }
            if index.holes(group).first().is_some_and(|still| still.start == hole.start) {
                index.read_at.set(shard.runtime.now() + RETRY_DELAY);
            }
        }
    }
    reads > 0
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
