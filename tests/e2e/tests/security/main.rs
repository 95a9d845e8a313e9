//! Tenants, credentials, quotas and the audit trail, on real nodes.

mod agents;
mod audit;
mod budgets;
mod certificates;
mod jwt;
mod limits;
mod links;
mod matrix;
mod mock;
mod oidc;
mod operator;
mod quotas;
mod reload;
mod subscriptions;
mod tenants;
mod tokens;
mod trust;

#[allow(dead_code, reason = "shared with the adapters' own tests")]
#[path = "../it/http/raw2.rs"]
mod http2;
#[allow(dead_code, reason = "shared with the adapters' own tests")]
#[path = "../it/quic/raw.rs"]
mod quic;
#[allow(dead_code, reason = "shared with the adapters' own tests")]
#[path = "../it/http/raw.rs"]
mod tcp;

use std::path::Path;

use serde_json::{Value, json};
use weirline_e2e::{DEADLINE, Http, Node, NodeBuilder, Response};
use weirline_record::{BatchBuilder, Limits, ProducerId, TopicId};
use weirline_wire::{Attach, ClientFrame, ServerFrame};

const ADMIN: &str = "the-admin-token-of-these-tests";
const TOPIC: &str = "/v1/topics/orders";
const SUBSCRIPTION: &str = "/v1/topics/orders/subscriptions/billing";

fn run(test: impl Future<Output = ()>) {
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
    runtime.block_on(async { tokio::time::timeout(DEADLINE * 3, test).await.expect("the test should end") });
}

/// Adds an `[auth]` table, whose token it keeps in `directory`.
fn with_auth(builder: NodeBuilder, directory: &Path) -> NodeBuilder {
    let file = directory.join("admin.token");
    std::fs::write(&file, ADMIN).unwrap();
    builder.settings(&format!("[auth]\nadmin_token_file = {file:?}"))
}

/// A ready node with authentication, and a client with its admin token.
fn start(builder: NodeBuilder) -> (Node, Http) {
    let mut node = builder.build();
    let directory = node.scratch().to_owned();
    node.reconfigure(|builder| with_auth(builder, &directory));
    node.restart();
    let admin = node.with_token(ADMIN);
    (node, admin)
}

fn grant(topics: &str, actions: &[&str]) -> Value {
    json!({"topics": topics, "actions": actions})
}

fn everything() -> Value {
    grant("*", &["publish", "consume", "manage"])
}

/// A token, and a client that sends it.
struct Holder {
    token: String,
    /// Where the operator finds the token.
    path: String,
    http: Http,
}

impl std::ops::Deref for Holder {
    type Target = Http;

    fn deref(&self) -> &Http {
        &self.http
    }
}

#[track_caller]
fn issue(admin: &Http, tenant: &str, request: Value) -> Holder {
    let tokens = format!("/v1/tenants/{tenant}/tokens");
    let made = admin.post(&tokens, request).expect(200);
    let token = made["token"].as_str().unwrap().to_owned();
    Holder { http: admin.with_token(&token), path: format!("{tokens}/{}", made["id"].as_str().unwrap()), token }
}

/// Makes a tenant, and a token with every grant in it.
#[track_caller]
fn tenant(admin: &Http, name: &str, quotas: Value) -> Holder {
    admin.put(&format!("/v1/tenants/{name}"), json!({"quotas": quotas})).expect(201);
    issue(admin, name, json!({"grants": [everything()]}))
}

/// Makes [`TOPIC`] and [`SUBSCRIPTION`].
#[track_caller]
fn subscribe(http: &Http) {
    http.put(TOPIC, json!({"partitions": 1, "dedup_window_ms": 600_000})).expect(201);
    http.put(SUBSCRIPTION, json!({"ack_timeout_ms": 600_000})).expect(201);
}

#[track_caller]
fn assert_refused(response: &Response, status: u16, cause: &str) {
    assert!(response.expect(status)["detail"].as_str().unwrap().contains(cause), "no {cause:?} in {}", response.text());
}

/// The value of one series in `/metrics`.
fn metric(admin: &Http, series: &str) -> Option<u64> {
    admin.get("/metrics").text().lines().find_map(|line| line.strip_prefix(series)?.strip_prefix(' ')?.parse().ok())
}

fn hello(token: &str) -> Vec<u8> {
    quic::encode(&ClientFrame::Hello { token: Some(token.to_owned()).filter(|token| !token.is_empty()), tenant: None })
}

fn lookup(consuming: bool) -> Vec<u8> {
    quic::encode(&ClientFrame::Lookup { request: 1, topic: "orders".into(), consuming })
}

fn attach() -> Vec<u8> {
    let (topic, subscription) = ("orders".into(), "billing".into());
    quic::encode(&ClientFrame::Attach(Attach {
        topic,
        subscription,
        subscriber: None,
        reach: weirline_wire::Reach::OneNode,
        reads: Default::default(),
    }))
}

fn publish_frame(topic: TopicId, events: &[Value]) -> Vec<u8> {
    let mut batch = BatchBuilder::new();
    for event in events {
        batch.push(weirline_record::json::parse_event(event.to_string().as_bytes(), &Limits::FORMAT).unwrap().view());
    }
    quic::publish_frame(topic, 0, batch.finish(ProducerId(0), 0).into_bytes())
}

/// A QUIC connection past its hello.
async fn greeted(node: &Node, token: &str) -> quic::Raw {
    let mut raw = quic::Raw::connect(node).await;
    let answer = raw.ask(&hello(token)).await;
    assert!(matches!(answer, ServerFrame::Welcome(_)), "{answer:?}");
    raw
}

/// The same, with the id of [`TOPIC`].
async fn routed(node: &Node, token: &str) -> (quic::Raw, TopicId) {
    let mut raw = greeted(node, token).await;
    match raw.ask(&lookup(false)).await {
        ServerFrame::Route { route, .. } => (raw, route.topic),
        other => panic!("{other:?} is no route"),
    }
}
