//! How one quota is shared among cores and nodes.
//!
//! Ten times a second the first core of each node gathers what its cores have spent, and tells the other cores and
//! the other nodes. Every fifth round also counts connections and stored bytes. No request waits for any of this, and
//! a report that is lost only lets a tenant have more.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use weirline_core::Request;
use weirline_record::{NodeId, TenantId};

/// A node that has been silent for this long has lost its connections and its partitions to others.
const COUNT_LIFE: Duration = Duration::from_secs(3);

pub(super) type Counts = BTreeMap<TenantId, u64>;
/// Events and bytes, in the order of [`RATES`](super::RATES).
pub(super) type Spending = BTreeMap<TenantId, [u64; 2]>;

/// What the tenants hold on one node.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Holdings {
    pub connections: Counts,
    /// In the partitions that the node leads, so that replicas count once.
    pub stored_bytes: Counts,
}

/// From one node's first core to another's.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Usage {
    pub node: NodeId,
    pub spent: Spending,
    pub holdings: Option<Holdings>,
}

impl Request for Usage {
    const NAME: &'static str = "access.usage";
    type Response = ();
}

/// Each other node's holdings, and when they were heard of.
#[derive(Default)]
pub(super) struct OtherNodes(BTreeMap<NodeId, (Duration, Holdings)>);

impl OtherNodes {
    pub fn note(&mut self, node: NodeId, holdings: Holdings, now: Duration) {
        self.0.insert(node, (now, holdings));
    }

    /// The cluster's total, given this node's `own`. The nodes that have gone silent are forgotten first.
    pub fn stored_bytes_with(&mut self, own: &Counts, now: Duration) -> Counts {
        self.0.retain(|_, (heard, _)| now < *heard + COUNT_LIFE);
        sum(self.0.values().map(|(_, holdings)| &holdings.stored_bytes).chain([own]))
    }

    pub fn connections_of(&self, tenant: TenantId) -> u64 {
        self.0.values().filter_map(|(_, holdings)| holdings.connections.get(&tenant)).sum()
    }
}

pub(super) fn sum<'a>(parts: impl Iterator<Item = &'a Counts>) -> Counts {
    parts.flatten().fold(Counts::new(), |mut total, (&tenant, count)| {
        *total.entry(tenant).or_default() += count;
        total
    })
}

pub(super) fn add(spending: &mut Spending, tenant: TenantId, [events, bytes]: [u64; 2]) {
    let total = spending.entry(tenant).or_default();
    *total = [total[0].saturating_add(events), total[1].saturating_add(bytes)];
}
