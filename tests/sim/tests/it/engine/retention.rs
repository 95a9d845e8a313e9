//! What goes from the disk, and when.

use std::time::Duration;

use serde_json::json;
use weirline_sim::World;

use super::calls::*;

fn bounds(world: &World, node: u32) -> (u64, u64) {
    let state = &topic(world, node).partition_states[0];
    (state.start_offset.unwrap().0, state.end_offset.unwrap().0)
}

#[test]
fn offsets_go_on_after_everything_has_expired() {
    let world = World::builder(1).nodes(3).start();
    put_topic(&world, 1, json!({"partitions": 1, "retention_ms": 10_000})).unwrap();
    publish(&world, 1, vec![event("a"), event("b")]).unwrap();
    world.run_for(Duration::from_secs(8));
    assert_eq!(bounds(&world, 1), (0, 2));
    eventually(&world, "the events to expire", || bounds(&world, 1) == (2, 2));
    world.nodes().iter().for_each(|node| node.crash());
    world.nodes().iter().for_each(|node| node.start());
    world.wait_until_ready();
    assert_eq!(publish(&world, 2, vec![event("c")]).unwrap()[0].offset.0, 2);
    assert_eq!(stored_ids(&world, 3), ["c"]);
}

#[test]
fn size_limit_bounds_the_disk_on_every_replica() {
    let world = World::builder(2).nodes(3).start();
    put_topic(&world, 1, json!({"partitions": 1, "retention_bytes": 4 << 20})).unwrap();
    (0..200).for_each(|n| drop(publish(&world, 1, vec![sized_event(&n.to_string(), 100_000)]).unwrap()));
    eventually(&world, "the disks to shrink", || {
        (1..=3).all(|node| bytes_in(&world, node, "partitions/2-0-") < 9 << 20)
    });
    let (start, end) = bounds(&world, 1);
    assert!((40..=56).contains(&(end - start)), "{start}..{end}");
}

#[test]
fn follower_that_retention_has_passed_catches_up() {
    let world = World::builder(3).nodes(3).start();
    put_topic(&world, 1, json!({"partitions": 1, "retention_bytes": 100_000})).unwrap();
    let first = leader(&world, 1);
    let (behind, third) = (first % 3 + 1, (first + 1) % 3 + 1);
    world.node(behind).crash();
    (0..60).for_each(|n| drop(publish(&world, first, vec![sized_event(&n.to_string(), 10_000)]).unwrap()));
    eventually(&world, "retention", || bounds(&world, first).0 > 30);
    world.restart(behind);
    eventually(&world, "the follower", || topic(&world, first).partition_states[0].in_step.len() == 3);
    world.node(third).crash();
    assert_eq!(publish(&world, behind, vec![event("last")]).unwrap()[0].offset.0, 60);
}

#[test]
fn deleting_a_topic_frees_its_space_also_on_a_node_that_was_down() {
    let world = World::builder(4).nodes(3).cores(2).start();
    put_topic(&world, 1, json!({})).unwrap();
    publish(&world, 1, vec![event("old")]).unwrap();
    world.stop(3);
    world.call(1, 0, async |broker, context| broker.topics().delete(&context, "t").await.unwrap());
    assert!(bytes_in(&world, 3, "partitions/2-") > 0);
    world.restart(3);
    eventually(&world, "the files to go", || (1..=3).all(|node| bytes_in(&world, node, "partitions/2-") == 0));
    put_topic(&world, 3, json!({})).unwrap();
    assert_eq!(stored_ids(&world, 1), [""; 0]);
}

#[test]
fn metadata_log_stays_small() {
    let world = World::builder(5).settings(|settings| settings.storage.segment_bytes = 64 << 10).start();
    (1..=600)
        .for_each(|window| drop(put_topic(&world, 1, json!({"partitions": 1, "dedup_window_ms": window})).unwrap()));
    eventually(&world, "compaction", || bytes_in(&world, 1, "metadata") < 600 * 4096 / 3);
    world.restart(1);
    assert_eq!(topic(&world, 1).dedup_window_ms, 600);
}
