//! The work of a change does not grow with the partitions that it leaves alone.

use std::time::Duration;

use serde_json::{Value, json};
use weirline_sim::World;

fn put_topic(world: &World, name: String, settings: Value) {
    let request = serde_json::from_value(settings).unwrap();
    world
        .call(1, 0, async move |broker, context| broker.topics().put(&context, &name, request).await.map(drop))
        .unwrap();
}

/// Of every node's copy of the control state.
fn visits(world: &World) -> u64 {
    world.nodes().iter().map(|node| node.broker(0).unwrap().inspect().metadata().topics.visits()).sum()
}

fn settle(world: &World) {
    let broker = world.node(1).broker(0).unwrap();
    world.wait_for("every replica to begin", || broker.inspect().metadata().topics.are_settled());
}

/// The median, which leaves out the chores that go over all replicas every few seconds.
fn visits_for_a_topic(world: &World, prefix: &str) -> u64 {
    let create = |number| {
        let before = visits(world);
        put_topic(world, format!("{prefix}{number}"), json!({"partitions": 6}));
        visits(world) - before
    };
    let mut counts: Vec<u64> = (0..15).map(create).collect();
    counts.sort_unstable();
    counts[counts.len() / 2]
}

#[test]
fn new_topic_beside_3000_partitions_is_no_more_work_than_the_first() {
    let world = World::builder(1).nodes(3).start();
    let alone = visits_for_a_topic(&world, "first");
    for number in 0..10 {
        put_topic(&world, format!("large{number}"), json!({"partitions": 300, "replicas": 1}));
    }
    settle(&world);
    world.run_for(Duration::from_secs(1));
    let beside = visits_for_a_topic(&world, "later");
    println!("{alone} visits alone, {beside} beside 3,000 partitions");
    assert!(beside < alone * 5 / 4, "{alone} visits alone, and {beside} beside 3,000 partitions");
}
