//! The node's Prometheus metrics. Each core counts in plain cells of its own, and a scrape asks each core in turn.

use std::cell::Cell;

use prometheus_client::metrics::counter::ConstCounter;
use prometheus_client::metrics::gauge::ConstGauge;
use prometheus_client::registry::Registry;

use crate::shard::Shard;
use crate::{Context, Engine};

#[derive(Default)]
pub(crate) struct Counter(Cell<u64>);

impl Counter {
    /// Gives the new total.
    pub(crate) fn add(&self, amount: u64) -> u64 {
        self.0.update(|total| total + amount);
        self.0.get()
    }
}

#[derive(Default)]
pub(crate) struct Counters {
    pub(crate) appended_events: Counter,
    pub(crate) appended_bytes: Counter,
    pub(crate) duplicate_events: Counter,
    pub(crate) dedup_forgotten_early: Counter,
    pub(crate) dropped_frames: Counter,
}

/// A metric's name, its help, and how to read one core's share.
type Metric = (&'static str, &'static str, fn(&Shard) -> u64);

const COUNTERS: &[Metric] = &[
    ("appended_events", "Events appended by this node as a leader", |s| s.counters.appended_events.0.get()),
    ("appended_bytes", "Bytes of batches appended by this node as a leader", |s| s.counters.appended_bytes.0.get()),
    ("duplicate_events", "Events that a dedup window dropped", |s| s.counters.duplicate_events.0.get()),
    ("dedup_forgotten_early", "Events that left a full dedup window early", |s| {
        s.counters.dedup_forgotten_early.0.get()
    }),
    ("dropped_peer_frames", "Peer frames that were malformed or from a stranger", |s| {
        s.counters.dropped_frames.0.get()
    }),
    ("delivered_events", "Deliveries made, retries included", |s| s.feeds.totals.get().delivered),
    ("redelivered_events", "Deliveries after a failed attempt", |s| s.feeds.totals.get().redelivered),
    ("acked_events", "Acks confirmed", |s| s.feeds.totals.get().acked),
    ("nacked_events", "Nacks confirmed", |s| s.feeds.totals.get().nacked),
    ("dead_lettered_events", "Dead letters recorded", |s| s.feeds.totals.get().dead_lettered),
    ("expired_events", "Events settled because their expirytime had passed", |s| s.feeds.totals.get().expired),
    ("gap_events", "Events that retention dropped before a subscriber settled them", |s| s.feeds.totals.get().dropped),
];

const GAUGES: &[Metric] = &[
    ("publish_memory_bytes", "Memory held by publishes in flight", |s| s.budget.used() as u64),
    ("open_deliveries", "Deliveries that wait for an ack", |s| s.feeds.in_flight()),
    ("delivery_memory_bytes", "Memory held by events read ahead of consumers", |s| s.feeds.memory_bytes.get() as u64),
];

impl Engine {
    /// The whole node's metrics, in the OpenMetrics text format.
    pub async fn metrics(&self, _context: &Context) -> String {
        let read =
            |shard: std::rc::Rc<Shard>| async move { COUNTERS.iter().chain(GAUGES).map(|m| m.2(&shard)).collect() };
        let cores: Vec<Vec<u64>> = self.shard.on_all_cores(read).await;
        let mut registry = Registry::with_prefix("weirline");
        for (at, (name, help, _)) in COUNTERS.iter().chain(GAUGES).enumerate() {
            let total: u64 = cores.iter().map(|core| core[at]).sum();
            if at < COUNTERS.len() {
                registry.register(*name, *help, ConstCounter::new(total));
            } else {
                registry.register(*name, *help, ConstGauge::new(total));
            }
        }
        let mut text = String::new();
        prometheus_client::encoding::text::encode(&mut text, &registry).expect("writing to a string cannot fail");
        text
    }
}
