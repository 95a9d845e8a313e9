//! A core's handle on the engine: what the wiring and the adapters hold.

use std::rc::Rc;
use std::sync::Arc;

use bytes::Bytes;
use weirline_access::Access;
use weirline_core::{Network, StartError};
use weirline_delivery::{Consumers, DeadLetters, Fates, Subscriptions, Webhooks};
use weirline_record::{CoreId, Limits};
use weirline_runtime::{Job, Reservation, Runtime};
use weirline_store::Disk;

use crate::lifecycle;
use crate::settings::Settings;
use crate::shard::Shard;

/// Every operation on topics, subscriptions and the cluster takes a [`Context`](crate::Context), which only
/// [`Access::admit`] gives.
#[derive(Clone)]
pub struct Engine {
    pub(crate) shard: Rc<Shard>,
}

impl Engine {
    /// One is made on each of the node's cores.
    pub fn new(
        settings: Arc<Settings>,
        core: CoreId,
        runtime: Rc<dyn Runtime>,
        disk: Rc<dyn Disk>,
        network: Rc<dyn Network>,
    ) -> Engine {
        Engine { shard: Shard::new(settings, core, runtime, disk, network) }
    }

    /// Runs this core's part of the node, until it has shut down or cannot go on. Jobs and frames must be fed to the
    /// engine all the while. An error on one core ends the node.
    pub async fn run(&self) -> Result<(), StartError> {
        lifecycle::run(&self.shard).await
    }

    /// Hands this node's leases and leadership to others, closes its logs, and ends [`Engine::run`] on every core. It
    /// may be called on any core, and more than once.
    pub async fn shut_down(&self) {
        lifecycle::shut_down(&self.shard).await;
    }

    /// Whether the node has started, is in touch with the metadata leader and is not shutting down.
    pub fn is_ready(&self) -> bool {
        self.shard.is_ready()
    }

    /// Ends once [`Engine::is_ready`] holds.
    pub async fn ready(&self) {
        self.shard.presence.changed.until(|| self.is_ready()).await;
    }

    pub fn run_job(&self, job: Job) {
        self.shard.core.cores.run(job);
    }

    /// Takes a frame that another node sent to this core.
    pub fn receive_frame(&self, frame: Bytes) {
        self.shard.core.peers.receive(frame);
    }

    /// An empty reservation in this core's memory for publishes. [Cover](Reservation::cover) a body with it as that is
    /// read, and hold it until the answer. `payer` is the caller's [`Context::payer`](crate::Context::payer).
    pub fn publish_memory(&self, payer: Option<weirline_record::TenantId>) -> Reservation {
        self.shard.budget.open(payer.map(|tenant| tenant.0))
    }

    /// Admission, grants, quotas and their administration.
    pub fn access(&self) -> &Access {
        &self.shard.access
    }

    pub fn subscriptions(&self) -> &Subscriptions {
        &self.shard.delivery.subscriptions
    }

    pub fn consumers(&self) -> &Consumers {
        &self.shard.delivery.consumers
    }

    pub fn dead_letters(&self) -> &DeadLetters {
        &self.shard.delivery.dead_letters
    }

    pub fn webhooks(&self) -> &Webhooks {
        &self.shard.delivery.webhooks
    }

    pub fn fates(&self) -> &Fates {
        &self.shard.delivery.fates
    }

    pub fn limits(&self) -> &Limits {
        &self.shard.settings.limits
    }

    pub fn runtime(&self) -> &Rc<dyn Runtime> {
        &self.shard.runtime
    }
}
