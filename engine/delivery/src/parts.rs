//! What delivery is handed, and the look-ups and proposals that all its operations make with it.

use std::rc::Rc;

use futures_util::future::try_join_all;
use weirline_access::{Access, Action, Context, Scope, check_name};
use weirline_control::audit::Record;
use weirline_control::delivery::{Command, Outcome, Start};
use weirline_control::{Precondition, State, Topic};
use weirline_core::{Code, Core, Problem, Retry, unexpected};
use weirline_cursor_groups::CursorGroups;
use weirline_partition::Partitions;
use weirline_record::{NodeId, Offset, SubscriberId, SubscriptionId};

use crate::dispatcher::Now;
use crate::{Mode, Settings};

pub(crate) struct Parts {
    pub core: Rc<Core>,
    pub access: Rc<Access>,
    pub partitions: Rc<Partitions>,
    pub groups: CursorGroups,
    pub settings: Settings,
}

/// The subscription that a request names.
pub(crate) struct Target {
    pub topic: Rc<Topic>,
    pub id: SubscriptionId,
    pub mode: Mode,
    pub start: Start,
    /// What must hold for a subscriber to be made or changed.
    pub precondition: Option<Precondition>,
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

    pub async fn target(&self, context: &Context, topic: &str, name: &str, action: Action) -> Result<Target, Problem> {
        check_name("subscription", name)?;
        let find = async || {
            let topic = self.access.topic_within(context, topic, action, Scope::Subscription(name)).await?;
            let state = self.core.view.state();
            let found = state.delivery.named(topic.id, name).map(|it| (it.id, it.config.mode, it.config.start));
            let precondition = context.precondition().cloned();
            Ok::<_, Problem>(found.map(|(id, mode, start)| Target { topic, id, mode, start, precondition }))
        };
        if let Some(target) = find().await? {
            return Ok(target);
        }
        self.core.control.catch_up().await?;
        let missing = || Problem::new(Code::NotFound, format!("topic {topic:?} has no subscription {name:?}"));
        find().await?.ok_or_else(missing)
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
        let start = self.offsets_at(&target.topic, target.start).await?;
        let command = Command::PutSubscriber { subscription, name, filters, start, not_before_ms };
        match self.propose_provided(command, None, target.precondition.as_ref()).await? {
            Outcome::Subscriber { id, created } => Ok((id, created)),
            outcome => refused(outcome),
        }
    }

    /// Each partition's offset at `start`. The control group raises one that is below the log's start.
    pub async fn offsets_at(&self, topic: &Topic, start: Start) -> Result<Vec<Offset>, Problem> {
        let offset = async |group| match start {
            Start::Earliest => Ok(Offset(0)),
            Start::Latest => self.partitions.reader.latest_end(group).await,
            Start::Time(time_ms) => self.partitions.reader.offset_at_time(group, time_ms).await,
        };
        try_join_all(topic.groups().map(offset)).await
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

pub(crate) fn redirect_to_holder(state: &State, node: NodeId) -> Problem {
    Problem::redirect(state, node, format!("node {node} holds the lease"))
}
