//! The running totals of every node in one answer, from which a client works out rates and latencies.

use std::time::Duration;

use futures_util::future::join_all;
use serde::{Deserialize, Serialize};
use weirline_core::{Core, FIRST_CORE, Request};
use weirline_delivery::Delivery;
use weirline_partition::Partitions;
use weirline_record::{Address, NodeId};
use weirline_replica::Latencies;

use crate::observe::Observer;

const PATIENCE: Duration = Duration::from_secs(1);

#[derive(Clone, Debug, Serialize, schemars::JsonSchema)]
pub struct ClusterStats {
    /// The upper bound of each latency bucket but the last, which has none.
    bucket_bounds_ms: Vec<f64>,
    /// Those that answered.
    nodes: Vec<NodeStats>,
}

#[derive(Clone, Debug, Serialize, schemars::JsonSchema)]
struct NodeStats {
    id: NodeId,
    /// The node's own monotonic clock, for the time between two answers.
    clock_ms: u64,
    appended_events: u64,
    appended_bytes: u64,
    delivered_events: u64,
    redelivered_events: u64,
    acked_events: u64,
    dead_lettered_events: u64,
    publish_latency: Vec<u64>,
    sync_latency: Vec<u64>,
    delivery_latency: Vec<u64>,
}

/// One node's totals on their way to another, in the order of [`NodeStats`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Activity {
    clock_ms: u64,
    totals: [u64; 6],
    latencies: [Latencies; 3],
}

/// To any core of a node.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct AskActivity;

impl Request for AskActivity {
    const NAME: &'static str = "metrics.activity";
    type Response = Box<Activity>;
}

impl Activity {
    pub fn of_core(core: &Core, partitions: &Partitions, delivery: &Delivery, observer: &Observer) -> Box<Activity> {
        let ((events, bytes), totals) = (partitions.appender.totals(), delivery.totals());
        Box::new(Activity {
            clock_ms: core.runtime.now().as_millis() as u64,
            totals: [events, bytes, totals.delivered, totals.redelivered, totals.acked, totals.dead_lettered],
            latencies: [
                partitions.appender.latency(),
                core.group_manager.stats().sync_latencies,
                observer.delivery_latency.get(),
            ],
        })
    }

    /// Adds the figures of another core of the node.
    pub fn add(&mut self, other: &Activity) {
        self.totals.iter_mut().zip(other.totals).for_each(|(total, more)| *total += more);
        self.latencies.iter_mut().zip(&other.latencies).for_each(|(all, more)| all.add(more));
    }
}

impl NodeStats {
    fn of(id: NodeId, Activity { clock_ms, totals, latencies }: Activity) -> NodeStats {
        let [publish_latency, sync_latency, delivery_latency] = latencies.map(|all| all.counts().to_vec());
        NodeStats {
            id,
            clock_ms,
            appended_events: totals[0],
            appended_bytes: totals[1],
            delivered_events: totals[2],
            redelivered_events: totals[3],
            acked_events: totals[4],
            dead_lettered_events: totals[5],
            publish_latency,
            sync_latency,
            delivery_latency,
        }
    }
}

impl ClusterStats {
    pub(super) async fn gather(core: &Core) -> ClusterStats {
        let live: Vec<NodeId> = {
            let state = core.view.state();
            let is_live =
                |member: &&weirline_control::Member| member.session.is_some() || member.id == core.address.node;
            state.members.values().filter(is_live).map(|member| member.id).collect()
        };
        let ask = async |node| {
            let activity = core.peers.call_within(Address { node, core: FIRST_CORE }, AskActivity, PATIENCE).await;
            Some(NodeStats::of(node, *activity.ok()?))
        };
        ClusterStats {
            bucket_bounds_ms: Latencies::BOUNDS_US.iter().map(|&us| us as f64 / 1e3).collect(),
            nodes: join_all(live.into_iter().map(ask)).await.into_iter().flatten().collect(),
        }
    }
}
