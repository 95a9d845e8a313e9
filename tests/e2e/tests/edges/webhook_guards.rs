//! Where a node will not send, and what it will not show.

use std::sync::Arc;

use rustls::pki_types::PrivatePkcs8KeyDer;
use serde_json::json;
use weirline_e2e::Node;

use crate::receiver::{Receiver, answer, status};
use crate::{HOOK, dead_letters, publish, secured, secured_with, sink_in_state, subscribe, token, wait_until_settled};

#[test]
fn private_target_is_refused_when_it_is_given_and_when_it_is_dialled() {
    let (mut node, receiver) = (Node::start(), Receiver::start(|_| status(200)));
    let by_name = format!("http://localhost:{}/in", receiver.address.port());
    subscribe(&node, json!({"max_attempts": 1, "sink": {"url": receiver.url()}}));
    node.reconfigure(|node| node.settings("[webhooks]\nallow_private_targets = false"));
    node.restart();
    for url in [receiver.url(), by_name] {
        let problem = node.put(HOOK, json!({"sink": {"url": url}})).expect(400);
        assert!(problem["detail"].as_str().unwrap().contains("webhooks.allow_private_targets"), "{problem}");
    }
    publish(&node, ["a"]);
    assert!(dead_letters(&node, 1)[0]["reason"].as_str().unwrap().contains("webhooks.allow_private_targets"));
    assert_eq!(receiver.connections(), 0);
}

#[test]
fn authentication_turns_private_targets_off_and_a_sink_that_had_one_waits() {
    let receiver = Receiver::start(|_| status(200));
    let sink = json!({"sink": {"url": receiver.url()}});
    let (mut node, admin) = secured_with("");
    subscribe(&admin, json!({}));
    let problem = admin.put(HOOK, sink.clone()).expect(400);
    assert!(problem["detail"].as_str().unwrap().contains("webhooks.allow_private_targets"), "{problem}");

    let mut open = Node::start();
    subscribe(&open, sink);
    open.stop();
    node.wipe();
    std::fs::rename(open.data_dir(), node.data_dir()).unwrap();
    node.restart();
    publish(&admin, 0..5);
    assert!(sink_in_state(&admin, "paused")["last_error"].as_str().unwrap().contains("allow_private_targets"));
    assert_eq!(receiver.connections(), 0);
}

#[test]
fn https_sink_needs_a_certificate_from_a_trusted_authority() {
    let made = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).unwrap();
    let key = PrivatePkcs8KeyDer::from(made.signing_key.serialize_der());
    let tls = rustls::ServerConfig::builder_with_provider(Arc::new(rustls::crypto::aws_lc_rs::default_provider()));
    let tls = tls.with_safe_default_protocol_versions().unwrap().with_no_client_auth();
    let tls = tls.with_single_cert(vec![made.cert.der().clone()], key.into()).unwrap();
    let receiver = Receiver::with_tls(Some(Arc::new(tls)), |_| status(200));
    let mut node = Node::start();
    subscribe(&node, json!({"max_attempts": 1, "sink": {"url": format!("https://{}/in", receiver.address)}}));
    publish(&node, ["untrusted"]);
    assert!(dead_letters(&node, 1)[0]["reason"].as_str().unwrap().contains("invalid peer certificate"));

    let file = node.scratch().join("sinks.pem");
    std::fs::write(&file, format!("\u{feff}{}", made.cert.pem().replace('\n', "\r\n"))).unwrap();
    node.reconfigure(|node| node.settings(&format!("[webhooks]\nca_file = {file:?}")));
    node.restart();
    publish(&node, ["trusted"]);
    wait_until_settled(&node);
    assert_eq!(receiver.seen("ce-id"), ["trusted"]);
}

#[test]
fn credentials_of_a_sink_are_in_no_listing_dead_letter_or_log() {
    let receiver = Receiver::start(|request| answer(401, "", &format!("wrong: {}", request.header("authorization"))));
    let node = Node::start();
    let sink = json!({"url": receiver.url(), "secret": "whsec_hushhush", "headers": {"Authorization": "Bearer hush"}});
    let created = subscribe(&node, json!({"max_attempts": 1, "sink": sink}));
    assert_eq!((&created["sink"]["signed"], &created["sink"]["headers"]), (&json!(true), &json!(["authorization"])));
    publish(&node, ["a"]);
    let letter = dead_letters(&node, 1).remove(0);
    assert!(receiver.seen("webhook-signature")[0].starts_with("v1,"));
    let refusal = node.put(HOOK, json!({"sink": {"url": receiver.url(), "secret": "whsec_hush!"}})).expect(400);
    let mistyped =
        node.put(HOOK, json!({"sink": {"url": receiver.url(), "headers": "Authorization: hush"}})).expect(400);
    let shown = node.cli(&["subscription", "show", "orders", "hook", "--json"], b"").success();
    for text in [created, letter, refusal, mistyped].map(|it| it.to_string()).into_iter().chain([shown, node.log()]) {
        assert!(!text.contains("hush"), "{text}");
    }
}

#[test]
fn giving_a_sink_takes_the_consume_grant_too() {
    let ((_node, admin), receiver) = (secured(), Receiver::start(|_| status(200)));
    subscribe(&admin, json!({}));
    let sink = json!({"sink": {"url": receiver.url()}});
    token(&admin, "orders", &["manage"]).put(HOOK, sink.clone()).expect(403);
    token(&admin, "orders", &["manage", "consume"]).put(HOOK, sink).expect(200);
    publish(&admin, ["a"]);
    assert_eq!(receiver.wait_for(1)[0].header("ce-id"), "a");
}
