//! What a restore holds until it is resumed.

use std::net::TcpListener;

use serde_json::{Value, json};
use weirline_e2e::{Http, Node, wait_for, wait_until};

use crate::support::*;

const TOKENS: &str = "/v1/tenants/default/tokens";
const HOOK: &str = "/v1/topics/t/subscriptions/hook";

fn listener() -> (TcpListener, Value) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    listener.set_nonblocking(true).unwrap();
    let sink = json!({"url": format!("http://{}/in", listener.local_addr().unwrap())});
    (listener, sink)
}

/// Returns once retention has run, on a topic that no hold covers.
fn see_retention_work(node: &Http, topic: &str) {
    node.put(&format!("/v1/topics/{topic}"), json!({"partitions": 1, "retention_ms": 1})).expect(201);
    publish_each(node, topic, 0..1, 10);
    wait_until("a new topic to expire", || stored(node, topic, 0).is_empty());
}

#[test]
fn restore_holds_sinks_retention_and_tokens_through_a_restart_until_it_is_resumed() {
    let (mut old, (production, sink)) = (Node::start(), listener());
    old.put(TOPIC, json!({"partitions": 1})).expect(201);
    old.put(HOOK, json!({"sink": sink})).expect(201);
    publish_each(&old, "t", 0..1, 10);
    // A subscription that the new cluster deletes is all that keeps these events.
    old.put("/v1/topics/brief", json!({"partitions": 1, "retention_ms": 1})).expect(201);
    old.put("/v1/topics/brief/subscriptions/keeper", json!({})).expect(201);
    publish_each(&old, "brief", 0..3, 10);
    let grants = json!({"grants": [{"topics": "*", "actions": ["consume"]}]});
    let [kept, leaked] = [(); 2].map(|()| old.post(TOKENS, grants.clone()).json());
    let file = old.scratch().join("backup.tar").to_str().unwrap().to_owned();
    old.cli(&["backup", &file], b"").success();
    old.kill();
    while production.accept().is_ok() {}

    let mut new = Node::start();
    assert_eq!(new.cli(&["restore", "--resume"], b"").success().trim(), "Nothing is held");
    let said = new.cli(&["restore", &file], b"").success();
    let (url, leaked_id) = (sink["url"].as_str().unwrap(), leaked["id"].as_str().unwrap());
    assert!(["restore --resume", url, "brief", leaked_id].iter().all(|it| said.contains(it)), "{said}");
    new.delete("/v1/topics/brief/subscriptions/keeper").expect(204);
    new.restart();

    let with = |token: &Value| new.with_token(token["token"].as_str().unwrap()).get(TOPIC);
    assert!(with(&kept).expect(401)["detail"].as_str().unwrap().contains("restore --resume"));
    assert_eq!(new.put(HOOK, json!({"sink": sink})).expect(200)["sink"]["state"], "held");
    let health = new.get("/v1/cluster/health").expect(200);
    assert!(health["healthy"] == false && health["causes"].to_string().contains("restore --resume"), "{health}");
    assert!(new.get("/metrics").text().contains("\nweirline_restore_held 1\n"));

    // What is made after the restore works, and shows that the rest had its chance.
    with(&new.post(TOKENS, grants).json()).expect(200);
    let (trial, trial_sink) = listener();
    new.put(SUBSCRIPTION, json!({"sink": trial_sink})).expect(201);
    wait_for("a new sink's request", || trial.accept().ok());
    see_retention_work(&new, "first");
    see_retention_work(&new, "second");
    assert_eq!(ids(&stored(&new, "brief", 0)), [0, 1, 2]);
    assert!(production.accept().is_err());

    new.delete(&format!("{TOKENS}/{leaked_id}")).expect(204);
    let held: Value = new.cli(&["restore", "--held", "--json"], b"").success().parse().unwrap();
    assert_eq!(["sinks", "retention", "tokens"].map(|kind| list(&held[kind]).len()), [1, 2, 1]);
    assert!(new.cli(&["restore", "--resume"], b"").success().contains(url));
    assert_eq!((with(&kept).status, with(&leaked).status), (200, 401));
    wait_for("the held sink's request", || production.accept().ok());
    wait_until("the old events to go", || stored(&new, "brief", 0).is_empty());
    wait_until("health", || new.get("/v1/cluster/health").json()["healthy"] == true);
}
