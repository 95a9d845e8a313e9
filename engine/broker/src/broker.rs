//! A core's handle on the broker: it makes the parts, and hands them to the wiring, the services and the adapters.

use std::rc::Rc;
use std::sync::Arc;

use weirline_access::Access;
use weirline_archive::ObjectStore;
use weirline_cluster::Cluster;
use weirline_core::{Core, Network, Pieces, StartError};
use weirline_cursor_groups::CursorGroups;
use weirline_delivery::{Consumers, DeadLetters, Delivery, Fates, Replays, Subscriptions, Webhooks};
use weirline_partition::Partitions;
use weirline_record::{CoreId, Limits};
use weirline_runtime::{Job, Runtime};
use weirline_store::Disk;

use crate::cluster::ClusterAdmin;
use crate::directory::Directory;
use crate::finder::Finder;
use crate::inspect::Inspector;
use crate::lifecycle::Lifecycle;
use crate::metrics::Metrics;
use crate::observe::Observer;
use crate::publish::Publisher;
use crate::schemas::{Checker, Schemas};
use crate::service::{Control, Logs};
use crate::settings::Settings;
use crate::spans::Span;
use crate::topics::Topics;

/// Every operation on topics, subscriptions and the cluster takes a [`Context`](crate::Context), which only
/// [`Access::admit`] gives.
#[derive(Clone)]
pub struct Broker(Rc<Parts>);

/// No part sees this: each has been handed the few others that it uses.
struct Parts {
    settings: Arc<Settings>,
    core: Rc<Core>,
    partitions: Rc<Partitions>,
    cursor_groups: CursorGroups,
    access: Rc<Access>,
    delivery: Rc<Delivery>,
    topics: Topics,
    schemas: Schemas,
    publisher: Rc<Publisher>,
    cluster: ClusterAdmin,
    observer: Rc<Observer>,
    metrics: Rc<Metrics>,
    lifecycle: Rc<Lifecycle>,
}

impl Broker {
    /// One is made on each of the node's cores.
    pub fn new(
        settings: Arc<Settings>,
        core: CoreId,
        runtime: Rc<dyn Runtime>,
        disk: Rc<dyn Disk>,
        network: Rc<dyn Network>,
        archive: Option<Rc<dyn ObjectStore>>,
    ) -> Broker {
        let core = Core::new(settings.core(), core, runtime, disk, network);
        let partitions = Partitions::new(&core, settings.partitions(), archive);
        let cluster = Cluster::new(&core, &partitions, settings.membership());
        let access = Access::new(&core, &partitions, &settings.access());
        let observer = Observer::new(&core, settings.observability.detailed_metrics);
        let delivery = Rc::new(Delivery::new(&core, &access, &partitions, settings.delivery, observer.clone()));
        let checker = Checker::new(&core);
        let publisher = Rc::new(Publisher::new(&core, &access, &partitions, &checker, &settings));
        let metrics = Metrics::new(&core, &access, &partitions, &delivery, &observer);
        let reporting = publisher.clone();
        metrics.add(move |out| reporting.report(out));
        let lifecycle = Rc::new_cyclic(|me| Lifecycle {
            core: core.clone(),
            settings: settings.clone(),
            partitions: partitions.clone(),
            cluster: cluster.clone(),
            access: access.clone(),
            delivery: delivery.clone(),
            siblings: core.cores.siblings(me),
        });
        Broker(Rc::new(Parts {
            cursor_groups: CursorGroups::new(&core),
            topics: Topics::new(&core, &access, &partitions, &settings),
            schemas: Schemas::new(&core, &access, &checker),
            cluster: ClusterAdmin::new(&core, &access, &cluster),
            settings,
            core,
            partitions,
            access,
            delivery,
            publisher,
            observer,
            metrics,
            lifecycle,
        }))
    }

    /// Runs this core's part of the node, until it has shut down or cannot go on. Jobs and frames must be fed to the
    /// broker all the while. An error on one core ends the node.
    pub async fn run(&self) -> Result<(), StartError> {
        self.0.lifecycle.run().await
    }

    /// Hands this node's leases and leadership to others, closes its logs, and ends [`Broker::run`] on every core. It
    /// may be called on any core, and more than once.
    pub async fn shut_down(&self) {
        self.0.lifecycle.shut_down().await;
    }

    /// Whether the node has started, is in touch with the metadata leader and is not shutting down.
    pub fn is_ready(&self) -> bool {
        self.0.core.presence.is_ready()
    }

    /// Ends once [`Broker::is_ready`] holds.
    pub async fn ready(&self) {
        self.0.core.presence.changed.until(|| self.is_ready()).await;
    }

    pub fn run_job(&self, job: Job) {
        self.0.core.cores.run(job);
    }

    /// Takes a frame that another node sent to this core.
    pub fn receive_frame(&self, frame: Pieces) {
        self.0.core.peers.receive(frame);
    }

    /// Admission, grants, quotas and their administration.
    pub fn access(&self) -> &Access {
        &self.0.access
    }

    pub fn cluster(&self) -> &ClusterAdmin {
        &self.0.cluster
    }

    pub fn topics(&self) -> &Topics {
        &self.0.topics
    }

    pub fn schemas(&self) -> &Schemas {
        &self.0.schemas
    }

    pub fn keys(&self) -> crate::Keys<'_> {
        crate::Keys { core: &self.0.core, access: &self.0.access }
    }

    pub fn directory(&self) -> Directory<'_> {
        Directory { core: &self.0.core, access: &self.0.access, partitions: &self.0.partitions }
    }

    pub fn finder(&self) -> Finder<'_> {
        Finder { access: &self.0.access, ids: &self.0.partitions.ids }
    }

    pub fn publisher(&self) -> &Publisher {
        &self.0.publisher
    }

    pub fn subscriptions(&self) -> &Subscriptions {
        &self.0.delivery.subscriptions
    }

    pub fn consumers(&self) -> &Consumers {
        &self.0.delivery.consumers
    }

    pub fn dead_letters(&self) -> &DeadLetters {
        &self.0.delivery.dead_letters
    }

    pub fn replays(&self) -> &Replays {
        &self.0.delivery.replays
    }

    pub fn webhooks(&self) -> &Webhooks {
        &self.0.delivery.webhooks
    }

    pub fn fates(&self) -> &Fates {
        &self.0.delivery.fates
    }

    pub fn metrics(&self) -> &Metrics {
        &self.0.metrics
    }

    /// Gives this core's spans to `sink`, which must not block, for `ratio` of the sampled traces. The first call counts.
    pub fn export_spans(&self, ratio: f64, sink: impl Fn(Span) + 'static) {
        self.0.observer.export_spans(&self.0.partitions.appender, ratio, sink);
    }

    pub fn limits(&self) -> &Limits {
        &self.0.settings.limits
    }

    pub fn runtime(&self) -> &Rc<dyn Runtime> {
        &self.0.core.runtime
    }

    /// For [services](crate::service) alone.
    pub fn control(&self) -> Control<'_> {
        Control { core: &self.0.core, settings: &self.0.settings }
    }

    /// For [services](crate::service) alone.
    pub fn logs(&self) -> Logs<'_> {
        Logs { core: &self.0.core, partitions: &self.0.partitions, publisher: &self.0.publisher }
    }

    /// For [services](crate::service) alone.
    pub fn cursor_groups(&self) -> &CursorGroups {
        &self.0.cursor_groups
    }

    /// This core's replicas of cursor groups. For [services](crate::service) alone.
    pub fn cursor_host(&self) -> &Rc<weirline_cursor_groups::Host> {
        &self.0.partitions.cursors
    }

    /// For checkers alone.
    pub fn inspect(&self) -> Inspector<'_> {
        Inspector { core: &self.0.core, partitions: &self.0.partitions }
    }
}
