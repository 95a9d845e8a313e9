//! What a growth means for publishes: repeats, the dedup window, retention, and nodes that are down or behind.

use std::time::Duration;

use serde_json::{Value, json};
use weirline_broker::planted_in_growth::{FORGET_EARLIER_PARTITIONS, TAKE_MISROUTED_BATCHES};
use weirline_broker::{Action, Appended, Code, Dedup, Numbered, Problem, Stored};
use weirline_record::{BatchBuilder, Event, Offset, PartitionId, ProducerId};
use weirline_sim::World;

use super::{grow, key_in, keyed};
use crate::engine::calls::*;

fn start(nodes: u32, settings: Value) -> World {
    let world = World::builder(nodes.into()).nodes(nodes).start();
    put_topic(&world, 1, settings).unwrap();
    world
}

/// Some with keys, and some without.
fn mixed(count: u32) -> Vec<Event> {
    (0..count).map(|id| if id % 3 == 0 { event(&id.to_string()) } else { keyed(id, &id.to_string()) }).collect()
}

fn places(stored: &[Stored]) -> Vec<(PartitionId, Offset)> {
    stored.iter().map(|stored| (stored.partition, stored.offset)).collect()
}

/// As a producer that knows of one partition.
fn send_batch(world: &World, node: u32, sequence: u64, events: &[Event]) -> Result<Appended, Problem> {
    let mut builder = BatchBuilder::new();
    events.iter().for_each(|event| builder.push(event.view()));
    let batch = builder.finish(ProducerId(9), sequence).into_bytes();
    world.call(node, 0, async |broker, context| {
        let route = broker.publisher().route(&context, "t", Action::Publish).await?;
        broker.publisher().publish_batch(&context, route.id, PartitionId(0), batch).await
    })
}

fn send_numbered(world: &World, node: u32, sequence: u64, events: Vec<Event>) -> Vec<(PartitionId, Offset)> {
    let stored = world.call(node, 0, async move |broker, context| {
        let numbered = Numbered::new("billing", sequence).ok();
        broker.publisher().publish_numbered(&context, "t", events, Dedup::Identity, numbered).await
    });
    places(&stored.unwrap())
}

#[test]
fn producer_with_the_old_count_is_refused_whole_and_its_repeat_is_answered_as_stored() {
    let world = start(3, json!({"partitions": 1}));
    let (stays, moves) = (key_in(&[(0, 2)]), key_in(&[(1, 2)]));
    let (first, second) = ([keyed(0, &stays), keyed(1, &moves)], [keyed(2, &stays), keyed(3, &moves)]);
    let old_leader = leader(&world, 1);
    send_batch(&world, old_leader, 0, &first).unwrap();
    grow(&world, 1, 2);
    let check = |node: u32| {
        assert_eq!(send_batch(&world, node, 0, &first).unwrap().offset, Offset(0));
        let refusal = send_batch(&world, node, 1, &second).unwrap_err();
        assert_eq!((refusal.code, refusal.event_index, refusal.outcome_unknown()), (Code::Misrouted, None, false));
        assert!(refusal.detail.contains("now has 2 partitions"), "{refusal}");
        assert_eq!(stored_ids(&world, node), ["0", "1"]);
    };
    check(old_leader);
    world.node(old_leader).crash();
    world.run_for(Duration::from_secs(10));
    let new_leader = leader(&world, old_leader % 3 + 1);
    check(new_leader);

    TAKE_MISROUTED_BATCHES.set(true);
    let with_bug = send_batch(&world, new_leader, 1, &second);
    TAKE_MISROUTED_BATCHES.set(false);
    assert_eq!(with_bug.unwrap().offset, Offset(2));
}

#[test]
fn dedup_window_knows_the_events_of_earlier_partitions() {
    let world = start(3, json!({"partitions": 2, "dedup_window_ms": 600_000}));
    let first = publish(&world, 1, mixed(30)).unwrap();
    for (node, partitions) in [(2, 3), (3, 7)] {
        grow(&world, 1, partitions);
        world.restart(node);
        let again = publish(&world, node, mixed(30)).unwrap();
        assert_eq!((places(&again), again.iter().all(|it| it.duplicate)), (places(&first), true));
    }
    assert_eq!(stored_ids(&world, 1).len(), 30);

    FORGET_EARLIER_PARTITIONS.set(true);
    let with_bug = publish(&world, 1, mixed(30));
    FORGET_EARLIER_PARTITIONS.set(false);
    assert!(with_bug.unwrap().iter().any(|it| !it.duplicate));
}

#[test]
fn publish_waits_for_the_partition_that_may_have_its_id_until_the_window_has_passed_the_growth() {
    let world = start(3, json!({"partitions": 1, "replicas": 1, "dedup_window_ms": 60_000}));
    grow(&world, 1, 2);
    let [old, new] = [0, 1].map(|partition| topic(&world, 1).partition_states[partition].replicas[0].0);
    assert_ne!(old, new);
    world.node(old).crash();
    world.run_for(Duration::from_secs(5));
    let moved = || vec![keyed(0, &key_in(&[(1, 2)]))];
    let failure = publish(&world, new, moved()).unwrap_err();
    assert_eq!(failure.problem.code, Code::Unavailable, "{}", failure.problem);
    world.run_for(Duration::from_secs(60));
    assert_eq!(places(&publish(&world, new, moved()).unwrap()), [(PartitionId(1), Offset(0))]);
}

#[test]
fn numbered_request_is_stored_once_whatever_changes_between_its_tries() {
    let world = start(3, json!({"partitions": 2}));
    let request = |sequence: usize| mixed(100).split_off(sequence * 20).into_iter().take(20).collect();
    let changes = [json!({"partitions": 3}), json!({"key_hash": "murmur2"}), json!({"partitions": 8})];
    let mut answers = Vec::new();
    for (sequence, change) in changes.into_iter().enumerate() {
        answers.push(send_numbered(&world, 1, sequence as u64, request(sequence)));
        put_topic(&world, 1, change).unwrap();
        for (earlier, answer) in answers.iter().enumerate() {
            assert_eq!(send_numbered(&world, 2, earlier as u64, request(earlier)), *answer, "{earlier} at {sequence}");
        }
    }
    assert_eq!(stored_ids(&world, 3).len(), 60);
}

#[test]
fn publishes_during_growths_all_succeed_once() {
    let world = World::builder(4).nodes(3).cores(2).start();
    put_topic(&world, 1, json!({"partitions": 1})).unwrap();
    let producers = [(1, 1), (2, 0), (3, 1)].map(|(node, core)| {
        world.spawn_on(node, core, async move |broker, context| {
            for id in (node * 1000..).take(150) {
                let events = vec![keyed(id, &id.to_string())];
                broker.publisher().publish(&context, "t", events).await.unwrap();
            }
        })
    });
    [2, 5, 6].into_iter().for_each(|partitions| grow(&world, 2, partitions));
    producers.into_iter().for_each(|producer| world.finish(producer).unwrap());
    let mut ids = stored_ids(&world, 1);
    assert_eq!(ids.len(), 450);
    ids.sort();
    ids.dedup();
    assert_eq!(ids.len(), 450);
    let ends = &topic(&world, 1).growths[0].ends;
    assert!(ends[0] < Offset(450), "the producers had finished");
}

#[test]
fn growth_is_refused_while_a_partition_has_no_leader_and_the_others_go_on() {
    let world = start(3, json!({"partitions": 2, "replicas": 1}));
    let [up, down] = [0, 1].map(|partition| topic(&world, 1).partition_states[partition].replicas[0].0);
    world.node(down).crash();
    let refusal = put_topic(&world, up, json!({"partitions": 4})).unwrap_err();
    assert_eq!(refusal.code, Code::Unavailable, "{refusal}");
    publish(&world, up, vec![keyed(0, &key_in(&[(0, 2)]))]).unwrap();
    world.restart(down);
    assert_eq!(topic(&world, up).partitions, 2);
    grow(&world, up, 4);
}

#[test]
fn growth_that_loses_a_leader_midway_is_dropped_and_publishes_go_on() {
    let world = start(3, json!({"partitions": 2, "replicas": 1}));
    let [up, down] = [0, 1].map(|partition| topic(&world, 1).partition_states[partition].replicas[0].0);
    let request = serde_json::from_value(json!({"partitions": 4})).unwrap();
    let put =
        world.spawn_on(up, 0, async |broker, context| broker.topics().put(&context, "t", request).await.map(drop));
    let is_growing =
        |node| world.node(node).broker(0).unwrap().inspect().metadata().topics.all_growing().next().is_some();
    world.wait_for("the growth to begin", || (1..=3).any(is_growing));
    world.node(down).crash();
    assert_eq!(world.finish(put).unwrap().unwrap_err().code, Code::Unavailable);
    eventually(&world, "the growth to be dropped", || !is_growing(up));
    publish(&world, up, vec![keyed(0, &key_in(&[(0, 2), (2, 4)]))]).unwrap();
    world.restart(down);
    grow(&world, up, 3);
    assert_eq!(topic(&world, up).growths[0].ends, [Offset(1), Offset(0)]);
}

#[test]
fn more_partitions_delete_nothing_of_a_topic_at_its_size_limit() {
    let world = start(1, json!({"partitions": 1, "retention_bytes": 4 << 20}));
    (0..30).for_each(|id| drop(publish(&world, 1, vec![sized_event(&id.to_string(), 100_000)]).unwrap()));
    grow(&world, 1, 8);
    world.run_for(Duration::from_secs(30));
    assert_eq!(topic(&world, 1).partition_states[0].start_offset, Some(Offset(0)));
}
