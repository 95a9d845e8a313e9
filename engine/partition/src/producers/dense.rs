//! Sequences that count batches, as QUIC has them. They start at a number that grows with the time, or else at 0.

use serde::{Deserialize, Serialize};
use weirline_core::{Code, Problem};
use weirline_record::{first_sequence, sequence_ms, suggest_start};

use super::table::{Placed, REMEMBERED_BATCHES};

/// How far a start may be ahead of the leader's clock. Once forgotten, it turns away those whose clocks are right.
const AHEAD_LIMIT_MS: u64 = 60 * 1000;
/// No start but 0 is as early as this, so a producer that counts from 0 never seems to start again.
const EARLIEST_MS: u64 = 1 << 32;

/// The highest sequence that a forgotten producer may have sent. It stands for all of them.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(super) struct Forgotten(u64);

impl Forgotten {
    /// The batches that it had in flight count too: one of them may look like a start.
    pub(super) fn note(&mut self, last_sequence: u64) {
        self.0 = self.0.max(last_sequence.saturating_add(REMEMBERED_BATCHES as u64));
    }

    /// Whether an unknown producer's batch with this sequence is its first.
    fn admits(self, sequence: u64, now_ms: u64) -> bool {
        let (ms, least_ms) = (sequence_ms(sequence), self.least_ms());
        let is_timely = (least_ms..=now_ms.max(least_ms) + AHEAD_LIMIT_MS).contains(&ms);
        sequence == 0 || (sequence == first_sequence(ms) && is_timely)
    }

    fn good_start(self, now_ms: u64) -> u64 {
        first_sequence(now_ms.max(self.least_ms()))
    }

    fn least_ms(self) -> u64 {
        sequence_ms(self.0).max(EARLIEST_MS) + 1
    }
}

pub(super) fn is_timed(sequence: u64) -> bool {
    sequence_ms(sequence) > EARLIEST_MS
}

/// Finds `sequence` among its producer's batches. `None` if it is the next.
pub(super) fn earlier_attempt<T>(
    sequence: u64,
    forgotten: Forgotten,
    now_ms: u64,
    newest_first: impl Iterator<Item = (Placed, T)>,
) -> Result<Option<(Placed, T)>, Problem> {
    let mut newest_first = newest_first.peekable();
    let Some(next) = newest_first.peek().map(|(placed, _)| placed.sequence.saturating_add(1)) else {
        if forgotten.admits(sequence, now_ms) {
            return Ok(None);
        }
        let cause = format!("the producer is not known, so its batch {sequence} cannot be placed");
        return Err(Problem::new(Code::UnknownProducer, suggest_start(forgotten.good_start(now_ms), &cause)));
    };
    if sequence == next {
        return Ok(None);
    }
    newest_first.find(|(placed, _)| placed.sequence == sequence).map(Some).ok_or_else(|| {
        let problem = Problem::new(Code::OutOfSequence, format!("the producer's next batch is {next}, not {sequence}"));
        // A batch from before what is remembered has been stored, though nobody can say where.
        if sequence < next { problem.with_unknown_outcome() } else { problem }
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    const NOW_MS: u64 = 1_800_000_000_000;

    fn after_forgetting(sequence: u64) -> Forgotten {
        let mut forgotten = Forgotten::default();
        forgotten.note(sequence);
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
