//! Modes, filters, retries, order, seeks and expiry, through pulls.

use serde_json::{Value, json};
use weirline_e2e::{Node, event};

use super::raw::Raw;
use super::{Api, SUBSCRIPTION, TOPIC, field, ids};

#[test]
fn load_balance_gives_each_event_to_one_of_more_consumers_than_partitions() {
    let node = Node::builder().cores(2).start();
    let api = Api::subscribed(&node, json!({}));
    api.publish_ids(&["a", "b", "c"]);
    let deliveries = ["x", "y", "z"].map(|consumer| api.take(consumer, 1)).concat();
    assert_eq!(ids(&deliveries), ["a", "b", "c"]);
    assert_eq!(field(&deliveries, "attempt"), [1, 1, 1]);
    api.assert_nothing_for("x");
    api.ack(&deliveries);
    api.ack(&deliveries);
    assert_eq!(api.get(SUBSCRIPTION)["lag"], 0);
    assert_eq!(api.settle("ack", &[json!({"delivery_id": "made up"})], json!({})), ["unknown"]);
}

#[test]
fn waiting_pull_returns_when_an_event_comes_and_an_abandoned_one_takes_nothing() {
    let node = Node::start();
    let api = Api::subscribed(&node, json!({}));
    let (abandoned, mut waiting) = (Raw::long_poll(&node), Raw::long_poll(&node));
    api.assert_nothing_for("");
    drop(abandoned);
    api.assert_nothing_for("");
    api.publish_ids(&["a"]);
    let answer = waiting.response().expect(200);
    assert_eq!(
        (&answer["deliveries"][0]["event"]["id"], &answer["deliveries"][0]["attempt"]),
        (&json!("a"), &json!(1))
    );
}

#[test]
fn after_a_kill_only_the_broadcast_subscriber_that_did_not_ack_gets_the_event_again() {
    let mut node = Node::start();
    let api = Api::subscribed(&node, json!({"mode": "broadcast"}));
    api.publish_ids(&["a"]);
    api.ack(&api.take("acks", 1));
    let before = api.take("forgets", 1);
    node.restart();
    let after = api.take("forgets", 1);
    assert_eq!(ids(&after), ["a"]);
    api.assert_nothing_for("acks");
    assert_eq!(api.settle("ack", &before, json!({})), ["stale"]);
    assert_eq!(api.get(&format!("{SUBSCRIPTION}/subscribers/forgets"))["lag"], 1);
    api.ack(&after);
}

#[test]
fn acks_out_of_order_survive_a_kill() {
    let mut node = Node::start();
    let api = Api::subscribed(&node, json!({}));
    api.publish_ids(&["a", "b", "c", "d"]);
    let deliveries = api.take("", 4);
    api.ack(&[deliveries[3].clone(), deliveries[1].clone()]);
    node.restart();
    assert_eq!(ids(&api.take("", 2)), ["a", "c"]);
    api.assert_nothing_for("");
}

#[test]
fn multicast_applies_the_subscriptions_filter_and_each_subscribers_own() {
    let node = Node::start();
    let api = Api::subscribed(&node, json!({"mode": "multicast", "filters": [{"not": {"suffix": {"id": "0"}}}]}));
    let subscribe =
        |id, filter| api.json("PUT", &format!("{SUBSCRIPTION}/subscribers/{id}"), json!({"filters": [filter]}));
    subscribe("letter", json!({"exact": {"partitionkey": "a"}})).expect(201);
    subscribe("number", json!({"sql": "INT(RIGHT(id, 1)) < 2"})).expect(201);
    api.publish_ids(&["a0", "a1", "b1", "a2", "b2"]);
    for (subscriber, expected) in
        [("letter", vec!["a1", "a2"]), ("number", vec!["a1", "b1"]), ("all", vec!["a1", "b1", "a2", "b2"])]
    {
        let deliveries = api.take(subscriber, expected.len());
        assert_eq!(ids(&deliveries), expected);
        api.ack(&deliveries);
        api.assert_nothing_for(subscriber);
    }
    api.wait_for_count("lag", 0);
}

#[test]
fn unacked_event_comes_again_under_a_new_id_and_a_late_ack_still_counts() {
    let node = Node::start();
    let api = Api::subscribed(&node, json!({"ack_timeout_ms": 200, "backoff_ms": [1], "max_attempts": 1000}));
    api.publish_ids(&["a"]);
    let (first, second) = (api.take("", 1), api.take("", 1));
    assert_eq!((ids(&second), &second[0]["attempt"]), (vec!["a"], &json!(2)));
    assert_ne!(first[0]["delivery_id"], second[0]["delivery_id"]);
    api.ack(&first);
    assert_eq!(api.get(SUBSCRIPTION)["lag"], 0);
    api.assert_nothing_for("");
}

#[test]
fn each_retry_has_its_own_time_and_attempts_survive_a_kill() {
    let mut node = Node::start();
    let api = Api::subscribed(&node, json!({"backoff_ms": [600_000]}));
    api.publish_ids(&["later", "sooner"]);
    let deliveries = api.take("", 2);
    api.nack(&deliveries[..1], json!({}));
    api.nack(&deliveries[1..], json!({"delay_ms": 50}));
    node.restart();
    let retried = api.take("", 1);
    assert_eq!((ids(&retried), &retried[0]["attempt"]), (vec!["sooner"], &json!(2)));
    api.assert_nothing_for("");
}

#[test]
fn ordered_holds_a_key_back_while_other_keys_flow() {
    let node = Node::start();
    let api = Api::subscribed(&node, json!({"ordered": true, "backoff_ms": [1]}));
    api.publish_ids(&["a1", "a2", "b1", "b2"]);
    let heads = api.take("", 2);
    assert_eq!(ids(&heads), ["a1", "b1"]);
    api.assert_nothing_for("");
    api.ack(&heads[1..]);
    assert_eq!(ids(&api.take("", 1)), ["b2"]);
    api.nack(&heads[..1], json!({"delay_ms": 100}));
    let retried = api.take("", 1);
    assert_eq!(ids(&retried), ["a1"]);
    api.assert_nothing_for("");
    api.ack(&retried);
    assert_eq!(ids(&api.take("", 1)), ["a2"]);
}

#[test]
fn expired_event_is_counted_and_takes_no_slot_of_max_in_flight() {
    let node = Node::start();
    let api = Api::subscribed(&node, json!({"max_in_flight": 1}));
    let expiring = |id: &str, time: &str| {
        let mut event = event(id, "k");
        event["expirytime"] = json!(time);
        event
    };
    api.publish(&[
        expiring("past", "2001-01-01T00:00:00Z"),
        expiring("future", "2999-01-01T00:00:00Z"),
        event("next", "k"),
    ]);
    let first = api.take("", 1);
    assert_eq!(ids(&first), ["future"]);
    api.assert_nothing_for("");
    api.ack(&first);
    assert_eq!(ids(&api.take("", 1)), ["next"]);
    api.wait_for_count("expired", 1);
}

#[test]
fn seek_moves_the_cursor_and_makes_earlier_ids_stale() {
    let node = Node::start();
    let api = Api::subscribed(&node, json!({}));
    api.publish_ids(&["a", "b", "c"]);
    let before = api.take("", 3);
    api.ack(&before);
    let targets: [(Value, &[&str]); 5] = [
        (json!({"to": "earliest"}), &["a", "b", "c"]),
        (json!({"offsets": {"0": 2}}), &["c"]),
        (json!({"to": "2999-01-01T00:00:00Z"}), &[]),
        (json!({"to": "2001-01-01T00:00:00+02:00"}), &["a", "b", "c"]),
        (json!({"to": "latest"}), &[]),
    ];
    for (target, expected) in targets {
        assert_eq!(api.act("seek", target)["cursors"][0]["offset"], 3 - expected.len());
        assert_eq!(api.settle("ack", &before, json!({})), ["stale"; 3]);
        assert_eq!(ids(&api.take("", expected.len())), expected);
        api.assert_nothing_for("");
    }
}

#[test]
fn start_latest_skips_what_was_stored_before_the_subscription() {
    let node = Node::start();
    let api = Api::new(&node);
    api.json("PUT", TOPIC, json!({"partitions": 1})).expect(201);
    api.publish_ids(&["old"]);
    api.json("PUT", SUBSCRIPTION, json!({"start": "latest"})).expect(201);
    api.publish_ids(&["new"]);
    assert_eq!(ids(&api.take("", 1)), ["new"]);
}

#[test]
fn pull_reports_the_gap_that_drop_oldest_made() {
    let node = Node::start();
    let api = Api::subscribed(&node, json!({}));
    api.json("PUT", TOPIC, json!({"retention_bytes": 2 << 20, "on_full": "drop_oldest"})).expect(200);
    let mut large = event("large", "k");
    large["data"] = json!("x".repeat(300_000));
    (0..20).for_each(|_| drop(api.publish(&[large.clone()])));
    weirline_e2e::wait_until("retention", || api.get(TOPIC)["partition_states"][0]["start_offset"] != 0);
    let answer = api.act("pull", json!({"max": 1, "wait_ms": 30_000}));
    assert_eq!(
        (&answer["gaps"][0]["partition"], &answer["gaps"][0]["from"]),
        (&json!(0), &json!(0)),
        "{}",
        answer["gaps"]
    );
    assert!(answer["gaps"][0]["to"].as_u64().unwrap() > 0);
}
