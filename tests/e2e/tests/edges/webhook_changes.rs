//! Whose a sink is, and what it keeps when it is given again.

use serde_json::{Value, json};
use weirline_e2e::{Http, Node, wait_until};

use crate::receiver::{Receiver, Request, status};
use crate::{HOOK, TOPIC, publish, secured, sink_in_state, subscribe, token, wait_until_settled};

const TOKENS: &str = "/v1/tenants/default/tokens";

fn id_of(holder: &Http) -> String {
    holder.get("/v1/whoami").json()["principal"].as_str().unwrap().replace("token:", "")
}

#[test]
fn revoking_the_token_that_gave_a_sink_suspends_it_until_another_takes_it_over() {
    let ((mut node, admin), receiver) = (secured(), Receiver::start(|_| status(200)));
    let witness = Receiver::start(|_| status(200));
    let [first, second] = [(); 2].map(|()| token(&admin, "orders", &["manage", "consume"]));
    let (first_id, second_id) = (id_of(&first), id_of(&second));
    let created = subscribe(&first, json!({"sink": {"url": receiver.url(), "secret": "hush"}}));
    assert_eq!(created["sink"]["owner"], first_id);
    second.put(&format!("{TOPIC}/subscriptions/witness"), json!({"sink": {"url": witness.url()}})).expect(201);
    publish(&admin, ["before"]);
    wait_until_settled(&admin);

    admin.delete(&format!("{TOKENS}/{first_id}")).expect(204);
    publish(&admin, ["after"]);
    witness.wait_for(2);
    node.restart();
    let view = second.put(HOOK, json!({"max_in_flight": 5})).expect(200);
    let (sink, lag) = (&view["sink"], &view["lag"]);
    assert_eq!(
        json!([sink["state"], sink["suspended"], sink["suspended_because"], lag]),
        json!(["suspended", true, "token_revoked", 1])
    );
    assert_eq!(receiver.seen("ce-id"), ["before"]);

    let again = json!({"sink": {"url": receiver.url()}});
    token(&admin, "orders", &["manage"]).put(HOOK, again.clone()).expect(403);
    assert_eq!(second.put(HOOK, again).expect(200)["sink"]["owner"], second_id);
    let resumed = receiver.wait_for(2).remove(1);
    assert_eq!((resumed.header("ce-id"), resumed.header("webhook-attempt")), ("after", "1"));
    assert!(resumed.header("webhook-signature").starts_with("v1,"));
    admin.delete(&format!("{TOKENS}/{second_id}")).expect(204);
    sink_in_state(&admin, "suspended");
}

#[test]
fn sink_goes_on_when_its_token_expires() {
    let ((_node, admin), receiver) = (secured(), Receiver::start(|_| status(200)));
    subscribe(&admin, json!({}));
    let request = json!({"grants": [{"topics": "orders", "actions": ["manage", "consume"]}], "expires_in_ms": 2000});
    // On a slow machine a token may expire before it is used.
    let brief = weirline_e2e::wait_for("a sink", || {
        let brief = admin.with_token(admin.post(TOKENS, request.clone()).json()["token"].as_str().unwrap());
        (brief.put(HOOK, json!({"sink": {"url": receiver.url()}})).status == 200).then_some(brief)
    });
    wait_until("the token to expire", || brief.get(HOOK).status == 401);
    publish(&admin, ["a"]);
    receiver.wait_for(1);
    sink_in_state(&admin, "active");
}

#[test]
fn only_who_may_change_a_sink_sees_more_of_its_url_than_the_origin() {
    let ((_node, admin), receiver) = (secured(), Receiver::start(|_| status(200)));
    let url = format!("{}/hush?code=hush", receiver.url());
    subscribe(&admin, json!({"sink": {"url": url}}));
    assert_eq!(token(&admin, "orders", &["manage"]).get(HOOK).json()["sink"]["url"], url);
    let reader = token(&admin, "orders", &["consume"]);
    assert_eq!(reader.get(HOOK).json()["sink"]["url"], format!("http://{}/...", receiver.address));
    assert!(!reader.get(&format!("{TOPIC}/subscriptions")).expect(200).to_string().contains("hush"));
}

/// What `receiver` gets of a new event.
fn next_request(node: &Node, receiver: &Receiver) -> Request {
    let before = receiver.requests().len();
    publish(node, [before]);
    wait_until_settled(node);
    receiver.wait_for(before + 1).remove(before)
}

#[test]
fn new_url_keeps_the_secret_and_takes_the_headers_to_no_other_origin() {
    let (node, old, new) = (Node::start(), Receiver::start(|_| status(200)), Receiver::start(|_| status(200)));
    let sink = json!({"url": old.url(), "mode": "data", "secret": "hush", "headers": {"x-key": "first"}});
    subscribe(&node, json!({"sink": sink}));
    let update = |flags: &[&str]| node.cli(&[&["subscription", "update", "orders", "hook"], flags].concat(), b"");
    let sent = |receiver| {
        let request = next_request(&node, receiver);
        assert_eq!(request.header("ce-id"), "", "the mode is kept");
        json!([request.target, request.header("x-key"), request.header("webhook-signature").starts_with("v1,")])
    };

    update(&["--sink", &format!("{}/moved", old.url())]).success();
    assert_eq!(sent(&old), json!(["/in/moved", "first", true]));
    update(&["--sink", &new.url()]).assert_fails(1, &["x-key", "--sink-header", "--no-sink-headers"]);
    update(&["--sink", &new.url(), "--sink-header", "x-key: second"]).success();
    assert_eq!(sent(&new), json!(["/in", "second", true]));
    update(&["--no-sink-secret"]).success();
    assert_eq!(sent(&new), json!(["/in", "second", false]));
    update(&["--sink-secret", "again"]).success();
    update(&["--sink", &old.url(), "--no-sink-headers"]).success();
    assert_eq!(sent(&old), json!(["/in", "", true]));
    update(&["--no-sink"]).success();
    update(&["--sink-secret", "again"]).assert_fails(1, &["no sink", "--sink URL"]);

    let put = |sink: Value| {
        let view = node.put(HOOK, json!({"sink": sink})).expect(200);
        json!([view["sink"]["signed"], view["sink"]["headers"]])
    };
    put(sink);
    assert_eq!(put(json!({"url": old.url()})), json!([true, ["x-key"]]));
    assert_eq!(put(json!({"url": new.url()})), json!([true, []]));
    assert_eq!(put(json!({"url": new.url(), "secret": null})), json!([false, []]));
}
