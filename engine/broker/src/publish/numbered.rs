//! A caller's own producer id and sequence for loose events, so that it may repeat the request through any node.
//!
//! All that follows from them depends on the request alone. So a repeat makes the same batches for the same partitions.
//! Once the topic's routing has changed, the request goes by each recent one in turn, with what the one before refused.

use weirline_core::Problem;
use weirline_partition::{HIGHEST_REQUEST_NUMBER, sparse_sequence};
use weirline_record::{EventRef, KeyHash, PartitionId, ProducerId, identity_hash};

const NAME_BYTES: usize = 128;
const GOLDEN_RATIO: u64 = 0x9e37_79b9_7f4a_7c15;

#[derive(Clone, Copy, Debug)]
pub struct Numbered {
    producer: ProducerId,
    number: u64,
}

/// One that has no special meaning.
fn ordinary_id(hash: u64) -> ProducerId {
    ProducerId(if ProducerId(hash).is_scheduler() { hash >> 1 } else { hash.max(1) })
}

impl Numbered {
    pub fn new(producer: &str, sequence: u64) -> Result<Numbered, Problem> {
        if !(1..=NAME_BYTES).contains(&producer.len()) {
            return Err(Problem::invalid(format!("producer must have from 1 to {NAME_BYTES} bytes")));
        }
        if sequence > HIGHEST_REQUEST_NUMBER {
            return Err(Problem::invalid(format!("sequence must be at most {HIGHEST_REQUEST_NUMBER}")));
        }
        Ok(Numbered { producer: ordinary_id(KeyHash::of(producer).0), number: sequence })
    }

    /// Each routing has its own, since a partition may get a batch of one request under each.
    pub(super) fn producer_under(self, routing: u32) -> ProducerId {
        ordinary_id(self.producer.0 ^ u64::from(routing).wrapping_mul(GOLDEN_RATIO))
    }

    pub(super) fn keyless_partition(self, partitions: u32) -> PartitionId {
        let mixed = self.producer.0.wrapping_add(self.number).wrapping_mul(GOLDEN_RATIO) >> 32;
        PartitionId(((mixed * u64::from(partitions)) >> 32) as u32)
    }

    /// The sequence of the batch that holds `events`.
    pub(super) fn sequence<'a>(self, events: impl Iterator<Item = EventRef<'a>>) -> u64 {
        let add = |sum: u64, event: EventRef<'_>| {
            (sum.rotate_left(5) ^ identity_hash(event.source(), event.id()) as u64).wrapping_mul(GOLDEN_RATIO)
        };
        sparse_sequence(self.number, events.fold(0, add))
    }
}
