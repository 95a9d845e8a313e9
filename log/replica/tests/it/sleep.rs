//! Idle groups.

use weirline_store::sim::Faults;

use crate::cluster::{Cluster, GROUP, ms, partition};

fn all_asleep(cluster: &Cluster) -> bool {
    let managers = cluster.nodes.values().filter_map(|node| node.manager.as_ref());
    managers.map(|manager| manager.stats()).all(|stats| stats.sleeping_groups == stats.groups)
}

fn asleep(voters: u32) -> Cluster {
    let mut cluster = Cluster::of(voters);
    cluster.publish(1, 10);
    cluster.run_until("all sleep", all_asleep);
    cluster
}

/// Packets and task polls in ten idle seconds.
fn idle_cost(groups: u32) -> (u64, u64) {
    let mut cluster = Cluster::of(3);
    cluster.nodes.values().for_each(|node| node.disk_delay.set(ms(0)));
    for number in 1..groups {
        let mut voters = [1, 2, 3];
        voters.rotate_left(number as usize % 3);
        cluster.found(partition(number), &voters);
    }
    cluster.run_for(ms(3000));
    assert!(all_asleep(&cluster));
    let before = (cluster.network.packets.get(), cluster.executor.polls.get());
    cluster.run_for(ms(10_000));
    (cluster.network.packets.get() - before.0, cluster.executor.polls.get() - before.1)
}

#[test]
fn hundred_idle_groups_cost_as_much_as_three() {
    let (few, many) = (idle_cost(3), idle_cost(100));
    assert_eq!(few.0, many.0);
    assert!(many.1.abs_diff(few.1) < 20, "{few:?} {many:?}");
}

#[test]
fn heartbeats_of_many_groups_share_packets() {
    let mut cluster = Cluster::empty(1);
    cluster.settings.idle_ticks = u32::MAX;
    let mut cluster = cluster.founded(3);
    (1..20).for_each(|number| cluster.found(partition(number), &[1, 2, 3]));
    cluster.run_for(ms(1000));
    let packets = cluster.network.packets.get();
    cluster.run_for(ms(1000));
    // Twenty ticks, two followers, there and back.
    assert!(cluster.network.packets.get() - packets <= 20 * 2 * 2);
}

#[test]
fn proposal_wakes_a_group_at_once() {
    let mut cluster = asleep(3);
    let started = cluster.executor.now();
    cluster.publish(1, 10);
    assert!(cluster.executor.now() - started < ms(10));
    cluster.run_until("all sleep again", all_asleep);
}

#[test]
fn sleeping_leader_that_hears_no_majority_steps_down() {
    let cluster = asleep(3);
    cluster.network.cut.borrow_mut().extend([(2, 1), (3, 1)]);
    assert!(cluster.run_until("it steps down", |it| !it.group(1).is_ready_leader()) < ms(1300));
    assert_ne!(cluster.await_leader(), 1);
}

#[test]
fn leader_that_restarts_between_two_pings_is_noticed() {
    let mut cluster = asleep(3);
    cluster.crash(1);
    cluster.boot(1);
    assert!(cluster.run_until("another leads", |it| it.leader_of(GROUP).is_some()) < ms(1300));
}

#[test]
fn leader_that_closes_unheard_on_a_live_core_is_noticed() {
    let mut cluster = Cluster::of(3);
    cluster.found(partition(1), &[1, 2, 3]);
    cluster.run_until("all sleep", all_asleep);
    cluster.isolate(1);
    let group = cluster.group(1);
    cluster.block_on(async move { group.close().await });
    cluster.heal();
    assert_ne!(cluster.await_leader(), 1);
}

#[test]
fn group_sleeps_without_a_dead_follower_and_feeds_it_when_it_returns() {
    let mut cluster = asleep(3);
    cluster.crash(3);
    cluster.run_until("the leader has noticed", |it| it.group(1).status().in_sync == it.ids(&[1, 2]));
    cluster.publish(3, 10);
    cluster.run_until("the others sleep", all_asleep);
    cluster.start(3);
    cluster.assert_whole(&[3]);
    cluster.run_until("all sleep", all_asleep);
    assert_eq!(cluster.group(1).status().in_sync, cluster.ids(&[1, 2, 3]));
}

#[test]
fn leader_that_closed_in_its_sleep_no_longer_calls_for_a_dead_follower() {
    let mut cluster = asleep(5);
    cluster.crash(5);
    cluster.run_until("the leader has noticed", |it| it.group(1).status().in_sync.len() == 4);
    cluster.run_until("the others sleep", all_asleep);
    let group = cluster.group(1);
    cluster.block_on(async move { group.close().await });
    cluster.open(1, GROUP, None).unwrap();
    let leader = cluster.group(cluster.await_leader());
    cluster.run_until("node 2 is in sync", |it| leader.status().in_sync.contains(&it.id(2)));
    leader.transfer_leader(cluster.id(2));
    cluster.run_until("all follow node 2", |it| (1..=4).all(|node| it.group(node).leader() == Some(it.id(2))));
    // A call is a heartbeat, so whoever got one would take its sender for the leader.
    let is_misled = || (2..=4).any(|node| cluster.group(node).leader() == Some(cluster.id(1)));
    assert!(!cluster.executor.run(ms(5000), is_misled));
}

#[test]
fn leader_that_is_fenced_in_its_sleep_holds_up_no_election() {
    for late_ms in (0..700).step_by(100) {
        let mut cluster = asleep(5);
        cluster.crash(5);
        cluster.run_until("the leader has noticed", |it| it.group(1).status().in_sync.len() == 4);
        cluster.run_until("the others sleep", all_asleep);
        cluster.run_for(ms(late_ms));
        cluster.nodes[&1].disk.set_faults(Faults { failed_write: 1.0, ..Default::default() });
        cluster.group(1).roll();
        cluster.run_until("it is fenced", |it| it.group(1).fault().is_some());
        assert!(cluster.run_until("another leads", |it| it.leader_of(GROUP).is_some()) < ms(1300));
    }
}

#[test]
fn empty_replica_that_opens_late_is_found_by_a_sleeping_leader() {
    let mut cluster = asleep(1);
    cluster.boot(2);
    cluster.group(1).set_members(cluster.ids(&[1]), cluster.ids(&[2]));
    cluster.run_until("it is a learner", |it| it.group(1).status().learners.len() == 1);
    cluster.run_until("the leader sleeps", all_asleep);
    cluster.open(2, GROUP, None).unwrap();
    cluster.assert_whole(&[2]);
}

#[test]
fn long_sleep_gives_back_the_space_allocated_ahead() {
    let mut cluster = asleep(3);
    let used_bytes = cluster.nodes[&2].disk.used_bytes();
    cluster.run_for(cluster.settings.rest_after + ms(2000));
    assert!(all_asleep(&cluster) && cluster.nodes[&2].disk.used_bytes() < used_bytes);
    cluster.publish(1, 10);
    cluster.assert_whole(&[1, 2, 3]);
}
