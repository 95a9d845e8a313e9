//! Starting and stopping a node. Core 0 leads both, and the other cores follow its word.

use std::future::pending;
use std::pin::pin;
use std::rc::Rc;
use std::time::Duration;

use futures_channel::oneshot;
use futures_util::future::{Either, select};
use weirline_control::{Cluster, Command};
use weirline_core::{Phase, StartError};
use weirline_replica::{Group, GroupId, ReplicaId};
use weirline_store::Log;

use super::identity::Identity;
use super::{join, session, steward};
use crate::delivery;
use crate::shard::{FIRST_CORE, Shard};

/// How long each step of a graceful leave may take. Past it the cluster notices by itself, as after a crash.
const LEAVE_STEP: Duration = Duration::from_secs(2);

pub(crate) async fn run(shard: &Rc<Shard>) -> Result<(), StartError> {
    if shard.address.core != FIRST_CORE {
        shard.presence.reached(Phase::Stopped).await;
        return Ok(());
    }
    shard.settings.check().map_err(StartError::Settings)?;
    let mut life = pin!(live(shard));
    if let Either::Left((error, _)) = select(life.as_mut(), pin!(shard.presence.reached(Phase::Leaving))).await {
        return Err(error);
    }
    // The session is still renewed while the leases are handed over. A refusal no longer matters.
    let renewing = async {
        life.await;
        pending::<()>().await;
    };
    select(pin!(leave(shard)), pin!(renewing)).await;
    shard.tell_all_cores(|shard| shard.presence.advance(Phase::Stopped));
    Ok(())
}

pub(crate) async fn shut_down(shard: &Rc<Shard>) {
    shard.tell_all_cores(|shard| shard.presence.advance(Phase::Leaving));
    shard.presence.reached(Phase::Stopped).await;
}

async fn live(shard: &Rc<Shard>) -> StartError {
    let (identity, group) = match open(shard).await {
        Ok(opened) => opened,
        Err(error) => return error,
    };
    steward::start(shard, &group);
    let failure = shard.core.control_log.failure(&group);
    let member = async {
        found(shard, &identity).await;
        // A task of its own, which no failure cuts short: leaving waits for the replicas that it has begun to open.
        let ((sender, started), starting) = (oneshot::channel(), shard.clone());
        shard.runtime.spawn(async move { drop(sender.send(start_serving(&starting).await)) });
        let serve = async {
            match started.await {
                Ok(Err(error)) => error,
                _ => pending().await,
            }
        };
        select(pin!(session::keep(shard, &identity)), pin!(serve)).await.factor_first().0
    };
    select(pin!(failure), pin!(member)).await.factor_first().0
}

/// Reads the identity, enters a cluster if the node is in none, and opens the metadata log.
async fn open(shard: &Rc<Shard>) -> Result<(Identity, Group), StartError> {
    crate::contract::check(shard).await?;
    weirline_core::keep_reserve(&shard.core).await;
    let mut identity = Identity::next_boot(shard).await?;
    let (wanted, directory) = (shard.settings.cluster_or_alone(), shard.core.control_log.directory());
    let mut has_partitions = false;
    if let Some(membership) = &identity.membership {
        if let Some(cause) = join::disagreement((&membership.name, membership.topology), &wanted.name, wanted.topology)
        {
            return Err(StartError::Settings(cause));
        }
        // The new identity is stored only once it is admitted: until then the old one is what a repair would need.
        if membership.log_created && shard.core.control_log.must_be_copied().await? {
            (identity.disk.metadata, identity.membership) = (shard.runtime.random(), None);
        }
    }
    if identity.membership.is_none() {
        has_partitions = shard.partitions.host.any_stored().await?;
        shard.presence.advance(Phase::Starting);
    }
    let mut membership = match identity.membership.take() {
        Some(membership) => membership,
        None => {
            let membership = join::enter(shard, &identity, has_partitions).await?;
            Log::remove(&*shard.disk, &directory).await.map_err(|error| StartError::storage(&directory, error))?;
            Identity { membership: Some(membership.clone()), ..identity.clone() }.save(shard).await?;
            membership
        }
    };
    let cluster_id = membership.cluster_id;
    shard.tell_all_cores(move |shard| {
        shard.presence.set_cluster_id(cluster_id);
        shard.presence.advance(Phase::Starting);
    });
    tracing::info!("node {} of cluster {:?}, topology {}", identity.node, membership.name, membership.topology);

    let replica = ReplicaId { node: identity.node, incarnation: membership.incarnation };
    shard
        .core
        .control_log
        .open(replica, membership.founder)
        .await
        .map_err(|error| StartError::storage(&directory, error))?;
    let newly_created = !std::mem::replace(&mut membership.log_created, true);
    identity.membership = Some(membership);
    if newly_created {
        identity.save(shard).await?;
    }
    Ok((identity, shard.core.control_log.group().expect("just opened").clone()))
}

/// Writes the cluster's first entry, if this node founded it and has not done so yet.
async fn found(shard: &Rc<Shard>, identity: &Identity) {
    let Some(membership) = identity.membership.as_ref().filter(|membership| membership.founder) else { return };
    let cluster = Cluster {
        id: membership.cluster_id,
        name: membership.name.clone(),
        topology: membership.topology,
        seeds: shard.settings.cluster_or_alone().seeds.into_keys().collect(),
        format_version: shard.settings.format_versions.oldest,
    };
    let command =
        Command::Found { cluster, node: identity.node, disk: identity.disk, profile: shard.settings.profile() };
    // Until a leader is known a request goes to each seed in turn, and one that has not joined yet drops it.
    let has_leader = shard.leaders.changed.until(|| shard.leader_of(GroupId::METADATA).is_some());
    shard.runtime.timeout(shard.settings.timing.heartbeat(), has_leader).await;
    while shard.state().cluster.is_none() {
        if shard.catch_up().await.is_ok() && shard.state().cluster.is_none() {
            let _ = shard.propose(command.clone()).await;
        } else if shard.state().cluster.is_none() {
            shard.runtime.sleep(shard.settings.timing.heartbeat()).await;
        }
    }
}

async fn start_serving(shard: &Rc<Shard>) -> Result<(), StartError> {
    // With a session, a core has applied this boot's registration, and so all that came before it.
    let started = shard.on_all_cores(|shard| async move {
        shard.presence.changed.until(|| shard.session().is_some()).await;
        shard.core.view.applied.until(|| shard.state().is_formed()).await;
        shard.partitions.start().await
    });
    started.await.into_iter().collect::<Result<(), StartError>>()?;
    delivery::start(shard).await;
    crate::admission::start(shard).await;
    shard.on_all_cores(|shard| async move { shard.presence.advance(Phase::Serving) }).await;
    Ok(())
}

async fn leave(shard: &Rc<Shard>) {
    let runtime = &shard.runtime;
    shard.on_all_cores(|shard| async move { delivery::drain(&shard).await }).await;
    if shard.session().is_some() {
        // The session ends first: others hand no leadership to a node without one.
        runtime.timeout(LEAVE_STEP, session::resign(shard)).await;
    }
    shard.standing.resigned.set(true);
    shard.on_all_cores(|shard| async move { shard.partitions.hand_over(LEAVE_STEP).await }).await;
    if let Some(group) = shard.core.control_log.group() {
        if group.is_ready_leader() && steward::hand_over(shard, group) {
            let succeeded = || group.leader().is_some_and(|leader| leader.node != shard.address.node);
            runtime.timeout(LEAVE_STEP, shard.core.control_log.changed.until(succeeded)).await;
        }
        shard.on_all_cores(|shard| async move { shard.partitions.close().await }).await;
        group.close().await;
    }
}
