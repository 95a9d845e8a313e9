//! `weirline topic purge`.

use serde_json::json;
use weirline_e2e::wait_until;

use super::{cli, cli_json, ids, lag, lines, node_with_subscription};

#[test]
fn purged_events_reach_nobody_and_their_space_is_freed() {
    let mut node = node_with_subscription();
    node.cli(&["publish", "t"], lines(0..5000).as_bytes()).success();
    let bytes = |node: &_| cli_json(node, "topic describe t")["partition_states"][0]["stored_bytes"].as_u64().unwrap();
    let full = bytes(&node);
    // This leaves the rest read ahead, with nothing open.
    node.consume("t", "s", 1);
    assert_eq!(cli(&node, "topic purge t").success(), "Purged 5000 events from topic t\n");
    assert_eq!(node.post("/v1/topics/t/subscriptions/s/pull", json!({})).expect(200)["deliveries"], json!([]));
    assert_eq!((lag(&node), cli(&node, "tail t --from earliest -e").success()), (0, String::new()));
    wait_until("the space to be freed", || bytes(&node) < full / 4);

    node.cli(&["publish", "t"], lines(5000..5002).as_bytes()).success();
    node.kill();
    node.restart();
    assert_eq!(ids(&cli(&node, "consume t --subscription s --max 2").success()), [5000, 5001]);
    assert_eq!(ids(&cli(&node, "tail t --from earliest -e").success()), [5000, 5001]);
    assert_eq!(cli_json(&node, "topic purge t"), json!({"purged": 2}));
}

#[test]
fn an_agents_tasks_cannot_be_purged() {
    let node = node_with_subscription();
    let topic = cli_json(&node, "agent create a")["topic"].take();
    cli(&node, &format!("topic purge {}", topic.as_str().unwrap())).assert_fails(1, &["agent's tasks"]);
}
