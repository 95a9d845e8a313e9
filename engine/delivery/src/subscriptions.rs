//! Making, showing, moving and deleting subscriptions and subscribers.

use std::collections::BTreeMap;
use std::rc::Rc;

use futures_util::future::try_join_all;
use serde_json::json;
use weirline_access::{Action, Context, Rule, Scope, check_name};
use weirline_control::Topic;
use weirline_control::audit::Record;
use weirline_control::delivery::{Command, Outcome, Refusal, SubscriberKey, Subscription};
use weirline_core::Problem;
use weirline_record::{Offset, PartitionId, SubscriberId, SubscriptionId};

use crate::checks::{check_topology, checked_change, checked_filters, parse_start};
use crate::parts::{Parts, refused};
use crate::sinks::{Omitted, shown_to};
use crate::views::{Extents, listed_subscribers};
use crate::webhooks::sink_subscriber;
use crate::{
    SeekAnswer, SeekRequest, SubscriberRequest, SubscriberView, SubscriptionRequest, SubscriptionView, summaries,
};

pub struct Subscriptions(pub(crate) Rc<Parts>);

impl Subscriptions {
    /// Creates or updates a subscription, and says whether it was created.
    pub async fn put(
        &self,
        context: &Context,
        topic: &str,
        name: &str,
        request: SubscriptionRequest,
    ) -> Result<(SubscriptionView, bool), Problem> {
        let parts @ Parts { core, access, .. } = &*self.0;
        check_name("subscription", name)?;
        access.topic_within(context, topic, Action::Subscribe, Scope::Subscription(name)).await?;
        if let Some(Some(_)) = request.sink {
            // Whoever chooses the sink can read the events.
            access.permit(context, Rule::GrantedWithin(Action::Consume, topic, Scope::Subscription(name)))?;
        }
        let subject = format!("{topic}/{name}");
        let record = access.audit.record_of(context, "subscription.updated", &subject, audited(&request));
        let omitted = request.sink.iter().flatten().next().map(Omitted::by);
        let mut change = checked_change(&parts.settings, request)?;
        core.control.catch_up().await?;
        let topic = access.topic_within(context, topic, Action::Subscribe, Scope::Subscription(name)).await?;
        if let (Some(omitted), Some(Some(sink))) = (omitted, change.sink.clone()) {
            change.sink = omitted.complete(sink, context, core.view.state().delivery.named(topic.id, name))?.map(Some);
        }
        let not_before_ms = change.start.unwrap_or_default().not_before_ms(core.runtime.wall_ms());
        let (mut start, ends_epochs) = (Vec::new(), change.ordered.is_some() || change.sink.is_some());
        if core.view.state().delivery.named(topic.id, name).is_none() {
            check_topology(&core.view.state(), change.mode.unwrap_or_default())?;
            start = parts.offsets_at(&topic, change.start.unwrap_or_default()).await?;
        }
        let command = Command::PutSubscription { topic: topic.id, name: name.to_owned(), change, start, not_before_ms };
        let (id, created) = match parts.propose_provided(command, record, context.precondition()).await? {
            Outcome::Subscription { id, created } => (id, created),
            outcome => return refused(outcome),
        };
        if ends_epochs && !created {
            self.align(&topic, id).await?;
        }
        // Made now, so that a `start` of `latest` means the moment of this request.
        sink_subscriber(parts, id).await?;
        let shown = self.show(&topic, id, Listed::Some, |extents, found| Ok(extents.subscription(&topic, found)));
        Ok((shown.await.map_err(Problem::with_unknown_outcome)?, created))
    }

    pub async fn get(&self, context: &Context, topic: &str, name: &str) -> Result<SubscriptionView, Problem> {
        let target = self.0.target(context, topic, name, Action::Inspect).await?;
        let show = |extents: &Extents, found: &_| Ok(shown_to(extents.subscription(&target.topic, found), context));
        self.show(&target.topic, target.id, Listed::Some, show).await
    }

    pub async fn list(&self, context: &Context, topic: &str) -> Result<Vec<SubscriptionView>, Problem> {
        let topic = self.0.access.topic_within(context, topic, Action::Inspect, Scope::AnySubscription).await?;
        let scope = summaries::Scope { listed: listed_subscribers(&topic), ..Default::default() };
        let extents = Extents::of(&self.0, &topic, scope).await?;
        let is_granted =
            |found: &&Subscription| context.may_within(Action::Inspect, &topic.name, Scope::Subscription(&found.name));
        let state = self.0.core.view.state();
        let granted = state.delivery.of_topic(topic.id).filter(is_granted);
        Ok(granted.map(|found| shown_to(extents.subscription(&topic, found), context)).collect())
    }

    /// Deletes a subscription with its subscribers and dead letters.
    pub async fn delete(&self, context: &Context, topic: &str, name: &str) -> Result<(), Problem> {
        let target = self.0.target(context, topic, name, Action::Subscribe).await?;
        let record =
            self.0.access.audit.record_of(context, "subscription.deleted", &format!("{topic}/{name}"), json!({}));
        self.carry_out(context, Command::DeleteSubscription(target.id), record).await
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
        let target = self.0.target(context, topic, name, Action::Consume).await?;
        let filters = checked_filters(&self.0.settings, request.filters)?;
        let (id, created) = self.0.put_subscriber(&target, subscriber.to_owned(), filters).await?;
        let shown = self.show_subscriber(&target.topic, target.id, id).await;
        Ok((shown.map_err(Problem::with_unknown_outcome)?, created))
    }

    pub async fn subscriber(
        &self,
        context: &Context,
        topic: &str,
        name: &str,
        subscriber: &str,
    ) -> Result<SubscriberView, Problem> {
        let target = self.0.target(context, topic, name, Action::Consume).await?;
        let id = self.0.known_subscriber(&target, subscriber).await?;
        self.show_subscriber(&target.topic, target.id, id).await
    }

    pub async fn subscribers(
        &self,
        context: &Context,
        topic: &str,
        name: &str,
    ) -> Result<Vec<SubscriberView>, Problem> {
        let target = self.0.target(context, topic, name, Action::Consume).await?;
        self.show(&target.topic, target.id, Listed::All, |extents, found| {
            Ok(found.subscriber_names.values().map(|id| extents.subscriber(found.id, &found.subscribers[id])).collect())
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
        let target = self.0.target(context, topic, name, Action::Consume).await?;
        let key =
            SubscriberKey { subscription: target.id, subscriber: self.0.known_subscriber(&target, subscriber).await? };
        let subject = format!("{topic}/{name}/{subscriber}");
        let record = self.0.access.audit.record_of(context, "subscriber.deleted", &subject, json!({}));
        self.carry_out(context, Command::DeleteSubscriber(key), record).await
    }

    /// Moves cursors either way. Their open deliveries become stale, and their failed attempts are forgotten.
    pub async fn seek(
        &self,
        context: &Context,
        topic: &str,
        name: &str,
        request: SeekRequest,
    ) -> Result<SeekAnswer, Problem> {
        let parts = &*self.0;
        let target = parts.target(context, topic, name, Action::Subscribe).await?;
        let subscriber = parts.chosen_subscriber(&target, request.subscriber.as_deref()).await?;
        let (exact, details) = (request.offsets.is_some(), json!(request));
        let (offsets, not_before_ms) = match (request.to, request.offsets) {
            (Some(to), None) => {
                let to = parse_start("to", &to)?;
                let not_before_ms = to.not_before_ms(parts.core.runtime.wall_ms());
                ((0..).map(PartitionId).zip(parts.offsets_at(&target.topic, to).await?).collect(), not_before_ms)
            }
            (None, Some(offsets)) if !offsets.is_empty() => (checked_offsets(parts, &target.topic, offsets).await?, 0),
            _ => return Err(Problem::invalid("a seek needs either \"to\" or \"offsets\" with at least one partition")),
        };
        let record = parts.access.audit.record_of(context, "subscription.seek", &format!("{topic}/{name}"), details);
        self.carry_out(
            context,
            Command::Seek { subscription: target.id, subscriber, offsets, exact, not_before_ms },
            record,
        )
        .await?;
        self.align(&target.topic, target.id).await?;
        let shown =
            self.show(&target.topic, target.id, subscriber.map_or(Listed::Some, Listed::One), |extents, found| {
                let moved = found.subscribers.values().filter(|moved| subscriber.is_none_or(|id| id == moved.id));
                Ok(SeekAnswer { cursors: extents.cursors(found.id, moved) })
            });
        shown.await.map_err(Problem::with_unknown_outcome)
    }

    async fn carry_out(&self, context: &Context, command: Command, record: Option<Record>) -> Result<(), Problem> {
        match self.0.propose_provided(command, record, context.precondition()).await? {
            Outcome::Done => Ok(()),
            outcome => refused(outcome),
        }
    }

    /// A group that does not answer takes the change up with the cursor's next holder.
    async fn align(&self, topic: &Topic, id: SubscriptionId) -> Result<(), Problem> {
        self.0.groups.align(topic.id, id).await.map_err(Problem::with_unknown_outcome)
    }

    async fn show<T>(
        &self,
        topic: &Topic,
        id: SubscriptionId,
        listed: Listed,
        show: impl FnOnce(&Extents, &Subscription) -> Result<T, Refusal>,
    ) -> Result<T, Problem> {
        let (subscriber, listed) = match listed {
            Listed::One(subscriber) => (Some(subscriber), 1),
            Listed::Some => (None, listed_subscribers(topic)),
            Listed::All => (None, usize::MAX),
        };
        let extents =
            Extents::of(&self.0, topic, summaries::Scope { subscription: Some(id), subscriber, listed }).await?;
        let state = self.0.core.view.state();
        Ok(show(&extents, state.delivery.subscription(id).ok_or(Refusal::NoSuchSubscription)?)?)
    }

    async fn show_subscriber(
        &self,
        topic: &Topic,
        subscription: SubscriptionId,
        id: SubscriberId,
    ) -> Result<SubscriberView, Problem> {
        self.show(topic, subscription, Listed::One(id), |extents, found| {
            Ok(extents.subscriber(subscription, found.subscribers.get(&id).ok_or(Refusal::NoSuchSubscriber)?))
        })
        .await
    }
}

/// The subscribers whose cursors an answer shows.
enum Listed {
    One(SubscriberId),
    Some,
    All,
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

/// A cursor past the end would count events as settled before they exist.
async fn checked_offsets(
    parts: &Parts,
    topic: &Topic,
    offsets: BTreeMap<PartitionId, Offset>,
) -> Result<Vec<(PartitionId, Offset)>, Problem> {
    if let Some(&partition) = offsets.keys().find(|partition| partition.0 >= topic.partition_count()) {
        return Err(Refusal::NoSuchPartition(partition).into());
    }
    let check = async |(partition, offset)| match parts.partitions.reader.bounds(topic.group(partition)).await? {
        (_, end) if offset > end => {
            Err(Problem::invalid(format!("offset {offset} is past the end of partition {partition}, which is {end}")))
        }
        _ => Ok((partition, offset)),
    };
    try_join_all(offsets.into_iter().map(check)).await
}
