//! Nodes of different releases in one cluster. A release is played by the range of versions that a node declares.

use std::time::Duration;

use serde_json::json;
use weirline_broker::Versions;
use weirline_sim::World;

use super::calls::*;

fn install(world: &World, node: u32, oldest: u8, newest: u8) {
    world.stop(node);
    world.node(node).configure(|settings| settings.format_versions = Versions { oldest, newest });
    world.node(node).start();
}

fn refusal_of(world: &World, node: u32) -> String {
    world.wait_for("a node to give up", || !world.node(node).is_up());
    format!("{:?}", world.node(node).exit())
}

#[test]
fn the_format_version_rises_only_with_the_last_node_and_until_then_a_node_can_go_back() {
    let world = World::builder(1).nodes(3).start();
    put_topic(&world, 1, json!({"partitions": 3})).unwrap();
    for (step, (node, newest)) in [(1, 3), (2, 3), (1, 2), (3, 3), (1, 4)].into_iter().enumerate() {
        assert_eq!(status(&world, 2).format_version, 2);
        install(&world, node, 2, newest);
        world.wait_until_ready();
        world.run_for(Duration::from_secs(3));
        publish(&world, node, vec![sized_event(&step.to_string(), 10)]).unwrap();
    }
    assert_eq!((status(&world, 2).format_version, stored_ids(&world, 3).len()), (3, 5));

    install(&world, 3, 2, 2);
    let refusal = refusal_of(&world, 3);
    assert!(refusal.contains("uses format version 3, and node 3 handles version 2; upgrade that node"), "{refusal}");
}

#[test]
fn a_member_that_is_down_holds_the_format_version_back() {
    let world = World::builder(2).nodes(3).start();
    for node in [1, 2] {
        install(&world, node, 2, 3);
        world.wait_until_ready();
    }
    world.stop(3);
    world.run_for(Duration::from_secs(10));
    assert_eq!(status(&world, 1).format_version, 2);
}

#[test]
fn a_release_that_has_dropped_the_agreed_version_cannot_join() {
    let world = World::builder(3).nodes(3).start();
    let newcomer = world.add_node();
    newcomer.configure(|settings| settings.format_versions = Versions { oldest: 3, newest: 4 });
    newcomer.start();
    assert!(refusal_of(&world, 4).contains("handles versions 3 to 4; first upgrade every node"));
    assert_eq!(status(&world, 1).nodes.len(), 3);
}
