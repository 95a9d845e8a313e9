//! Every route and every frame, with no credential, a wrong one, another tenant's and one that lacks the grant.
//!
//! The routes come from the node's own OpenAPI document, and the frames from the wire crate's decoder. So one that is
//! added is tried without a change here, or fails for want of a rule.

use bytes::Bytes;
use weirline_e2e::event;
use weirline_wire::{Code, DeliveryRange, Settlement, Status, WireError};

use super::quic::{Raw, encode};
use super::*;

/// The operations that need no credential, and those that need no grant. Each was judged to show nothing of a tenant
/// but to its own callers, within their grants.
const PUBLIC: &[&str] =
    &["health", "ready", "openapi", "home", "console", "consoleWithSlash", "consoleStyle", "consoleScript"];
const UNGRANTED: &[&str] = &[
    "getCluster",
    "whoami",
    "listTopics",
    "listSubscriptionsOverTopics",
    "listAgents",
    "listLinks",
    "trace",
    "overviewOfTopics",
    "overviewOfSubscriptions",
];
/// In the victim's events and names alone.
const MARK: &str = "confidential";
const ACTIONS: [&str; 4] = ["publish", "consume", "manage", "subscribe"];

struct Operation {
    name: String,
    method: String,
    pattern: String,
    /// The operation's `x-access`.
    rule: String,
    body: Value,
}

fn operations(node: &Node) -> Vec<Operation> {
    let document = node.get("/openapi.json").expect(200);
    let mut all = Vec::new();
    for (pattern, methods) in document["paths"].as_object().unwrap() {
        for (method, operation) in methods.as_object().unwrap() {
            let text =
                |field: &str| operation[field].as_str().unwrap_or_else(|| panic!("{pattern} has no {field}")).into();
            let (method, body) = (method.to_uppercase(), operation["requestBody"]["content"].clone());
            all.push(Operation {
                name: text("operationId"),
                method,
                pattern: pattern.clone(),
                rule: text("x-access"),
                body,
            });
        }
    }
    all
}

impl Operation {
    /// The actions of which one is enough.
    fn actions(&self) -> &'static [&'static str] {
        match self.rule.as_str() {
            "publish" => &ACTIONS[..1],
            "consume" => &ACTIONS[1..2],
            "manage" => &ACTIONS[2..3],
            "subscribe" => &ACTIONS[2..],
            // An agent's tasks are for those who call, serve or register it.
            "inspect" if self.pattern.contains("{task}") => &ACTIONS[1..3],
            "describe" if self.pattern.starts_with("/a2a/") => &ACTIONS[..3],
            "inspect" => &ACTIONS[1..],
            "describe" => &ACTIONS,
            "public" | "admitted" | "monitor" | "operator" => &[],
            other => panic!("{} has the rule {other:?}, which this test does not know", self.name),
        }
    }

    /// Sends a valid request about the victim's things, with `suffix` after each name.
    fn send(&self, http: &Http, suffix: &str, delivery: &Value) -> Response {
        let argument = |segment: &str| match segment {
            "{topic}" => format!("orders{suffix}"),
            "{subscription}" => format!("billing{suffix}"),
            "{partition}" | "{event_offset}" => "0".to_owned(),
            "{node}" | "{replay}" => "1".to_owned(),
            "{script}" => "main.js".to_owned(),
            _ if segment.starts_with('{') => format!("victim{suffix}"),
            _ => segment.to_owned(),
        };
        let path = self.pattern.split('/').map(argument).collect::<Vec<_>>().join("/");
        if self.body.get("application/cloudevents+json").is_some() {
            let headers = [("content-type", "application/cloudevents+json")];
            return http.send(&self.method, &path, &headers, event("intruder", "k").to_string().as_bytes());
        }
        let schema = self.body["application/json"]["schema"]["$ref"].as_str();
        let body = match schema.and_then(|schema| schema.rsplit('/').next()) {
            None => return http.send(&self.method, &path, &[], b""),
            Some("SettleRequest") => json!({"delivery_ids": [delivery]}),
            Some("ReplayRequest") => json!({"from": "earliest"}),
            Some("SubscriptionRequest") if !self.pattern.contains("{topic}") => json!({"topics": "orders*"}),
            Some("SeekRequest") => json!({"to": "latest"}),
            Some("TopicRequest") => json!({"partitions": 1, "retention_ms": 1000}),
            Some("AgentCard") => card("intruder"),
            Some("JsonRpc") => json!({"jsonrpc": "2.0", "id": 1, "method": "ListTasks", "params": {}}),
            Some(_) => json!({}),
        };
        http.send(
            &self.method,
            &path,
            &[("content-type", "application/json"), ("a2a-version", "1.0")],
            body.to_string().as_bytes(),
        )
    }
}

fn card(description: &str) -> Value {
    json!({"name": "victim", "description": description, "version": "1", "skills": []})
}

/// A tenant with one of everything, and the id of its open delivery.
fn victim(admin: &Http) -> (Holder, Value) {
    let victim = tenant(admin, "victim", json!({}));
    subscribe(&victim);
    victim.put(&format!("/v1/topics/{MARK}"), json!({"partitions": 1})).expect(201);
    victim.put("/v1/subscriptions/billing", json!({"topics": "orders*"})).expect(201);
    victim.put("/v1/agents/victim", card(MARK)).expect(201);
    victim.put(&format!("{TOPIC}/schemas/victim"), json!({"title": MARK})).expect(201);
    let mut secret = event(MARK, "k");
    secret["correlationid"] = json!("victim");
    victim.publish("orders", &[secret]);
    let pulled = victim.post(&format!("{SUBSCRIPTION}/pull"), json!({"wait_ms": 60_000})).expect(200);
    (victim, pulled["deliveries"][0]["delivery_id"].clone())
}

/// What an intruder might change.
fn holdings(victim: &Http) -> Value {
    let mut subscription = victim.get(SUBSCRIPTION).expect(200);
    // The lease may lapse by itself.
    subscription["cursors"] = subscription["cursors"][0]["offset"].clone();
    json!([
        victim.get(TOPIC).expect(200),
        victim.get("/v1/agents/victim").expect(200),
        subscription,
        victim.get(&format!("{TOPIC}/partitions/0/events")).expect(200)
    ])
}

/// Tokens that are nobody's, the last of them with the id of a real one.
fn wrong_tokens(admin: &Http, real: &Holder) -> [String; 5] {
    let revoked = issue(admin, "victim", json!({"grants": [everything()]}));
    admin.delete(&revoked.path).expect(204);
    let (id, secret) = real.token.rsplit_once('_').unwrap();
    ["wrong".into(), format!("{ADMIN}x"), "a.b.c".into(), revoked.token, format!("{id}_{}", "0".repeat(secret.len()))]
}

#[test]
fn every_route_refuses_no_credential_a_wrong_one_another_tenants_and_one_without_the_grant() {
    let (node, admin) = start(Node::builder());
    let (victim, delivery) = victim(&admin);
    let holder = |tenant, grants: Value| issue(&admin, tenant, json!({"grants": grants}));
    let elsewhere = holder("victim", json!([grant("unrelated*", &ACTIONS)]));
    let single = ACTIONS.map(|action| (action, holder("victim", json!([grant("*", &[action])]))));
    let narrow = holder("victim", json!([{"topics": "*", "subscriptions": "unrelated*", "actions": ACTIONS[1..]}]));
    let monitor = issue(&admin, "default", json!({"monitor": true, "grants": [everything()]}));
    let (wrong, before) = (wrong_tokens(&admin, &victim), holdings(&victim));

    for operation in operations(&node) {
        let Operation { name, rule, .. } = &operation;
        let send = |http: &Http| operation.send(http, "", &delivery);
        let expect = |who: &str, response: Response, statuses: &[u16]| {
            let text = response.text();
            assert!(statuses.contains(&response.status), "{name}, {who}: {} {text}", response.status);
            assert!(!text.contains(MARK), "{name} shows the victim's data to {who}: {text}");
        };
        assert_eq!(rule == "public", PUBLIC.contains(&name.as_str()), "is {name} meant to be public?");
        // The grants that these need depend on the link's topics, and have a test of their own.
        let is_of_link = operation.pattern.contains("{link}");
        let is_ungranted = is_of_link || UNGRANTED.contains(&name.as_str());
        assert_eq!(rule == "admitted", is_ungranted, "is {name} meant to need no grant?");
        if rule == "public" {
            expect("anybody", send(&node), &[200]);
            continue;
        }
        expect("no credential", send(&node), &[401]);
        wrong.iter().for_each(|token| expect("a wrong token", send(&node.with_token(token)), &[401]));

        if matches!(rule.as_str(), "monitor" | "operator") {
            expect("a tenant", send(&victim), &[403]);
            assert_eq!(send(&monitor).status, if rule == "monitor" { 200 } else { 403 }, "{name}");
        } else if !is_of_link {
            expect("a grant on other topics", send(&elsewhere), if rule == "admitted" { &[200, 404] } else { &[403] });
            let is_seen = rule == "admitted"
                || ["getTopic", "getAgent", "listSubscriptions", "listSchemas", "getSchema"].contains(&name.as_str());
            assert_eq!(send(&narrow).status, if is_seen { 200 } else { 403 }, "{name}, with other subscriptions");
            for (action, holder) in single.iter().filter(|_| rule != "admitted") {
                match operation.actions().contains(action) {
                    // It is let in, and then finds no such thing or makes one.
                    true => {
                        expect(action, operation.send(holder, &format!("-{name}-{action}"), &delivery), &[404, 201])
                    }
                    false => expect(action, send(holder), &[403]),
                }
            }
            // To another tenant the victim's names are like names that nobody has.
            let other = tenant(&admin, &format!("other-{name}"), json!({}));
            let (taken, free) = (send(&other), operation.send(&other, "-free", &delivery));
            assert_eq!(taken.status, free.status, "{name}");
            assert!(taken.status < 300 || taken.text() == free.text().replace("-free", ""), "{name}: {}", taken.text());
            expect("another tenant", taken, if rule == "admitted" { &[200] } else { &[404, 201] });
        }
        assert_eq!(holdings(&victim), before, "{name} has changed what is the victim's");
    }
}

/// The answer to `bytes` on a further stream of a connection.
async fn on_new_stream(first: &Raw, bytes: &[u8]) -> ServerFrame {
    Raw::open(&first.connection).await.ask(bytes).await
}

fn code_of(frame: ServerFrame) -> Code {
    match frame {
        ServerFrame::Failed { failure, .. } if !failure.detail.contains(MARK) => failure.code,
        other => panic!("{other:?} is no plain refusal"),
    }
}

#[test]
fn every_frame_refuses_no_credential_a_wrong_one_another_tenants_and_one_without_the_grant() {
    run(async {
        let (node, admin) = start(Node::builder());
        let (victim, other) = (tenant(&admin, "victim", json!({})), tenant(&admin, "other", json!({})));
        subscribe(&victim);
        victim.put("/v1/agents/victim", card(MARK)).expect(201);
        victim.publish("orders", &[event(MARK, "k")]);
        let (own, topic) = routed(&node, &victim.token).await;
        let (credit, mut consumer) =
            (encode(&ClientFrame::Credit { events: 9, bytes: 9999 }), Raw::open(&own.connection).await);
        consumer.ask(&attach()).await;
        let ServerFrame::Run { range, .. } = consumer.ask(&credit).await else { panic!("no delivery came") };
        let settle = |range: DeliveryRange| {
            encode(&ClientFrame::Settle { request: 1, settlement: Settlement::Ack, ranges: vec![range] })
        };
        let lacking = |actions: &[&str]| {
            issue(&admin, "victim", json!({"grants": [grant("*", actions), grant("unrelated*", &ACTIONS)]})).token
        };
        let (no_publish, no_consume) = (lacking(&["consume", "manage"]), lacking(&["publish", "manage"]));
        let (wrong, before) = (wrong_tokens(&admin, &victim), holdings(&victim));

        let is_a_kind = |&kind: &u8| !matches!(ClientFrame::decode(kind, Bytes::new()), Err(WireError::Kind(_)));
        for kind in (0..=u8::MAX).filter(is_a_kind) {
            // The frame, whether it has a stream of its own, who lacks its grant, and the answers to them and to another tenant.
            let cases = match kind {
                ClientFrame::HELLO => vec![],
                ClientFrame::LOOKUP => vec![
                    (lookup(false), false, &no_publish, [Code::Forbidden, Code::NotFound]),
                    (lookup(true), false, &no_consume, [Code::Forbidden, Code::NotFound]),
                ],
                ClientFrame::PUBLISH | ClientFrame::SCHEDULE => {
                    let mut frame = publish_frame(topic, &[event(1, "k")]);
                    frame[1] = kind;
                    vec![(frame, false, &no_publish, [Code::Forbidden, Code::NotLeader])]
                }
                ClientFrame::ATTACH => vec![(attach(), true, &no_consume, [Code::Forbidden, Code::NotFound])],
                // These have the rule of the attach that must come before them.
                ClientFrame::CREDIT => vec![(credit.clone(), true, &no_consume, [Code::BadFrame; 2])],
                ClientFrame::LEAVE => vec![(encode(&ClientFrame::Leave), true, &no_consume, [Code::BadFrame; 2])],
                ClientFrame::SETTLE => vec![(settle(range), true, &no_consume, [Code::BadFrame; 2])],
                _ => panic!("frames of kind {kind} have no rule in this test"),
            };
            for token in wrong.iter().map(String::as_str).chain([""]) {
                let frames =
                    [hello(token)].into_iter().chain(cases.iter().filter(|case| !case.1).map(|case| case.0.clone()));
                Raw::connect(&node)
                    .await
                    .refused_after(&frames.collect::<Vec<_>>().concat(), Code::Unauthenticated, "")
                    .await;
            }
            for (frame, own_stream, lacking, codes) in cases {
                Raw::connect(&node).await.refused_after(&frame, Code::BadFrame, "must start with a hello").await;
                for (token, code) in [lacking, &other.token].into_iter().zip(codes) {
                    let mut first = greeted(&node, token).await;
                    let answer = if own_stream { on_new_stream(&first, &frame).await } else { first.ask(&frame).await };
                    assert_eq!(code_of(answer), code, "kind {kind}");
                }
            }
        }

        subscribe(&other);
        let (mut first, _) = routed(&node, &other.token).await;
        let mut intruder = Raw::open(&first.connection).await;
        intruder.ask(&attach()).await;
        assert_eq!(
            intruder.ask(&settle(range)).await,
            ServerFrame::Settled { request: 1, statuses: vec![Status::Unknown], may_gather: false }
        );
        let [foreign, absent] = [topic, TopicId(999)].map(|topic| publish_frame(topic, &[event(1, "k")]));
        assert_eq!(first.ask(&foreign).await, first.ask(&absent).await);
        assert_eq!(holdings(&victim), before);
    });
}
