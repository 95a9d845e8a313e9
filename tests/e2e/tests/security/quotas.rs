//! Each quota, as a client meets it. The simulator shows how rates are shared, since it can count time exactly.

use weirline_e2e::{event, wait_for, wait_until};
use weirline_wire::Code;

use super::*;

#[track_caller]
fn assert_over(response: &Response, quota: &str) {
    assert_refused(response, 429, &format!("quotas.{quota}"));
    assert_eq!(response.json()["code"], "quota_exceeded");
    assert!(response.header("retry-after").unwrap().parse::<u64>().unwrap() >= 1);
}

fn set(admin: &Http, quotas: Value) {
    admin.put("/v1/tenants/acme", json!({"quotas": quotas})).expect(200);
}

#[test]
fn topics_partitions_and_subscriptions_are_counted_exactly() {
    let (_node, admin) = start(Node::builder());
    let acme = tenant(&admin, "acme", json!({"topics": 2, "partitions": 3, "subscriptions": 1}));
    subscribe(&acme);
    assert_over(&acme.put("/v1/topics/wide", json!({"partitions": 3})), "partitions");
    let racing = |name: &'static str| {
        let http = acme.http.clone();
        std::thread::spawn(move || http.put(&format!("/v1/topics/{name}"), json!({"partitions": 1})))
    };
    let mut answers = ["a", "b", "c"].map(racing).map(|racer| racer.join().unwrap());
    answers.sort_by_key(|answer| answer.status);
    answers[0].expect(201);
    answers[1..].iter().for_each(|answer| assert_over(answer, "topics"));
    assert_over(&acme.put(&format!("{TOPIC}/subscriptions/second"), json!({})), "subscriptions");

    set(&admin, json!({"topics": 0}));
    acme.put(TOPIC, json!({"retention_ms": 5000})).expect(200);
    acme.put(SUBSCRIPTION, json!({"max_attempts": 2})).expect(200);
    acme.delete(SUBSCRIPTION).expect(204);
    acme.put(&format!("{TOPIC}/subscriptions/second"), json!({})).expect(201);
    let shown = admin.get("/v1/tenants/acme").expect(200);
    assert_eq!(
        [&shown["usage"]["topics"], &shown["usage"]["subscriptions"], &shown["quotas"]["partitions"]],
        [2, 1, 3]
    );
    assert_eq!(metric(&admin, r#"weirline_quota_refusals_total{tenant="acme",quota="topics"}"#), Some(2));
}

#[test]
fn past_a_rate_http_gets_429_and_quic_waits_while_other_tenants_go_on() {
    run(async {
        let (node, admin) = start(Node::builder());
        let [acme, other] = ["acme", "other"].map(|name| tenant(&admin, name, json!({})));
        [&acme, &other].into_iter().for_each(|holder| subscribe(holder));
        let (mut raw, topic) = routed(&node, &acme.token).await;
        for quota in ["publish_events_per_s", "publish_bytes_per_s"] {
            set(&admin, json!({quota: 1}));
            let overdraft: Vec<_> = (0..600).map(|id| event(format!("{quota}{id}"), "k")).collect();
            // Each way in charges the allowance that the other meets.
            match quota {
                "publish_events_per_s" => drop(acme.publish("orders", &overdraft)),
                _ => drop(raw.ask(&publish_frame(topic, &overdraft)).await),
            }
            let refused = acme.try_publish("orders", &[event("refused", "k")]).unwrap();
            assert_over(&refused, quota);
            assert_eq!(refused.json()["outcome"], "rejected");
            assert!(refused.header("retry-after").unwrap().parse::<u64>().unwrap() > 300);

            let end = || acme.get(TOPIC).expect(200)["partition_states"][0]["end_offset"].clone();
            let (before, series) =
                (end(), format!(r#"weirline_quota_refusals_total{{tenant="acme",quota="{quota}"}}"#));
            raw.send.write_all(&publish_frame(topic, &[event(quota, "k")])).await.unwrap();
            wait_until("the batch to be held back", || metric(&admin, &series) == Some(2));
            other.publish("orders", &[event(quota, "k")]);
            assert_eq!(end(), before);
            set(&admin, json!({quota: null}));
            assert!(matches!(raw.ask(&[]).await, ServerFrame::Published { .. }));
        }
    });
}

#[test]
fn stored_bytes_refuse_publishes_until_space_is_freed() {
    run(async {
        let (node, admin) = start(Node::builder());
        let acme = tenant(&admin, "acme", json!({"stored_bytes": 100_000}));
        subscribe(&acme);
        let mut large = event("large", "k");
        large["data"] = json!("x".repeat(150_000));
        acme.publish("orders", &[large]);
        let publish = || acme.try_publish("orders", &[event("small", "k")]).unwrap();
        assert_over(&wait_for("the refusal", || Some(publish()).filter(|it| it.status != 200)), "stored_bytes");
        let (mut raw, topic) = routed(&node, &acme.token).await;
        raw.refused(&publish_frame(topic, &[event(1, "k")]), Code::QuotaExceeded, "quotas.stored_bytes").await;
        acme.consume("orders", "billing", 1);
        acme.delete(TOPIC).expect(204);
        subscribe(&acme);
        wait_until("room", || publish().status == 200);
    });
}

#[test]
fn connections_of_both_kinds_share_one_quota_that_spares_the_operator() {
    run(async {
        let (node, admin) = start(Node::builder().cores(2));
        let acme = tenant(&admin, "acme", json!({"connections": 2}));
        admin.put("/v1/tenants/default", json!({"quotas": {"connections": 0}})).expect(200);
        let mut kept = tcp::Raw::connect(&node);
        let authorization = format!("authorization: Bearer {}", acme.token);
        (0..3).for_each(|_| drop(kept.head("GET", "/v1/whoami", &[&authorization]).response().expect(200)));
        let raw = greeted(&node, &acme.token).await;
        assert_over(&acme.get("/v1/whoami"), "connections");
        quic::Raw::connect(&node)
            .await
            .refused_after(&hello(&acme.token), Code::QuotaExceeded, "quotas.connections")
            .await;
        raw.connection.close(0u8.into(), b"");
        drop(kept);
        wait_until("both to be given back", || admin.get("/v1/tenants/acme").expect(200)["usage"]["connections"] == 0);
        acme.get("/v1/whoami").expect(200);
    });
}

#[test]
fn requests_that_begin_together_over_http2_count_as_one_connection() {
    run(async {
        let (node, admin) = start(Node::builder().cores(2));
        let authorization = format!("Bearer {}", tenant(&admin, "acme", json!({"connections": 1})).token);
        let (connection, headers) = (http2::Connection::open(&node).await, [("authorization", authorization.as_str())]);
        let answers =
            futures_util::future::join_all((0..20).map(|_| connection.send("GET", "/v1/whoami", &headers, "")));
        answers.await.iter().for_each(|answer| drop(answer.expect(200)));
    });
}

#[test]
fn tenant_that_fills_its_share_of_http2_requests_leaves_places_to_the_others() {
    run(async {
        let (node, admin) = start(Node::builder().cores(1).settings("[http]\nconnections = 8"));
        let [noisy, acme] = ["noisy", "acme"].map(|name| tenant(&admin, name, json!({})));
        subscribe(&noisy);
        subscribe(&acme);
        let (shared, fresh) = (http2::Connection::open(&node).await, http2::Connection::open(&node).await);
        let (path, mut open) = (format!("{SUBSCRIPTION}/stream"), Vec::new());
        // Opens streams until one is refused, and says how many it got.
        let mut fill = async |connection: &http2::Connection, token: &str| {
            let (authorization, before) = (format!("Bearer {token}"), open.len());
            loop {
                match connection.begin("GET", &path, &[("authorization", &authorization)]).await.end("").head().await {
                    (head, body) if head.status == 200 => open.push(body),
                    (head, _) => return (open.len() - before, head.status),
                }
            }
        };
        assert_eq!(fill(&shared, &noisy.token).await, (1 + 8, 503));
        assert_eq!(fill(&shared, &acme.token).await, (4, 503));
        assert_eq!(fill(&shared, "wrong").await, (0, 401));
        assert_eq!(fill(&fresh, &noisy.token).await, (1, 503));
        shared.send("GET", "/v1/whoami", &[("authorization", &format!("Bearer {ADMIN}"))], "").await.expect(200);
    });
}

#[test]
fn subscribers_are_counted_however_they_are_made() {
    let (_node, admin) = start(Node::builder());
    let acme = tenant(&admin, "acme", json!({"subscribers": 1}));
    subscribe(&acme);
    let [first, second] = ["first", "second"].map(|name| format!("{TOPIC}/subscriptions/{name}"));
    [&first, &second].into_iter().for_each(|path| drop(acme.put(path, json!({"mode": "broadcast"})).expect(201)));
    let pull = |path: &str| acme.post(&format!("{path}/pull"), json!({"subscriber": "a"}));
    pull(&first).expect(200);
    assert_over(&pull(&second), "subscribers");
    assert_over(&acme.put(&format!("{first}/subscribers/b"), json!({})), "subscribers");
    acme.put(&format!("{first}/subscribers/a"), json!({})).expect(200);
    assert_eq!(admin.get("/v1/tenants/acme").expect(200)["usage"]["subscribers"], 1);
    acme.delete(&format!("{first}/subscribers/a")).expect(204);
    pull(&second).expect(200);
}

#[test]
fn tenant_that_reads_no_answers_is_refused_alone() {
    let settings = "[http]\nunsent_bytes = 1000000\nbody_timeout_ms = 1000\nidle_timeout_ms = 600000";
    let (node, admin) = start(Node::builder().settings(settings));
    let [acme, other] = ["acme", "other"].map(|name| tenant(&admin, name, json!({})));
    [&acme, &other].into_iter().for_each(|holder| subscribe(holder));
    let mut large = event("large", "k");
    large["data"] = json!("x".repeat(900_000));
    acme.publish("orders", &[large]);
    // Once its socket is full, each of these holds one answer.
    let (browse, mut deaf) = (format!("{TOPIC}/partitions/0/events"), [(); 2].map(|()| tcp::Raw::connect(&node)));
    for turn in 0..200 {
        deaf[turn % 2].head("GET", &browse, &[&format!("authorization: Bearer {}", acme.token)]);
    }
    let nothing = format!("{browse}?offset=1");
    wait_until("its own refusal", || acme.get(&nothing).status == 503);
    other.get(&browse).expect(200);
    wait_until("its own refusal to last", || acme.get(&nothing).status == 503);
}
