//! The trace index and the id index: where a replica has events with a given `correlationid`, or a given `id`.
//!
//! An entry is a hash of that value and an offset. New entries gather in memory, in a [`Tail`], and the [`keeper`] moves
//! them to files. Each tail and file knows the offsets that it covers; whatever none covers is a hole, which the keeper
//! fills from the log. So the index may skip a batch or lose a file at any moment, and nothing ever waits for it but a look-up.

mod file;
mod ids;
mod keeper;
mod look_up;
mod pace;
mod search;

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::io;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::rc::{Rc, Weak};
use std::time::Duration;

use weirline_control::Compacted;
use weirline_core::Counter;
use weirline_record::{Attributes, Batch, Offset};
use weirline_replica::{Group, Proposal};
use weirline_runtime::Signal;
use weirline_store::{Disk, Entry};

use self::file::IndexFile;
pub use self::ids::{Ids, Matches};
pub(crate) use self::keeper::{IndexKeeper, remove_all};
use self::pace::Pace;
pub use self::search::{Flows, Found, Located, Place};
use crate::Settings;
use crate::replicas::Replica;

const ATTRIBUTE: &str = "correlationid";
/// An entry has 8 bytes, in a list that may have room for as many again.
const ENTRY_MEMORY_BYTES: usize = 16;
/// A tail that covers this much log is written out, however few its entries. It bounds what a crash makes us reread.
const TAIL_LOG_BYTES: u64 = 256 << 20;
/// An entry keeps the low 32 bits of an offset, so no tail or file covers more than this.
const MOST_OFFSETS: u64 = u32::MAX as u64;
/// The id index of a compacted partition is made anew when it has this many entries for each event.
const STALE_FACTOR: u64 = 4;

/// What an index is of.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum Subject {
    /// An entry names a batch.
    #[default]
    Flow,
    /// An entry names an event.
    Id,
}

impl Subject {
    /// Of the index, and the extension of its files.
    fn name(self) -> &'static str {
        if self == Subject::Flow { "trace" } else { "id" }
    }

    fn hashes_of(self, batch: &Batch) -> Vec<u32> {
        let mut hashes = Vec::new();
        match self {
            Subject::Flow if batch.may_have(ATTRIBUTE) => batch.iter().for_each(|event| note_flow(&mut hashes, event)),
            Subject::Flow => {}
            Subject::Id => {
                hashes.reserve(batch.count() as usize);
                batch.iter().for_each(|event| hashes.push(hash_of(event.id())));
            }
        }
        hashes
    }
}

/// What the indexes of one subject share on one core.
#[derive(Default)]
pub(crate) struct Indexes {
    subject: Subject,
    pace: Pace,
    is_on: bool,
    /// The most in all tails.
    most_entries: usize,
    /// A tail of this many is written out.
    file_entries: usize,
    /// In all tails.
    entries: Cell<usize>,
    /// The files that are open, oldest first.
    opened: RefCell<VecDeque<Weak<IndexFile>>>,
    /// The keeper has work.
    wake: Signal,
    /// The keeper has ended a round, or stopped.
    progress: Signal,
    running: Cell<bool>,
    closing: Cell<bool>,
    rebuilt_events: Counter,
    discarded_files: Counter,
}

impl Indexes {
    pub(crate) fn new(settings: &Settings, subject: Subject) -> Rc<Indexes> {
        Rc::new(Indexes {
            subject,
            pace: Pace::new(settings.id_index_events_per_s),
            is_on: settings.trace_index || subject == Subject::Id,
            most_entries: settings.trace_memory_bytes / ENTRY_MEMORY_BYTES,
            file_entries: settings.trace_file_entries.min(file::MOST_ENTRIES),
            ..Indexes::default()
        })
    }

    fn of<'a>(&self, replica: &'a Replica) -> &'a Index {
        if self.subject == Subject::Flow { &replica.machine.index } else { &replica.machine.ids }
    }

    /// Has a file that could not be read rebuilt, unless the fault was the process's own lack of descriptors.
    fn give_up(&self, file: &IndexFile, error: &io::Error) {
        const TOO_MANY_FILES: [i32; 2] = [23, 24];
        if !error.raw_os_error().is_some_and(|code| TOO_MANY_FILES.contains(&code)) && !file.damaged.replace(true) {
            tracing::warn!(file = %file.path.display(), %error, "a file of the {} index is rebuilt from the log", self.subject.name());
            self.discarded_files.add(1);
            self.wake.notify();
        }
    }
}

pub(super) struct Index {
    indexes: Rc<Indexes>,
    /// Set once the files are listed. The keeper leaves an index without it alone.
    directory: RefCell<Option<PathBuf>>,
    /// Both in the order of their first offsets.
    files: RefCell<Vec<Rc<IndexFile>>>,
    tails: RefCell<Vec<Tail>>,
    /// The log index, term and hashes of each batch that this replica has proposed and not yet applied.
    proposed: RefCell<VecDeque<(u64, u64, Vec<u32>)>>,
    /// The version and the end of the list of compacted runs that its entries agree with.
    compacted: Cell<(u64, Offset)>,
    /// A look-up waits for the holes to be filled.
    wanted: Cell<bool>,
    /// Until then it is kept up whatever the core's load, because it is in use.
    used_until: Cell<Duration>,
    /// The files have changed since the keeper last looked for some to merge.
    changed: Cell<bool>,
    /// After a failure, the keeper writes or reads nothing until then.
    write_at: Cell<Duration>,
    read_at: Cell<Duration>,
}

/// Entries that are in no file yet, in the order of their offsets.
struct Tail {
    offsets: Range<u64>,
    entries: Vec<u64>,
    log_bytes: u64,
}

impl Tail {
    fn is_due(&self, indexes: &Indexes) -> bool {
        self.entries.len() >= indexes.file_entries || self.log_bytes >= TAIL_LOG_BYTES
    }
}

/// Part of the files' format.
#[inline]
fn hash_of(correlation_id: &str) -> u32 {
    xxhash_rust::xxh3::xxh3_64(correlation_id.as_bytes()) as u32
}

/// Adds the hash of an event's `correlationid`, unless it is the last one again.
#[inline]
pub(crate) fn note_flow(hashes: &mut Vec<u32>, event: Attributes<'_>) {
    if let Some(hash) = event.text(ATTRIBUTE).map(hash_of).filter(|hash| hashes.last() != Some(hash)) {
        hashes.push(hash);
    }
}

/// The offsets of the batches that may hold `hash`, among `entries` of a tail or file that starts at `first`.
fn matches(entries: impl Iterator<Item = u64>, hash: u32, first: u64) -> impl Iterator<Item = u64> {
    let offset = move |entry: u64| first + u64::from((entry as u32).wrapping_sub(first as u32));
    entries.filter(move |entry| (entry >> 32) as u32 == hash).map(offset)
}

impl Index {
    pub(super) fn new(indexes: Rc<Indexes>) -> Index {
        let (directory, files, tails, proposed, wanted, changed, write_at, read_at) = Default::default();
        Index {
            indexes,
            used_until: Cell::default(),
            compacted: Cell::default(),
            directory,
            files,
            tails,
            proposed,
            wanted,
            changed,
            write_at,
            read_at,
        }
    }

    /// Takes up the files in a replica's directory. Call it before the replica is given any new event.
    pub(super) async fn load(&self, disk: &dyn Disk, directory: &Path, group: &Group) {
        if !self.indexes.is_on {
            return;
        }
        let log_end = group.segments().last().map_or(group.start_offset(), |segment| segment.end_offset);
        let listed = disk.list(directory).await.unwrap_or_default();
        for file in listed
            .iter()
            .filter_map(|entry| IndexFile::named(directory, self.indexes.subject, &entry.name, entry.bytes))
        {
            // The log has been cut or replaced since, so those offsets will be given to other events.
            if file.offsets.end > log_end.0 {
                let _ = disk.remove(&file.path).await;
            } else {
                self.insert(file);
            }
        }
        self.directory.replace(Some(directory.to_owned()));
    }

    /// Keeps the hashes of a batch at its leader. Its checks have mostly `noted` them.
    pub(super) fn proposed(&self, batch: &Batch, noted: Option<Vec<u32>>, proposal: &Proposal) {
        if self.directory.borrow().is_some() {
            let mut proposed = self.proposed.borrow_mut();
            // Those were replaced by another leader's entries.
            while proposed.pop_back_if(|(index, ..)| *index >= proposal.index).is_some() {}
            proposed.push_back((
                proposal.index,
                proposal.term,
                noted.unwrap_or_else(|| self.indexes.subject.hashes_of(batch)),
            ));
        }
    }

    /// Has it kept up from now on, whatever the core's load.
    pub(super) fn keep_up(&self) {
        self.used_until.set(Duration::MAX);
    }

    /// Whether it may fall behind for now, so that the core's time goes to storing events.
    fn gives_way(&self, now: Duration) -> bool {
        self.indexes.subject == Subject::Id && now >= self.used_until.get() && self.indexes.pace.is_busy(now)
    }

    pub(super) fn applied(&self, entry: &Entry, batch: &Batch, now: Duration) {
        self.indexes.pace.count(batch.count(), now);
        if self.gives_way(now) {
            return;
        }
        let mut hashed = None;
        while let Some((index, term, hashes)) = self.proposed.borrow_mut().pop_front_if(|it| it.0 <= entry.index) {
            hashed = ((index, term) == (entry.index, entry.term)).then_some(hashes);
        }
        // After a restart the newest entries are applied a second time.
        let filed = self.files.borrow().last().is_some_and(|file| entry.end_offset().0 <= file.offsets.end);
        // A replica that is behind may apply what has been compacted already.
        let filed = filed || entry.offset < self.compacted.get().1;
        if self.directory.borrow().is_some() && !filed && self.indexes.entries.get() < self.indexes.most_entries {
            self.add(entry, &hashed.unwrap_or_else(|| self.indexes.subject.hashes_of(batch)));
        }
    }

    fn add(&self, entry: &Entry, hashes: &[u32]) {
        let (first, end) = (entry.offset.0, entry.end_offset().0);
        if first == end {
            return;
        }
        let mut tails = self.tails.borrow_mut();
        let joins = |tail: &Tail, next: &Range<u64>| {
            tail.offsets.end >= next.start && next.end - tail.offsets.start <= MOST_OFFSETS
        };
        let mut at = tails.partition_point(|tail| tail.offsets.start <= first);
        if at > 0 && joins(&tails[at - 1], &(first..end)) {
            at -= 1;
        } else {
            tails.insert(at, Tail { offsets: first..first, entries: Vec::new(), log_bytes: 0 });
        }
        if tails[at].offsets.end >= end {
            return;
        }
        let (tail, low) = (&mut tails[at], first as u32);
        let step = u32::from(self.indexes.subject == Subject::Id);
        let entry_of = |(&hash, at): (&u32, u32)| u64::from(hash) << 32 | u64::from(low.wrapping_add(at * step));
        tail.entries.extend(hashes.iter().zip(0..).map(entry_of));
        (tail.offsets.end, tail.log_bytes) = (end, tail.log_bytes + entry.data.len() as u64);
        if tails.get(at + 1).is_some_and(|next| joins(&tails[at], &next.offsets)) {
            let (next, tail) = (tails.remove(at + 1), &mut tails[at]);
            tail.entries.extend(next.entries);
            (tail.offsets.end, tail.log_bytes) = (next.offsets.end.max(end), tail.log_bytes + next.log_bytes);
        }
        self.indexes.entries.update(|entries| entries + hashes.len());
        if tails[at].is_due(&self.indexes) || self.indexes.entries.get() > self.indexes.most_entries / 2 {
            self.indexes.wake.notify();
        }
    }

    /// Compaction cuts batches and removes events. So what it has rewritten is forgotten, and read again when it is sought.
    fn forget_compacted(&self, list: &Compacted) {
        if self.compacted.replace((list.version, list.end)).0 == list.version {
            return;
        }
        let Offset(end) = list.end;
        // An event keeps its offset, so the entries for ids stay true, and go only once most of them are for nothing.
        let filed: usize =
            self.files.borrow().iter().filter(|file| file.offsets.end <= end).map(|it| it.weight()).sum();
        let kept: u64 = list.runs.iter().map(|run| run.events).sum();
        if self.indexes.subject == Subject::Id && filed as u64 <= STALE_FACTOR * kept + self.indexes.file_entries as u64
        {
            return;
        }
        self.files.borrow().iter().filter(|file| file.offsets.start < end).for_each(|file| file.damaged.set(true));
        for tail in self.tails.borrow_mut().iter_mut().filter(|tail| tail.offsets.start < end) {
            let first = tail.offsets.start;
            tail.entries.retain(|&entry| first + u64::from((entry as u32).wrapping_sub(first as u32)) >= end);
            tail.offsets.start = end.min(tail.offsets.end);
        }
        self.tails.borrow_mut().retain(|tail| !tail.offsets.is_empty());
    }

    fn insert(&self, file: IndexFile) {
        let mut files = self.files.borrow_mut();
        // Of two that start together the longer goes first, so that the keeper sees that it holds the other.
        let key = |file: &IndexFile| (file.offsets.start, std::cmp::Reverse(file.offsets.end));
        let at = files.partition_point(|other| key(other) <= key(&file));
        files.insert(at, Rc::new(file));
        self.changed.set(true);
    }

    fn has_filed(&self, offset: u64) -> bool {
        self.files
            .borrow()
            .iter()
            .rev()
            .take_while(|file| file.offsets.end > offset)
            .any(|file| file.offsets.start <= offset)
    }

    /// The offsets from `start` on that nothing covers, in order.
    fn holes(&self, start: Offset, group: &Group) -> Vec<Range<u64>> {
        let (files, tails) = (self.files.borrow(), self.tails.borrow());
        let sound = files.iter().filter(|file| !file.damaged.get()).map(|file| file.offsets.clone());
        let covered = sound.chain(tails.iter().map(|tail| tail.offsets.clone())).collect();
        uncovered(start.0..group.end_offset().0, covered)
    }

    fn unindexed_events(&self, start: Offset, group: &Group) -> u64 {
        self.holes(start, group).iter().map(|hole| hole.end - hole.start).sum()
    }
}

fn uncovered(whole: Range<u64>, mut covered: Vec<Range<u64>>) -> Vec<Range<u64>> {
    covered.sort_by_key(|range| range.start);
    covered.push(whole.end..whole.end);
    let (mut holes, mut reached) = (Vec::new(), whole.start);
    for range in covered {
        holes.extend(Some(reached..range.start.min(whole.end)).filter(|hole| !hole.is_empty()));
        reached = reached.max(range.end);
    }
    holes
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn holes_are_what_no_range_covers() {
        assert_eq!(uncovered(10..50, vec![30..35, 0..12, 20..32, 22..25]), [12..20, 35..50]);
        assert_eq!(uncovered(10..50, vec![60..70, 0..45, 80..90]), vec![45..50; 1]);
        assert!(uncovered(10..50, vec![0..30, 30..70]).is_empty());
    }

    #[test]
    fn offset_is_whole_again_where_its_low_bits_wrap() {
        let first = (5 << 32) - 2;
        let entries = [first, first + 7].map(|offset: u64| 9 << 32 | u64::from(offset as u32));
        assert!(matches(entries.into_iter().chain([8 << 32]), 9, first).eq([first, first + 7]));
    }
}
