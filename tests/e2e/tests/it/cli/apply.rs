//! `weirline export` and `weirline apply`.

use serde_json::{Value, json};
use weirline_e2e::{Finished, Node, run};

use super::{cli, cli_json};

const FILE: &str = "
topics:
  orders:
    partitions: 2
    retention_ms: 1y
    retention_bytes: 128MiB
    required_attributes: [Subject]
    subscriptions:
      audit: {mode: broadcast, start: 2020-01-31T12:00:00+01:00}
      billing:
        filters: [{sql: \"type = 'placed'\"}]
        backoff_ms: [1s, 1m30s]
        max_attempts: 3
  007: {partitions: 1, retention_ms: none}
agents:
  counter: {description: Counts aloud, icon_url: 'https://example.com/icon.png'}
tenants:
  acme:
    quotas: {topics: 5, stored_bytes: 1GiB}
    topics:
      orders: {partitions: 1, subscriptions: {theirs: }}
";

fn apply(node: &Node, flags: &str, file: &str) -> Finished {
    node.cli(&Vec::from_iter("apply -f -".split(' ').chain(flags.split_whitespace())), file.as_bytes())
}

fn export(node: &Node) -> String {
    cli(node, "export").success()
}

#[test]
fn a_file_makes_a_cluster_whose_export_makes_another_like_it() {
    let (node, other) = (Node::start(), Node::start());
    let empty = export(&node);
    let planned = apply(&node, "--dry-run", FILE).success();
    assert!(
        planned.contains("+ subscription orders/theirs in tenant acme\n") && planned.contains("retention_ms: 1y\n")
    );
    assert_eq!(export(&node), empty);
    assert!(apply(&node, "", FILE).success().ends_with("Created 8, changed 0 and deleted 0\n"));
    assert_eq!(cli_json(&node, "topic show orders")["retention_bytes"], 128 << 20);
    assert_eq!(cli_json(&node, "topic show 007")["retention_ms"], Value::Null);
    assert_eq!(cli_json(&node, "sub show orders billing")["backoff_ms"], json!([1000, 90_000]));

    let exported = export(&node);
    for same in [FILE, &exported, &cli(&node, "export --json").success()] {
        assert_eq!(apply(&node, "--prune", same).success(), "Nothing to change\n");
    }
    apply(&other, "", &exported).success();
    assert_eq!(export(&other), exported);
    assert_eq!(cli_json(&other, "sub ls orders --tenant acme")["subscriptions"][0]["name"], "theirs");
    assert!(!cli(&other, "export --tenant acme").success().contains("tenants"));
}

#[test]
fn what_leaves_the_file_returns_to_its_default_and_only_prune_deletes() {
    let node = Node::start();
    apply(&node, "", FILE).success();
    cli(&node, "topic create orders.replies --partitions 1").success();
    let less = "topics: {orders: {subscriptions: {billing: }}}\nagents: {counter: }\n";
    let (before, planned) = (export(&node), apply(&node, "--dry-run --prune", less).success());
    for line in ["retention_ms: 1y -> 7d", "max_attempts: 3 -> 6", "- subscription orders/audit", "- topic 007"] {
        assert!(planned.contains(line), "{line} in {planned}");
    }
    assert_eq!(export(&node), before);

    let report: Value = serde_json::from_str(&apply(&node, "--json", less).success()).unwrap();
    assert_eq!((&report["changed"], report["unlisted"].as_array().unwrap().len()), (&json!(true), 2));
    cli(&node, "sub show orders audit").success();
    assert!(apply(&node, "--prune", less).success().ends_with("deleted 2\n"));
    cli(&node, "tenant show acme").success();
    apply(&node, "--prune", &format!("{less}tenants: {{}}")).success();
    let topics =
        json!({"orders": {"partitions": 2, "subscriptions": {"billing": {}}}, "orders.replies": {"partitions": 1}});
    let left = json!({"version": 1, "topics": topics, "agents": {"counter": {}}, "tenants": {}});
    assert_eq!(cli_json(&node, "export"), left);
}

#[test]
fn a_file_with_a_mistake_changes_nothing() {
    let node = Node::start();
    apply(&node, "", "topics: {t: {partitions: 1, subscriptions: {s: {mode: broadcast}}}}").success();
    let before = export(&node);
    for (rest, cause) in [
        ("z: {retention: 1d}", "topic z: unknown key \"retention\"; did you mean \"retention_ms\"?"),
        ("z: {retention_ms: 6M}", "minutes or months"),
        ("z: {partitions: 0}", "partitions: it must be a whole number, 1 or more"),
        ("z: {replicas: 2}", "at most 1"),
        ("z: {on_full: drop}", "reject,drop_oldest"),
        ("z: {subscriptions: {s: {ordered: maybe}}}", "subscription s: ordered: it must be true or false"),
        ("z: {subscriptions: {s: {filters: [{sql: 'a ='}]}}}", "subscription s"),
        ("z: {subscriptions: {s: {sink: {url: 'http://127.0.0.1:9', secret: '${UNSET}'}}}}", "UNSET is not set"),
        ("z/y: {}", "letters, digits"),
        ("t: {schemas: {a: {type: text}}}", "the schema for \"a\""),
        ("t: {subscriptions: {s: }}", "mode is broadcast"),
    ] {
        apply(&node, "--prune", &format!("topics:\n  a: {{}}\n  {rest}")).assert_fails(1, &[cause]);
    }
    for (file, cause) in
        [("", "empty"), ("version: 2\ntopics:", "version 2"), ("agents: {a: {descripton: x}}", "descripton")]
    {
        apply(&node, "--prune", file).assert_fails(1, &[cause]);
    }
    apply(&node, "--tenant default", "tenants: {acme: }").assert_fails(1, &["--tenant"]);
    assert_eq!(export(&node), before);
}

#[test]
fn secrets_are_neither_exported_nor_lost() {
    let node = Node::start();
    let sink = "{url: 'http://127.0.0.1:9/in', secret: '${KEY}', headers: {Authorization: 'Bearer ${KEY}'}}";
    let file = format!("topics: {{t: {{partitions: 1, subscriptions: {{s: {{sink: {sink}}}}}}}}}");
    for expected in ["sink.signed: yes", "Nothing to change"] {
        let mut command = node.command(&["apply", "-f", "-"]);
        command.env("KEY", "hush");
        let said = run(command, file.as_bytes()).success();
        assert!(said.contains(expected) && !said.contains("hush") && !said.contains("/in"), "{said}");
    }
    let exported = cli(&node, "export");
    assert!(exported.stderr.contains("t/s has a secret") && !exported.stdout.contains("hush"));
    assert_eq!(apply(&node, "", &exported.stdout).success(), "Nothing to change\n");
    apply(&node, "", &exported.stdout.replace("/in", "/other")).success();
    let sink = cli_json(&node, "sub show t s")["sink"].take();
    assert_eq!([&sink["url"], &sink["signed"]], [&json!("http://127.0.0.1:9/other"), &json!(true)]);
    assert_eq!(sink["headers"], json!(["authorization"]));
    apply(&node, "", &exported.stdout.replace(":9/", ":10/")).assert_fails(1, &["another origin"]);
}

#[test]
fn prune_spares_a_topic_that_a_new_agent_takes_over() {
    let node = Node::start();
    let [tasks, _] =
        ["a2a-tasks.a", "other"].map(|name| cli_json(&node, &format!("topic create {name} --partitions 1")));
    assert!(apply(&node, "--prune", "agents: {a: }").success().ends_with("Created 1, changed 0 and deleted 1\n"));
    assert_eq!(cli_json(&node, "agent show a")["topic"], tasks["name"]);
    apply(&node, "--prune", "topics: {a2a-tasks.a: }").assert_fails(1, &["belongs to an agent"]);
}
