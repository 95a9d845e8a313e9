//! Making, showing, moving and deleting subscriptions and subscribers.

use std::collections::BTreeMap;
use std::rc::Rc;

use futures_util::future::try_join_all;
use serde_json::json;
use weirline_control::Topic;
use weirline_control::audit::Record;
use weirline_control::delivery::{Command, Outcome, Refusal, SubscriberKey, Subscription};
use weirline_record::{Offset, PartitionId, SubscriberId, SubscriptionId};

use super::requests::parse_start;
use super::sinks::Omitted;
use super::views::Extents;
use super::{Mode, SeekAnswer, SeekRequest, SubscriberRequest, SubscriberView, SubscriptionRequest, SubscriptionView};
use crate::admission::check_name;
use crate::shard::Shard;
use crate::{Action, Code, Context, Engine, Problem, Rule, Scope};

impl Engine {
    /// Creates or updates a subscription, and says whether it was created.
    pub async fn put_subscription(
        &self,
        context: &Context,
        topic: &str,
        name: &str,
        request: SubscriptionRequest,
    ) -> Result<(SubscriptionView, bool), Problem> {
        let shard = &self.shard;
        check_name("subscription", name)?;
        shard.topic_within(context, topic, Action::Subscribe, Scope::Subscription(name)).await?;
        if let Some(Some(_)) = request.sink {
            // Whoever chooses the sink can read the events.
            shard.permit(context, Rule::GrantedWithin(Action::Consume, topic, Scope::Subscription(name)))?;
        }
        let record = shard.record_of(context, "subscription.updated", &format!("{topic}/{name}"), audited(&request));
        let omitted = request.sink.iter().flatten().next().map(Omitted::by);
        let mut change = shard.checked_change(request)?;
        shard.catch_up().await?;
        let topic = shard.topic_within(context, topic, Action::Subscribe, Scope::Subscription(name)).await?;
        if let (Some(omitted), Some(Some(sink))) = (omitted, &mut change.sink) {
            omitted.complete(sink, context, shard.state().delivery.named(topic.id, name));
        }
        let not_before_ms = change.start.unwrap_or_default().not_before_ms(shard.runtime.wall_ms());
        let mut start = Vec::new();
        if shard.state().delivery.named(topic.id, name).is_none() {
            check_topology(shard, change.mode.unwrap_or_default())?;
            start = shard.offsets_at(&topic, change.start.unwrap_or_default()).await?;
        }
        let command = Command::PutSubscription { topic: topic.id, name: name.to_owned(), change, start, not_before_ms };
        match shard.propose_audited(command, record).await? {
            Outcome::Subscription { id, created } => {
                // Made now, so that a `start` of `latest` means the moment of this request.
                shard.sink_subscriber(id).await?;
                Ok((view(shard, &topic, id, |extents, found| Ok(extents.subscription(&topic, found))).await?, created))
            }
            outcome => Err(Problem::from_outcome(outcome)),
        }
    }

    pub async fn subscription(&self, context: &Context, topic: &str, name: &str) -> Result<SubscriptionView, Problem> {
        let target = self.shard.target(context, topic, name, Action::Inspect).await?;
        view(&self.shard, &target.topic, target.id, |extents, found| Ok(extents.subscription(&target.topic, found)))
            .await
            .map(|view| view.shown_to(context))
    }

    pub async fn subscriptions(&self, context: &Context, topic: &str) -> Result<Vec<SubscriptionView>, Problem> {
        let topic = self.shard.topic_within(context, topic, Action::Inspect, Scope::AnySubscription).await?;
        let extents = Extents::of(&self.shard, &topic).await;
        let is_granted =
            |found: &&Subscription| context.may_within(Action::Inspect, &topic.name, Scope::Subscription(&found.name));
        let state = self.shard.state();
        let granted = state.delivery.of_topic(topic.id).filter(is_granted);
        Ok(granted.map(|found| extents.subscription(&topic, found).shown_to(context)).collect())
    }

    /// Deletes a subscription with its subscribers and dead letters.
    pub async fn delete_subscription(&self, context: &Context, topic: &str, name: &str) -> Result<(), Problem> {
        let target = self.shard.target(context, topic, name, Action::Subscribe).await?;
        let record = self.shard.record_of(context, "subscription.deleted", &format!("{topic}/{name}"), json!({}));
        carry_out(&self.shard, Command::DeleteSubscription(target.id), record).await
    }

    /// Creates or updates a subscriber, and says whether it was created.
    pub async fn put_subscriber(
        &self,
        context: &Context,
        topic: &str,
        name: &str,
        subscriber: &str,
        request: SubscriberRequest,
    ) -> Result<(SubscriberView, bool), Problem> {
        let shard = &self.shard;
        let target = shard.target(context, topic, name, Action::Consume).await?;
        let filters = shard.checked_filters(request.filters)?;
        let (id, created) = shard.put_subscriber(&target, subscriber.to_owned(), filters).await?;
        Ok((subscriber_view(shard, &target.topic, target.id, id).await?, created))
    }

    pub async fn subscriber(
        &self,
        context: &Context,
        topic: &str,
        name: &str,
        subscriber: &str,
    ) -> Result<SubscriberView, Problem> {
        let target = self.shard.target(context, topic, name, Action::Consume).await?;
        let id = self.shard.known_subscriber(&target, subscriber).await?;
        subscriber_view(&self.shard, &target.topic, target.id, id).await
    }

    pub async fn subscribers(
        &self,
        context: &Context,
        topic: &str,
        name: &str,
    ) -> Result<Vec<SubscriberView>, Problem> {
        let target = self.shard.target(context, topic, name, Action::Consume).await?;
        view(&self.shard, &target.topic, target.id, |extents, found| {
            Ok(found.subscriber_names.values().map(|id| extents.subscriber(&found.subscribers[id])).collect())
        })
        .await
    }

    /// Deletes a subscriber with its dead letters.
    pub async fn delete_subscriber(
        &self,
        context: &Context,
        topic: &str,
        name: &str,
        subscriber: &str,
    ) -> Result<(), Problem> {
        let target = self.shard.target(context, topic, name, Action::Consume).await?;
        let key = SubscriberKey {
            subscription: target.id,
            subscriber: self.shard.known_subscriber(&target, subscriber).await?,
        };
        let subject = format!("{topic}/{name}/{subscriber}");
        let record = self.shard.record_of(context, "subscriber.deleted", &subject, json!({}));
        carry_out(&self.shard, Command::DeleteSubscriber(key), record).await
    }

    /// Moves cursors either way. Their open deliveries become stale, and their failed attempts are forgotten.
    pub async fn seek(
        &self,
        context: &Context,
        topic: &str,
        name: &str,
        request: SeekRequest,
    ) -> Result<SeekAnswer, Problem> {
        let shard = &self.shard;
        let target = shard.target(context, topic, name, Action::Subscribe).await?;
        let subscriber = shard.chosen_subscriber(&target, request.subscriber.as_deref()).await?;
        let (exact, details) = (request.offsets.is_some(), json!(request));
        let (offsets, not_before_ms) = match (request.to, request.offsets) {
            (Some(to), None) => {
                let to = parse_start("to", &to)?;
                let not_before_ms = to.not_before_ms(shard.runtime.wall_ms());
                ((0..).map(PartitionId).zip(shard.offsets_at(&target.topic, to).await?).collect(), not_before_ms)
            }
            (None, Some(offsets)) if !offsets.is_empty() => (checked_offsets(shard, &target.topic, offsets).await?, 0),
            _ => return Err(Problem::invalid("a seek needs either \"to\" or \"offsets\" with at least one partition")),
        };
        let record = shard.record_of(context, "subscription.seek", &format!("{topic}/{name}"), details);
        carry_out(shard, Command::Seek { subscription: target.id, subscriber, offsets, exact, not_before_ms }, record)
            .await?;
        view(shard, &target.topic, target.id, |extents, found| {
            let moved = found.subscribers.values().filter(|moved| subscriber.is_none_or(|id| id == moved.id));
            Ok(SeekAnswer { cursors: extents.cursors(moved) })
        })
        .await
    }
}

/// The fields that a request gives. A sink can hold secrets in any part, its URL too, so only its presence is kept.
fn audited(request: &SubscriptionRequest) -> serde_json::Value {
    // Filters are raw text, which may be nested too deeply to become a value.
    let mut fields = json!(SubscriptionRequest { sink: None, filters: None, ..request.clone() });
    fields["filters"] = json!(request.filters.as_ref().map(|filters| filters.get()));
    fields["sink"] = json!(request.sink.as_ref().map(Option::is_some));
    fields.as_object_mut().expect("a request is an object").retain(|_, value| !value.is_null());
    fields
}

pub(crate) fn check_topology(shard: &Shard, mode: Mode) -> Result<(), Problem> {
    let needed = mode.topology();
    match shard.state().cluster.as_ref().map(|cluster| cluster.topology) {
        Some(topology) if !topology.includes(needed) => Err(Problem::new(
            Code::TopologyOff,
            format!("the mode {} needs the topology {needed}, and this cluster has only {topology}", mode.name()),
        )),
        _ => Ok(()),
    }
}

/// A cursor past the end would count events as settled before they exist.
async fn checked_offsets(
    shard: &Rc<Shard>,
    topic: &Topic,
    offsets: BTreeMap<PartitionId, Offset>,
) -> Result<Vec<(PartitionId, Offset)>, Problem> {
    if let Some(&partition) = offsets.keys().find(|partition| partition.0 >= topic.partition_count()) {
        return Err(Refusal::NoSuchPartition(partition).into());
    }
    let check = async |(partition, offset)| match shard.bounds(topic.group(partition)).await? {
        (_, end) if offset > end => {
            Err(Problem::invalid(format!("offset {offset} is past the end of partition {partition}, which is {end}")))
        }
        _ => Ok((partition, offset)),
    };
    try_join_all(offsets.into_iter().map(check)).await
}

async fn carry_out(shard: &Rc<Shard>, command: Command, record: Option<Record>) -> Result<(), Problem> {
    match shard.propose_audited(command, record).await? {
        Outcome::Done => Ok(()),
        outcome => Err(Problem::from_outcome(outcome)),
    }
}

async fn view<T>(
    shard: &Rc<Shard>,
    topic: &Topic,
    id: SubscriptionId,
    show: impl FnOnce(&Extents, &Subscription) -> Result<T, Refusal>,
) -> Result<T, Problem> {
    let extents = Extents::of(shard, topic).await;
    let state = shard.state();
    Ok(show(&extents, state.delivery.subscription(id).ok_or(Refusal::NoSuchSubscription)?)?)
}

async fn subscriber_view(
    shard: &Rc<Shard>,
    topic: &Topic,
    subscription: SubscriptionId,
    id: SubscriberId,
) -> Result<SubscriberView, Problem> {
    view(shard, topic, subscription, |extents, found| {
        Ok(extents.subscriber(found.subscribers.get(&id).ok_or(Refusal::NoSuchSubscriber)?))
    })
    .await
}
