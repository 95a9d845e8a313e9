//! Forming a cluster, and nodes that come and go.

use std::time::Duration;

use serde_json::json;
use weirline_broker::{NodeState, Topology};
use weirline_record::NodeId;
use weirline_sim::World;

use super::calls::*;

/// Three nodes, and a topic of six partitions with 30 events.
fn loaded(seed: u64) -> (World, Vec<String>) {
    let world = World::builder(seed).nodes(3).settings(|settings| settings.storage.segment_bytes = 16 << 10).start();
    put_topic(&world, 1, json!({"partitions": 6})).unwrap();
    (0..30).for_each(|n| drop(publish(&world, 1, vec![sized_event(&n.to_string(), 4000)]).unwrap()));
    let ids = stored_ids(&world, 1);
    assert_eq!(ids.len(), 30);
    (world, ids)
}

/// Each node's id, leaderships and replicas, once nothing is moving.
fn settled(world: &World, node: u32) -> Option<Vec<(u32, usize, usize)>> {
    let status = status(world, node);
    let nodes = status.nodes.iter().filter(|_| status.moving_partitions == Some(0));
    nodes.map(|n| Some((n.id.0, n.leaders?, n.replicas))).collect::<Option<Vec<_>>>().filter(|nodes| !nodes.is_empty())
}

fn exit_of(world: &World, node: u32) -> String {
    world.wait_for("a node to give up", || !world.node(node).is_up());
    format!("{:?}", world.node(node).exit())
}

#[test]
fn cluster_does_not_form_until_every_seed_is_there() {
    let world = World::builder(1).nodes(3).build();
    [1, 2].into_iter().for_each(|node| world.node(node).start());
    world.run_for(Duration::from_secs(20));
    assert!(!world.node(1).is_ready() && bytes_in(&world, 1, "metadata") == 0);
    world.node(3).start();
    world.wait_until_ready();
}

#[test]
fn first_seed_that_was_wiped_founds_no_second_cluster() {
    let (world, ids) = loaded(2);
    let cluster = status(&world, 2).id;
    world.node(1).wipe();
    world.split(&[1]);
    world.node(1).start();
    world.run_for(Duration::from_secs(20));
    assert!(!world.node(1).is_ready());
    world.heal();
    world.wait_until_ready();
    assert_eq!((status(&world, 1).id, stored_ids(&world, 1)), (cluster, ids));
}

#[test]
fn every_node_can_be_wiped_in_turn_without_loss() {
    let (world, ids) = loaded(3);
    for node in 1..=3 {
        world.node(node).wipe();
        world.restart(node);
        eventually(&world, "the replicas to be copied", || settled(&world, node).is_some());
    }
    assert_eq!(stored_ids(&world, 1), ids);
}

#[test]
fn node_with_another_topology_is_refused() {
    let world = World::builder(4).nodes(3).topology(Topology::Both).start();
    for node in [world.add_node(), world.node(3)] {
        node.crash();
        node.configure(|settings| settings.cluster.as_mut().unwrap().topology = Topology::StickyLocalPull);
        node.start();
        assert!(exit_of(&world, node.id().0).contains("cluster.topology"));
    }
}

#[test]
fn node_of_another_cluster_is_refused() {
    let world = World::builder(5).nodes(3).start();
    let stranger = world.add_node();
    stranger.configure(|settings| settings.cluster.as_mut().unwrap().name = "other".into());
    stranger.start();
    assert!(exit_of(&world, 4).contains("cluster.name"));
    assert_eq!(status(&world, 1).nodes.len(), 3);
}

#[test]
fn added_node_takes_its_share_of_replicas_and_leaders() {
    let (world, ids) = loaded(6);
    world.add_node().start();
    world.wait_until_ready();
    let is_even =
        |nodes: Vec<(u32, usize, usize)>| nodes.iter().all(|n| (1..=2).contains(&n.1) && (4..=5).contains(&n.2));
    eventually(&world, "an even spread", || settled(&world, 4).is_some_and(is_even));
    assert_eq!(stored_ids(&world, 4), ids);
}

#[test]
fn drained_node_leads_nothing_until_it_is_resumed() {
    let (world, ids) = loaded(7);
    world.call(2, 0, async |broker, context| broker.cluster().drain(&context, NodeId(1)).await.unwrap());
    eventually(&world, "the drain", || settled(&world, 2).is_some_and(|nodes| nodes[0] == (1, 0, 6)));
    eventually(&world, "another metadata leader", || status(&world, 2).metadata_leader != Some(NodeId(1)));
    world.call(2, 0, async |broker, context| broker.cluster().resume(&context, NodeId(1)).await.unwrap());
    eventually(&world, "leaders to return", || settled(&world, 2).is_some_and(|nodes| nodes[0].1 > 0));
    assert_eq!(stored_ids(&world, 1), ids);
}

#[test]
fn removed_node_hands_over_everything_and_stops() {
    let (world, ids) = loaded(8);
    world.add_node().start();
    world.wait_until_ready();
    world.call(2, 0, async |broker, context| broker.cluster().remove(&context, NodeId(1)).await.unwrap());
    assert!(exit_of(&world, 1).contains("removed"));
    assert!(settled(&world, 2).unwrap().iter().map(|node| (node.0, node.2)).eq([(2, 6), (3, 6), (4, 6)]));
    world.node(2).crash();
    world.run_for(Duration::from_secs(5));
    assert_eq!(stored_ids(&world, 4), ids);
}

#[test]
fn dead_node_is_expired_and_can_be_removed() {
    let (world, ids) = loaded(9);
    world.node(1).crash();
    eventually(&world, "the expiry", || status(&world, 2).nodes[0].state == NodeState::Down);
    world.call(2, 0, async |broker, context| broker.cluster().remove(&context, NodeId(1)).await.unwrap());
    eventually(&world, "the removal", || status(&world, 2).nodes.len() == 2);
    assert_eq!(stored_ids(&world, 3), ids);
}

#[test]
fn graceful_leave_needs_no_election_timeout() {
    let (world, _) = loaded(10);
    world.stop(1);
    let left = world.now();
    assert_eq!(status(&world, 2).nodes[0].state, NodeState::Down);
    assert!(topic(&world, 2).partition_states.iter().all(|state| state.leader.is_some_and(|node| node.0 != 1)));
    assert!(world.now() - left < Duration::from_millis(300));
}

#[test]
fn cores_can_change_between_restarts() {
    let (world, ids) = loaded(11);
    for (node, cores) in [(1, 3), (2, 2), (3, 3), (1, 1)] {
        world.node(node).crash();
        world.node(node).configure(|settings| settings.cores = cores);
        world.restart(node);
        eventually(&world, "all in step", || topic(&world, node).partition_states.iter().all(|p| p.in_step.len() == 3));
    }
    assert_eq!(stored_ids(&world, 1), ids);
}

#[test]
fn lone_node_grows_into_a_cluster() {
    let world = World::builder(12).start();
    put_topic(&world, 1, json!({"partitions": 1})).unwrap();
    publish(&world, 1, vec![event("a")]).unwrap();
    (0..2).for_each(|_| world.add_node().start());
    world.wait_until_ready();
    put_topic(&world, 1, json!({"replicas": 3})).unwrap();
    eventually(&world, "three replicas", || {
        settled(&world, 1).is_some_and(|nodes| nodes.iter().all(|node| node.2 == 1))
    });
    world.node(1).crash();
    world.run_for(Duration::from_secs(5));
    assert_eq!(stored_ids(&world, 2), ["a"]);
}

#[test]
fn topic_with_the_default_replicas_gains_them_as_its_lone_node_grows() {
    for (request, replicas) in [(json!({"partitions": 1}), 3), (json!({"partitions": 1, "replicas": 1}), 1)] {
        let world = World::builder(12).start();
        assert_eq!(put_topic(&world, 1, request).unwrap().replicas, 1);
        put_topic(&world, 1, json!({"retention_ms": null})).unwrap();
        publish(&world, 1, vec![event("a")]).unwrap();
        (0..2).for_each(|_| world.add_node().start());
        world.wait_until_ready();
        eventually(&world, "the cluster to settle", || health(&world, 1).healthy);
        let view = topic(&world, 1);
        assert_eq!((view.replicas, view.partition_states[0].in_step.len()), (replicas, replicas as usize));
    }
}

#[test]
fn cluster_forms_without_waiting_out_a_timeout() {
    let world = World::builder(13).nodes(3).start();
    assert!(world.now() < Duration::from_millis(2_500), "{:?}", world.now());
}

#[test]
fn one_of_two_replicas_goes_on_when_the_other_is_wiped() {
    let world = World::builder(14).nodes(3).start();
    put_topic(&world, 1, json!({"partitions": 3, "replicas": 2})).unwrap();
    (0..12).for_each(|n| drop(publish(&world, 1, vec![event(&n.to_string())]).unwrap()));
    let ids = stored_ids(&world, 1);
    for node in 1..=3 {
        world.node(node).wipe();
        world.restart(node);
        eventually(&world, "the replicas to be copied", || settled(&world, node).is_some());
    }
    assert_eq!(stored_ids(&world, 1), ids);
}

#[test]
fn torn_writes_on_two_nodes_do_not_wait_for_the_wiped_third() {
    for seed in 15..21 {
        let (world, ids) = loaded(seed);
        world.node(1).wipe();
        [2, 3].into_iter().for_each(|node| world.node(node).crash_in_disk_operation(0));
        world.wait_for("a crash", || !world.node(2).is_up() || !world.node(3).is_up());
        world.run_for(Duration::from_millis(100));
        for node in world.nodes() {
            node.crash();
            node.defuse();
            node.start();
        }
        world.wait_until_ready();
        eventually(&world, "the replicas to be copied", || settled(&world, 1).is_some());
        assert_eq!(stored_ids(&world, 1), ids);
    }
}

#[test]
fn node_that_was_down_when_a_topic_was_made_has_lost_nothing_of_it() {
    let world = World::builder(21).nodes(3).start();
    world.node(1).crash();
    put_topic(&world, 2, json!({"partitions": 1, "replicas": 3})).unwrap();
    publish(&world, 2, vec![event("a")]).unwrap();
    world.run_for(Duration::from_secs(1));
    world.node(3).wipe();
    [1, 3].into_iter().for_each(|node| world.node(node).start());
    world.wait_until_ready();
    eventually(&world, "the replicas to be copied", || settled(&world, 1).is_some());
    assert_eq!(stored_ids(&world, 1), ["a"]);
}

#[test]
fn finished_move_is_not_forgotten_when_all_crash_and_one_is_wiped() {
    for victim in 2..=4 {
        let (world, ids) = loaded(22);
        world.add_node().start();
        world.wait_until_ready();
        world.call(2, 0, async |broker, context| broker.cluster().remove(&context, NodeId(1)).await).unwrap();
        world.wait_for("node 1 to leave", || !world.node(1).is_up());
        (2..=4).for_each(|node| world.node(node).crash());
        world.node(victim).wipe();
        (2..=4).for_each(|node| world.node(node).start());
        world.run_for(Duration::from_secs(10));
        eventually(&world, "the replicas to be copied", || settled(&world, 2).is_some());
        assert_eq!(stored_ids(&world, 2), ids);
    }
}
