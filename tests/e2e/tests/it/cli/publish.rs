//! `weirline publish`.

use std::io::Write;
use std::process::{Child, Stdio};

use serde_json::{Value, json};
use weirline_e2e::{Node, event, wait_until};

use super::{cli, finish, ids, lines, node_with_subscription, signal, stored};

/// A publisher that has had three events stored, and whose input is still open.
fn live_publisher(node: &Node, timeout: &str) -> Child {
    let mut command = node.command(&["publish", "t", "--timeout", timeout]);
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    child.stdin.as_mut().unwrap().write_all(lines(0..3).as_bytes()).unwrap();
    wait_until("events to be stored before the input ends", || stored(node) == 3);
    child
}

#[test]
fn files_are_read_as_they_are_really_saved() {
    let node = node_with_subscription();
    let utf16 = |text: String| text.encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>();
    let files = [
        format!("\u{FEFF}{}", lines(0..2).replace('\n', "\r\n\r\n")).into_bytes(),
        utf16(format!("\u{FEFF}{}", lines(2..4))),
        utf16(format!("\u{FEFF}{:#}", json!([event(4, "é"), event(5, "é")]))),
        format!("{:#}\n{:#}", event(6, "key"), event(7, "key")).into_bytes(),
    ];
    for file in files {
        assert!(node.cli(&["publish", "t", "-"], &file).success().starts_with("Published 2 events to t"));
    }
    for arguments in [&["publish", "t"][..], &["publish", "t", "--type", "x"]] {
        for file in [utf16(lines(0..1)), b"caf\xe9 noir\n".to_vec(), vec![0x1f, 0x8b, 8, 0]] {
            node.cli(arguments, &file).assert_fails(1, &["line 1", "save it as UTF-8", "0 events stored"]);
        }
    }
    assert!(node.cli(&["publish", "t"], b"").success().starts_with("Published 0 events"));
    assert_eq!(ids(&cli(&node, "consume t --subscription s --max 8").success()), Vec::from_iter(0..8));
}

#[test]
fn a_bad_event_is_reported_with_its_line_and_only_those_before_it_are_stored() {
    let node = node_with_subscription();
    let file = format!("{}\n{{\"specversion\":\"1.0\",\"id\":\"x\"}}\n{}", lines(0..5000), lines(0..5));
    let finished = node.cli(&["publish", "t", "--json"], file.as_bytes());
    finished.assert_fails(1, &["stdin: line 5002: the required attribute \"source\" is missing; 5000 events stored"]);
    assert_eq!(serde_json::from_str::<Value>(&finished.stdout).unwrap()["stored"], 5000);
    assert_eq!(stored(&node), 5000);
}

#[test]
fn the_servers_own_limits_and_the_topics_rules_are_reported_by_line() {
    let node = Node::builder().settings("[limits]\nevent_bytes = 2000").start();
    cli(&node, "topic create t --required-attributes partitionkey").success();
    let mut bad = event(9, "key");
    bad["data"] = "x".repeat(2000).into();
    let publish = |bad: &Value| node.cli(&["publish", "t"], format!("{}{bad}\n", lines(0..2)).as_bytes());
    publish(&bad).assert_fails(1, &["line 3", "limits.event_bytes", "2 events stored"]);
    (bad["data"], bad["partitionkey"]) = (Value::Null, Value::Null);
    publish(&bad).assert_fails(1, &["line 3", "\"partitionkey\"", "2 events stored"]);
    assert_eq!(stored(&node), 4);

    node.cli(&["publish", "absent"], lines(0..1).as_bytes()).assert_fails(1, &["absent"]);
}

#[test]
fn duplicates_are_counted_apart() {
    let node = Node::start();
    cli(&node, "topic create t --dedup-window 1h").success();
    node.cli(&["publish", "t"], lines(0..3).as_bytes()).success();
    let said = node.cli(&["publish", "t"], lines(0..4).as_bytes()).success();
    assert!(said.starts_with("Published 1 event to t") && said.contains("3 skipped as already stored"), "{said}");
}

#[test]
fn a_pipe_is_published_as_it_comes_and_across_a_restart() {
    let mut node = node_with_subscription();
    let mut child = live_publisher(&node, "80s");
    node.kill();
    child.stdin.take().unwrap().write_all(lines(3..6).as_bytes()).unwrap();
    node.restart();
    assert!(finish(child).success().starts_with("Published 6 events"));
    assert_eq!(stored(&node), 6);
}

#[test]
fn an_interrupt_reports_what_was_stored() {
    let node = node_with_subscription();
    let child = live_publisher(&node, "80s");
    signal(&child, libc::SIGINT);
    finish(child).assert_fails(1, &["interrupted; 3 events stored"]);
}

#[test]
fn a_server_that_stays_away_ends_even_a_quiet_pipe() {
    let mut node = node_with_subscription();
    let mut child = live_publisher(&node, "5s");
    node.stop();
    child.stdin.as_mut().unwrap().write_all(lines(3..4).as_bytes()).unwrap();
    finish(child).assert_fails(1, &["line 4", "timed out", "3 events stored"]);
}
