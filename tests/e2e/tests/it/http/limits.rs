//! Limits on sizes, time, memory and connections, and the drain at shutdown.

use std::net::TcpStream;

use serde_json::json;
use weirline_e2e::{Node, event, wait_for, wait_until};

use super::api::assert_problem;
use super::raw::{Raw, Stream};
use super::{Api, BATCH, EVENTS, STRUCTURED, TOPIC};

fn node_with(http: &str) -> Node {
    Node::builder().settings(&format!("[http]\n{http}")).start()
}

#[test]
fn large_headers_are_refused_but_an_event_may_have_every_attribute() {
    let node = node_with("header_bytes = 8192");
    let api = Api::subscribed(&node, json!({}));
    let padding = format!("x-padding: {}", "a".repeat(9000));
    let response = Raw::connect(&node).head("GET", "/healthz", &[&padding]).response();
    assert_problem(&response, 431, "headers_too_large", "http.header_bytes");

    let names: Vec<String> = (0..124).map(|index| format!("ce-x{index}")).collect();
    let mut headers = vec![("ce-specversion", "1.0"), ("ce-id", "1"), ("ce-source", "/s"), ("ce-type", "t")];
    headers.extend(names.iter().map(|name| (name.as_str(), "v")));
    api.send("POST", EVENTS, &headers, b"").expect(200);
}

#[test]
fn large_body_is_refused_before_it_is_sent() {
    let node = node_with("json_bytes = 1000");
    Api::subscribed(&node, json!({}));
    let announce = |method, target, length: u64| {
        Raw::connect(&node)
            .head(method, target, &[&format!("content-length: {length}"), "expect: 100-continue"])
            .response()
    };
    assert_problem(&announce("POST", EVENTS, (16 << 20) + 1), 413, "too_large", "limits.batch_bytes");
    assert_problem(&announce("PUT", TOPIC, 1001), 413, "too_large", "http.json_bytes");
    assert_problem(&announce("POST", "/v1/topics/absent/events", 1 << 20), 404, "not_found", "absent");

    let mut endless = Raw::connect(&node);
    endless.head("PUT", TOPIC, &["transfer-encoding: chunked"]).write(format!("3e9\r\n{}\r\n", " ".repeat(1001)));
    assert_problem(&endless.response(), 413, "too_large", "http.json_bytes");
    endless.assert_closed();
}

#[test]
fn client_that_sends_all_of_a_refused_body_still_gets_the_answer() {
    let node = Node::start();
    let mut raw = Raw::connect(&node);
    raw.head("PUT", TOPIC, &[&format!("content-length: {}", 12 << 20)]).write(vec![b' '; 12 << 20]);
    assert_problem(&raw.response(), 413, "too_large", "http.json_bytes");
}

#[test]
fn slow_headers_slow_bodies_and_idle_connections_are_ended() {
    let node = node_with("header_timeout_ms = 1000\nbody_timeout_ms = 1000\nidle_timeout_ms = 2000");
    Api::subscribed(&node, json!({}));
    let [mut silent, mut idle, mut head, mut body] = [(); 4].map(|()| Raw::connect(&node));
    idle.head("GET", "/healthz", &[]);
    head.write("GET /healthz HTTP/1.1\r\nhost: loc");
    body.head("POST", EVENTS, &["content-length: 100"]).write("{");
    let mut waiting = Raw::long_poll(&node);

    assert_problem(&head.response(), 408, "request_timeout", "http.header_timeout_ms");
    assert_eq!(assert_problem(&body.response(), 408, "request_timeout", "http.body_timeout_ms")["outcome"], "rejected");
    idle.response().expect(200);
    for raw in [&mut silent, &mut idle, &mut head, &mut body] {
        raw.assert_closed();
    }
    // This connection is younger than the pull, so by its end the pull has outlived every limit.
    Raw::connect(&node).assert_closed();
    node.publish("orders", &[event("late", "k")]);
    assert_eq!(waiting.response().expect(200)["deliveries"][0]["event"]["id"], "late");
}

#[test]
fn connection_over_the_limit_is_told_to_retry() {
    let node = node_with("connections = 3");
    let served = || {
        let mut raw = Raw::connect(&node);
        (raw.head("GET", "/healthz", &[]).response().status == 200).then_some(raw)
    };
    let held = [(); 3].map(|()| wait_for("a connection", served));
    let refused = Raw::connect(&node).head("GET", "/healthz", &[]).response();
    assert_problem(&refused, 503, "too_many_connections", "http.connections");
    assert_eq!(refused.header("retry-after"), Some("1"));
    drop(held);
    wait_for("a connection", served);
}

#[test]
fn publish_waits_for_memory_before_its_body_is_read_and_acks_do_not() {
    let settings = "[storage]\npublish_memory_bytes = 10000\n[http]\nbody_timeout_ms = 600000";
    let node = Node::builder().settings(settings).start();
    let api = Api::subscribed(&node, json!({}));
    api.publish_ids(&["first"]);
    let mut hog = Raw::connect(&node);
    hog.begin(EVENTS, BATCH.1, 10_000);

    let body = event("second", "k").to_string();
    let mut waiting = Raw::connect(&node);
    waiting.head(
        "POST",
        EVENTS,
        &["content-type: application/cloudevents+json", &format!("content-length: {}", body.len())],
    );
    waiting.write(body);
    wait_until("it to wait", || node.get("/metrics").text().contains("weirline_publish_memory_waiters 1\n"));
    api.ack(&api.take("", 1));
    api.assert_nothing_for("");
    drop(hog);
    assert_eq!(waiting.response().expect(200)["results"][0]["offset"], 1);
}

#[test]
fn client_that_reads_nothing_holds_bounded_memory_and_is_closed() {
    let node = node_with("unsent_bytes = 1000\nbody_timeout_ms = 1000\nidle_timeout_ms = 3000");
    let api = Api::subscribed(&node, json!({}));
    let mut large = event("large", "k");
    large["data"] = json!("x".repeat(900_000));
    api.publish(&[large]);
    let browse = format!("{TOPIC}/partitions/0/events");
    let mut deaf = Raw::connect(&node);
    for _ in 0..100 {
        deaf.head("GET", &browse, &[]);
    }
    let nothing = format!("{browse}?offset=1");
    let refused =
        wait_for("unread answers to pile up", || Some(api.bare("GET", &nothing)).filter(|it| it.status != 200));
    assert_problem(&refused, 503, "overloaded", "http.unsent_bytes");
    wait_until("the connection to be closed", || api.bare("GET", &nothing).status == 200);
}

#[test]
fn shutdown_finishes_a_publish_in_flight_and_ends_pulls_and_streams() {
    let mut node = node_with("drain_ms = 600000\nbody_timeout_ms = 600000\nidle_timeout_ms = 600000");
    let api = Api::subscribed(&node, json!({}));
    let body = event("last", "k").to_string();
    let [mut idle, mut publish] = [(); 2].map(|()| Raw::connect(&node));
    idle.head("GET", "/healthz", &[]).response().expect(200);
    publish.begin(EVENTS, STRUCTURED.1, body.len());
    let (mut pull, mut stream) = (Raw::long_poll(&node), Stream::open(&node, ""));

    node.process().signal(libc::SIGTERM);
    assert_eq!(pull.response().expect(200), json!({"deliveries": []}));
    assert_eq!(stream.event(), None);
    idle.assert_closed();
    wait_until("the listener to close", || TcpStream::connect(node.http_address()).is_err());
    publish.write(body).response().expect(200);
    node.process().finish().success();

    node.restart();
    assert_eq!(super::ids(&api.take("", 1)), ["last"]);
}

#[test]
fn shutdown_does_not_wait_for_ever_for_a_stalled_request() {
    let mut node = node_with("drain_ms = 100\nbody_timeout_ms = 600000");
    Api::subscribed(&node, json!({}));
    let mut stalled = Raw::connect(&node);
    stalled.begin(EVENTS, STRUCTURED.1, 100);
    node.stop();
    assert!(node.log().contains("http.drain_ms"));
    stalled.assert_closed();
}
