//! Grants that name subscriptions, and the action `subscribe`.

use weirline_e2e::event;
use weirline_wire::Code;

use super::*;

const SHIPPING: &str = "/v1/topics/orders/subscriptions/shipping";

/// A node whose tenant `acme` has the subscriptions `billing` and `shipping`, with one event in each.
fn two_teams() -> (Node, Http) {
    let (node, admin) = start(Node::builder());
    let acme = tenant(&admin, "acme", json!({}));
    subscribe(&acme);
    acme.put(SHIPPING, json!({})).expect(201);
    acme.publish("orders", &[event(1, "k")]);
    (node, admin)
}

fn limited(admin: &Http, subscriptions: &str, actions: &[&str]) -> Holder {
    issue(admin, "acme", json!({"grants": [{"topics": "orders", "subscriptions": subscriptions, "actions": actions}]}))
}

#[test]
fn worker_consumes_and_lists_only_the_subscriptions_that_its_grant_names() {
    let (node, admin) = two_teams();
    let worker = limited(&admin, "ship*", &["consume"]);
    assert_refused(&worker.post(&format!("{SUBSCRIPTION}/pull"), json!({})), 403, "subscription \"billing\"");
    assert_refused(&worker.get(&format!("{TOPIC}/partitions/0/events")), 403, "without a limit to subscriptions");
    worker.get(&format!("{TOPIC}/subscriptions/absent")).expect(403);
    let listed = worker.get(&format!("{TOPIC}/subscriptions")).expect(200);
    assert_eq!(
        listed["subscriptions"].as_array().unwrap().iter().map(|it| &it["name"]).collect::<Vec<_>>(),
        ["shipping"]
    );
    run(async {
        let first = greeted(&node, &worker.token).await;
        match quic::Raw::open(&first.connection).await.ask(&attach()).await {
            ServerFrame::Failed { failure, .. } => assert_eq!(failure.code, Code::Forbidden),
            other => panic!("{other:?} is no refusal"),
        }
    });
    let line = node
        .cli(&["consume", "orders", "--subscription", "shipping", "--max", "1", "--token", &worker.token], b"")
        .success();
    assert_eq!(serde_json::from_str::<Value>(&line).unwrap()["id"], "1");
}

#[test]
fn subscribe_manages_its_subscriptions_and_neither_the_topic_nor_the_events() {
    let (node, admin) = two_teams();
    let own = format!("{SUBSCRIPTION}-eu");
    for action in ["subscribe", "manage"] {
        let team = limited(&admin, "billing*", &[action]);
        team.put(&own, json!({})).expect(201);
        team.post(&format!("{own}/seek"), json!({"to": "latest"})).expect(200);
        team.post(&format!("{own}/dead-letters/replay"), json!({})).expect(200);
        team.post(&format!("{own}/pull"), json!({})).expect(403);
        assert_refused(&team.put(&own, json!({"sink": {"url": node.url()}})), 403, "consume grant");
        team.delete(&own).expect(204);
        for refused in
            [team.delete(SHIPPING), team.put(SHIPPING, json!({})), team.put(TOPIC, json!({})), team.delete(TOPIC)]
        {
            refused.expect(403);
        }
    }
    let any = issue(&admin, "acme", json!({"grants": [grant("orders", &["subscribe"])]}));
    any.delete(SHIPPING).expect(204);
    any.delete(TOPIC).expect(403);
}

#[test]
fn command_line_makes_and_shows_a_grant_on_subscriptions_and_a_senseless_one_is_refused() {
    let (node, admin) = two_teams();
    let create = |grant| node.cli(&["token", "create", "acme", "--grant", grant, "--token", ADMIN], b"");
    let token = create("orders/ship*=consume,subscribe").success();
    let shown = node.cli(&["token", "whoami", "--token", token.trim()], b"").success();
    assert!(shown.contains("orders/ship*=consume"), "{shown}");
    assert_eq!(admin.with_token(token.trim()).get("/v1/whoami").expect(200)["grants"][0]["subscriptions"], "ship*");
    create("orders/ship*=publish").assert_fails(1, &["subscriptions limits"]);
    create("orders/=consume").assert_fails(1, &["subscriptions must be"]);
}

#[test]
fn subscription_over_many_topics_needs_a_grant_on_all_that_its_pattern_can_match() {
    const ALL: &str = "/v1/subscriptions/all";
    let (_node, admin) = start(Node::builder());
    let (owner, stranger) = (tenant(&admin, "acme", json!({"subscriptions": 1})), tenant(&admin, "other", json!({})));
    let holder = |topics, actions: &[&str]| issue(&admin, "acme", json!({"grants": [grant(topics, actions)]}));
    let (narrow, wide) = (holder("orders.eu*", &["manage", "consume"]), holder("orders*", &["subscribe"]));
    for (http, id) in [(&owner, "own"), (&stranger, "foreign")] {
        http.put("/v1/topics/orders.eu", json!({"partitions": 1})).expect(201);
        http.publish("orders.eu", &[weirline_e2e::event(id, "k")]);
    }
    // Today the narrow grant names every topic that matches. Tomorrow it would not.
    assert_refused(&narrow.put(ALL, json!({"topics": "orders.*"})), 403, "orders.*");
    let sink = json!({"topics": "orders.*", "sink": {"url": "https://example.com/in"}});
    assert_refused(&wide.put(ALL, sink), 403, "consume");
    wide.put(ALL, json!({"topics": "orders.*"})).expect(201);
    assert_refused(&wide.put("/v1/subscriptions/more", json!({"topics": "orders.*"})), 429, "subscriptions");

    narrow.put(ALL, json!({"topics": "orders.eu*", "max_attempts": 1})).expect(409);
    for refused in [narrow.post(&format!("{ALL}/pull"), json!({})), narrow.put(ALL, json!({})), narrow.delete(ALL)] {
        assert_refused(&refused, 403, "all the topics");
    }
    assert_eq!(narrow.get("/v1/subscriptions").expect(200), json!({"subscriptions": []}));
    let pulled = holder("orders.*", &["consume"]).post(&format!("{ALL}/pull"), json!({"wait_ms": 60_000})).expect(200);
    assert_eq!(
        (pulled["deliveries"][0]["event"]["id"].as_str(), owner.get(ALL).json()["lag"].as_u64()),
        (Some("own"), Some(1))
    );

    owner.delete("/v1/topics/orders.eu").expect(204);
    admin.delete("/v1/tenants/acme").expect(204);
    tenant(&admin, "acme", json!({})).get(ALL).expect(404);
}
