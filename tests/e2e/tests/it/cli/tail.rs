//! `weirline tail`, and who `subscription show` says is consuming.

use serde_json::{Value, json};
use weirline_e2e::{Node, Process, event, wait_for, wait_until};

use super::{cli, cli_json, ids, lines, node_with_subscription};

/// Publishes an event, and waits until the clock has moved on. Gives when it was stored.
fn publish_alone(node: &Node, id: u64) -> String {
    let place = node.publish("t", &[event(id, &format!("key {id}"))]).remove(0);
    let page = node.get(&format!("/v1/topics/t/partitions/{}/events?offset={}", place["partition"], place["offset"]));
    let stored_at = page.expect(200)["events"][0]["stored_at"].as_str().unwrap().to_owned();
    let stored_ms = u128::from(weirline_record::time::parse_rfc3339_ms(&stored_at).unwrap());
    wait_until("a later time", || std::time::UNIX_EPOCH.elapsed().unwrap().as_millis() > stored_ms + 20);
    stored_at
}

#[test]
fn tail_merges_the_partitions_from_a_time_and_with_a_filter() {
    let node = Node::start();
    cli(&node, "topic create t --partitions 4").success();
    let times: Vec<_> = (0..8).map(|id| publish_alone(&node, id)).collect();
    let tail = |flags: &str| ids(&cli(&node, &format!("tail t {flags}")).success());
    assert_eq!(tail("--from 1h -e"), Vec::from_iter(0..8));
    assert_eq!(tail("--from earliest --max 3"), [0, 1, 2]);
    assert_eq!(tail(&format!("--from {} -e", times[5])), [5, 6, 7]);
    assert_eq!(tail("--from earliest --sql id>3 --max 2"), [4, 5]);
    assert!(tail("-e").is_empty() && tail("--from 2999-01-01T00:00:00+01:00 -e").is_empty());
    let first: Value = serde_json::from_str(&cli(&node, "sub t --from earliest -n 1 --envelope").success()).unwrap();
    assert_eq!((&first["stored_at"], &first["offset"]), (&json!(times[0]), &json!(0)));
    assert_eq!(tail(&format!("--from earliest -n 1 -p {}", first["partition"])), [0]);

    cli(&node, "tail t -p 4").assert_fails(1, &["4 partitions"]);
    cli(&node, "tail absent").assert_fails(1, &["absent"]);
    assert_eq!(cli_json(&node, "sub ls t")["subscriptions"], json!([]));
}

#[test]
fn tail_follows_through_pages_and_a_restart() {
    let mut node = node_with_subscription();
    node.cli(&["publish", "t"], lines(0..2500).as_bytes()).success();
    let mut tail = Process::start(node.command(&["tail", "t", "--from", "earliest"]));
    wait_until("the stored events", || tail.stdout().matches('\n').count() == 2500);
    node.kill();
    tail.wait_for_log("trying again");
    node.restart();
    node.cli(&["publish", "t"], lines(2500..2503).as_bytes()).success();
    wait_until("the new events", || tail.stdout().matches('\n').count() >= 2503);
    tail.signal(libc::SIGINT);
    assert_eq!(ids(&tail.finish().success()), Vec::from_iter(0..2503));
}

#[test]
fn show_lists_the_consumers_of_every_node_and_the_oldest_unsettled_event() {
    let cluster = Node::builder().start_cluster(3);
    let [node, other, ..] = cluster.nodes() else { unreachable!() };
    cli(node, "topic create t --partitions 3").success();
    cli(node, "sub create t s --ack-timeout 1h30m").success();
    cli(node, "sub create t pulled --ack-timeout 1h").success();
    assert!(cli(node, "sub describe t s").success().contains("No consumer is attached"));
    let (first, _) = (publish_alone(node, 0), publish_alone(node, 1));

    // The command keeps its one event open until the consumer has gone.
    let hold = "while kill -0 $PPID; do sleep 0.1; done";
    let mut consumer = Process::start(node.command(&["sub", "t", "--subscription", "s", "--max", "1", "--exec", hold]));
    let view = wait_for("an open delivery", || {
        Some(cli_json(other, "sub show t s")).filter(|view| view["consumers"][0]["open_deliveries"] == 1)
    });
    assert_eq!((view["consumers"].as_array().unwrap().len(), &view["consumers"][0]["kind"]), (1, &json!("stream")));
    assert_eq!(view["oldest_unsettled_at"], first);
    let shown = cli(other, "sub show t s").success();
    assert!(shown.contains(view["consumers"][0]["address"].as_str().unwrap()) && shown.contains(&first), "{shown}");
    consumer.signal(libc::SIGKILL);
    wait_until("the consumer to go", || cli_json(other, "sub show t s")["consumers"] == json!([]));

    node.consume("t", "pulled", 2);
    let view = cli_json(other, "sub show t pulled");
    assert_eq!((&view["oldest_unsettled_at"], &view["complete"]), (&Value::Null, &json!(true)));
}
