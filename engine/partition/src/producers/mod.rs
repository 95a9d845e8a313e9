//! What a partition remembers of its producers, so that a retry is answered and not stored again.
//!
//! A producer that falls silent leaves the active table. If its sequences tell the time, one number then stands for it and
//! turns its retries away. Any other could not be told from a new producer, so its last batches move to the silent table.
//! None leaves that while it may still be retrying: a partition would rather turn new producers away.

mod dense;
mod kafka;
mod sparse;
mod table;

use serde::{Deserialize, Serialize};
use weirline_core::Problem;
use weirline_record::{Batch, ProducerId};

pub use self::kafka::{kafka_sequence, new_kafka_producer};
pub use self::sparse::{HIGHEST_REQUEST_NUMBER, sparse_sequence};
pub(crate) use self::table::{Placed, Table};

const MINUTE_MS: u64 = 60_000;
pub(crate) const ACTIVE_MS: u64 = 60 * MINUTE_MS;
const SILENT_MS: u64 = 7 * 24 * 60 * MINUTE_MS;
/// Three times as long as any known client retries by default.
const RETRY_MS: u64 = 15 * MINUTE_MS;
const SILENT_PRODUCERS: usize = if cfg!(test) { 3 } else { 100_000 };
/// As many as a Kafka producer has in flight.
const SILENT_BATCHES: usize = 5;

/// How a producer counts.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Numbering {
    Dense,
    Sparse,
    Kafka,
}

impl Numbering {
    fn of(is_kafka: bool, sequence: u64) -> Numbering {
        match sparse::is_sparse(sequence) {
            _ if is_kafka => Numbering::Kafka,
            true => Numbering::Sparse,
            false => Numbering::Dense,
        }
    }

    /// Whether a sequence that was sent at `sent_ms` says so.
    fn tells_time(self, sequence: u64, sent_ms: u64) -> bool {
        match self {
            Numbering::Dense => dense::is_timed(sequence),
            Numbering::Sparse => sparse::is_timed(sequence, sent_ms),
            Numbering::Kafka => false,
        }
    }
}

/// One sending of a batch.
#[derive(Clone, Copy)]
pub(crate) struct Attempt {
    producer: ProducerId,
    sequence: u64,
    events: u32,
    is_kafka: bool,
}

impl Attempt {
    pub(crate) fn of(batch: &Batch) -> Attempt {
        let (producer, sequence) = (batch.producer(), batch.sequence());
        Attempt { producer, sequence, events: batch.count(), is_kafka: batch.is_kafka() }
    }
}

#[derive(Default, Serialize, Deserialize)]
struct Tables {
    active: Table,
    silent: Table,
}

/// What stands for the producers that are in no table. Each numbering has its own, so that none turns another's away.
#[derive(Default, Serialize, Deserialize)]
struct Forgotten {
    dense: dense::Forgotten,
    sparse: sparse::Forgotten,
    kafka: kafka::Forgotten,
}

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Producers {
    /// Ours, then Kafka's, whose ids are apart.
    tables: [Tables; 2],
    forgotten: Forgotten,
}

impl Producers {
    pub(crate) fn of_format_1(active: Table) -> Producers {
        Producers { tables: [Tables { active, ..Tables::default() }, Tables::default()], ..Producers::default() }
    }

    /// Where this batch went before, with its log index if it has not committed yet. `None` if it is its producer's next.
    /// `proposed` are the producer's batches that have not committed, the oldest first.
    pub(crate) fn earlier_attempt(
        &self,
        attempt: Attempt,
        proposed: impl DoubleEndedIterator<Item = (Placed, u64)>,
        now_ms: u64,
    ) -> Result<Option<(Placed, Option<u64>)>, Problem> {
        let Attempt { producer, sequence, events, is_kafka } = attempt;
        let (Tables { active, silent }, numbering) =
            (&self.tables[usize::from(is_kafka)], Numbering::of(is_kafka, sequence));
        let known = active.get(producer).or_else(|| silent.get(producer));
        let committed = known.into_iter().flat_map(|known| known.batches()).map(|placed| (placed, None));
        let mut newest_first = committed.chain(proposed.map(|(placed, index)| (placed, Some(index)))).rev().peekable();

        let is_full = silent.len() > SILENT_PRODUCERS && silent.longest_silence_ms(now_ms) <= Some(RETRY_MS);
        if is_full && newest_first.peek().is_none() && !numbering.tells_time(sequence, now_ms) {
            return Err(Problem::unavailable("the partition has more new producers than it can remember"));
        }
        match numbering {
            Numbering::Dense => dense::earlier_attempt(sequence, self.forgotten.dense, now_ms, newest_first),
            Numbering::Sparse => sparse::earlier_attempt(sequence, self.forgotten.sparse, newest_first),
            Numbering::Kafka => {
                kafka::earlier_attempt((producer, sequence, events), self.forgotten.kafka, newest_first)
            }
        }
    }

    /// As [`Producers::earlier_attempt`], for a log that gets only some of a producer's batches, each just after its
    /// partition has checked the sequence.
    pub(crate) fn remembered(
        &self,
        attempt: Attempt,
        proposed: impl Iterator<Item = (Placed, u64)>,
    ) -> Option<(Placed, Option<u64>)> {
        let Tables { active, silent } = &self.tables[0];
        let known = active.get(attempt.producer).or_else(|| silent.get(attempt.producer));
        let committed = known.into_iter().flat_map(|known| known.batches()).map(|placed| (placed, None));
        let mut batches = committed.chain(proposed.map(|(placed, index)| (placed, Some(index))));
        batches.find(|(placed, _)| placed.sequence == attempt.sequence)
    }

    /// Notes the batch at `index`, keeping at most `limit` producers active.
    pub(crate) fn record(&mut self, attempt: Attempt, placed: Placed, index: u64, now_ms: u64, limit: usize) {
        let (id, Tables { active, silent }) = (attempt.producer, &mut self.tables[usize::from(attempt.is_kafka)]);
        let mut producer = active.remove(id).or_else(|| silent.remove(id)).unwrap_or_default();
        producer.record(placed, index, now_ms);
        active.insert(id, producer);

        while (active.len() > limit || active.longest_silence_ms(now_ms) > Some(ACTIVE_MS))
            && let Some((id, mut producer)) = active.remove_longest_silent()
        {
            let sequence = producer.last_sequence();
            match Numbering::of(attempt.is_kafka, sequence) {
                numbering if !numbering.tells_time(sequence, producer.last_ms) => {
                    producer.keep_last(SILENT_BATCHES);
                    silent.insert(id, producer);
                }
                Numbering::Sparse => self.forgotten.sparse.note(sequence),
                _ => self.forgotten.dense.note(sequence),
            }
        }
        while silent.longest_silence_ms(now_ms)
            > Some(if silent.len() > SILENT_PRODUCERS { RETRY_MS } else { SILENT_MS })
            && let Some((_, producer)) = silent.remove_longest_silent()
        {
            if attempt.is_kafka {
                self.forgotten.kafka.note(producer.last_ms);
            }
        }
    }
}

#[cfg(test)]
mod tests;
