//! The last batches of each producer, so that a retry is answered and not stored again.

use std::collections::{BTreeMap, VecDeque};

use serde::{Deserialize, Serialize};
use weirline_record::{Offset, ProducerId, first_sequence, sequence_ms};

use crate::sparse::{ForgottenUntil, is_sparse};

/// How many of a producer's batches are remembered, and so how many it may have in flight.
const REMEMBERED_BATCHES: usize = 32;
/// A producer that has been silent for this long is forgotten.
const IDLE_LIMIT_MS: u64 = 60 * 60 * 1000;

/// How far a start may be ahead of the leader's clock. Once forgotten, it turns away those whose clocks are right.
const AHEAD_LIMIT_MS: u64 = 60 * 1000;
/// No start but 0 is as early as this, so a producer that counts from 0 never seems to start again.
const EARLIEST_MS: u64 = 1 << 32;

/// Where one batch went.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Placed {
    pub(crate) sequence: u64,
    pub(crate) offset: Offset,
    /// The events stored: fewer than were sent if some were duplicates.
    pub(crate) events: u32,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Producer {
    batches: VecDeque<Placed>,
    last_index: u64,
    pub(crate) last_ms: u64,
}

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Producers {
    by_id: BTreeMap<ProducerId, Producer>,
    /// By the log index of their last batch: the longest silent first.
    by_age: BTreeMap<u64, ProducerId>,
}

/// The highest sequence that a forgotten producer may have sent. It stands for all of them.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(crate) struct Forgotten {
    highest: u64,
    /// Those whose sequences have gaps choose their own numbers, and must not turn the others away.
    pub(crate) sparse: ForgottenUntil,
}

impl Forgotten {
    /// Whether an unknown producer's batch with this sequence is surely its first, and has not been stored before.
    /// That cannot be told of 0, which clients of version 1 start at.
    pub(crate) fn admits(self, sequence: u64, now_ms: u64) -> bool {
        let (ms, least_ms) = (sequence_ms(sequence), self.least_ms());
        let is_timely = (least_ms..=now_ms.max(least_ms) + AHEAD_LIMIT_MS).contains(&ms);
        sequence == 0 || (sequence == first_sequence(ms) && is_timely)
    }

    pub(crate) fn good_start(self, now_ms: u64) -> u64 {
        first_sequence(now_ms.max(self.least_ms()))
    }

    fn least_ms(self) -> u64 {
        sequence_ms(self.highest).max(EARLIEST_MS) + 1
    }

    fn note(&mut self, producer: &Producer) {
        // The batches that it had in flight count too: one of them may look like a start.
        let last = producer.batches.back().map_or(0, |placed| placed.sequence);
        if is_sparse(last) {
            return self.sparse.note(last, producer.last_ms);
        }
        self.highest = self.highest.max(last.saturating_add(REMEMBERED_BATCHES as u64));
    }
}

impl Producers {
    /// A producer's remembered batches, the oldest first.
    pub(crate) fn batches(&self, id: ProducerId) -> impl DoubleEndedIterator<Item = Placed> {
        self.by_id.get(&id).into_iter().flat_map(|producer| producer.batches.iter().copied())
    }

    /// Notes the batch at `index`.
    pub(crate) fn record(&mut self, id: ProducerId, placed: Placed, index: u64, now_ms: u64) {
        let producer = self.by_id.entry(id).or_insert(Producer { batches: VecDeque::new(), last_index: 0, last_ms: 0 });
        if producer.batches.len() == REMEMBERED_BATCHES {
            producer.batches.pop_front();
        }
        producer.batches.push_back(placed);
        self.by_age.remove(&producer.last_index);
        (producer.last_index, producer.last_ms) = (index, now_ms);
        self.by_age.insert(index, id);
    }

    /// Forgets the producers that are idle, and the longest silent beyond `limit`.
    pub(crate) fn trim(&mut self, now_ms: u64, limit: usize, forgotten: &mut Forgotten) {
        self.forget(now_ms, IDLE_LIMIT_MS, limit, |producer| forgotten.note(producer));
    }

    /// Forgets the producers that have been silent for `idle_ms`, and the longest silent beyond `limit`.
    pub(crate) fn forget(&mut self, now_ms: u64, idle_ms: u64, limit: usize, mut each: impl FnMut(&Producer)) {
        while let Some(oldest) = self.by_age.first_entry()
            && (self.by_id.len() > limit || self.by_id[oldest.get()].last_ms + idle_ms < now_ms)
        {
            self.by_id.remove(&oldest.remove()).inspect(&mut each);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn placed(sequence: u64) -> Placed {
        Placed { sequence, offset: Offset(sequence), events: 1 }
    }

    fn known(producers: &Producers) -> Vec<u64> {
        producers.by_id.keys().map(|id| id.0).collect()
    }

    #[test]
    fn only_the_last_32_batches_are_remembered() {
        let mut producers = Producers::default();
        (0..40).for_each(|sequence| producers.record(ProducerId(1), placed(sequence), sequence + 1, 0));
        assert!(producers.batches(ProducerId(1)).map(|batch| batch.sequence).eq(8..40));
    }

    #[test]
    fn longest_silent_producer_is_forgotten_at_the_limit() {
        let mut producers = Producers::default();
        for (index, id) in [(1, 1), (2, 2), (3, 1), (4, 3)] {
            producers.record(ProducerId(id), placed(0), index, 0);
            producers.trim(0, 2, &mut Forgotten::default());
        }
        assert_eq!(known(&producers), [1, 3]);
    }

    #[test]
    fn idle_producer_is_forgotten() {
        let mut producers = Producers::default();
        producers.record(ProducerId(1), placed(0), 1, 0);
        producers.record(ProducerId(2), placed(0), 2, IDLE_LIMIT_MS);
        producers.trim(IDLE_LIMIT_MS, 9, &mut Forgotten::default());
        assert_eq!(known(&producers), [1, 2]);
        producers.trim(IDLE_LIMIT_MS + 1, 9, &mut Forgotten::default());
        assert_eq!(known(&producers), [2]);
    }

    const NOW_MS: u64 = 1_800_000_000_000;

    fn after_forgetting(sequence: u64) -> Forgotten {
        let (mut producers, mut forgotten) = (Producers::default(), Forgotten::default());
        producers.record(ProducerId(1), placed(sequence), 1, 0);
        producers.trim(0, 0, &mut forgotten);
        forgotten
    }

    #[test]
    fn no_batch_that_a_forgotten_producer_had_in_flight_passes_for_a_start() {
        for start in [first_sequence(NOW_MS), first_sequence(1)] {
            for last in [start - 32, start - 1, start, start + 5] {
                assert!((last..=last + 32).all(|sequence| !after_forgetting(last).admits(sequence, NOW_MS)));
            }
        }
        assert!(!Forgotten::default().admits(first_sequence(1), NOW_MS));
        assert!(after_forgetting(first_sequence(NOW_MS - 1)).admits(first_sequence(NOW_MS), NOW_MS));
    }

    #[test]
    fn suggested_start_is_admitted_whatever_the_clocks_have_done() {
        for (forgotten_ms, now_ms) in [(0, 0), (0, NOW_MS), (NOW_MS, NOW_MS), (2 * NOW_MS, NOW_MS)] {
            let forgotten = after_forgetting(first_sequence(forgotten_ms));
            let start = forgotten.good_start(now_ms);
            assert!(forgotten.admits(start, now_ms) && !forgotten.admits(start + 1, now_ms));
            assert!(!forgotten.admits(start + first_sequence(AHEAD_LIMIT_MS + 1), now_ms));
        }
    }
}
