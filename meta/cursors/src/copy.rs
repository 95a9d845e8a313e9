//! A cursor of another cluster, made fit for a mirror of its partition.
//!
//! The copy says nothing of offsets that the mirror lacks: after a promotion other events get those. It is built anew
//! from the ranges of the original, which therefore need not be sound.

use std::ops::Range;

use serde::{Deserialize, Serialize};
use weirline_record::Offset;

use crate::{Cursor, CursorId, Failure, Lane, Letters, Marks, Progress, Record, Tenure};

/// Far beyond any real log, and short of where sums could overflow.
const MOST_RECORDS: u64 = 1 << 52;
const MOST_ATTEMPTS: u32 = 1 << 30;

/// Cursors that replace those of a subscription which follows another cluster's.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Copies {
    /// Later copies have a higher one.
    pub stamp: (u64, u64),
    pub cursors: Vec<(CursorId, Cursor)>,
}

/// `original` under `tenure`, for a log that ends at `end`. Also says whether nothing had to be left out.
pub fn copy_within(original: &Cursor, tenure: Tenure, Offset(end): Offset) -> (Cursor, bool) {
    #[cfg(feature = "planted-faults")]
    let end = if crate::planted::COPY_CURSOR_PAST_END.get() { MOST_RECORDS } else { end };
    let is_whole = reach_of(original).0 <= end;
    let mut log = Progress::default();
    original.log.settled.within(0..end).for_each(|(range, ())| log.settled.insert(range));
    let parked = &original.log.parked;
    if parked.keys.values().all(|key| key.from < key.to && key.to <= end && key.events <= key.to - key.from) {
        log.parked.keys.clone_from(&parked.keys);
    } else {
        // Nobody can tell how many of a key's events lie before the end, so all that may be parked are open again.
        log.settled.remove(parked.floor().unwrap_or(end)..end);
    }
    for (range, failure) in original.log.failures.within(0..end).filter(|(range, _)| !range.is_empty()) {
        let attempts = failure.attempts.min(MOST_ATTEMPTS);
        log.fail(range, &Failure { attempts, round: 0, suspicion: None, ..failure.clone() });
    }

    let mut letters = Letters::default();
    let is_sound = |run: &Range<u64>, record: Offset| !run.is_empty() && record.0 < MOST_RECORDS;
    for (run, record) in original.letters.runs(0..end).filter(|(run, record)| is_sound(run, *record)) {
        letters.add(Lane::Log, run, record);
    }
    for (run, first) in original.letters.replays(0..u64::MAX).filter(|(run, it)| is_sound(run, it.stored_at)) {
        let count = (run.end - run.start).min(end.saturating_sub(first.offset.0));
        if count > 0 && letters.next_generation() < MOST_RECORDS {
            letters.queue_replays(letters.next_generation(), count, first);
        }
    }
    (
        Cursor {
            tenure,
            log,
            replay: Progress::starting_at(1),
            letters,
            record: Record::default(),
            marks: Marks::default(),
        },
        is_whole,
    )
}

/// The offset after the last that a cursor says anything of.
pub fn reach_of(cursor: &Cursor) -> Offset {
    let Progress { settled, failures, parked, .. } = &cursor.log;
    let last = [settled.ranges().next_back(), failures.iter().next_back().map(|(range, _)| range)];
    let letters = cursor.letters.runs(0..u64::MAX).map(|(run, _)| run.end);
    let replays = cursor.letters.replays(0..u64::MAX);
    let replays = replays.map(|(run, first)| first.offset.0.saturating_add(run.end.saturating_sub(run.start)));
    let ends = last.into_iter().flatten().map(|range| range.end).chain(parked.keys.values().map(|key| key.to));
    Offset(ends.chain(letters).chain(replays).max().unwrap_or(0))
}

#[cfg(test)]
mod tests {
    use weirline_record::{Epoch, KeyHash, PartitionId, SubscriberId, SubscriptionId};

    use super::*;
    use crate::{Command, ParkedKey, State, SubscriberKey};

    fn settled_to(floor: u64) -> Cursor {
        Cursor { log: Progress::starting_at(floor), ..Cursor::new(Tenure::default()) }
    }

    #[test]
    fn copy_says_nothing_of_offsets_that_the_mirror_lacks() {
        let mut original = settled_to(100);
        original.letters.add(Lane::Log, 40..60, Offset(7));
        original.letters.add(Lane::Log, 10..12, Offset(0));
        original.letters.take(Some(&[Offset(10), Offset(55)]), None, true);
        let (copy, is_whole) = copy_within(&original, Tenure::default(), Offset(50));
        assert_eq!((copy.floor(), reach_of(&copy), is_whole), (Offset(50), Offset(50), false));
        assert_eq!(Vec::from_iter(copy.letters.runs(0..u64::MAX)), [(11..12, Offset(1)), (40..50, Offset(7))]);
        assert_eq!(copy.letters.replay_count(), 1);
        assert!(copy_within(&original, Tenure::default(), Offset(100)).1);
    }

    #[test]
    fn parked_events_stay_unsettled_in_a_copy() {
        let mut original = settled_to(100);
        original.log.parked.keys.insert(KeyHash(1), ParkedKey { from: 20, to: 80, events: 3 });
        let copy = |end| copy_within(&original, Tenure::default(), Offset(end)).0.log;
        assert_eq!((copy(100).floor(), copy(100).lag(0..100)), (20, 3));
        assert_eq!((copy(50).floor(), copy(50).lag(0..50)), (20, 30));
    }

    #[test]
    fn late_copy_changes_neither_a_newer_copy_nor_a_cursor_that_has_had_a_consumer() {
        let key = SubscriberKey { subscription: SubscriptionId(1), subscriber: SubscriberId(0) };
        let (id, mut state) = (CursorId { key, partition: PartitionId(0) }, State::default());
        let follow = |state: &mut State, stamp, floor| {
            state.apply(Command::Follow(Copies { stamp, cursors: vec![(id, settled_to(floor))] }));
            state.cursor(id).unwrap().floor().0
        };
        assert_eq!(follow(&mut state, (2, 1), 10), 10);
        assert_eq!(follow(&mut state, (1, 9), 20), 10);
        assert_eq!(follow(&mut state, (2, 2), 5), 5);
        state.apply(Command::Advance(vec![(id, Tenure { epoch: Epoch(1), ..Tenure::default() })]));
        assert_eq!(follow(&mut state, (3, 1), 30), 5);
    }
}
