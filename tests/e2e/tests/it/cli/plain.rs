//! Events made from plain data: `publish --type` and `request`.

use std::collections::BTreeSet;

use serde_json::{Value, json};
use weirline_e2e::{Process, event};

use super::{cli, node_with_subscription, stored};

#[test]
fn each_plain_line_becomes_an_event() {
    let node = node_with_subscription();
    node.cli(&["publish", "t"], b"hello\n").assert_fails(1, &["line 1", "found \"hello\"", "give --type"]);
    let input = "\u{feff}héllo \r\n\r\n{\"n\": 1.50}\n007\r[INFO] up";
    let flags = "pub t --type said --source /me -k k --subject s -a CorrelationId=a=b";
    assert!(node.cli(&Vec::from_iter(flags.split(' ')), input.as_bytes()).success().starts_with("Published 4 events"));

    let printed = cli(&node, "tail t --from earliest -e").success();
    let events: Vec<Value> = printed.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    let all = |name: &str| Value::from_iter(events.iter().map(|event| event[name].clone()));
    assert_eq!(all("data"), json!(["héllo ", {"n": 1.5}, "007", "[INFO] up"]));
    assert_eq!(all("datacontenttype"), json!(["text/plain", "application/json", "text/plain", "text/plain"]));
    assert_eq!(BTreeSet::from_iter(events.iter().map(|event| event["id"].as_str())).len(), 4);
    let attributes = ["type", "source", "partitionkey", "subject", "correlationid"].map(|name| &events[3][name]);
    assert_eq!(attributes, ["said", "/me", "k", "s", "a=b"]);
    assert_eq!(cli(&node, "consume t --subscription s --raw -n 2").success(), "héllo \n{\"n\": 1.50}\n");
}

#[test]
fn data_comes_from_a_flag_or_a_file_and_keys_from_the_lines() {
    let node = node_with_subscription();
    cli(&node, "publish t --type x --data -5 --id one").success();
    node.cli(&["publish", "t", "--type", "x", "--data-file", "-", "--count", "2"], b"\xff\n\0").success();
    let keyed = node.cli(&["publish", "t", "--type", "x", "-K", "\\t"], b"a\tb\tc\r\nno key\r\nd\te");
    keyed.assert_fails(1, &["line 2", "--key-delimiter", "1 event stored"]);
    let events = node.consume("t", "s", 4);
    let member = |index: usize, name: &str| events[index]["event"][name].clone();
    assert_eq!([member(0, "id"), member(0, "data"), member(2, "data_base64")], ["one", "-5", "/woA"]);
    assert_eq!([member(3, "partitionkey"), member(3, "data")], ["a", "b\tc"]);

    cli(&node, "publish t --type x --data a --content-type application/json").assert_fails(1, &["not JSON"]);
    node.cli(&["publish", "t", "--type", "x"], &vec![b'a'; 1 << 21]).assert_fails(1, &["limits.event_bytes"]);
    for wrong in ["--data a", "--key k", "--type x --id 1", "--type x -d a -a id=1", "--type x -d a --id 1 --count 2"] {
        cli(&node, &format!("publish t {wrong}")).assert_fails(2, &[]);
    }
    assert_eq!(stored(&node), 4);
}

#[test]
fn a_request_prints_its_reply_or_says_that_none_came() {
    let node = node_with_subscription();
    let mut asking = Process::with_input(node.command(&["req", "t", "--type", "asked", "--raw"]), b"how much?\n");
    let asked = node.consume("t", "s", 1)[0]["event"].take();
    assert_eq!(asked["data"], "how much?");
    let mut reply = event("reply", "k");
    (reply["causationid"], reply["data"]) = (asked["id"].clone(), json!({"price": 7}));
    node.publish("t.replies", &[reply]);
    assert_eq!(asking.finish().success(), "{\"price\":7}\n");

    let unanswered = node.cli(&["request", "t", "--timeout", "50ms"], event("own", "k").to_string().as_bytes());
    unanswered.assert_fails(1, &["no reply"]);
}
