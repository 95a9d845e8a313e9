//! The A2A gateway and the SDK's agent helper, against a real node.

mod cards;
mod cli;
mod gateway;
mod mesh;
mod protojson;
mod pushes;
mod sdk;

use std::cell::Cell;

use serde_json::{Value, json};
use weirline_e2e::{Http, Response, wait_for};

const AGENT: &str = "/v1/agents/a";
const CARD: &str = "/a2a/a/.well-known/agent-card.json";
const TOPIC: &str = "a2a-tasks.a";
const WORKERS: &str = "/v1/topics/a2a-tasks.a/subscriptions/workers";
const HEADERS: [(&str, &str); 2] = [("content-type", "application/json"), ("a2a-version", "1.0")];

fn request(method: &str, params: Value) -> Vec<u8> {
    json!({"jsonrpc": "2.0", "id": 7, "method": method, "params": params}).to_string().into_bytes()
}

fn post(http: &Http, method: &str, params: Value) -> Response {
    http.send("POST", "/a2a/a/", &HEADERS, &request(method, params))
}

#[track_caller]
fn call(http: &Http, method: &str, params: Value) -> Value {
    let mut answer = post(http, method, params).expect(200);
    assert_eq!((&answer["id"], &answer["error"]), (&json!(7), &Value::Null));
    answer["result"].take()
}

#[track_caller]
fn assert_error(answer: &Response, code: i32, cause: &str) {
    let error = &answer.expect(200)["error"];
    assert!(error["code"] == code && error["message"].as_str().unwrap().contains(cause), "{}", answer.text());
}

fn message(text: &str) -> Value {
    json!({"messageId": "m", "role": "ROLE_USER", "parts": [{"text": text}]})
}

/// Sends a message without waiting for its answer, and gives the task's id.
#[track_caller]
fn submit(http: &Http, message: Value) -> Value {
    call(http, "SendMessage", json!({"message": message, "configuration": {"returnImmediately": true}}))["task"]["id"]
        .take()
}

#[track_caller]
fn wait_for_state(http: &Http, id: &Value, state: &str) -> Value {
    wait_for(state, || Some(call(http, "GetTask", json!({"id": id}))).filter(|task| task["status"]["state"] == state))
}

/// A worker over plain HTTP, with one message.
struct Worker<'a> {
    http: &'a Http,
    event: Value,
    reports: Cell<u32>,
}

impl Worker<'_> {
    #[track_caller]
    fn take(http: &Http) -> Worker<'_> {
        Worker { http, event: http.consume(TOPIC, "workers", 1)[0]["event"].take(), reports: Cell::new(0) }
    }

    #[track_caller]
    fn report(&self, event_type: &str, data: Value) {
        let Worker { http, event, reports } = self;
        reports.update(|reports| reports + 1);
        let report = json!({
            "specversion": "1.0", "id": format!("{}.{}", event["id"], reports.get()), "source": "/worker",
            "type": event_type, "data": data,
            "partitionkey": event["partitionkey"], "correlationid": event["correlationid"], "causationid": event["id"],
        });
        http.publish(TOPIC, &[report]);
    }

    #[track_caller]
    fn status(&self, state: &str) {
        self.report("a2a.status", json!({"state": state}));
    }
}
