//! What comes out is what went in, in each mode of the binding.

use std::collections::BTreeMap;
use std::path::Path;

use serde_json::{Value, json};
use weirline_e2e::{Node, event};

use super::raw::Raw;
use super::{Api, BATCH, EVENTS, STRUCTURED, SUBSCRIPTION, TOPIC, field, ids};

#[test]
fn attributes_and_data_keep_their_text_in_pulls_pages_and_dead_letters() {
    let node = Node::start();
    let api = Api::subscribed(&node, json!({"max_attempts": 1}));
    let members = [
        r#""time":"2026-03-01T10:00:00.123456780+05:30""#,
        r#""count":7"#,
        r#""count":"7""#,
        r#""urgent":false"#,
        r#""data":{"z":123456789012345678901234567890,"a":1.10,"e":"\u00e9"}"#,
        "\"data\":{\n  \"spread\": [ 1,\r\n 2 ]\n}",
        r#""data":null"#,
        r#""data":"{\"looks\":\"like JSON\"}""#,
        r#""data_base64":"AP8A""#,
    ];
    let text = |member| format!(r#"{{"specversion":"1.0","id":"1","source":"/s","type":"t",{member}}}"#);
    let events = members.map(text);
    api.send("POST", EVENTS, &[STRUCTURED], events[0].as_bytes()).expect(200);
    api.send("POST", EVENTS, &[BATCH], format!("[{}]", events[1..].join(",\n")).as_bytes()).expect(200);

    let pulled = api.json("POST", &format!("{SUBSCRIPTION}/pull"), json!({"wait_ms": 30_000}));
    api.nack(pulled.json()["deliveries"].as_array().unwrap(), json!({}));
    api.wait_for_count("dead_letters", members.len() as u64);
    let page = api.bare("GET", &format!("{TOPIC}/partitions/0/events"));
    let dead = api.bare("GET", &format!("{SUBSCRIPTION}/dead-letters"));
    let expected: Vec<Value> = events.iter().map(|event| serde_json::from_str(event).unwrap()).collect();
    for (response, list) in [(pulled, "deliveries"), (page, "events"), (dead, "dead_letters")] {
        assert_eq!(field(response.json()[list].as_array().unwrap(), "event"), expected, "{list}");
        for member in members {
            assert!(response.text().contains(member), "{member} is not in {}", response.text());
        }
    }
}

#[test]
fn binary_mode_decodes_headers_once_and_keeps_any_body() {
    let node = Node::start();
    let api = Api::subscribed(&node, json!({}));
    let required = [("ce-specversion", "1.0"), ("ce-id", "1"), ("ce-source", "/s"), ("ce-type", "t")];
    let cases: [(&[_], &[u8], Value); 4] = [
        (
            &[("ce-subject", "caf%C3%A9 100% %2541"), ("CE-MethodName", "\"a b\"")],
            b"",
            json!({"subject": "café 100% %41", "methodname": "a b"}),
        ),
        (&[("content-type", "application/json")], b"[1]", json!({"datacontenttype": "application/json", "data": [1]})),
        (
            &[("content-type", "application/json")],
            b"[1",
            json!({"datacontenttype": "application/json", "data_base64": "WzE="}),
        ),
        (&[("content-type", "image/png")], b"\0\xff\0", json!({"datacontenttype": "image/png", "data_base64": "AP8A"})),
    ];
    for (headers, body, mut expected) in cases {
        api.send("POST", EVENTS, &[&required, headers].concat(), body).expect(200);
        required.iter().for_each(|(name, value)| expected[&name[3..]] = json!(value));
        assert_eq!(api.take("", 1)[0]["event"], expected);
    }
}

#[test]
fn results_follow_the_request_and_a_key_stays_in_order_on_two_cores() {
    let node = Node::builder().cores(2).start();
    let api = Api::new(&node);
    api.json("PUT", TOPIC, json!({"partitions": 4})).expect(201);
    assert_eq!(api.publish(&[]), Vec::<Value>::new());
    let events: Vec<Value> = (0..100).map(|id| event(id, &format!("key{}", id % 10))).collect();
    let results = api.publish(&events);
    let pages = [0, 1, 2, 3].map(|partition| api.get(&format!("{TOPIC}/partitions/{partition}/events")));
    for (index, result) in results.iter().enumerate() {
        let [partition, offset] = ["partition", "offset"].map(|name| result[name].as_u64().unwrap() as usize);
        let stored = &pages[partition]["events"][offset];
        assert_eq!((&stored["offset"], &stored["event"]), (&json!(offset), &events[index]));
        if let Some(later) = results.get(index + 10) {
            assert!(later["partition"] == partition && later["offset"].as_u64().unwrap() as usize > offset);
        }
    }
}

#[test]
fn chunked_batch_is_stored_whole() {
    let node = Node::start();
    let api = Api::subscribed(&node, json!({}));
    let body = json!((0..3000).map(|id| event(id, "k")).collect::<Vec<_>>()).to_string();
    let mut raw = Raw::connect(&node);
    raw.head("POST", EVENTS, &[&format!("content-type: {}", BATCH.1), "transfer-encoding: chunked"]);
    for chunk in body.as_bytes().chunks(10_000) {
        raw.write(format!("{:x}\r\n", chunk.len())).write(chunk).write("\r\n");
    }
    assert_eq!(raw.write("0\r\n\r\n").response().expect(200)["results"][2999]["offset"], 2999);
    assert_eq!(api.get(&format!("{TOPIC}/partitions/0/events?offset=2999"))["events"][0]["event"], event(2999, "k"));
}

#[test]
fn dedup_by_content_stores_another_event_with_a_used_id_once_also_after_a_kill() {
    let mut node = Node::start();
    let api = Api::subscribed(&node, json!({}));
    api.json("PUT", TOPIC, json!({"dedup_window_ms": 3_600_000})).expect(200);
    let offsets = |dedup: &str, keys: &[&str]| {
        let events = Value::from_iter(keys.iter().map(|key| event("a", key))).to_string();
        let batch = [("content-type", "application/cloudevents-batch+json")];
        let answer = api.send("POST", &format!("{TOPIC}/events?dedup={dedup}"), &batch, events.as_bytes()).expect(200);
        field(answer["results"].as_array().unwrap(), "offset")
    };
    assert_eq!(offsets("id", &["k", "l"]), [0, 0]);
    assert_eq!(offsets("content", &["l", "k", "m", "l"]), [1, 0, 2, 1]);
    node.restart();
    assert_eq!(offsets("content", &["k", "l", "m", "n"]), [0, 1, 2, 3]);
    assert_eq!(offsets("id", &["o"]), [3]);
}

#[test]
fn duplicate_within_the_window_gets_its_first_position_also_after_a_kill() {
    let mut node = Node::start();
    let api = Api::subscribed(&node, json!({}));
    api.json("PUT", TOPIC, json!({"dedup_window_ms": 3_600_000})).expect(200);
    let mut other_source = event("a", "k");
    other_source["source"] = json!("/other");
    let first = api.publish(&[event("a", "k"), event("b", "k"), event("a", "k"), other_source]);
    assert_eq!(field(&first, "offset"), [0, 1, 0, 2]);
    assert_eq!(field(&first, "duplicate"), [false, false, true, false]);
    node.restart();
    let second = api.publish(&[event("b", "k"), event("c", "k")]);
    assert_eq!(
        (field(&second, "offset"), field(&second, "duplicate")),
        (vec![json!(1), json!(3)], vec![json!(true), json!(false)])
    );
    assert_eq!(ids(&api.take("", 4)), ["a", "b", "a", "c"]);
    api.assert_nothing_for("");
}

#[test]
#[ignore = "needs ../shared/data"]
fn shared_data_github_events_survive_a_kill_unchanged_and_come_once() {
    let file = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../../shared/data/github-events/events.jsonl");
    let text = std::fs::read_to_string(file).unwrap();
    let lines: Vec<&str> = text.lines().collect();
    assert_eq!(lines.len(), 270);
    let by_key = |events: Vec<Value>| {
        let mut keys = BTreeMap::<String, Vec<Value>>::new();
        events.into_iter().for_each(|event| keys.entry(event["partitionkey"].to_string()).or_default().push(event));
        keys
    };
    for cores in [1, 2] {
        let mut node = Node::builder().cores(cores).start();
        let api = Api::new(&node);
        api.bare("PUT", TOPIC).expect(201);
        api.bare("PUT", SUBSCRIPTION).expect(201);
        api.send("POST", EVENTS, &[BATCH], format!("[{}]", lines.join(",")).as_bytes()).expect(200);
        node.restart();
        let received = field(&node.consume("orders", "billing", 270), "event");
        assert!(by_key(received) == by_key(lines.iter().map(|line| serde_json::from_str(line).unwrap()).collect()));
        node.restart();
        api.assert_nothing_for("");
    }
}
