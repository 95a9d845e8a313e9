//! How a cursor's events came to be settled, where that was not by an ack.
//!
//! The events that filters passed over are not recorded one by one. A stretch names the filters that judged it, and
//! whoever has an event evaluates these again. So the size follows the edits of the filters, and not the events.

use std::collections::BTreeMap;
use std::ops::Range;

use serde::{Deserialize, Serialize};
use weirline_record::KeyHash;

use crate::{Progress, RangeMap};

/// Past this many ranges, a cursor forgets how its oldest events were settled.
pub const MARKS_PER_CURSOR: usize = 100_000;

/// How often a subscription's filters and a subscriber's own had been edited.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct FilterEditions {
    pub subscription: u32,
    pub subscriber: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Mark {
    /// Those that matched these filters were delivered, and the others passed over.
    Judged(FilterEditions),
    Expired,
    Purged,
    /// By the cursor's start, or by a seek.
    Skipped,
}

/// Marks on all events of a stretch, or on those of one key that were parked in it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Marks {
    all: RangeMap<Mark>,
    by_key: BTreeMap<KeyHash, RangeMap<Mark>>,
    /// Nothing is recorded of the events below it.
    start: u64,
}

/// Any mark but [`Mark::Judged`] is on a settled event, and stays.
fn mark_open(marks: &mut RangeMap<Mark>, range: Range<u64>, mark: Mark) {
    let mut parts = marks.missing(range.clone());
    parts.extend(marks.within(range).filter(|(_, old)| matches!(old, Mark::Judged(_))).map(|(part, _)| part));
    parts.into_iter().for_each(|part| marks.set(part, mark));
}

impl Marks {
    /// `None` if the event has not been looked at, or nothing is recorded of it.
    pub fn of(&self, offset: u64, key: Option<KeyHash>) -> Option<Mark> {
        let at = |marks: &RangeMap<Mark>| marks.get(offset).map(|(_, &mark)| mark);
        match at(&self.all) {
            None | Some(Mark::Judged(_)) => key.and_then(|key| at(self.by_key.get(&key)?)).or(at(&self.all)),
            settled => settled,
        }
    }

    pub fn ranges(&self) -> usize {
        self.all.len() + self.by_key.values().map(RangeMap::len).sum::<usize>()
    }

    pub fn mark(&mut self, range: Range<u64>, mark: Mark) {
        mark_open(&mut self.all, range.start.max(self.start)..range.end.max(self.start), mark);
    }

    /// Marks the events of one key, unless the whole stretch says the same.
    pub fn mark_key(&mut self, key: KeyHash, range: Range<u64>, mark: Mark) {
        let range = range.start.max(self.start)..range.end.max(self.start);
        let agrees = |(_, other): (_, &Mark)| *other == mark || !matches!(other, Mark::Judged(_));
        let is_said = self.all.missing(range.clone()).is_empty() && self.all.within(range.clone()).all(agrees);
        if !range.is_empty() && (!is_said || self.by_key.contains_key(&key)) {
            mark_open(self.by_key.entry(key).or_default(), range, mark);
        }
    }

    pub fn forget_below(&mut self, start: u64) {
        if start > self.start {
            self.start = start;
            self.remove(0..start);
        }
    }

    /// Adds what a holder has recorded since.
    pub fn extend(&mut self, later: &Marks) {
        self.forget_below(later.start);
        later.all.iter().for_each(|(range, &mark)| self.mark(range, mark));
        for (&key, marks) in &later.by_key {
            marks.iter().for_each(|(range, &mark)| self.mark_key(key, range, mark));
        }
    }

    /// Follows a cursor that is put at `offset`: what was open below it is skipped, and all from it on is open again.
    pub(crate) fn seek(&mut self, before: &Progress, offset: u64) {
        self.remove(offset..u64::MAX);
        self.start = self.start.min(offset);
        for (&key, parked) in &before.parked.keys {
            self.mark_key(key, parked.from..parked.to.min(offset), Mark::Skipped);
        }
        before.settled.missing(0..offset).into_iter().for_each(|open| self.mark(open, Mark::Skipped));
        self.keep_to_limit();
    }

    /// Goes well below the limit, so that this is seldom done.
    pub(crate) fn keep_to_limit(&mut self) {
        if self.ranges() > MARKS_PER_CURSOR {
            let ranges = self.by_key.values().chain([&self.all]).flat_map(RangeMap::iter);
            let mut ends: Vec<u64> = ranges.map(|(range, _)| range.end).collect();
            let last_forgotten = ends.len() - MARKS_PER_CURSOR / 10 * 9;
            self.forget_below(*ends.select_nth_unstable(last_forgotten).1);
        }
    }

    fn remove(&mut self, range: Range<u64>) {
        self.all.remove(range.clone());
        self.by_key.retain(|_, marks| {
            marks.remove(range.clone());
            !marks.is_empty()
        });
    }
}
