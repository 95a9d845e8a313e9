//! Topics that are given more partitions while they are in use.

mod consuming;
mod placing;
mod producing;

use serde_json::json;
use weirline_record::{Event, EventBuilder, Limits, partition_for_key};
use weirline_sim::World;

use crate::engine::calls::put_topic;

#[track_caller]
fn grow(world: &World, node: u32, partitions: u32) {
    assert_eq!(put_topic(world, node, json!({"partitions": partitions})).unwrap().partitions, partitions);
}

fn keyed(id: u32, key: &str) -> Event {
    EventBuilder::new(&id.to_string(), "/test", "test")
        .attribute("partitionkey", key)
        .build(&Limits::default())
        .unwrap()
}

/// A key that has each of these partitions when the topic has the count beside it.
fn key_in(homes: &[(u32, u32)]) -> String {
    let fits = |key: &String| homes.iter().all(|&(partition, count)| partition_for_key(key, count).0 == partition);
    (0..1000).map(|number| format!("key-{number}")).find(fits).unwrap()
}
