//! The command line, run as users run it.

mod admin;
mod apply;
mod consume;
mod contexts;
mod log;
mod plain;
mod publish;
mod purge;
mod round_trip;
mod tail;
mod without_node;

use std::process::Child;

use serde_json::Value;
use weirline_e2e::{Finished, Node, event};

/// Runs a command whose arguments hold no spaces.
#[track_caller]
fn cli(node: &Node, line: &str) -> Finished {
    node.cli(&line.split(' ').collect::<Vec<_>>(), b"")
}

#[track_caller]
fn cli_json(node: &Node, line: &str) -> Value {
    serde_json::from_str(&cli(node, &format!("{line} --json")).success()).unwrap()
}

/// A node with the topic `t`, of one partition, and its subscription `s`.
fn node_with_subscription() -> Node {
    let node = Node::start();
    cli(&node, "topic create t --partitions 1").success();
    cli(&node, "subscription create t s --backoff 1ms").success();
    node
}

/// JSON Lines of events with these ids.
fn lines(ids: std::ops::Range<u64>) -> String {
    ids.map(|id| format!("{}\n", event(id, "key"))).collect()
}

/// The ids in what `consume` printed.
fn ids(printed: &str) -> Vec<u64> {
    let id = |line| serde_json::from_str::<Value>(line).unwrap()["id"].as_str().unwrap().parse().unwrap();
    printed.lines().map(id).collect()
}

/// The number of events in the topic `t`.
fn stored(node: &Node) -> u64 {
    let topic = node.get("/v1/topics/t").expect(200);
    topic["partition_states"].as_array().unwrap().iter().map(|state| state["end_offset"].as_u64().unwrap_or(0)).sum()
}

/// The number of events that the subscription `s` has not settled.
fn lag(node: &Node) -> u64 {
    weirline_e2e::wait_for("the lag to be known", || {
        node.get("/v1/topics/t/subscriptions/s").expect(200)["lag"].as_u64()
    })
}

/// Each line's words, so that a test does not depend on the widths of columns.
fn words(table: &str) -> Vec<String> {
    table.lines().map(|line| line.split_whitespace().collect::<Vec<_>>().join(" ")).collect()
}

/// Waits for a child whose pipes the test holds. Its input stays open meanwhile.
#[track_caller]
fn finish(mut child: Child) -> Finished {
    weirline_e2e::wait_for("the command to end", || child.try_wait().unwrap());
    let output = child.wait_with_output().unwrap();
    let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
    Finished { status: output.status, stdout: text(&output.stdout), stderr: text(&output.stderr) }
}

fn signal(child: &Child, signal: libc::c_int) {
    // SAFETY: `kill` takes no pointer. The child has not been reaped, so the id is still its own.
    unsafe { libc::kill(child.id() as libc::pid_t, signal) };
}
