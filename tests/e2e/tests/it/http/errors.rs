//! Each class of error: its status, its code, and a detail that names the cause.

use serde_json::json;
use weirline_e2e::{Node, event, wait_for};

use super::api::assert_problem;
use super::raw::Raw;
use super::{Api, BATCH, EVENTS, STRUCTURED, SUBSCRIPTION, TOPIC};

#[test]
fn bad_request_is_refused_with_its_cause() {
    let node = Node::start();
    let api = Api::subscribed(&node, json!({}));
    let invalid = (400, "invalid_request");
    let cases = [
        ("PUT T", r#"{"partitons": 1}"#, invalid, r#"did you mean "partitions"?"#),
        ("PUT T", r#"{"partitions": "1"}"#, invalid, "partitions: invalid type"),
        ("PUT T", "{", invalid, "not valid JSON"),
        ("PUT T2", r#"{"partitions": 0}"#, invalid, "partitions"),
        ("PUT T2", r#"{"partitions": 4097}"#, invalid, "4096"),
        ("PUT /v1/topics/a%2Fb", "", invalid, "not a valid topic name"),
        ("PUT /v1/topics/%FF", "", invalid, "not a valid topic name"),
        ("PUT T/subscriptions/-a", "", invalid, "not a valid subscription name"),
        ("PUT S", r#"{"mode": "broadcast"}"#, (409, "conflict"), "mode"),
        ("PUT S2", r#"{"start": "soon"}"#, invalid, "RFC 3339"),
        ("PUT S2", r#"{"filters": [{"sql": "a ="}]}"#, (400, "invalid_filter"), "filters[0].sql, column 4"),
        ("PUT S", r#"{"filters": [{"sql": "time >= '2026-12-30'"}]}"#, (400, "invalid_filter"), "time LIKE"),
        ("PUT S2", r#"{"filters": [{"exact": {"data": "a"}}]}"#, (400, "invalid_filter"), "no event can match"),
        ("GET T/partitions/x/events", "", invalid, "partition must be a whole number"),
        ("GET T/partitions/0/events?offset=-1", "", invalid, "offset must be a whole number"),
        ("GET T/partitions/0/events?ofset=1", "", invalid, r#"did you mean "offset"?"#),
        ("GET T/partitions/0/events?max=1&max=2", "", invalid, "given twice"),
        ("GET T/partitions/1/events", "", (404, "not_found"), "partition"),
        ("DELETE S/dead-letters?subscriber=a", "", invalid, "unknown query parameter"),
        ("POST S/ack", "", invalid, "delivery_ids"),
        ("POST S/seek", "{}", invalid, "offsets"),
        ("POST S2/pull", "", (404, "not_found"), "billing2"),
        ("GET S2/stream", "", (404, "not_found"), "billing2"),
        ("DELETE T2", "", (404, "not_found"), "orders2"),
        ("POST /v1/cluster/nodes/9/drain", "", (404, "not_found"), "9"),
        ("GET /v2/topics", "", (404, "no_such_route"), "/openapi.json"),
        ("PATCH T", "{}", (405, "method_not_allowed"), "PUT, GET, HEAD, DELETE"),
    ];
    for (request, body, (status, code), detail) in cases {
        let request = request.replace(" T", &format!(" {TOPIC}")).replace(" S", &format!(" {SUBSCRIPTION}"));
        let (method, target) = request.split_once(' ').unwrap();
        assert_problem(&api.send(method, target, &[], body.as_bytes()), status, code, detail);
    }
    assert_eq!(api.bare("PUT", EVENTS).header("allow"), Some("POST, OPTIONS, GET, HEAD"));
    assert_eq!(api.get("/v1/topics")["topics"].as_array().unwrap().len(), 1);
}

#[test]
fn failed_publish_says_rejected_and_stores_nothing() {
    let node = Node::builder().settings("[limits]\nevent_bytes = 2000\nbatch_bytes = 100000").start();
    let api = Api::new(&node);
    api.json("PUT", TOPIC, json!({"partitions": 2, "required_attributes": ["partitionkey"]})).expect(201);
    let third = |change: fn(&mut serde_json::Value)| {
        let mut events = [event(0, "a"), event(1, "b"), event(2, "c")];
        change(&mut events[2]);
        api.try_publish(&events)
    };
    let by_index = [
        (third(|event| event["id"] = json!("")), 400, "invalid_event", "\"id\""),
        (third(|event| event["bad-name"] = json!(1)), 400, "invalid_event", "bad-name"),
        (
            third(|event| drop(event.as_object_mut().unwrap().remove("partitionkey"))),
            400,
            "invalid_event",
            "partitionkey",
        ),
        (third(|event| event["data"] = json!("x".repeat(2000))), 413, "too_large", "limits.event_bytes"),
    ];
    for (response, status, code, detail) in by_index {
        let problem = assert_problem(&response, status, code, detail);
        assert_eq!((&problem["outcome"], &problem["index"]), (&json!("rejected"), &json!(2)));
    }
    let post = |headers: &[(&str, &str)], body: &[u8]| api.send("POST", EVENTS, headers, body);
    let whole = [
        (post(&[("content-type", "application/json")], b"{}"), 415, "unsupported_media_type", "ce- headers"),
        (post(&[STRUCTURED, ("content-encoding", "br")], b"{}"), 415, "unsupported_media_type", "gzip, zstd"),
        (post(&[STRUCTURED], b"{"), 400, "invalid_event", "line 1"),
        (post(&[("ce-id", "1"), ("ce-specversion", "1.0"), ("ce-type", "t")], b""), 400, "invalid_event", "source"),
        (post(&[BATCH], &[b' '; 100_001]), 413, "too_large", "limits.batch_bytes"),
        (api.send("POST", "/v1/topics/absent/events", &[BATCH], b"[]"), 404, "not_found", "absent"),
    ];
    for (response, status, code, detail) in whole {
        assert_eq!(assert_problem(&response, status, code, detail)["outcome"], "rejected");
    }
    assert_eq!(super::field(api.get(TOPIC)["partition_states"].as_array().unwrap(), "end_offset"), [0, 0]);
}

#[test]
fn full_topic_rejects_and_a_batch_across_partitions_is_partial() {
    let node = Node::start();
    let api = Api::new(&node);
    api.json("PUT", TOPIC, json!({"partitions": 2, "retention_bytes": 4 << 20})).expect(201);
    api.bare("PUT", SUBSCRIPTION).expect(201);
    let keys: Vec<String> = (0..20).map(|key| key.to_string()).collect();
    let stored = api.publish(&keys.iter().map(|key| event(key, key)).collect::<Vec<_>>());
    let [full, free] =
        [0, 1].map(|partition| &keys[stored.iter().position(|it| it["partition"] == partition).unwrap()]);
    let mut large = event("large", full);
    large["data"] = json!("x".repeat(300_000));
    let refused =
        wait_for("the topic to fill", || Some(api.try_publish(&[large.clone()])).filter(|it| it.status != 200));
    assert_eq!(assert_problem(&refused, 507, "topic_full", "retention_bytes")["outcome"], "rejected");

    let problem = assert_problem(&api.try_publish(&[large, event("small", free)]), 507, "topic_full", "");
    assert_eq!(problem["outcome"], "partial");
    let results = problem["results"].as_array().unwrap();
    assert_eq!(super::field(results, "outcome"), ["rejected", "stored"]);
    let page = api.get(&format!("{TOPIC}/partitions/1/events?offset={}", results[1]["offset"]));
    assert_eq!(super::ids(page["events"].as_array().unwrap()), ["small"]);
}

#[test]
fn page_from_elsewhere_cannot_use_a_loopback_node() {
    let node = Node::builder().settings("[http]\nallowed_hosts = [\"broker.test\"]").start();
    let put =
        |headers: &str| Raw::connect(&node).write(format!("PUT {TOPIC} HTTP/1.1\r\n{headers}\r\n\r\n")).response();
    assert_problem(&put("host: rebound.test:7680"), 403, "foreign_origin", "http.allowed_hosts");
    assert_problem(&put("host: localhost\r\norigin: http://page.test"), 403, "foreign_origin", "page.test");
    assert_problem(&put("host: localhost\r\nsec-fetch-site: cross-site"), 403, "foreign_origin", "another origin");
    put("host: broker.test\r\norigin: http://broker.test").expect(201);
}

#[test]
fn broken_http_is_refused_and_other_connections_go_on() {
    let node = Node::start();
    let mut healthy = Raw::connect(&node);
    healthy.head("GET", "/healthz", &[]).response().expect(200);
    assert_problem(&Raw::connect(&node).write("what is this\r\n\r\n").response(), 400, "malformed_request", "HTTP/1.1");
    let mut chunked = Raw::connect(&node);
    chunked.head("PUT", TOPIC, &["transfer-encoding: chunked"]).write("zz\r\n");
    assert_problem(&chunked.response(), 400, "malformed_request", "chunk");
    healthy.head("GET", "/healthz", &[]).response().expect(200);
    assert_problem(&healthy.write("GET /\0 HTTP/1.1\r\n\r\n").response(), 400, "malformed_request", "");
    healthy.assert_closed();
}
