//! What is durable in a log: its segments, terms, hard state and checkpoint. The manifest is a copy of it.
//!
//! It changes in the same way when a write ends and when recovery reads that write back. Each entry belongs to exactly
//! one segment: those after its `start`, up to the next segment's `start`.

use std::path::Path;
use std::rc::Rc;

use serde::{Deserialize, Serialize};

use crate::format::{BLOCK, Record, WriteHeader, padded_bytes};
use crate::history::History;
use crate::index::Points;
use crate::journal::{self, Link};
use crate::names::{Name, SegmentId};
use crate::{Damage, HardState, LogPosition, TornTail};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Segment {
    pub id: SegmentId,
    pub salt: u64,
    pub start: LogPosition,
    /// The end of the last synced write; 0 while the segment has no file.
    pub bytes: u64,
    pub newest_ms: u64,
    /// The index, until it is in a file.
    #[serde(skip)]
    pub points: Option<Rc<Points>>,
    #[serde(skip)]
    pub damage: Vec<Damage>,
}

impl Segment {
    /// Forgets what is known of the entries after `to`.
    pub fn truncate(&mut self, to: LogPosition) {
        if self.start.index > to.index {
            self.start = to;
        }
        if let Some(points) = &mut self.points {
            Rc::make_mut(points).truncate(to.index);
        }
        for damage in self.damage.iter_mut().filter(|damage| damage.entries.end > to.index + 1) {
            damage.entries = damage.entries.start.min(to.index + 1)..to.index + 1;
            damage.offsets = damage.offsets.start.min(to.offset)..to.offset;
        }
    }
}

/// The file that the log goes on in when the open segment is full.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Spare {
    pub id: SegmentId,
    pub salt: u64,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct StoredCheckpoint {
    pub generation: u64,
    pub index: u64,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct StoredTornTail {
    pub segment: SegmentId,
    pub position: u64,
    pub after_index: u64,
    pub last: Option<LogPosition>,
    pub kept_generation: Option<u64>,
    /// Set if the bad bytes were in a journal, which `position` then refers to.
    #[serde(skip)]
    pub journal: Option<JournalCut>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct JournalCut {
    pub file: u64,
    pub is_damage: bool,
}

impl StoredTornTail {
    pub fn is_damage(&self) -> bool {
        self.journal.is_some_and(|cut| cut.is_damage)
    }

    /// A second cut before the first is settled: the record then covers both.
    pub fn merged_with(self, earlier: Option<StoredTornTail>) -> StoredTornTail {
        let Some(earlier) = earlier else { return self };
        let both = earlier.last.zip(self.last);
        StoredTornTail {
            after_index: earlier.after_index.min(self.after_index),
            last: both.map(|(one, other)| std::cmp::max_by_key(one, other, |end| (end.term, end.index))),
            ..if earlier.is_damage() { earlier } else { self }
        }
    }

    pub fn describe(&self, directory: &Path) -> TornTail {
        TornTail {
            file: match self.journal {
                Some(cut) => journal::path_beside(directory, cut.file),
                None => Name::Segment(self.segment).within(directory),
            },
            is_damage: self.is_damage(),
            position: self.position,
            after_index: self.after_index,
            last: self.last,
            kept_in: self.kept_generation.map(|generation| Name::Cut(generation).within(directory)),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Phase {
    /// Nothing has been written since this manifest: the mark of a clean close.
    Resting,
    /// Writes may follow, in the open segment and then in the spare.
    Writing,
    /// The log is being deleted.
    Destroyed,
    /// Recovery is writing the entries of a journal to the open segment, so what lies beyond its end means nothing.
    Replaying,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Catalog {
    /// Rises with each manifest.
    pub generation: u64,
    pub phase: Phase,
    pub hard_state: HardState,
    pub history: History,
    /// Never empty. The last is the open one.
    pub segments: Vec<Segment>,
    pub spare: Option<Spare>,
    pub next_number: u64,
    pub checkpoint: Option<StoredCheckpoint>,
    pub torn_tail: Option<StoredTornTail>,
    /// The journal that may have entries beyond the segments.
    #[serde(skip)]
    pub journal: Option<Link>,
    /// Counts truncations, so that a slow reader can tell that its view is out of date.
    #[serde(skip)]
    pub truncations: u64,
}

/// One segment as it was at some moment: all that is needed to read it.
#[derive(Clone, Debug)]
pub(crate) struct Extent {
    pub id: SegmentId,
    pub salt: u64,
    pub bytes: u64,
    pub start: LogPosition,
    pub end: LogPosition,
    pub sealed: bool,
    pub history: History,
    pub truncations: u64,
}

impl Extent {
    /// Whether the record is one of this segment's entries, and not one that a truncation replaced.
    pub fn holds(&self, record: &Record) -> bool {
        record.index > self.start.index
            && record.index <= self.end.index
            && self.history.term(record.index) == Some(record.term)
    }
}

impl Catalog {
    /// An empty log after `start`, whose first segment has no file yet.
    pub fn new(start: LogPosition, first: Spare) -> Catalog {
        let mut catalog = Catalog {
            generation: 0,
            phase: Phase::Resting,
            hard_state: HardState::default(),
            history: History::starting_at(start),
            segments: Vec::new(),
            spare: None,
            next_number: 0,
            checkpoint: None,
            torn_tail: None,
            journal: None,
            truncations: 0,
        };
        catalog.roll(first, 0);
        catalog
    }

    pub fn base(&self) -> LogPosition {
        self.segments[0].start
    }

    pub fn open(&self) -> &Segment {
        self.segments.last().expect("there is always an open segment")
    }

    pub fn open_mut(&mut self) -> &mut Segment {
        self.segments.last_mut().expect("there is always an open segment")
    }

    pub fn sealed(&self) -> &[Segment] {
        &self.segments[..self.segments.len() - 1]
    }

    pub fn find(&self, id: SegmentId) -> Option<usize> {
        self.segments.binary_search_by_key(&id, |segment| segment.id).ok()
    }

    pub fn end_of(&self, at: usize) -> LogPosition {
        self.segments.get(at + 1).map_or(self.history.end(), |next| next.start)
    }

    pub fn extent(&self, at: usize) -> Extent {
        let Segment { id, salt, start, bytes, .. } = self.segments[at];
        let (end, sealed) = (self.end_of(at), at + 1 < self.segments.len());
        Extent { id, salt, bytes, start, end, sealed, history: self.history.clone(), truncations: self.truncations }
    }

    /// Seals the open segment and goes on in `next`, whose file holds `bytes`.
    pub fn roll(&mut self, next: Spare, bytes: u64) {
        let (Spare { id, salt }, start, points) = (next, self.history.end(), Some(Rc::default()));
        self.segments.push(Segment { id, salt, start, bytes, newest_ms: 0, points, damage: Vec::new() });
        self.next_number = self.next_number.max(id.number + 1);
        self.spare = None;
    }

    fn truncate(&mut self, to: LogPosition) {
        self.truncations += 1;
        // All that was journaled came before this write, and a replay of it could bring back what is cut here.
        self.journal = None;
        self.history.truncate(to);
        for segment in self.segments.iter_mut().rev() {
            let holds_the_cut = segment.start.index <= to.index;
            segment.truncate(to);
            if holds_the_cut {
                break;
            }
        }
    }

    /// The header for a write of `records` at the end of the open segment.
    pub fn header(&self, records: &[(u64, Record)], content_bytes: u64, hard_state: HardState) -> WriteHeader {
        let open = self.open();
        WriteHeader {
            content_bytes,
            synced_bytes: open.bytes,
            previous_bytes: self.sealed().last().map_or(0, |previous| previous.bytes),
            newest_ms: records.iter().map(|(_, record)| record.event_time_ms()).fold(open.newest_ms, u64::max),
            hard_state,
            segment_start: open.start,
            after: records.last().map_or(self.history.end(), |(_, record)| record.end()),
            before: self.history.latest(),
        }
    }

    /// Takes in a synced write. Each record comes with its distance from the write's start.
    pub fn apply(&mut self, header: &WriteHeader, records: &[(u64, Record)]) {
        for (distance, record) in records {
            if record.index <= self.history.end().index
                && let Some(to) = self.history.before(record.index, record.offset)
            {
                self.truncate(to);
            }
            self.history.extend(record.end());
            let open = self.open_mut();
            let points = Rc::make_mut(open.points.get_or_insert_default());
            points.add(record, header.synced_bytes + distance, open.newest_ms);
            open.newest_ms = open.newest_ms.max(record.event_time_ms());
        }
        self.hard_state = header.hard_state;
        let open = self.open_mut();
        open.bytes = header.synced_bytes + padded_bytes(header.content_bytes);
        open.newest_ms = open.newest_ms.max(header.newest_ms);
    }

    /// Moves on to the history that ends with `latest`, over writes that cannot be read. False if the two share no term.
    pub fn bridge(&mut self, latest: &[LogPosition]) -> bool {
        let Some((shared, later)) = self.history.fork(latest) else { return false };
        if shared != self.history.end() {
            self.truncate(shared);
        }
        later.iter().for_each(|end| self.history.extend(*end));
        true
    }

    /// Whether a write of `bytes` belongs in a new segment.
    pub fn is_full_for(&self, bytes: u64, segment_bytes: u64) -> bool {
        self.open().bytes > BLOCK && self.open().bytes + bytes > segment_bytes
    }

    /// Whether the log needs this file. Cut bytes are kept for the operator, not for the log.
    pub fn needs(&self, name: Name) -> bool {
        match name {
            Name::Segment(id) if self.spare.is_some_and(|spare| spare.id == id) => true,
            Name::Segment(id) => self.find(id).is_some_and(|at| self.segments[at].bytes > 0),
            Name::Index(id) => self.find(id).is_some() && id != self.open().id,
            Name::Checkpoint(generation) => self.checkpoint.is_some_and(|stored| stored.generation == generation),
            Name::Cut(_) => false,
        }
    }
}
