//! The part of a window that is checkpointed: which offsets are in the window, and the ids that are in no file yet.

use std::collections::VecDeque;
use std::ops::Range;

use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};
use weirline_record::Offset;

use super::{Key, SEARCHED_VERSIONS, Seen};

/// Offsets leave the window in about this many steps for each length of it.
const STEPS: u64 = 16;
const MOST_STEPS: usize = 64;

/// The offsets up to `end` were stored no later than `newest_ms`.
#[derive(Clone, Copy, Serialize, Deserialize)]
struct Step {
    end: u64,
    newest_ms: u64,
}

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Recent {
    /// The first offset in the window.
    floor: u64,
    /// The oldest first; none if the window is empty. Every replica cuts them alike.
    steps: VecDeque<Step>,
    /// The offsets whose ids are all in `seen`.
    held: Range<u64>,
    /// The oldest first.
    seen: VecDeque<Seen>,
    /// For each of `seen`, how far back the one before with its identity is; 0 if there is none.
    #[serde(skip)]
    back: VecDeque<u32>,
    /// The position of each identity's newest entry, counted from the first ever recorded.
    #[serde(skip)]
    positions: FxHashMap<u128, u64>,
    #[serde(skip)]
    forgotten: u64,
}

impl Recent {
    /// From a checkpoint of version 1, which has a whole window and no contents.
    pub(crate) fn of_identities(seen: Vec<(u128, Offset, u64)>) -> Recent {
        let (Some(&(_, Offset(floor), _)), Some(&(_, Offset(last), newest_ms))) = (seen.first(), seen.last()) else {
            return Recent::default();
        };
        let seen = seen.into_iter().map(|(identity, offset, time_ms)| Seen { identity, content: 0, offset, time_ms });
        let steps = [Step { end: last + 1, newest_ms }].into();
        Recent { floor, steps, held: floor..last + 1, seen: seen.collect(), ..Recent::default() }
    }

    /// Makes one that was just decoded searchable.
    pub(super) fn indexed(mut self) -> Recent {
        std::mem::take(&mut self.seen).into_iter().for_each(|seen| self.push(seen));
        self
    }

    fn push(&mut self, seen: Seen) {
        let position = self.forgotten + self.seen.len() as u64;
        let back = self.positions.insert(seen.identity, position).map_or(0, |earlier| position - earlier);
        self.back.push_back(back.try_into().unwrap_or(0));
        self.seen.push_back(seen);
    }

    pub(super) fn len(&self) -> usize {
        self.seen.len()
    }

    pub(super) fn held(&self) -> Range<u64> {
        self.held.clone()
    }

    pub(super) fn ids(&self) -> impl Iterator<Item = Seen> {
        self.seen.iter().copied()
    }

    /// The offsets that are in the window, to within a step.
    pub(super) fn offsets(&self) -> Range<u64> {
        self.floor..self.steps.back().map_or(self.floor, |step| step.end)
    }

    /// Those of them that may have been stored after `since_ms`.
    pub(super) fn offsets_since(&self, since_ms: u64) -> Range<u64> {
        let passed = self.steps.iter().take_while(|step| step.newest_ms <= since_ms).last();
        passed.map_or(self.floor, |step| step.end)..self.offsets().end
    }

    pub(super) fn find(&self, key: Key) -> Option<Seen> {
        self.versions(key.identity).find(|seen| key.matches(seen))
    }

    /// The newest events with this identity, the newest first.
    pub(super) fn versions(&self, identity: u128) -> impl Iterator<Item = Seen> {
        let earlier = move |&index: &usize| {
            Some(self.back[index] as usize).filter(|&back| back > 0).and_then(|back| index.checked_sub(back))
        };
        let newest = self.positions.get(&identity).map(|position| (position - self.forgotten) as usize);
        std::iter::successors(newest, earlier).take(SEARCHED_VERSIONS).map(move |index| self.seen[index])
    }

    /// Takes the next batch. While it holds `most` ids it notes only the offsets, which leaves a hole.
    pub(super) fn record(&mut self, keys: &[Key], first: Offset, time_ms: u64, window_ms: u64, most: usize) {
        self.truncate(first.0);
        let (before, end) = (self.offsets(), first.0 + keys.len() as u64);
        if before.is_empty() {
            *self = Recent { floor: first.0, held: first.0..first.0, ..Recent::default() };
        } else if self.held.end < before.end && self.seen.is_empty() {
            self.held = before.end..before.end;
        }
        // Offsets that are passed over between two batches have no events.
        if self.held.end >= self.offsets().end && self.seen.len() < most {
            keys.iter().zip(0..).for_each(|(key, at)| self.push(key.stored(first + at, time_ms)));
            self.held.end = end;
        }
        let (step_ms, is_full) = ((window_ms / STEPS).max(1), self.steps.len() >= MOST_STEPS);
        match self.steps.back_mut() {
            Some(last) if is_full || last.newest_ms / step_ms >= time_ms / step_ms => {
                *last = Step { end, newest_ms: last.newest_ms.max(time_ms) }
            }
            _ => self.steps.push_back(Step { end, newest_ms: time_ms }),
        }
    }

    /// Forgets the offsets from `end` on. There are some only if a repair has given up the end of the log.
    pub(super) fn truncate(&mut self, end: u64) {
        if end < self.offsets().end {
            let Recent { floor, mut steps, held, mut seen, .. } = std::mem::take(self);
            seen.retain(|seen| seen.offset.0 < end);
            steps.iter_mut().for_each(|step| step.end = step.end.min(end));
            let (floor, held) = (floor.min(end), held.start.min(end)..held.end.min(end));
            *self = Recent { floor, steps, held, seen, ..Recent::default() }.indexed();
        }
    }

    /// Forgets what was stored up to `since_ms`.
    pub(super) fn expire(&mut self, since_ms: u64) {
        self.raise_floor(self.offsets_since(since_ms).start);
        // Ids that expire in memory need never be written.
        if self.floor == self.held.start {
            let expired = self.seen.iter().take_while(|seen| seen.time_ms <= since_ms).last();
            self.raise_floor(expired.map_or(0, |seen| seen.offset.0 + 1));
        }
    }

    pub(super) fn raise_floor(&mut self, floor: u64) {
        if floor > self.floor {
            self.floor = floor;
            while self.steps.pop_front_if(|step| step.end <= floor).is_some() {}
            self.release_below(floor);
        }
    }

    /// Lets go of the ids below `end`.
    pub(super) fn release_below(&mut self, end: u64) {
        self.held = self.held.start.max(end)..self.held.end.max(end);
        if self.seen.back().is_none_or(|newest| newest.offset.0 < end) {
            (self.seen, self.back, self.positions) = Default::default();
        }
        while let Some(oldest) = self.seen.pop_front_if(|oldest| oldest.offset.0 < end) {
            self.back.pop_front();
            if self.positions.get(&oldest.identity) == Some(&self.forgotten) {
                self.positions.remove(&oldest.identity);
            }
            self.forgotten += 1;
        }
    }

    /// Gives back the memory of ids that have gone.
    pub(super) fn shrink(&mut self) {
        if self.seen.capacity() > 4 * self.seen.len() {
            self.seen.shrink_to_fit();
            self.back.shrink_to_fit();
            self.positions.shrink_to_fit();
        }
    }
}
