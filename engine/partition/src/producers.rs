//! The last batches of each producer, so that a retry is answered and not stored again.

use std::collections::{BTreeMap, VecDeque};

use serde::{Deserialize, Serialize};
use weirline_record::{Offset, ProducerId};

/// How many of a producer's batches are remembered, and so how many it may have in flight.
const REMEMBERED_BATCHES: usize = 32;
/// A producer that has been silent for this long is forgotten.
const IDLE_LIMIT_MS: u64 = 60 * 60 * 1000;

/// Where one batch went.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Placed {
    pub(crate) sequence: u64,
    pub(crate) offset: Offset,
    /// The events stored: fewer than were sent if some were duplicates.
    pub(crate) events: u32,
}

#[derive(Serialize, Deserialize)]
struct Producer {
    batches: VecDeque<Placed>,
    last_index: u64,
    last_ms: u64,
}

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Producers {
    by_id: BTreeMap<ProducerId, Producer>,
    /// By the log index of their last batch: the longest silent first.
    by_age: BTreeMap<u64, ProducerId>,
}

impl Producers {
    /// A producer's remembered batches, the oldest first.
    pub(crate) fn batches(&self, id: ProducerId) -> impl DoubleEndedIterator<Item = Placed> {
        self.by_id.get(&id).into_iter().flat_map(|producer| producer.batches.iter().copied())
    }

    /// Notes the batch at `index`, keeping at most `limit` producers.
    pub(crate) fn record(&mut self, id: ProducerId, placed: Placed, index: u64, now_ms: u64, limit: usize) {
        let producer = self.by_id.entry(id).or_insert(Producer { batches: VecDeque::new(), last_index: 0, last_ms: 0 });
        if producer.batches.len() == REMEMBERED_BATCHES {
            producer.batches.pop_front();
        }
        producer.batches.push_back(placed);
        self.by_age.remove(&producer.last_index);
        (producer.last_index, producer.last_ms) = (index, now_ms);
        self.by_age.insert(index, id);
        while let Some(oldest) = self.by_age.first_entry()
            && (self.by_id.len() > limit || self.by_id[oldest.get()].last_ms + IDLE_LIMIT_MS < now_ms)
        {
            self.by_id.remove(&oldest.remove());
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
        (0..40).for_each(|sequence| producers.record(ProducerId(1), placed(sequence), sequence + 1, 0, 9));
        assert!(producers.batches(ProducerId(1)).map(|batch| batch.sequence).eq(8..40));
    }

    #[test]
    fn longest_silent_producer_is_forgotten_at_the_limit() {
        let mut producers = Producers::default();
        for (index, id) in [(1, 1), (2, 2), (3, 1), (4, 3)] {
            producers.record(ProducerId(id), placed(0), index, 0, 2);
        }
        assert_eq!(known(&producers), [1, 3]);
    }

    #[test]
    fn idle_producer_is_forgotten() {
        let mut producers = Producers::default();
        producers.record(ProducerId(1), placed(0), 1, 0, 9);
        producers.record(ProducerId(2), placed(0), 2, IDLE_LIMIT_MS, 9);
        assert_eq!(known(&producers), [1, 2]);
        producers.record(ProducerId(2), placed(1), 3, IDLE_LIMIT_MS + 1, 9);
        assert_eq!(known(&producers), [2]);
    }
}
