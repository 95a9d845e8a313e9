//! Push notifications, through the webhook adapter to a listener on loopback.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpListener;

use serde_json::{Value, json};
use weirline_e2e::{DEADLINE, Http, Node, wait_for, wait_until};

use super::{AGENT, Worker, assert_error, call, message, post, submit};

const PARENT: &str = "00-0123456789abcdef0123456789abcdef-00000000000000a1-01";

/// Answers the next request with `status`, and gives its headers and body.
fn receive(listener: &TcpListener, status: u16) -> (BTreeMap<String, String>, Value) {
    let (stream, _) = wait_for("a notification", || listener.accept().ok());
    stream.set_read_timeout(Some(DEADLINE)).unwrap();
    let mut reader = BufReader::new(&stream);
    let lines = reader.by_ref().lines().map(Result::unwrap).skip(1).take_while(|line| !line.is_empty());
    let header = |line: String| line.split_once(": ").map(|(name, value)| (name.to_lowercase(), value.to_owned()));
    let headers: BTreeMap<_, _> = lines.filter_map(header).collect();
    let mut body = vec![0; headers["content-length"].parse().unwrap()];
    reader.read_exact(&mut body).unwrap();
    write!(&stream, "HTTP/1.1 {status} -\r\ncontent-length: 0\r\nconnection: close\r\n\r\n").unwrap();
    (headers, serde_json::from_slice(&body).unwrap())
}

fn subscriptions(node: &Node) -> usize {
    node.get("/v1/topics/a2a-push.a/subscriptions").json()["subscriptions"].as_array().unwrap().len()
}

#[test]
fn updates_that_count_are_pushed_in_order_with_credentials_and_retries_and_leave_no_subscription() {
    let node = Node::start();
    node.put(AGENT, json!({})).expect(201);
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    listener.set_nonblocking(true).unwrap();
    let url = format!("http://{}/hook", listener.local_addr().unwrap());
    let push = json!({"id": "p", "url": url, "token": "t", "authentication": {"scheme": "Bearer", "credentials": "c"}});
    let configuration = json!({"returnImmediately": true, "taskPushNotificationConfig": push});
    let id =
        call(&node, "SendMessage", json!({"message": message("hello"), "configuration": configuration}))["task"]["id"]
            .take();
    let listing = node.get("/v1/topics/a2a-push.a/subscriptions").text();
    assert!(listing.contains(&url) && !listing.contains("Bearer c"), "{listing}");
    let worker = Worker::take(&node);
    worker.status("TASK_STATE_COMPLETED");
    worker.status("TASK_STATE_FAILED");

    for (status, state) in [(503, "TASK_STATE_SUBMITTED"), (200, "TASK_STATE_SUBMITTED"), (200, "TASK_STATE_COMPLETED")]
    {
        let (headers, body) = receive(&listener, status);
        assert_eq!((&body["statusUpdate"]["taskId"], &body["statusUpdate"]["status"]["state"]), (&id, &json!(state)));
        let sent = ["authorization", "x-a2a-notification-token", "content-type"].map(|name| &*headers[name]);
        assert_eq!(sent, ["Bearer c", "t", "application/a2a+json"]);
    }
    wait_until("the subscription to go", || subscriptions(&node) == 0);
    assert!(listener.accept().is_err());
    let shown = json!({"id": "p", "taskId": id, "url": url, "authentication": {"scheme": "Bearer"}});
    assert_eq!(call(&node, "GetTaskPushNotificationConfig", json!({"taskId": id, "id": "p"})), shown);
}

#[test]
fn push_configurations_are_checked_limited_replaced_and_deleted_with_their_subscriptions() {
    let node = Node::start();
    node.put(AGENT, json!({})).expect(201);
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}/", listener.local_addr().unwrap());
    let id = submit(&node, message("hello"));
    let create = |config: Value| post(&node, "CreateTaskPushNotificationConfig", config);
    assert_error(&create(json!({"taskId": "absent", "url": url})), -32001, "no such task");
    assert_error(&create(json!({"taskId": id, "url": "nowhere"})), -32602, "url");
    assert_error(&create(json!({"taskId": id, "url": url, "token": "a\r\nb: c"})), -32602, "header");
    let configuration = json!({"taskPushNotificationConfig": {"url": "nowhere"}});
    assert_error(
        &post(&node, "SendMessage", json!({"message": message("x"), "configuration": configuration})),
        -32602,
        "url",
    );
    assert_eq!(node.get(AGENT).json()["unfinished_tasks"], 1);

    for name in ["0", "1", "2", "3", "4", "5", "6", "7", "7"] {
        assert_eq!(create(json!({"taskId": id, "id": name, "url": url})).json()["result"]["id"], name);
    }
    assert_error(&create(json!({"taskId": id, "url": url})), -32602, "at most 8");
    for _ in 0..2 {
        call(&node, "DeleteTaskPushNotificationConfig", json!({"taskId": id, "id": "0"}));
    }
    assert_error(&post(&node, "GetTaskPushNotificationConfig", json!({"taskId": id, "id": "0"})), -32001, "push");
    let listed = call(&node, "ListTaskPushNotificationConfigs", json!({"taskId": id}));
    assert_eq!((listed["configs"].as_array().unwrap().len(), subscriptions(&node)), (7, 7));
}

#[test]
fn a_private_target_is_refused_before_a_task_is_made() {
    let node = Node::builder().settings("[webhooks]\nallow_private_targets = false").start();
    node.put(AGENT, json!({})).expect(201);
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let push = json!({"url": format!("http://{}/", listener.local_addr().unwrap())});
    let configuration = json!({"returnImmediately": true, "taskPushNotificationConfig": push});
    let answer = post(&node, "SendMessage", json!({"message": message("hello"), "configuration": configuration}));
    assert_error(&answer, -32602, "webhooks.allow_private_targets");
    assert_eq!((&node.get(AGENT).json()["unfinished_tasks"], subscriptions(&node)), (&json!(0), 0));
}

/// Sends a message whose task's updates go to a new listener, and gives the path of that push's subscription.
fn pushed_task(node: &Node, caller: &Http) -> (TcpListener, String) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    listener.set_nonblocking(true).unwrap();
    let push = json!({"url": format!("http://{}/hook", listener.local_addr().unwrap())});
    let configuration = json!({"returnImmediately": true, "taskPushNotificationConfig": push});
    let params = json!({"message": message("hello"), "configuration": configuration});
    let body = json!({"jsonrpc": "2.0", "id": 1, "method": "SendMessage", "params": params}).to_string();
    let headers = [("content-type", "application/json"), ("a2a-version", "1.0"), ("traceparent", PARENT)];
    assert!(caller.send("POST", "/a2a/a/", &headers, body.as_bytes()).json()["result"].is_object());
    let all = "/v1/topics/a2a-push.a/subscriptions";
    (listener, format!("{all}/{}", node.get(all).json()["subscriptions"][0]["name"].as_str().unwrap()))
}

#[test]
fn push_to_a_receiver_that_is_down_pauses_and_costs_no_attempt() {
    let node = Node::start();
    node.put(AGENT, json!({})).expect(201);
    let (listener, subscription) = pushed_task(&node, &node);
    (0..3).for_each(|_| drop(receive(&listener, 503)));
    wait_until("the pause", || node.get(&subscription).json()["sink"]["state"] == "paused");
    let (headers, _) = receive(&listener, 200);
    assert_eq!((&*headers["webhook-attempt"], &*headers["traceparent"]), ("1", PARENT));
}

#[test]
fn push_is_suspended_when_its_callers_token_is_revoked() {
    let node = Node::start();
    node.put(AGENT, json!({})).expect(201);
    let tokens = "/v1/tenants/default/tokens";
    let token = node.post(tokens, json!({"grants": [{"topics": "a2a.a", "actions": ["publish"]}]})).json();
    let (listener, subscription) = pushed_task(&node, &node.with_token(token["token"].as_str().unwrap()));
    receive(&listener, 200);
    wait_until("the ack", || node.get(&subscription).json()["lag"] == 0);
    node.delete(&format!("{tokens}/{}", token["id"].as_str().unwrap())).expect(204);
    Worker::take(&node).status("TASK_STATE_COMPLETED");
    let waiting =
        wait_for("a notification to wait", || Some(node.get(&subscription).json()).filter(|it| it["lag"] == 1));
    assert_eq!(waiting["sink"]["suspended_because"], "token_revoked");
    assert!(listener.accept().is_err());
}

#[test]
fn restore_holds_pushes_and_old_tasks_until_it_is_resumed() {
    let (mut old, new) = (Node::start(), Node::start());
    old.put(AGENT, json!({})).expect(201);
    let (listener, subscription) = pushed_task(&old, &old);
    receive(&listener, 200);
    wait_until("the ack", || old.get(&subscription).json()["lag"] == 0);
    let file = old.scratch().join("backup.tar").to_str().unwrap().to_owned();
    old.cli(&["backup", &file], b"").success();
    old.kill();

    assert!(new.cli(&["restore", &file], b"").success().contains("/hook"));
    let tasks = "/v1/topics/a2a-tasks.a";
    new.put(tasks, json!({"retention_ms": 1})).expect(200);
    Worker::take(&new).status("TASK_STATE_COMPLETED");
    wait_until("a notification to wait", || new.get(&subscription).json()["lag"] == 1);
    assert_eq!(new.get(&subscription).json()["sink"]["state"], "held");
    assert!(listener.accept().is_err() && new.get(AGENT).json()["finished_tasks"] == 1);
    new.put(tasks, json!({"retention_ms": null})).expect(200);
    new.cli(&["restore", "--resume"], b"").success();
    assert_eq!(receive(&listener, 200).1["statusUpdate"]["status"]["state"], "TASK_STATE_COMPLETED");
}
