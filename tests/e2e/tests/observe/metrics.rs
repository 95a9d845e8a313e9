//! The metrics follow what happens, and the rules, the dashboard and the manual name only metrics that exist.

use std::collections::BTreeSet;
use std::path::Path;

use serde_json::json;
use weirline_e2e::{Node, event, wait_until};

use crate::{fail_once, metric};

const BILLING: &str = "/v1/topics/orders/subscriptions/billing";

#[test]
fn metrics_follow_events_from_lag_to_ack_and_dead_letter() {
    let node = Node::builder().cores(2).start();
    node.put("/v1/topics/orders", json!({"partitions": 4})).expect(201);
    node.put(BILLING, json!({"max_attempts": 2, "backoff_ms": [0]})).expect(201);
    let of_billing =
        |name| metric(&node, &format!(r#"{name}{{tenant="default",topic="orders",subscription="billing"}}"#));
    node.publish("orders", &[event("doomed", "k")]);
    (0..2).for_each(|_| fail_once(&node, BILLING, "no"));
    wait_until("the dead letter", || of_billing("subscription_dead_letters") == 1.0);
    node.publish("orders", &(0..9).map(|id| event(id, &id.to_string())).collect::<Vec<_>>());
    assert_eq!(of_billing("subscription_lag_events"), 9.0);
    node.put("/v1/topics/orders/subscriptions/idle", json!({"start": "earliest"})).expect(201);
    let idle = r#"weirline_subscription_consumers{tenant="default",topic="orders",subscription="idle"} 0"#;
    wait_until("the subscription without consumers", || node.get("/metrics").text().contains(idle));
    node.delete("/v1/topics/orders/subscriptions/idle").expect(204);
    let pulled = node.post(&format!("{BILLING}/pull"), json!({"max": 1, "wait_ms": 30_000})).expect(200);
    assert!(of_billing("subscription_consumers") > 0.0);
    node.post(&format!("{BILLING}/ack"), json!({"delivery_ids": [pulled["deliveries"][0]["delivery_id"]]})).expect(200);
    node.consume("orders", "billing", 8);
    wait_until("the lag to go", || of_billing("subscription_lag_events") == 0.0);
    for (series, expected) in [
        (r#"topic_appended_events_total{tenant="default",topic="orders"}"#, 10),
        ("delivered_events_total", 11),
        ("redelivered_events_total", 1),
        ("acked_events_total", 9),
        ("dead_lettered_events_total", 1),
        ("delivery_seconds_count", 10),
        ("leases", 4),
        ("fenced_writes_total", 0),
        ("under_replicated_partitions", 0),
        (r#"cluster_nodes{state="up"}"#, 1),
        (r#"http_answers_total{operation="publish",status="200"}"#, 2),
    ] {
        assert_eq!(metric(&node, series), f64::from(expected), "{series}");
    }
    let free = format!("disk_free_bytes{{directory={:?}}}", node.data_dir());
    for series in ["publish_seconds_count", "publish_seconds_sum", "sync_seconds_count", "sync_seconds_sum", &free] {
        assert!(metric(&node, series) > 0.0, "{series}");
    }
}

#[test]
fn paused_process_counts_a_stall() {
    let mut node = Node::start();
    let before = metric(&node, "executor_stalls_total");
    node.pause();
    // The pause is the input, and it has no condition to wait on.
    std::thread::sleep(std::time::Duration::from_millis(400));
    node.resume();
    wait_until("the stall", || metric(&node, "executor_stalls_total") > before);
}

#[test]
fn every_metric_in_a_rule_a_panel_or_the_manual_exists() {
    let text = Node::builder().argument("--kafka=127.0.0.1:0").start().get("/metrics").text();
    let mut exported = BTreeSet::new();
    for (name, kind) in text.lines().filter_map(|line| line.strip_prefix("# TYPE ")?.split_once(' ')) {
        assert!(name.starts_with("weirline_"), "{name}");
        let suffixes: &[&str] = if kind == "histogram" { &["", "_bucket", "_sum", "_count"] } else { &[""] };
        exported.extend(suffixes.iter().map(|suffix| format!("{name}{suffix}")));
    }
    for file in [
        "ansible/roles/monitoring/files/weirline-alerts.yml",
        "ansible/roles/monitoring/files/weirline-dashboard.json",
        "docs/observability.md",
    ] {
        let text = std::fs::read_to_string(Path::new(env!("CARGO_MANIFEST_DIR")).join("../..").join(file)).unwrap();
        let words = text.split(|c: char| !c.is_ascii_alphanumeric() && c != '_');
        let named: BTreeSet<String> = words.filter(|word| word.starts_with("weirline_")).map(str::to_owned).collect();
        assert!(named.len() > 10, "{file}");
        assert_eq!(Vec::from_iter(named.difference(&exported)), Vec::<&String>::new(), "{file}");
    }
}
