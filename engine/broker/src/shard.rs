//! One core's share of a node. Nothing in it is shared with another thread: cores talk by sending each other work.

use std::cell::Ref;
use std::future::Future;
use std::rc::{Rc, Weak};
use std::sync::Arc;

use weirline_access::Access;
use weirline_cluster::Cluster;
use weirline_control::{Entry, Outcome, State};
pub(crate) use weirline_core::FIRST_CORE;
use weirline_core::{Core, Leaders, Network, Presence, Problem};
use weirline_cursor_groups::CursorGroups;
use weirline_delivery::Delivery;
use weirline_partition::Partitions;
use weirline_record::{Address, CoreId, NodeId};
use weirline_replica::{Group, GroupId, Hub};
use weirline_runtime::{Budget, Runtime, Siblings};
use weirline_store::Disk;

use crate::metrics::{AskActivity, Counters};
use crate::observe::Deliveries;
use crate::publish::Held;
use crate::settings::Settings;
use crate::spans::Spans;

pub(crate) struct Shard {
    pub(crate) core: Rc<Core>,
    siblings: Siblings<Shard>,
    pub(crate) address: Address,
    pub(crate) settings: Arc<Settings>,
    pub(crate) runtime: Rc<dyn Runtime>,
    pub(crate) disk: Rc<dyn Disk>,
    pub(crate) hub: Rc<Hub>,
    pub(crate) access: Rc<Access>,
    pub(crate) leaders: Rc<Leaders>,
    pub(crate) presence: Rc<Presence>,
    pub(crate) cluster: Rc<Cluster>,
    pub(crate) partitions: Rc<Partitions>,
    pub(crate) held: Held,
    pub(crate) delivery: Delivery,
    pub(crate) cursor_groups: CursorGroups,
    pub(crate) budget: Budget,
    pub(crate) counters: Counters,
    pub(crate) spans: Spans,
}

impl Shard {
    pub(crate) fn new(
        settings: Arc<Settings>,
        core: CoreId,
        runtime: Rc<dyn Runtime>,
        disk: Rc<dyn Disk>,
        network: Rc<dyn Network>,
    ) -> Rc<Shard> {
        let core = Core::new(settings.core(), core, runtime.clone(), disk.clone(), network);
        let partitions = Partitions::new(&core, settings.partitions());
        let access = Access::new(&core, &partitions, &settings.access());
        let shard = Rc::new_cyclic(|shard: &Weak<Shard>| Shard {
            core: core.clone(),
            siblings: core.cores.siblings(shard),
            address: core.address,
            hub: core.hub.clone(),
            delivery: Delivery::new(
                &core,
                &access,
                &partitions,
                settings.delivery.clone(),
                Rc::new(Deliveries(shard.clone())),
            ),
            cursor_groups: CursorGroups::new(&core),
            access,
            leaders: core.leaders.clone(),
            presence: core.presence.clone(),
            held: Held::default(),
            cluster: Cluster::new(&core, &partitions, settings.membership()),
            partitions,

            budget: Budget::new(settings.storage.publish_memory_bytes),
            counters: Counters::default(),
            spans: Spans::default(),
            settings,
            runtime,
            disk,
        });
        core.peers.handle(&shard, |shard, AskActivity| async move { Ok(shard.activity().await) });
        shard
    }

    pub(crate) fn tell_all_cores(&self, work: impl Fn(&Rc<Shard>) + Clone + Send + 'static) {
        self.siblings.tell_all(work);
    }

    pub(crate) async fn on_all_cores<W, F>(&self, work: W) -> Vec<F::Output>
    where
        W: FnOnce(Rc<Shard>) -> F + Clone + Send + 'static,
        F: Future<Output: Send> + 'static,
    {
        self.siblings.on_all(work).await
    }

    pub(crate) fn state(&self) -> Ref<'_, State> {
        self.core.view.state()
    }

    pub(crate) fn session(&self) -> Option<u64> {
        self.presence.session()
    }

    pub(crate) fn is_ready(&self) -> bool {
        self.presence.is_ready()
    }

    pub(crate) async fn serving(&self) -> Result<(), Problem> {
        self.presence.serving().await
    }

    pub(crate) async fn propose(&self, command: impl Into<Entry>) -> Result<Outcome, Problem> {
        self.core.control.propose(command).await
    }

    pub(crate) fn led_metadata(&self) -> Result<&Group, Problem> {
        self.core.control_log.led()
    }

    pub(crate) fn leader_of(&self, group: GroupId) -> Option<NodeId> {
        self.leaders.leader_of(group)
    }
}
