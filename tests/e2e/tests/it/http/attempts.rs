//! What costs an event an attempt, and what does not.

use serde_json::{Value, json};
use weirline_e2e::{Node, event, wait_until};

use super::api::assert_problem;
use super::raw::Stream;
use super::{Api, SUBSCRIPTION, field, ids};

fn with_backlog(node: &Node, subscription: Value, events: u32) -> Api {
    let api = Api::subscribed(node, subscription);
    api.publish(&(0..events).map(|id| event(id, "k")).collect::<Vec<_>>());
    api
}

#[test]
fn stream_that_is_stopped_again_and_again_makes_no_dead_letter() {
    let node = Node::start();
    let api = with_backlog(&node, json!({}), 2_000);
    for _ in 0..7 {
        let mut stream = Stream::open(&node, "");
        (0..20).for_each(|_| api.ack(&[stream.delivery()]));
    }
    wait_until("the last stream's deliveries to be handed on", || !api.pull("", 1, 0).is_empty());
    let view = api.get(SUBSCRIPTION);
    assert_eq!((&view["lag"], &view["dead_letters"]), (&json!(1_860), &json!(0)));
}

#[test]
fn restarts_of_the_node_cost_open_deliveries_no_attempt() {
    for events in [1, 20] {
        let mut node = Node::start();
        with_backlog(&node, json!({"max_attempts": 1}), events);
        for _ in 0..2 {
            let mut stream = Stream::with_prefetch(&node, 20);
            assert!((0..events).all(|_| stream.delivery()["attempt"] == 1));
            node.stop();
            node.restart();
            let view = node.get(SUBSCRIPTION).json();
            assert_eq!((&view["suspects"], &view["dead_letters"]), (&json!(0), &json!(0)));
        }
    }
}

#[test]
fn poison_that_ends_each_stream_is_the_only_dead_letter() {
    let node = Node::builder().settings("[http]\nkeep_alive_ms = 20").start();
    let api = with_backlog(&node, json!({}), 100);
    wait_until("every event to be settled", || {
        let mut stream = Stream::open(&node, "");
        while api.get(SUBSCRIPTION)["lag"] != 0 {
            let message = stream.message().unwrap();
            let Some((_, data)) = message.split_once("\ndata: ") else { continue };
            let delivery: Value = serde_json::from_str(data).unwrap();
            if delivery["event"]["id"] == "0" {
                return false;
            }
            api.ack(&[delivery]);
        }
        true
    });
    assert_eq!(ids(api.get(&format!("{SUBSCRIPTION}/dead-letters"))["dead_letters"].as_array().unwrap()), ["0"]);
}

#[test]
fn prefetch_is_the_streams_window() {
    let node = Node::start();
    let api = with_backlog(&node, json!({}), 100);
    let mut stream = Stream::with_prefetch(&node, 30);
    let open: Vec<_> = (0..30).map(|_| stream.delivery()).collect();
    assert_eq!(ids(&api.take("", 1)), ["30"]);
    api.ack(&open[..1]);
    assert_eq!(stream.delivery()["event"]["id"], "31");
    assert_problem(&api.bare("GET", &format!("{SUBSCRIPTION}/stream?prefetch=0")), 400, "invalid_request", "prefetch");
}

#[test]
fn released_delivery_comes_again_at_the_same_attempt() {
    let node = Node::start();
    let api = with_backlog(&node, json!({"max_attempts": 1}), 1);
    let first = api.take("", 1);
    assert_eq!(api.settle("release", &first, json!({})), ["ok"]);
    let second = api.take("", 1);
    assert_eq!(field(&second, "attempt"), [1]);
    assert_ne!(field(&first, "delivery_id"), field(&second, "delivery_id"));
}

#[test]
fn filter_errors_are_shown_with_the_last_one() {
    let node = Node::start();
    let api = with_backlog(&node, json!({"filters": [{"sql": "region = 'eu'"}]}), 3);
    api.assert_nothing_for("");
    api.wait_for_count("filter_errors", 3);
    let last = api.get(SUBSCRIPTION)["last_filter_error"].clone();
    assert!(last.as_str().unwrap().contains(r#""region""#), "{last}");
}
