//! What a sink is sent, and what its answers do.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use serde_json::{Value, json};
use weirline_e2e::{Node, event, wait_until};

use crate::receiver::{Receiver, Reply, answer, status};
use crate::{HOOK, TOPIC, dead_letters, publish, secured, subscribe, wait_until_settled};

#[test]
fn each_mode_carries_the_event_and_the_sinks_own_headers() {
    let (node, receiver) = (Node::builder().cores(2).start(), Receiver::start(|_| status(204)));
    node.put(TOPIC, json!({"partitions": 2})).expect(201);
    for (form, mode) in [("binary", "load_balance"), ("structured", "broadcast"), ("data", "multicast")] {
        let (url, header) = (format!("{}?{form}", receiver.url()), "X-Token: open sesame");
        let subscription = ["subscription", "create", "orders", form, "--mode", mode, "--start", "latest"];
        let sink = ["--sink", &url, "--sink-mode", form, "--sink-header", header];
        node.cli(&[&subscription[..], &sink].concat(), b"").success();
    }
    let mut sent = event("1", "k");
    sent["subject"] = json!("grüße 100%");
    node.publish("orders", &[sent.clone()]);

    let requests = receiver.wait_for(3);
    let [binary, structured, data] =
        ["/in?binary", "/in?structured", "/in?data"].map(|to| requests.iter().find(|it| it.target == to).unwrap());
    assert_eq!((binary.header("ce-id"), binary.header("ce-subject")), ("1", "gr%C3%BC%C3%9Fe%20100%25"));
    assert_eq!(structured.header("content-type"), "application/cloudevents+json");
    assert_eq!(serde_json::from_str::<Value>(&structured.body).unwrap(), sent);
    assert!(data.headers.keys().all(|name| !name.starts_with("ce-")), "{data:?}");
    for plain in [binary, data] {
        assert_eq!((plain.header("content-type"), &*plain.body), ("application/json", r#"{"of":"1"}"#));
    }
    for request in &requests {
        assert_eq!((&*request.method, request.header("x-token")), ("POST", "open sesame"));
        assert_eq!(request.header("host"), receiver.address.to_string());
    }
}

#[test]
fn every_request_has_a_content_type_and_carries_a_valid_trace_context() {
    const PARENT: &str = "00-0123456789abcdef0123456789abcdef-00000000000000a1-00";
    let (node, receiver) = (Node::start(), Receiver::start(|_| status(200)));
    node.put(TOPIC, json!({"partitions": 1})).expect(201);
    let made = |id: &str, mut more: Value| {
        let common = json!({"specversion": "1.0", "id": id, "source": "/tests", "type": "t", "partitionkey": "k"});
        more.as_object_mut().unwrap().extend(common.as_object().unwrap().clone());
        more
    };
    let traced = made("empty", json!({"traceparent": PARENT, "tracestate": "a=1, b=2"}));
    let garbled = made("bytes", json!({"traceparent": "grüße", "tracestate": "a=1", "data_base64": "aGk="}));
    node.publish("orders", &[traced, garbled]);
    let plain = ["text/plain", "application/octet-stream"];
    for (mode, types) in [("binary", plain), ("data", plain), ("structured", ["application/cloudevents+json"; 2])] {
        let before = receiver.requests().len();
        let subscription = json!({"ordered": true, "sink": {"url": receiver.url(), "mode": mode}});
        node.put(&format!("{TOPIC}/subscriptions/{mode}"), subscription).expect(201);
        let requests = receiver.wait_for(before + 2).split_off(before);
        let sent = |at: usize| ["content-type", "traceparent", "tracestate"].map(|name| requests[at].header(name));
        assert_eq!([sent(0), sent(1)], [[types[0], PARENT, "a=1, b=2"], [types[1], "", ""]], "{mode}");
    }
}

#[test]
fn ordered_events_share_one_connection_and_a_closed_one_costs_no_attempt() {
    let hung_up = AtomicBool::new(false);
    let receiver = Receiver::start(move |request| match request.header("ce-id") {
        "5" if !hung_up.swap(true, SeqCst) => Reply::HangUp,
        _ => answer(200, "", "thanks"),
    });
    let node = Node::start();
    subscribe(&node, json!({"ordered": true, "max_attempts": 1, "sink": {"url": receiver.url()}}));
    node.publish("orders", &(0..8).map(|id| event(id, "k")).collect::<Vec<_>>());
    wait_until_settled(&node);
    assert_eq!(receiver.seen("ce-id").concat(), "012345567");
    assert_eq!((receiver.connections(), &node.get(HOOK).json()["dead_letters"]), (2, &json!(0)));
}

#[test]
fn other_answers_are_retried_under_one_id_and_then_become_dead_letters() {
    let elsewhere = Receiver::start(|_| status(200));
    let location = format!("location: {}\r\n", elsewhere.url());
    let receiver = Receiver::start(move |request| match request.header("ce-id") {
        "failing" => answer(500, "", &format!("no\r\n\x1b[0m{}", "x".repeat(100_000))),
        "moved" => answer(307, &location, ""),
        _ => Reply::With("not HTTP\r\n\r\n".into()),
    });
    let node = Node::start();
    subscribe(&node, json!({"max_attempts": 2, "backoff_ms": [1], "sink": {"url": receiver.url()}}));
    publish(&node, ["failing", "moved", "garbled"]);
    let letters = dead_letters(&node, 3);
    let reason = |id| letters.iter().find(|letter| letter["event"]["id"] == id).unwrap()["reason"].as_str().unwrap();
    assert_eq!(reason("failing"), format!("the sink answered 500: no [0m{}...", "x".repeat(194)));
    assert_eq!(reason("moved"), "the sink answered 307, and redirects are not followed");
    assert!(reason("garbled").starts_with("the sink gave no HTTP answer"), "{letters:?}");
    assert!(letters.iter().all(|letter| letter["attempts"] == 2));
    assert_eq!(elsewhere.connections(), 0);

    let mut pairs: Vec<_> = receiver.seen("webhook-id").into_iter().zip(receiver.seen("ce-id")).collect();
    pairs.sort();
    pairs.dedup();
    assert!(pairs.len() == 3 && pairs[0].0 != pairs[1].0, "{pairs:?}");
}

#[test]
fn retry_after_holds_back_every_request_and_uses_up_no_other_events_attempts() {
    let receiver = Receiver::start(|request| match (request.header("ce-id"), request.header("webhook-attempt")) {
        ("first", "1") => answer(429, "retry-after: 4\r\n", ""),
        _ => status(200),
    });
    let mut node = Node::start();
    subscribe(&node, json!({"ack_timeout_ms": 3000, "backoff_ms": [1], "sink": {"url": receiver.url()}}));
    publish(&node, ["first"]);
    node.process().wait_for_log("the sink answered 429");
    publish(&node, ["second"]);
    let requests = receiver.wait_for(3);
    assert!(requests[1].at - requests[0].at >= Duration::from_secs(4));
    assert_eq!(requests.iter().find(|it| it.header("ce-id") == "second").unwrap().header("webhook-attempt"), "1");
    wait_until_settled(&node);
}

#[test]
fn gone_suspends_the_sink_through_a_restart_until_it_is_given_again() {
    let gone = Arc::new(AtomicBool::new(true));
    let is_gone = gone.clone();
    let receiver = Receiver::start(move |_| status(if is_gone.load(SeqCst) { 410 } else { 200 }));
    let mut node = Node::start();
    let sink = json!({"sink": {"url": receiver.url()}});
    subscribe(&node, json!({"max_attempts": 1, "sink": sink["sink"]}));
    publish(&node, ["a"]);
    wait_until("the suspension", || node.get(HOOK).json()["sink"]["suspended"] == true);
    node.restart();
    publish(&node, ["b"]);
    let view = node.put(HOOK, json!({"max_in_flight": 1})).expect(200);
    assert_eq!((&view["sink"]["suspended"], &view["lag"], &view["dead_letters"]), (&json!(true), &json!(2), &json!(0)));
    assert!(node.cli(&["subscription", "show", "orders", "hook"], b"").success().contains("(binary, suspended)"));
    assert_eq!(receiver.seen("ce-id"), ["a"]);

    gone.store(false, SeqCst);
    assert_eq!(node.put(HOOK, sink).expect(200)["sink"]["suspended"], false);
    wait_until_settled(&node);
    assert_eq!(receiver.seen("ce-id"), ["a", "a", "b"]);
}

#[test]
fn nothing_is_posted_without_consent_and_the_allowed_rate_is_kept() {
    let consents = Arc::new(AtomicBool::new(false));
    let has_consented = consents.clone();
    let receiver = Receiver::start(move |request| match &*request.method {
        "OPTIONS" if has_consented.load(SeqCst) => {
            answer(200, "webhook-allowed-origin: mesh.test\r\nwebhook-allowed-rate: 200\r\n", "")
        }
        _ => status(200),
    });
    let node = Node::builder().settings("[webhooks]\norigin = 'mesh.test'").start();
    subscribe(&node, json!({"max_attempts": 1, "sink": {"url": receiver.url(), "handshake": true}}));
    publish(&node, ["a", "b", "c"]);
    assert!(dead_letters(&node, 3)[0]["reason"].as_str().unwrap().contains("WebHook-Allowed-Origin"));
    assert!(receiver.requests().iter().all(|request| request.method == "OPTIONS"));

    consents.store(true, SeqCst);
    let asked = receiver.requests().len();
    node.post(&format!("{HOOK}/dead-letters/replay"), json!({})).expect(200);
    let requests = receiver.wait_for(asked + 4).split_off(asked);
    assert_eq!(requests.iter().map(|it| &*it.method).collect::<Vec<_>>(), ["OPTIONS", "POST", "POST", "POST"]);
    assert!(requests[3].at - requests[0].at >= Duration::from_millis(600));
    assert!(receiver.seen("webhook-request-origin").iter().all(|origin| origin == "mesh.test"));
}

#[test]
fn silent_sink_holds_its_own_share_and_no_more_and_a_new_url_takes_over_at_once() {
    let (silent, healthy) = (Receiver::start(|_| Reply::Silence), Receiver::start(|_| status(200)));
    let node = Node::builder().settings("[webhooks]\nconcurrency = 3\nconnections = 3").start();
    subscribe(&node, json!({"ack_timeout_ms": 600_000, "max_attempts": 1, "sink": {"url": silent.url()}}));
    publish(&node, 0..20);
    silent.wait_for(3);
    node.put(&format!("{TOPIC}/subscriptions/other"), json!({"sink": {"url": healthy.url()}})).expect(201);
    healthy.wait_for(20);
    assert_eq!((silent.requests().len(), healthy.connections()), (3, 1));

    node.put(HOOK, json!({"sink": {"url": healthy.url()}})).expect(200);
    wait_until_settled(&node);
    assert_eq!((silent.requests().len(), healthy.requests().len()), (3, 40));
}

#[test]
fn request_without_an_answer_fails_after_the_ack_timeout() {
    let (node, silent) = (Node::start(), Receiver::start(|_| Reply::Silence));
    subscribe(&node, json!({"ack_timeout_ms": 3000, "max_attempts": 1, "sink": {"url": silent.url()}}));
    publish(&node, ["a"]);
    assert_eq!(dead_letters(&node, 1)[0]["reason"], "the sink did not answer in 3000 ms (ack_timeout_ms)");
}

#[test]
fn sink_over_many_topics_is_told_each_events_topic() {
    let (receiver, (_node, admin)) = (Receiver::start(|_| status(204)), secured());
    admin.put("/v1/subscriptions/hook", json!({"topics": "orders.*", "sink": {"url": receiver.url()}})).expect(201);
    for (count, topic) in [(1, "orders.eu"), (2, "orders.us")] {
        admin.put(&format!("/v1/topics/{topic}"), json!({"partitions": 2})).expect(201);
        admin.publish(topic, &[event("same", "k")]);
        receiver.wait_for(count);
    }
    assert_eq!(receiver.seen("webhook-topic"), ["orders.eu", "orders.us"]);
    assert_ne!(receiver.seen("webhook-id")[0], receiver.seen("webhook-id")[1]);
    wait_until("both to be settled", || admin.get("/v1/subscriptions/hook").json()["lag"] == 0);
}

#[test]
fn ordered_sink_gets_added_partitions_after_the_events_from_before() {
    let is_open = Arc::new(AtomicBool::new(false));
    let gate = is_open.clone();
    let receiver =
        Receiver::start(move |it| status(if it.header("ce-id") != "old" || gate.load(SeqCst) { 204 } else { 500 }));
    let (node, sink) = (Node::start(), json!({"url": receiver.url()}));
    subscribe(&node, json!({"ordered": true, "backoff_ms": [20], "max_attempts": 1000, "sink": sink}));
    let moved = |key: &String| weirline_record::partition_for_key(key, 4).0 > 0;
    let key = (0..).map(|key: u32| key.to_string()).find(moved).unwrap();
    node.publish("orders", &[event("old", &key)]);
    node.put(TOPIC, json!({"partitions": 4})).expect(200);
    node.publish("orders", &[event("new", &key)]);
    receiver.wait_for(receiver.requests().len() + 2);
    is_open.store(true, SeqCst);
    wait_until_settled(&node);
    let mut ids = receiver.seen("ce-id");
    ids.dedup();
    assert_eq!(ids, ["old", "new"]);
}
