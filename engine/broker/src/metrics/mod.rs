//! The node's Prometheus metrics. Each core counts in plain cells of its own, and a scrape asks each core in turn, so
//! the data path takes no lock.
//!
//! Each part reports its own. Code outside the broker hands its function to [`Metrics::add`].

mod sources;
mod stats;

use std::cell::RefCell;
use std::future::ready;
use std::rc::Rc;

use futures_util::future::{LocalBoxFuture, join, join_all};
use weirline_access::{Access, Context, Rule};
use weirline_core::{Core, Problem, Report};
use weirline_delivery::Delivery;
use weirline_partition::Partitions;
use weirline_runtime::Siblings;

pub use self::stats::ClusterStats;
use self::stats::{Activity, AskActivity};
use crate::observe::Observer;

type Source = Box<dyn Fn(&mut Report)>;
type SlowSource = Box<dyn Fn() -> LocalBoxFuture<'static, Report>>;

pub struct Metrics {
    core: Rc<Core>,
    access: Rc<Access>,
    partitions: Rc<Partitions>,
    delivery: Rc<Delivery>,
    observer: Rc<Observer>,
    siblings: Siblings<Metrics>,
    added: RefCell<Vec<Source>>,
    slow: RefCell<Vec<SlowSource>>,
}

impl Metrics {
    pub(crate) fn new(
        core: &Rc<Core>,
        access: &Rc<Access>,
        partitions: &Rc<Partitions>,
        delivery: &Rc<Delivery>,
        observer: &Rc<Observer>,
    ) -> Rc<Metrics> {
        let metrics = Rc::new_cyclic(|me| Metrics {
            core: core.clone(),
            access: access.clone(),
            partitions: partitions.clone(),
            delivery: delivery.clone(),
            observer: observer.clone(),
            siblings: core.cores.siblings(me),
            added: RefCell::default(),
            slow: RefCell::default(),
        });
        core.peers.handle(&metrics, |metrics, AskActivity| async move { Ok(metrics.activity().await) });
        metrics
    }

    /// Has `source` called on this core at each scrape.
    pub fn add(&self, source: impl Fn(&mut Report) + 'static) {
        self.added.borrow_mut().push(Box::new(source));
    }

    /// The same for a source that must ask other cores. It takes a second at most.
    pub fn add_slow(&self, source: impl Fn() -> LocalBoxFuture<'static, Report> + 'static) {
        self.slow.borrow_mut().push(Box::new(source));
    }

    /// The whole node's metrics, in the Prometheus text format.
    pub async fn scrape(&self, context: &Context) -> Result<String, Problem> {
        self.access.permit(context, Rule::Monitor)?;
        let mut whole = Report::default();
        for part in self.siblings.on_all(|metrics| async move { metrics.report().await }).await {
            whole.absorb(part);
        }
        sources::disks(&self.core, &mut whole).await;
        Ok(whole.into_text())
    }

    /// The running totals of every node that answers.
    pub async fn cluster_stats(&self, context: &Context) -> Result<ClusterStats, Problem> {
        self.access.permit(context, Rule::Monitor)?;
        self.core.presence.serving().await?;
        Ok(ClusterStats::gather(&self.core).await)
    }

    /// This core's. A figure of the whole node is reported on the first core alone.
    async fn report(&self) -> Report {
        let mut report = Report::default();
        let slow: Vec<_> = self.slow.borrow().iter().map(|source| source()).collect();
        let ((), slow) = join(self.delivery.report(&mut report), join_all(slow)).await;
        slow.into_iter().for_each(|part| report.absorb(part));
        let latency = &self.observer.delivery_latency;
        report.histogram("delivery_seconds", "From an event's append to its first delivery", latency);
        sources::replication(&self.core, &mut report);
        sources::node(&self.core, &mut report);
        self.partitions.report(&mut report);
        self.access.report(&mut report);
        self.added.borrow().iter().for_each(|source| source(&mut report));
        report
    }

    async fn activity(&self) -> Box<Activity> {
        let of_core = |it: Rc<Metrics>| ready(Activity::of_core(&it.core, &it.partitions, &it.delivery, &it.observer));
        let mut cores = self.siblings.on_all(of_core).await;
        let mut whole = cores.swap_remove(0);
        cores.iter().for_each(|other| whole.add(other));
        whole
    }
}
