//! What a core does as the leader of partitions: it says so, moves each group's voters to where the metadata wants
//! them, and passes the leadership to the node that should have it.

use std::collections::BTreeSet;
use std::rc::Rc;
use std::time::Duration;

use weirline_control::{Command, Partition, Standing};
use weirline_core::{Core, GroupWatch};
use weirline_record::NodeId;
use weirline_replica::{GroupId, ReplicaId, Status};

use crate::replicas::{Replica, Replicas};

const INTERVAL: Duration = Duration::from_millis(500);

/// What one round has to tell the control log.
#[derive(Default)]
struct Reports {
    begun: Vec<(GroupId, ReplicaId)>,
    leaders: Vec<(GroupId, NodeId, u64)>,
    settled: Vec<(GroupId, u32)>,
}

pub(crate) fn start(core: &Rc<Core>, replicas: &Rc<Replicas>) {
    // The groups whose placement, leader or members have changed.
    let due = Rc::new(GroupWatch::default());
    core.view.on_change(&due, |due, change| due.add(change.placed.iter().copied()));
    core.runtime.spawn(spread_hints(core.clone(), replicas.clone(), due.clone()));
    core.runtime.spawn(lead(core.clone(), replicas.clone(), due));
}

/// Tells every core of this node what its replicas know, which needs no metadata leader.
async fn spread_hints(core: Rc<Core>, replicas: Rc<Replicas>, due: Rc<GroupWatch>) {
    loop {
        replicas.changed.until(|| !replicas.changed_groups.borrow().is_empty()).await;
        let groups = replicas.changed_groups.take();
        let changed = groups.iter().filter_map(|&group| replicas.get(group).ok());
        core.leaders.announce(changed.filter_map(|r| Some((r.id, r.group.leader()?.node, r.group.term()))).collect());
        due.add(groups);
    }
}

async fn lead(core: Rc<Core>, replicas: Rc<Replicas>, due: Rc<GroupWatch>) {
    // The groups that were short of their goal are looked at again after an interval, since no signal tells of progress.
    let (mut unfinished, mut again_at) = (BTreeSet::new(), core.runtime.now());
    let mut was_draining = false;
    while !core.presence.is_leaving() {
        let (mut groups, mut reports) = (due.take(), Reports::default());
        let is_time = core.runtime.now() >= again_at;
        if is_time {
            groups.append(&mut unfinished);
        }
        if std::mem::replace(&mut was_draining, is_draining(&core)) != was_draining {
            groups.extend(replicas.held.borrow().keys());
        }
        for group in groups {
            let Ok(replica) = replicas.get(group) else { continue };
            if replica.group.leader().is_none() {
                for lost in lost_voters(&core, &replica) {
                    replica.group.outlive(lost).await;
                }
                unfinished.insert(group);
            } else if replica.group.is_ready_leader() && !attend(&core, &replica, &mut reports) {
                unfinished.insert(group);
            }
        }
        let Reports { begun, leaders, settled } = reports;
        let interval = INTERVAL * if leaders.is_empty() { replicas.slowdown_if_settled() } else { 1 };
        // A report that fails is made again in a later round.
        if !begun.is_empty() {
            let _ = core.control.propose(Command::Begun(begun)).await;
        }
        if !leaders.is_empty() {
            let _ = core.control.propose(Command::Leaders(leaders)).await;
        }
        if !settled.is_empty() {
            let _ = core.control.propose(Command::Settled(settled)).await;
        }
        let now = core.runtime.now();
        again_at = if is_time { now + interval } else { again_at.min(now + interval) };
        core.runtime.timeout(again_at.saturating_sub(now), due.wait()).await;
        core.runtime.yield_now().await;
    }
}

fn is_draining(core: &Core) -> bool {
    core.view.state().members.get(&core.address.node).is_none_or(|member| member.standing != Standing::Active)
}

/// Does what a group needs of its leader, and says whether it needs nothing.
fn attend(core: &Core, replica: &Replica, reports: &mut Reports) -> bool {
    let Some(topic) = core.view.state().topics.get(replica.id.topic).cloned() else { return true };
    // After a restore the same partition has other replicas, which one that is about to close must not call.
    let partition = topic.partitions.get(replica.id.partition.0 as usize);
    let Some(partition) = partition.filter(|it| !it.has_retired(replica.member.incarnation)) else { return true };
    let (status, term) = (replica.group.status(), replica.group.term());
    let new = || partition.holders().filter(|holder| !holder.begun).map(|holder| holder.id);
    reports.begun.extend(new().filter(|id| status.in_sync.contains(id)).map(|id| (replica.id, id)));
    let is_recorded = partition.leader.is_some_and(|(_, recorded)| recorded >= term);
    if !is_recorded {
        reports.leaders.push((replica.id, core.address.node, term));
    }
    // Without a session this core's copy of the metadata may be old, and so may the goals in it.
    let in_place = core.presence.session().is_some() && steer(core, replica, &status, partition);
    // The replicas that have left are deleted next, and may be the last with a part of the dedup window, or a run.
    if in_place && partition.moving && replica.dedup_hole(core).is_none() && replica.compaction.is_supplied(partition) {
        reports.settled.push((replica.id, partition.version));
    }
    let should_lead = !is_draining(core) && partition.replicas[0].id == replica.member;
    in_place && should_lead && is_recorded && !partition.moving && new().next().is_none()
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

/// Takes a group that this core leads towards its goal. True if its voters are those that it should have.
fn steer(core: &Core, replica: &Replica, status: &Status, partition: &Partition) -> bool {
    let me = core.address.node;
    let wanted: Vec<ReplicaId> = partition.replicas.iter().map(|replica| replica.id).collect();
    let in_place = status.learners.is_empty() && BTreeSet::from_iter(&wanted) == BTreeSet::from_iter(&status.voters);
    replica.group.set_members(wanted, Vec::new());

    let draining = is_draining(core);
    let preferred = partition.nodes();
    if (draining || preferred[0] != me)
        && let Some(successor) = successor(core, status, &preferred)
        && (draining || successor.node == preferred[0])
    {
        replica.group.transfer_leader(successor);
    }
    in_place && !status.members_are_new
}

/// Another voter that is serving and caught up; the earliest in `preferred`, if it names one.
pub fn successor(core: &Core, status: &Status, preferred: &[NodeId]) -> Option<ReplicaId> {
    let state = core.view.state();
    let is_serving = |node| state.members.get(&node).is_some_and(|member| member.is_serving());
    let able = status
        .in_sync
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
