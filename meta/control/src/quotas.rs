//! What a tenant can be limited in, and the limits that the metadata itself enforces.

use serde::{Deserialize, Serialize};
use weirline_record::{SubscriptionId, TenantId, TopicId};

use crate::delivery::{SINK_SUBSCRIBER, Subscription};
use crate::{Refusal, SYSTEM_TENANT, State, TenantRefusal};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Quota {
    PublishEventsPerS,
    PublishBytesPerS,
    Connections,
    Topics,
    Partitions,
    Subscriptions,
    StoredBytes,
    Subscribers,
}

impl Quota {
    pub const ALL: [Quota; 8] = [
        Quota::PublishEventsPerS,
        Quota::PublishBytesPerS,
        Quota::Connections,
        Quota::Topics,
        Quota::Partitions,
        Quota::Subscriptions,
        Quota::StoredBytes,
        Quota::Subscribers,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Quota::PublishEventsPerS => "publish_events_per_s",
            Quota::PublishBytesPerS => "publish_bytes_per_s",
            Quota::Connections => "connections",
            Quota::Topics => "topics",
            Quota::Partitions => "partitions",
            Quota::Subscriptions => "subscriptions",
            Quota::StoredBytes => "stored_bytes",
            Quota::Subscribers => "subscribers",
        }
    }
}

/// A quota that stands in the way of a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[error("the tenant's quota of {limit} is used up (quotas.{})", quota.name())]
pub struct Exceeded {
    pub tenant: TenantId,
    pub quota: Quota,
    pub limit: u64,
}

pub(crate) fn counted(state: &State, tenant: TenantId, quota: Quota) -> Option<u64> {
    let of_topics = state.topics.of_tenant(tenant).flat_map(|topic| state.delivery.of_topic(topic.id));
    let subscriptions = of_topics.chain(state.delivery.wildcards(tenant));
    match quota {
        Quota::Topics => Some(state.topics.by_name.get(&tenant).map_or(0, |names| names.len() as u64)),
        Quota::Partitions => Some(state.topics.census().partitions.of(tenant) as u64),
        Quota::Subscriptions => Some((subscriptions.count() + state.consumer_groups.count_of(tenant)) as u64),
        Quota::Subscribers => {
            let names = subscriptions.map(|it| &it.subscriber_names);
            Some(names.map(|names| names.len() as u64 - u64::from(names.contains_key(SINK_SUBSCRIBER))).sum())
        }
        _ => None,
    }
}

pub(crate) fn check_room(state: &State, tenant: TenantId, quota: Quota, more: u64) -> Result<(), Refusal> {
    match state.tenants.limit(tenant, quota) {
        Some(limit) if counted(state, tenant, quota).unwrap_or(0) + more > limit => {
            Err(Refusal::Quota(Exceeded { tenant, quota, limit }))
        }
        _ => Ok(()),
    }
}

pub(crate) fn check_new_topic(state: &State, tenant: TenantId, partitions: usize) -> Result<(), Refusal> {
    if tenant != SYSTEM_TENANT && state.tenants.get(tenant).is_none() {
        return Err(Refusal::Tenant(TenantRefusal::NoSuchTenant));
    }
    check_room(state, tenant, Quota::Topics, 1)?;
    check_more_partitions(state, tenant, partitions)
}

pub(crate) fn check_more_partitions(state: &State, tenant: TenantId, partitions: usize) -> Result<(), Refusal> {
    check_room(state, tenant, Quota::Partitions, partitions as u64 + crate::growth::promised(&state.topics, tenant))
}

pub(crate) fn check_subscription(state: &State, topic: TopicId, name: &str) -> Result<(), Refusal> {
    match state.topics.get(topic).filter(|_| state.delivery.named(topic, name).is_none()) {
        Some(topic) => check_room(state, topic.tenant, Quota::Subscriptions, 1),
        None => Ok(()),
    }
}

/// A subscription over many topics counts as one.
pub(crate) fn check_wildcard(state: &State, tenant: TenantId, name: &str) -> Result<(), Refusal> {
    match state.delivery.wildcard_named(tenant, name) {
        _ if state.is_restoring() => Err(Refusal::Restoring),
        Some(_) => Ok(()),
        None => check_group(state, tenant),
    }
}

/// A consumer group counts as one subscription.
pub(crate) fn check_group(state: &State, tenant: TenantId) -> Result<(), Refusal> {
    state.tenants.get(tenant).ok_or(Refusal::Tenant(TenantRefusal::NoSuchTenant))?;
    check_room(state, tenant, Quota::Subscriptions, 1)
}

/// A sink's own subscriber comes with its subscription, and is not counted.
pub(crate) fn check_subscriber(state: &State, subscription: SubscriptionId, name: &str) -> Result<(), Refusal> {
    let is_new = |found: &&Subscription| name != SINK_SUBSCRIBER && !found.subscriber_names.contains_key(name);
    match state.delivery.subscription(subscription).filter(is_new).and_then(|found| found.scope(&state.topics)) {
        Some((tenant, _)) => check_room(state, tenant, Quota::Subscribers, 1),
        None => Ok(()),
    }
}
