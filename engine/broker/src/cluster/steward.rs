//! What the metadata leader does for the cluster: it expires silent members, keeps the metadata group's voters right,
//! opens the cluster once its seeds are in, and balances replicas and leaders.

use std::collections::BTreeSet;
use std::rc::Rc;
use std::time::Duration;

use weirline_control::{Command, placement};
use weirline_replica::Group;
use weirline_runtime::Queue;

use crate::shard::Shard;

const WATCH_INTERVAL: Duration = Duration::from_millis(100);
const BALANCE_INTERVAL: Duration = Duration::from_millis(500);
/// While the cluster forms, each step waits for the one before.
const FORMING_INTERVAL: Duration = Duration::from_millis(20);

pub(super) fn start(shard: &Rc<Shard>, group: &Group) {
    shard.runtime.spawn_in(Queue::Consensus, Box::pin(watch_sessions(shard.clone(), group.clone())));
    shard.runtime.spawn(arrange(shard.clone(), group.clone()));
}

async fn watch_sessions(shard: Rc<Shard>, group: Group) {
    while !shard.presence.is_leaving() {
        shard.core.control_log.changed.until(|| group.is_ready_leader()).await;
        let before = shard.runtime.now();
        shard.runtime.sleep(WATCH_INTERVAL).await;
        if shard.runtime.now() - before > shard.settings.timing.expiry() / 2 {
            shard.standing.watch.borrow_mut().forgive();
        }
        if !group.is_ready_leader() {
            continue;
        }
        for (node, session) in shard.expired_sessions(group.term()) {
            tracing::warn!("node {node} is silent; its leases go to others");
            propose(&shard, Command::EndSession { node, session }).await;
        }
    }
}

async fn arrange(shard: Rc<Shard>, group: Group) {
    while !shard.presence.is_leaving() {
        shard.core.control_log.changed.until(|| group.is_ready_leader()).await;
        if let Some(command) = next_step(&shard, &group) {
            propose(&shard, command).await;
        }
        let formed = shard.state().is_formed();
        let wait =
            if formed { BALANCE_INTERVAL * shard.partitions.replicas.slowdown_if_settled() } else { FORMING_INTERVAL };
        shard.runtime.sleep(wait).await;
    }
}

fn next_step(shard: &Shard, group: &Group) -> Option<Command> {
    let status = group.status();
    let (voters, learners) = {
        let state = shard.state();
        state.cluster.as_ref()?;
        placement::metadata_members(&state, &status.voters)
    };
    let voters_right = BTreeSet::from_iter(&voters) == BTreeSet::from_iter(&status.voters);
    group.set_members(voters, learners);
    if !shard.state().members.get(&shard.address.node).is_some_and(|member| member.is_serving()) {
        hand_over(shard, group);
    }

    let state = shard.state();
    if !state.is_formed() {
        let seeds = &state.cluster.as_ref()?.seeds;
        let all_in = seeds.iter().all(|&seed| state.is_live(seed));
        return (all_in && voters_right)
            .then(|| Command::Form { dead_letter_nodes: placement::for_new_topic(&state, 1, 3).remove(0) });
    }
    if let Some(&node) = state.members.keys().find(|&&node| voters_right && state.can_forget(node)) {
        return Some(Command::Forget { node });
    }
    if let Some(version) = state.version_to_agree() {
        return Some(Command::AgreeVersion(version));
    }
    let moves = placement::moves(&state);
    (!moves.is_empty()).then_some(Command::Reassign(moves))
}

/// Passes the metadata leadership to a voter that is serving and caught up, if there is one.
pub(super) fn hand_over(shard: &Shard, group: &Group) -> bool {
    let successor = weirline_partition::successor(&shard.core, &group.status(), &[]);
    successor.map(|successor| group.transfer_leader(successor)).is_some()
}

/// A step that fails is found again in the next round.
async fn propose(shard: &Rc<Shard>, command: Command) {
    if let Err(problem) = shard.propose(command).await {
        tracing::debug!("a step of the metadata leader failed: {problem}");
    }
}
