//! HTTP/2 with prior knowledge: the same answers, limits, deadlines and drain as HTTP/1.1.

use std::io::{Read, Write};
use std::net::TcpStream;

use futures_util::future::join_all;
use h2::{Reason, RecvStream};
use serde_json::{Value, json};
use weirline_e2e::{DEADLINE, Node, event, wait_until};

use super::api::assert_problem;
use super::raw2::{Connection, next_piece};
use super::{Api, BATCH, EVENTS, STRUCTURED, SUBSCRIPTION, TOPIC, ids};

const PREFACE_AND_SETTINGS: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\x04\0\0\0\0\0";
const GOAWAY: u8 = 7;

fn run(test: impl Future<Output = ()>) {
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
    runtime.block_on(async { tokio::time::timeout(DEADLINE * 2, test).await.expect("the test should end") });
}

fn start(settings: &str) -> (Node, Api) {
    let node = Node::builder().settings(settings).start();
    let api = Api::subscribed(&node, json!({}));
    (node, api)
}

fn large(id: impl ToString, bytes: usize) -> Value {
    let mut event = event(id, "k");
    event["data"] = json!("a".repeat(bytes));
    event
}

async fn open_stream(connection: &Connection) -> RecvStream {
    let (head, body) = connection.begin("GET", &format!("{SUBSCRIPTION}/stream"), &[]).await.end("").head().await;
    assert_eq!((head.status, head.header("content-type")), (200, Some("text/event-stream")));
    body
}

async fn next_delivery(stream: &mut RecvStream) -> Value {
    let mut text = String::new();
    loop {
        text += str::from_utf8(&next_piece(stream).await.unwrap()).unwrap();
        if let Some((data, _)) = text.split_once("\ndata: ").and_then(|(_, rest)| rest.split_once('\n')) {
            return serde_json::from_str(data).unwrap();
        }
    }
}

/// A client that sends `frames` and never answers one.
fn silent_client(node: &Node, frames: &[u8]) -> TcpStream {
    let mut tcp = TcpStream::connect(node.http_address()).unwrap();
    tcp.set_read_timeout(Some(DEADLINE)).unwrap();
    tcp.write_all(&[PREFACE_AND_SETTINGS, frames].concat()).unwrap();
    tcp.peek(&mut [0]).unwrap();
    tcp
}

/// Reads until the node closes the connection, and gives the kind of the last frame.
fn last_frame(mut tcp: TcpStream) -> u8 {
    let (mut input, mut at) = (Vec::new(), 0);
    tcp.read_to_end(&mut input).unwrap();
    loop {
        let next = at + 9 + usize::from(u16::from_be_bytes([input[at + 1], input[at + 2]]));
        if next == input.len() {
            return input[at + 3];
        }
        at = next;
    }
}

#[test]
fn one_connection_carries_a_stream_its_acks_publishes_and_refusals() {
    run(async {
        let (node, api) = start("");
        let mut connection = Connection::open(&node).await;
        let mut stream = open_stream(&connection).await;
        let sent = large("large", 700_000);
        connection.send("POST", EVENTS, &[STRUCTURED], &sent).await.expect(200);
        let delivery = next_delivery(&mut stream).await;
        assert!(delivery["event"] == sent);
        let ack = json!({"delivery_ids": [delivery["delivery_id"]]});
        let acked = connection.send("POST", &format!("{SUBSCRIPTION}/ack"), &[], ack).await;
        assert_eq!(acked.expect(200)["results"][0]["status"], "ok");

        let page = connection.send("GET", &format!("{TOPIC}/partitions/0/events"), &[], "").await;
        assert!(page.expect(200)["events"][0]["event"] == sent);
        let head = connection.send("HEAD", "/healthz", &[], "").await;
        assert_eq!((head.status, head.header("content-length"), head.body.len()), (200, Some("16"), 0));
        let unread = connection.send("POST", "/v1/topics/absent/events", &[STRUCTURED], &sent).await;
        assert_problem(&unread, 404, "not_found", "absent");

        api.publish_ids(&["open"]);
        assert_eq!(next_delivery(&mut stream).await["event"]["id"], "open");
        drop(stream);
        assert_eq!(ids(&api.take("", 1)), ["open"]);

        assert_eq!(connection.send("DELETE", SUBSCRIPTION, &[], "").await.status, 204);
        connection.host = "rebound.example".into();
        assert_problem(&connection.send("GET", TOPIC, &[], "").await, 403, "foreign_origin", "rebound.example");
    });
}

#[test]
fn bodies_that_wait_for_memory_hold_up_no_other_on_their_connection() {
    run(async {
        let (node, api) = start("[storage]\npublish_memory_bytes = 500000\n[http]\nbody_timeout_ms = 60000");
        let connection = Connection::open(&node).await;
        let publish = async |id| {
            let body = large(id, 400_000).to_string();
            let length = body.len().to_string();
            connection.send("POST", EVENTS, &[STRUCTURED, ("content-length", &length)], body).await.expect(200);
        };
        join_all((0..12).map(publish)).await;
        assert_eq!(api.get(TOPIC)["partition_states"][0]["end_offset"], 12);
    });
}

#[test]
fn headers_and_bodies_have_the_same_limits_and_a_body_that_is_broken_off_is_not_stored() {
    run(async {
        let (node, api) = start("[http]\nheader_bytes = 8192\nbody_timeout_ms = 1000\n[limits]\nbatch_bytes = 100000");
        let connection = Connection::open(&node).await;
        let padded = async |headers: &[(&str, &str)]| connection.send("GET", "/healthz", headers, "").await;
        assert_problem(&padded(&[("x", &"a".repeat(9000))]).await, 431, "headers_too_large", "http.header_bytes");
        assert_problem(&padded(&[("x", "a"); 257]).await, 431, "headers_too_large", "256 headers");
        assert_eq!(padded(&[("x", &"a".repeat(30_000))]).await.status, 431);

        let announced = connection.begin("POST", EVENTS, &[BATCH, ("content-length", "100001")]).await;
        assert_problem(&announced.response().await, 413, "too_large", "limits.batch_bytes");
        let unannounced = connection.send("POST", EVENTS, &[BATCH], " ".repeat(100_001)).await;
        assert_problem(&unannounced, 413, "too_large", "limits.batch_bytes");
        let slow = connection.begin_post(EVENTS, &[BATCH]).await;
        assert_problem(&slow.response().await, 408, "request_timeout", "http.body_timeout_ms");

        let binary = [("ce-specversion", "1.0"), ("ce-id", "1"), ("ce-source", "/s"), ("ce-type", "t")];
        for reason in [Reason::CANCEL, Reason::NO_ERROR] {
            let mut half = connection.begin_post(EVENTS, &binary).await;
            half.body.send_data("the first half".into(), false).unwrap();
            padded(&[]).await.expect(200);
            half.body.send_reset(reason);
        }
        let whole = connection.send("POST", EVENTS, &binary, "all of it").await;
        assert_eq!(whole.expect(200)["results"][0]["offset"], 0);
        assert_eq!(api.get(TOPIC)["partition_states"][0]["end_offset"], 1);
    });
}

#[test]
fn connections_and_their_further_requests_are_both_bounded() {
    run(async {
        let (node, _) = start("[http]\nconnections = 2");
        let served = async || loop {
            let connection = Connection::open(&node).await;
            if connection.send("GET", "/healthz", &[], "").await.status == 200 {
                return connection;
            }
        };
        let (first, second) = (served().await, served().await);
        let refused = Connection::open(&node).await.send("GET", "/healthz", &[], "").await;
        assert_problem(&refused, 503, "too_many_connections", "http.connections");

        let mut streams = vec![open_stream(&first).await, open_stream(&first).await, open_stream(&first).await];
        assert_problem(&first.send("GET", "/healthz", &[], "").await, 503, "overloaded", "http.connections");
        second.send("GET", "/healthz", &[], "").await.expect(200);
        streams.pop();
        while first.send("GET", "/healthz", &[], "").await.status != 200 {}
    });
}

#[test]
fn unfinished_headers_end_their_connection() {
    let node = Node::builder().settings("[http]\nheader_timeout_ms = 500\nidle_timeout_ms = 600000").start();
    // A HEADERS frame that promises a CONTINUATION.
    assert_eq!(last_frame(silent_client(&node, b"\0\0\x01\x01\0\0\0\0\x01\x82")), GOAWAY);
}

#[test]
fn idle_connection_is_closed_and_a_stream_that_is_not_read_hands_its_deliveries_on() {
    run(async {
        let (node, api) = start("[http]\nidle_timeout_ms = 1000");
        assert_eq!(last_frame(silent_client(&node, b"")), GOAWAY);

        let connection = Connection::open(&node).await;
        let mut stream = open_stream(&connection).await;
        api.publish(&[large("large", 200_000)]);
        // No room is made for more than the first 64 KiB.
        while stream.data().await.unwrap().is_ok() {}
        assert_eq!(ids(&api.take("", 1)), ["large"]);
    });
}

#[test]
fn stop_answers_what_is_in_flight_and_does_not_wait_for_an_idle_client() {
    run(async {
        let (mut node, api) = start("[http]\ndrain_ms = 600000\nbody_timeout_ms = 600000\nidle_timeout_ms = 600000");
        let (idle, connection) = (silent_client(&node, b""), Connection::open(&node).await);
        let mut stream = open_stream(&connection).await;
        let pull = connection.begin_post(&format!("{SUBSCRIPTION}/pull"), &[]).await.end(json!({"wait_ms": 300_000}));
        let publish = connection.begin_post(EVENTS, &[STRUCTURED]).await;
        node.process().signal(libc::SIGTERM);
        wait_until("the listener to close", || TcpStream::connect(node.http_address()).is_err());

        assert_eq!(pull.response().await.expect(200)["deliveries"], json!([]));
        while next_piece(&mut stream).await.is_some() {}
        publish.end(event("late", "k")).response().await.expect(200);
        connection.driver.await.unwrap().unwrap();
        node.process().finish().success();
        assert_eq!(last_frame(idle), GOAWAY);
        node.restart();
        assert_eq!(ids(&api.take("", 1)), ["late"]);
    });
}
