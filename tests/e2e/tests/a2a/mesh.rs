//! What a task has because it is events on an ordinary topic.

use serde_json::json;
use weirline_e2e::{Node, wait_for, wait_until};

use super::{AGENT, HEADERS, WORKERS, Worker, call, message, post, request, submit, wait_for_state};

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

#[test]
fn a_task_shows_in_the_trace_of_its_context_and_in_the_metrics() {
    const TRACE_ID: &str = "0123456789abcdef0123456789abcdef";
    let node = Node::start();
    node.put(AGENT, json!({})).expect(201);
    let body = request("SendMessage", json!({"message": message("go"), "configuration": {"returnImmediately": true}}));
    let parent = format!("00-{TRACE_ID}-0123456789abcdef-01");
    let answer = node.send("POST", "/a2a/a/", &[HEADERS[1], ("traceparent", &parent)], &body).expect(200);
    let (task, worker) = (&answer["result"]["task"], Worker::take(&node));
    assert!(worker.event["traceparent"].as_str().unwrap().contains(TRACE_ID));
    let is_one = |name| {
        let line = format!("weirline_agent_{name}{{tenant=\"default\",agent=\"a\"}} 1\n");
        node.get("/metrics").text().contains(&line)
    };
    assert!(is_one("unfinished_tasks"));
    wait_until("a worker", || node.post(&format!("{WORKERS}/pull"), json!({})).status == 200 && is_one("worker_nodes"));
    worker.status("TASK_STATE_WORKING");
    call(&node, "CancelTask", json!({"id": task["id"]}));
    assert!(!is_one("unfinished_tasks"));

    let trace = node.get(&format!("/v1/trace/{}", task["contextId"].as_str().unwrap())).expect(200);
    let events = trace["events"].as_array().unwrap().iter();
    let tree: Vec<_> = events.map(|traced| json!([traced["depth"], traced["event"]["type"]])).collect();
    assert_eq!(json!(tree), json!([[0, "a2a.message.first"], [1, "a2a.status"], [2, "a2a.cancel"]]));
}

#[test]
fn a_backup_holds_agents_and_an_unfinished_task_goes_on_after_the_restore() {
    let (old, new) = (Node::start(), Node::start());
    old.put(AGENT, json!({})).expect(201);
    let id = submit(&old, message("go"));
    let task = call(&old, "GetTask", json!({"id": id}));
    let file = old.scratch().join("backup.tar");
    old.cli(&["backup", file.to_str().unwrap()], b"").success();

    // The new node has had as many agents as the old one.
    new.put("/v1/agents/trial", json!({})).expect(201);
    new.delete("/v1/agents/trial").expect(204);
    new.cli(&["restore", file.to_str().unwrap()], b"").success();
    assert_eq!(call(&new, "GetTask", json!({"id": id})), task);
    Worker::take(&new).status("TASK_STATE_COMPLETED");
    wait_for_state(&new, &id, "TASK_STATE_COMPLETED");
}
