//! The node's Prometheus metrics. Each core counts in plain cells of its own, and a scrape asks each core in turn, so
//! the data path takes no lock.
//!
//! To add a metric, write a function that fills a [`Report`] and name it in [`SOURCES`]. Code outside this package hands
//! its function to [`Engine::add_metrics`].

mod sources;
mod stats;

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;

use weirline_core::{Counter, Histogram, Report};
use weirline_record::TopicId;

pub(crate) use self::stats::Activity;
pub use self::stats::ClusterStats;
use crate::shard::Shard;
use crate::{Context, Engine};

/// Each runs on every core. One that reports a figure of the whole node does so on the first core alone.
#[rustfmt::skip]
const SOURCES: &[fn(&Shard, &mut Report)] = &[
    sources::publishing,
    sources::delivery,
    sources::replication,
    sources::node,
    crate::partition::report,
    crate::partition::report_index,
    crate::partition::report_dedup,
    crate::delivery::report_sinks,
    crate::admission::report,
    crate::agents::report,
];

type Source = Box<dyn Fn(&mut Report)>;

#[derive(Default)]
pub(crate) struct Counters {
    pub(crate) appended_events: Counter,
    pub(crate) appended_bytes: Counter,
    pub(crate) duplicate_events: Counter,
    pub(crate) dedup_forgotten_early: Counter,
    pub(crate) fenced_writes: Counter,
    pub(crate) publish_latency: Histogram,
    pub(crate) delivery_latency: Histogram,
    /// Events and bytes appended.
    by_topic: RefCell<BTreeMap<TopicId, (u64, u64)>>,
    added: RefCell<Vec<Source>>,
}

impl Shard {
    pub(crate) fn count_for_topic(&self, topic: TopicId, events: u64, bytes: u64) {
        let mut by_topic = self.counters.by_topic.borrow_mut();
        // Deleted topics go whenever the number reaches a power of two, so they do not pile up where nobody scrapes.
        if by_topic.len().is_power_of_two() && !by_topic.contains_key(&topic) {
            by_topic.retain(|&known, _| self.state().topics.get(known).is_some());
        }
        let totals = by_topic.entry(topic).or_default();
        *totals = (totals.0 + events, totals.1 + bytes);
    }

    fn report(&self) -> Report {
        let mut report = Report::default();
        SOURCES.iter().for_each(|source| source(self, &mut report));
        self.counters.added.borrow().iter().for_each(|source| source(&mut report));
        report
    }
}

impl Engine {
    /// Has `source` called on this core at each scrape.
    pub fn add_metrics(&self, source: impl Fn(&mut Report) + 'static) {
        self.shard.counters.added.borrow_mut().push(Box::new(source));
    }

    /// The whole node's metrics, in the Prometheus text format.
    pub async fn metrics(&self, context: &Context) -> Result<String, crate::Problem> {
        self.shard.permit(context, crate::Rule::Monitor)?;
        let mut whole = Report::default();
        for part in self.shard.on_all_cores(|shard: Rc<Shard>| async move { shard.report() }).await {
            whole.absorb(part);
        }
        sources::disks(&self.shard, &mut whole).await;
        Ok(whole.into_text())
    }
}
