//! Registering agents, their cards, and who may do what with them.

use serde_json::{Value, json};
use weirline_e2e::{Http, Node, wait_until};

use super::{AGENT, CARD, HEADERS, TOPIC, WORKERS, Worker, assert_error, call, message, post, request, submit};

#[test]
fn a_card_is_merged_kept_through_a_restart_and_served_with_the_address_it_was_asked_at() {
    let mut node = Node::start();
    let elsewhere = json!([{"url": "https://old.invalid/", "protocolBinding": "GRPC", "protocolVersion": "1.0"}]);
    let made = node.put(AGENT, json!({"description": "Counts", "iconUrl": "i", "supportedInterfaces": elsewhere}));
    assert_eq!((&made.expect(201)["topic"], &made.json()["live"]), (&json!(TOPIC), &json!(false)));
    node.put(AGENT, json!({"version": "2", "iconUrl": null})).expect(200);
    let refused = node.put(AGENT, json!({"skills": [{"id": "s", "name": "s", "description": "s", "tags": [1]}]}));
    assert_eq!(refused.expect(400)["detail"], "skills[0].tags[0] must be a string");
    node.put(AGENT, json!({"description": "x".repeat(70_000)})).expect(413);
    node.put(&format!("/v1/agents/{}", "x".repeat(191)), json!({})).expect(400);
    node.restart();

    let served = node.get(CARD);
    let card = served.expect(200);
    assert_eq!([&card["name"], &card["description"], &card["version"]], ["a", "Counts", "2"]);
    assert_eq!((card.get("iconUrl"), card.get("securitySchemes")), (None, None));
    let here = json!([{"url": node.url() + "/a2a/a/", "protocolBinding": "JSONRPC", "protocolVersion": "1.0"}]);
    assert_eq!(card["supportedInterfaces"], here);
    assert_eq!(node.send("GET", CARD, &[("if-none-match", served.header("etag").unwrap())], b"").status, 304);

    let mut signed = card;
    (signed["supportedInterfaces"], signed["signatures"]) = (elsewhere, json!([{"protected": "p", "signature": "s"}]));
    node.put(AGENT, signed.clone()).expect(200);
    assert_eq!(node.get(CARD).json(), signed);
    node.put(AGENT, json!({"version": "3"})).expect(200);
    assert_eq!(node.get(CARD).json()["supportedInterfaces"], here);

    let is_live = || node.get(AGENT).json()["live"] == true;
    wait_until("a live agent", || node.post(&format!("{WORKERS}/pull"), json!({})).status == 200 && is_live());
    wait_until("its worker to be gone", || !is_live());
    node.delete(AGENT).expect(204);
    assert_eq!((node.get(CARD).status, node.get("/v1/agents").json()), (404, json!({"agents": []})));
}

#[test]
fn calls_are_held_to_what_the_card_declares() {
    let node = Node::start();
    let skills = json!([{"id": "s", "name": "s", "description": "s", "tags": ["s"], "inputModes": ["image/*"]}]);
    node.put(AGENT, json!({"capabilities": {"extensions": [{"uri": "urn:x", "required": true}]}, "skills": skills}))
        .expect(201);
    let hello = json!({"message": message("hello")});
    assert_error(&post(&node, "SendStreamingMessage", hello.clone()), -32004, "streaming");
    assert_error(&post(&node, "ListTaskPushNotificationConfigs", json!({"taskId": "t"})), -32003, "pushNotifications");
    assert_error(&post(&node, "GetExtendedAgentCard", json!({})), -32004, "extendedAgentCard");
    assert_error(&post(&node, "SendMessage", hello), -32008, "urn:x");

    let send = |media_type: &str| {
        let message = json!({"messageId": "m", "role": "ROLE_USER", "parts": [{"raw": "AA", "mediaType": media_type}]});
        let body = request("SendMessage", json!({"message": message, "configuration": {"returnImmediately": true}}));
        node.send("POST", "/a2a/a", &[HEADERS[1], ("a2a-extensions", "urn:y, urn:x")], &body)
    };
    assert_error(&send("audio/ogg"), -32005, "audio/ogg");
    assert_eq!(send("Image/PNG").json()["error"], Value::Null);
    assert_eq!(Worker::take(&node).event["data"]["extensions"], json!(["urn:y", "urn:x"]));
}

#[test]
fn a_client_cannot_pass_for_a_worker_and_a_revoked_token_ends_its_wait() {
    const ADMIN: &str = "a-long-enough-secret-for-the-administrator";
    let mut node = Node::builder().build();
    let file = node.scratch().join("admin.token");
    std::fs::write(&file, ADMIN).unwrap();
    node.reconfigure(|builder| {
        builder.settings(&format!("[auth]\nadmin_token_file = {file:?}\n[webhooks]\nallow_private_targets = true"))
    });
    node.restart();
    let admin = node.with_token(ADMIN);
    admin.put("/v1/tenants/acme", json!({"quotas": {"subscriptions": 1}})).expect(201);
    let holder = |grants: Value| -> (Http, String) {
        let made = admin.post("/v1/tenants/acme/tokens", json!({"grants": grants})).expect(200);
        (node.with_token(made["token"].as_str().unwrap()), made["id"].as_str().unwrap().to_owned())
    };
    let (owner, _) = holder(json!([{"topics": "a2a.a", "actions": ["manage"]}]));
    let (client, token) = holder(json!([{"topics": "a2a.a", "actions": ["publish"]}]));
    let (worker, _) = holder(json!([
        {"topics": "a2a.a", "actions": ["consume"]}, {"topics": TOPIC, "actions": ["consume", "publish"]},
    ]));
    let (stranger, _) = holder(json!([{"topics": "a2a.b", "actions": ["publish", "consume", "manage"]}]));
    owner.put(AGENT, json!({})).expect(201);
    assert!(client.get(CARD).expect(200)["securitySchemes"]["bearer"].is_object());
    assert_eq!(stranger.get("/v1/agents").json(), json!({"agents": []}));
    let id = submit(&client, message("hello"));
    let record = format!("{AGENT}/tasks/{}", id.as_str().unwrap());
    let refused = [
        client.put(AGENT, json!({})),
        client.try_publish(TOPIC, &[weirline_e2e::event(1, "k")]).unwrap(),
        client.post(&format!("{WORKERS}/pull"), json!({})),
        post(&worker, "CancelTask", json!({"id": id})),
        post(&stranger, "GetTask", json!({"id": id})),
        stranger.get(&record),
        client.get(&format!("{record}/content")),
    ];
    assert_eq!(refused.map(|answer| answer.status), [403; 7]);
    assert_eq!(worker.get(&record).expect(200)["turn"], Worker::take(&worker).event["id"]);
    let push = json!({"taskId": id, "url": "http://127.0.0.1:1/"});
    assert_eq!(post(&client, "CreateTaskPushNotificationConfig", push).expect(429)["code"], "quota_exceeded");
    assert_eq!(call(&client, "ListTasks", json!({}))["totalSize"], 1);

    std::thread::scope(|scope| {
        let waiting = scope.spawn(|| post(&client, "SendMessage", json!({"message": message("wait")})));
        wait_until("the second task", || worker.get(AGENT).json()["unfinished_tasks"] == 2);
        admin.delete(&format!("/v1/tenants/acme/tokens/{token}")).expect(204);
        assert_error(&waiting.join().unwrap(), -32603, "revoked");
    });
}
