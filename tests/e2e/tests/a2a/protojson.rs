//! The forms that ProtoJSON allows beside the usual one.

use serde_json::{Value, json};
use weirline_e2e::Node;

use super::{AGENT, CARD, HEADERS, Worker, assert_error, call, message, post, submit, wait_for_state};

#[test]
fn call_may_have_numbers_for_enums_strings_for_integers_and_null_for_any_field() {
    let node = Node::start();
    node.put(AGENT, json!({})).expect(201);
    let part = json!({"text": "hi", "raw": null, "url": null, "data": null, "metadata": null, "filename": null, "mediaType": null});
    let message = json!({
        "messageId": "m", "role": 1, "parts": [part], "contextId": null, "taskId": null, "metadata": null,
        "extensions": null, "referenceTaskIds": null,
    });
    let configuration = json!({
        "historyLength": "1", "returnImmediately": true, "acceptedOutputModes": null, "taskPushNotificationConfig": null,
    });
    let params = json!({"tenant": null, "message": message, "configuration": configuration, "metadata": null});
    let task = call(&node, "SendMessage", params)["task"].take();
    let (id, first) = (&task["id"], &task["history"][0]);
    assert_eq!([&first["role"], &first["parts"]], [&json!("ROLE_USER"), &json!([{"text": "hi"}])]);

    for (length, shown) in
        [("\"0\"", false), ("0.0", false), ("\"1\"", true), ("1e0", true), ("\"1e1\"", true), ("null", true)]
    {
        let body = format!(
            r#"{{"jsonrpc": "2.0", "id": null, "method": "GetTask", "params": {{"id": {id}, "history_length": {length}}}}}"#
        );
        let answer = node.send("POST", "/a2a/a/", &HEADERS, body.as_bytes()).expect(200);
        assert_eq!((&answer["result"]["id"], answer["result"]["history"].is_array()), (id, shown), "{length}");
    }
    for (status, count) in
        [(json!(1), 1), (json!(2), 0), (json!(0), 1), (json!("TASK_STATE_UNSPECIFIED"), 1), (Value::Null, 1)]
    {
        let params = json!({"status": status, "pageSize": "5", "pageToken": null, "statusTimestampAfter": "0001-01-01T00:00:00Z"});
        let page = call(&node, "ListTasks", params);
        assert_eq!([&page["totalSize"], &page["pageSize"]], [count, 5], "{status}");
    }
    let push = json!({"id": null, "taskId": id, "url": node.url(), "token": null, "authentication": null});
    assert_ne!(call(&node, "CreateTaskPushNotificationConfig", push)["id"], "");
}

#[test]
fn number_that_is_no_value_of_its_field_is_refused_by_name() {
    let node = Node::start();
    node.put(AGENT, json!({})).expect(201);
    for role in [json!(0), json!("ROLE_UNSPECIFIED"), json!(3), json!(1.5), json!(true)] {
        let mut message = message("hello");
        message["role"] = role;
        assert_error(&post(&node, "SendMessage", json!({"message": message})), -32602, "message.role");
    }
    for length in [json!("x"), json!(""), json!("NaN"), json!(1.5), json!("-1"), json!(1u64 << 31), json!([1])] {
        assert_error(&post(&node, "ListTasks", json!({"historyLength": length})), -32602, "historyLength");
    }
}

#[test]
fn report_may_number_its_state() {
    let node = Node::start();
    node.put(AGENT, json!({})).expect(201);
    let states = ["WORKING", "COMPLETED", "FAILED", "CANCELED", "INPUT_REQUIRED", "REJECTED", "AUTH_REQUIRED"];
    for (state, number) in states.into_iter().zip(2..) {
        let id = submit(&node, message("go"));
        let said = json!({"messageId": null, "role": 2, "parts": [{"text": "so"}]});
        Worker::take(&node).report("a2a.status", json!({"state": number, "message": said, "metadata": null}));
        let task = wait_for_state(&node, &id, &format!("TASK_STATE_{state}"));
        assert_eq!(task["status"]["message"]["parts"][0]["text"], "so");
    }
}

#[test]
fn card_may_have_snake_case_names() {
    let node = Node::start();
    let skill = json!({"id": "s", "name": "s", "description": "s", "tags": ["s"], "input_modes": ["image/png"]});
    let card =
        json!({"default_input_modes": ["text/csv"], "capabilities": {"push_notifications": true}, "skills": [skill]});
    node.put(AGENT, card).expect(201);
    let card = node.get(CARD).expect(200);
    assert_eq!([&card["defaultInputModes"][0], &card["skills"][0]["inputModes"][0]], ["text/csv", "image/png"]);
    assert_eq!(card["capabilities"], json!({"pushNotifications": true}));
}
