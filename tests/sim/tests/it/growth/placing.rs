//! New replicas go where there is room.

use std::time::Duration;

use serde_json::json;
use weirline_record::NodeId;
use weirline_sim::World;

use super::grow;
use crate::engine::calls::{eventually, put_topic, topic};

#[test]
fn node_that_is_short_of_space_gets_no_new_replica_until_it_has_room_again() {
    let world = World::builder(1).nodes(4).start();
    let disk = world.node(2).disk();
    disk.set_capacity(Some(disk.used_bytes() + (8 << 30)));
    world.run_for(Duration::from_secs(5));
    let held = || topic(&world, 1).partition_states.iter().filter(|it| it.replicas.contains(&NodeId(2))).count();
    put_topic(&world, 1, json!({"partitions": 4})).unwrap();
    grow(&world, 1, 8);
    world.run_for(Duration::from_secs(20));
    assert_eq!(held(), 0);
    assert!(topic(&world, 1).partition_states.iter().all(|partition| partition.replicas.len() == 3));
    disk.set_capacity(None);
    eventually(&world, "the node to get its share", || held() >= 5);
}
