//! Batches that were taken apart because their topic grew. Their receipts are out, and resolve as the events' new ones do.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;

use weirline_record::Batch;

use super::receipt::{Outcome, Position, Receipt, Rest, Verdict};
use crate::PublishError;

/// A batch that is not stored and never will be.
pub(super) struct Unsent {
    pub batch: Batch,
    pub since: Instant,
    pub outcome: Arc<Outcome>,
    /// As in [`Verdict`].
    pub refused: Vec<(u32, PublishError)>,
}

pub(super) struct Moved {
    unsent: (Arc<Outcome>, Vec<(u32, PublishError)>),
    waiting: VecDeque<Receipt>,
    results: Vec<Result<Position, PublishError>>,
}

impl Moved {
    /// `receipts` are the new ones of the batch's events.
    pub fn new(unsent: Unsent, receipts: VecDeque<Receipt>) -> Moved {
        Moved { unsent: (unsent.outcome, unsent.refused), waiting: receipts, results: Vec::new() }
    }

    fn is_done(&mut self) -> bool {
        while let Some(result) = self.waiting.front().and_then(Receipt::try_result) {
            self.results.push(result);
            self.waiting.pop_front();
        }
        self.waiting.is_empty()
    }
}

/// Those of each old partition, in order. They resolve in that order too, which a flush relies on.
#[derive(Default)]
pub(super) struct Moves(Vec<VecDeque<Moved>>);

impl Moves {
    pub fn add(&mut self, batches: VecDeque<Moved>) {
        self.0.push(batches);
    }

    /// Resolves those whose events all have their results. An earlier move may wait for a later one.
    #[inline]
    pub fn resolve(&mut self) {
        for batches in self.0.iter_mut().rev() {
            while let Some(Moved { unsent: (outcome, refused), results, .. }) = batches.pop_front_if(Moved::is_done) {
                outcome.resolve(Verdict { refused, rest: Rest::Moved(results) });
            }
        }
        self.0.retain(|batches| !batches.is_empty());
    }

    /// Receipts that resolve after all of them.
    pub fn last_receipts(&self) -> impl Iterator<Item = Receipt> {
        self.0.iter().filter_map(VecDeque::back).map(|moved| Receipt::new(&moved.unsent.0, Default::default(), 0))
    }
}
