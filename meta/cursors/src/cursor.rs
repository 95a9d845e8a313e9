//! How far one subscriber has got in one partition.

use std::ops::Range;

use serde::{Deserialize, Serialize};
use weirline_record::{Epoch, Offset};

use crate::{CursorWrite, DeadLettering, Failure, Lane, LetterStep, Letters, Mark, Marks, Progress};

/// Where the control group last put a cursor: at its making, or by a seek.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Origin {
    /// Rises with each such placing.
    pub revision: u64,
    pub offset: Offset,
    /// Events stored before this time are passed over. It is 0 unless the cursor was started at a time yet to come.
    pub not_before_ms: u64,
}

/// What the control group has decided for a cursor, and its cursor group takes up.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tenure {
    /// Rises whenever the lease changes hands or ends, and at each seek.
    pub epoch: Epoch,
    pub origin: Origin,
}

/// How a subscriber's consumers have done on one cursor.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Record {
    /// The number of writes that recorded an ack. A rise shows that the consumers can handle events.
    pub successes: u64,
    /// How many suspects ran out of attempts while the successes of all the subscriber's cursors stood at `given_up_at`.
    pub given_up: u32,
    pub given_up_at: u64,
}

impl Record {
    /// The successes of a subscriber with these cursors, and how many suspects were given up since the last of them.
    pub fn sum(records: impl Iterator<Item = Record> + Clone) -> (u64, u32) {
        let successes = records.clone().map(|record| record.successes).sum();
        let since = records.filter(|record| record.given_up_at >= successes);
        (successes, since.fold(0, |given_up: u32, record| given_up.saturating_add(record.given_up)))
    }

    fn note(&mut self, write: &CursorWrite, succeeded: bool) {
        self.successes += u64::from(succeeded);
        if write.given_up > 0 {
            let at = write.successes + u64::from(succeeded);
            let before = if at > self.given_up_at { 0 } else { self.given_up };
            (self.given_up, self.given_up_at) = (before.saturating_add(write.given_up), at.max(self.given_up_at));
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Cursor {
    pub tenure: Tenure,
    pub log: Progress,
    pub replay: Progress,
    pub letters: Letters,
    pub record: Record,
    pub marks: Marks,
}

impl Cursor {
    pub fn new(tenure: Tenure) -> Cursor {
        let mut marks = Marks::default();
        marks.mark(0..tenure.origin.offset.0, Mark::Skipped);
        Cursor {
            tenure,
            log: Progress::starting_at(tenure.origin.offset.0),
            replay: Progress::starting_at(1),
            letters: Letters::default(),
            record: Record::default(),
            marks,
        }
    }

    /// Takes up a later tenure. A new origin forgets all progress in the log, and keeps the dead letters.
    pub fn advance(&mut self, tenure: Tenure) {
        if tenure.epoch > self.tenure.epoch {
            if tenure.origin.revision > self.tenure.origin.revision {
                self.marks.seek(&self.log, tenure.origin.offset.0);
                self.log = Progress::starting_at(tenure.origin.offset.0);
            }
            self.tenure = tenure;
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

    /// Of both lanes.
    pub fn failures(&self) -> impl Iterator<Item = (Range<u64>, &Failure)> {
        self.log.failures.iter().chain(self.replay.failures.iter())
    }

    /// Whether a write made in `epoch` may change the cursor.
    pub(crate) fn accepts(&self, epoch: Epoch) -> bool {
        #[cfg(feature = "planted-faults")]
        if crate::planted::SKIP_EPOCH_CHECK.get() {
            return true;
        }
        self.tenure.epoch == epoch
    }

    /// Gives the number of positions that were not settled before. A write that is repeated, because its first answer
    /// was lost, has none.
    pub(crate) fn merge(&mut self, write: &CursorWrite) -> u64 {
        let Progress { settled, parked, .. } = self.progress(write.lane);
        let is_outdated = write.parked.version < parked.version;
        let fresh: u64 =
            write.settled.iter().filter(|_| !is_outdated).map(|range| settled.count_missing(range.clone())).sum();
        let fresh = fresh + parked.released_by(&write.parked);
        if write.lane == Lane::Log && self.log.parked.apply(&write.parked) {
            write.parked.reopened.iter().for_each(|range| self.log.settled.remove(range.clone()));
        }
        if write.parked.version == self.progress(write.lane).parked.version {
            write.settled.iter().for_each(|range| self.settle(write.lane, range.clone()));
            if write.lane == Lane::Log {
                self.marks.extend(&write.marks);
                self.marks.keep_to_limit();
            }
        }
        write.acked_late.iter().for_each(|offsets| self.letters.withdraw(offsets.clone()));
        let progress = match write.lane {
            Lane::Log => &mut self.log,
            Lane::Replay => &mut self.replay,
        };
        write.failed.iter().for_each(|attempts| progress.fail(attempts.range.clone(), &attempts.failure));
        progress.explain(&write.reasons);
        self.record.note(write, write.succeeded && fresh > 0);
        fresh
    }

    /// Gives the number of letters recorded. A position that is settled makes none, so neither does a repeat.
    pub(crate) fn dead_letter(&mut self, lettering: &DeadLettering) -> u64 {
        let (mut stored_at, mut recorded) = (lettering.stored_at, 0);
        for positions in &lettering.positions {
            for open in self.progress(lettering.lane).settled.missing(positions.clone()) {
                recorded += self.letters.add(lettering.lane, open.clone(), stored_at + (open.start - positions.start));
                self.settle(lettering.lane, open);
            }
            stored_at = stored_at + positions.end.saturating_sub(positions.start);
        }
        recorded
    }

    /// Replays or purges the letters that `step` names, and says how many.
    pub(crate) fn take_letters(&mut self, step: &LetterStep) -> u64 {
        let replay = step.replay;
        let taken = self.letters.take(step.selection.offsets.as_deref(), step.records.as_ref(), replay);
        // After a seek back, a letter's event may be open again.
        for (purged, ()) in taken.iter().filter(|_| !replay).flat_map(|run| self.log.settled.within(run.clone())) {
            self.marks.mark(purged, Mark::Purged);
        }
        self.marks.keep_to_limit();
        taken.iter().map(|run| run.end - run.start).sum()
    }

    /// Settles what is left of a replay of a range.
    pub(crate) fn cancel_range(&mut self, id: u64) {
        let left = self.letters.ranges(0..u64::MAX).filter(|run| run.id == id).map(|run| run.generations);
        for generations in left.collect::<Vec<_>>() {
            self.settle(Lane::Replay, generations);
        }
    }

    fn settle(&mut self, lane: Lane, range: Range<u64>) {
        match lane {
            Lane::Log => self.log.settle(range),
            Lane::Replay => {
                self.letters.end_replays(range.clone());
                self.replay.settle(range);
            }
        }
    }
}
