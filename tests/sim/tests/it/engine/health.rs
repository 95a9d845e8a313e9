//! What a node says about its cluster: only what it knows, and why publishes are refused.

use std::time::Duration;

use serde_json::{Value, from_value, json};
use weirline_broker::{Code, NodeState};
use weirline_sim::World;

use super::calls::*;

fn subscribe(world: &World, name: &'static str, request: Value) {
    let request = serde_json::from_str(&request.to_string()).unwrap();
    world
        .call(1, 0, async move |broker, context| broker.subscriptions().put(&context, "t", name, request).await)
        .unwrap();
}

fn metrics(world: &World, node: u32) -> String {
    world.call(node, 0, async |broker, context| broker.metrics().scrape(&context).await.unwrap())
}

/// The one cause of a cluster that is in sync, and whose one partition is full.
#[track_caller]
fn want_of_space(world: &World, node: u32) -> String {
    eventually(world, "the replicas to be in sync", || health(world, node).in_sync);
    let mut health = health(world, node);
    assert_eq!((health.healthy, health.in_sync, health.causes.len()), (false, true, 1), "{health:?}");
    assert!(status(world, node).full_partitions > 0 && topic(world, node).partition_states[0].full);
    health.causes.remove(0)
}

#[test]
fn survivor_of_three_claims_no_leader_and_no_other_live_node() {
    // Node 1 leads the metadata log. Neither it nor a follower may wait for a timeout before it stops claiming.
    for (survivor, wait_s) in [(1, 0), (1, 30), (2, 0), (2, 30)] {
        let world = World::builder(1).nodes(3).cores(2).start();
        put_topic(&world, 1, json!({"partitions": 3})).unwrap();
        (1..=3).filter(|&node| node != survivor).for_each(|node| world.node(node).crash());
        world.run_for(Duration::from_secs(wait_s));

        let status = world.call(survivor, 1, async |broker, context| broker.cluster().status(&context).await.unwrap());
        assert_eq!((status.metadata_leader, status.under_replicated_partitions), (None, None));
        for node in &status.nodes {
            let known =
                if node.id.0 == survivor { (true, NodeState::Up, Some(0)) } else { (false, NodeState::Unknown, None) };
            assert_eq!((node.live, node.state, node.leaders), known);
        }
        let health = health(&world, survivor);
        assert!(!health.healthy && !health.in_sync);
        for node in health.nodes.iter().filter(|node| node.id.0 != survivor) {
            let counts = [node.leads, node.lagging_replicas, node.leases];
            assert_eq!((node.state, node.metadata_voter, counts), (NodeState::Unknown, None, [None; 3]));
        }
        let tenant = world.call(survivor, 0, async |broker, context| {
            broker.access().tenants().get(&context, "default").await.unwrap()
        });
        assert_eq!(json!(tenant)["usage"]["stored_bytes"], Value::Null);
        let metrics = metrics(&world, survivor);
        assert!(metrics.contains("weirline_metadata_leader 0\n"));
        assert!(!metrics.contains("weirline_cluster_nodes") && !metrics.contains("weirline_offline_partitions"));
    }
}

#[test]
fn survivor_of_three_names_no_holder_of_a_cursor() {
    let world = World::builder(7).nodes(3).start();
    put_topic(&world, 1, json!({"partitions": 1})).unwrap();
    subscribe(&world, "s", json!({}));
    let pull = from_value(json!({"wait_ms": 20_000})).unwrap();
    world.spawn_on(2, 0, async |broker, context| drop(broker.consumers().pull(&context, "t", "s", pull).await));
    let cursor = || {
        let view =
            world.call(1, 0, async |broker, context| broker.subscriptions().get(&context, "t", "s").await.unwrap());
        (view.cursors[0].holder.map(|node| node.0), view.cursors[0].lag)
    };
    eventually(&world, "a holder", || cursor() == (Some(2), Some(0)));
    [2, 3].into_iter().for_each(|node| world.node(node).crash());
    world.run_for(Duration::from_secs(3));
    assert_eq!(cursor(), (None, None));
}

#[test]
fn dead_node_is_not_live_while_its_session_runs_out() {
    let world = World::builder(2).nodes(3).start();
    world.node(3).crash();
    let third = || status(&world, 1).nodes.remove(2);
    assert!(matches!(third(), node if !node.live && node.state == NodeState::Unknown));
    eventually(&world, "the expiry", || third().state == NodeState::Down);
    assert!(status(&world, 1).nodes[..2].iter().all(|node| node.live));
}

#[test]
fn callers_that_ask_together_share_one_survey() {
    let world = World::builder(3).nodes(3).start();
    let before = world.frames();
    let ask = |_| world.spawn_on(2, 0, async |broker, context| broker.cluster().status(&context).await.unwrap());
    for answer in Vec::from_iter((0..500).map(ask)) {
        assert!(world.finish(answer).unwrap().nodes.iter().all(|node| node.live));
    }
    assert!(world.frames() - before < 100);
}

#[test]
fn full_topic_names_each_subscription_that_holds_it_in_the_refusal_and_the_health() {
    let world = World::builder(4).nodes(3).start();
    put_topic(&world, 1, json!({"partitions": 1, "retention_bytes": 100_000})).unwrap();
    ["billing", "shipping"].into_iter().for_each(|name| subscribe(&world, name, json!({})));
    let try_one = || publish(&world, 2, vec![sized_event("e", 10_000)]).err();
    let refusal = (0..100).find_map(|_| try_one()).unwrap().problem;
    subscribe(&world, "punctual", json!({"start": "latest"}));

    assert_eq!(refusal.code, Code::TopicFull);
    let holders = r#"held by subscription "billing" and subscription "shipping""#;
    assert!(try_one().unwrap().problem.detail.contains(&format!("{holders}, from offset 0")));
    let cause = want_of_space(&world, 3);
    assert!(cause.starts_with(r#"topic "t" of tenant "default" is full"#) && cause.ends_with(holders), "{cause}");
    assert!(metrics(&world, leader(&world, 1)).contains(r#"topic_full_partitions{tenant="default",topic="t"} 1"#));

    for name in ["billing", "shipping"] {
        world
            .call(1, 0, async move |broker, context| broker.subscriptions().delete(&context, "t", name).await)
            .unwrap();
    }
    eventually(&world, "health", || health(&world, 3).healthy);
    assert!(try_one().is_none());
}

#[test]
fn spent_storage_quota_is_in_the_health() {
    let world = World::builder(5).start();
    put_topic(&world, 1, json!({"partitions": 1})).unwrap();
    publish(&world, 1, vec![sized_event("e", 100_000)]).unwrap();
    let set_quota = |bytes: u64| {
        let request = from_value(json!({"quotas": {"stored_bytes": bytes}})).unwrap();
        world
            .call(1, 0, async |broker, context| broker.access().tenants().put(&context, "default", request).await)
            .unwrap();
    };
    set_quota(50_000);
    eventually(&world, "a refusal", || publish(&world, 1, vec![event("e")]).is_err());
    assert!(want_of_space(&world, 1).contains(r#"tenant "default" is at its stored_bytes quota of 50000"#));
    set_quota(1 << 30);
    assert!(health(&world, 1).healthy);
}

#[test]
fn full_disk_is_in_the_health_before_any_publish_meets_it() {
    let world = World::builder(6).cores(2).settings(|settings| settings.raft.reserve_bytes = 8 << 20).start();
    put_topic(&world, 1, json!({"partitions": 1})).unwrap();
    let disk = world.node(1).disk();
    disk.set_capacity(Some(disk.used_bytes() + (4 << 20)));
    eventually(&world, "the disk to be looked at", || !health(&world, 1).healthy);
    assert!(want_of_space(&world, 1).starts_with("the disk of node 1 is full (/data)"));
    disk.set_capacity(None);
    eventually(&world, "health", || health(&world, 1).healthy);
}
