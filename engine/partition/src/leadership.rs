//! What a core does as the leader of partitions: it says so, moves each group's voters to where the metadata wants
//! them, and passes the leadership to the node that should have it.

use std::collections::BTreeSet;
use std::rc::Rc;
use std::time::Duration;

use weirline_control::{Command, Partition, Standing};
use weirline_core::Core;
use weirline_record::NodeId;
use weirline_replica::{ReplicaId, Status};

use crate::replicas::{Replica, Replicas};

const INTERVAL: Duration = Duration::from_millis(500);

pub(crate) fn start(core: &Rc<Core>, replicas: &Rc<Replicas>) {
    core.runtime.spawn(spread_hints(core.clone(), replicas.clone()));
    core.runtime.spawn(lead(core.clone(), replicas.clone()));
}

/// Tells every core of this node what its replicas know, which needs no metadata leader.
async fn spread_hints(core: Rc<Core>, replicas: Rc<Replicas>) {
    loop {
        replicas.changed.until(|| !replicas.changed_groups.borrow().is_empty()).await;
        let changed = replicas.changed_groups.take().into_iter().filter_map(|group| replicas.get(group).ok());
        core.leaders.announce(changed.filter_map(|r| Some((r.id, r.group.leader()?.node, r.group.term()))).collect());
    }
}

async fn lead(core: Rc<Core>, replicas: Rc<Replicas>) {
    while !core.presence.is_leaving() {
        let changed = replicas.changed.listen();
        let (mut begun, mut leaders, mut settled) = (Vec::new(), Vec::new(), Vec::new());
        for replica in replicas.all_open().iter().filter(|replica| replica.group.is_ready_leader()) {
            let Some(topic) = core.view.state().topics.get(replica.id.topic).cloned() else { continue };
            // After a restore the same partition has other replicas, which one that is about to close must not call.
            let Some(partition) = topic.partitions.get(replica.id.partition.0 as usize) else { continue };
            if replica.group.leader().is_some_and(|me| partition.has_retired(me.incarnation)) {
                continue;
            }
            let status = replica.group.status();
            let new = partition.holders().filter(|holder| !holder.begun).map(|holder| holder.id);
            begun.extend(new.filter(|id| status.in_step.contains(id)).map(|id| (replica.id, id)));
            if partition.leader.is_none_or(|(_, term)| term < replica.group.term()) {
                leaders.push((replica.id, core.address.node, replica.group.term()));
            }
            // Without a session this core's copy of the metadata may be old, and so may the goals in it.
            let has_moved = core.presence.session().is_some() && steer(&core, replica, &status, partition);
            // The replicas that have left are deleted next, and may be the last with a part of the dedup window.
            if has_moved && replica.dedup_hole(&core).is_none() {
                settled.push((replica.id, partition.version));
            }
        }
        for replica in replicas.all_open().iter().filter(|replica| replica.group.leader().is_none()) {
            for lost in lost_voters(&core, replica) {
                replica.group.outlive(lost).await;
            }
        }
        let slowdown = if leaders.is_empty() { replicas.slowdown_if_settled() } else { 1 };
        // A report that fails is made again in the next round.
        if !begun.is_empty() {
            let _ = core.control.propose(Command::Begun(begun)).await;
        }
        if !leaders.is_empty() {
            let _ = core.control.propose(Command::Leaders(leaders)).await;
        }
        if !settled.is_empty() {
            let _ = core.control.propose(Command::Settled(settled)).await;
        }
        core.runtime.timeout(INTERVAL * slowdown, changed).await;
        core.runtime.yield_now().await;
    }
}

/// The voters that this replica still counts on, though the metadata has retired them.
fn lost_voters(core: &Core, replica: &Replica) -> Vec<ReplicaId> {
    let state = core.view.state();
    let has_retired = |id: &ReplicaId| state.topics.has_retired(replica.id, id.incarnation);
    let mut voters = replica.group.status().voters;
    let is_wanted = voters.iter().any(|id| id.node == core.address.node && !has_retired(id));
    voters.retain(|id| is_wanted && has_retired(id));
    voters
}

/// Takes a group that this core leads towards its goal. True if its move has just come to an end.
fn steer(core: &Core, replica: &Replica, status: &Status, partition: &Partition) -> bool {
    let me = core.address.node;
    let wanted: Vec<ReplicaId> = partition.replicas.iter().map(|replica| replica.id).collect();
    let in_place = status.learners.is_empty() && BTreeSet::from_iter(&wanted) == BTreeSet::from_iter(&status.voters);
    replica.group.set_members(wanted, Vec::new());

    let draining = core.view.state().members.get(&me).is_none_or(|member| member.standing != Standing::Active);
    let preferred = partition.nodes();
    if (draining || preferred[0] != me)
        && let Some(successor) = successor(core, status, &preferred)
        && (draining || successor.node == preferred[0])
    {
        replica.group.transfer_leader(successor);
    }
    in_place && !status.members_are_new && partition.moving
}

/// Another voter that is serving and caught up; the earliest in `preferred`, if it names one.
pub fn successor(core: &Core, status: &Status, preferred: &[NodeId]) -> Option<ReplicaId> {
    let state = core.view.state();
    let is_serving = |node| state.members.get(&node).is_some_and(|member| member.is_serving());
    let able = status
        .in_step
        .iter()
        .filter(|r| r.node != core.address.node && status.voters.contains(r) && is_serving(r.node));
    able.min_by_key(|replica| preferred.iter().position(|&node| node == replica.node).unwrap_or(usize::MAX)).copied()
}

pub(crate) async fn hand_over(core: &Core, replicas: &Replicas, limit: Duration) {
    let mut handing = replicas.all_open();
    handing.retain(|replica| {
        let preferred = core.view.state().topics.partition(replica.id).map(Partition::nodes).unwrap_or_default();
        let successor = replica.group.is_ready_leader().then(|| successor(core, &replica.group.status(), &preferred));
        successor.flatten().map(|successor| replica.group.transfer_leader(successor)).is_some()
    });
    let succeeded =
        |replica: &Rc<Replica>| replica.group.leader().is_some_and(|leader| leader.node != core.address.node);
    core.runtime.timeout(limit, replicas.changed.until(|| handing.iter().all(succeeded))).await;
}
