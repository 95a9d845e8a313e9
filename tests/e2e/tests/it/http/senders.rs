//! What other people's senders need of a publish: Knative's `Prefer`, the webhook handshake, and compressed bodies.

use std::io::Write;

use serde_json::json;
use weirline_e2e::{Node, event};

use super::api::assert_problem;
use super::raw::Raw;
use super::{Api, BATCH, EVENTS, STRUCTURED, TOPIC, ids};

fn compressed(encoding: &str, content: &[u8]) -> Vec<u8> {
    if encoding == "zstd" {
        return zstd::encode_all(content, 1).unwrap();
    }
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(content).unwrap();
    encoder.finish().unwrap()
}

#[test]
fn sender_that_prefers_a_reply_gets_no_body_unless_it_is_refused() {
    let node = Node::start();
    let api = Api::subscribed(&node, json!({}));
    let post = |prefer, body: String| api.send("POST", EVENTS, &[STRUCTURED, ("prefer", prefer)], body.as_bytes());
    for (id, prefer) in [("a", "reply"), ("b", "wait=10, Reply; x=y")] {
        let answer = post(prefer, event(id, "k").to_string());
        assert_eq!((answer.status, answer.header("content-type"), answer.text()), (202, None, String::new()));
    }
    assert_eq!(post("return=reply", event("c", "k").to_string()).expect(200)["results"][0]["offset"], 2);
    assert_problem(&post("reply", "{}".into()), 400, "invalid_event", "specversion");
    assert_eq!(ids(&api.take("", 3)), ["a", "b", "c"]);
}

#[test]
fn webhook_handshake_is_answered_for_a_topic_that_exists_and_invites_no_web_page() {
    let node = Node::start();
    let api = Api::subscribed(&node, json!({}));
    let asking = [("webhook-request-origin", "eventgrid.example"), ("webhook-request-rate", "120")];
    let answer = api.send("OPTIONS", EVENTS, &asking, b"");
    answer.expect(200);
    assert_eq!(
        ["webhook-allowed-origin", "webhook-allowed-rate", "allow"].map(|name| answer.header(name)),
        [Some("eventgrid.example"), Some("*"), Some("POST, OPTIONS")]
    );
    let preflight = [("origin", "http://page.example"), ("access-control-request-method", "POST")];
    for (answer, status) in [
        (api.send("OPTIONS", "/v1/topics/absent/events", &asking, b""), 404),
        (api.send("OPTIONS", EVENTS, &preflight, b""), 403),
        (api.bare("OPTIONS", EVENTS), 200),
    ] {
        assert_eq!((answer.status, answer.header("webhook-allowed-origin")), (status, None));
    }
}

#[test]
fn compressed_bodies_are_decoded_in_every_mode_and_on_other_routes() {
    // Less memory than two bodies of unknown size would take.
    let node = Node::builder().settings("[storage]\npublish_memory_bytes = 20000000").start();
    let api = Api::subscribed(&node, json!({}));
    let noise: String = std::iter::repeat_with(fastrand::alphanumeric).take(200_000).collect();
    for encoding in ["gzip", "zstd"] {
        let send = |method, target, headers: &[(&str, &str)], body: String| {
            let headers = [headers, &[("content-encoding", encoding)]].concat();
            api.send(method, target, &headers, &compressed(encoding, body.as_bytes())).expect(200)
        };
        let [mut large, mut repetitive] = [event("large", "k"), event("repetitive", "k")];
        (large["data"], repetitive["data"]) = (json!(noise), json!("a".repeat(500_000)));
        send("POST", EVENTS, &[STRUCTURED], large.to_string());
        send("POST", EVENTS, &[BATCH], json!([repetitive]).to_string());
        let binary = [("ce-specversion", "1.0"), ("ce-id", "1"), ("ce-source", "/s"), ("ce-type", "t")];
        send("POST", EVENTS, &[&binary[..], &[("content-type", "text/plain")]].concat(), "plain text".into());

        let delivered = api.take("", 3);
        api.ack(&delivered);
        assert!(delivered[0]["event"] == large && delivered[1]["event"] == repetitive);
        assert_eq!(delivered[2]["event"]["data"], "plain text");
        assert_eq!(
            send("PUT", TOPIC, &[], json!({"retention_ms": 86_400_000}).to_string())["retention_ms"],
            86_400_000
        );
    }
}

#[test]
fn compressed_body_is_held_to_the_limit_and_a_damaged_one_stores_nothing() {
    let node = Node::builder().settings("[limits]\nbatch_bytes = 100000").start();
    let api = Api::subscribed(&node, json!({}));
    let padded = |length| format!("{:length$}", json!([event("fits", "k")]).to_string().as_str()).into_bytes();
    for encoding in ["gzip", "zstd"] {
        let post = |body: &[u8]| api.send("POST", EVENTS, &[BATCH, ("content-encoding", encoding)], body);
        let exact = [padded(50_000), vec![b' '; 50_000]].concat();
        let over = [&exact[..], b" "].concat();
        let vast = compressed(encoding, &vec![b' '; 1 << 20]).repeat(8);
        for body in [compressed(encoding, &over), vast] {
            assert_eq!(assert_problem(&post(&body), 413, "too_large", "limits.batch_bytes")["outcome"], "rejected");
        }
        let whole = compressed(encoding, &exact);
        for damaged in [&whole[..whole.len() - 1], b"[]"] {
            assert_problem(&post(damaged), 400, "malformed_request", encoding);
        }
        post(&whole).expect(200);
    }
    assert_eq!(api.get(TOPIC)["partition_states"][0]["end_offset"], 2);

    let headers = ["content-encoding: gzip, gzip", "content-length: 9", "expect: 100-continue"];
    let refusal = Raw::connect(&node).head("POST", EVENTS, &headers).response();
    assert_problem(&refusal, 415, "unsupported_media_type", "several");
    assert_eq!(refusal.header("accept-encoding"), Some("gzip, zstd"));
}
