//! What keeps tenants apart, and their administration.

use weirline_e2e::event;
use weirline_wire::Code;

use super::*;

#[test]
fn tenants_with_the_same_names_share_no_event_dedup_answer_or_delivery() {
    let (_node, admin) = start(Node::builder().cores(2));
    let [first, second] = ["first", "second"].map(|name| tenant(&admin, name, json!({})));
    for (holder, key) in [(&first, "of-first"), (&second, "of-second")] {
        subscribe(holder);
        assert_eq!(
            holder.publish("orders", &[event("same", key)]),
            [json!({"partition": 0, "offset": 0, "duplicate": false})]
        );
    }
    let pulled = first.post(&format!("{SUBSCRIPTION}/pull"), json!({"wait_ms": 60_000})).expect(200);
    assert_eq!(pulled["deliveries"][0]["event"]["partitionkey"], "of-first");
    let ack = json!({"delivery_ids": [pulled["deliveries"][0]["delivery_id"]]});
    assert_eq!(second.post(&format!("{SUBSCRIPTION}/ack"), ack).expect(200)["results"][0]["status"], "unknown");
    assert_eq!(second.consume("orders", "billing", 1)[0]["event"]["partitionkey"], "of-second");
    assert_eq!(first.get(SUBSCRIPTION).expect(200)["lag"], 1);

    assert_eq!(admin.get("/v1/topics").expect(200), json!({"topics": []}));
    let replicas = |http: &Http| http.get("/v1/cluster").expect(200)["nodes"][0]["replicas"].clone();
    assert_eq!([replicas(&admin), replicas(&first)], [2, 1]);
    let claiming = |tenant: &str| {
        let mut event = event(tenant, "k");
        event["tenantid"] = json!(tenant);
        first.try_publish("orders", &[event]).unwrap()
    };
    claiming("first").expect(200);
    assert_refused(&claiming("second"), 403, "tenantid");
}

#[test]
fn publish_grant_limits_type_and_source_over_http_and_quic() {
    run(async {
        let (node, admin) = start(Node::builder());
        subscribe(&admin);
        let mut shop = grant("ord*", &["publish"]);
        (shop["type_prefixes"], shop["source_prefixes"]) = (json!(["order."]), json!(["/shop/"]));
        let mut audit = grant("orders", &["publish"]);
        audit["type_prefixes"] = json!(["note."]);
        let holder = issue(
            &admin,
            "default",
            json!({"grants": [shop, audit, grant("*", &["consume"]), grant("x", &["publish"])]}),
        );
        let stating = |(event_type, source): (&str, &str)| json!({"specversion": "1.0", "id": event_type, "type": event_type, "source": source});
        let allowed = [("order.placed", "/shop/eu"), ("note.made", "/anywhere")].map(stating);
        let (mut raw, topic) = routed(&node, &holder.token).await;
        for forged in [("invoice.paid", "/shop/eu"), ("order.placed", "/billing")].map(stating) {
            let batch = [allowed[0].clone(), forged];
            let refusal = holder.try_publish("orders", &batch).unwrap().expect(403);
            assert_eq!((&refusal["outcome"], &refusal["index"]), (&json!("rejected"), &json!(1)));
            raw.refused(&publish_frame(topic, &batch), Code::Forbidden, "no publish grant").await;
        }
        assert_eq!(holder.get(TOPIC).expect(200)["partition_states"][0]["end_offset"], 0);
        holder.publish("orders", &allowed[..1]);
        assert!(matches!(raw.ask(&publish_frame(topic, &allowed[1..])).await, ServerFrame::Published { .. }));

        for (source, status) in [("/billing", 403), ("/shop/eu", 200)] {
            let mut later = stating(("order.placed", source));
            later["deliverafter"] = json!(weirline_record::time::format_rfc3339(
                std::time::UNIX_EPOCH.elapsed().unwrap().as_millis() as u64 + 3_600_000
            ));
            admin.publish("orders", &[later]);
            holder.delete(&format!("{TOPIC}/scheduled?source={source}&id=order.placed")).expect(status);
        }
    });
}

#[test]
fn bad_tenants_and_tokens_are_refused_with_the_cause() {
    let (_node, admin) = start(Node::builder());
    let acme = tenant(&admin, "acme", json!({}));
    for (quotas, cause) in [
        (json!({"topic": 1}), r#"did you mean "topics""#),
        (json!({"topics": -1}), "quotas.topics"),
        (json!({"publish_bytes_per_s": 0}), "at least 1"),
    ] {
        assert_refused(&admin.put("/v1/tenants/acme", json!({"quotas": quotas})), 400, cause);
    }
    let with = |field: &str, value: Value, action: &str| json!({"grants": [{"topics": "*", "actions": [action], field: value}]});
    for (request, cause) in [
        (json!({"grants": [grant("a/b", &["publish"])]}), "grants[0]: topics"),
        (json!({"grants": [grant("*", &[])]}), "grants[0]: actions"),
        (json!({"grants": [grant("*", &["publsh"])]}), r#"did you mean "publish""#),
        (json!({"grants": vec![everything(); 65]}), "at most 64"),
        (json!({"grants": [grant("_audit", &["consume"])]}), "tells of every tenant"),
        (with("type_prefixes", json!([]), "publish"), "list of prefixes"),
        (with("source_prefixes", json!(["/a"]), "consume"), "only publishing"),
        (with("types", json!(["a"]), "publish"), "unknown field"),
        (json!({"name": "a\nb"}), "control characters"),
        (json!({"expires_in_ms": 0}), "expires_in_ms"),
    ] {
        assert_refused(&admin.post("/v1/tenants/acme/tokens", request), 400, cause);
    }
    assert_refused(&admin.post("/v1/tenants/absent/tokens", json!({})), 404, "no tenant");
    assert_refused(&admin.delete(&acme.path.replace("acme", "default")), 404, "no token");
    assert_refused(&admin.delete("/v1/tenants/default"), 409, "cannot be deleted");
    subscribe(&acme);
    assert_refused(&admin.delete("/v1/tenants/acme"), 409, "delete them first");
    acme.delete(TOPIC).expect(204);
    admin.delete("/v1/tenants/acme").expect(204);
    admin.put("/v1/tenants/acme", json!({})).expect(201);
    acme.get("/v1/topics").expect(401);
}

#[test]
fn commands_administer_tenants_and_tokens_also_on_a_node_without_authentication() {
    let node = Node::start();
    let cli = |line: &str| node.cli(&line.split(' ').collect::<Vec<_>>(), b"");
    let words = |line: &str| cli(line).success().split_whitespace().collect::<Vec<_>>().join(" ");
    cli("tenant create acme --topics 3 --stored-bytes 1GiB --connections 9").success();
    cli("tenant update acme --connections none").success();
    cli("tenant update acne --topics 1").assert_fails(1, &["no tenant"]);
    cli("token create acme --grant orders").assert_fails(2, &["orders*=publish,consume"]);
    cli("token create acme --grant o*=consume --type-prefix a").assert_fails(1, &["no --grant gives"]);
    let token = words("token create acme --grant o*=publish,manage --type-prefix test. --name shop --expires-in 1d");

    cli(&format!("topic create orders --partitions 1 --token {token}")).success();
    cli(&format!("topic create refunds --token {token}")).assert_fails(1, &["manage grant", "403"]);
    node.cli(&["publish", "orders", "--token", &token], event(1, "k").to_string().as_bytes()).success();
    assert!(!words("topic list").contains("orders"));
    assert!(words(&format!("token whoami --token {token}")).starts_with("Tenant: acme Principal: token:"));
    let shown = words("tenant show acme");
    assert!(["topics 3 1", "connections none", "stored_bytes 1GiB"].iter().all(|row| shown.contains(row)), "{shown}");
    assert!(words("tenant list").contains("acme 1 0"));

    let (id, listed) = (token.split('_').nth(1).unwrap(), words("token list acme"));
    assert!(listed.contains(&format!("{id} shop")) && listed.ends_with("o*=publish,manage (type test.)"), "{listed}");
    cli(&format!("token revoke acme {id}")).success();
    cli(&format!("topic list --token {token}")).assert_fails(1, &["401"]);
    cli("tenant delete acme").assert_fails(1, &["delete them first"]);
}

#[test]
fn publish_grant_with_prefixes_calls_no_agent() {
    let (_node, admin) = start(Node::builder());
    admin.put("/v1/agents/helper", json!({})).expect(201);
    let message = json!({"messageId": "1", "role": "ROLE_USER", "parts": [{"text": "hello"}]});
    let sending = json!({"message": message, "configuration": {"returnImmediately": true}});
    for (prefixes, status) in [(json!(["order."]), 403), (Value::Null, 200)] {
        let request = json!({"grants": [{"topics": "*", "actions": ["publish"], "type_prefixes": prefixes}]});
        let holder = issue(&admin, "default", request);
        for (method, params) in [("SendMessage", &sending), ("ListTasks", &json!({}))] {
            let call = json!({"jsonrpc": "2.0", "id": 1, "method": method, "params": params});
            let answer = holder.post("/a2a/helper/?A2A-Version=1.0", call).expect(status);
            assert_eq!(answer.get("result").is_some(), status == 200, "{answer}");
        }
    }
}
