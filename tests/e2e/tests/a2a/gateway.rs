//! The JSON-RPC binding.

use serde_json::{Value, json};
use weirline_e2e::{Node, wait_until};

use super::{AGENT, HEADERS, TOPIC, Worker, assert_error, call, message, post, request, submit};

#[test]
fn a_bad_call_gets_its_code_and_its_cause_and_makes_no_task() {
    let node = Node::start();
    assert_eq!(post(&node, "GetTask", json!({"id": "t"})).expect(404)["detail"], "there is no agent \"a\"");
    node.put(AGENT, json!({})).expect(201);
    let bodies = [
        ("", -32700, "not valid JSON"),
        ("{\"jsonrpc\":", -32700, "not valid JSON"),
        ("[]", -32600, "no batches"),
        (r#"{"jsonrpc": "2.0", "method": "ListTasks"}"#, -32600, "id must be"),
        (r#"{"jsonrpc": "1.0", "id": 1, "method": "ListTasks"}"#, -32600, "jsonrpc must be"),
        (r#"{"jsonrpc": "2.0", "id": 1, "method": "ListTasks", "params": []}"#, -32602, "params must be an object"),
        ("\u{feff}{\"jsonrpc\": \"2.0\", \"id\": 1, \"method\": \"message/send\"}\r\n", -32601, "message/send"),
    ];
    for (body, code, cause) in bodies {
        assert_error(&node.send("POST", "/a2a/a/", &HEADERS, body.as_bytes()), code, cause);
    }
    let list = request("ListTasks", json!({}));
    assert_error(&node.send("POST", "/a2a/a/", &HEADERS[..1], &list), -32009, "A2A-Version: 1.0");
    assert_error(
        &node.send("POST", "/a2a/a/", &[("content-type", "text/plain"), HEADERS[1]], &list),
        -32005,
        "text/plain",
    );

    let changes = [
        (json!({"messageId": ""}), -32602, "message.messageId"),
        (json!({"role": "user"}), -32602, "message.role"),
        (json!({"role": null}), -32602, "message.role"),
        (json!({"parts": []}), -32602, "at least one part"),
        (json!({"parts": [{"text": "a", "url": "b"}]}), -32602, "exactly one of"),
        (json!({"parts": [{"raw": "*"}]}), -32602, "base64"),
        (json!({"parts": [{"text": "x".repeat(1 << 20)}]}), -32602, "limit"),
        (json!({"metadata": 1}), -32602, "must be an object"),
        (json!({"contextId": "a\nb"}), -32602, "message.contextId"),
        (json!({"taskId": "absent"}), -32001, "no such task"),
    ];
    for (change, code, cause) in changes {
        let mut message = message("hello");
        message.as_object_mut().unwrap().extend(change.as_object().unwrap().clone());
        assert_error(&post(&node, "SendMessage", json!({"message": message})), code, cause);
    }
    for field in
        [json!({"pageSize": 0}), json!({"pageToken": "x"}), json!({"status": "x"}), json!({"historyLength": -1})]
    {
        assert_error(
            &post(&node, "ListTasks", field.clone()),
            -32602,
            field.as_object().unwrap().keys().next().unwrap(),
        );
    }
    let listed = node.send("POST", "/a2a/a/?A2A-Version=1.0.1", &HEADERS[..1], &list).json();
    assert_eq!(listed["result"], json!({"tasks": [], "nextPageToken": "", "pageSize": 50, "totalSize": 0}));

    let mut stray = message("hello");
    (stray["taskId"], stray["contextId"]) = (submit(&node, message("hello")), json!("other"));
    assert_error(&post(&node, "SendMessage", json!({"message": stray})), -32602, "not the context");
    let unlinked = node.try_publish(TOPIC, &[weirline_e2e::event(1, "k")]).unwrap();
    assert!(unlinked.expect(400)["detail"].as_str().unwrap().contains("correlationid"));
}

#[test]
fn a_stream_gives_each_update_on_one_line_with_its_data_as_it_was_written() {
    let node = Node::start();
    node.put(AGENT, json!({})).expect(201);
    let body = concat!(
        r#"{"jsonrpc": "2.0", "id": "s", "method": "SendStreamingMessage", "params": {"message": {"message_id": "m","#,
        "\"role\": \"ROLE_USER\", \"parts\": [{\"data\": {\"z\":\r\n12345678901234567890123,\"a\":1.0}}, {\"data\": null}]}}}",
    );
    let stream = std::thread::scope(|scope| {
        let stream = scope.spawn(|| node.send("POST", "/a2a/a/", &HEADERS, body.as_bytes()));
        let worker = Worker::take(&node);
        worker.report("a2a.artifact", json!({"artifact": {"artifactId": "x", "parts": [{"text": "one\ntwo"}]}}));
        worker
            .report("a2a.status", json!({"state": "TASK_STATE_INPUT_REQUIRED", "message": {"parts": [{"text": "?"}]}}));
        stream.join().unwrap()
    });
    assert_eq!(stream.header("content-type"), Some("text/event-stream"));
    let text = stream.text();
    assert!(text.contains(r#"[{"data":{"z":12345678901234567890123,"a":1.0}},{"data":null}]"#), "{text}");
    let lines = text.lines().filter_map(|line| line.strip_prefix("data: "));
    let results: Vec<Value> = lines.map(|line| serde_json::from_str::<Value>(line).unwrap()["result"].take()).collect();
    let [task, artifact, status] = &results[..] else { panic!("{text}") };
    assert_eq!(task["task"]["status"]["state"], "TASK_STATE_SUBMITTED");
    assert_eq!(artifact["artifactUpdate"]["artifact"]["parts"][0]["text"], "one\ntwo");
    let question = &status["statusUpdate"]["status"]["message"];
    assert_eq!((&question["role"], &question["taskId"]), (&json!("ROLE_AGENT"), &task["task"]["id"]));
}

#[test]
fn tasks_are_listed_by_their_latest_status_in_pages_and_by_filters() {
    let node = Node::start();
    node.put(AGENT, json!({})).expect(201);
    for context in ["x", "y", "x", "x", "y"] {
        submit(&node, json!({"messageId": "m", "role": "ROLE_USER", "contextId": context, "parts": [{"text": "t"}]}));
    }
    let (mut all, mut token) = (Vec::new(), json!(""));
    for expected in [2, 2, 1] {
        let mut page = call(&node, "ListTasks", json!({"pageSize": 2, "pageToken": token, "historyLength": 0}));
        assert_eq!((page["tasks"].as_array().unwrap().len(), &page["totalSize"]), (expected, &json!(5)));
        all.append(page["tasks"].as_array_mut().unwrap());
        token = page["nextPageToken"].take();
    }
    let places: Vec<_> = all.iter().map(|task| (task["status"]["timestamp"].as_str(), task["id"].as_str())).collect();
    assert!(token == "" && places.is_sorted_by(|newer, older| newer > older), "{places:?}");
    assert_eq!((all[0].get("artifacts"), all[0].get("history")), (None, None));
    assert_eq!(call(&node, "ListTasks", json!({"contextId": "x"}))["totalSize"], 3);
    assert_eq!(call(&node, "ListTasks", json!({"statusTimestampAfter": "2999-01-01T00:00:00Z"}))["totalSize"], 0);

    let canceled = call(&node, "CancelTask", json!({"id": all[4]["id"]}));
    assert_error(&post(&node, "CancelTask", json!({"id": all[4]["id"]})), -32002, "terminal");
    assert_error(&post(&node, "SubscribeToTask", json!({"id": all[4]["id"]})), -32004, "terminal");
    let filter = json!({"status": "TASK_STATE_CANCELED", "includeArtifacts": true});
    assert_eq!(call(&node, "ListTasks", filter)["tasks"], json!([canceled]));
}

#[test]
fn a_node_that_stops_tells_a_waiting_client_which_task_goes_on() {
    let mut node = Node::start();
    node.put(AGENT, json!({})).expect(201);
    let http = (*node).clone();
    let waiting = std::thread::spawn(move || post(&http, "SendMessage", json!({"message": message("hello")})));
    wait_until("the task", || node.get(AGENT).json()["unfinished_tasks"] == 1);
    node.stop();
    node.restart();
    let worker = Worker::take(&node);
    assert_error(&waiting.join().unwrap(), -32603, worker.event["partitionkey"].as_str().unwrap());
}
