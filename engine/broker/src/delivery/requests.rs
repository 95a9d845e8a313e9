//! What the delivery operations share: finding what a request names, checking its fields, and naming refusals.

use std::rc::Rc;

use futures_util::future::try_join_all;
use serde_json::value::RawValue;
use weirline_control::Topic;
use weirline_control::audit::Record;
use weirline_control::delivery::{Command, ConfigChange, NO_FILTERS, Outcome, Start};
use weirline_core::Retry;
use weirline_filter::{Filter, FilterLimits};
use weirline_record::time::parse_rfc3339_ms;
use weirline_record::{NodeId, Offset, SubscriberId, SubscriptionId};

use super::{Mode, SubscriptionRequest};
use crate::admission::check_name;
use crate::shard::Shard;
use crate::{Action, Code, Context, Problem, Scope};

/// The longest ack timeout, backoff or delay: 30 days.
pub(super) const LONGEST_WAIT_MS: u64 = 30 * 24 * 60 * 60 * 1_000;
const MOST_ATTEMPTS: u64 = 1_000_000_000;
const BACKOFF_STEPS: usize = 100;

/// The subscription that a request names.
pub(super) struct Target {
    pub topic: Rc<Topic>,
    pub id: SubscriptionId,
    pub mode: Mode,
    pub start: Start,
}

impl Shard {
    pub(super) async fn target(
        self: &Rc<Self>,
        context: &Context,
        topic: &str,
        name: &str,
        action: Action,
    ) -> Result<Target, Problem> {
        check_name("subscription", name)?;
        let find = async || {
            let topic = self.topic_within(context, topic, action, Scope::Subscription(name)).await?;
            let found = self.state().delivery.named(topic.id, name).map(|s| (s.id, s.config.mode, s.config.start));
            Ok::<_, Problem>(found.map(|(id, mode, start)| Target { topic, id, mode, start }))
        };
        if let Some(target) = find().await? {
            return Ok(target);
        }
        self.catch_up().await?;
        let missing = || Problem::new(Code::NotFound, format!("topic {topic:?} has no subscription {name:?}"));
        find().await?.ok_or_else(missing)
    }

    pub(super) fn subscriber_named(&self, subscription: SubscriptionId, name: &str) -> Option<SubscriberId> {
        self.state().delivery.subscription(subscription)?.subscriber_names.get(name).copied()
    }

    /// The subscriber of this name, which must exist.
    pub(super) async fn known_subscriber(
        self: &Rc<Self>,
        target: &Target,
        name: &str,
    ) -> Result<SubscriberId, Problem> {
        check_name("subscriber", name)?;
        if self.subscriber_named(target.id, name).is_none() {
            self.catch_up().await?;
        }
        let missing = || Problem::new(Code::NotFound, format!("the subscription has no subscriber {name:?}"));
        self.subscriber_named(target.id, name).ok_or_else(missing)
    }

    pub(super) async fn chosen_subscriber(
        self: &Rc<Self>,
        target: &Target,
        name: Option<&str>,
    ) -> Result<Option<SubscriberId>, Problem> {
        match name {
            Some(name) => self.known_subscriber(target, name).await.map(Some),
            None => Ok(None),
        }
    }

    /// Creates or updates a subscriber, and says whether it was created.
    pub(super) async fn put_subscriber(
        self: &Rc<Self>,
        target: &Target,
        name: String,
        filters: Option<String>,
    ) -> Result<(SubscriberId, bool), Problem> {
        check_name("subscriber", &name)?;
        let (subscription, not_before_ms) = (target.id, target.start.not_before_ms(self.runtime.wall_ms()));
        let start = self.offsets_at(&target.topic, target.start).await?;
        match self
            .propose_delivery(Command::PutSubscriber { subscription, name, filters, start, not_before_ms })
            .await?
        {
            Outcome::Subscriber { id, created } => Ok((id, created)),
            outcome => Err(Problem::from_outcome(outcome)),
        }
    }

    /// Each partition's offset at `start`. The metadata raises one that is below the retention floor.
    pub(super) async fn offsets_at(self: &Rc<Self>, topic: &Topic, start: Start) -> Result<Vec<Offset>, Problem> {
        let offset = async |group| match start {
            Start::Earliest => Ok(Offset(0)),
            Start::Latest => self.latest_end(group).await,
            Start::Time(time_ms) => self.offset_at_time(group, time_ms).await,
        };
        try_join_all(topic.groups().map(offset)).await
    }

    /// Commits a command of the delivery stores. Their refusals are outcomes, not errors.
    pub(super) async fn propose_delivery(self: &Rc<Self>, command: Command) -> Result<Outcome, Problem> {
        let record = if command.removes_idle() { self.access.audit.record_of_sweep() } else { None };
        self.propose_audited(command, record).await
    }

    /// The same for a change that the audit trail is to tell of.
    pub(super) async fn propose_audited(
        self: &Rc<Self>,
        command: Command,
        record: Option<Record>,
    ) -> Result<Outcome, Problem> {
        let retry = if command.can_repeat() { Retry::Always } else { Retry::IfRefused };
        match self.propose_with(weirline_control::Command::Delivery(command).audited(record), retry).await? {
            weirline_control::Outcome::Delivery(outcome) => Ok(outcome),
            _ => weirline_core::unexpected(),
        }
    }

    pub(super) fn redirect_to_holder(&self, node: NodeId) -> Problem {
        Problem::redirect(&self.state(), node, format!("node {node} holds the lease"))
    }

    /// The text to store for a list of filters, once it has compiled and may match an event.
    pub(super) fn checked_filters(&self, filters: Option<Box<RawValue>>) -> Result<Option<String>, Problem> {
        let Some(filters) = filters else { return Ok(None) };
        let settings = &self.settings.delivery;
        let limits = FilterLimits { bytes: settings.filter_bytes, depth: settings.filter_depth };
        match Filter::compile(filters.get(), &limits).and_then(|filter| filter.check_can_match().map(|()| filter)) {
            Ok(filter) => Ok(Some(if filter.is_empty() { NO_FILTERS } else { filters.get() }.to_owned())),
            Err(error) => Err(Problem::new(Code::InvalidFilter, error.to_string())),
        }
    }

    pub(super) fn checked_change(&self, request: SubscriptionRequest) -> Result<ConfigChange, Problem> {
        within("ack_timeout_ms", request.ack_timeout_ms, 1, LONGEST_WAIT_MS)?;
        within("max_attempts", request.max_attempts.map(u64::from), 1, MOST_ATTEMPTS)?;
        within("max_in_flight", request.max_in_flight.map(u64::from), 1, u32::MAX.into())?;
        within("subscriber_idle_ms", request.subscriber_idle_ms, 1, u64::MAX)?;
        if let Some(backoff_ms) = &request.backoff_ms {
            within("the length of backoff_ms", Some(backoff_ms.len() as u64), 0, BACKOFF_STEPS as u64)?;
            within("each wait of backoff_ms", backoff_ms.iter().copied().max(), 0, LONGEST_WAIT_MS)?;
        }
        Ok(ConfigChange {
            mode: request.mode,
            start: request.start.map(|start| parse_start("start", &start)).transpose()?,
            filters: self.checked_filters(request.filters)?,
            ordered: request.ordered,
            ack_timeout_ms: request.ack_timeout_ms,
            max_attempts: request.max_attempts,
            backoff_ms: request.backoff_ms,
            max_in_flight: request.max_in_flight,
            subscriber_idle_ms: request.subscriber_idle_ms,
            sink: request.sink.map(|sink| sink.map(|sink| self.checked_sink(sink)).transpose()).transpose()?,
        })
    }
}

pub(super) fn parse_start(field: &str, text: &str) -> Result<Start, Problem> {
    match text {
        "earliest" => Ok(Start::Earliest),
        "latest" => Ok(Start::Latest),
        time => parse_rfc3339_ms(time).map(Start::Time).ok_or_else(|| {
            Problem::invalid(format!(
                "{field} must be \"earliest\", \"latest\" or an RFC 3339 time, such as 2030-01-31T12:00:00Z"
            ))
        }),
    }
}

pub(super) fn within(field: &str, value: Option<u64>, least: u64, most: u64) -> Result<(), Problem> {
    match value {
        Some(value) if value < least => Err(Problem::invalid(format!("{field} must be at least {least}"))),
        Some(value) if value > most => Err(Problem::invalid(format!("{field} must be at most {most}"))),
        _ => Ok(()),
    }
}
