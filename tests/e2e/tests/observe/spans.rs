//! Spans, as a collector of the test's own receives them.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpListener;
use std::sync::mpsc::{Receiver, channel};

use serde_json::{Value, json};
use weirline_e2e::{DEADLINE, Node, event, run, wait_until};

use crate::metric;

const PARENT: &str = "00f067aa0ba902b7";

/// Answers with each of `statuses` in turn, and then with 200. It hands on the head and body of what it takes.
fn collector(statuses: &'static [u16]) -> (String, Receiver<(String, Value)>) {
    let (listener, (sender, requests)) = (TcpListener::bind("127.0.0.1:0").unwrap(), channel());
    let endpoint = format!("http://{}", listener.local_addr().unwrap());
    std::thread::spawn(move || {
        for (stream, status) in listener.incoming().zip(statuses.iter().copied().chain(std::iter::repeat(200))) {
            let (mut stream, mut head) = (BufReader::new(stream.unwrap()), String::new());
            while stream.read_line(&mut head).unwrap() > 2 {}
            let length = head.lines().find_map(|line| line.strip_prefix("content-length: ")).unwrap();
            let mut body = vec![0; length.parse().unwrap()];
            stream.read_exact(&mut body).unwrap();
            if status == 200 && sender.send((head, serde_json::from_slice(&body).unwrap())).is_err() {
                return;
            }
            let answer = format!("HTTP/1.1 {status} Status\r\nconnection: close\r\ncontent-length: 2\r\n\r\n{{}}");
            let _ = stream.get_mut().write_all(answer.as_bytes());
        }
    });
    (endpoint, requests)
}

/// `rank` is the first of the trace id's last seven bytes, which decide whether a ratio takes it.
fn traced(id: &str, rank: u8, flags: u8) -> Value {
    let mut event = event(id, "k");
    event["traceparent"] = json!(format!("00-4bf92f3577b34da6a3{rank:02x}929d0e0e4736-{PARENT}-{flags:02x}"));
    event["tracestate"] = json!("vendor=1");
    event
}

fn start(otlp: &str) -> Node {
    let node = Node::builder().settings(&format!("[otlp]\n{otlp}")).start();
    node.put("/v1/topics/orders", json!({"partitions": 1})).expect(201);
    node
}

#[test]
fn sampled_event_gets_spans_under_its_traceparent_which_stays_as_it_was() {
    let (endpoint, requests) = collector(&[503]);
    let node = start(&format!("endpoint = {endpoint:?}\nsample_ratio = 0.5\nheaders = {{ x-key = \"secret\" }}"));
    node.put("/v1/topics/orders/subscriptions/billing", json!({})).expect(201);
    let events = [event("plain", "k"), traced("unsampled", 1, 0), traced("beyond", 0x80, 1), traced("taken", 0x7f, 1)];
    node.publish("orders", &events);
    let delivered: Vec<Value> =
        node.consume("orders", "billing", 4).into_iter().map(|mut it| it["event"].take()).collect();
    assert_eq!(delivered, events);

    let mut spans = Vec::new();
    while spans.last().is_none_or(|span: &Value| span["name"] != "deliver orders") {
        let (head, body) = requests.recv_timeout(DEADLINE).unwrap();
        assert!(head.starts_with("POST /v1/traces ") && head.contains("content-type: application/json\r\n"), "{head}");
        assert!(head.contains("x-key: secret\r\n"), "{head}");
        let resource = &body["resourceSpans"][0];
        assert_eq!(
            resource["resource"]["attributes"][0],
            json!({"key": "service.name", "value": {"stringValue": "weirline"}})
        );
        spans.extend(resource["scopeSpans"][0]["spans"].as_array().unwrap().iter().cloned());
    }
    assert_eq!(
        spans.iter().map(|span| span["name"].as_str().unwrap()).collect::<Vec<_>>(),
        ["store orders", "deliver orders"]
    );
    for span in &spans {
        let trace = json!("4bf92f3577b34da6a37f929d0e0e4736");
        assert_eq!(
            [&span["traceId"], &span["parentSpanId"], &span["traceState"]],
            [&trace, &json!(PARENT), &json!("vendor=1")]
        );
        assert_eq!([&span["links"][0]["traceId"], &span["links"][0]["spanId"]], [&trace, &json!(PARENT)]);
        let time = |key: &str| span[key].as_str().unwrap().parse::<u64>().unwrap();
        assert!(1 << 60 < time("startTimeUnixNano") && time("startTimeUnixNano") <= time("endTimeUnixNano"));
        let attributes = span["attributes"].as_array().unwrap();
        assert!(attributes.contains(&json!({"key": "cloudevents.event_id", "value": {"stringValue": "taken"}})));
        assert!(attributes.contains(&json!({"key": "weirline.offset", "value": {"intValue": "3"}})));
    }
    assert_ne!(spans[0]["spanId"], spans[1]["spanId"]);
    wait_until("the count", || metric(&node, "exported_spans_total") == 2.0);
}

#[test]
fn collector_that_never_answers_costs_spans_and_no_events() {
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    let mut node = start(&format!("endpoint = \"http://{}/v1/traces\"", silent.local_addr().unwrap()));
    assert_eq!(node.publish("orders", &vec![traced("one", 1, 1); 9_000]).len(), 9_000);
    assert!(metric(&node, "dropped_spans_total") >= 9_000.0 - 8_192.0 - 512.0);
    node.stop();
}

#[test]
fn unusable_otlp_settings_stop_the_start_and_are_named() {
    for (table, named) in [
        ("endpoint = \"127.0.0.1:4318\"", "otlp.endpoint"),
        ("endpoint = \"http://127.0.0.1:4318\"\nsample_ratio = 5", "otlp.sample_ratio"),
        ("endpoint = \"http://127.0.0.1:4318\"\nheaders = { \"a b\" = \"c\" }", "otlp.headers"),
        ("endpoint = \"http://127.0.0.1:4318\"\nca_file = \"/dev/null\"", "otlp.ca_file"),
    ] {
        run(Node::builder().settings(&format!("[otlp]\n{table}")).build().serve_command(), b"")
            .assert_fails(1, &[named]);
    }
}
