//! Sequences with gaps, for a producer that numbers its requests and does not know which partitions each one reaches.
//!
//! Such a sequence is a flag, the request's number and a fingerprint of the batch. Any higher number is the next. The
//! fingerprint keeps a number that is used again for other events from passing for a retry, which would lose them.

use serde::{Deserialize, Serialize};
use weirline_core::{Code, Problem};

use super::table::Placed;

const FLAG: u64 = 1 << 63;
const FINGERPRINT_BITS: u32 = 20;
/// Room for a time in milliseconds.
pub const HIGHEST_REQUEST_NUMBER: u64 = (FLAG >> FINGERPRINT_BITS) - 1;

/// A lower number is a count and no time, so it cannot be compared with other producers'.
const EARLIEST_MS: u64 = 1 << 32;
/// How far a forgotten producer's clock is believed to be ahead. It turns away those whose clocks are right.
const AHEAD_LIMIT_MS: u64 = 5000;

/// The latest time that a forgotten producer has used for a number. It stands for all of them.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(super) struct Forgotten(u64);

impl Forgotten {
    pub(super) fn note(&mut self, sequence: u64) {
        self.0 = self.0.max(number_of(sequence));
    }
}

pub(super) fn is_timed(sequence: u64, sent_ms: u64) -> bool {
    (EARLIEST_MS..=sent_ms + AHEAD_LIMIT_MS).contains(&number_of(sequence))
}

/// The sequence of one partition's share of a request.
pub fn sparse_sequence(number: u64, fingerprint: u64) -> u64 {
    FLAG | (number << FINGERPRINT_BITS) | (fingerprint >> (u64::BITS - FINGERPRINT_BITS))
}

pub(super) fn is_sparse(sequence: u64) -> bool {
    sequence & FLAG != 0
}

fn number_of(sequence: u64) -> u64 {
    (sequence & !FLAG) >> FINGERPRINT_BITS
}

/// Finds `sequence` among its producer's batches. `None` if it is new.
pub(super) fn earlier_attempt<T>(
    sequence: u64,
    forgotten: Forgotten,
    newest_first: impl Iterator<Item = (Placed, T)>,
) -> Result<Option<(Placed, T)>, Problem> {
    let (number, mut newest_first) = (number_of(sequence), newest_first.peekable());
    let latest = newest_first.peek().map(|(placed, _)| number_of(placed.sequence));
    if latest.is_none() && (EARLIEST_MS..=forgotten.0).contains(&number) {
        let detail = format!("the producer is not known, and a forgotten one has used sequences up to {}", forgotten.0);
        return Err(Problem::new(Code::UnknownProducer, detail));
    }
    let Some(latest) = latest.filter(|&latest| latest >= number) else { return Ok(None) };
    let refusal = |detail| Problem::new(Code::OutOfSequence, detail);
    match newest_first.find(|(placed, _)| number_of(placed.sequence) <= number) {
        Some(earlier) if earlier.0.sequence == sequence => Ok(Some(earlier)),
        Some((placed, _)) if number_of(placed.sequence) == number => {
            Err(refusal(format!("the producer has used sequence {number} for other events")))
        }
        older => {
            let problem = refusal(format!("the producer has gone on to sequence {latest}, past {number}"));
            // What lies before all that is remembered may have been stored.
            Err(if older.is_some() { problem } else { problem.with_unknown_outcome() })
        }
    }
}
