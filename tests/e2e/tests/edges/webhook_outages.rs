//! Receivers that are down or overloaded. The breaker's own tests cover long spans of time.

use std::collections::BTreeSet;
use std::net::TcpListener;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use serde_json::json;
use weirline_e2e::{Cluster, Node, wait_until};

use crate::receiver::{Receiver, answer, status};
use crate::{HOOK, TOPIC, dead_letters, publish, sink_in_state, subscribe, wait_until_settled};

const PAUSED: &str = r#"weirline_sink_state{tenant="default",topic="orders",subscription="hook",state="paused"} 1"#;

/// An address at which nothing listens. The host is the node's own, so no other test takes it.
fn vacant_address(node: &Node) -> std::net::SocketAddr {
    TcpListener::bind((node.http_address().ip(), 0)).unwrap().local_addr().unwrap()
}

#[test]
fn receiver_that_is_down_pauses_the_sink_in_sight_of_every_node_and_then_gets_its_backlog() {
    let cluster = Cluster::start(3);
    let address = vacant_address(&cluster[1]);
    cluster[1].put(TOPIC, json!({"partitions": 3})).expect(201);
    cluster[1].put(HOOK, json!({"sink": {"url": format!("http://{address}/in")}})).expect(201);
    publish(&cluster[1], 0..200);
    for node in cluster.nodes() {
        let sink = sink_in_state(node, "paused");
        assert!(sink["last_error"].as_str().unwrap().starts_with("cannot connect to the sink"), "{sink}");
        assert!(sink["last_error_at"].is_string() && node.get("/metrics").text().contains(PAUSED), "{sink}");
    }
    let shown = cluster[2].cli(&["subscription", "show", "orders", "hook"], b"").success();
    assert!(shown.contains("paused: events wait") && shown.contains("cannot connect to the sink"), "{shown}");
    assert!(cluster[3].cli(&["subscription", "list", "orders"], b"").success().contains("paused"));

    let receiver = Receiver::at(address, |_| status(200));
    wait_until_settled(&cluster[1]);
    assert_eq!(BTreeSet::from_iter(receiver.seen("ce-id")).len(), 200);
    assert!(receiver.seen("webhook-attempt").iter().all(|attempt| attempt == "1"));
    sink_in_state(&cluster[2], "active");
    assert!(!cluster[2].get("/metrics").text().contains(PAUSED));
}

#[test]
fn overloaded_receiver_gets_probes_with_different_events_also_after_a_restart() {
    let overloaded = Arc::new(AtomicBool::new(true));
    let is_overloaded = overloaded.clone();
    let receiver = Receiver::start(move |request| match is_overloaded.load(SeqCst) {
        true => answer([429, 502, 503, 504][request.header("ce-id").parse::<usize>().unwrap() % 4], "", &request.body),
        false => status(200),
    });
    let mut node = Node::builder().settings("[webhooks]\nconcurrency = 2").start();
    subscribe(&node, json!({"sink": {"url": receiver.url()}}));
    publish(&node, 0..500);
    let error = sink_in_state(&node, "paused")["last_error"].take();
    assert_eq!(error.as_str().unwrap().trim_end_matches(char::is_numeric), "the sink answered ");
    receiver.wait_for(7);
    let ids = receiver.seen("ce-id");
    assert!(ids.len() < 20 && BTreeSet::from_iter(&ids[4..7]).len() == 3, "{ids:?}");

    node.kill();
    overloaded.store(false, SeqCst);
    node.restart();
    wait_until_settled(&node);
    assert!(receiver.seen("webhook-attempt").iter().all(|attempt| attempt == "1"));
    assert_eq!(node.get(HOOK).json()["dead_letters"], 0);
}

#[test]
fn event_that_fails_while_others_succeed_uses_up_its_attempts() {
    let receiver = Receiver::start(|request| match request.header("ce-id") {
        "0" => status(503),
        "1" => status(500),
        _ => status(200),
    });
    let node = Node::start();
    subscribe(&node, json!({"sink": {"url": receiver.url()}}));
    publish(&node, 0..100);
    for id in ["0", "1"] {
        let is_third = |it: &crate::receiver::Request| (it.header("ce-id"), it.header("webhook-attempt")) == (id, "3");
        wait_until("a third attempt", || receiver.requests().iter().any(is_third));
    }
    assert_eq!(node.get(HOOK).json()["lag"], 2);
    sink_in_state(&node, "failing");
}

#[test]
fn retries_that_differ_from_the_default_count_every_failure() {
    for (mut settings, attempts) in [(json!({"backoff_ms": [1]}), 6), (json!({"max_attempts": 1}), 1)] {
        let node = Node::start();
        settings["sink"] = json!({"url": format!("http://{}/in", vacant_address(&node))});
        subscribe(&node, settings);
        publish(&node, 0..20);
        assert!(dead_letters(&node, 20).iter().all(|letter| letter["attempts"] == attempts));
        sink_in_state(&node, "failing");
    }
}

#[test]
fn retry_after_outlasts_a_restart_until_the_sink_is_given_again() {
    let asked = AtomicBool::new(false);
    let receiver = Receiver::start(move |_| match asked.swap(true, SeqCst) {
        false => answer(503, "retry-after: 3600\r\n", ""),
        true => status(200),
    });
    let (mut node, witness) = (Node::start(), Receiver::start(|_| status(200)));
    let sink = json!({"sink": {"url": receiver.url()}});
    subscribe(&node, sink.clone());
    publish(&node, ["a"]);
    assert!(sink_in_state(&node, "failing")["retry_at"].is_string());
    node.restart();
    publish(&node, ["b"]);
    node.put(&format!("{TOPIC}/subscriptions/witness"), json!({"sink": {"url": witness.url()}})).expect(201);
    witness.wait_for(2);
    assert_eq!(receiver.seen("ce-id"), ["a"]);

    assert_eq!(node.put(HOOK, sink).expect(200)["sink"]["retry_at"], json!(null));
    wait_until_settled(&node);
}

#[test]
fn receiver_that_withholds_its_consent_pauses_the_sink() {
    let consents = Arc::new(AtomicBool::new(false));
    let has_consented = consents.clone();
    let receiver = Receiver::start(move |_| match has_consented.load(SeqCst) {
        true => answer(200, "webhook-allowed-origin: *\r\n", ""),
        false => status(404),
    });
    let node = Node::start();
    subscribe(&node, json!({"sink": {"url": receiver.url(), "handshake": true}}));
    publish(&node, 0..50);
    assert!(sink_in_state(&node, "paused")["last_error"].as_str().unwrap().starts_with("the handshake failed"));
    consents.store(true, SeqCst);
    wait_until_settled(&node);
    assert_eq!(receiver.seen("webhook-attempt").iter().filter(|attempt| *attempt == "1").count(), 50);
}
