//! The events of an ordered log that wait behind a long queue of their key, and are not kept in memory one by one.
//!
//! Once a key's queue is full, the scan *parks* all its later events: it passes them as if they were settled, and notes
//! only the stretch that they lie in. When the queue has run low, that stretch is read again and the key's next events
//! join the queue. They go out once the write that reopens them in the cursor is durable.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use weirline_cursors::{ParkedChange, ParkedKey, Progress, RangeSet};
use weirline_record::KeyHash;

#[derive(Default)]
pub(super) struct Parking {
    keys: BTreeMap<KeyHash, ParkedKey>,
    /// No key begins to be parked below it. An earlier epoch may have settled or delivered some of its events there.
    begins_at: u64,
    /// The keys whose queues have run low, by where their parked events begin.
    hungry: BTreeSet<(u64, KeyHash)>,
    /// Reads go round the hungry keys from here, so that one whose events lie far apart cannot starve the others.
    read_from: u64,
    /// Positions that consumers have been told are lost, so that keys which share a stretch report it once.
    reported: RangeSet,
    /// Back in their queues, and not yet reopened for certain.
    reopening: RangeSet,
    unwritten: BTreeSet<KeyHash>,
    version: u64,
}

impl Parking {
    pub fn recover(progress: &Progress) -> Parking {
        let last = [progress.settled.ranges().next_back(), progress.failures.iter().next_back().map(|it| it.0)];
        let keys = progress.parked.keys.clone();
        Parking {
            begins_at: last.into_iter().flatten().map(|range| range.end).max().unwrap_or(0),
            hungry: keys.iter().map(|(&key, parked)| (parked.from, key)).collect(),
            keys,
            version: progress.parked.version,
            ..Parking::default()
        }
    }

    /// The number of keys.
    pub fn len(&self) -> usize {
        self.keys.len()
    }

    pub fn is_empty(&self) -> bool {
        self.keys.is_empty()
    }

    /// Whether `position` lies past all that earlier epochs have touched.
    pub fn may_begin_at(&self, position: u64) -> bool {
        position >= self.begins_at
    }

    /// Where the key's parked events begin, if it has any.
    pub fn start_of(&self, key: KeyHash) -> Option<u64> {
        self.keys.get(&key).map(|parked| parked.from)
    }

    pub fn park(&mut self, key: KeyHash, position: u64) {
        let parked = self.keys.entry(key).or_insert(ParkedKey { from: position, to: position, events: 0 });
        // One below `to` was counted in an earlier epoch.
        if position >= parked.to {
            (parked.to, parked.events) = (position + 1, parked.events + 1);
            self.unwritten.insert(key);
        }
    }

    pub fn set_hungry(&mut self, key: KeyHash, is_hungry: bool) {
        let Some(from) = self.start_of(key) else { return };
        if is_hungry {
            self.hungry.insert((from, key));
        } else {
            self.hungry.remove(&(from, key));
        }
    }

    /// The hungry key whose turn it is, and where its events begin. All that lies below `scanned` has been looked at:
    /// further on, a key may have earlier events that are not in its queue yet.
    pub fn next_hungry(&self, scanned: u64) -> Option<(u64, KeyHash)> {
        let first_from = |from| self.hungry.range((from, KeyHash(0))..).next().filter(|(from, _)| *from < scanned);
        first_from(self.read_from).or_else(|| first_from(0)).copied()
    }

    /// Counts one of the key's parked events as found.
    pub fn unpark(&mut self, key: KeyHash) {
        self.keys.entry(key).and_modify(|parked| parked.events = parked.events.saturating_sub(1));
        self.unwritten.insert(key);
    }

    pub fn reopen(&mut self, position: u64) {
        self.reopening.insert(position..position + 1);
    }

    /// Says that the key has no parked event below `position`. If none is left, returns how many were never found.
    pub fn advance(&mut self, key: KeyHash, position: u64) -> u64 {
        let Some(parked) = self.keys.get_mut(&key) else { return 0 };
        let was_hungry = self.hungry.remove(&(parked.from, key));
        parked.from = position;
        if parked.from < parked.to {
            self.hungry.extend(was_hungry.then_some((position, key)));
            return 0;
        }
        self.unwritten.insert(key);
        let lost = self.keys.remove(&key).map_or(0, |parked| parked.events);
        if self.keys.is_empty() {
            self.reported = RangeSet::default();
        }
        lost
    }

    /// The hungry keys whose events begin in a stretch that has been read. The next turn is of those beyond it.
    pub fn end_turn(&mut self, read: Range<u64>) -> Vec<KeyHash> {
        self.read_from = read.end + 1;
        self.hungry.range((read.start, KeyHash(0))..(read.end, KeyHash(0))).map(|&(_, key)| key).collect()
    }

    /// Gives up the key's events below `end`. Returns the stretches to report, and a count as [`Parking::advance`] does.
    pub fn lose(&mut self, key: KeyHash, end: u64) -> (Vec<Range<u64>>, u64) {
        let lost = self.keys.get(&key).map_or(0..0, |parked| parked.from..parked.to.min(end));
        let unreported = self.reported.missing(lost.clone());
        self.reported.insert(lost);
        self.unwritten.insert(key);
        (unreported, self.advance(key, end))
    }

    pub fn is_reopening(&self) -> bool {
        !self.reopening.is_empty()
    }

    pub fn has_unwritten(&self) -> bool {
        !self.unwritten.is_empty()
    }

    pub fn take_change(&mut self) -> ParkedChange {
        let keys = std::mem::take(&mut self.unwritten).into_iter().map(|key| (key, self.keys.get(&key).copied()));
        let (keys, reopened): (Vec<_>, Vec<_>) = (keys.collect(), self.reopening.ranges().collect());
        self.version += u64::from(!keys.is_empty() || !reopened.is_empty());
        ParkedChange { version: self.version, keys, reopened }
    }

    pub fn written(&mut self, change: &ParkedChange, durable: bool) {
        if durable {
            change.reopened.iter().for_each(|range| self.reopening.remove(range.clone()));
        } else {
            self.unwritten.extend(change.keys.iter().map(|&(key, _)| key));
        }
    }
}
