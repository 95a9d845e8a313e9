//! How far one subscriber has got in one partition, and who may move it.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use weirline_record::{Epoch, NodeId, Offset};

use super::{CursorWrite, Parked, RangeMap, RangeSet};
use crate::codec::since_2;

/// The two sequences of deliveries that a cursor has.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Lane {
    /// The partition's events. A position is an offset.
    Log,
    /// Replayed dead letters. A position is a replay generation: each replayed event takes the next, from 1.
    Replay,
}

/// The right to deliver from a cursor. It ends with the node's session.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Lease {
    pub node: NodeId,
    pub session: u64,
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
    #[serde(deserialize_with = "since_2")]
    pub round: u32,
    #[serde(deserialize_with = "since_2")]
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
    #[serde(deserialize_with = "since_2")]
    pub parked: Parked,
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

    pub(super) fn settle(&mut self, range: Range<u64>) {
        self.failures.remove(range.clone());
        self.settled.insert(range);
    }

    /// Keeps whichever record has more deliveries, so that a late write undoes nothing.
    fn fail(&mut self, range: Range<u64>, failure: &Failure) {
        for open in self.settled.missing(range) {
            let mut parts = self.failures.missing(open.clone());
            let known = self.failures.within(open);
            let older = known.filter(|(_, known)| (known.attempts, known.round) < (failure.attempts, failure.round));
            parts.extend(older.map(|(part, _)| part));
            parts.into_iter().for_each(|part| self.failures.set(part, failure.clone()));
        }
    }
}

/// Points to an event in the dead-letter log.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct DeadLetter {
    pub stored_at: Offset,
    pub attempts: u32,
    pub reason: Arc<str>,
    pub time_ms: u64,
}

/// A dead letter on its way out again.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Replay {
    /// In its own partition.
    pub offset: Offset,
    /// In the dead-letter log.
    pub stored_at: Offset,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Cursor {
    /// Rises whenever the lease changes hands or ends, and at each seek.
    pub epoch: Epoch,
    pub lease: Option<Lease>,
    /// The node whose session ended while it had the lease, until somebody takes it.
    pub lapsed: Option<NodeId>,
    pub log: Progress,
    pub replay: Progress,
    /// The replays that are not settled, by generation.
    pub replays: BTreeMap<u64, Replay>,
    pub next_generation: u64,
    /// By the event's offset in its own partition, so that an event is never here twice.
    pub dead_letters: BTreeMap<Offset, DeadLetter>,
    /// Events stored before this time are passed over. It is 0 unless the cursor was started at a time yet to come.
    #[serde(deserialize_with = "since_2")]
    pub not_before_ms: u64,
}

impl Cursor {
    pub(super) fn new(floor: Offset, not_before_ms: u64) -> Cursor {
        Cursor {
            epoch: Epoch(0),
            lease: None,
            lapsed: None,
            log: Progress::starting_at(floor.0),
            replay: Progress::starting_at(1),
            replays: BTreeMap::new(),
            next_generation: 1,
            dead_letters: BTreeMap::new(),
            not_before_ms,
        }
    }

    /// Every event below it is settled.
    pub fn floor(&self) -> Offset {
        Offset(self.log.floor())
    }

    pub fn progress(&self, lane: Lane) -> &Progress {
        match lane {
            Lane::Log => &self.log,
            Lane::Replay => &self.replay,
        }
    }

    /// Whether a write made in `epoch` may change the cursor.
    pub(super) fn accepts(&self, epoch: Epoch) -> bool {
        self.epoch == epoch && self.lease.is_some()
    }

    /// Makes every delivery so far stale.
    pub(super) fn start_epoch(&mut self) {
        self.epoch.0 += 1;
    }

    pub(super) fn hand_to(&mut self, lease: Option<Lease>) {
        self.start_epoch();
        self.lease = lease;
        self.lapsed = None;
    }

    pub(super) fn settle(&mut self, lane: Lane, range: Range<u64>) {
        match lane {
            Lane::Log => self.log.settle(range),
            Lane::Replay => {
                while let Some((&generation, _)) = self.replays.range(range.start..range.end.max(range.start)).next() {
                    self.replays.remove(&generation);
                }
                self.replay.settle(range);
            }
        }
    }

    pub(super) fn merge(&mut self, write: &CursorWrite) {
        if write.lane == Lane::Log && self.log.parked.apply(&write.parked) {
            write.parked.reopened.iter().for_each(|range| self.log.settled.remove(range.clone()));
        }
        if write.parked.version == self.progress(write.lane).parked.version {
            write.settled.iter().for_each(|range| self.settle(write.lane, range.clone()));
        }
        for offsets in write.acked_late.iter().filter(|offsets| !offsets.is_empty()) {
            self.dead_letters.extract_if(Offset(offsets.start)..Offset(offsets.end), |_, _| true).for_each(drop);
        }
        let progress = match write.lane {
            Lane::Log => &mut self.log,
            Lane::Replay => &mut self.replay,
        };
        write.failed.iter().for_each(|attempts| progress.fail(attempts.range.clone(), &attempts.failure));
    }
}
