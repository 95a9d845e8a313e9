//! What is known about the positions of one lane of a cursor: which are settled, and which have failed.

use std::ops::Range;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::{Parked, RangeMap, RangeSet, Reasons};

/// The two sequences of deliveries that a cursor has.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Lane {
    /// The partition's events. A position is an offset.
    Log,
    /// Replayed dead letters and ranges. A position is a replay generation: each replayed event takes the next, from 1.
    Replay,
}

/// The deliveries of an event that ended without settling it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Failure {
    pub attempts: u32,
    /// When to try again, by the wall clock of the node that wrote it.
    pub retry_at_ms: u64,
    /// The whole wait, which bounds the damage of a clock that is wrong.
    pub wait_ms: u64,
    /// Why the last attempt failed, once there are none left.
    pub reason: Option<Arc<str>>,
    /// The deliveries since the last counted attempt that ended without being counted.
    pub round: u32,
    pub suspicion: Option<Suspicion>,
}

/// What is known against an event that was open when its consumer was lost or fell silent.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Suspicion {
    /// It has failed alone as a suspect, so others go before it until one succeeds.
    pub tried: bool,
    /// Suspects go out in the order of these numbers.
    pub turn: u64,
    /// The most deliveries that its consumer may have open, this one included.
    pub company: u32,
    /// It has failed in company as a suspect, so `company` holds however long the consumer takes.
    pub strict: bool,
    /// It has failed while other events succeeded.
    pub convicted: bool,
    /// The subscriber's successes when it last failed.
    pub successes: u64,
}

impl Suspicion {
    /// The lowest goes out first.
    pub fn rank(&self) -> (bool, u64) {
        (self.tried, self.turn)
    }
}

/// What is known about the positions of one lane. A position that is in neither field has yet to be delivered.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Progress {
    pub settled: RangeSet,
    pub failures: RangeMap<Failure>,
    /// The exceptions to `settled`. None of them has been delivered.
    pub parked: Parked,
    pub reasons: Reasons,
}

impl Progress {
    pub fn starting_at(floor: u64) -> Progress {
        let mut progress = Progress::default();
        progress.settled.insert(0..floor);
        progress
    }

    /// Every position below it is settled.
    pub fn floor(&self) -> u64 {
        self.settled.first_absent(0).min(self.parked.floor().unwrap_or(u64::MAX))
    }

    /// How many of the events that a log keeps are not settled.
    pub fn lag(&self, kept: Range<u64>) -> u64 {
        self.parked.events_from(kept.start) + self.settled.count_missing(kept)
    }

    /// Whether each position of `range` is settled, or its delivery of this attempt and round has ended.
    pub fn has_seen(&self, range: Range<u64>, attempt: u32, round: u32) -> bool {
        let has_ended = |failure: &Failure| (failure.attempts, failure.round) > (attempt.saturating_sub(1), round);
        self.settled.missing(range).into_iter().all(|open| {
            self.failures.missing(open.clone()).is_empty()
                && self.failures.within(open).all(|(_, failure)| has_ended(failure))
        })
    }

    pub(crate) fn settle(&mut self, range: Range<u64>) {
        self.failures.remove(range.clone());
        self.reasons.forget(range.clone());
        self.settled.insert(range);
    }

    /// A reason is taken only for the failure that is recorded now, so that a late write undoes nothing.
    pub(crate) fn explain(&mut self, reasons: &Reasons) {
        for (positions, attempts, reason) in reasons.iter() {
            for (part, _) in self.failures.within(positions).filter(|(_, failure)| failure.attempts == attempts) {
                self.reasons.note(part, attempts, reason);
            }
        }
    }

    /// Keeps whichever record has more deliveries, so that a late write undoes nothing.
    pub(crate) fn fail(&mut self, range: Range<u64>, failure: &Failure) {
        for open in self.settled.missing(range) {
            let mut parts = self.failures.missing(open.clone());
            let known = self.failures.within(open);
            let older = known.filter(|(_, known)| (known.attempts, known.round) < (failure.attempts, failure.round));
            parts.extend(older.map(|(part, _)| part));
            parts.into_iter().for_each(|part| self.failures.set(part, failure.clone()));
        }
    }
}
