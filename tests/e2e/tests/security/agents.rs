//! Callers of one agent among themselves.

use super::*;

const AGENT: &str = "/v1/agents/a";

fn call(http: &Http, method: &str, params: Value) -> Response {
    let body = json!({"jsonrpc": "2.0", "id": 1, "method": method, "params": params});
    http.send("POST", "/a2a/a/", &[("a2a-version", "1.0")], body.to_string().as_bytes())
}

fn message(field: &str, value: Value) -> Value {
    let message = json!({"messageId": "m", "role": "ROLE_USER", "parts": [{"text": "go"}], field: value});
    json!({"message": message, "configuration": {"returnImmediately": true}})
}

fn submit(http: &Http) -> Value {
    call(http, "SendMessage", message("contextId", json!("shared"))).expect(200)["result"]["task"]["id"].take()
}

fn listed(http: &Http) -> Vec<Value> {
    let page = call(http, "ListTasks", json!({"contextId": "shared"})).expect(200)["result"].take();
    let ids: Vec<_> = page["tasks"].as_array().unwrap().iter().map(|task| task["id"].clone()).collect();
    assert_eq!(page["totalSize"], ids.len());
    ids
}

fn holder(admin: &Http, action: &str) -> Holder {
    issue(admin, "default", json!({"grants": [grant("a2a.a", &[action])]}))
}

#[test]
fn task_is_to_another_caller_like_one_that_does_not_exist() {
    let (mut node, admin) = start(Node::builder());
    admin.put(AGENT, json!({})).expect(201);
    let (ann, bob) = (holder(&admin, "publish"), holder(&admin, "publish"));
    let (task, his_own) = (submit(&ann), submit(&bob));
    node.restart();
    assert_eq!([listed(&ann), listed(&bob)], [[task.clone()], [his_own]]);

    let calls = |id: &Value| {
        [
            ("GetTask", json!({"id": id})),
            ("SendMessage", message("taskId", id.clone())),
            ("GetTaskPushNotificationConfig", json!({"taskId": id, "id": "p"})),
            ("ListTaskPushNotificationConfigs", json!({"taskId": id})),
            ("DeleteTaskPushNotificationConfig", json!({"taskId": id, "id": "p"})),
            ("CreateTaskPushNotificationConfig", json!({"taskId": id, "id": "p", "url": "not a URL"})),
            ("CancelTask", json!({"id": id})),
            ("SendStreamingMessage", message("taskId", id.clone())),
            ("SubscribeToTask", json!({"id": id})),
        ]
    };
    for ((method, taken), (_, free)) in calls(&task).into_iter().zip(calls(&json!("absent"))) {
        let answer = call(&bob, method, taken).expect(200);
        assert_eq!(answer["error"]["code"], -32001, "{method}");
        assert_eq!(answer, call(&bob, method, free).expect(200), "{method}");
    }
    for (method, params) in calls(&task) {
        let answer = call(&ann, method, params).expect(200);
        assert!(!answer["error"]["message"].as_str().is_some_and(|it| it.contains("no such task")), "{method}");
    }
}

#[test]
fn reference_to_another_callers_task_is_answered_as_one_to_no_task() {
    let (_node, admin) = start(Node::builder());
    for agent in [AGENT, "/v1/agents/b"] {
        admin.put(agent, json!({})).expect(201);
    }
    let [ann, bob] = [(); 2].map(|()| issue(&admin, "default", json!({"grants": [grant("a2a.*", &["publish"])]})));
    let body = json!({"jsonrpc": "2.0", "id": 1, "method": "SendMessage", "params": message("contextId", json!("c"))});
    let sent = ann.send("POST", "/a2a/b/", &[("a2a-version", "1.0")], body.to_string().as_bytes());
    let hers = [submit(&ann), sent.expect(200)["result"]["task"]["id"].take()];
    let refer = |http, ids| call(http, "SendMessage", message("referenceTaskIds", ids)).expect(200)["error"].take();
    let unknown = refer(&bob, json!(["absent"]));
    assert_eq!(unknown["code"], -32001);
    hers.iter().for_each(|task| assert_eq!(refer(&bob, json!([task])), unknown));
    assert_eq!([refer(&ann, json!(hers)), refer(&admin, json!(["absent", hers[0]]))], [Value::Null, Value::Null]);
}

#[test]
fn workers_and_the_owner_see_every_task_and_who_sent_each_message() {
    let (node, admin) = start(Node::builder().settings("[webhooks]\nallow_private_targets = true"));
    admin.put(AGENT, json!({})).expect(201);
    let ann = holder(&admin, "publish");
    let (task, _) = (submit(&ann), submit(&holder(&admin, "publish")));
    let consuming = |names| {
        issue(
            &admin,
            "default",
            json!({"grants": [{"topics": "a2a*", "subscriptions": names, "actions": ["consume"]}]}),
        )
    };
    let push = json!({"taskId": task, "id": "p", "url": format!("{}/healthz", node.url())});
    assert_eq!(call(&ann, "CreateTaskPushNotificationConfig", push).expect(200)["result"]["id"], "p");
    let (card, push) = ("/a2a/a/.well-known/agent-card.json", json!({"taskId": task, "id": "p"}));
    let content = format!("{AGENT}/tasks/{}/content", task.as_str().unwrap());
    for overseer in [holder(&admin, "consume"), holder(&admin, "manage"), consuming("workers")] {
        assert_eq!(listed(&overseer).len(), 2);
        assert_eq!(call(&overseer, "GetTask", json!({"id": task})).expect(200)["result"]["id"], task);
        overseer.get(&content).expect(200);
        assert_eq!(overseer.get(card).expect(200)["name"], "a");
        let shown = call(&overseer, "GetTaskPushNotificationConfig", push.clone()).expect(200)["result"].take();
        let all = call(&overseer, "ListTaskPushNotificationConfigs", json!({"taskId": task})).expect(200);
        assert_eq!((&shown["id"], &all["result"]["configs"]), (&json!("p"), &json!([shown])));
        call(&overseer, "DeleteTaskPushNotificationConfig", push.clone()).expect(403);
        call(&overseer, "CancelTask", json!({"id": task})).expect(403);
    }
    for path in [&content, card] {
        consuming("billing").get(path).expect(403);
    }

    let messages = admin.consume("a2a-tasks.a", "workers", 2);
    let hers = messages.iter().find(|delivery| delivery["event"]["partitionkey"] == task).unwrap();
    assert_eq!(hers["event"]["principal"], ann.get("/v1/whoami").expect(200)["principal"]);
}
