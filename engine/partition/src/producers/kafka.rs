//! Kafka's idempotent producers. Their sequence counts events and not batches, and starts again in each epoch.
//!
//! An id tells the day on which it was given. So a partition knows whether it can have forgotten a producer. If it cannot,
//! a first batch must have the sequence 0, and no batch overtakes one that a change of leader has lost. If it can, any
//! sequence is taken, as in Kafka, whose clients do not all survive a refusal.

use serde::{Deserialize, Serialize};
use weirline_core::{Code, Problem};
use weirline_record::ProducerId;

use super::table::Placed;

const DAY_MS: u64 = 86_400_000;
const RANDOM_BITS: u32 = 47;
/// A sequence is the epoch above this many bits of the count, which wraps around.
const COUNT_BITS: u32 = 31;
const COUNT: u64 = (1 << COUNT_BITS) - 1;

/// It fits 63 bits until the year 2149, and is not 0.
pub fn new_kafka_producer(now_ms: u64, random: u64) -> ProducerId {
    ProducerId((now_ms / DAY_MS).clamp(1, u16::MAX.into()) << RANDOM_BITS | random >> (64 - RANDOM_BITS))
}

/// The sequence of a batch of Kafka records, from Kafka's epoch and its number for the first record.
pub fn kafka_sequence(epoch: u16, first: u32) -> u64 {
    u64::from(epoch) << COUNT_BITS | u64::from(first) & COUNT
}

/// No producer that has been forgotten was heard after this time.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(super) struct Forgotten(Option<u64>);

impl Forgotten {
    pub(super) fn note(&mut self, last_ms: u64) {
        self.0 = self.0.max(Some(last_ms));
    }
}

/// Finds a batch among its producer's. `None` if it is the next.
pub(super) fn earlier_attempt<T>(
    (id, sequence, events): (ProducerId, u64, u32),
    forgotten: Forgotten,
    newest_first: impl Iterator<Item = (Placed, T)>,
) -> Result<Option<(Placed, T)>, Problem> {
    let (epoch, first, mut newest_first) = (sequence >> COUNT_BITS, sequence & COUNT, newest_first.peekable());
    let expected = match newest_first.peek().map(|(last, _)| *last) {
        // The day before, since the clock that gave the id may run ahead.
        None if forgotten.0.is_some_and(|ms| ms / DAY_MS + 1 >= id.0 >> RANDOM_BITS) => first,
        Some(last) if epoch < last.sequence >> COUNT_BITS => {
            return Err(Problem::new(Code::UnknownProducer, "the producer has begun a later epoch"));
        }
        Some(last) if epoch == last.sequence >> COUNT_BITS => (last.sequence + u64::from(last.events)) & COUNT,
        _ => 0,
    };
    if first == expected {
        return Ok(None);
    }
    let earlier = newest_first.find(|(placed, _)| (placed.sequence, placed.events) == (sequence, events));
    let out_of_turn =
        || Problem::new(Code::OutOfSequence, format!("the producer's next record is {expected}, not {first}"));
    earlier.map(Some).ok_or_else(out_of_turn)
}
