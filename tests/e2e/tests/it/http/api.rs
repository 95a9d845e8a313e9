//! A client for one topic and one subscription, which checks each answer against the node's OpenAPI document.

use std::cell::RefCell;
use std::collections::BTreeSet;

use serde_json::{Value, json};
use weirline_e2e::{Http, Node, Response, event, wait_until};

use super::openapi::Document;
use super::{BATCH, EVENTS, SUBSCRIPTION, TOPIC};

pub struct Api {
    pub http: Http,
    pub document: Document,
    /// The operations that have answered with success.
    pub exercised: RefCell<BTreeSet<String>>,
}

/// One field of each item.
pub fn field(items: &[Value], name: &str) -> Vec<Value> {
    items.iter().map(|item| item[name].clone()).collect()
}

/// The `id` of each item's event.
pub fn ids(items: &[Value]) -> Vec<&str> {
    items.iter().map(|item| item["event"]["id"].as_str().unwrap()).collect()
}

impl Api {
    pub fn new(http: &Http) -> Api {
        Api {
            http: http.clone(),
            document: Document(http.get("/openapi.json").expect(200)),
            exercised: RefCell::default(),
        }
    }

    /// Makes the topic, with one partition, and the subscription. Nothing times out unless `subscription` says so.
    pub fn subscribed(node: &Node, mut subscription: Value) -> Api {
        let api = Api::new(node);
        subscription.as_object_mut().unwrap().entry("ack_timeout_ms").or_insert(json!(600_000));
        api.json("PUT", TOPIC, json!({"partitions": 1})).expect(201);
        api.json("PUT", SUBSCRIPTION, subscription).expect(201);
        api
    }

    #[track_caller]
    pub fn send(&self, method: &str, target: &str, headers: &[(&str, &str)], body: &[u8]) -> Response {
        let response = self.http.send(method, target, headers, body);
        if let Some(operation) = self.document.operation(method, target) {
            self.document.check(operation, &response);
            let name = operation["operationId"].as_str().unwrap().to_owned();
            self.exercised.borrow_mut().extend((response.status < 300).then_some(name));
        }
        response
    }

    #[track_caller]
    pub fn bare(&self, method: &str, target: &str) -> Response {
        self.send(method, target, &[], b"")
    }

    #[track_caller]
    pub fn json(&self, method: &str, target: &str, body: Value) -> Response {
        self.send(method, target, &[("content-type", "application/json")], body.to_string().as_bytes())
    }

    #[track_caller]
    pub fn get(&self, target: &str) -> Value {
        self.bare("GET", target).expect(200)
    }

    /// Posts to a route of the subscription, which must succeed.
    #[track_caller]
    pub fn act(&self, action: &str, body: Value) -> Value {
        self.json("POST", &format!("{SUBSCRIPTION}/{action}"), body).expect(200)
    }

    #[track_caller]
    pub fn try_publish(&self, events: &[Value]) -> Response {
        self.send("POST", EVENTS, &[BATCH], json!(events).to_string().as_bytes())
    }

    #[track_caller]
    pub fn publish(&self, events: &[Value]) -> Vec<Value> {
        self.try_publish(events).expect(200)["results"].as_array().unwrap().clone()
    }

    /// Publishes an event for each id. Its key is the id's first letter.
    #[track_caller]
    pub fn publish_ids(&self, ids: &[&str]) {
        self.publish(&ids.iter().map(|id| event(id, &id[..1])).collect::<Vec<_>>());
    }

    /// An empty `subscriber` is left out.
    #[track_caller]
    pub fn pull(&self, subscriber: &str, max: usize, wait_ms: u64) -> Vec<Value> {
        let subscriber = Some(subscriber).filter(|name| !name.is_empty());
        let answer = self.act("pull", json!({"subscriber": subscriber, "max": max, "wait_ms": wait_ms}));
        answer["deliveries"].as_array().unwrap().clone()
    }

    /// Pulls until `count` deliveries have come, and settles none.
    #[track_caller]
    pub fn take(&self, subscriber: &str, count: usize) -> Vec<Value> {
        let mut all = Vec::new();
        wait_until(&format!("{count} deliveries"), || {
            if all.len() < count {
                all.extend(self.pull(subscriber, count - all.len(), 1000));
            }
            all.len() >= count
        });
        assert_eq!(all.len(), count);
        all
    }

    #[track_caller]
    pub fn assert_nothing_for(&self, subscriber: &str) {
        assert_eq!(self.pull(subscriber, 100, 200), Vec::<Value>::new());
    }

    /// The status of each delivery after an ack, a nack or an extend with these other fields.
    #[track_caller]
    pub fn settle(&self, action: &str, deliveries: &[Value], mut body: Value) -> Vec<Value> {
        body["delivery_ids"] = field(deliveries, "delivery_id").into();
        field(self.act(action, body)["results"].as_array().unwrap(), "status")
    }

    #[track_caller]
    pub fn ack(&self, deliveries: &[Value]) {
        assert_eq!(self.settle("ack", deliveries, json!({})), vec!["ok"; deliveries.len()]);
    }

    #[track_caller]
    pub fn nack(&self, deliveries: &[Value], body: Value) {
        assert_eq!(self.settle("nack", deliveries, body), vec!["ok"; deliveries.len()]);
    }

    /// Waits until the subscription's `name` is `value`.
    #[track_caller]
    pub fn wait_for_count(&self, name: &str, value: u64) {
        wait_until(&format!("{name} to be {value}"), || self.get(SUBSCRIPTION)[name] == value);
    }
}

/// Asserts a problem's status, code and a part of its detail, and returns it.
#[track_caller]
pub fn assert_problem(response: &Response, status: u16, code: &str, detail: &str) -> Value {
    let problem = response.expect(status);
    assert_eq!(response.header("content-type"), Some("application/problem+json"));
    assert_eq!((&problem["status"], &problem["code"]), (&json!(status), &json!(code)), "{problem}");
    assert!(problem["detail"].as_str().unwrap().contains(detail), "{problem} does not say {detail:?}");
    problem
}
