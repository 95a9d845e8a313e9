//! Questions to a cursor group. Each part declares its own, and they are answered where the state is.

use std::borrow::Cow;
use std::rc::Rc;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use weirline_control::delivery::{Subscriber, Subscription};
use weirline_core::{Problem, Request};
use weirline_cursors::{Cursor, CursorId, State, SubscriberKey};
use weirline_record::{Offset, PartitionId};
use weirline_replica::GroupId;

use crate::replicas::Replicas;

pub trait Query: Clone + Serialize + DeserializeOwned + Send + 'static {
    /// Names it on the wire.
    const NAME: &'static str;
    type Answer: Serialize + DeserializeOwned + Send + 'static;

    fn answer(self, reading: Reading<'_>) -> Self::Answer;
}

/// A group's state, beside a view of the control group.
#[derive(Clone, Copy)]
pub struct Reading<'a> {
    pub control: &'a weirline_control::State,
    pub cursors: &'a State,
}

impl<'a> Reading<'a> {
    /// A cursor of this group, with any seek that the group has yet to take up. `None` if there is no such cursor.
    pub fn cursor(self, id: CursorId) -> Option<Cow<'a, Cursor>> {
        Some(self.cursors.cursor_under(id, self.control.delivery.assignment(id)?.tenure))
    }

    /// Each subscriber's cursor in a partition of this group.
    pub fn cursors_at(
        self,
        subscription: &'a Subscription,
        partition: PartitionId,
    ) -> impl Iterator<Item = (&'a Subscriber, Cow<'a, Cursor>)> {
        subscription.subscribers.values().filter_map(move |subscriber| {
            let id =
                CursorId { key: SubscriberKey { subscription: subscription.id, subscriber: subscriber.id }, partition };
            Some((subscriber, self.cursors.cursor_under(id, subscriber.assignment(partition)?.tenure)))
        })
    }

    /// Every cursor that reads a partition of this group, those of the subscriptions over many topics included.
    pub fn cursors_in(self, log: GroupId) -> impl Iterator<Item = (CursorId, &'a Subscriber, Cow<'a, Cursor>)> {
        let readers = self.control.delivery.reading(log.topic);
        readers.filter_map(move |found| Some((found, found.number_of(log)?))).flat_map(move |(found, partition)| {
            self.cursors_at(found, partition).map(move |(subscriber, cursor)| {
                let key = SubscriberKey { subscription: found.id, subscriber: subscriber.id };
                (CursorId { key, partition }, subscriber, cursor)
            })
        })
    }

    /// The first offset that a cursor needs: its ack floor, or that of a replay, even one that it has yet to be given.
    pub fn first_needed(self, id: CursorId, cursor: &Cursor) -> Offset {
        #[cfg(feature = "planted-faults")]
        if weirline_cursors::planted::RETAIN_FOR_NO_REPLAY.get() {
            return cursor.floor();
        }
        let coming = self.control.delivery.subscription(id.key.subscription).and_then(|found| {
            found.replays.first_needed(id.key.subscriber, id.partition, |it| it.id > cursor.letters.last_range())
        });
        cursor.letters.ranges(0..u64::MAX).map(|run| run.offset).chain(coming).fold(cursor.floor(), Offset::min)
    }
}

/// How new the state that answers must be.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Freshness {
    Confirmed,
    Leader,
    AnyReplica,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Ask<Q> {
    pub group: GroupId,
    /// How far the caller's view has applied the control log.
    pub index: u64,
    pub freshness: Freshness,
    pub query: Q,
}

impl<Q: Query> Request for Ask<Q> {
    const NAME: &'static str = Q::NAME;
    type Response = Q::Answer;
}

pub(crate) fn serve<Q: Query>(replicas: &Rc<Replicas>) {
    replicas.core.peers.handle(replicas, answer::<Q>);
}

async fn answer<Q: Query>(replicas: Rc<Replicas>, ask: Ask<Q>) -> Result<Q::Answer, Problem> {
    let replica = replicas.get(ask.group)?;
    if ask.freshness != Freshness::AnyReplica {
        replica.led()?;
        replicas.reach(ask.index).await?;
    }
    if ask.freshness == Freshness::Confirmed {
        replica.confirm().await?;
    }
    Ok(ask.query.answer(Reading { control: &replicas.core.view.state(), cursors: &replica.state() }))
}
