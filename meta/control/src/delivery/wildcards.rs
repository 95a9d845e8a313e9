//! Subscriptions over all the topics that match a pattern.
//!
//! Each is one subscription, whose cursors are numbered in the order that their partitions joined. No number is used
//! twice. A partition joins in the entry that makes it, so retention never sees it without its cursors.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use weirline_cursors::Origin;
use weirline_record::{Offset, PartitionId, SubscriptionId, TenantId, TopicId};
use weirline_replica::GroupId;

use super::{
    Assignment, Cluster, Config, ConfigChange, NO_FILTERS, Outcome, Refusal, SHARED, State, Subscriber, Subscription,
};
use crate::links::{History, Links};
use crate::{Topic, TopicKind, Topics, grants};

pub const WILDCARDS_PER_TENANT: usize = 1_000;

/// Stands where a topic's name would, and says that the subscription is one over many topics.
pub const MANY_TOPICS: &str = "*";

/// Whether `topic` stands for many. No topic's name does.
pub fn is_pattern(topic: &str) -> bool {
    topic.contains('*')
}

/// The topics of one subscription.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Wildcard {
    pub tenant: TenantId,
    /// A topic's name, in which each `*` stands for any run of characters.
    pub pattern: String,
    pub(super) logs: BTreeMap<PartitionId, GroupId>,
    pub(super) numbers: BTreeMap<GroupId, PartitionId>,
    next_number: u32,
    /// The link that keeps it as a copy of another cluster's. Until its promotion it reads that link's mirrors alone.
    pub copied: Option<(String, History)>,
}

impl Wildcard {
    /// In the order of their ids.
    pub fn topics(&self) -> impl Iterator<Item = TopicId> {
        self.numbers.keys().filter(|log| log.partition == PartitionId(0)).map(|log| log.topic)
    }

    /// Whether this was the number of a partition whose topic has been deleted.
    pub fn has_left(&self, number: PartitionId) -> bool {
        number.0 < self.next_number && !self.logs.contains_key(&number)
    }
}

/// Creates or updates a subscription over many topics.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PutWildcard {
    pub tenant: TenantId,
    pub name: String,
    pub pattern: String,
    pub change: ConfigChange,
    /// For the partitions that the proposer knew of, in their order. Any other is newer, and begins at its first event.
    pub start: Vec<(GroupId, Offset)>,
    pub not_before_ms: u64,
}

/// Where the subscriptions over many topics are found.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Index {
    pub names: BTreeMap<TenantId, BTreeMap<String, SubscriptionId>>,
    pub readers: BTreeMap<TopicId, BTreeSet<SubscriptionId>>,
}

impl Index {
    pub fn remove(&mut self, subscription: &Subscription, wildcard: &Wildcard) {
        self.names.entry(wildcard.tenant).or_default().remove(&subscription.name);
        self.names.retain(|_, names| !names.is_empty());
        for topic in wildcard.topics() {
            self.readers.entry(topic).or_default().remove(&subscription.id);
        }
    }
}

/// The tenant's topics that a subscription with this pattern reads, in the order of their names.
pub fn matching<'a>(topics: &'a Topics, tenant: TenantId, pattern: &'a str) -> impl Iterator<Item = &'a Topic> {
    topics.of_tenant(tenant).map(|topic| &**topic).filter(move |topic| matches(pattern, topic))
}

fn matches(pattern: &str, topic: &Topic) -> bool {
    topic.kind == TopicKind::Events && grants::fits(pattern, &topic.name)
}

pub(super) fn put(state: &mut State, put: PutWildcard, cluster: &impl Cluster) -> Result<Outcome, Refusal> {
    let PutWildcard { tenant, name, pattern, change, start, not_before_ms } = put;
    if let Some(id) = state.wildcard_named(tenant, &name).map(|found| found.id) {
        let found = state.find(id)?;
        // The caller's grants were checked against `pattern`, and cover no other.
        if found.wildcard.as_ref().is_none_or(|wildcard| wildcard.pattern != pattern) {
            return Err(Refusal::TopicsFixed);
        }
        return found.update(change).map(|()| Outcome::Subscription { id, created: false });
    }
    if state.wildcards(tenant).count() >= WILDCARDS_PER_TENANT {
        return Err(Refusal::TooManyWildcards);
    }
    let id = SubscriptionId(state.next_id());
    state.index.names.entry(tenant).or_default().insert(name.clone(), id);
    let mut subscription = Subscription::new(id, TopicId::default(), name, Config::default().with(change));
    let (logs, numbers) = Default::default();
    subscription.wildcard = Some(Wildcard { tenant, pattern, logs, numbers, next_number: 0, copied: None });
    if !subscription.config.mode.is_sticky() {
        subscription.subscribers.insert(SHARED, Subscriber::new(SHARED, None, NO_FILTERS.to_owned(), Vec::new()));
    }
    state.subscriptions.insert(id, subscription);
    for (log, offset) in start.into_iter().filter(|(log, _)| cluster.partitions(log.topic).is_some()) {
        let offset = offset.max(cluster.floor(log.topic, log.partition));
        join(state, id, log, (offset, not_before_ms));
    }
    Ok(Outcome::Subscription { id, created: true })
}

/// Gives every subscriber a cursor in `log`, unless it has one.
fn join(state: &mut State, id: SubscriptionId, log: GroupId, (offset, not_before_ms): (Offset, u64)) {
    let Some(Subscription { wildcard: Some(wildcard), subscribers, .. }) = state.subscriptions.get_mut(&id) else {
        return;
    };
    if wildcard.numbers.contains_key(&log) {
        return;
    }
    state.revision += 1;
    let number = PartitionId(wildcard.next_number);
    wildcard.next_number += 1;
    wildcard.logs.insert(number, log);
    wildcard.numbers.insert(log, number);
    state.index.readers.entry(log.topic).or_default().insert(id);
    for subscriber in subscribers.values_mut() {
        subscriber.revision += 1;
        subscriber.numbers.push(number);
        subscriber.assignments.push(Assignment::new(Origin { revision: state.revision, offset, not_before_ms }));
    }
}

/// Has the subscriptions that match `topic` read all its partitions, each new one from its first event.
pub(crate) fn admit(state: &mut State, topic: &Topic, links: &Links) {
    admit_from(state, topic, links, &[]);
}

/// The same, but from `starts` in the partitions that it has an offset for.
pub(crate) fn admit_from(state: &mut State, topic: &Topic, links: &Links, starts: &[Offset]) {
    let matched = |found: &&Subscription| found.wildcard.as_ref().is_some_and(|it| matches(&it.pattern, topic));
    for id in Vec::from_iter(state.wildcards(topic.tenant).filter(matched).map(|found| found.id)) {
        admit_to(state, id, topic, links, starts);
    }
}

/// Has one subscription read all that its pattern matches.
pub(crate) fn complete(state: &mut State, id: SubscriptionId, topics: &Topics, links: &Links) {
    let Some(wildcard) = state.subscription(id).and_then(|found| found.wildcard.as_ref()) else { return };
    let (tenant, pattern) = (wildcard.tenant, wildcard.pattern.clone());
    matching(topics, tenant, &pattern).for_each(|topic| admit_to(state, id, topic, links, &[]));
}

fn admit_to(state: &mut State, id: SubscriptionId, topic: &Topic, links: &Links, starts: &[Offset]) {
    let (found, link) = (&state.subscriptions[&id], links.mirror(topic.id).map(|mirror| &mirror.link));
    let may_read = match found.wildcard.as_ref().and_then(|wildcard| wildcard.copied.as_ref()) {
        Some((own, _)) => link == Some(own),
        // A mirror holds its sinks, and this one must go on with the other topics.
        None => link.is_none() || found.config.sink.is_none(),
    };
    if !may_read {
        return;
    }
    // A start at a time passes over what was stored before it, in any topic.
    let not_before_ms = found.config.start.not_before_ms(0);
    for (log, partition) in topic.groups().zip(&topic.partitions) {
        let start = starts.get(log.partition.0 as usize).map_or(partition.floor, |&start| start.max(partition.floor));
        join(state, id, log, (start, not_before_ms));
    }
}

/// Takes the cursors of a deleted topic from the subscriptions that read it.
pub(super) fn leave(state: &mut State, topic: TopicId) {
    for id in state.index.readers.remove(&topic).unwrap_or_default() {
        let Some(Subscription { wildcard: Some(wildcard), subscribers, .. }) = state.subscriptions.get_mut(&id) else {
            continue;
        };
        wildcard.numbers.retain(|log, _| log.topic != topic);
        wildcard.logs.retain(|_, log| log.topic != topic);
        for subscriber in subscribers.values_mut() {
            let kept = subscriber.cursors().filter(|(number, _)| wildcard.logs.contains_key(number));
            let kept: (Vec<_>, Vec<_>) = kept.map(|(number, &assignment)| (number, assignment)).unzip();
            (subscriber.numbers, subscriber.assignments) = kept;
            subscriber.revision += 1;
        }
    }
}
