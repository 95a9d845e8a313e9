//! Nodes that may open few files.

use serde_json::json;
use weirline_sim::World;

use super::calls::*;

/// Enough for 26 replicas on a node of one core.
const FEW: Option<u64> = Some(100);

#[test]
fn more_partitions_or_replicas_than_the_descriptors_allow_are_refused() {
    let world = World::builder(1).nodes(3).settings(|settings| settings.descriptors = FEW).start();
    let refusal = put_topic(&world, 1, json!({"partitions": 30})).unwrap_err();
    assert!(refusal.detail.contains("may open 100 file descriptors, and 33 partition replicas need 114"), "{refusal}");
    put_topic(&world, 1, json!({"partitions": 30, "replicas": 1})).unwrap();
    assert!(put_topic(&world, 1, json!({"replicas": 3})).unwrap_err().detail.contains("file descriptors"));
    assert_eq!(put_topic(&world, 1, json!({"replicas": 2})).unwrap().replicas, 2);
}

#[test]
fn balancing_gives_a_node_no_more_replicas_than_it_can_open() {
    let world = World::builder(2).start();
    put_topic(&world, 1, json!({"partitions": 20, "replicas": 1})).unwrap();
    let small = world.add_node();
    small.configure(|settings| settings.descriptors = Some(60));
    small.start();
    world.wait_until_ready();
    eventually(&world, "the moves to end", || health(&world, 1).healthy);
    assert_eq!(status(&world, 1).nodes[1].replicas, 5);
}

#[test]
fn limit_that_was_lowered_below_the_need_is_in_the_health() {
    let world = World::builder(3).start();
    put_topic(&world, 1, json!({"partitions": 30})).unwrap();
    world.node(1).configure(|settings| settings.descriptors = FEW);
    world.restart(1);
    assert!(health(&world, 1).causes.iter().any(|cause| cause.starts_with("node 1 may open 100 file descriptors")));
}
