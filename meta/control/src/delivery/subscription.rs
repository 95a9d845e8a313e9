//! Subscriptions, their subscribers, and the cores where those have consumers.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use weirline_record::{Address, NodeId, PartitionId, SubscriberId, SubscriptionId, TenantId, TopicId};
use weirline_replica::GroupId;

use super::{
    Assignment, Config, ConfigChange, PastFilters, Refusal, Replays, SINK_SUBSCRIBER, Sink, SinkHealth, SinkState,
    Steps, Wildcard,
};
use crate::Topics;

/// The one subscriber of a `load_balance` subscription, which all its consumers share.
pub const SHARED: SubscriberId = SubscriberId(0);

/// Why a core with live consumers wants all of its node's cursors, if it does. The greater demand goes first.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Demand {
    /// A consumer there is attached to no other core of the node.
    pub whole_node: bool,
    /// Only a dispatcher that knows all that a consumer has open can tell which suspect is to blame.
    pub has_suspects: bool,
}

/// What a core's consumer session is doing. A core without one gives its leases to whoever asks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Presence {
    /// It has an open stream or pull, or had a pull a moment ago.
    Live(Demand),
    /// Its consumers are gone, but deliveries that they took may still be settled.
    Finishing,
}

/// Who moves a subscription's cursors.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Role {
    /// Its consumers.
    #[default]
    Own,
    /// A link, after those of the source's subscription of this id.
    Followed(SubscriptionId),
    /// A link of another cluster, as it copies the events.
    Hold,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Subscription {
    pub id: SubscriptionId,
    /// No topic has this id if there is a `wildcard`.
    pub topic: TopicId,
    pub name: String,
    pub config: Config,
    pub past_filters: PastFilters,
    pub sink_health: SinkHealth,
    /// A restore brought its sink, and has not been resumed.
    pub sink_held: bool,
    pub subscribers: BTreeMap<SubscriberId, Subscriber>,
    /// Of every subscriber but [`SHARED`].
    pub subscriber_names: BTreeMap<String, SubscriberId>,
    /// The internal topic that holds its dead letters, once it has had one.
    pub letter_log: Option<TopicId>,
    pub steps: Steps,
    pub role: Role,
    /// Its topic is a mirror, so its sink is held.
    pub on_mirror: bool,
    pub replays: Replays,
    /// It is over many topics.
    pub wildcard: Option<Wildcard>,
}

impl Subscription {
    pub(crate) fn new(id: SubscriptionId, topic: TopicId, name: String, config: Config) -> Subscription {
        let (sink_health, subscribers, subscriber_names, steps) = Default::default();
        let (sink_held, letter_log) = (false, None);
        Subscription {
            id,
            topic,
            name,
            config,
            past_filters: PastFilters::default(),
            sink_health,
            sink_held,
            subscribers,
            subscriber_names,
            letter_log,
            steps,
            role: Role::Own,
            on_mirror: false,
            replays: Replays::default(),
            wildcard: None,
        }
    }

    /// The partition that the cursors of this number read. With one topic, the number is the partition's own.
    pub fn log(&self, number: PartitionId) -> Option<GroupId> {
        match &self.wildcard {
            Some(wildcard) => wildcard.logs.get(&number).copied(),
            None => Some(GroupId { topic: self.topic, partition: number }),
        }
    }

    /// The number of the cursors that read `log`.
    pub fn number_of(&self, log: GroupId) -> Option<PartitionId> {
        match &self.wildcard {
            Some(wildcard) => wildcard.numbers.get(&log).copied(),
            None => (log.topic == self.topic).then_some(log.partition),
        }
    }

    /// Every partition that it reads, in the order of their cursors' numbers.
    pub fn logs(&self, topics: &Topics) -> Vec<(PartitionId, GroupId)> {
        match &self.wildcard {
            Some(wildcard) => wildcard.logs.iter().map(|(&number, &log)| (number, log)).collect(),
            None => {
                topics.get(self.topic).into_iter().flat_map(|it| it.groups()).map(|log| (log.partition, log)).collect()
            }
        }
    }

    /// Its tenant, and its topic's name or the pattern of its topics.
    pub fn scope<'a>(&'a self, topics: &'a Topics) -> Option<(TenantId, &'a str)> {
        match &self.wildcard {
            Some(wildcard) => Some((wildcard.tenant, wildcard.pattern.as_str())),
            None => topics.get(self.topic).map(|topic| (topic.tenant, topic.name.as_str())),
        }
    }

    /// Has every lease holder look at it again.
    pub(super) fn revise_subscribers(&mut self) {
        self.subscribers.values_mut().for_each(|subscriber| subscriber.revision += 1);
    }

    /// `None` without a sink.
    pub fn sink_state(&self) -> Option<SinkState> {
        Some(match self.config.sink.as_ref()? {
            sink if sink.suspended => SinkState::Suspended,
            _ if self.sink_held || self.on_mirror => SinkState::Held,
            _ => self.sink_health.state,
        })
    }

    pub(super) fn update(&mut self, change: ConfigChange) -> Result<(), Refusal> {
        let config = self.config.clone().with(change);
        if config.mode != self.config.mode {
            return Err(Refusal::ModeFixed(self.config.mode));
        }
        for subscriber in self.subscribers.values_mut() {
            subscriber.revision += 1;
            // Deliveries made without regard to order must not stay valid beside ordered ones, and those
            // that were on their way to another sink must come again with no attempt counted.
            let feeds_sink = subscriber.name.as_deref().is_none_or(|name| name == SINK_SUBSCRIBER);
            if config.ordered != self.config.ordered || (feeds_sink && config.sink != self.config.sink) {
                subscriber.assignments.iter_mut().for_each(Assignment::start_epoch);
            }
        }
        if config.sink != self.config.sink && config.sink.as_ref().is_none_or(|sink| !sink.suspended) {
            self.sink_health = SinkHealth::default();
        }
        self.past_filters.note_edit(&self.config.filters, &config.filters);
        self.config = config;
        Ok(())
    }

    /// Makes it this cluster's own, now that its topic is no mirror. No copy of a cursor is taken in the new epoch.
    pub(crate) fn take_over(&mut self) {
        self.on_mirror = false;
        self.wildcard.iter_mut().for_each(|wildcard| wildcard.copied = None);
        if std::mem::take(&mut self.role) != Role::Own {
            for subscriber in self.subscribers.values_mut() {
                subscriber.revision += 1;
                subscriber.assignments.iter_mut().for_each(Assignment::start_epoch);
            }
        }
    }

    /// Suspends its sink, if that is the one `meant`.
    pub(super) fn suspend_sink(&mut self, meant: impl FnOnce(&Sink) -> bool, revoked: bool) {
        if let Some(sink) = self.config.sink.clone().filter(meant) {
            let sink = Some(Some(Sink { suspended: true, revoked: revoked || sink.revoked, ..sink }));
            self.update(ConfigChange { sink, ..ConfigChange::default() }).expect("it keeps its mode");
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Subscriber {
    pub id: SubscriberId,
    /// `None` for [`SHARED`].
    pub name: Option<String>,
    /// A JSON list, as it was given.
    pub filters: String,
    pub past_filters: PastFilters,
    /// One for each partition.
    pub assignments: Vec<Assignment>,
    /// Those of the assignments, rising, in a subscription over many topics. In any other each has its place as its number.
    pub(super) numbers: Vec<PartitionId>,
    pub sessions: BTreeMap<Address, Presence>,
    /// How long it has been seen without a session. `None` until the first sweep after it was last used.
    pub idle_ms: Option<u64>,
    /// Rises with each change that its lease holders must look at.
    pub revision: u64,
    /// It has been idle past its limit, and holds no events back from retention until it is used again.
    pub dormant: bool,
    /// The revision of all subscriptions at which it last stopped being dormant.
    pub(super) woken: u64,
}

impl Subscriber {
    pub(crate) fn new(
        id: SubscriberId,
        name: Option<String>,
        filters: String,
        assignments: Vec<Assignment>,
    ) -> Subscriber {
        let (sessions, past_filters) = Default::default();
        Subscriber {
            id,
            name,
            filters,
            past_filters,
            assignments,
            numbers: Vec::new(),
            sessions,
            idle_ms: None,
            revision: 0,
            dormant: false,
            woken: 0,
        }
    }

    /// Each assignment, with its cursor's number.
    pub fn cursors(&self) -> impl Iterator<Item = (PartitionId, &Assignment)> {
        let number = |at: usize| self.numbers.get(at).copied().unwrap_or(PartitionId(at as u32));
        self.assignments.iter().enumerate().map(move |(at, assignment)| (number(at), assignment))
    }

    pub fn assignment(&self, number: PartitionId) -> Option<&Assignment> {
        self.assignments.get(self.place_of(number)?)
    }

    /// Where the cursor of this number is among the assignments.
    pub(super) fn place_of(&self, number: PartitionId) -> Option<usize> {
        match self.numbers.is_empty() {
            true => Some(number.0 as usize).filter(|&at| at < self.assignments.len()),
            false => self.numbers.binary_search(&number).ok(),
        }
    }

    /// Whether `core` would be given a cursor if it asked: nobody else is using it.
    pub fn is_free_for(&self, assignment: &Assignment, core: Address) -> bool {
        assignment.holder().is_none_or(|holder| holder != core && !self.sessions.contains_key(&holder))
    }

    /// `None` unless `core` has live consumers.
    pub fn demand_at(&self, core: Address) -> Option<Demand> {
        match self.sessions.get(&core)? {
            Presence::Live(demand) => Some(*demand),
            Presence::Finishing => None,
        }
    }

    /// The cores with live consumers.
    pub fn live_cores(&self) -> impl Iterator<Item = (Address, Demand)> {
        self.sessions.keys().filter_map(|&core| Some((core, self.demand_at(core)?)))
    }

    /// The core of `node` that holds the first of the node's cursors.
    pub fn first_holder_on(&self, node: NodeId) -> Option<Address> {
        self.assignments.iter().filter_map(Assignment::holder).find(|holder| holder.node == node)
    }

    /// The core that is to have all the cursors of `node`, if one asks for that. Of equals, it is one that has some.
    pub fn gatherer_on(&self, node: NodeId) -> Option<Address> {
        let first = self.first_holder_on(node);
        let asking = self.live_cores().filter(|&(core, demand)| core.node == node && demand != Demand::default());
        asking.max_by_key(|&(core, demand)| (demand, Some(core) == first, Reverse(core))).map(|(core, _)| core)
    }

    pub(super) fn note_use(&mut self, revision: u64) {
        self.idle_ms = None;
        self.set_dormant(false, revision);
    }

    pub(super) fn set_dormant(&mut self, dormant: bool, revision: u64) {
        if std::mem::replace(&mut self.dormant, dormant) && !dormant {
            self.woken = revision;
        }
    }
}
