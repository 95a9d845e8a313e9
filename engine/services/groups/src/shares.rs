//! The subscriptions behind a share group: making them, and the settings that they are made with.

use std::rc::Rc;

use serde_json::json;
use weirline_broker::delivery::{Mode, SubscriptionRequest};
use weirline_broker::service::check_name;
use weirline_broker::{Action, Broker, Code, Context, Problem};
use weirline_control::delivery::Config;
use weirline_control::{Command, GroupCommand};
use weirline_record::TopicId;

use crate::coordinator::Coordinator;
use crate::describe::Describe;
use crate::grants::Rights;
use crate::limits::{ACK_TIMEOUT_MS, ATTEMPTS};
use crate::{GroupError, ShareDefaults, ShareSetting};

#[derive(Clone)]
pub struct Shares(pub(crate) Rc<Coordinator>);

impl Shares {
    /// The ack timeout and the attempts of a subscription for which none are given.
    pub fn usual() -> (u64, u32) {
        let config = Config::default();
        (config.ack_timeout_ms, config.max_attempts)
    }

    /// As far as this core knows.
    pub async fn defaults(&self, context: &Context, name: &str) -> Result<ShareDefaults, GroupError> {
        self.0.admit(context, name, Action::Inspect).await?;
        Ok(self.0.broker.control().state().consumer_groups.share_defaults(context.tenant(), name))
    }

    /// The subscriptions that the group has already get the timeout and the attempts too, and stay where they are.
    pub async fn configure(
        &self,
        context: &Context,
        name: &str,
        settings: Vec<ShareSetting>,
        only_checks: bool,
    ) -> Result<(), GroupError> {
        check_name("share group", name)?;
        self.0.admit(context, name, Action::Subscribe).await?;
        let (broker, tenant, change) = (&self.0.broker, context.tenant(), change_of(&settings)?);
        let (membership, kept) = self.0.ask(tenant, name, Describe).await?.unwrap_or_default();
        let rights = Rights { broker, context, group: name, action: Action::Subscribe };
        rights.check_reach(membership.members.values(), &kept)?;
        let topics = subscribed(broker, name, membership.header.shared_topics.iter().copied());
        topics.iter().try_for_each(|topic| rights.check_unnamed(topic))?;
        if only_checks {
            return Ok(());
        }
        let record = broker.access().audit.record_of(context, "group.updated", name, json!({"settings": settings}));
        let command = GroupCommand::Configure { tenant, name: name.to_owned(), settings };
        broker.control().propose(Command::ConsumerGroup(command).audited(record)).await?;
        if change.ack_timeout_ms.is_some() || change.max_attempts.is_some() {
            for topic in topics {
                broker.subscriptions().put(context, &topic, name, change.clone()).await?;
            }
        }
        Ok(())
    }

    /// Of the group's subscription in one of the caller's topics, as far as this core knows.
    pub fn ack_timeout_ms(&self, context: &Context, name: &str, topic: TopicId) -> Option<u64> {
        let rights = Rights { broker: &self.0.broker, context, group: name, action: Action::Inspect };
        let state = self.0.broker.control().state();
        state.topics.get(topic).filter(|topic| topic.tenant == context.tenant() && rights.cover(&topic.name))?;
        Some(state.delivery.named(topic, name)?.config.ack_timeout_ms)
    }
}

/// What the settings mean to a subscription that exists.
fn change_of(settings: &[ShareSetting]) -> Result<SubscriptionRequest, Problem> {
    let (mut change, (ack_timeout_ms, max_attempts)) = (SubscriptionRequest::default(), Shares::usual());
    for &setting in settings {
        match setting {
            ShareSetting::FromEarliest(_) => {}
            ShareSetting::AckTimeoutMs(value) => change.ack_timeout_ms = value.or(Some(ack_timeout_ms)),
            ShareSetting::MaxAttempts(value) => change.max_attempts = value.or(Some(max_attempts)),
        }
    }
    if change.ack_timeout_ms.is_some_and(|it| !ACK_TIMEOUT_MS.contains(&it))
        || change.max_attempts.is_some_and(|it| !ATTEMPTS.contains(&it))
    {
        return Err(Problem::invalid(format!(
            "a lock lasts {ACK_TIMEOUT_MS:?} ms, and there are {ATTEMPTS:?} attempts"
        )));
    }
    Ok(change)
}

/// The names of those of these topics in which the group has a subscription of its own.
pub(crate) fn subscribed(broker: &Broker, name: &str, topics: impl Iterator<Item = TopicId>) -> Vec<String> {
    let state = broker.control().state();
    let named = topics.filter_map(|topic| state.delivery.named(topic, name));
    let own = named.filter(|it| it.config.mode == Mode::LoadBalance && it.config.sink.is_none());
    own.filter_map(|it| Some(state.topics.get(it.topic)?.name.clone())).collect()
}

/// As in Kafka, a new share group starts at the end of the log unless it was told otherwise.
pub(crate) async fn provide_subscription(
    broker: &Broker,
    context: &Context,
    topic: TopicId,
    name: &str,
) -> Result<(), GroupError> {
    let control = broker.control();
    let mode = || control.state().delivery.named(topic, name).map(|found| found.config.mode);
    if mode().is_none() {
        control.catch_up().await?;
    }
    let Some(topic) = control.state().topics.get(topic).map(|topic| topic.name.clone()) else { return Ok(()) };
    match mode() {
        Some(Mode::LoadBalance) => Ok(()),
        Some(mode) => {
            let detail = format!("topic {topic:?} has a {} subscription of the share group's name", mode.name());
            Err(Problem::new(Code::Conflict, detail).into())
        }
        None => {
            let defaults = control.state().consumer_groups.share_defaults(context.tenant(), name);
            let request = SubscriptionRequest {
                mode: Some(Mode::LoadBalance),
                start: Some(if defaults.from_earliest { "earliest" } else { "latest" }.to_owned()),
                ack_timeout_ms: defaults.ack_timeout_ms,
                max_attempts: defaults.max_attempts,
                ..SubscriptionRequest::default()
            };
            broker.subscriptions().put(context, &topic, name, request).await?;
            Ok(())
        }
    }
}
