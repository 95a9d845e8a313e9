//! One core's share of a node. Nothing in it is shared with another thread: cores talk by sending each other work.

use std::future::{Future, pending};
use std::rc::{Rc, Weak};
use std::sync::Arc;

use futures_channel::oneshot;
use futures_util::future::{Either, join_all};
use weirline_record::{Address, CoreId};
use weirline_replica::{Hub, Runtime};
use weirline_store::Disk;

use crate::admission::Admission;
use crate::budget::Budget;
use crate::cluster::Presence;
use crate::delivery::Feeds;
use crate::metadata::Metadata;
use crate::metrics::Counters;
use crate::network::{Job, Network};
use crate::partition::{Partitions, WindowLimits, Windows};
use crate::publish::Relays;
use crate::request::Requests;
use crate::rpc::{Leaders, RaftRouter, Rpc};
use crate::settings::Settings;
use crate::signal::Signal;
use crate::spans::Spans;

/// The core that hosts a node's replica of the metadata log and speaks for the node.
pub(crate) const FIRST_CORE: CoreId = CoreId(0);

pub(crate) struct Shard {
    pub(crate) address: Address,
    pub(crate) settings: Arc<Settings>,
    pub(crate) runtime: Rc<dyn Runtime>,
    pub(crate) disk: Rc<dyn Disk>,
    pub(crate) network: Rc<dyn Network>,
    pub(crate) hub: Rc<Hub>,
    pub(crate) admission: Admission,
    pub(crate) rpc: Rpc,
    pub(crate) leaders: Leaders,
    pub(crate) metadata: Metadata,
    pub(crate) presence: Presence,
    pub(crate) partitions: Partitions,
    pub(crate) windows: Rc<Windows>,
    pub(crate) relays: Relays,
    pub(crate) requests: Requests,
    pub(crate) feeds: Feeds,
    /// The agent or task store has changed.
    pub(crate) agents_changed: Signal,
    pub(crate) budget: Budget,
    pub(crate) counters: Counters,
    pub(crate) spans: Spans,
    pub(crate) indexes: crate::partition::Indexes,
    pub(crate) traces: crate::trace::Traces,
}

impl Shard {
    pub(crate) fn new(
        settings: Arc<Settings>,
        core: CoreId,
        runtime: Rc<dyn Runtime>,
        disk: Rc<dyn Disk>,
        network: Rc<dyn Network>,
    ) -> Rc<Shard> {
        let address = Address { node: settings.node, core };
        let window_limits = WindowLimits {
            recent_ids: settings.storage.dedup_events,
            memory_bytes: settings.storage.dedup_memory_bytes,
            reserve_bytes: settings.hub.reserve_bytes,
        };
        Rc::new_cyclic(|shard: &Weak<Shard>| Shard {
            address,
            hub: Hub::new(runtime.clone(), address, settings.hub.clone(), Rc::new(RaftRouter(shard.clone()))),
            rpc: Rpc::new(runtime.random()),
            admission: Admission::default(),
            leaders: Leaders::default(),
            metadata: Metadata::default(),
            presence: Presence::default(),
            partitions: Partitions::default(),
            windows: Windows::new(disk.clone(), window_limits),
            relays: Relays::default(),
            requests: Requests::default(),
            feeds: Feeds::default(),
            agents_changed: Signal::default(),
            budget: Budget::new(settings.storage.publish_memory_bytes),
            counters: Counters::default(),
            spans: Spans::default(),
            indexes: Default::default(),
            traces: Default::default(),
            settings,
            runtime,
            disk,
            network,
        })
    }

    pub(crate) fn cores(&self) -> impl Iterator<Item = CoreId> + use<> {
        (0..self.settings.cores).map(CoreId)
    }

    /// Runs `work` on `core`, later, and in order with all else that this core sends there.
    pub(crate) fn send_job(&self, core: CoreId, work: impl FnOnce(&Rc<Shard>) + Send + 'static) {
        self.network.send_local(core, Job(Box::new(work)));
    }

    /// Runs `work` here, now, and on each other core later.
    pub(crate) fn tell_all_cores(self: &Rc<Self>, work: impl Fn(&Rc<Shard>) + Clone + Send + 'static) {
        self.cores().filter(|&core| core != self.address.core).for_each(|core| self.send_job(core, work.clone()));
        work(self);
    }

    /// Calls `work` on `core` and gives its future's output. Calls reach a core in the order that they were made. On
    /// another core the future runs to its end, even if the caller stops waiting.
    pub(crate) fn on_core<W, F>(self: &Rc<Self>, core: CoreId, work: W) -> impl Future<Output = F::Output> + use<W, F>
    where
        W: FnOnce(Rc<Shard>) -> F + Send + 'static,
        F: Future<Output: Send> + 'static,
    {
        if core == self.address.core {
            return Either::Left(work(self.clone()));
        }
        let (sender, receiver) = oneshot::channel();
        let home = self.address.core;
        self.send_job(core, move |shard| {
            let (future, there) = (work(shard.clone()), shard.clone());
            shard.runtime.spawn(async move {
                let output = future.await;
                // Sent from the caller's own core, so that no task is ever woken by another thread.
                there.send_job(home, move |_| drop(sender.send(output)));
            });
        });
        Either::Right(async move {
            match receiver.await {
                Ok(output) => output,
                // The other core has stopped, so this one is about to.
                Err(oneshot::Canceled) => pending().await,
            }
        })
    }

    /// [`Shard::on_core`] for every core at once; the outputs are in the order of the cores.
    pub(crate) async fn on_all_cores<W, F>(self: &Rc<Self>, work: W) -> Vec<F::Output>
    where
        W: FnOnce(Rc<Shard>) -> F + Clone + Send + 'static,
        F: Future<Output: Send> + 'static,
    {
        join_all(self.cores().map(|core| self.on_core(core, work.clone()))).await
    }
}
