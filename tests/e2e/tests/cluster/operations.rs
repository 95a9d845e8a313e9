//! What an operator does to a cluster, and what it answers.

use std::fs;

use serde_json::{Value, json};
use weirline_e2e::{Cluster, Node, event, run, wait_until};

use crate::clients::{TOPIC, await_healthy, insist};

fn cli(node: &Node, line: &str) -> weirline_e2e::Finished {
    node.cli(&line.split(' ').collect::<Vec<_>>(), b"")
}

/// Stores twelve events, which reach every partition of a small topic. The dedup window absorbs the repeats.
#[track_caller]
fn fill(node: &Node, round: u32) {
    let events: Vec<Value> = (0..12).map(|id| event(round * 12 + id, &format!("key-{id}"))).collect();
    wait_until("a publish to succeed", || node.try_publish("t", &events).is_ok_and(|answer| answer.status == 200));
}

fn prepare(node: &Node, replicas: u32) {
    insist(node, "PUT", TOPIC, &json!({ "partitions": 3, "replicas": replicas, "dedup_window_ms": 600_000 }));
    insist(node, "PUT", &format!("{TOPIC}/subscriptions/s"), &json!({}));
    fill(node, 0);
}

#[test]
fn wait_and_status_name_a_node_that_is_away_until_it_has_caught_up() {
    let mut cluster = Cluster::start(3);
    prepare(&cluster[1], 3);
    cluster[3].stop();
    fill(&cluster[1], 1);
    cli(&cluster[1], "cluster wait --timeout 0").assert_fails(1, &["node 3 is down"]);
    cli(&cluster[3], "cluster wait --timeout 0").assert_fails(1, &["cannot reach"]);
    assert!(cli(&cluster[1], "cluster status").success().contains("node 3 is down"));
    wait_until("three partitions, their cursor groups and the metadata to miss the node", || {
        let status: Value = serde_json::from_str(&cli(&cluster[1], "cluster status --json").success()).unwrap();
        status["nodes"][2]["lagging_replicas"] == 7 && status["subscriptions"][0]["lag"] == 24
    });

    cluster[3].launch();
    cli(&cluster[3], "cluster wait --timeout 80s").success();
    cluster[2].kill();
    assert_eq!(cluster[3].consume("t", "s", 24).len(), 24);
}

#[test]
fn node_reports_its_own_drain_and_removal_to_the_end() {
    let mut cluster = Cluster::start(3);
    prepare(&cluster[1], 3);
    // The founder leads the metadata log, which no count of partitions shows.
    let drained: Value =
        serde_json::from_str(&cli(&cluster[1], "cluster drain 1 --wait=80s --json").success()).unwrap();
    assert_ne!(drained["metadata_leader"], 1);
    assert!(cli(&cluster[1], "cluster status").success().contains("drained"));
    insist(&cluster[2], "PUT", "/v1/topics/new", &json!({ "partitions": 1 }));
    wait_until("the new topic to have every replica", || {
        cluster[2].get("/v1/cluster").json()["under_replicated_partitions"] == 0
    });

    assert_eq!(cli(&cluster[1], "cluster remove 1 --wait=80s").success(), "Node 1 is removed\n");
    cluster[1].process().finish().assert_fails(1, &["removed"]);
    assert_eq!(cluster[2].consume("t", "s", 12).len(), 12);
}

#[test]
fn disks_that_all_move_to_new_addresses_find_each_other() {
    let (mut old, mut new) = (Cluster::start(3), Node::builder().build_cluster(3));
    prepare(&old[1], 3);
    await_healthy(&old[1]);
    for node in 1..=3 {
        old[node].stop();
        fs::rename(old[node].data_dir(), new[node].data_dir()).unwrap();
    }
    new.restart_all();
    assert_eq!(new[2].consume("t", "s", 12).len(), 12);
}

#[test]
fn every_core_follows_a_node_to_its_new_address() {
    let mut cluster = Node::builder().cores(2).start_cluster(2);
    // With one replica each, the second cores have no log in common, and only hear each other's answers.
    prepare(&cluster[1], 1);
    (1..8).for_each(|round| fill(&cluster[1], round));
    let elsewhere = format!("--peer={}:18900", cluster[2].http_address().ip());
    cluster[2].reconfigure(|node| node.argument(&elsewhere));
    cluster[2].restart();
    await_healthy(&cluster[1]);
    for round in 8..24 {
        let events: Vec<Value> = (0..12).map(|id| event(round * 12 + id, &format!("key-{id}"))).collect();
        cluster[1].publish("t", &events);
    }
}

#[test]
fn stranger_is_kept_out_and_so_is_a_subscription_whose_topology_is_off() {
    let builder = Node::builder().topology("partition_owned_pull");
    let (mut ours, mut theirs) = (builder.clone().start_cluster(1), builder.start_cluster(1));
    wait_until("the topology to be logged", || ours[1].log().contains("partition_owned_pull"));
    prepare(&ours[1], 1);
    let refusal = ours[1].put(&format!("{TOPIC}/subscriptions/all"), json!({ "mode": "broadcast" }));
    assert_eq!(refusal.json()["code"], "topology_off");

    // A member of another cluster of the same name comes up with our seeds.
    theirs.add().restart();
    theirs[2].kill();
    fs::rename(theirs[2].data_dir(), ours.add().data_dir()).unwrap();
    ours[2].launch();
    ours[1].process().wait_for_log("is not of this cluster");
    assert!(!ours[2].is_ready());
    assert_eq!(await_healthy(&ours[1])["nodes"].as_array().unwrap().len(), 1);

    ours[1].kill();
    ours[1].reconfigure(|node| node.topology("both"));
    run(ours[1].serve_command(), b"").assert_fails(1, &["cluster.topology", "partition_owned_pull"]);
}

#[test]
fn with_a_majority_dead_no_token_and_no_command_is_told_that_all_is_well() {
    let mut cluster = Node::builder().build_cluster(3);
    let token_file = cluster[1].scratch().join("admin.token");
    fs::write(&token_file, "admin").unwrap();
    (1..=3).for_each(|id| {
        cluster[id].reconfigure(|it| it.settings(&format!("[auth]\nadmin_token_file = {token_file:?}")))
    });
    cluster.restart_all();
    let run = |node: &Node, line: &str, token: &str| cli(node, &format!("{line} --token {token}")).success();
    run(&cluster[1], "topic create t --partitions 3", "admin");
    let made: Value =
        serde_json::from_str(&run(&cluster[1], "token create default --grant t=consume --json", "admin")).unwrap();
    [2, 3].into_iter().for_each(|id| cluster[id].kill());

    for token in [made["token"].as_str().unwrap(), "admin"] {
        let status: Value = serde_json::from_str(&run(&cluster[1], "cluster status --json", token)).unwrap();
        let nodes = status["nodes"].as_array().unwrap().iter().map(|node| json!([node["live"], node["state"]]));
        assert_eq!(Value::from_iter(nodes), json!([[true, "up"], [false, "unknown"], [false, "unknown"]]));
        assert!(status["metadata_leader"].is_null() && status["under_replicated_partitions"].is_null(), "{status}");
        assert_ne!(status["healthy"], true);
    }
    let shown = run(&cluster[1], "cluster status", "admin").split_whitespace().collect::<Vec<_>>().join(" ");
    assert!(shown.contains("Healthy: no Metadata leader: unknown Under-replicated: unknown"), "{shown}");
}

#[test]
fn full_topic_is_unhealthy_and_keeps_no_node_from_stopping() {
    let node = Node::start();
    insist(&node, "PUT", TOPIC, &json!({ "partitions": 1, "retention_bytes": 1 }));
    insist(&node, "PUT", &format!("{TOPIC}/subscriptions/billing"), &json!({}));
    fill(&node, 0);
    let refusal = node.try_publish("t", &[event("late", "key")]).unwrap().expect(507);
    assert!(refusal["detail"].as_str().unwrap().contains(r#"subscription "billing""#), "{refusal}");
    assert_eq!(node.get("/v1/cluster/health").json()["healthy"], false);
    assert!(cli(&node, "cluster status").success().contains(r#"held by subscription "billing""#));
    cli(&node, "cluster wait").success();
}
