//! The last batches of some producers, in the order of their silence.

use std::collections::{BTreeMap, VecDeque};

use serde::{Deserialize, Serialize};
use weirline_record::{Offset, ProducerId};

/// How many of a producer's batches are remembered, and so how many it may have in flight.
pub(super) const REMEMBERED_BATCHES: usize = 32;

/// Where one batch went.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Placed {
    pub(crate) sequence: u64,
    pub(crate) offset: Offset,
    /// The events stored: fewer than were sent if some were duplicates.
    pub(crate) events: u32,
}

#[derive(Default, Serialize, Deserialize)]
pub(super) struct Producer {
    /// The oldest first.
    batches: VecDeque<Placed>,
    last_index: u64,
    pub(super) last_ms: u64,
}

impl Producer {
    pub(super) fn batches(&self) -> impl DoubleEndedIterator<Item = Placed> {
        self.batches.iter().copied()
    }

    pub(super) fn last_sequence(&self) -> u64 {
        self.batches.back().map_or(0, |placed| placed.sequence)
    }

    /// Notes the batch at `index`.
    pub(super) fn record(&mut self, placed: Placed, index: u64, now_ms: u64) {
        if self.batches.len() == REMEMBERED_BATCHES {
            self.batches.pop_front();
        }
        self.batches.push_back(placed);
        (self.last_index, self.last_ms) = (index, now_ms);
    }

    pub(super) fn keep_last(&mut self, batches: usize) {
        self.batches.drain(..self.batches.len().saturating_sub(batches));
        self.batches.shrink_to_fit();
    }
}

/// A checkpoint of format 1 holds one of these, in this layout.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Table {
    by_id: BTreeMap<ProducerId, Producer>,
    /// By the log index of their last batch.
    by_age: BTreeMap<u64, ProducerId>,
}

impl Table {
    pub(super) fn len(&self) -> usize {
        self.by_id.len()
    }

    pub(super) fn get(&self, id: ProducerId) -> Option<&Producer> {
        self.by_id.get(&id)
    }

    pub(super) fn insert(&mut self, id: ProducerId, producer: Producer) {
        self.by_age.insert(producer.last_index, id);
        self.by_id.insert(id, producer);
    }

    pub(super) fn remove(&mut self, id: ProducerId) -> Option<Producer> {
        self.by_id.remove(&id).inspect(|producer| _ = self.by_age.remove(&producer.last_index))
    }

    /// For how long the longest silent producer has been so.
    pub(super) fn longest_silence_ms(&self, now_ms: u64) -> Option<u64> {
        self.by_age.first_key_value().map(|(_, id)| now_ms.saturating_sub(self.by_id[id].last_ms))
    }

    pub(super) fn remove_longest_silent(&mut self) -> Option<(ProducerId, Producer)> {
        self.by_age.pop_first().and_then(|(_, id)| self.by_id.remove_entry(&id))
    }
}
