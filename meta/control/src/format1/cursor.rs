//! A cursor of format 1: its lease, its progress, and a pointer for each dead letter.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use weirline_cursors::{Lane, RangeMap, RangeSet};
use weirline_record::{Epoch, NodeId, Offset};

use super::command::{Burial, CursorWrite};

const DEAD_LETTERS_PER_CURSOR: usize = 100_000;

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) struct Lease {
    pub node: NodeId,
    pub session: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Failure {
    pub attempts: u32,
    pub retry_at_ms: u64,
    pub wait_ms: u64,
    pub reason: Option<Arc<str>>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Progress {
    pub settled: RangeSet,
    pub failures: RangeMap<Failure>,
}

impl Progress {
    pub fn starting_at(floor: u64) -> Progress {
        let mut progress = Progress::default();
        progress.settled.insert(0..floor);
        progress
    }

    /// Keeps whichever record has more attempts.
    fn fail(&mut self, range: Range<u64>, failure: &Failure) {
        for open in self.settled.missing(range) {
            let mut parts = self.failures.missing(open.clone());
            let known = self.failures.within(open);
            parts.extend(known.filter(|(_, known)| known.attempts < failure.attempts).map(|(part, _)| part));
            parts.into_iter().for_each(|part| self.failures.set(part, failure.clone()));
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct DeadLetter {
    pub stored_at: Offset,
    pub attempts: u32,
    pub reason: Arc<str>,
    pub time_ms: u64,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) struct Replay {
    pub offset: Offset,
    pub stored_at: Offset,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Cursor {
    pub epoch: Epoch,
    pub lease: Option<Lease>,
    pub lapsed: Option<NodeId>,
    pub log: Progress,
    pub replay: Progress,
    /// By generation.
    pub replays: BTreeMap<u64, Replay>,
    pub next_generation: u64,
    /// By the event's offset in its own partition.
    pub dead_letters: BTreeMap<Offset, DeadLetter>,
}

impl Cursor {
    pub fn new(floor: Offset) -> Cursor {
        Cursor {
            epoch: Epoch(0),
            lease: None,
            lapsed: None,
            log: Progress::starting_at(floor.0),
            replay: Progress::starting_at(1),
            replays: BTreeMap::new(),
            next_generation: 1,
            dead_letters: BTreeMap::new(),
        }
    }

    pub fn floor(&self) -> Offset {
        Offset(self.log.settled.first_absent(0))
    }

    /// Where its dead letters and replays are in the shared log.
    pub fn pointers(&self) -> impl Iterator<Item = Offset> {
        let letters = self.dead_letters.values().map(|letter| letter.stored_at);
        letters.chain(self.replays.values().map(|replay| replay.stored_at))
    }

    pub fn accepts(&self, epoch: Epoch) -> bool {
        self.epoch == epoch && self.lease.is_some()
    }

    pub fn start_epoch(&mut self) {
        self.epoch.0 += 1;
    }

    pub fn hand_to(&mut self, lease: Option<Lease>) {
        self.start_epoch();
        (self.lease, self.lapsed) = (lease, None);
    }

    /// Gives the number of positions that were not settled before.
    pub fn merge(&mut self, write: &CursorWrite) -> u64 {
        let settled = &self.progress(write.lane).settled;
        let fresh = write.settled.iter().map(|range| settled.count_missing(range.clone())).sum();
        write.settled.iter().for_each(|range| self.settle(write.lane, range.clone()));
        write.failed.iter().for_each(|(range, failure)| self.progress(write.lane).fail(range.clone(), failure));
        fresh
    }

    pub fn bury(&mut self, Burial { lane, letters, stored_at, time_ms, .. }: Burial) {
        if lane == Lane::Log && self.dead_letters.len() + self.replays.len() >= DEAD_LETTERS_PER_CURSOR {
            return;
        }
        for ((position, attempts, reason), index) in letters.into_iter().zip(0..) {
            let offset = match lane {
                Lane::Log => Some(Offset(position)).filter(|_| !self.log.settled.contains(position)),
                Lane::Replay => self.replays.get(&position).map(|replay| replay.offset),
            };
            if let Some(offset) = offset {
                let letter = DeadLetter { stored_at: stored_at + index, attempts, reason, time_ms };
                self.dead_letters.insert(offset, letter);
                self.settle(lane, position..position + 1);
            }
        }
    }

    /// Removes the letters at `offsets`, or all, and queues them for delivery if `replay`.
    pub fn take_letters(&mut self, offsets: Option<&[Offset]>, replay: bool) {
        let taken = match offsets {
            Some(_) if self.dead_letters.is_empty() => return,
            Some(offsets) => offsets.iter().filter_map(|offset| self.dead_letters.remove_entry(offset)).collect(),
            None => std::mem::take(&mut self.dead_letters),
        };
        for (offset, letter) in taken.into_iter().filter(|_| replay) {
            self.replays.insert(self.next_generation, Replay { offset, stored_at: letter.stored_at });
            self.next_generation += 1;
        }
    }

    fn progress(&mut self, lane: Lane) -> &mut Progress {
        match lane {
            Lane::Log => &mut self.log,
            Lane::Replay => &mut self.replay,
        }
    }

    fn settle(&mut self, lane: Lane, range: Range<u64>) {
        if lane == Lane::Replay && !range.is_empty() {
            self.replays.extract_if(range.clone(), |_, _| true).for_each(drop);
        }
        let progress = self.progress(lane);
        progress.failures.remove(range.clone());
        progress.settled.insert(range);
    }
}
