//! Conditions on an entry: it is carried out only if something's settings are still what its proposer saw.
//!
//! The settings themselves travel, not a hash of them, so that every build compares them alike.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use weirline_record::TenantId;

use crate::agents::{Card, TASKS_PREFIX};
use crate::delivery::{Config, is_pattern};
use crate::{Quota, State, TopicSettings};

/// Something that has settings, by its names.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Resource {
    Tenant(String),
    Topic(String),
    Subscription { topic: String, name: String },
    Subscriber { topic: String, subscription: String, name: String },
    Agent(String),
    Schema { topic: String, event_type: String },
    Link(String),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
enum Settings {
    Tenant(BTreeMap<Quota, u64>),
    Topic { partitions: u32, settings: TopicSettings },
    Subscription(Box<Config>),
    Subscriber { filters: String },
    Agent(Card),
    Schema(crate::Schema),
    Link(Box<crate::links::LinkConfig>),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Precondition {
    tenant: TenantId,
    resource: Resource,
    /// `None` if there was no such thing.
    seen: Option<Settings>,
}

impl Precondition {
    /// That a resource of `tenant` stays as it is in `state`, or stays absent.
    pub fn unchanged(state: &State, tenant: TenantId, resource: Resource) -> Precondition {
        Precondition { tenant, seen: settings_of(state, tenant, &resource), resource }
    }

    pub(crate) fn holds(&self, state: &State) -> bool {
        settings_of(state, self.tenant, &self.resource) == self.seen
    }
}

fn settings_of(state: &State, tenant: TenantId, resource: &Resource) -> Option<Settings> {
    let topic_named = |name: &str| state.topics.named(tenant, name);
    let subscription_named = |topic: &str, name: &str| match is_pattern(topic) {
        true => state.delivery.wildcard_named(tenant, name),
        false => state.delivery.named(topic_named(topic)?.id, name),
    };
    Some(match resource {
        Resource::Tenant(name) => Settings::Tenant(state.tenants.named(name)?.quotas.clone()),
        Resource::Topic(name) => {
            let topic = topic_named(name)?;
            Settings::Topic { partitions: topic.partition_count(), settings: topic.settings.clone() }
        }
        Resource::Subscription { topic, name } => {
            Settings::Subscription(Box::new(subscription_named(topic, name)?.config.clone()))
        }
        Resource::Subscriber { topic, subscription, name } => {
            let found = subscription_named(topic, subscription)?;
            Settings::Subscriber { filters: found.subscribers.get(found.subscriber_names.get(name)?)?.filters.clone() }
        }
        Resource::Schema { topic, event_type } => {
            Settings::Schema(topic_named(topic)?.schemas.get(event_type)?.clone())
        }
        Resource::Link(name) => Settings::Link(Box::new(state.links.named(tenant, name)?.config.clone())),
        Resource::Agent(name) => {
            Settings::Agent(state.agents.get(topic_named(&format!("{TASKS_PREFIX}{name}"))?.id)?.card.clone())
        }
    })
}
