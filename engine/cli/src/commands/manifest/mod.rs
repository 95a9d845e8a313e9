//! The file that `export` writes and `apply` reads: topics, subscriptions, links, agents and tenants, by name.
//!
//! A [`Manifest`] is read from a [`file`] or from the [`live`] cluster, and a [`plan`] is the difference. Which settings
//! there are, and their defaults, the server's own description says, so a new setting needs nothing here.

pub mod file;
mod link;
pub mod live;
pub mod plan;
pub mod schema;
mod sink;
mod yaml;

use std::collections::BTreeMap;

use serde_json::{Map, Value};

/// Under their names in the HTTP API. Those of the live cluster are whole views.
pub type Settings = Map<String, Value>;

#[derive(Default)]
pub struct Manifest {
    /// In the caller's own tenant.
    pub own: Contents,
    /// `None` if it says nothing of tenants. The caller's own has only its quotas here.
    pub tenants: Option<BTreeMap<String, Tenant>>,
}

#[derive(Default)]
pub struct Tenant {
    pub quotas: Settings,
    pub contents: Contents,
}

#[derive(Default)]
pub struct Contents {
    pub topics: BTreeMap<String, Topic>,
    /// Each with its whole card. Their topics are not among the others.
    pub agents: BTreeMap<String, Settings>,
    /// Those over many topics.
    pub subscriptions: BTreeMap<String, Settings>,
    pub links: BTreeMap<String, Settings>,
}

#[derive(Default)]
pub struct Topic {
    pub settings: Settings,
    pub subscriptions: BTreeMap<String, Settings>,
    /// By event type.
    pub schemas: Settings,
}

impl Contents {
    fn is_empty(&self) -> bool {
        self.topics.is_empty() && self.agents.is_empty() && self.subscriptions.is_empty() && self.links.is_empty()
    }
}
