//! Where an idempotent producer's sequence starts.
//!
//! A partition forgets producers, and must then not take a repeat of a first batch for a new producer's. So a sequence
//! starts at a number that grows with the time, as in TCP, and a partition takes no start that is as low as a sequence
//! that it has forgotten. That is safe whatever the clocks say: a wrong clock costs one refusal, which names a good start.

/// A start is a time in milliseconds, shifted by this much.
const COUNT_BITS: u32 = 20;
const SUGGESTION: &str = "start at ";

/// The sequence of the first batch of a producer that begins at this time, in milliseconds since 1970.
pub fn first_sequence(wall_ms: u64) -> u64 {
    wall_ms.min(u64::MAX >> (COUNT_BITS + 1)) << COUNT_BITS
}

/// The time whose start is at or next below `sequence`.
pub fn sequence_ms(sequence: u64) -> u64 {
    sequence >> COUNT_BITS
}

/// The detail of a refusal with `unknown_producer`.
pub fn suggest_start(start: u64, cause: &str) -> String {
    format!("{SUGGESTION}{start}: {cause}")
}

/// The start that such a refusal names. A node that names none takes only 0.
pub fn suggested_start(detail: &str) -> u64 {
    let named = || detail.strip_prefix(SUGGESTION)?.split_once(": ")?.0.parse().ok();
    named().map_or(0, |start| first_sequence(sequence_ms(start)))
}
