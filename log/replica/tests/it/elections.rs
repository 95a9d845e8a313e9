//! Who leads, and how soon.

use weirline_record::CoreId;
use weirline_replica::LeadershipLost;

use crate::cluster::{Cluster, GROUP, ms, payload};

#[test]
fn sole_voter_leads_without_waiting_for_a_tick() {
    let mut cluster = Cluster::empty(1);
    cluster.settings.tick = ms(10_000);
    let mut cluster = cluster.founded(1);
    cluster.crash(1);
    cluster.start(1);
    cluster.await_leader();
    assert!(cluster.executor.now() < cluster.settings.tick);
}

#[test]
fn first_founder_leads_as_soon_as_a_late_peer_has_opened() {
    let mut cluster = Cluster::empty(1);
    (1..=3).for_each(|node| cluster.boot(node));
    cluster.open(1, GROUP, Some(cluster.ids(&[1, 2, 3]))).unwrap();
    cluster.run_for(ms(3000));
    cluster.open(2, GROUP, Some(cluster.ids(&[1, 2, 3]))).unwrap();
    assert!(cluster.run_until("it leads", |it| it.group(1).is_ready_leader()) < ms(100));
    cluster.open(3, GROUP, None).unwrap();
    cluster.run_until("the empty founder knows the voters", |it| it.group(3).status().voters.len() == 3);
}

#[test]
fn new_leader_is_ready_soon_after_the_old_one_is_killed_awake_or_asleep() {
    let mut times = Vec::new();
    for seed in 0..40 {
        let mut cluster = Cluster::empty(seed).founded(3);
        cluster.publish(2, 10);
        cluster.run_for(ms(seed % 2 * 3000 + cluster.executor.below(100)));
        cluster.crash(1);
        times.push(cluster.run_until("another leads", |it| it.leader_of(GROUP).is_some()));
        cluster.publish(1, 10);
        cluster.assert_whole(&[2, 3]);
    }
    times.sort();
    assert!(times[39] < ms(1150), "{times:?}");
}

#[test]
fn leader_that_closes_is_replaced_without_a_timeout() {
    let mut cluster = Cluster::of(3);
    cluster.run_for(ms(3000));
    cluster.stop(1);
    assert!(cluster.run_until("another leads", |it| it.leader_of(GROUP).is_some()) < ms(600));
}

#[test]
fn deposed_leader_acknowledges_nothing_and_its_entries_are_replaced() {
    let mut cluster = Cluster::of(3);
    cluster.publish(2, 10);
    cluster.isolate(1);
    let old = cluster.group(1);
    let lost = old.propose(payload(999, 10), 7).unwrap();
    assert_eq!(cluster.block_on(old.committed(lost.index, lost.term)), Err(LeadershipLost));
    cluster.publish(3, 10);
    cluster.heal();
    cluster.assert_whole(&[1, 2, 3]);
    assert_eq!(cluster.block_on(old.committed(lost.index, lost.term)), Err(LeadershipLost));
}

#[test]
fn follower_that_returns_from_a_split_or_a_pause_disturbs_nobody() {
    let mut cluster = Cluster::of(3);
    let term = cluster.group(1).term();
    cluster.isolate(3);
    cluster.run_for(ms(5000));
    cluster.heal();
    cluster.publish(1, 10);
    cluster.executor.pause(2);
    cluster.run_for(ms(5000));
    cluster.executor.resume(2);
    cluster.run_for(ms(2000));
    assert_eq!((cluster.await_leader(), cluster.group(1).term()), (1, term));
}

#[test]
fn stall_of_every_core_causes_no_election() {
    let mut cluster = Cluster::of(3);
    cluster.publish(1, 10);
    let term = cluster.group(1).term();
    (1..=3).for_each(|node| cluster.executor.pause(node));
    cluster.run_for(ms(10_000));
    (1..=3).rev().for_each(|node| cluster.executor.resume(node));
    cluster.run_for(ms(2000));
    assert_eq!((cluster.await_leader(), cluster.group(1).term()), (1, term));
}

#[test]
fn slow_disks_cause_no_election() {
    let mut cluster = Cluster::of(3);
    let term = cluster.group(1).term();
    cluster.run_for(ms(200));
    cluster.nodes.values().for_each(|node| node.disk_delay.set(ms(2000)));
    cluster.publish(3, 10);
    assert_eq!(cluster.group(1).term(), term);
}

#[test]
fn vote_leaves_only_after_it_is_synced() {
    let mut cluster = Cluster::of(3);
    cluster.run_for(ms(200));
    cluster.nodes[&3].disk_delay.set(ms(40));
    cluster.crash(1);
    let term = cluster.group(3).term();
    cluster.run_until("node 3 has voted", |it| it.group(3).term() > term);
    let has_leader = |it: &Cluster| [2, 3].iter().any(|&node| it.group(node).leader() == Some(it.id(node)));
    assert!(cluster.run_until("the vote counts", has_leader) >= ms(40));
}

#[test]
fn leadership_moves_on_request_but_not_to_a_silent_voter() {
    let mut cluster = Cluster::of(3);
    cluster.run_for(ms(3000));
    cluster.group(1).transfer_leader(cluster.id(3));
    assert!(cluster.run_until("node 3 leads", |it| it.group(3).is_ready_leader()) < ms(50));
    cluster.crash(2);
    cluster.run_for(ms(2000));
    cluster.group(3).transfer_leader(cluster.id(2));
    cluster.publish(1, 10);
}

#[test]
fn replica_on_another_core_is_reached_although_routes_are_stale() {
    let mut cluster = Cluster::of(3);
    cluster.run_for(ms(200));
    cluster.crash(3);
    cluster.publish(2, 10);
    cluster.nodes.get_mut(&3).unwrap().core = CoreId(5);
    cluster.start(3);
    cluster.assert_whole(&[3]);
    cluster.network.routes.borrow_mut().clear();
    cluster.publish(2, 10);
    cluster.assert_whole(&[1, 2, 3]);
}

#[test]
fn sole_voter_tells_no_learner_of_a_term_that_it_could_forget() {
    let mut cluster = Cluster::of(1);
    cluster.start(2);
    cluster.group(1).set_members(cluster.ids(&[1]), cluster.ids(&[2]));
    cluster.run_for(ms(500));
    let term = cluster.group(2).term();
    cluster.stop(1);
    cluster.start(1);
    cluster.run_until("it has elected itself", |it| it.group(1).term() > term);
    cluster.nodes[&1].disk_delay.set(ms(5000));
    cluster.run_for(ms(2000));
    assert_eq!(cluster.group(2).term(), term);
}
