//! What a task has because it is events on an ordinary topic.

use serde_json::json;
use weirline_e2e::{Node, wait_for};

use super::{AGENT, call, message, post};

#[test]
fn messages_count_against_the_publish_quota_and_a_refused_one_makes_no_task() {
    let node = Node::start();
    node.put(AGENT, json!({})).expect(201);
    node.put("/v1/tenants/default", json!({"quotas": {"publish_bytes_per_s": 1}})).expect(200);
    let (params, mut taken) = (json!({"message": message("hello"), "configuration": {"returnImmediately": true}}), 0);
    let refusal = wait_for("a refusal", || {
        let answer = post(&node, "SendMessage", params.clone());
        taken += u32::from(answer.status == 200);
        Some(answer).filter(|answer| answer.status != 200)
    });
    assert_eq!(refusal.expect(429)["code"], "quota_exceeded");
    assert!(refusal.header("retry-after").is_some());
    assert_eq!(call(&node, "ListTasks", json!({}))["totalSize"], taken);
}
