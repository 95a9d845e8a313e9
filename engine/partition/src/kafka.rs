//! Kafka's idempotent producers. Their sequence counts events and not batches, and starts again in each epoch.
//!
//! An id tells the day on which it was given. So a partition knows whether it can have forgotten a producer. If it cannot,
//! a first batch must have the sequence 0, and no batch overtakes one that a change of leader has lost. If it can, any
//! sequence is taken, as in Kafka, whose clients do not all survive a refusal.

use serde::{Deserialize, Serialize};
use weirline_core::{Code, Problem};
use weirline_record::ProducerId;

use crate::producers::{Placed, Producers};

const DAY_MS: u64 = 86_400_000;
/// A producer that has been silent for this long is forgotten.
const IDLE_LIMIT_MS: u64 = 7 * DAY_MS;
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

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct KafkaProducers {
    producers: Producers,
    /// No producer that has been forgotten was heard after this.
    forgotten_ms: Option<u64>,
}

impl KafkaProducers {
    /// Notes the batch at `index`, keeping at most `limit` producers.
    pub fn record(&mut self, id: ProducerId, placed: Placed, index: u64, now_ms: u64, limit: usize) {
        self.producers.record(id, placed, index, now_ms);
        let forgotten = &mut self.forgotten_ms;
        self.producers
            .forget(now_ms, IDLE_LIMIT_MS, limit, |producer| *forgotten = (*forgotten).max(Some(producer.last_ms)));
    }

    /// Where this batch went before, with its log index if it has not committed yet. `None` if it is its producer's next.
    /// `proposed` are the producer's batches that have not committed, the oldest first.
    pub fn earlier_attempt(
        &self,
        (id, sequence, events): (ProducerId, u64, u32),
        proposed: impl DoubleEndedIterator<Item = (Placed, Option<u64>)>,
    ) -> Result<Option<(Placed, Option<u64>)>, Problem> {
        let mut newest_first = self.producers.batches(id).map(|placed| (placed, None)).chain(proposed).rev().peekable();
        let (epoch, first) = (sequence >> COUNT_BITS, sequence & COUNT);
        let expected = match newest_first.peek().map(|(last, _)| *last) {
            // The day before, since the clock that gave the id may run ahead.
            None if self.forgotten_ms.is_some_and(|ms| ms / DAY_MS + 1 >= id.0 >> RANDOM_BITS) => first,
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
}

#[cfg(test)]
mod tests {
    use weirline_record::Offset;

    use super::*;

    const NOW_MS: u64 = 20_000 * DAY_MS;

    /// The first offset of a batch of two records if it is a repeat. One that is taken is stored at `index`.
    fn send(
        all: &mut KafkaProducers,
        id: ProducerId,
        (epoch, first): (u16, u32),
        index: u64,
    ) -> Result<Option<u64>, Code> {
        let sequence = kafka_sequence(epoch, first);
        let earlier = all.earlier_attempt((id, sequence, 2), std::iter::empty()).map_err(|problem| problem.code)?;
        if earlier.is_none() {
            all.record(id, Placed { sequence, offset: Offset(index), events: 2 }, index, NOW_MS, 1);
        }
        Ok(earlier.map(|(placed, _)| placed.offset.0))
    }

    #[test]
    fn sequence_counts_records_from_0_in_each_epoch() {
        let (mut all, id) = (KafkaProducers::default(), new_kafka_producer(NOW_MS, 7 << 40));
        let steps = [
            ((0, 2), Err(Code::OutOfSequence)),
            ((0, 0), Ok(None)),
            ((0, 1), Err(Code::OutOfSequence)),
            ((0, 2), Ok(None)),
            ((0, 0), Ok(Some(2))),
            ((1, 4), Err(Code::OutOfSequence)),
            ((1, 0), Ok(None)),
            ((0, 4), Err(Code::UnknownProducer)),
        ];
        for ((batch, outcome), index) in steps.into_iter().zip(1..) {
            assert_eq!(send(&mut all, id, batch, index), outcome, "{batch:?}");
        }
    }

    #[test]
    fn only_a_producer_that_may_have_been_forgotten_goes_on_from_any_sequence() {
        let (mut all, id) = (KafkaProducers::default(), |ms, random: u64| new_kafka_producer(ms, random << 40));
        assert_eq!([1, 2].map(|n| send(&mut all, id(NOW_MS, n), (0, 0), n)), [Ok(None); 2]);
        assert_eq!(send(&mut all, id(NOW_MS + 2 * DAY_MS, 3), (0, 2), 3), Err(Code::OutOfSequence));
        assert_eq!(send(&mut all, id(NOW_MS, 1), (0, i32::MAX as u32), 4), Ok(None));
        assert_eq!(send(&mut all, id(NOW_MS, 1), (0, 1), 5), Ok(None), "the count wraps around");
    }
}
