//! A dedup window with far more events than fit in memory.

use std::ops::Range;
use std::path::PathBuf;
use std::time::Duration;

use futures_util::future::join_all;
use serde_json::{Value, json};
use weirline_broker::{Action, Code, Dedup, PublishOutcome};
use weirline_record::{BatchBuilder, Event, NodeId, Offset, PartitionId, ProducerId};
use weirline_sim::World;

use super::calls::*;

const HOUR_MS: u64 = 3_600_000;

/// One partition with a window of an hour, which keeps 8 ids in memory.
fn world(nodes: u32, more: Value) -> World {
    let tiny = World::builder(1).nodes(nodes).settings(|settings| {
        (settings.storage.segment_bytes, settings.storage.dedup_events) = (32 << 10, 8);
        settings.raft.reserve_bytes = 8 << 20;
    });
    let (world, mut topic) = (tiny.start(), json!({"partitions": 1, "dedup_window_ms": HOUR_MS}));
    topic.as_object_mut().unwrap().extend(more.as_object().cloned().unwrap());
    put_topic(&world, 1, topic).unwrap();
    world
}

fn events(numbers: Range<u64>) -> Vec<Event> {
    numbers.map(|number| event(&number.to_string())).collect()
}

/// Each event gets its number as its offset.
#[track_caller]
fn store(world: &World, node: u32, numbers: Range<u64>) {
    for first in numbers.step_by(10) {
        let stored = publish(world, node, events(first..first + 10)).unwrap();
        assert!(stored.iter().map(|it| (it.offset.0, it.duplicate)).eq((first..first + 10).map(|n| (n, false))));
    }
}

#[track_caller]
fn assert_known(world: &World, node: u32, numbers: Range<u64>) {
    let answers: Vec<_> =
        publish(world, node, events(numbers.clone())).unwrap().iter().map(|it| (it.offset.0, it.duplicate)).collect();
    assert_eq!(answers, numbers.map(|number| (number, true)).collect::<Vec<_>>());
}

fn index_files(world: &World, node: u32) -> Vec<(PathBuf, u64)> {
    let mut files = world.node(node).disk().files();
    files.retain(|(path, _)| {
        path.to_string_lossy().contains("partitions/2-0-") && path.to_string_lossy().contains(".dedup")
    });
    files
}

fn metric(world: &World, node: u32, name: &str) -> u64 {
    let text = world.call(node, 0, async |broker, context| broker.metrics().scrape(&context).await.unwrap());
    text.lines().find_map(|line| line.strip_prefix(&format!("weirline_{name} "))?.parse().ok()).unwrap()
}

fn await_deletion(world: &World, node: u32, end: u64) {
    eventually(world, "retention", || topic(world, node).partition_states[0].start_offset == Some(Offset(end)));
    world.run_for(Duration::from_secs(2));
}

/// Flips a bit in the last page of each file, which shows only when it is read.
fn damage_index(world: &World, node: u32) {
    for (path, bytes) in index_files(world, node) {
        assert!(world.node(node).disk().flip_bit(&path, bytes - 100, 0));
    }
}

#[test]
fn window_holds_far_more_than_its_memory_through_a_crash_and_a_clean_stop() {
    let world = world(1, json!({}));
    store(&world, 1, 0..1_000);
    assert_known(&world, 1, 0..1_000);
    assert!((1..=12).contains(&index_files(&world, 1).len()), "{:?}", index_files(&world, 1));
    assert!(metric(&world, 1, "dedup_memory_bytes") < 5_000);
    world.restart(1);
    assert_known(&world, 1, 0..1_000);
    world.stop(1);
    world.restart(1);
    assert_known(&world, 1, 0..1_000);
    store(&world, 1, 1_000..1_010);
}

#[test]
fn crash_in_any_disk_operation_loses_no_id() {
    let world = world(1, json!({"retention_ms": 500}));
    for round in 0..40 {
        world.node(1).crash_in_disk_operation(round as u32 + 1);
        let ids = events(round * 10..round * 10 + 10);
        let _ = world
            .finish(world.spawn_on(1, 0, async |broker, context| broker.publisher().publish(&context, "t", ids).await));
        world.run_for(Duration::from_millis(200));
        world.node(1).defuse();
        world.restart(1);
        publish(&world, 1, events(round * 10..round * 10 + 10)).unwrap();
    }
    assert_known(&world, 1, 0..400);
}

#[test]
fn new_leader_knows_what_committed_and_nothing_that_was_truncated() {
    let world = world(3, json!({}));
    store(&world, 1, 0..200);
    let old = leader(&world, 1);
    let other = old % 3 + 1;
    world.split(&[old]);
    assert_eq!(publish(&world, old, events(210..220)).unwrap_err().outcome, PublishOutcome::Unknown);
    assert_known(&world, other, 0..200);
    store(&world, other, 200..210);
    world.heal();
    eventually(&world, "the first leader to return", || leader(&world, other) == old);
    store(&world, old, 210..220);
    assert_known(&world, old, 0..220);
}

#[test]
fn replica_that_moves_takes_along_the_ids_of_deleted_events() {
    let world = world(3, json!({"replicas": 1, "retention_ms": 500}));
    store(&world, 1, 0..300);
    publish(&world, 1, events(300..303)).unwrap();
    await_deletion(&world, 1, 303);
    let old = leader(&world, 1);
    let other = old % 3 + 1;
    world.add_node().start();
    world.wait_until_ready();
    world.call(other, 0, async move |broker, context| {
        broker.cluster().remove(&context, NodeId(old)).await.map(drop).unwrap()
    });
    eventually(&world, "the node to leave", || !world.node(old).is_up());
    assert_known(&world, other, 0..303);
}

#[test]
fn damaged_files_are_rebuilt_from_the_log_before_any_answer() {
    let world = world(1, json!({}));
    store(&world, 1, 0..300);
    world.run_for(Duration::from_secs(1));
    damage_index(&world, 1);
    assert_known(&world, 1, 0..300);
    assert!(metric(&world, 1, "dedup_discarded_files_total") > 0);
    world.run_for(Duration::from_secs(1));
    world.node(1).crash();
    index_files(&world, 1).iter().for_each(|(path, _)| assert!(world.node(1).disk().flip_bit(path, 8, 1)));
    world.restart(1);
    assert_known(&world, 1, 0..300);
    assert_eq!(metric(&world, 1, "dedup_forgotten_early_total"), 0);
}

#[test]
fn damaged_ids_of_deleted_events_are_copied_from_a_replica() {
    let world = world(3, json!({"retention_ms": 500}));
    // Enough for a file that is sent in several pieces.
    (0..4).for_each(|part| drop(publish(&world, 1, events(part * 1_500..(part + 1) * 1_500)).unwrap()));
    await_deletion(&world, 1, 6_000);
    let leader = leader(&world, 1);
    for (path, _) in index_files(&world, leader) {
        let pages = world.node(leader).disk().content(&path).unwrap().len() as u64 / 4096;
        (0..pages).for_each(|page| assert!(world.node(leader).disk().flip_bit(&path, page * 4096 + 50, 0)));
    }
    assert_known(&world, 1, 0..6_000);
    assert_eq!(metric(&world, leader, "dedup_rebuilt_events_total"), 6_000);
}

#[test]
fn ids_without_any_copy_are_counted_and_publishing_goes_on() {
    let world = world(1, json!({"retention_ms": 500}));
    store(&world, 1, 0..10);
    await_deletion(&world, 1, 10);
    damage_index(&world, 1);
    assert!(publish(&world, 1, events(0..10)).unwrap().iter().all(|stored| !stored.duplicate));
    assert_eq!(metric(&world, 1, "dedup_forgotten_early_total"), 10);
}

#[test]
fn publishes_wait_for_a_silent_replica_that_may_have_the_ids_but_not_for_ever() {
    let world = world(3, json!({"retention_ms": 500}));
    store(&world, 1, 0..10);
    await_deletion(&world, 1, 10);
    let a = leader(&world, 1);
    let (b, c) = (a % 3 + 1, (a + 1) % 3 + 1);
    world.node(c).crash();
    [a, b].into_iter().for_each(|node| damage_index(&world, node));
    let problem = send(&world, a, 0, &["3"]).unwrap_err();
    assert!(problem.detail.contains("rebuilding its dedup index") && !problem.outcome_unknown(), "{problem}");
    eventually(&world, "the leader to go on", || publish(&world, a, events(10..11)).is_ok());
    world.restart(c);
    eventually(&world, "the ids to come back", || metric(&world, a, "dedup_rebuilt_events_total") == 10);
    assert_known(&world, a, 0..11);
}

#[test]
fn batches_keep_their_order_behind_one_that_reads_the_disk_and_a_retry_gets_the_same_answer() {
    let world = world(1, json!({}));
    store(&world, 1, 0..100);
    world.node(1).set_disk_latency(Duration::from_millis(20));
    let send_all = || {
        world.call(1, 0, async |broker, context| {
            let route = broker.publisher().route(&context, "t", Action::Publish).await.unwrap();
            let sent = [["3", "a"], ["b", "c"], ["a", "d"]].into_iter().zip(0..).map(|(ids, sequence)| {
                let mut batch = BatchBuilder::new();
                ids.iter().for_each(|id| batch.push(event(id).view()));
                broker.publisher().publish_batch(
                    &context,
                    route.id,
                    PartitionId(0),
                    batch.finish(ProducerId(9), sequence).into_bytes(),
                )
            });
            let answers = join_all(sent.collect::<Vec<_>>()).await.into_iter().map(Result::unwrap);
            answers.flat_map(|it| [it.position(0), it.position(1)]).map(|(at, known)| (at.0, known)).collect::<Vec<_>>()
        })
    };
    let expected = [(3, true), (100, false), (101, false), (102, false), (100, true), (103, false)];
    assert_eq!(send_all(), expected);
    store(&world, 1, 104..204);
    assert_eq!(send_all(), expected);
}

#[test]
fn contents_of_one_id_are_told_apart_in_the_files() {
    let world = world(1, json!({}));
    let by_content = |bytes: usize| {
        let events = vec![sized_event("same", bytes)];
        let stored = world.call(1, 0, async |broker, context| {
            broker.publisher().publish_with(&context, "t", events, Dedup::Content).await
        });
        stored.map(|stored| (stored[0].offset.0, stored[0].duplicate)).unwrap()
    };
    assert_eq!([1, 2].map(by_content), [(0, false), (1, false)]);
    store(&world, 1, 2..102);
    assert_eq!([2, 1, 3].map(by_content), [(1, true), (0, true), (102, false)]);
}

#[test]
fn full_disk_refuses_publishes_and_forgets_nothing() {
    let world = world(1, json!({}));
    store(&world, 1, 0..50);
    world.run_for(Duration::from_secs(1));
    let disk = world.node(1).disk();
    disk.set_capacity(Some(disk.used_bytes() + (4 << 20)));
    damage_index(&world, 1);
    assert_eq!(publish(&world, 1, events(0..50)).unwrap_err().problem.code, Code::DiskFull);
    disk.set_capacity(None);
    eventually(&world, "room", || publish(&world, 1, events(50..60)).is_ok());
    assert_known(&world, 1, 0..60);
}

#[test]
fn files_go_with_their_time_their_window_and_their_topic() {
    let world = world(1, json!({}));
    let await_no_files = || eventually(&world, "the files to go", || index_files(&world, 1).is_empty());
    store(&world, 1, 0..100);
    world.node(1).step_wall_clock(HOUR_MS as i64 + 1);
    assert!(publish(&world, 1, events(0..3)).unwrap().iter().all(|stored| !stored.duplicate));
    await_no_files();
    world.restart(1);
    store(&world, 1, 103..203);
    assert_eq!(metric(&world, 1, "dedup_forgotten_early_total"), 0);
    world.node(1).step_wall_clock(2 * HOUR_MS as i64 + 1_000);
    await_no_files();

    store(&world, 1, 203..303);
    put_topic(&world, 1, json!({"dedup_window_ms": 0})).unwrap();
    store(&world, 1, 303..403);
    await_no_files();
    assert_eq!(metric(&world, 1, "dedup_memory_bytes"), 0);

    put_topic(&world, 1, json!({"dedup_window_ms": HOUR_MS})).unwrap();
    store(&world, 1, 403..503);
    assert_known(&world, 1, 403..503);
    world.call(1, 0, async |broker, context| broker.topics().delete(&context, "t").await.map(drop).unwrap());
    eventually(&world, "the replica to go", || bytes_in(&world, 1, "partitions/2-0-") == 0);
}
