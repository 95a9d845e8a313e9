//! Server-Sent Events.

use serde_json::json;
use weirline_e2e::{Node, event};

use super::raw::Stream;
use super::{Api, EVENTS, STRUCTURED, SUBSCRIPTION, ids};

#[test]
fn stream_keeps_alive_and_waits_for_acks_at_max_in_flight() {
    let node = Node::builder().settings("[http]\nkeep_alive_ms = 50").start();
    let api = Api::subscribed(&node, json!({"mode": "broadcast", "max_in_flight": 2}));
    let mut stream = Stream::open(&node, "page");
    api.publish_ids(&["a", "b", "c"]);
    let deliveries = [stream.delivery(), stream.delivery()];
    assert_eq!(ids(&deliveries), ["a", "b"]);
    for _ in 0..2 {
        assert_eq!(stream.message().unwrap(), ": keep-alive");
    }
    api.ack(&deliveries);
    assert_eq!(stream.delivery()["event"], event("c", "c"));
}

#[test]
fn line_breaks_in_an_event_cannot_split_a_message() {
    let node = Node::start();
    let api = Api::subscribed(&node, json!({}));
    let text =
        "{\"specversion\":\"1.0\",\"id\":\"1\",\"source\":\"/s\",\"type\":\"t\",\"data\":[\n\n\"\\n\\ndata: x\"\r]}";
    api.send("POST", EVENTS, &[STRUCTURED], text.as_bytes()).expect(200);
    assert_eq!(Stream::open(&node, "").delivery()["event"]["data"], json!(["\n\ndata: x"]));
}

#[test]
fn dead_stream_moves_no_cursor_and_its_deliveries_are_handed_on_at_once() {
    let node = Node::builder().settings("[http]\nkeep_alive_ms = 600000").start();
    let api = Api::subscribed(&node, json!({"backoff_ms": [600_000]}));
    api.publish_ids(&["a"]);
    let mut stream = Stream::open(&node, "");
    assert_eq!(stream.delivery()["attempt"], 1);
    drop(stream);
    let again = api.take("", 1);
    assert_eq!((ids(&again), &again[0]["attempt"]), (vec!["a"], &json!(2)));
    assert_eq!(api.get(SUBSCRIPTION)["cursors"][0]["offset"], 0);
}

#[test]
fn stream_that_is_not_read_leaves_the_backlog_to_others() {
    let node = Node::start();
    let api = Api::subscribed(&node, json!({}));
    let _unread = Stream::open(&node, "");
    let mut large = event("large", "k");
    large["data"] = json!("x".repeat(900_000));
    (0..24).for_each(|_| drop(api.publish(&[large.clone()])));
    api.publish_ids(&["last"]);
    weirline_e2e::wait_until("the end of the backlog", || ids(&api.pull("", 1, 1000)) == ["last"]);
}

#[test]
fn stream_ends_with_a_problem_when_its_subscription_is_deleted() {
    let node = Node::start();
    let api = Api::subscribed(&node, json!({}));
    let mut stream = Stream::open(&node, "");
    api.bare("DELETE", SUBSCRIPTION).expect(204);
    let message = stream.event().unwrap();
    assert!(message.starts_with("event: problem\ndata: {") && message.contains(r#""code":"not_found""#), "{message}");
    assert_eq!(stream.event(), None);
}

#[test]
fn stream_over_many_topics_names_the_topic_of_each_delivery_and_gap() {
    let node = Node::start();
    node.put("/v1/subscriptions/all", json!({"topics": "*"})).expect(201);
    node.put("/v1/topics/old", json!({"partitions": 1})).expect(201);
    node.publish("old", &[event("purged", "k")]);
    node.post("/v1/topics/old/purge", json!({})).expect(200);
    let mut stream = Stream::at(&node, "/v1/subscriptions/all/stream", &[]);
    let gap = stream.event().unwrap();
    assert!(gap.contains(r#"{"topic":"old","partition":0,"from":0,"to":1}"#), "{gap}");
    node.put("/v1/topics/new", json!({"partitions": 1})).expect(201);
    node.publish("new", &[event("first", "k")]);
    let delivery = stream.delivery();
    assert_eq!(
        [&delivery["topic"], &delivery["partition"], &delivery["offset"]],
        [&json!("new"), &json!(0), &json!(0)]
    );
}
