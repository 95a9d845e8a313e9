//! Making, showing, moving and deleting subscriptions and subscribers.
//!
//! Wherever a call takes a topic, a pattern names a subscription over many topics.

use std::collections::BTreeMap;
use std::rc::Rc;

use futures_util::future::try_join_all;
use futures_util::{StreamExt, TryStreamExt, stream};
use serde_json::json;
use weirline_access::{Action, Context, Rule, Scope, check_name, check_pattern};
use weirline_control::State;
use weirline_control::audit::Record;
use weirline_control::delivery::{
    Command, ConfigChange, Outcome, PutWildcard, Refusal, SubscriberKey, Subscription, is_pattern, matching,
};
use weirline_core::{Code, Problem};
use weirline_record::{Offset, PartitionId, SubscriberId, SubscriptionId, TopicId};
use weirline_replica::GroupId;

use crate::checks::{check_topology, checked_change, checked_filters, parse_start};
use crate::parts::{Logs, Parts, number_in, refused};
use crate::sinks::{Omitted, shown_to};
use crate::views::{Extents, listed_subscribers};
use crate::webhooks::sink_subscriber;
use crate::{
    SeekAnswer, SeekRequest, SubscriberRequest, SubscriberView, SubscriptionRequest, SubscriptionView, summaries,
};

/// How many subscriptions over many topics a listing asks about at a time.
const SHOWN_AT_ONCE: usize = 4;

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
        let pattern = self.pattern_for(context, topic, name, request.topics.as_deref()).await?;
        let topic = pattern.as_deref().unwrap_or(topic);
        if pattern.is_none() {
            access.topic_within(context, topic, Action::Subscribe, Scope::Subscription(name)).await?;
        }
        if let Some(Some(_)) = request.sink {
            // Whoever chooses the sink can read the events.
            access.permit(context, Rule::GrantedWithin(Action::Consume, topic, Scope::Subscription(name)))?;
        }
        let subject = format!("{topic}/{name}");
        let record = access.audit.record_of(context, "subscription.updated", &subject, audited(&request));
        let omitted = request.sink.iter().flatten().next().map(Omitted::by);
        let mut change = checked_change(&parts.settings, request)?;
        core.control.catch_up().await?;
        let own = match pattern {
            Some(_) => None,
            None => Some(access.topic_within(context, topic, Action::Subscribe, Scope::Subscription(name)).await?.id),
        };
        let is_new = {
            let state = core.view.state();
            let existing = match own {
                Some(topic) => state.delivery.named(topic, name),
                None => state.delivery.wildcard_named(context.tenant(), name),
            };
            if let (Some(omitted), Some(Some(sink))) = (omitted, change.sink.clone()) {
                change.sink = omitted.complete(sink, context, existing)?.map(Some);
            }
            existing.is_none()
        };
        let ends_epochs = change.ordered.is_some() || change.sink.is_some();
        let command = self.put_command(context, (own, topic), name, change, is_new).await?;
        let (id, created) = match parts.propose_provided(command, record, context.precondition()).await? {
            Outcome::Subscription { id, created } => (id, created),
            outcome => return refused(outcome),
        };
        if ends_epochs && !created {
            self.align(id).await?;
        }
        // Made now, so that a `start` of `latest` means the moment of this request.
        sink_subscriber(parts, id).await?;
        Ok((self.show_subscription(id).await.map_err(Problem::with_unknown_outcome)?, created))
    }

    /// The pattern that a PUT is for, if it is for many topics, once the caller's grants are known to cover it.
    async fn pattern_for(
        &self,
        context: &Context,
        topic: &str,
        name: &str,
        given: Option<&str>,
    ) -> Result<Option<String>, Problem> {
        let parts = &*self.0;
        match (is_pattern(topic), given) {
            (false, None) => Ok(None),
            (false, Some(_)) => {
                Err(Problem::invalid("topics is for a subscription over many, at /v1/subscriptions/{name}"))
            }
            (true, Some(pattern)) => {
                check_pattern("topics", pattern)?;
                parts
                    .access
                    .permit(context, Rule::GrantedWithin(Action::Subscribe, pattern, Scope::Subscription(name)))?;
                parts.core.presence.serving().await?;
                Ok(Some(pattern.to_owned()))
            }
            (true, None) => {
                let target = parts.target(context, topic, name, Action::Subscribe).await.map_err(|problem| {
                    match problem.code {
                        Code::NotFound => {
                            Problem::invalid("a new subscription needs topics, a pattern such as \"orders.*\"")
                        }
                        _ => problem,
                    }
                })?;
                let state = parts.core.view.state();
                let wildcard = state.delivery.subscription(target.id).and_then(|found| found.wildcard.as_ref());
                Ok(Some(wildcard.ok_or(Refusal::NoSuchSubscription)?.pattern.clone()))
            }
        }
    }

    /// For a subscription of the topic `own`, or else for one over the topics of `pattern`.
    async fn put_command(
        &self,
        context: &Context,
        (own, pattern): (Option<TopicId>, &str),
        name: &str,
        change: ConfigChange,
        is_new: bool,
    ) -> Result<Command, Problem> {
        let (parts, tenant, name) = (&*self.0, context.tenant(), name.to_owned());
        let mut logs = Logs::new();
        if is_new {
            let state = parts.core.view.state();
            check_topology(&state, change.mode.unwrap_or_default())?;
            let groups: Vec<GroupId> = match own {
                Some(topic) => state.topics.get(topic).into_iter().flat_map(|it| it.groups()).collect(),
                None => matching(&state.topics, tenant, pattern).flat_map(|it| it.groups()).collect(),
            };
            logs.extend((0..).map(PartitionId).zip(groups));
        }
        let not_before_ms = change.start.unwrap_or_default().not_before_ms(parts.core.runtime.wall_ms());
        let start = parts.offsets_at(&logs, change.start.unwrap_or_default()).await?;
        Ok(match own {
            Some(topic) => Command::PutSubscription { topic, name, change, start, not_before_ms },
            None => {
                let (pattern, start) = (pattern.to_owned(), logs.into_iter().map(|(_, log)| log).zip(start).collect());
                Command::PutWildcard(PutWildcard { tenant, name, pattern, change, start, not_before_ms })
            }
        })
    }

    pub async fn get(&self, context: &Context, topic: &str, name: &str) -> Result<SubscriptionView, Problem> {
        let target = self.0.target(context, topic, name, Action::Inspect).await?;
        Ok(shown_to(self.show_subscription(target.id).await?, context))
    }

    /// The tenant's subscriptions over many topics that the caller may inspect.
    pub async fn list_wildcards(&self, context: &Context) -> Result<Vec<SubscriptionView>, Problem> {
        let Parts { core, access, .. } = &*self.0;
        access.permit(context, Rule::Admitted)?;
        core.presence.serving().await?;
        let _ = core.control.try_catch_up().await;
        let is_granted = |found: &&Subscription| {
            let scope = Scope::Subscription(&found.name);
            found.wildcard.as_ref().is_some_and(|it| context.may_within(Action::Inspect, &it.pattern, scope))
        };
        let ids: Vec<_> =
            core.view.state().delivery.wildcards(context.tenant()).filter(is_granted).map(|it| it.id).collect();
        let show = async |id| match self.show_subscription(id).await {
            Err(problem) if problem.code == Code::NotFound => Ok(None),
            shown => shown.map(|view| Some(shown_to(view, context))),
        };
        let views: Vec<_> = stream::iter(ids).map(show).buffered(SHOWN_AT_ONCE).try_collect().await?;
        Ok(views.into_iter().flatten().collect())
    }

    pub async fn list(&self, context: &Context, topic: &str) -> Result<Vec<SubscriptionView>, Problem> {
        let topic = self.0.access.topic_within(context, topic, Action::Inspect, Scope::AnySubscription).await?;
        let scope = summaries::Scope { listed: listed_subscribers(topic.partitions.len()), ..Default::default() };
        let logs = topic.groups().map(|log| (log.partition, log)).collect();
        let extents = Extents::of(&self.0, (topic.id, logs), scope).await?;
        let is_granted =
            |found: &&Subscription| context.may_within(Action::Inspect, &topic.name, Scope::Subscription(&found.name));
        let state = self.0.core.view.state();
        let granted = state.delivery.of_topic(topic.id).filter(is_granted);
        Ok(granted.map(|found| shown_to(extents.subscription(&state, found), context)).collect())
    }

    /// Deletes a subscription with its subscribers and dead letters.
    pub async fn delete(&self, context: &Context, topic: &str, name: &str) -> Result<(), Problem> {
        let target = self.0.target(context, topic, name, Action::Subscribe).await?;
        let record =
            self.0.access.audit.record_of(context, "subscription.deleted", &self.0.subject(&target), json!({}));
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
        let shown = self.show_subscriber(target.id, id).await;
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
        self.show_subscriber(target.id, id).await
    }

    pub async fn subscribers(
        &self,
        context: &Context,
        topic: &str,
        name: &str,
    ) -> Result<Vec<SubscriberView>, Problem> {
        let target = self.0.target(context, topic, name, Action::Consume).await?;
        self.show(target.id, Listed::All, |extents, _, found| {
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
        let subject = format!("{}/{subscriber}", self.0.subject(&target));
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
                let logs = parts.chosen_logs(&target, request.topic.as_deref()).await?;
                let offsets = parts.offsets_at(&logs, to).await?;
                (logs.into_iter().map(|(number, _)| number).zip(offsets).collect(), not_before_ms)
            }
            (None, Some(offsets)) if !offsets.is_empty() => {
                let logs = parts.logs_of_one_topic(&target, request.topic.as_deref()).await?;
                (checked_offsets(parts, &logs, offsets).await?, 0)
            }
            _ => return Err(Problem::invalid("a seek needs either \"to\" or \"offsets\" with at least one partition")),
        };
        let record = parts.access.audit.record_of(context, "subscription.seek", &parts.subject(&target), details);
        self.carry_out(
            context,
            Command::Seek { subscription: target.id, subscriber, offsets, exact, not_before_ms },
            record,
        )
        .await?;
        self.align(target.id).await?;
        let shown = self.show(target.id, subscriber.map_or(Listed::Some, Listed::One), |extents, _, found| {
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
    async fn align(&self, id: SubscriptionId) -> Result<(), Problem> {
        self.0.groups.align(id).await.map_err(Problem::with_unknown_outcome)
    }

    async fn show<T>(
        &self,
        id: SubscriptionId,
        listed: Listed,
        show: impl FnOnce(&Extents, &State, &Subscription) -> Result<T, Refusal>,
    ) -> Result<T, Problem> {
        let core = &self.0.core;
        if core.view.state().delivery.subscription(id).is_some_and(|found| found.wildcard.is_some()) {
            // A topic that another node has just made is one of its own.
            let _ = core.control.try_catch_up().await;
        }
        let logs = self.0.logs(id);
        let (subscriber, listed) = match listed {
            Listed::One(subscriber) => (Some(subscriber), 1),
            Listed::Some => (None, listed_subscribers(logs.len())),
            Listed::All => (None, usize::MAX),
        };
        let scope = summaries::Scope { subscription: Some(id), subscriber, listed };
        let extents = Extents::of(&self.0, (TopicId::default(), logs), scope).await?;
        let state = core.view.state();
        Ok(show(&extents, &state, state.delivery.subscription(id).ok_or(Refusal::NoSuchSubscription)?)?)
    }

    async fn show_subscription(&self, id: SubscriptionId) -> Result<SubscriptionView, Problem> {
        self.show(id, Listed::Some, |extents, state, found| Ok(extents.subscription(state, found))).await
    }

    async fn show_subscriber(&self, subscription: SubscriptionId, id: SubscriberId) -> Result<SubscriberView, Problem> {
        self.show(subscription, Listed::One(id), |extents, _, found| {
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
    logs: &[(PartitionId, GroupId)],
    offsets: BTreeMap<PartitionId, Offset>,
) -> Result<Vec<(PartitionId, Offset)>, Problem> {
    let check = async |(partition, offset): (PartitionId, Offset)| {
        let number = number_in(logs, partition)?;
        let (_, end) = parts.partitions.reader.bounds(GroupId { partition, ..logs[0].1 }).await?;
        if offset > end {
            return Err(Problem::invalid(format!(
                "offset {offset} is past the end of partition {partition}, which is {end}"
            )));
        }
        Ok((number, offset))
    };
    try_join_all(offsets.into_iter().map(check)).await
}
