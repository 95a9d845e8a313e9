//! Flow control: what a leader lets fly, and what it keeps in memory for its followers.

use weirline_record::Offset;
use weirline_replica::{Group, GroupId};

use crate::cluster::{Cluster, GROUP, ms, partition, payload};

const WINDOW_BYTES: usize = 100_000;
const ENTRY_BYTES: usize = 10_000;
/// A message may start just within the window.
const MOST_FLYING_BYTES: usize = WINDOW_BYTES + WINDOW_BYTES / 4;

/// Node 1 leads `groups` groups.
fn cluster(groups: u32, tail_cache_bytes: usize) -> Cluster {
    let mut cluster = Cluster::empty(1);
    (cluster.settings.window_bytes, cluster.settings.tail_cache_bytes) = (WINDOW_BYTES, tail_cache_bytes);
    let mut cluster = cluster.founded(3);
    (1..groups).for_each(|number| cluster.found(partition(number), &[1, 2, 3]));
    cluster.run_for(ms(500));
    cluster
}

fn replica(cluster: &Cluster, node: u32, group: GroupId) -> Group {
    cluster.nodes[&node].groups[&group].0.clone()
}

fn propose(cluster: &Cluster, group: GroupId, entries: u64) {
    assert!((0..entries).all(|number| replica(cluster, 1, group).propose(payload(number, ENTRY_BYTES), 1).is_ok()));
}

fn holds(cluster: &Cluster, node: u32, events: u64) -> bool {
    cluster.nodes[&node].groups.values().all(|(group, _)| group.end_offset() == Offset(events))
}

/// The payloads that were sent to `node` since the tap was set.
fn payloads_sent(cluster: &Cluster, node: u32) -> usize {
    let tap = cluster.network.tap.borrow();
    let parts = tap.iter().flatten().filter(|(_, to, _)| *to == node).flat_map(|(_, _, parts)| parts);
    parts.filter(|part| part.len() == ENTRY_BYTES).count()
}

#[test]
fn burst_far_beyond_the_window_and_the_cache_is_sent_once_and_never_read_from_disk() {
    let cluster = cluster(4, 700_000);
    cluster.network.tap.replace(Some(Vec::new()));
    [2, 3].iter().for_each(|node| cluster.nodes[node].disk_delay.set(ms(5)));
    (0..4).for_each(|number| propose(&cluster, partition(number), 30));
    cluster.run_until("all is replicated", |it| {
        assert!(it.stats(1).flying_bytes <= 2 * MOST_FLYING_BYTES && it.stats(1).cache_bytes <= 700_000);
        holds(it, 2, 30) && holds(it, 3, 30)
    });
    assert_eq!([2, 3].map(|node| payloads_sent(&cluster, node)), [120; 2]);
    assert_eq!(cluster.stats(1).disk_reads, 0);
}

#[test]
fn cache_keeps_what_a_follower_in_sync_still_needs_while_other_groups_pass_through_it() {
    let mut cluster = cluster(1, 400_000);
    cluster.found(partition(1), &[1]);
    cluster.run_until("it leads", |it| replica(it, 1, partition(1)).is_ready_leader());
    cluster.nodes[&3].disk_delay.set(ms(40));
    propose(&cluster, GROUP, 25);
    cluster.run_until("it commits", |it| it.group(1).end_offset() == Offset(25));
    propose(&cluster, partition(1), 60);
    cluster.run_until("the slower follower has all", |it| holds(it, 3, 25));
    assert_eq!(cluster.stats(1).disk_reads, 0);
}

#[test]
fn slow_or_dead_follower_slows_no_proposer_and_takes_bounded_memory() {
    let took = |trouble: fn(&mut Cluster)| {
        let mut cluster = cluster(1, 200_000);
        trouble(&mut cluster);
        let started = cluster.executor.now();
        for _ in 0..20 {
            cluster.publish(10, ENTRY_BYTES);
            assert!(cluster.stats(1).cache_bytes <= 200_000 && cluster.stats(1).flying_bytes <= MOST_FLYING_BYTES);
        }
        cluster.executor.now() - started
    };
    let healthy = took(|_| {});
    assert!(took(|cluster| cluster.nodes[&3].disk_delay.set(ms(300))) < healthy * 5 / 4);
    assert!(took(|cluster| cluster.crash(3)) < healthy * 5 / 4);
}

#[test]
fn groups_take_turns_at_a_full_window() {
    let cluster = cluster(5, 32 << 20);
    [2, 3].iter().for_each(|node| cluster.nodes[node].disk_delay.set(ms(5)));
    (0..4).for_each(|number| propose(&cluster, partition(number), 100));
    cluster.run_for(ms(20));
    propose(&cluster, partition(4), 1);
    cluster.run_until("the quiet group commits", |it| replica(it, 1, partition(4)).end_offset() == Offset(1));
    assert!((0..4).all(|number| replica(&cluster, 1, partition(number)).end_offset() < Offset(30)));
}

#[test]
fn metadata_does_not_wait_for_the_credit_that_events_hold() {
    let mut cluster = cluster(3, 32 << 20);
    cluster.compact = true;
    cluster.found(partition(9), &[1, 2, 3]);
    cluster.run_for(ms(500));
    [2, 3].iter().for_each(|node| cluster.nodes[node].disk_delay.set(ms(1000)));
    (0..3).for_each(|number| propose(&cluster, partition(number), 20));
    cluster.run_for(ms(20));
    let before = replica(&cluster, 2, partition(9)).status().last_index;
    propose(&cluster, partition(9), 1);
    cluster.run_for(ms(20));
    assert_eq!(replica(&cluster, 2, partition(9)).status().last_index, before + 1);
}

#[test]
fn window_that_a_hung_disk_holds_is_written_off_for_other_groups_but_only_a_few_times() {
    let cluster = cluster(40, 32 << 20);
    cluster.nodes[&3].disk_delay.set(ms(20_000));
    (0..39).for_each(|number| propose(&cluster, partition(number), 10 * u64::from(number < 3)));
    cluster.run_for(ms(100));
    let last_index = || replica(&cluster, 3, partition(39)).status().last_index;
    let before = last_index();
    propose(&cluster, partition(39), 1);
    let waited = cluster.run_until("the follower is sent it", |_| last_index() > before);
    assert!((ms(1000)..ms(2000)).contains(&waited), "{waited:?}");
    (3..39).for_each(|number| propose(&cluster, partition(number), 4));
    cluster.run_for(ms(15_000));
    assert!(cluster.stats(1).flying_bytes <= 5 * WINDOW_BYTES, "{:?}", cluster.stats(1));
}

#[test]
fn credit_that_was_spent_on_lost_messages_comes_back() {
    let cluster = cluster(3, 32 << 20);
    cluster.network.cut.borrow_mut().insert((1, 3));
    (0..3).for_each(|number| propose(&cluster, partition(number), 20));
    cluster.run_for(ms(60));
    cluster.heal();
    assert!(cluster.run_until("the follower has all", |it| holds(it, 3, 20)) < ms(500));
    cluster.run_until("all credit is back", |it| it.stats(1).flying_bytes == 0);
}
