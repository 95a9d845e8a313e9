//! Idempotence, the dedup window, and what a topic refuses.

use std::time::Duration;

use serde_json::json;
use weirline_broker::{Action, Broker, Code, PublishOutcome};
use weirline_record::{
    BatchBuilder, EventBuilder, Limits, Offset, PartitionId, ProducerId, first_sequence, partition_for_key,
    suggested_start,
};
use weirline_sim::World;
use weirline_sim::world::FIRST_WALL_MS;

use super::calls::*;

fn world(nodes: u32, topic: serde_json::Value) -> World {
    let world = World::builder(1).nodes(nodes).settings(|settings| settings.storage.segment_bytes = 32 << 10).start();
    put_topic(&world, 1, topic).unwrap();
    world
}

#[test]
fn retried_batch_is_answered_with_its_first_position_after_seals_and_a_crash() {
    let world = world(1, json!({"partitions": 1}));
    assert_eq!(send(&world, 1, 0, &["a", "b"]).unwrap().offset, Offset(0));
    assert_eq!(send(&world, 1, 1, &["c"]).unwrap().offset, Offset(2));
    (0..20).for_each(|n| drop(publish(&world, 1, vec![sized_event(&n.to_string(), 8000)]).unwrap()));
    world.restart(1);
    assert_eq!(leader(&world, 1), 1);
    assert_eq!(send(&world, 1, 0, &["a", "b"]).unwrap().offset, Offset(0));
    assert_eq!(send(&world, 1, 1, &["c"]).unwrap().offset, Offset(2));
    assert_eq!(send(&world, 1, 2, &["d"]).unwrap().offset, Offset(23));
}

#[test]
fn batch_that_skips_a_sequence_is_rejected() {
    let world = world(1, json!({"partitions": 1}));
    assert_eq!(send(&world, 1, 1, &["b"]).unwrap_err().code, Code::UnknownProducer);
    send(&world, 1, 0, &["a"]).unwrap();
    let problem = send(&world, 1, 2, &["c"]).unwrap_err();
    assert_eq!((problem.code, problem.outcome_unknown()), (Code::OutOfSequence, false));
    assert_eq!(stored_ids(&world, 1), ["a"]);
}

#[test]
fn retry_from_before_what_is_remembered_is_not_called_rejected() {
    let world = world(1, json!({"partitions": 1}));
    (0..33).for_each(|sequence| drop(send(&world, 1, sequence, &["a"]).unwrap()));
    assert!(send(&world, 1, 0, &["a"]).unwrap_err().outcome_unknown());
}

fn world_that_remembers_one_producer(nodes: u32) -> World {
    let builder = World::builder(1).nodes(nodes);
    let world = builder.settings(|it| (it.storage.producers, it.storage.segment_bytes) = (1, 32 << 10)).start();
    put_topic(&world, 1, json!({"partitions": 1})).unwrap();
    world
}

#[test]
fn first_batch_of_a_forgotten_producer_is_not_stored_again_also_after_seals_and_a_crash() {
    let (world, start) = (world_that_remembers_one_producer(1), first_sequence(FIRST_WALL_MS));
    send(&world, 1, start, &["a"]).unwrap();
    (0..20).for_each(|n| drop(publish(&world, 1, vec![sized_event(&n.to_string(), 8000)]).unwrap()));
    assert_eq!(send(&world, 1, start, &["a"]).unwrap_err().code, Code::UnknownProducer);
    world.restart(1);
    assert_eq!(leader(&world, 1), 1);
    let refusal = send(&world, 1, start, &["a"]).unwrap_err();
    assert_eq!(refusal.code, Code::UnknownProducer);
    assert_eq!(send(&world, 1, suggested_start(&refusal.detail), &["b"]).unwrap().offset, Offset(21));
}

#[test]
fn first_batch_of_a_displaced_producer_that_counts_from_0_is_answered_also_after_seals_and_a_crash() {
    let world = world_that_remembers_one_producer(1);
    send(&world, 1, 0, &["a"]).unwrap();
    (0..20).for_each(|n| drop(publish(&world, 1, vec![sized_event(&n.to_string(), 8000)]).unwrap()));
    world.restart(1);
    assert_eq!(leader(&world, 1), 1);
    assert_eq!(send(&world, 1, 0, &["a"]).unwrap().offset, Offset(0));
    assert_eq!(send(&world, 1, 1, &["b"]).unwrap().offset, Offset(21));
}

#[test]
fn request_whose_answer_is_lost_while_its_producer_is_forgotten_is_stored_once_and_called_unknown() {
    let world = world_that_remembers_one_producer(3);
    let leader = leader(&world, 1);
    let other = leader % 3 + 1;
    world.cut(leader, other);
    let request = world
        .spawn_on(other, 0, async |broker, context| broker.publisher().publish(&context, "t", vec![event("a")]).await);
    world.run_for(Duration::from_millis(50));
    publish(&world, leader, vec![event("b")]).unwrap();
    world.heal();
    let answer = world.finish(request).unwrap();
    assert_eq!(stored_ids(&world, leader), ["a", "b"]);
    assert_eq!(answer.unwrap_err().outcome, PublishOutcome::Unknown);
}

#[test]
fn node_whose_clock_is_far_from_the_leaders_publishes_all_the_same() {
    for by_ms in [-86_400_000, 86_400_000] {
        let world = world_that_remembers_one_producer(3);
        let leader = leader(&world, 1);
        let (second, third) = (leader % 3 + 1, (leader + 1) % 3 + 1);
        world.node(third).step_wall_clock(by_ms);
        for node in [leader, second, third, leader, third] {
            publish(&world, node, vec![event("a")]).unwrap();
        }
        assert_eq!(stored_ids(&world, leader).len(), 5);
    }
}

#[test]
fn idempotence_and_dedup_survive_a_change_of_leader() {
    let world = world(3, json!({"partitions": 1, "dedup_window_ms": 600_000}));
    let old = leader(&world, 1);
    send(&world, old, 0, &["a", "b"]).unwrap();
    let first = send(&world, old, 1, &["c", "a", "d", "c"]).unwrap();
    let positions =
        [(2, false), (0, true), (3, false), (2, true)].map(|(offset, duplicate)| (Offset(offset), duplicate));
    assert_eq!(first.positions.as_deref(), Some(&positions[..]));

    world.node(old).crash();
    let other = old % 3 + 1;
    let again = publish(&world, other, vec![event("b")]).unwrap()[0];
    assert_eq!((again.offset, again.duplicate), (Offset(1), true));
    assert_eq!(send(&world, leader(&world, other), 1, &["c", "a", "d", "c"]).unwrap(), first);
    assert_eq!(stored_ids(&world, other), ["a", "b", "c", "d"]);
}

#[test]
fn duplicate_is_known_after_a_restart_and_stored_again_after_the_window() {
    let world = world(1, json!({"dedup_window_ms": 60_000}));
    let first = publish(&world, 1, vec![event("a")]).unwrap()[0];
    world.restart(1);
    let second = publish(&world, 1, vec![event("a")]).unwrap()[0];
    assert_eq!((second.partition, second.offset, second.duplicate), (first.partition, first.offset, true));
    world.node(1).step_wall_clock(60_001);
    assert!(!publish(&world, 1, vec![event("a")]).unwrap()[0].duplicate);
    assert_eq!(stored_ids(&world, 1), ["a", "a"]);
}

#[test]
fn duplicates_that_race_are_stored_once() {
    let world = world(3, json!({"partitions": 1, "dedup_window_ms": 60_000}));
    let race = |node| {
        world.spawn_on(node, 0, async |broker, context| {
            broker.publisher().publish(&context, "t", vec![event("a")]).await
        })
    };
    let answers = [1, 1, 2, 3].map(race).map(|task| world.finish(task).unwrap().unwrap()[0]);
    assert_eq!(answers.iter().filter(|stored| !stored.duplicate).count(), 1);
    assert_eq!(stored_ids(&world, 1), ["a"]);
}

#[test]
fn event_without_a_required_attribute_rejects_the_whole_request() {
    let world = world(1, json!({"partitions": 1, "required_attributes": ["CorrelationId"]}));
    let good = EventBuilder::new("a", "/s", "t").attribute("correlationid", "c").build(&Limits::default()).unwrap();
    let failure = publish(&world, 1, vec![good.clone(), event("b")]).unwrap_err();
    assert_eq!((failure.outcome, failure.problem.event_index), (PublishOutcome::Rejected, Some(1)));
    assert!(failure.problem.detail.contains("\"correlationid\""), "{}", failure.problem);
    assert_eq!(send(&world, 1, 0, &["c"]).unwrap_err().code, Code::InvalidEvent);
    publish(&world, 1, vec![good]).unwrap();
    assert_eq!(stored_ids(&world, 1), ["a"]);
}

#[test]
fn keyed_event_sent_to_another_partition_is_rejected() {
    let world = world(1, json!({"partitions": 2}));
    let mut builder = BatchBuilder::new();
    builder.push(
        EventBuilder::new("a", "/s", "t").attribute("partitionkey", "k").build(&Limits::default()).unwrap().view(),
    );
    let (batch, wrong) = (builder.finish(ProducerId(0), 0).into_bytes(), PartitionId(1 - partition_for_key("k", 2).0));
    let answer = world.call(1, 0, async move |broker, context| {
        let route = broker.publisher().route(&context, "t", Action::Publish).await?;
        broker.publisher().publish_batch(&context, route.id, wrong, batch).await
    });
    assert!(answer.unwrap_err().detail.contains("partitionkey belongs to partition"));
}

#[test]
fn keyless_requests_spread_over_all_partitions() {
    let world = world(1, json!({}));
    (0..64).for_each(|n| drop(publish(&world, 1, vec![event(&n.to_string())]).unwrap()));
    assert!(topic(&world, 1).partition_states.iter().all(|state| (6..=10).contains(&state.end_offset.unwrap().0)));
}

#[test]
fn publish_without_a_majority_is_not_acknowledged() {
    let world = world(3, json!({"partitions": 1}));
    let leader = leader(&world, 1);
    world.split(&[leader]);
    assert_eq!(publish(&world, leader, vec![event("a")]).unwrap_err().outcome, PublishOutcome::Unknown);
    world.heal();
    world.run_for(Duration::from_secs(5));
    assert_eq!(stored_ids(&world, leader), [""; 0]);
}

#[test]
fn topic_made_through_one_node_is_usable_at_once_through_any_core() {
    let world = World::builder(2).nodes(3).cores(2).start();
    put_topic(&world, 1, json!({})).unwrap();
    for (node, core) in [(3, 1), (2, 1), (2, 0)] {
        world.call(node, core, async |broker, context| {
            broker.publisher().publish(&context, "t", vec![event("a")]).await.unwrap()
        });
    }
    assert_eq!(stored_ids(&world, 3).len(), 3);
}

#[test]
fn update_keeps_omitted_settings_and_refuses_fewer_partitions() {
    let world = world(1, json!({"partitions": 2, "retention_bytes": 1 << 30}));
    let updated = put_topic(&world, 1, json!({"retention_ms": null})).unwrap();
    assert_eq!((updated.partitions, updated.retention_ms, updated.retention_bytes), (2, None, Some(1 << 30)));
    assert_eq!(put_topic(&world, 1, json!({"partitions": 1})).unwrap_err().code, Code::Conflict);
    assert!(put_topic(&world, 1, json!({"partitions": 4097})).unwrap_err().detail.contains("limits.partitions"));
    assert_eq!(put_topic(&world, 1, json!({"replicas": 2})).unwrap_err().code, Code::Invalid);
}

#[test]
fn deposed_leader_does_not_pass_its_own_end_for_the_log_s() {
    let world = world(3, json!({"partitions": 1}));
    world.run_for(Duration::from_secs(2));
    let old = leader(&world, 1);
    let other = old % 3 + 1;
    world.node(old).stall(0, weirline_runtime::Queue::Consensus, Duration::from_secs(12));
    world.run_for(Duration::from_secs(4));
    eventually(&world, "a new leader", || publish(&world, other, vec![event("a")]).is_ok());
    let browse =
        async |broker: Broker, context| broker.topics().browse(&context, "t", PartitionId(0), Offset(0), 1).await;
    assert_ne!(world.call(old, 0, browse).map(|page| page.events.len()).ok(), Some(0));
}
