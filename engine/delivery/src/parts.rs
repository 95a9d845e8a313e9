//! What delivery is handed, and the look-ups and proposals that all its operations make with it.

use std::rc::Rc;

use futures_util::{StreamExt, TryStreamExt, stream};
use weirline_access::{Access, Action, Context, Rule, Scope, check_name};
use weirline_control::audit::Record;
use weirline_control::delivery::{Command, MANY_TOPICS, Outcome, Refusal, Start, Subscription, is_pattern};
use weirline_control::{Precondition, State};
use weirline_core::{Code, Core, Problem, Retry, unexpected};
use weirline_cursor_groups::CursorGroups;
use weirline_partition::Partitions;
use weirline_record::{NodeId, Offset, PartitionId, SubscriberId, SubscriptionId};
use weirline_replica::GroupId;

use crate::dispatcher::Now;
use crate::run::Sources;
use crate::{Mode, Settings, Source};

/// How many partitions one request asks at a time.
pub(crate) const ASKED_AT_ONCE: usize = 256;

/// Partitions, each with the number of its cursors in one subscription.
pub(crate) type Logs = Vec<(PartitionId, GroupId)>;

pub(crate) struct Parts {
    pub core: Rc<Core>,
    pub access: Rc<Access>,
    pub partitions: Rc<Partitions>,
    pub groups: CursorGroups,
    pub settings: Settings,
}

/// The subscription that a request names.
pub(crate) struct Target {
    pub id: SubscriptionId,
    pub is_wildcard: bool,
    pub mode: Mode,
    pub start: Start,
    /// What must hold for a subscriber to be made or changed.
    pub precondition: Option<Precondition>,
}

impl Target {
    pub fn of(subscription: &Subscription, precondition: Option<Precondition>) -> Target {
        let Subscription { id, config, wildcard, .. } = subscription;
        Target { id: *id, is_wildcard: wildcard.is_some(), mode: config.mode, start: config.start, precondition }
    }
}

/// What each cursor reads, if the subscription is over many topics.
pub(crate) fn sources_of(state: &State, subscription: &Subscription) -> Option<Sources> {
    subscription.wildcard.as_ref()?;
    let source = |(number, log): (PartitionId, GroupId)| {
        Some((number, Source { topic: state.topics.get(log.topic)?.name.as_str().into(), partition: log.partition }))
    };
    Some(subscription.logs(&state.topics).into_iter().filter_map(source).collect())
}

/// For an outcome other than the one that its command has when it succeeds.
pub(crate) fn refused<T>(outcome: Outcome) -> Result<T, Problem> {
    match outcome {
        Outcome::Refused(refusal) => Err(refusal.into()),
        _ => unexpected(),
    }
}

impl Parts {
    pub fn clocks(&self) -> Now {
        Now { monotonic: self.core.runtime.now(), wall_ms: self.core.runtime.wall_ms() }
    }

    /// A pattern in place of `topic` names the tenant's subscription over those topics. A plain `*` stands for any pattern.
    pub async fn target(&self, context: &Context, topic: &str, name: &str, action: Action) -> Result<Target, Problem> {
        check_name("subscription", name)?;
        let find = async || {
            if is_pattern(topic) {
                return self.wildcard_target(context, topic, name, action).await;
            }
            let topic = self.access.topic_within(context, topic, action, Scope::Subscription(name)).await?;
            let state = self.core.view.state();
            Ok(state.delivery.named(topic.id, name).map(|found| Target::of(found, context.precondition().cloned())))
        };
        if let Some(target) = find().await? {
            return Ok(target);
        }
        self.core.control.catch_up().await?;
        let missing = || match is_pattern(topic) {
            true if topic == MANY_TOPICS => format!("there is no subscription {name:?} over many topics"),
            true => format!("there is no subscription {name:?} over the topics {topic:.200?}"),
            false => format!("topic {topic:?} has no subscription {name:?}"),
        };
        find().await?.ok_or_else(|| Problem::new(Code::NotFound, missing()))
    }

    async fn wildcard_target(
        &self,
        context: &Context,
        named: &str,
        name: &str,
        action: Action,
    ) -> Result<Option<Target>, Problem> {
        self.access.permit(context, Rule::InGroup(action, name))?;
        self.core.presence.serving().await?;
        let state = self.core.view.state();
        let Some(found) = state.delivery.wildcard_named(context.tenant(), name) else { return Ok(None) };
        let (_, pattern) = found.scope(&state.topics).ok_or(Refusal::NoSuchSubscription)?;
        self.access.permit(context, Rule::Covering { action, pattern, subscription: name })?;
        Ok([MANY_TOPICS, pattern].contains(&named).then(|| Target::of(found, context.precondition().cloned())))
    }

    /// The subscription as the audit trail names it: `TOPIC/NAME`, or `PATTERN/NAME`.
    pub fn subject(&self, target: &Target) -> String {
        let state = self.core.view.state();
        let subject = |found: &Subscription| Some(format!("{}/{}", found.scope(&state.topics)?.1, found.name));
        state.delivery.subscription(target.id).and_then(subject).unwrap_or_default()
    }

    /// All that a subscription reads; none once it is deleted.
    pub fn logs(&self, subscription: SubscriptionId) -> Logs {
        let state = self.core.view.state();
        state.delivery.subscription(subscription).map(|found| found.logs(&state.topics)).unwrap_or_default()
    }

    /// Those that a request is about: all, or those of the `topic` that it names. It catches up first.
    pub async fn chosen_logs(&self, target: &Target, topic: Option<&str>) -> Result<Logs, Problem> {
        self.core.control.catch_up().await?;
        let mut logs = self.logs(target.id);
        if let Some(name) = topic {
            check_name("topic", name)?;
            let state = self.core.view.state();
            logs.retain(|(_, log)| state.topics.get(log.topic).is_some_and(|it| it.name == name));
            if logs.is_empty() {
                return Err(Problem::new(Code::NotFound, format!("the subscription reads no topic {name:?}")));
            }
        }
        Ok(logs)
    }

    /// The same for a request that names partitions or offsets, which mean nothing without their topic.
    pub async fn logs_of_one_topic(&self, target: &Target, topic: Option<&str>) -> Result<Logs, Problem> {
        if target.is_wildcard && topic.is_none() {
            return Err(Problem::invalid(
                "the subscription has many topics, so give topic with a partition or an offset",
            ));
        }
        self.chosen_logs(target, topic).await
    }

    /// Refuses a subscription that a link keeps. The link may just have been promoted through another node.
    pub async fn check_own(&self, id: SubscriptionId) -> Result<(), Problem> {
        let check = || {
            let state = self.core.view.state();
            state.delivery.subscription(id).map_or(Ok(()), |found| weirline_control::links::check_own(&state, found))
        };
        if check().is_err() {
            self.core.control.try_catch_up().await?;
            check()?;
        }
        Ok(())
    }

    pub fn subscriber_named(&self, subscription: SubscriptionId, name: &str) -> Option<SubscriberId> {
        self.core.view.state().delivery.subscription(subscription)?.subscriber_names.get(name).copied()
    }

    /// The subscriber of this name, which must exist.
    pub async fn known_subscriber(&self, target: &Target, name: &str) -> Result<SubscriberId, Problem> {
        check_name("subscriber", name)?;
        if self.subscriber_named(target.id, name).is_none() {
            self.core.control.catch_up().await?;
        }
        let missing = || Problem::new(Code::NotFound, format!("the subscription has no subscriber {name:?}"));
        self.subscriber_named(target.id, name).ok_or_else(missing)
    }

    pub async fn chosen_subscriber(
        &self,
        target: &Target,
        name: Option<&str>,
    ) -> Result<Option<SubscriberId>, Problem> {
        match name {
            Some(name) => self.known_subscriber(target, name).await.map(Some),
            None => Ok(None),
        }
    }

    /// Creates or updates a subscriber, and says whether it was created.
    pub async fn put_subscriber(
        &self,
        target: &Target,
        name: String,
        filters: Option<String>,
    ) -> Result<(SubscriberId, bool), Problem> {
        check_name("subscriber", &name)?;
        let (subscription, not_before_ms) = (target.id, target.start.not_before_ms(self.core.runtime.wall_ms()));
        if target.is_wildcard {
            // It would begin at the first event of a topic that this core has not heard of.
            self.core.control.catch_up().await?;
        }
        let logs = self.logs(subscription);
        let start = self.offsets_at(&logs, target.start).await?;
        let command = if target.is_wildcard {
            let start = logs.iter().map(|&(number, _)| number).zip(start).collect();
            Command::PutWildcardSubscriber { subscription, name, filters, start, not_before_ms }
        } else {
            Command::PutSubscriber { subscription, name, filters, start, not_before_ms }
        };
        match self.propose_provided(command, None, target.precondition.as_ref()).await? {
            Outcome::Subscriber { id, created } => Ok((id, created)),
            outcome => refused(outcome),
        }
    }

    /// Each partition's offset at `start`. The control group raises one that is below the log's start.
    pub async fn offsets_at(&self, logs: &[(PartitionId, GroupId)], start: Start) -> Result<Vec<Offset>, Problem> {
        let offset = async |(_, group): (PartitionId, GroupId)| match start {
            Start::Earliest => Ok(Offset(0)),
            Start::Latest => self.partitions.reader.latest_end(group).await,
            Start::Time(time_ms) => self.partitions.reader.offset_at_time(group, time_ms).await,
        };
        stream::iter(logs.iter().copied()).map(offset).buffered(ASKED_AT_ONCE).try_collect().await
    }

    /// Commits a change to the subscriptions, with what the audit trail is to say of it. Their refusals are outcomes.
    pub async fn propose(&self, command: Command, record: Option<Record>) -> Result<Outcome, Problem> {
        self.propose_provided(command, record, None).await
    }

    pub async fn propose_provided(
        &self,
        command: Command,
        record: Option<Record>,
        precondition: Option<&Precondition>,
    ) -> Result<Outcome, Problem> {
        let retry = if command.can_repeat() { Retry::Always } else { Retry::IfRefused };
        let entry = weirline_control::Command::Delivery(command).audited(record).provided(precondition);
        match self.core.control.propose_with(entry, retry).await? {
            weirline_control::Outcome::Delivery(outcome) => Ok(outcome),
            _ => unexpected(),
        }
    }
}

/// The number of one partition's cursors, among the `logs` of one topic.
pub(crate) fn number_in(logs: &[(PartitionId, GroupId)], partition: PartitionId) -> Result<PartitionId, Problem> {
    let found = logs.iter().find(|(_, log)| log.partition == partition);
    Ok(found.ok_or(Refusal::NoSuchPartition(partition))?.0)
}

pub(crate) fn redirect_to_holder(state: &State, node: NodeId) -> Problem {
    Problem::redirect(state, node, format!("node {node} holds the lease"))
}
