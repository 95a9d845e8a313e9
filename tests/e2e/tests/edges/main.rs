//! The mesh's edges, on real processes: webhooks, and request and reply.

mod receiver;
mod requests;
mod webhook_changes;
mod webhook_failover;
mod webhook_guards;
mod webhook_outages;
mod webhooks;

use serde_json::{Value, json};
use weirline_e2e::{Http, Node, event, wait_for, wait_until};

const TOPIC: &str = "/v1/topics/orders";
const HOOK: &str = "/v1/topics/orders/subscriptions/hook";

/// Makes the topic, with one partition, and the subscription.
fn subscribe(node: &Http, subscription: Value) -> Value {
    node.put(TOPIC, json!({"partitions": 1})).expect(201);
    node.put(HOOK, subscription).expect(201)
}

/// A node with authentication that may send to loopback, and a client with its admin token.
fn secured() -> (Node, Http) {
    secured_with("[webhooks]\nallow_private_targets = true")
}

fn secured_with(settings: &str) -> (Node, Http) {
    const TOKEN: &str = "a-long-enough-secret-for-the-administrator";
    let mut node = Node::builder().settings(settings).build();
    let file = node.scratch().join("admin.token");
    std::fs::write(&file, TOKEN).unwrap();
    node.reconfigure(|builder| builder.settings(&format!("[auth]\nadmin_token_file = {file:?}")));
    node.restart();
    let admin = node.with_token(TOKEN);
    (node, admin)
}

fn token(admin: &Http, topics: &str, actions: &[&str]) -> Http {
    let made = admin.post("/v1/tenants/default/tokens", json!({"grants": [{"topics": topics, "actions": actions}]}));
    admin.with_token(made.json()["token"].as_str().unwrap())
}

/// Publishes an event for each id, with the id as its key.
fn publish(node: &Http, ids: impl IntoIterator<Item = impl ToString>) {
    node.publish("orders", &ids.into_iter().map(|id| event(id.to_string(), &id.to_string())).collect::<Vec<_>>());
}

fn wait_until_settled(node: &Http) {
    wait_until("every event to be settled", || node.get(HOOK).json()["lag"] == 0);
}

#[track_caller]
fn sink_in_state(node: &Http, state: &str) -> Value {
    wait_for(&format!("a sink that is {state}"), || {
        Some(node.get(HOOK).json()["sink"].take()).filter(|it| it["state"] == state)
    })
}

fn dead_letters(node: &Http, count: usize) -> Vec<Value> {
    wait_for("the dead letters", || {
        let page = node.get(&format!("{HOOK}/dead-letters")).expect(200);
        page["dead_letters"].as_array().filter(|letters| letters.len() == count).cloned()
    })
}
