//! The replays and purges of one subscription that its cursor groups have yet to carry out, in order.

use std::collections::VecDeque;

use serde::{Deserialize, Serialize};
use weirline_cursors::{LetterStep, RangeSet, Selection};
use weirline_record::SubscriptionId;

use super::{Outcome, Refusal};
use crate::audit::Record;

pub const STEPS_PER_SUBSCRIPTION: usize = 64;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PendingStep {
    pub step: LetterStep,
    /// For the entry that finishes it, which alone knows the count.
    pub record: Option<Record>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Steps {
    pending: VecDeque<PendingStep>,
    finished: u64,
    /// Of the last few that have finished, for callers whose step another has carried out.
    counts: VecDeque<u64>,
}

impl Steps {
    pub fn next(&self) -> Option<&PendingStep> {
        self.pending.front()
    }

    /// The number of the last that has finished. Holders read their cursors again when it rises.
    pub fn finished(&self) -> u64 {
        self.finished
    }

    /// How many letters a step took, if it has finished lately.
    pub fn count_of(&self, number: u64) -> Option<u64> {
        self.counts.iter().rev().nth(usize::try_from(self.finished.checked_sub(number)?).ok()?).copied()
    }

    pub(super) fn begin(
        &mut self,
        subscription: SubscriptionId,
        (selection, records, replay): (Selection, Option<RangeSet>, bool),
        record: Option<Record>,
    ) -> Result<Outcome, Refusal> {
        if self.pending.len() >= STEPS_PER_SUBSCRIPTION {
            return Err(Refusal::TooManySteps);
        }
        let number = self.finished + self.pending.len() as u64 + 1;
        self.pending
            .push_back(PendingStep { step: LetterStep { subscription, number, selection, records, replay }, record });
        Ok(Outcome::Step(number))
    }

    pub(super) fn finish(&mut self, number: u64, count: u64) -> Result<Outcome, Refusal> {
        self.pending.pop_front_if(|next| next.step.number == number).ok_or(Refusal::NoSuchStep)?;
        self.finished = number;
        if self.counts.len() == STEPS_PER_SUBSCRIPTION {
            self.counts.pop_front();
        }
        self.counts.push_back(count);
        Ok(Outcome::Count(count))
    }
}
