//! The audit records that are committed and not yet in the trail's topic.
//!
//! An [`Entry`] carries the records of its command. Applying it keeps them here, with what the command did, if and only
//! if it was carried out. They go once the topic has them. So no crash parts a change from its record.

mod shares;

use std::collections::VecDeque;

use serde::{Deserialize, Serialize};
use weirline_record::{NodeId, SubscriptionId};

use self::shares::{Shares, Space};
use crate::{Command, Entry, Outcome, Refusal, SYSTEM_TENANT, State, TenantCommand, TopicSettings, delivery};

/// No tenant can make a topic of this name.
pub const AUDIT_TOPIC: &str = "_audit";

/// While this much waits, audited changes are refused, but for those of [`is_urgent`].
const BACKLOG_BYTES: usize = 16 << 20;
const SUBSCRIBERS_PER_RECORD: usize = 256;
/// A write to the trail is padded to this.
const BLOCK_BYTES: usize = 4096;

/// Who asks for a change, and how they describe it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Record {
    /// Random. With the node, it tells a record that is written twice from two records.
    pub id: u64,
    pub node: NodeId,
    pub time_ms: u64,
    pub action: String,
    pub subject: String,
    pub tenant: String,
    pub principal: String,
    pub by_operator: bool,
    pub address: Option<String>,
    pub operation: String,
    pub traceparent: Option<String>,
    /// A JSON object without secrets.
    pub details: String,
}

/// What only applying the command could tell.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Effect {
    Done,
    Created,
    Count(u64),
    Topic {
        created: bool,
        partitions: u32,
        settings: TopicSettings,
    },
    /// These subscribers of the record's subject were removed for being idle.
    Removed(Vec<String>),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Waiting {
    pub record: Record,
    pub effect: Effect,
    /// It is beyond its tenant's share of the trail. That is decided once, so a second write finds the first.
    pub is_surplus: bool,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Backlog {
    waiting: VecDeque<Waiting>,
    shares: Shares,
    /// How many have ever been written.
    written: u64,
    bytes: usize,
}

fn weight(record: &Record, effect: &Effect) -> usize {
    let names = match effect {
        Effect::Removed(names) => names.as_slice(),
        Effect::Topic { settings, .. } => &settings.required_attributes,
        Effect::Done | Effect::Created | Effect::Count(_) => &[],
    };
    512 + record.subject.len() + record.details.len() + names.iter().map(String::len).sum::<usize>()
}

/// The most that a record takes in the trail.
fn stored_bytes(record: &Record, effect: &Effect) -> u64 {
    let events = if let Effect::Removed(names) = effect { names.len() } else { 1 };
    // JSON may write a character as six.
    let each = 1024 + record.subject.len() + 6 * record.principal.len();
    (weight(record, effect) + events * each).next_multiple_of(BLOCK_BYTES) as u64
}

impl Backlog {
    /// The oldest first.
    pub fn waiting(&self) -> impl ExactSizeIterator<Item = &Waiting> {
        self.waiting.iter()
    }

    pub fn written(&self) -> u64 {
        self.written
    }

    /// What [`Backlog::written`] will be once all that waits now is in the topic.
    pub fn end(&self) -> u64 {
        self.written + self.waiting.len() as u64
    }

    fn push(&mut self, record: Record, effect: Effect, space: Option<Space>) {
        let fits = |space| self.shares.take(&record.tenant, stored_bytes(&record, &effect), record.time_ms, space);
        let is_surplus = !record.by_operator && !space.is_none_or(fits);
        self.bytes += weight(&record, &effect);
        self.waiting.push_back(Waiting { record, effect, is_surplus });
    }

    pub(crate) fn mark_written(&mut self, end: u64) {
        while self.written < end
            && let Some(Waiting { record, effect, .. }) = self.waiting.pop_front()
        {
            self.bytes -= weight(&record, &effect);
            self.written += 1;
        }
    }

    /// Takes on what a restored cluster had yet to write.
    pub(crate) fn followed_by(mut self, restored: Backlog) -> Backlog {
        self.bytes += restored.bytes;
        self.waiting.extend(restored.waiting);
        self
    }
}

/// What an operator needs in order to shut out a caller or to make the trail writable again.
fn is_urgent(command: &Command) -> bool {
    use Command::{AuditOnly, DeleteTopic, Restore, SetStanding, Tenants};
    matches!(
        command,
        Tenants(TenantCommand::Revoke(_)) | DeleteTopic { .. } | SetStanding { .. } | Restore(_) | AuditOnly
    )
}

/// The subscribers that a command might remove for being idle.
pub struct IdleSubscribers(Vec<(SubscriptionId, Vec<String>)>);

/// Subscribers that one subscription has lost.
pub struct Removal {
    pub tenant: String,
    /// `TOPIC/NAME`.
    pub subscription: String,
    pub subscribers: Vec<String>,
}

impl IdleSubscribers {
    pub fn before(command: &Command, state: &State) -> Option<IdleSubscribers> {
        let idle = |subscription: &delivery::Subscription| {
            let unused = subscription.subscribers.values().filter(|subscriber| subscriber.dormant);
            (subscription.id, unused.filter_map(|subscriber| subscriber.name.clone()).collect())
        };
        matches!(command, Command::Delivery(command) if command.removes_idle())
            .then(|| IdleSubscribers(state.delivery.subscriptions().map(idle).collect()))
    }

    /// Those that `state` no longer has.
    pub fn removed_from(self, state: &State) -> Vec<Removal> {
        let removal = |(id, mut subscribers): (SubscriptionId, Vec<String>)| {
            let subscription = state.delivery.subscription(id)?;
            subscribers.retain(|name| !subscription.subscriber_names.contains_key(name));
            let (tenant, topic) = subscription.scope(&state.topics).filter(|_| !subscribers.is_empty())?;
            let tenant = state.tenants.get(tenant).or_else(|| state.tenants.get(crate::DEFAULT_TENANT))?;
            let subscription = format!("{topic}/{}", subscription.name);
            Some(Removal { tenant: tenant.name.to_string(), subscription, subscribers })
        };
        self.0.into_iter().filter_map(removal).collect()
    }
}

pub(crate) fn apply_entry(state: &mut State, index: u64, entry: Entry) -> Outcome {
    let Entry { command, records, precondition } = entry;
    if precondition.is_some_and(|precondition| !precondition.holds(state)) {
        state.applied_index = index;
        return Outcome::Refused(Refusal::Changed);
    }
    if records.is_empty() {
        return state.apply(index, command);
    }
    if state.audit.bytes >= BACKLOG_BYTES && !is_urgent(&command) {
        state.applied_index = index;
        return Outcome::Refused(Refusal::AuditBehind);
    }
    let (idle, agents) = (IdleSubscribers::before(&command, state), state.agents.made());
    let outcome = state.apply(index, command);
    let space = state
        .topics
        .named(SYSTEM_TENANT, AUDIT_TOPIC)
        .and_then(|trail| Some(Space { bytes: trail.partition_bytes()?, retention_ms: trail.settings.retention_ms? }));
    if let Some(idle) = idle {
        for Removal { tenant, subscription, subscribers } in idle.removed_from(state) {
            for names in subscribers.chunks(SUBSCRIBERS_PER_RECORD) {
                let record = Record { tenant: tenant.clone(), subject: subscription.clone(), ..records[0].clone() };
                state.audit.push(record, Effect::Removed(names.to_vec()), space);
            }
        }
    } else if let Some(effect) = effect_of(state, &outcome, agents) {
        records.into_iter().for_each(|record| state.audit.push(record, effect.clone(), space));
    }
    outcome
}

/// `None` if the command changed nothing. `agents` is how many had been made before it.
fn effect_of(state: &State, outcome: &Outcome, agents: u64) -> Option<Effect> {
    use delivery::Outcome::{Count, Refused, Subscriber, Subscription};
    Some(match *outcome {
        Outcome::Refused(_) | Outcome::Delivery(Refused(_)) | Outcome::Agent(Err(_)) => return None,
        Outcome::Topic { topic, created } => {
            let topic = state.topics.get(topic)?;
            Effect::Topic { created, partitions: topic.partition_count(), settings: topic.settings.clone() }
        }
        Outcome::Tenant { created: true, .. }
        | Outcome::Link { created: true, .. }
        | Outcome::Delivery(Subscription { created: true, .. } | Subscriber { created: true, .. }) => Effect::Created,
        Outcome::Agent(Ok(())) if state.agents.made() != agents => Effect::Created,
        Outcome::Delivery(Count(count)) => Effect::Count(count),
        _ => Effect::Done,
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{DEFAULT_TENANT, TokenId};

    fn apply(state: &mut State, command: Command, details_bytes: usize) -> Outcome {
        let text = |text: &str| text.to_owned();
        let record = Record {
            id: 1,
            node: NodeId(1),
            time_ms: 0,
            action: text("tenant.updated"),
            subject: text("acme"),
            tenant: text("default"),
            principal: text("admin"),
            by_operator: true,
            address: None,
            operation: text("putTenant"),
            traceparent: None,
            details: " ".repeat(details_bytes),
        };
        apply_entry(state, state.applied_index + 1, Entry::decode(&command.audited([record]).encode()).unwrap())
    }

    fn put_tenant() -> Command {
        Command::Tenants(TenantCommand::Put { name: "acme".into(), quotas: Default::default() })
    }

    #[test]
    fn record_is_kept_only_for_a_change_that_was_made_and_until_it_is_written() {
        let mut state = State::default();
        for command in [put_tenant(), Command::Tenants(TenantCommand::Delete(DEFAULT_TENANT)), put_tenant()] {
            apply(&mut state, command, 0);
        }
        let mut state = State::decode(&state.encode()).unwrap();
        let effects = |state: &State| state.audit.waiting().map(|it| it.effect.clone()).collect::<Vec<_>>();
        assert_eq!(effects(&state), [Effect::Created, Effect::Done]);
        for index in [4, 5] {
            state.apply(index, Command::AuditWritten(1));
            assert_eq!(effects(&state), [Effect::Done]);
        }
    }

    #[test]
    fn full_backlog_refuses_changes_but_not_a_revocation() {
        let mut state = State::default();
        apply(&mut state, Command::AuditOnly, BACKLOG_BYTES);
        assert!(matches!(apply(&mut state, put_tenant(), 0), Outcome::Refused(Refusal::AuditBehind)));
        assert!(state.tenants.named("acme").is_none());
        let revoke = Command::Tenants(TenantCommand::Revoke(TokenId(1)));
        assert!(matches!(apply(&mut state, revoke, 0), Outcome::Refused(Refusal::Tenant(_))));
        state.apply(4, Command::AuditWritten(1));
        assert!(matches!(apply(&mut state, put_tenant(), 0), Outcome::Tenant { created: true, .. }));
    }
}
