//! The audit trail.

use weirline_e2e::{event, wait_for, wait_until};

use super::*;

const TRAIL: &str = "/v1/topics/_audit";

/// The events of one of the trail's partitions, once it has `count` or more.
pub fn records(reader: &Http, partition: u32, count: usize) -> Vec<Value> {
    wait_for(&format!("{count} audit records"), || {
        let page = reader.get(&format!("{TRAIL}/partitions/{partition}/events?max=10000")).expect(200);
        let events: Vec<Value> = page["events"].as_array().unwrap().iter().map(|it| it["event"].clone()).collect();
        (events.len() >= count).then_some(events)
    })
}

#[test]
fn administration_seeks_dead_letter_actions_and_denials_are_recorded() {
    let (mut node, admin) = start(Node::builder().settings("[webhooks]\nallow_private_targets = true"));
    let acme = tenant(&admin, "acme", json!({"topics": 5}));
    subscribe(&acme);
    acme.publish("orders", &[event(1, "k")]);
    acme.consume("orders", "billing", 1);
    let traceparent = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01";
    acme.send("POST", &format!("{SUBSCRIPTION}/seek"), &[("traceparent", traceparent)], br#"{"to": "latest"}"#)
        .expect(200);
    for action in ["replay", "purge"] {
        acme.post(&format!("{SUBSCRIPTION}/dead-letters/{action}"), json!({})).expect(200);
    }
    let sink = json!({"url": format!("{}/hush-path", node.url()), "secret": "hush-secret-of-some-length"});
    acme.put(&format!("{TOPIC}/subscriptions/hook"), json!({"start": "latest", "sink": sink})).expect(201);
    acme.delete(SUBSCRIPTION).expect(204);
    acme.delete(TOPIC).expect(204);
    admin.delete(&acme.path).expect(204);
    admin.delete("/v1/tenants/acme").expect(204);
    admin.post("/v1/cluster/nodes/1/resume", json!({})).expect(200);
    records(&admin, 0, 13);
    node.restart();

    let changes = records(&admin, 0, 13);
    let id = acme.path.rsplit('/').next().unwrap();
    let summary = |record: &Value| {
        let text = |value: &Value| value.as_str().unwrap().replace(id, "ID");
        format!("{} {} {}", text(&record["data"]["principal"]), text(&record["type"]), text(&record["subject"]))
    };
    assert_eq!(
        changes.iter().map(|record| summary(record).replace("weirline.audit.", "")).collect::<Vec<_>>(),
        [
            "admin tenant.created acme",
            "admin token.created acme/ID",
            "token:ID topic.created orders",
            "token:ID subscription.created orders/billing",
            "token:ID subscription.seek orders/billing",
            "token:ID deadletters.replayed orders/billing",
            "token:ID deadletters.purged orders/billing",
            "token:ID subscription.created orders/hook",
            "token:ID subscription.deleted orders/billing",
            "token:ID topic.deleted orders",
            "admin token.revoked acme/ID",
            "admin tenant.deleted acme",
            "admin node.updated 1",
        ]
    );
    let settings: Vec<_> = changes[2]["data"]["details"].as_object().unwrap().keys().collect();
    let shown = admin.get(TRAIL).expect(200);
    assert!(settings.len() == 13 && settings.iter().all(|name| shown.get(name).is_some()), "{settings:?}");
    let seek = &changes[4];
    assert_eq!(
        [&seek["data"]["tenant"], &seek["data"]["details"]["to"], &seek["traceparent"]],
        ["acme", "latest", traceparent]
    );
    assert!(!json!(changes).to_string().contains("hush"));

    node.delete(TOPIC).expect(401);
    let denial = wait_for("the denial", || {
        records(&admin, 1, 1).into_iter().find(|it| it["data"]["operation"] == "deleteTopic")
    });
    assert_eq!([&denial["type"], &denial["data"]["code"]], ["weirline.audit.denied", "unauthenticated"]);
    assert!(denial["data"]["address"].as_str().unwrap().starts_with("127."));
}

#[test]
fn trail_is_read_by_name_alone_and_written_by_nobody() {
    let (_node, admin) = start(Node::builder());
    let wildcard = issue(&admin, "default", json!({"grants": [everything(), grant("_*", &["consume"])]}));
    let auditor = issue(&admin, "default", json!({"grants": [grant("_audit", &["consume"])]}));
    assert_refused(&wildcard.get(&format!("{TRAIL}/partitions/0/events")), 403, "consume grant");
    assert_refused(&admin.try_publish("_audit", &[event(1, "k")]).unwrap(), 403, "only the nodes");
    assert_refused(&admin.put(TRAIL, json!({"retention_ms": 1})), 403, "protected");
    assert_refused(&admin.delete(TRAIL), 403, "protected");
    admin.put(&format!("{TRAIL}/subscriptions/export"), json!({})).expect(201);
    let denied =
        |deliveries: Vec<Value>| deliveries.iter().filter(|it| it["event"]["data"]["code"] == "forbidden").count();
    assert_eq!(denied(auditor.consume("_audit", "export", 7)), 4);
}

#[test]
fn flood_of_denials_is_counted_and_pushes_no_change_out() {
    let flood = |node: &Node, requests: usize| {
        let mut raw = tcp::Raw::connect(node);
        (0..requests).for_each(|_| assert_eq!(raw.head("GET", TOPIC, &[]).response().status, 401));
    };
    let (node, admin) = start(Node::builder().settings("[audit]\ndenials_per_s = 1"));
    flood(&node, 500);
    let count = |record: &Value| record["data"]["count"].as_u64().unwrap_or(1);
    wait_until("every denial to be counted", || records(&admin, 1, 1).iter().map(count).sum::<u64>() == 500);
    assert!(records(&admin, 1, 1).len() < 250);
    assert_eq!(metric(&admin, r#"weirline_denials_total{reason="unauthenticated"}"#), Some(500));

    let (node, admin) = start(Node::builder().settings("[audit]\ndenials_per_s = 100000\nretention_bytes = 131072"));
    admin.put(&format!("{TRAIL}/subscriptions/stalled"), json!({})).expect(201);
    wait_until("the oldest denials to go", || {
        flood(&node, 100);
        admin.get(TRAIL).expect(200)["partition_states"][1]["start_offset"].as_u64() > Some(0)
    });
    assert_eq!(records(&admin, 0, 1)[0]["subject"], "_audit/stalled");
}

#[test]
fn removal_of_an_idle_subscriber_is_logged_and_recorded() {
    let (node, admin) = start(Node::builder());
    let acme = tenant(&admin, "acme", json!({}));
    acme.put(TOPIC, json!({"partitions": 1})).expect(201);
    acme.put(SUBSCRIPTION, json!({"mode": "broadcast", "subscriber_idle_ms": 500})).expect(201);
    acme.put(&format!("{SUBSCRIPTION}/subscribers/laptop"), json!({}));
    let record = &records(&admin, 0, 5)[4];
    assert_eq!(
        [&record["type"], &record["subject"], &record["data"]["tenant"], &record["data"]["details"]["reason"]],
        ["weirline.audit.subscriber.deleted", "orders/billing/laptop", "acme", "idle"]
    );
    acme.get(&format!("{SUBSCRIPTION}/subscribers/laptop")).expect(404);
    wait_until("the line in the log", || {
        node.log().lines().any(|it| it.contains("orders/billing") && it.contains("laptop"))
    });
}

#[test]
fn agent_is_recorded_as_created_updated_and_deleted_and_a_refused_change_is_not() {
    let (_node, admin) = start(Node::builder());
    admin.delete("/v1/tenants/default").expect(409);
    admin.put("/v1/agents/a", json!({})).expect(201);
    admin.put("/v1/agents/a", json!({})).expect(200);
    admin.delete("/v1/agents/a").expect(204);
    let all = records(&admin, 0, 9);
    assert_eq!(
        [&all[0]["type"], &all[0]["data"]["details"]["partitions"]],
        [&json!("weirline.audit.topic.created"), &json!(4)]
    );
    let of_agent = all.iter().filter(|it| it["subject"] == "a").map(|it| it["type"].as_str().unwrap());
    assert_eq!(
        of_agent.collect::<Vec<_>>(),
        ["created", "updated", "deleted"].map(|it| format!("weirline.audit.agent.{it}"))
    );
}

#[test]
fn flood_of_one_tenants_changes_pushes_out_no_record_of_another_or_of_the_operator() {
    let (_node, admin) = start(Node::builder().settings("[audit]\nretention_bytes = 393216"));
    let [acme, noisy] = ["acme", "noisy"].map(|name| tenant(&admin, name, json!({})));
    subscribe(&acme);
    subscribe(&noisy);
    wait_until("some record to go", || {
        (0..20).for_each(|_| drop(noisy.put(SUBSCRIPTION, json!({})).expect(200)));
        let trail = admin.get(TRAIL).expect(200);
        trail["partition_states"].as_array().unwrap().iter().any(|state| state["start_offset"].as_u64() > Some(0))
    });
    acme.delete(SUBSCRIPTION).expect(204);
    admin.delete(&noisy.path).expect(204);
    let of_others = || {
        let mut kept = records(&admin, 0, 1);
        kept.retain(|record| record["data"]["tenant"] != "noisy");
        kept.len()
    };
    wait_until("all eight of the others' records", || of_others() == 8);
    assert!(records(&admin, 2, 1).iter().all(|record| record["data"]["tenant"] == "noisy"));
}
