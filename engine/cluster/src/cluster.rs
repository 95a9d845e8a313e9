//! One core's handle on the cluster. The steps of a node's life are taken on the first core, in the order below.

use std::rc::Rc;
use std::time::Duration;

use weirline_control::{Command, Topic};
use weirline_core::{Core, Phase, Problem, StartError};
use weirline_partition::Partitions;
use weirline_record::TenantId;
use weirline_replica::{Group, GroupId, ReplicaId};
use weirline_runtime::{Queue, Siblings};
use weirline_store::Log;

use crate::controller::Controller;
use crate::health::{self, ClusterHealth};
use crate::identity::Identity;
use crate::liveness::Liveness;
use crate::session::Session;
use crate::status::ClusterStatus;
use crate::survey::Surveyor;
use crate::{Settings, join};

pub struct Cluster {
    core: Rc<Core>,
    partitions: Rc<Partitions>,
    siblings: Siblings<Cluster>,
    settings: Settings,
    session: Rc<Session>,
    liveness: Rc<Liveness>,
    surveyor: Rc<Surveyor>,
}

impl Cluster {
    pub fn new(core: &Rc<Core>, partitions: &Rc<Partitions>, settings: Settings) -> Rc<Cluster> {
        let cluster = Rc::new_cyclic(|me| Cluster {
            core: core.clone(),
            partitions: partitions.clone(),
            siblings: core.cores.siblings(me),
            settings,
            session: Session::new(core),
            liveness: Liveness::new(core),
            surveyor: Surveyor::new(core, &partitions.replicas),
        });
        core.peers.handle(&cluster, |cluster, applicant| async move {
            join::serve(&cluster.core, &cluster.settings, applicant).await
        });
        cluster
    }

    /// Reads the identity, enters a cluster if the node is in none, and opens the control log. From then on the node
    /// acts as the controller whenever it leads that.
    pub async fn open(&self) -> Result<(Identity, Group), StartError> {
        let (core, directory) = (&self.core, self.core.control_log.directory());
        let mut identity = Identity::next_boot(core).await?;
        if let Some(membership) = &identity.membership {
            let wanted = &self.settings.cluster;
            if let Some(cause) =
                join::disagreement((&membership.name, membership.topology), &wanted.name, wanted.topology)
            {
                return Err(StartError::Settings(cause));
            }
            // The new identity is stored only once it is admitted: until then the old one is what a repair would need.
            if membership.log_created && core.control_log.must_be_copied().await? {
                (identity.disk.metadata, identity.membership) = (core.runtime.random(), None);
            }
        }
        let mut membership = match identity.membership.take() {
            Some(membership) => membership,
            None => {
                let has_partitions = self.partitions.host.any_stored().await?;
                core.presence.advance(Phase::Starting);
                let membership = join::enter(core, &self.settings, &identity, has_partitions).await?;
                Log::remove(&*core.disk, &directory).await.map_err(|error| StartError::storage(&directory, error))?;
                Identity { membership: Some(membership.clone()), ..identity.clone() }.save(core).await?;
                membership
            }
        };
        let cluster_id = membership.cluster_id;
        self.siblings.tell_all(move |cluster| {
            cluster.core.presence.set_cluster_id(cluster_id);
            cluster.core.presence.advance(Phase::Starting);
        });
        tracing::info!("node {} of cluster {:?}, topology {}", identity.node, membership.name, membership.topology);

        let replica = ReplicaId { node: identity.node, incarnation: membership.incarnation };
        let opened = core.control_log.open(replica, membership.founder).await;
        opened.map_err(|error| StartError::storage(&directory, error))?;
        let newly_created = !std::mem::replace(&mut membership.log_created, true);
        identity.membership = Some(membership);
        if newly_created {
            identity.save(core).await?;
        }
        let group = core.control_log.group().expect("just opened");
        core.runtime.spawn_in(Queue::Consensus, Box::pin(self.liveness.clone().watch(group.clone())));
        core.runtime.spawn(self.controller(group).run());
        Ok((identity, group.clone()))
    }

    /// Writes the cluster's first entry, if this node founded it and has not done so yet.
    pub async fn found(&self, identity: &Identity) {
        let Some(membership) = identity.membership.as_ref().filter(|membership| membership.founder) else { return };
        let (core, profile) = (&self.core, self.settings.profile.clone());
        let cluster = weirline_control::Cluster {
            id: membership.cluster_id,
            name: membership.name.clone(),
            topology: membership.topology,
            seeds: self.settings.cluster.seeds.keys().copied().collect(),
            format_version: profile.format_versions.oldest,
        };
        let command = Command::Found { cluster, node: identity.node, disk: identity.disk, profile };
        let (pause, is_founded) = (core.settings.timing.heartbeat(), || core.view.state().cluster.is_some());
        // Until a leader is known a request goes to each seed in turn, and one that has not joined yet drops it.
        let has_leader = core.leaders.changed.until(|| core.leaders.leader_of(GroupId::METADATA).is_some());
        core.runtime.timeout(pause, has_leader).await;
        while !is_founded() {
            if core.control.catch_up().await.is_ok() && !is_founded() {
                let _ = core.control.propose(command.clone()).await;
            } else if !is_founded() {
                core.runtime.sleep(pause).await;
            }
        }
    }

    /// Keeps a session for as long as the node runs. It ends only if the cluster has no place for the node.
    pub async fn keep_session(&self, identity: &Identity) -> StartError {
        self.session.keep(identity, &self.settings.profile).await
    }

    /// Gives the session up for good, so that others take over without waiting for its expiry.
    pub async fn resign(&self) {
        self.session.resign().await;
    }

    /// Passes on the leadership of the control log, if this node has it, and waits up to `limit` for the successor.
    pub async fn hand_over(&self, limit: Duration) {
        let core = &self.core;
        if let Ok(group) = core.control_log.led()
            && self.controller(group).hand_over()
        {
            let succeeded = || group.leader().is_some_and(|leader| leader.node != core.address.node);
            core.runtime.timeout(limit, core.control_log.changed.until(succeeded)).await;
        }
    }

    /// Asks the other nodes. The counts cover the topics that pass `is_seen`. `spent_quota` gives a tenant's quota of
    /// stored bytes if it has reached it.
    pub async fn status(
        &self,
        is_seen: impl Fn(&Topic) -> bool,
        spent_quota: impl Fn(TenantId) -> Option<u64>,
    ) -> Result<ClusterStatus, Problem> {
        ClusterStatus::of(&self.core, &*self.surveyor.shared().await, is_seen, spent_quota)
    }

    /// Asks every node. `spent_quota` is as for [`Cluster::status`].
    pub async fn health(&self, spent_quota: impl Fn(TenantId) -> Option<u64>) -> ClusterHealth {
        health::judge(&self.core, &self.surveyor.take(health::PATIENCE).await, spent_quota)
    }

    fn controller(&self, group: &Group) -> Controller {
        Controller { core: self.core.clone(), replicas: self.partitions.replicas.clone(), group: group.clone() }
    }
}
