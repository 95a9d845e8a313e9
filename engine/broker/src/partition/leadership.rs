//! What a core does as the leader of partitions: it says so, moves each group's voters to where the metadata wants
//! them, and passes the leadership to the node that should have it.

use std::collections::BTreeSet;
use std::rc::Rc;
use std::time::Duration;

use weirline_control::{Command, Partition, Standing};
use weirline_record::NodeId;
use weirline_replica::{ReplicaId, Status};

use super::Replica;
use crate::shard::Shard;

const INTERVAL: Duration = Duration::from_millis(500);

pub(super) fn start(shard: &Rc<Shard>) {
    shard.runtime.spawn(spread_hints(shard.clone()));
    shard.runtime.spawn(lead(shard.clone()));
}

/// Tells every core of this node what its replicas know, which needs no metadata leader.
async fn spread_hints(shard: Rc<Shard>) {
    let partitions = &shard.partitions;
    loop {
        partitions.changed.until(|| !partitions.changed_groups.borrow().is_empty()).await;
        let replicas = partitions.changed_groups.take().into_iter().filter_map(|group| shard.replica(group).ok());
        let hints: Vec<_> = replicas.filter_map(|r| Some((r.id, r.group.leader()?.node, r.group.term()))).collect();
        shard.tell_all_cores(move |shard| {
            hints.iter().for_each(|&(group, node, term)| shard.leaders.learn(group, node, term))
        });
    }
}

async fn lead(shard: Rc<Shard>) {
    while !shard.presence.is_leaving() {
        let changed = shard.partitions.changed.listen();
        let (mut begun, mut leaders, mut settled) = (Vec::new(), Vec::new(), Vec::new());
        for replica in shard.partitions.open_replicas().iter().filter(|replica| replica.group.is_ready_leader()) {
            let Some(topic) = shard.state().topics.get(replica.id.topic).cloned() else { continue };
            // After a restore the same partition has other replicas, which one that is about to close must not call.
            let Some(partition) = topic.partitions.get(replica.id.partition.0 as usize) else { continue };
            if replica.group.leader().is_some_and(|me| partition.has_retired(me.incarnation)) {
                continue;
            }
            let status = replica.group.status();
            let new = partition.holders().filter(|holder| !holder.begun).map(|holder| holder.id);
            begun.extend(new.filter(|id| status.in_step.contains(id)).map(|id| (replica.id, id)));
            if partition.leader.is_none_or(|(_, term)| term < replica.group.term()) {
                leaders.push((replica.id, shard.address.node, replica.group.term()));
            }
            // Without a session this core's copy of the metadata may be old, and so may the goals in it.
            let has_moved = shard.session().is_some() && steer(&shard, replica, &status, partition);
            // The replicas that have left are deleted next, and may be the last with a part of the dedup window.
            if has_moved && replica.dedup_hole(&shard).is_none() {
                settled.push((replica.id, partition.version));
            }
        }
        for replica in shard.partitions.open_replicas().iter().filter(|replica| replica.group.leader().is_none()) {
            for lost in lost_voters(&shard, replica) {
                replica.group.outlive(lost).await;
            }
        }
        let slowdown = if leaders.is_empty() { shard.slowdown_if_settled() } else { 1 };
        // A report that fails is made again in the next round.
        if !begun.is_empty() {
            let _ = shard.propose(Command::Begun(begun)).await;
        }
        if !leaders.is_empty() {
            let _ = shard.propose(Command::Leaders(leaders)).await;
        }
        if !settled.is_empty() {
            let _ = shard.propose(Command::Settled(settled)).await;
        }
        shard.runtime.timeout(INTERVAL * slowdown, changed).await;
        shard.runtime.yield_now().await;
    }
}

/// The voters that this replica still counts on, though the metadata has retired them.
fn lost_voters(shard: &Shard, replica: &Replica) -> Vec<ReplicaId> {
    let state = shard.state();
    let has_retired = |id: &ReplicaId| state.topics.has_retired(replica.id, id.incarnation);
    let mut voters = replica.group.status().voters;
    let is_wanted = voters.iter().any(|id| id.node == shard.address.node && !has_retired(id));
    voters.retain(|id| is_wanted && has_retired(id));
    voters
}

/// Takes a group that this core leads towards its goal. True if its move has just come to an end.
fn steer(shard: &Shard, replica: &Replica, status: &Status, partition: &Partition) -> bool {
    let me = shard.address.node;
    let wanted: Vec<ReplicaId> = partition.replicas.iter().map(|replica| replica.id).collect();
    let in_place = status.learners.is_empty() && BTreeSet::from_iter(&wanted) == BTreeSet::from_iter(&status.voters);
    replica.group.set_members(wanted, Vec::new());

    let draining = shard.state().members.get(&me).is_none_or(|member| member.standing != Standing::Active);
    let preferred = partition.nodes();
    if (draining || preferred[0] != me)
        && let Some(successor) = shard.successor(status, &preferred)
        && (draining || successor.node == preferred[0])
    {
        replica.group.transfer_leader(successor);
    }
    in_place && !status.members_are_new && partition.moving
}

impl Shard {
    /// The slowdown of a chore that must keep its pace while any replica is new or moving.
    pub(crate) fn slowdown_if_settled(&self) -> u32 {
        let is_unsettled = |it: &Partition| it.moving || it.holders().any(|holder| !holder.begun);
        let slowdown = self.partitions.slowdown();
        if slowdown > 1 && self.state().topics.partitions().any(|(_, _, it)| is_unsettled(it)) { 1 } else { slowdown }
    }

    /// Another voter that is serving and caught up; the earliest in `preferred`, if it names one.
    pub(crate) fn successor(&self, status: &Status, preferred: &[NodeId]) -> Option<ReplicaId> {
        let state = self.state();
        let is_serving = |node| state.members.get(&node).is_some_and(|member| member.is_serving());
        let able = status
            .in_step
            .iter()
            .filter(|r| r.node != self.address.node && status.voters.contains(r) && is_serving(r.node));
        able.min_by_key(|replica| preferred.iter().position(|&node| node == replica.node).unwrap_or(usize::MAX))
            .copied()
    }
}

/// Passes on every leadership that can be passed on, and waits up to `limit` for the successors.
pub(crate) async fn hand_over(shard: &Rc<Shard>, limit: Duration) {
    let mut handing = shard.partitions.open_replicas();
    handing.retain(|replica| {
        let preferred = shard.state().topics.partition(replica.id).map(Partition::nodes).unwrap_or_default();
        let successor = replica.group.is_ready_leader().then(|| shard.successor(&replica.group.status(), &preferred));
        successor.flatten().map(|successor| replica.group.transfer_leader(successor)).is_some()
    });
    let succeeded =
        |replica: &Rc<Replica>| replica.group.leader().is_some_and(|leader| leader.node != shard.address.node);
    shard.runtime.timeout(limit, shard.partitions.changed.until(|| handing.iter().all(succeeded))).await;
}
