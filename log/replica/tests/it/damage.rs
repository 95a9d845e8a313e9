//! Stored entries that went bad, and last writes that may have.

use std::path::Path;

use weirline_record::Offset;
use weirline_replica::{Entry, ProposeError, ReadError};
use weirline_store::offline;

use crate::cluster::{Cluster, GROUP, ms, payload};

/// Forty entries: three sealed segments and an open one, none of them in memory.
fn stored(voters: u32) -> Cluster {
    let mut cluster = Cluster::empty(1);
    cluster.settings.tail_cache_bytes = 0;
    let mut cluster = cluster.founded(voters);
    cluster.publish(40, 10_000);
    cluster.run_for(ms(500));
    cluster
}

#[track_caller]
fn assert_leaderless(cluster: &Cluster) {
    let has_leader = || cluster.running().iter().any(|&node| cluster.group(node).leader().is_some());
    assert!(!cluster.executor.run(ms(10_000), has_leader));
}

/// Entry 7 is committed on A and C, but B lacks it. All are down, and A's copy is damaged.
fn committed_on_a_and_c_only(later_entries: usize) -> Cluster {
    let mut cluster = Cluster::of(3);
    cluster.publish(7, 100);
    cluster.run_for(ms(200));
    cluster.crash(2);
    cluster.publish(1 + later_entries, 100);
    cluster.crash(3);
    cluster.crash(1);
    cluster.damage(1, 7);
    cluster
}

#[test]
fn damaged_and_lagging_replicas_wait_for_the_good_copy_and_do_not_truncate() {
    let mut cluster = committed_on_a_and_c_only(3);
    cluster.start(1);
    cluster.start(2);
    let last_index = cluster.group(1).status().last_index;
    assert_leaderless(&cluster);
    assert_eq!(cluster.group(1).status().last_index, last_index);
    assert_eq!(cluster.group(1).fault(), None);
    cluster.start(3);
    cluster.assert_whole(&[1, 2, 3]);
    assert_eq!(cluster.stats(1).entries_repaired, 1);
}

#[test]
fn replica_with_a_torn_tail_casts_no_vote_that_could_erase_it_even_after_another_restart() {
    let mut cluster = committed_on_a_and_c_only(0);
    cluster.start(1);
    cluster.start(2);
    assert_leaderless(&cluster);
    cluster.crash(1);
    cluster.start(1);
    assert_leaderless(&cluster);
    cluster.start(3);
    assert_eq!(cluster.await_leader(), 3);
    cluster.assert_whole(&[1, 2, 3]);
}

#[test]
fn follower_gets_back_an_acknowledged_last_write_from_the_same_leader() {
    let mut cluster = Cluster::of(3);
    cluster.publish(5, 100);
    cluster.run_for(ms(200));
    cluster.crash(3);
    cluster.damage(3, 4);
    cluster.start(3);
    assert!(cluster.group(3).status().recovering);
    cluster.assert_whole(&[3]);
    cluster.run_for(ms(200));
    cluster.crash(1);
    cluster.crash(3);
    cluster.start(3);
    cluster.publish(1, 100);
}

#[test]
fn replicas_that_all_tore_their_last_write_recover_by_themselves() {
    let mut cluster = Cluster::of(3);
    cluster.publish(5, 100);
    cluster.run_for(ms(200));
    for node in 1..=3 {
        cluster.crash(node);
        cluster.damage(node, 4);
    }
    cluster.published.pop();
    cluster.history.borrow_mut().pop_last();
    (1..=3).for_each(|node| cluster.start(node));
    cluster.publish(1, 100);
    cluster.assert_whole(&[1, 2, 3]);
}

#[test]
fn replica_with_a_torn_tail_names_the_peer_that_it_waits_for_until_that_returns_wiped() {
    let mut cluster = Cluster::of(3);
    cluster.publish(5, 100);
    cluster.run_for(ms(200));
    cluster.wipe(3);
    for node in 1..=2 {
        cluster.crash(node);
        cluster.damage(node, 4);
    }
    cluster.published.pop();
    cluster.history.borrow_mut().pop_last();
    (1..=2).for_each(|node| cluster.start(node));
    cluster.run_for(ms(6_000));
    let unheard = |cluster: &Cluster| Vec::from_iter(cluster.group(1).status().unheard.iter().map(|id| id.node.0));
    assert_eq!(unheard(&cluster), [3]);
    cluster.start(3);
    cluster.assert_whole(&[1, 2]);
    assert!(unheard(&cluster).is_empty());
}

#[test]
fn sole_voter_cuts_a_torn_tail_and_goes_on() {
    let mut cluster = Cluster::of(1);
    cluster.publish(5, 100);
    cluster.crash(1);
    cluster.damage(1, 4);
    cluster.published.pop();
    cluster.start(1);
    cluster.publish(1, 100);
    cluster.assert_whole(&[1]);
}

#[test]
fn damage_that_a_read_meets_is_never_served_and_is_repaired() {
    for node in [1, 2] {
        let cluster = stored(3);
        cluster.damage(node, 5);
        let group = cluster.group(node);
        assert!(matches!(cluster.block_on(async move { group.read(Offset(5), 1).await }), Err(ReadError::Damaged(_))));
        cluster.assert_whole(&[node]);
    }
}

#[test]
fn scrub_repairs_sealed_and_open_segments_of_a_sleeping_group() {
    let cluster = stored(3);
    cluster.run_for(ms(3000));
    for number in [5, 20, 38] {
        cluster.damage(2, number);
    }
    cluster.scrub(2);
    cluster.assert_whole(&[2]);
    assert_eq!(cluster.stats(2).entries_repaired, 3);
}

#[test]
fn replicas_that_are_all_damaged_in_different_places_repair_each_other() {
    let mut cluster = Cluster::of(3);
    cluster.publish(10, 100);
    cluster.run_for(ms(200));
    for node in 1..=3 {
        cluster.crash(node);
        cluster.damage(node, node.into());
    }
    (1..=3).for_each(|node| cluster.start(node));
    cluster.assert_whole(&[1, 2, 3]);
}

#[test]
fn group_without_a_good_copy_is_fenced_with_the_file_and_offset_named() {
    for voters in [1, 3] {
        let cluster = stored(voters);
        let files: Vec<_> = (1..=voters).map(|node| cluster.damage(node, 5)).collect();
        (1..=voters).for_each(|node| cluster.scrub(node));
        cluster.run_until("all are fenced", |it| (1..=voters).all(|node| it.group(node).fault().is_some()));
        let Err(ProposeError::Fenced(fault)) = cluster.group(1).propose("more".into(), 1) else { panic!() };
        assert!(fault.contains(&files[0]) && fault.contains("offset 5"), "{fault}");
        cluster.run_for(ms(5000));
        assert_eq!(cluster.leader_of(GROUP), None);
    }
}

#[test]
fn damage_that_retention_has_passed_on_the_peers_is_no_fault() {
    let cluster = stored(3);
    for node in [1, 3] {
        let group = cluster.group(node);
        cluster.block_on(async move { group.drop_before(Offset(20)).await });
    }
    cluster.damage(2, 5);
    cluster.scrub(2);
    cluster.run_until("it stops asking", |it| !it.group(2).status().recovering);
    assert_eq!(cluster.group(2).fault(), None);
}

#[test]
fn lost_checkpoint_is_replayed_or_fetched_and_reported_when_alone() {
    for (voters, expired) in [(1, 0), (3, 20), (1, 20)] {
        let mut cluster = stored(voters);
        let group = cluster.group(1);
        cluster.block_on(async move { group.drop_before(Offset(expired)).await });
        cluster.crash(1);
        for (path, content) in cluster.files(1).iter().filter(|(path, _)| path.to_string_lossy().contains("checkpoint"))
        {
            assert!((30..content.len() as u64).step_by(50).all(|byte| cluster.nodes[&1].disk.flip_bit(path, byte, 1)));
        }
        cluster.start(1);
        if (voters, expired) == (1, 20) {
            assert_leaderless(&cluster);
            assert!(cluster.group(1).fault().unwrap().contains("checkpoint"));
        } else {
            cluster.assert_whole(&[1]);
        }
    }
}

#[test]
fn replica_with_a_torn_tail_backs_a_log_that_holds_its_cut_write_without_waiting_for_the_rest() {
    let mut cluster = Cluster::of(3);
    cluster.publish(5, 100);
    cluster.run_for(ms(200));
    (1..=3).for_each(|node| cluster.crash(node));
    cluster.damage(1, 4);
    (1..=2).for_each(|node| cluster.start(node));
    assert_eq!(cluster.await_leader(), 2);
    cluster.assert_whole(&[1, 2]);
}

#[test]
fn entry_of_another_term_is_no_copy() {
    let mut cluster = Cluster::of(3);
    cluster.run_for(ms(200));
    cluster.isolate(1);
    for number in [900, 901] {
        cluster.group(1).propose(payload(number, 100), 1).unwrap();
        cluster.run_for(ms(50));
    }
    cluster.crash(1);
    cluster.damage(1, 900);
    cluster.publish(3, 100);
    (2..=3).for_each(|node| cluster.stop(node));
    cluster.heal();
    (1..=3).for_each(|node| cluster.start(node));
    cluster.assert_whole(&[1, 2, 3]);
    assert_eq!(cluster.stats(1).entries_repaired, 0);
}

/// Stops `node`, takes away its manifests and all but its first segment, and repairs what is left.
fn cut_below_checkpoint(cluster: &mut Cluster, node: u32) -> offline::Plan {
    cluster.stop(node);
    let named = |part: &str| {
        let paths = cluster.files(node).into_iter().map(|(path, _)| path);
        Vec::from_iter(paths.filter(|path| path.to_string_lossy().contains(part)))
    };
    let (gone, disk) = ([&named("manifest"), &named(".log")[1..]].concat(), cluster.nodes[&node].disk.handle());
    let plan = cluster.block_on(async move {
        for path in gone {
            disk.remove(&path).await.unwrap();
        }
        let plan = offline::plan_repair(disk.clone(), Path::new("/data/0")).await.unwrap();
        offline::repair(disk, &plan).await.unwrap();
        plan
    });
    assert!(plan.report.checkpoint_index > Some(plan.report.end.index));
    plan
}

#[test]
fn sole_voter_leads_again_after_a_repair_has_cut_its_log_below_the_checkpoint() {
    let mut cluster = stored(1);
    let plan = cut_below_checkpoint(&mut cluster, 1);
    cluster.history.borrow_mut().clear();
    cluster.start(1);
    let lost = plan.report.end.offset.0..cluster.ledger(1).state.get().events;
    cluster.publish(1, 100);
    cluster.crash(1);
    cluster.start(1);
    cluster.await_leader();

    let (stand_ins, kept): (Vec<_>, Vec<_>) = cluster.read_all(1).into_iter().partition(|it| it.kind == Entry::LOST);
    assert_eq!(Vec::from_iter(stand_ins.iter().map(|it| it.offset.0..it.end_offset().0)), std::slice::from_ref(&lost));
    let expected = cluster.published[..lost.start as usize].iter().chain(cluster.published.last());
    assert!(kept.iter().map(|entry| &entry.data).eq(expected));
    let noted = |path: &Path| offline::lost_offsets(path.file_name()?.to_str()?);
    assert_eq!(cluster.files(1).iter().find_map(|(path, _)| noted(path)), Some(lost));
    assert!(plan.to_string().contains("which the checkpoint includes"), "{plan}");
}

#[test]
fn voter_with_peers_gets_back_what_a_repair_has_cut_below_its_checkpoint() {
    let mut cluster = stored(3);
    cut_below_checkpoint(&mut cluster, 2);
    cluster.start(2);
    cluster.assert_whole(&[2]);
}
