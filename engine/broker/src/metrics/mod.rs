//! The node's Prometheus metrics. Each core counts in plain cells of its own, and a scrape asks each core in turn, so
//! the data path takes no lock.
//!
//! To add a metric, write a function that fills a [`Report`] and name it in [`SOURCES`]. Code outside this package hands
//! its function to [`Engine::add_metrics`].

mod sources;
mod stats;

use std::cell::RefCell;
use std::rc::Rc;

use weirline_core::{Histogram, Report};

pub(crate) use self::stats::AskActivity;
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
    |shard, out| shard.partitions.report(out),
    
    |shard, out| shard.access.report(out),
];

type Source = Box<dyn Fn(&mut Report)>;

#[derive(Default)]
pub(crate) struct Counters {
    pub(crate) delivery_latency: Histogram,
    added: RefCell<Vec<Source>>,
}

impl Shard {
    async fn report(&self) -> Report {
        let mut report = Report::default();
        self.delivery.report(&mut report).await;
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
        for part in self.shard.on_all_cores(|shard: Rc<Shard>| async move { shard.report().await }).await {
            whole.absorb(part);
        }
        sources::disks(&self.shard, &mut whole).await;
        Ok(whole.into_text())
    }
}
