//! Events go in, the node is killed, and they come out unchanged and in order within each key. After another kill,
//! none comes again.

use std::collections::BTreeMap;

use serde_json::value::RawValue;
use serde_json::{Value, json};
use weirline_e2e::{Node, wait_until};

use super::{cli, lag};

const EVENTS: usize = 270;
const SUBSCRIPTION: &str = "/v1/topics/t/subscriptions/s";

#[derive(Clone, Copy)]
enum Transport {
    Quic,
    Http,
}

/// An object's members as their JSON text, so that comparing them sees key order and the spelling of numbers.
fn members(object: &str) -> BTreeMap<String, String> {
    let members: BTreeMap<String, &RawValue> = serde_json::from_str(object).unwrap();
    members.into_iter().map(|(name, text)| (name, text.get().to_owned())).collect()
}

/// Each key's events in their order. Events without a key have none, so each stands alone.
fn by_key<'a>(events: impl Iterator<Item = &'a str>) -> BTreeMap<String, Vec<BTreeMap<String, String>>> {
    let mut keys = BTreeMap::<_, Vec<_>>::new();
    for event in events.map(members) {
        let key = event.get("partitionkey").cloned().unwrap_or_else(|| format!("id {}", event["id"]));
        keys.entry(key).or_default().push(event);
    }
    keys
}

fn publish(node: &Node, transport: Transport, file: &str) {
    match transport {
        Transport::Quic => {
            let path = node.scratch().join("events.jsonl");
            std::fs::write(&path, file).unwrap();
            let said = node.cli(&["publish", "t", path.to_str().unwrap()], b"").success();
            assert!(said.starts_with("Published 270 events to t"), "{said}");
        }
        Transport::Http => {
            let body = format!("[{}]", file.lines().collect::<Vec<_>>().join(","));
            let headers = [("content-type", "application/cloudevents-batch+json")];
            node.send("POST", "/v1/topics/t/events", &headers, body.as_bytes()).expect(200);
        }
    }
}

/// One pull, acked.
fn pull(node: &Node) -> Vec<String> {
    let answer = node.post(&format!("{SUBSCRIPTION}/pull"), json!({ "max": 50, "wait_ms": 1000 }));
    answer.expect(200);
    let deliveries: Vec<Box<RawValue>> = serde_json::from_str(&members(&answer.text())["deliveries"]).unwrap();
    let deliveries: Vec<_> = deliveries.iter().map(|delivery| members(delivery.get())).collect();
    let ids: Vec<Value> = deliveries.iter().map(|delivery| delivery["delivery_id"].parse().unwrap()).collect();
    if !ids.is_empty() {
        let acked = node.post(&format!("{SUBSCRIPTION}/ack"), json!({ "delivery_ids": ids })).expect(200);
        assert!(acked["results"].as_array().unwrap().iter().all(|result| result["status"] == "ok"), "{acked}");
    }
    deliveries.into_iter().map(|delivery| delivery["event"].clone()).collect()
}

fn survives_kills(file: &str, cores: u16, transport: Transport) {
    assert_eq!(file.lines().count(), EVENTS);
    let mut node = Node::builder().cores(cores).start();
    cli(&node, "topic create t").success();
    cli(&node, "subscription create t s").success();
    publish(&node, transport, file);

    node.kill();
    node.restart();
    let mut received = Vec::new();
    match transport {
        Transport::Quic => {
            received.extend(cli(&node, "consume t --subscription s --max 270").success().lines().map(str::to_owned));
        }
        Transport::Http => wait_until("every event", || {
            received.extend(pull(&node));
            received.len() >= EVENTS
        }),
    }
    assert_eq!(received.len(), EVENTS);
    assert!(by_key(received.iter().map(String::as_str)) == by_key(file.lines()), "events changed, or changed order");

    node.kill();
    node.restart();
    assert_eq!(lag(&node), 0);
    match transport {
        Transport::Quic => assert_eq!(cli(&node, "consume t --subscription s --idle-exit 1").success(), ""),
        Transport::Http => assert_eq!(pull(&node), [""; 0]),
    }
}

/// Events of up to 27 KB, most under one key and some under none, with what careless JSON handling would change.
fn generated() -> String {
    let event = |number: usize| {
        let key = match number % 7 {
            0 => String::new(),
            1 | 2 => format!(r#""partitionkey":"key-{}","#, number % 23),
            _ => r#""partitionkey":"busy","#.to_owned(),
        };
        let filler = "é ".repeat(number * 33);
        let data = match number % 5 {
            0 => r#""data":null"#.to_owned(),
            1 => r#""data":"{\"a\": 1}""#.to_owned(),
            2 => r#""data_base64":"AP8=""#.to_owned(),
            _ => format!(r#""data":{{"z": 12345678901234567890123,"a":1.50,"text":"\u00e9\/{filler}"}}"#),
        };
        let required = format!(r#""specversion":"1.0","id":"{number}","source":"/tests","type":"made""#);
        format!(r#"{{{required},{key}"time":"2026-01-31T12:00:00.1200+05:30","count":{number},"final":false,{data}}}"#)
    };
    (0..EVENTS).map(|number| event(number) + "\n").collect()
}

#[test]
fn events_over_quic_survive_kills_on_one_core() {
    survives_kills(&generated(), 1, Transport::Quic);
}

#[test]
fn events_over_quic_survive_kills_on_two_cores() {
    survives_kills(&generated(), 2, Transport::Quic);
}

#[test]
fn events_over_http_survive_kills_on_one_core() {
    survives_kills(&generated(), 1, Transport::Http);
}

#[test]
fn events_over_http_survive_kills_on_two_cores() {
    survives_kills(&generated(), 2, Transport::Http);
}

#[test]
#[ignore = "needs ../shared/data"]
fn shared_data_events_survive_kills_over_both_transports_on_one_and_two_cores() {
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../../../shared/data/github-events/events.jsonl");
    let file = std::fs::read_to_string(path).unwrap();
    for transport in [Transport::Quic, Transport::Http] {
        survives_kills(&file, 1, transport);
        survives_kills(&file, 2, transport);
    }
}
