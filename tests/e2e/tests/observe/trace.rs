//! What a trace says, and to whom.

use serde_json::{Value, json};
use weirline_e2e::{Cluster, Node, wait_for, wait_until};

use crate::{fail_once, ids, step, whole_trace};

const SUBSCRIPTIONS: &str = "/v1/topics/orders/subscriptions";

/// Each delivery of the first event, as `subscription state attempts`.
fn outcomes(node: &Node) -> Vec<String> {
    let line = |it: &Value| format!("{} {} {}", it["subscription"], it["state"], it["attempts"]).replace('"', "");
    whole_trace(node, "flow")["events"][0]["deliveries"].as_array().unwrap().iter().map(line).collect()
}

#[test]
fn trace_tells_each_subscriptions_outcome_through_a_replay() {
    let node = Node::builder().cores(2).start();
    node.put("/v1/topics/orders", json!({"partitions": 2})).expect(201);
    for (name, settings) in [
        ("acks", json!({})),
        ("dies", json!({"max_attempts": 1})),
        ("fails", json!({"backoff_ms": [3_600_000]})),
        ("picky", json!({"filters": [{"exact": {"type": "other"}}]})),
        ("sleeps", json!({"mode": "broadcast"})),
    ] {
        node.put(&format!("{SUBSCRIPTIONS}/{name}"), settings).expect(201);
    }
    node.publish("orders", &[step("flow", "a")]);
    node.consume("orders", "acks", 1);
    fail_once(&node, &format!("{SUBSCRIPTIONS}/dies"), "no stock");
    fail_once(&node, &format!("{SUBSCRIPTIONS}/fails"), "later");
    let expected =
        ["acks settled 0", "dies dead_lettered 1", "fails retrying 1", "picky filtered 0", "sleeps waiting 0"];
    wait_until("the dead letter", || outcomes(&node)[1] == expected[1]);
    wait_until("every outcome", || outcomes(&node) == expected);
    let dies = || whole_trace(&node, "flow")["events"][0]["deliveries"][1].take();
    assert_eq!(dies()["reason"], "no stock");

    node.post(&format!("{SUBSCRIPTIONS}/dies/dead-letters/replay"), json!({})).expect(200);
    assert_eq!((&dies()["state"], &dies()["replayed"]), (&json!("waiting"), &json!(true)));
    node.consume("orders", "dies", 1);
    wait_until("the replay to be settled", || dies()["state"] == "settled");
    assert_eq!(dies()["outcome"], "acked");
    assert!(node.cli(&["trace", "flow"], b"").success().contains("dies: settled, acked\n"));
}

#[test]
fn trace_crosses_topics_and_nodes_and_names_what_a_dead_node_hides() {
    let mut cluster = Cluster::start(3);
    cluster[1].put("/v1/topics/orders", json!({"partitions": 3})).expect(201);
    let frail = cluster[1].put("/v1/topics/frail", json!({"partitions": 1, "replicas": 1})).expect(201);
    let holder = frail["partition_states"][0]["replicas"][0].as_u64().unwrap() as u32;
    for (node, topic, id) in [(1, "orders", "a"), (2, "orders", "b<a"), (3, "frail", "c<b"), (1, "orders", "d<c")] {
        cluster[node].publish(topic, &[step("other", "x"), step("flow", id)]);
    }
    for node in cluster.nodes() {
        let trace = whole_trace(node, "flow");
        assert_eq!(
            (ids(&trace), &trace["roots"], &trace["complete"]),
            (vec!["a", "b", "c", "d"], &json!([0]), &json!(true))
        );
        let third = &trace["events"][2];
        assert_eq!([&third["topic"], &third["parent"], &third["children"]], [&json!("frail"), &json!(1), &json!([3])]);
    }
    wait_until("totals from every node", || {
        let stats = cluster[2].get("/v1/cluster/stats").expect(200);
        stats["nodes"].as_array().unwrap().iter().map(|node| node["appended_events"].as_u64().unwrap()).sum::<u64>()
            >= 8
            && stats["nodes"][2]["id"] == 3
    });

    cluster[holder].kill();
    let survivor = &cluster[holder % 3 + 1];
    wait_until("the death to be known", || crate::metric(survivor, "offline_partitions") == 1.0);
    let trace = wait_for("new leaders", || {
        Some(survivor.get("/v1/trace/flow").json())
            .filter(|it| it["gaps"].as_array().is_some_and(|gaps| gaps.len() == 1))
    });
    assert_eq!((ids(&trace), &trace["events"][2]["cause"]), (vec!["a", "b", "d"], &json!("missing")));
    assert_eq!((&trace["gaps"][0]["topic"], &trace["complete"]), (&json!("frail"), &json!(false)));
    assert!(crate::metric(survivor, "under_replicated_partitions") >= 4.0);
    survivor.cli(&["trace", "flow"], b"").assert_fails(1, &["Partition 0 of frail", "incomplete"]);
}

#[test]
fn trace_shows_only_the_tenants_own_topics_that_the_token_may_consume() {
    const ADMIN: &str = "a-long-enough-secret-for-the-administrator";
    let mut node = Node::builder().build();
    let file = node.scratch().join("admin.token");
    std::fs::write(&file, ADMIN).unwrap();
    node.reconfigure(|builder| builder.settings(&format!("[auth]\nadmin_token_file = {file:?}")));
    node.restart();
    let admin = node.with_token(ADMIN);
    admin.put("/v1/tenants/acme", json!({})).expect(201);
    let holder_of = |grants: Value| {
        node.with_token(
            admin.post("/v1/tenants/acme/tokens", json!({"grants": grants})).json()["token"].as_str().unwrap(),
        )
    };
    let owner = holder_of(json!([{"topics": "*", "actions": ["publish", "consume", "manage"]}]));
    let clerk = holder_of(
        json!([{"topics": "orders", "actions": ["consume"]}, {"topics": "*", "actions": ["publish", "manage"]}]),
    );
    for (client, topic, id) in [(&admin, "orders", "foreign"), (&owner, "orders", "a"), (&owner, "wages", "secret<a")] {
        client.put(&format!("/v1/topics/{topic}"), json!({"partitions": 1})).expect(201);
        client.publish(topic, &[step("flow", id)]);
    }
    assert_eq!(ids(&whole_trace(&admin, "flow")), ["foreign"]);
    assert_eq!(ids(&whole_trace(&owner, "flow")), ["a", "secret"]);
    assert_eq!(ids(&whole_trace(&clerk, "flow")), ["a"]);
    node.get("/v1/trace/flow").expect(401);
    owner.get("/v1/cluster/stats").expect(403);
}

#[test]
fn command_draws_the_tree_with_cycles_and_missing_causes() {
    let node = Node::start();
    node.put("/v1/topics/orders", json!({"partitions": 1})).expect(201);
    let flow = "a/b c?%é";
    node.publish("orders", &["a", "b<a", "c<a", "d<b", "lost<gone", "x<y", "y<x"].map(|id| step(flow, id)));
    node.put(&format!("{SUBSCRIPTIONS}/billing"), json!({"max_attempts": 1})).expect(201);
    fail_once(&node, &format!("{SUBSCRIPTIONS}/billing"), "red\u{1b}[31m");
    let text = wait_for("the dead letter", || {
        Some(node.cli(&["trace", flow], b"").success()).filter(|it| it.contains("dead"))
    });
    assert_eq!(
        text.lines().skip(1).filter(|line| !line.ends_with("billing: waiting")).collect::<Vec<_>>(),
        [
            "test.happened a  orders/0@0  +0 ms",
            "│   billing: dead-lettered after 1 attempt: red\\u{1b}[31m",
            "├─ test.happened b  orders/0@1  +0 ms",
            "│  └─ test.happened d  orders/0@3  +0 ms",
            "└─ test.happened c  orders/0@2  +0 ms",
            "test.happened lost  orders/0@4  +0 ms  (its cause, gone, is not in the trace)",
            "test.happened x  orders/0@5  +0 ms  (a cycle: its cause, y, follows from it)",
            "└─ test.happened y  orders/0@6  +0 ms",
        ]
    );
    let json: Value = serde_json::from_str(&node.cli(&["trace", flow, "--json"], b"").success()).unwrap();
    assert_eq!((&json["correlationid"], &json["roots"]), (&json!(flow), &json!([0, 4, 5])));
    node.cli(&["trace", "absent"], b"").assert_fails(1, &["no stored event", "absent"]);
}

#[test]
fn trace_keeps_the_earliest_events_and_leaves_large_data_out() {
    let node = Node::start();
    node.put("/v1/topics/orders", json!({"partitions": 1})).expect(201);
    let mut large = step("7", "large");
    (large["data"], large["correlationid"]) = (json!("x".repeat(20_000)), json!(7));
    node.publish("orders", &[large, step("7", "b")]);
    node.publish("orders", &[step("7", "c")]);
    let trace = whole_trace(&node, "7");
    assert_eq!((ids(&trace), &trace["truncated"]), (vec!["large", "b", "c"], &json!(false)));
    assert_eq!(
        (&trace["events"][0]["data_omitted_bytes"], trace["events"][0]["event"].get("data")),
        (&json!(20_002), None)
    );
    assert_eq!(trace["events"][1]["event"], step("7", "b"));
    for (max, truncated) in [(1, true), (2, true), (3, false)] {
        let cut = node.get(&format!("/v1/trace/7?max={max}")).expect(200);
        assert_eq!((&ids(&cut)[..], &cut["truncated"]), (&ids(&trace)[..max], &json!(truncated)));
    }
    for max in ["0", "10001", "many"] {
        assert!(node.get(&format!("/v1/trace/7?max={max}")).expect(400)["detail"].as_str().unwrap().contains("max"));
    }
}
