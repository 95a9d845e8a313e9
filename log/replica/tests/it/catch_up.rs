//! Followers that are behind the tail cache, or behind the log's start.

use weirline_record::Offset;

use crate::cluster::{Cluster, GROUP, ms, partition, payload};

fn small_memory() -> Cluster {
    let mut cluster = Cluster::empty(1);
    cluster.settings.tail_cache_bytes = 30_000;
    cluster.settings.message_bytes = 25_000;
    cluster.settings.catch_up_messages = 2;
    cluster.checkpoint_padding_bytes = 60_000;
    cluster
}

fn expire(cluster: &Cluster, node: u32, offset: u64) -> Offset {
    cluster.run_for(ms(200));
    let group = cluster.group(node);
    cluster.block_on(async move { group.drop_before(Offset(offset)).await });
    let start = cluster.group(node).start_offset();
    assert!(start > Offset(0));
    start
}

#[test]
fn stopped_follower_stalls_nothing_and_catches_up_from_segments() {
    let mut cluster = small_memory().founded(3);
    cluster.executor.pause(3);
    let started = cluster.executor.now();
    cluster.publish(200, 2000);
    assert!(cluster.executor.now() - started < ms(200 * 5));
    cluster.run_for(ms(2000));
    let reads = cluster.stats(1).disk_reads;
    cluster.run_for(ms(2000));
    assert_eq!(cluster.stats(1).disk_reads, reads, "nothing is read for a silent follower");
    cluster.executor.resume(3);
    cluster.assert_whole(&[3]);
    assert!(cluster.stats(1).disk_reads > reads);
}

#[test]
fn follower_with_a_slow_disk_takes_no_more_than_its_backlog_allows() {
    let mut cluster = Cluster::empty(1);
    cluster.settings.window_bytes = 100_000;
    let mut cluster = cluster.founded(3);
    cluster.run_for(ms(200));
    cluster.nodes[&3].disk_delay.set(ms(3000));
    cluster.publish(40, 10_000);
    assert!(cluster.group(3).status().last_index < 10);
    cluster.nodes[&3].disk_delay.set(ms(1));
    cluster.assert_whole(&[3]);
}

#[test]
fn lagging_followers_of_many_groups_share_a_bounded_window() {
    let mut cluster = small_memory().founded(3);
    (1..6).for_each(|number| cluster.found(partition(number), &[1, 2, 3]));
    cluster.run_for(ms(500));
    cluster.isolate(3);
    for (group, _) in cluster.nodes[&1].groups.values() {
        assert!((0..20).all(|number| group.propose(payload(number, 10_000), 1).is_ok()));
    }
    cluster.run_for(ms(2000));
    cluster.heal();
    let mut most = 0;
    let took = cluster.run_until("all have caught up", |it| {
        most = most.max(it.stats(1).catch_up_messages);
        it.nodes[&3].groups.values().all(|(group, _)| group.end_offset() == Offset(20))
    });
    assert_eq!(most, 2);
    assert!(took < ms(1500), "{took:?}");
}

#[test]
fn follower_that_retention_has_passed_ends_with_every_retained_event() {
    let mut cluster = small_memory().founded(3);
    cluster.publish(2, 10_000);
    cluster.crash(3);
    cluster.publish(60, 10_000);
    let start = expire(&cluster, 1, 30);
    cluster.start(3);
    cluster.network.loss_percent.set(10);
    cluster.assert_whole(&[3]);
    assert_eq!((cluster.group(3).start_offset(), cluster.stats(3).snapshots_installed), (start, 1));
    assert_eq!(cluster.ledger(3).state.get(), cluster.ledger(1).state.get());
}

#[test]
fn replica_that_crashes_at_any_point_of_a_snapshot_recovers_and_can_lead() {
    for crash_after_ms in (0..60).step_by(4) {
        let mut cluster = small_memory().founded(1);
        cluster.publish(40, 10_000);
        expire(&cluster, 1, 15);
        cluster.start(2);
        cluster.group(1).set_members(cluster.ids(&[2]), Vec::new());
        cluster.run_until("it has a leader", |it| it.group(2).leader().is_some());
        cluster.run_for(ms(crash_after_ms));
        cluster.crash(2);
        cluster.start(2);
        cluster.group(2).set_members(cluster.ids(&[2]), Vec::new());
        cluster.run_until("it is the sole voter", |it| it.group(2).status().voters == it.ids(&[2]));
        cluster.crash(1);
        cluster.publish(1, 10);
        cluster.assert_whole(&[2]);
    }
}

#[test]
fn compacting_group_brings_a_new_learner_up_to_date() {
    let mut cluster = small_memory();
    cluster.compact = true;
    let mut cluster = cluster.founded(1);
    cluster.publish(60, 10_000);
    cluster.run_for(ms(500));
    cluster.boot(2);
    cluster.open(2, GROUP, None).unwrap();
    cluster.group(1).set_members(cluster.ids(&[1]), cluster.ids(&[2]));
    cluster.assert_whole(&[2]);
    assert_eq!(cluster.stats(2).snapshots_installed, 1);
}
