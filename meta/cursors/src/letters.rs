//! Where a cursor's dead letters are in its subscription's dead-letter log, and what it is to deliver again.
//!
//! Events that follow one another in both logs are one run, so the size follows the runs and not the letters.

use std::ops::Range;

use serde::{Deserialize, Serialize};
use weirline_record::Offset;

use crate::{Lane, RangeMap, RangeSet};

/// At this many, events that have used up their attempts stay unsettled until some are replayed or purged.
pub const LETTER_RUNS_PER_CURSOR: usize = 100_000;

/// How far each position of a run is from its counterpart in another sequence.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct Shift(i64);

impl Shift {
    fn between(position: u64, counterpart: Offset) -> Shift {
        Shift(counterpart.0.wrapping_sub(position).cast_signed())
    }

    fn of(self, position: u64) -> Offset {
        Offset(position.wrapping_add_signed(self.0))
    }
}

/// A dead letter on its way out again.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Replay {
    /// In its own partition.
    pub offset: Offset,
    /// In the dead-letter log.
    pub stored_at: Offset,
}

/// Events of the partition itself that are on their way out again.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ReplayedRange {
    /// Of the replay that they are part of.
    pub id: u64,
    pub generations: Range<u64>,
    /// Of the first.
    pub offset: Offset,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Letters {
    /// By the event's offset in its own partition, so that an event is never here twice.
    kept: RangeMap<Shift>,
    /// The replays that are not settled, by generation: the shifts to their offsets and to their records.
    replays: RangeMap<(Shift, Shift)>,
    last_generation: u64,
    /// The replays of ranges that are not settled, by generation: the shift to their offsets, and their ids.
    ranges: RangeMap<(Shift, u64)>,
    /// The id of the last of those that was queued.
    last_range: u64,
}

fn count<V: Clone + PartialEq>(map: &RangeMap<V>) -> u64 {
    map.iter().map(|(range, _)| range.end - range.start).sum()
}

impl Letters {
    /// None yet, of a cursor whose replays have used the generations up to this one.
    pub fn after_generation(last_generation: u64) -> Letters {
        Letters { last_generation, ..Letters::default() }
    }

    pub fn count(&self) -> u64 {
        count(&self.kept)
    }

    pub fn replay_count(&self) -> u64 {
        count(&self.replays) + count(&self.ranges)
    }

    /// Whether there is neither a dead letter nor a replay.
    pub fn is_empty(&self) -> bool {
        self.kept.is_empty() && self.replays.is_empty() && self.ranges.is_empty()
    }

    /// Whether events of `lane` can become dead letters. A replayed letter keeps its place, as it may become one again.
    pub fn has_room_for(&self, lane: Lane) -> bool {
        (lane == Lane::Replay && self.ranges.is_empty())
            || self.kept.len() + self.replays.len() < LETTER_RUNS_PER_CURSOR
    }

    /// The generation that the next replayed event takes. The first is 1.
    pub fn next_generation(&self) -> u64 {
        self.last_generation + 1
    }

    /// A copy without the letters that are kept.
    pub fn only_replays(&self) -> Letters {
        Letters { kept: RangeMap::default(), replays: self.replays.clone(), ranges: self.ranges.clone(), ..*self }
    }

    /// The runs within `offsets`, each with the place of its first record.
    pub fn runs(&self, offsets: Range<u64>) -> impl Iterator<Item = (Range<u64>, Offset)> {
        self.kept.within(offsets).map(|(run, shift)| (run.clone(), shift.of(run.start)))
    }

    /// The runs of replays within `generations`, each with its first.
    pub fn replays(&self, generations: Range<u64>) -> impl Iterator<Item = (Range<u64>, Replay)> {
        self.replays.within(generations).map(|(run, (offset, stored_at))| {
            (run.clone(), Replay { offset: offset.of(run.start), stored_at: stored_at.of(run.start) })
        })
    }

    /// The runs of replayed ranges within `generations`.
    pub fn ranges(&self, generations: Range<u64>) -> impl Iterator<Item = ReplayedRange> {
        self.ranges.within(generations).map(|(generations, &(shift, id))| ReplayedRange {
            id,
            offset: shift.of(generations.start),
            generations,
        })
    }

    /// The id of the last replay of a range that it has been given, or 0.
    pub fn last_range(&self) -> u64 {
        self.last_range
    }

    /// Queues `offsets` of the partition, unless it has been given this replay or a later one.
    pub(crate) fn queue_range(&mut self, id: u64, offsets: Range<u64>) {
        if id > self.last_range {
            let (first, count) = (self.next_generation(), offsets.end.saturating_sub(offsets.start));
            self.ranges.set(first..first + count, (Shift::between(first, Offset(offsets.start)), id));
            (self.last_generation, self.last_range) = (self.last_generation + count, id);
        }
    }

    /// The records that a dead letter or a replay points to.
    pub fn records(&self) -> impl Iterator<Item = Range<Offset>> {
        let replays = self.replays(0..u64::MAX).map(|(run, first)| (run, first.stored_at));
        self.runs(0..u64::MAX).chain(replays).map(|(run, first)| first..first + (run.end - run.start))
    }

    /// Makes dead letters of `positions`, whose records follow one another from `stored_at`, and says how many.
    pub fn add(&mut self, lane: Lane, positions: Range<u64>, stored_at: Offset) -> u64 {
        let runs: Vec<(Range<u64>, Offset)> = match lane {
            Lane::Log => vec![(positions.clone(), Offset(positions.start))],
            Lane::Replay => {
                let letters = self.replays(positions.clone()).map(|(run, first)| (run, first.offset));
                letters.chain(self.ranges(positions.clone()).map(|run| (run.generations, run.offset))).collect()
            }
        };
        for (run, Offset(first)) in &runs {
            let shift = Shift::between(*first, stored_at + (run.start - positions.start));
            self.kept.set(*first..first + (run.end - run.start), shift);
        }
        runs.iter().map(|(run, _)| run.end - run.start).sum()
    }

    /// Queues `count` records, from `first` on, under the generations from `generation` on.
    pub fn queue_replays(&mut self, generation: u64, count: u64, first: Replay) {
        let shifts = (Shift::between(generation, first.offset), Shift::between(generation, first.stored_at));
        self.replays.set(generation..generation + count, shifts);
        self.last_generation = self.last_generation.max(generation + count - 1);
    }

    pub(crate) fn withdraw(&mut self, offsets: Range<u64>) {
        self.kept.remove(offsets);
    }

    pub(crate) fn end_replays(&mut self, generations: Range<u64>) {
        self.replays.remove(generations.clone());
        self.ranges.remove(generations);
    }

    /// Removes the letters at `offsets`, or all, queues them for delivery if `replay`, and gives their offsets. With
    /// `records`, a letter whose record is not among them stays.
    pub(crate) fn take(
        &mut self,
        offsets: Option<&[Offset]>,
        records: Option<&RangeSet>,
        replay: bool,
    ) -> Vec<Range<u64>> {
        let mut taken = RangeMap::default();
        match offsets {
            None => taken = std::mem::take(&mut self.kept),
            Some(_) if self.kept.is_empty() => {}
            Some(offsets) => {
                for &Offset(offset) in offsets {
                    if let Some((_, &shift)) = self.kept.get(offset) {
                        self.kept.remove(offset..offset + 1);
                        taken.set(offset..offset + 1, shift);
                    }
                }
            }
        }
        if let Some(records) = records {
            for (run, &shift) in taken.clone().iter() {
                let Offset(first) = shift.of(run.start);
                for spared in records.missing(first..first + (run.end - run.start)) {
                    let offsets = run.start + (spared.start - first)..run.start + (spared.end - first);
                    taken.remove(offsets.clone());
                    self.kept.set(offsets, shift);
                }
            }
        }
        for (run, shift) in taken.iter().filter(|_| replay) {
            let first = Replay { offset: Offset(run.start), stored_at: shift.of(run.start) };
            self.queue_replays(self.next_generation(), run.end - run.start, first);
        }
        taken.iter().map(|(run, _)| run).collect()
    }
}
