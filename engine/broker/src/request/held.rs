//! Producers' batches that wait for their claims. A producer's later batches wait behind them, which keeps its order.
//!
//! Each holds its share of the core's publish memory, and that bounds them.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;

use futures_channel::oneshot;
use weirline_partition::Appended;
use weirline_record::{Batch, ProducerId};
use weirline_replica::GroupId;

use super::Claims;
use crate::shard::Shard;
use crate::{Context, Dedup, Problem};

type Line = (GroupId, ProducerId);

#[derive(Default)]
pub(crate) struct Held {
    /// The number of each line's last batch, and what ends once that has had its turn.
    last: RefCell<BTreeMap<Line, (u64, oneshot::Receiver<()>)>>,
    numbered: Cell<u64>,
}

impl Held {
    pub(crate) fn has_line(&self, group: GroupId, producer: ProducerId) -> bool {
        self.last.borrow().contains_key(&(group, producer))
    }
}

/// Appends `batch` once its claims are made, and after the batches that its producer has sent before it.
pub(crate) fn append_in_turn(
    shard: &Rc<Shard>,
    context: &Context,
    group: GroupId,
    (batch, claims): (Batch, Claims),
) -> impl Future<Output = Result<Appended, Problem>> + use<> {
    let (held, line) = (&shard.requests.held, (group, batch.producer()));
    held.numbered.update(|numbered| numbered + 1);
    let (number, (turn, turn_over), (answer, answered)) = (held.numbered.get(), oneshot::channel(), oneshot::channel());
    let before = held.last.borrow_mut().insert(line, (number, turn_over));
    let (runtime, shard, context) = (&shard.runtime, shard.clone(), context.clone());
    runtime.spawn(async move {
        let claimed = claims.make(&shard, &context).await;
        if let Some((_, turn_over)) = before {
            let _ = turn_over.await;
        }
        let accepted = claimed.and_then(|()| shard.partitions.appender.append(group, batch, Dedup::Identity));
        shard.requests.held.last.borrow_mut().extract_if(line..=line, |_, last| last.0 == number).for_each(drop);
        drop(turn);
        let _ = answer.send(accepted);
    });
    async move {
        let stopped = |_| Problem::unavailable("the node is stopping").with_unknown_outcome();
        answered.await.map_err(stopped)??.committed().await
    }
}
