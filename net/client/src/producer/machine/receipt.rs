//! Receipts. The events of a batch share one outcome, so a receipt is a reference count and an index.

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
}

/// What became of a batch's events.
#[derive(Debug)]
pub(super) struct Verdict {
    /// Those that were refused singly and taken out, in that order. Each has the index that it had by then.
    pub refused: Vec<(u32, PublishError)>,
    pub rest: Result<Placement, PublishError>,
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
        self.outcome.get().map(|result| self.own_part(result))
    }

    fn own_part(&self, verdict: &Verdict) -> Result<Position, PublishError> {
        let mut index = self.index;
        for (taken_out, error) in &verdict.refused {
            if index == *taken_out {
                return Err(error.clone());
            }
            index -= u32::from(index > *taken_out);
        }
        let (offset, duplicate) = verdict.rest.as_ref().map_err(Clone::clone)?.of(index);
        Ok(Position { partition: self.partition, offset, duplicate })
    }
}

impl Future for Receipt {
    type Output = Result<Position, PublishError>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let this = self.get_mut();
        this.outcome.poll(context, &mut this.waiter).map(|result| this.own_part(result))
    }
}
