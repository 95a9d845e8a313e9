//! Writes that fail, and disks that fill.

use weirline_replica::{LeadershipLost, ProposeError};
use weirline_store::sim::Faults;

use crate::cluster::{Cluster, ms, payload};

fn break_disk(cluster: &Cluster, node: u32) {
    cluster.run_for(ms(200));
    cluster.nodes[&node].disk.set_faults(Faults { failed_write: 1.0, failed_sync: 1.0, ..Default::default() });
}

fn fill_disk(cluster: &Cluster, node: u32) {
    cluster.run_for(ms(200));
    let used_bytes = cluster.nodes[&node].disk.used_bytes();
    cluster.nodes[&node].disk.set_capacity(Some(used_bytes + cluster.settings.reserve_bytes + 100_000));
}

/// Proposes until the leader refuses. Every entry that it took is counted as published.
fn publish_until_full(cluster: &mut Cluster) {
    for _ in 0..500 {
        let data = payload(cluster.published.len() as u64, 10_000);
        match cluster.group(1).propose(data.clone(), 1) {
            Ok(_) => cluster.published.push(data),
            Err(error) => return assert_eq!(error, ProposeError::DiskFull),
        }
        cluster.run_for(ms(20));
    }
    panic!("the disk never filled");
}

fn await_room(cluster: &mut Cluster) {
    let data = payload(cluster.published.len() as u64, 10_000);
    cluster.run_for(ms(1000));
    cluster.group(1).propose(data.clone(), 1).unwrap();
    cluster.published.push(data);
}

#[test]
fn failed_write_of_a_sole_voter_acknowledges_nothing() {
    let cluster = Cluster::of(1);
    break_disk(&cluster, 1);
    let group = cluster.group(1);
    let proposal = group.propose(payload(0, 10), 1).unwrap();
    assert_eq!(cluster.block_on(group.committed(proposal.index, proposal.term)), Err(LeadershipLost));
    cluster.nodes[&1].disk.set_faults(Faults::default());
    cluster.run_for(ms(5000));
    assert!(matches!(group.propose(payload(0, 10), 1), Err(ProposeError::Fenced(_))), "a retry is not trusted");
}

#[test]
fn leader_whose_write_fails_hands_leadership_on() {
    let mut cluster = Cluster::of(3);
    break_disk(&cluster, 1);
    cluster.group(1).propose(payload(0, 10), 0).unwrap();
    assert!(cluster.run_until("another leads", |it| [2, 3].iter().any(|&n| it.group(n).is_ready_leader())) < ms(600));
    assert!(cluster.group(1).fault().is_some());
    cluster.publish(2, 10);
    cluster.nodes[&1].disk.set_faults(Faults::default());
    cluster.crash(1);
    cluster.start(1);
    cluster.assert_whole(&[1, 2, 3]);
}

#[test]
fn follower_whose_write_fails_does_not_count_towards_a_majority() {
    let mut cluster = Cluster::of(3);
    cluster.crash(3);
    break_disk(&cluster, 2);
    let group = cluster.group(1);
    let proposal = group.propose(payload(0, 10), 1).unwrap();
    assert_eq!(cluster.block_on(group.committed(proposal.index, proposal.term)), Err(LeadershipLost));
    assert!(cluster.group(2).fault().is_some());
}

#[test]
fn full_disk_refuses_proposals_serves_reads_and_heals() {
    let mut cluster = Cluster::of(1);
    fill_disk(&cluster, 1);
    publish_until_full(&mut cluster);
    cluster.run_for(ms(5000));
    cluster.assert_whole(&[1]);
    cluster.nodes[&1].disk.set_capacity(None);
    await_room(&mut cluster);
    cluster.assert_whole(&[1]);
}

#[test]
fn proposal_that_meets_a_suddenly_full_disk_is_answered_at_once_and_stored_later() {
    let mut cluster = Cluster::of(1);
    cluster.run_for(ms(200));
    cluster.nodes[&1].disk.set_capacity(Some(0));
    let (group, data) = (cluster.group(1), payload(0, 200_000));
    let proposal = group.propose(data.clone(), 1).unwrap();
    assert_eq!(cluster.block_on(group.committed(proposal.index, proposal.term)), Err(LeadershipLost));
    assert!(group.status().disk_full);
    cluster.published.push(data);
    cluster.nodes[&1].disk.set_capacity(None);
    await_room(&mut cluster);
    cluster.assert_whole(&[1]);
}

#[test]
fn one_full_follower_stops_nothing_and_catches_up_when_there_is_room() {
    let mut cluster = Cluster::of(3);
    fill_disk(&cluster, 3);
    cluster.publish(100, 10_000);
    cluster.run_until("it is out of sync", |it| it.group(1).status().in_sync == it.ids(&[1, 2]));
    assert!(cluster.group(3).status().disk_full);
    cluster.nodes[&3].disk.set_capacity(None);
    cluster.assert_whole(&[3]);
}

#[test]
fn leader_refuses_proposals_while_no_majority_has_room() {
    let mut cluster = Cluster::of(3);
    [2, 3].into_iter().for_each(|node| fill_disk(&cluster, node));
    publish_until_full(&mut cluster);
    cluster.nodes[&2].disk.set_capacity(None);
    await_room(&mut cluster);
    cluster.assert_whole(&[1, 2]);
}

#[test]
fn full_leader_hands_over_to_a_majority_with_room() {
    let mut cluster = Cluster::of(3);
    fill_disk(&cluster, 1);
    publish_until_full(&mut cluster);
    cluster.run_until("another leads", |it| [2, 3].iter().any(|&node| it.group(node).is_ready_leader()));
    cluster.publish(5, 10_000);
    cluster.nodes[&1].disk.set_capacity(None);
    cluster.assert_whole(&[1, 2, 3]);
}

#[test]
fn leader_whose_disk_hangs_hands_over() {
    let cluster = Cluster::of(3);
    cluster.run_for(ms(200));
    cluster.nodes[&1].disk_delay.set(ms(3_600_000));
    cluster.group(1).propose(payload(0, 10), 1).unwrap();
    cluster.run_until("another leads", |it| [2, 3].iter().any(|&node| it.group(node).is_ready_leader()));
}
