//! Receipts. The events of a batch share one outcome, so a receipt is a reference count and an index.

use std::collections::VecDeque;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use weirline_record::{Offset, PartitionId};
use weirline_wire::Placement;

use crate::PublishError;
use crate::once::Once;

/// Where an event is stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Position {
    pub partition: PartitionId,
    pub offset: Offset,
    /// The topic's dedup window had seen the event; this is its first position.
    pub duplicate: bool,
    /// The event is durable and waits for its `deliverafter`. It has no offset yet, and `offset` is 0.
    pub scheduled: bool,
}

/// What became of a batch's events.
#[derive(Debug)]
pub(super) struct Verdict {
    /// Those that were refused singly and taken out, in that order. Each has the index that it had by then.
    pub refused: Vec<(u32, PublishError)>,
    pub rest: Rest,
}

#[derive(Debug)]
pub(super) enum Rest {
    Stored(Placement),
    Failed(PublishError),
    /// The topic grew, and each went on in another batch.
    Moved(Vec<Result<Position, PublishError>>),
}

pub(super) type Outcome = Once<Verdict>;

/// Resolves once the event is durable, or has failed. Dropping it does not withdraw the event.
#[derive(Debug)]
pub struct Receipt {
    outcome: Arc<Outcome>,
    partition: PartitionId,
    index: u32,
    waiter: Option<usize>,
}

impl Receipt {
    pub(super) fn new(outcome: &Arc<Outcome>, partition: PartitionId, index: u32) -> Receipt {
        Receipt { outcome: outcome.clone(), partition, index, waiter: None }
    }

    /// The result, if it has arrived.
    #[inline]
    pub fn try_result(&self) -> Option<Result<Position, PublishError>> {
        self.outcome.get().map(|result| self.part(result, 0))
    }

    /// Of the event that comes so much `later` in the batch.
    fn part(&self, verdict: &Verdict, later: u32) -> Result<Position, PublishError> {
        let mut index = self.index + later;
        for (taken_out, error) in &verdict.refused {
            if index == *taken_out {
                return Err(error.clone());
            }
            index -= u32::from(index > *taken_out);
        }
        match &verdict.rest {
            Rest::Stored(placement) => {
                let (offset, duplicate) = placement.of(index);
                Ok(Position {
                    partition: placement.other_partition(index).unwrap_or(self.partition),
                    offset,
                    duplicate,
                    scheduled: placement.is_scheduled(index),
                })
            }
            Rest::Failed(error) => Err(error.clone()),
            Rest::Moved(results) => results[index as usize].clone(),
        }
    }
}

impl Future for Receipt {
    type Output = Result<Position, PublishError>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let this = self.get_mut();
        this.outcome.poll(context, &mut this.waiter).map(|result| this.part(result, 0))
    }
}

/// The receipts of events that were sent together, in their order. It holds one for each stretch that shares a batch.
#[derive(Debug, Default)]
pub struct Receipts {
    /// The first of each stretch, and how many it has.
    stretches: VecDeque<(Receipt, u32)>,
}

impl Receipts {
    /// The number of events.
    pub fn len(&self) -> usize {
        self.stretches.iter().map(|(_, count)| *count as usize).sum()
    }

    pub fn is_empty(&self) -> bool {
        self.stretches.is_empty()
    }

    /// Whether every event has its result.
    pub fn is_done(&self) -> bool {
        self.stretches.iter().all(|(first, _)| first.outcome.get().is_some())
    }

    /// Waits until every event has its result, and gives the first failure among them.
    pub async fn wait(&self) -> Result<(), PublishError> {
        let mut result = Ok(());
        for (first, count) in &self.stretches {
            let verdict = first.outcome.wait().await;
            if result.is_ok() && (!matches!(verdict.rest, Rest::Stored(_)) || !verdict.refused.is_empty()) {
                result = (0..*count).try_for_each(|later| first.part(verdict, later).map(drop));
            }
        }
        result
    }

    #[inline]
    pub(super) fn push(&mut self, outcome: &Arc<Outcome>, partition: PartitionId, index: u32) {
        let follows =
            |(first, count): &&mut (Receipt, u32)| Arc::ptr_eq(&first.outcome, outcome) && first.index + count == index;
        match self.stretches.back_mut().filter(follows) {
            Some((_, count)) => *count += 1,
            None => self.stretches.push_back((Receipt::new(outcome, partition, index), 1)),
        }
    }
}

/// Takes out each event's own receipt.
impl Iterator for Receipts {
    type Item = Receipt;

    fn next(&mut self) -> Option<Receipt> {
        let (first, count) = self.stretches.front_mut()?;
        if *count == 1 {
            return self.stretches.pop_front().map(|(first, _)| first);
        }
        (first.index, *count) = (first.index + 1, *count - 1);
        Some(Receipt::new(&first.outcome, first.partition, first.index - 1))
    }
}
