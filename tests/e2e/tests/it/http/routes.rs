//! Every route, once as it is meant to be used and once without credentials.

use std::collections::BTreeSet;

use serde_json::{Value, json};
use weirline_e2e::Node;

use super::api::assert_problem;
use super::raw::Raw;
use super::{Api, SUBSCRIPTION, TOPIC, field, ids};

fn path_for(pattern: &str) -> String {
    let values =
        [("{topic}", "orders"), ("{subscription}", "billing"), ("{id}", "a"), ("{partition}", "0"), ("{node}", "1")];
    let pattern = pattern.replace("{tenant}", "default").replace("{token}", "0000000000000000");
    let pattern =
        pattern.replace("{correlationid}", "flow").replace("{script}", "main.js").replace("{event_type}", "t");
    let pattern = pattern.replace("{event_offset}", "0").replace("{agent}", "a").replace("{task}", "t");
    let pattern = pattern.replace("{replay}", "1").replace("{key}", "k").replace("{source_topic}", "orders");
    let pattern = pattern.replace("{link}", "l");
    values.iter().fold(pattern, |path, (parameter, value)| path.replace(parameter, value))
}

/// Makes the subscription at `path`, which reads the topic `many.a`, and deletes both again.
fn use_every_route_of(api: &Api, path: &str, mut settings: Value) {
    let topic = settings.get("topics").map(|_| "many.a");
    let post = |action: &str, body: Value| api.json("POST", &format!("{path}/{action}"), body).expect(200);
    let pull = || {
        let next = || post("pull", json!({"subscriber": "a", "wait_ms": 1000}))["deliveries"].get(0).cloned();
        let delivery = weirline_e2e::wait_for("a delivery", next);
        assert_eq!(delivery["topic"].as_str(), topic);
        json!({"delivery_ids": [delivery["delivery_id"]]})
    };
    api.json("PUT", "/v1/topics/many.a", json!({"partitions": 1})).expect(201);
    api.http.publish("many.a", &[weirline_e2e::event("one", "k")]);
    (settings["mode"], settings["max_attempts"]) = (json!("broadcast"), json!(1));
    api.json("PUT", path, settings).expect(201);
    api.json("PUT", path, api.get(path)).expect(200);
    api.json("PUT", &format!("{path}/subscribers/a"), json!({})).expect(201);
    assert_eq!(api.get(&format!("{path}/subscribers"))["subscribers"][0], api.get(&format!("{path}/subscribers/a")));
    let delivery = pull();
    assert_eq!(api.get(&format!("{path}/consumers"))["consumers"][0]["open_deliveries"], 1);
    for action in ["extend", "release", "ack"] {
        assert_eq!(post(action, delivery.clone())["results"][0]["status"], "ok");
    }

    assert_eq!(post("replays", json!({"from": "earliest"}))["events"], 1);
    assert_eq!(api.get(&format!("{path}/replays"))["replays"][0], api.get(&format!("{path}/replays/1")));
    post("nack", pull());
    weirline_e2e::wait_until("a dead letter", || api.get(path)["dead_letters"] == 1);
    assert_eq!(api.bare("DELETE", &format!("{path}/replays/1")).expect(200)["state"], "done");
    assert_problem(&api.bare("GET", &format!("{path}/replays/2")), 404, "not_found", "replay");
    let (letters, within) = (format!("{path}/dead-letters"), topic.map_or("", |_| "/many.a"));
    assert_eq!(api.get(&letters)["dead_letters"][0], api.get(&format!("{letters}{within}/0/0?subscriber=a")));
    assert_eq!(api.get(&format!("{letters}/reasons"))["total"], 1);
    for action in ["dead-letters/replay", "dead-letters/purge"] {
        post(action, json!({"topic": "many.a", "offsets": [9]}));
    }
    assert_eq!(api.bare("DELETE", &letters).expect(200), json!({"purged": 1}));
    assert_eq!(post("seek", json!({"to": "earliest"}))["cursors"][0]["topic"].as_str(), topic);
    for deleted in [&format!("{path}/subscribers/a"), path, "/v1/topics/many.a"] {
        api.bare("DELETE", deleted).expect(204);
    }
}

#[test]
fn every_route_answers_as_the_document_says() {
    let node = Node::builder().start();
    let api = Api::subscribed(&node, json!({"mode": "multicast", "max_attempts": 1}));
    assert_eq!((api.get("/healthz"), api.get("/readyz")), (json!({"status": "ok"}), json!({"status": "ready"})));
    assert_eq!(api.get("/openapi.json")["openapi"], "3.1.0");
    assert!(api.bare("GET", "/metrics").text().contains("\nweirline_ready 1\n"));
    assert_eq!(api.get("/v1/cluster")["nodes"][0]["http"], node.http_address().to_string());
    assert_eq!(api.get("/v1/cluster/health")["nodes"][0]["answered"], true);
    assert_eq!(api.get("/v1/restore"), api.bare("POST", "/v1/restore/resume").expect(200));
    assert_eq!(api.get("/v1/topics")["topics"][0]["name"], "orders");
    assert_eq!(api.get(&format!("{TOPIC}/subscriptions"))["subscriptions"][0]["name"], "billing");
    assert_eq!(api.get(SUBSCRIPTION)["topology"], "sticky_local_pull");

    let subscriber = format!("{SUBSCRIPTION}/subscribers/a");
    api.json("PUT", &subscriber, json!({"filters": [{"prefix": {"id": "a"}}]})).expect(201);
    assert_eq!(api.get(&subscriber)["filters"], json!([{"prefix": {"id": "a"}}]));
    assert_eq!(api.get(&format!("{SUBSCRIPTION}/subscribers"))["subscribers"][0]["id"], "a");

    let schema = format!("{TOPIC}/schemas/order.paid");
    api.json("PUT", &schema, json!({"type": "object"})).expect(201);
    assert_eq!(api.get(&format!("{TOPIC}/schemas"))["schemas"], json!([api.get(&schema)]));
    api.bare("DELETE", &schema).expect(204);

    api.bare("OPTIONS", super::EVENTS).expect(200);
    api.publish_ids(&["a1", "a2"]);
    assert_eq!(api.get(TOPIC)["partition_states"][0]["end_offset"], 2);
    assert_eq!(api.get(&format!("{TOPIC}/partitions/0/events"))["next_offset"], 2);
    assert_eq!(api.get(&format!("{TOPIC}/events?id=a2"))["events"][0]["offset"], 1);
    let mut later = weirline_e2e::event("later", "k");
    (later["deliverafter"], later["source"]) = (json!("2999-01-01T00:00:00Z"), json!("s"));
    assert_eq!(api.try_publish(&[later]).expect(200), json!({"results": [{"scheduled": true}]}));
    assert_eq!(api.get(&format!("{TOPIC}/scheduled"))["events"][0]["event"]["id"], "later");
    assert_eq!(api.bare("DELETE", &format!("{TOPIC}/scheduled?source=s&id=later")).expect(200)["cancelled"], 1);
    let deliveries = api.take("a", 2);
    assert_eq!(api.get(&format!("{SUBSCRIPTION}/consumers"))["consumers"][0]["open_deliveries"], 2);
    assert_eq!(api.settle("extend", &deliveries, json!({})), ["ok", "ok"]);
    api.ack(&deliveries[..1]);
    assert_eq!(api.settle("release", &deliveries[..1], json!({})), ["ok"]);
    api.nack(&deliveries[1..], json!({}));
    api.wait_for_count("dead_letters", 1);
    let dead_letters = format!("{SUBSCRIPTION}/dead-letters");
    assert_eq!(ids(api.get(&dead_letters)["dead_letters"].as_array().unwrap()), ["a2"]);
    let letter = api.get(&dead_letters)["dead_letters"][0].take();
    assert_eq!(api.get(&format!("{dead_letters}/{}/{}?subscriber=a", letter["partition"], letter["offset"])), letter);
    assert_eq!(api.get(&format!("{dead_letters}/reasons"))["reasons"][0]["count"], 1);
    assert_eq!(api.get("/v1/overview/topics?only=dead_letters")["topics"][0]["topic"]["name"], "orders");
    assert_eq!(api.get("/v1/overview/subscriptions?search=BILL")["subscriptions"][0]["dead_letters"], 1);
    assert_eq!(ids(api.get(&format!("{TOPIC}/history"))["events"].as_array().unwrap()), ["a2", "a1"]);
    let mut traced = weirline_e2e::event("b", "k");
    traced["correlationid"] = json!("flow");
    api.try_publish(&[traced]).expect(200);
    assert_eq!(api.get("/v1/trace/flow")["events"][0]["deliveries"][0]["state"], "filtered");
    assert!(api.get("/v1/cluster/stats")["nodes"][0]["appended_events"].as_u64() >= Some(3));
    for file in ["/", "/console", "/console/", "/console/style.css", "/console/scripts/main.js"] {
        assert!(api.bare("GET", file).header("content-security-policy").unwrap().starts_with("default-src 'none';"));
    }
    assert_eq!(api.act("dead-letters/replay", json!({"offsets": [0]})), json!({"replayed": 0}));
    assert_eq!(api.act("dead-letters/purge", json!({"offsets": [0]})), json!({"purged": 0}));
    assert_eq!(api.bare("DELETE", &dead_letters).expect(200), json!({"purged": 1}));
    assert_eq!(api.act("seek", json!({"to": "earliest"}))["cursors"][0]["offset"], 0);
    let ask = |request: &Value, timeout_ms: u32| {
        let target = format!("{TOPIC}/requests?timeout_ms={timeout_ms}");
        api.send("POST", &target, &[super::STRUCTURED], request.to_string().as_bytes())
    };
    let mut request = weirline_e2e::event("asked", "k");
    assert_eq!(assert_problem(&ask(&request, 1), 504, "timeout", "orders.replies")["outcome"], "stored");
    // This one is its own reply.
    request["replyto"] = json!("orders");
    request["causationid"] = json!("asked");
    assert_eq!(ask(&request, 80_000).expect(200), request);
    assert_eq!(api.bare("POST", &format!("{TOPIC}/purge")).expect(200), json!({"purged": 5}));
    api.json("PUT", TOPIC, json!({"compact": true})).expect(200);
    assert_problem(&api.bare("GET", &format!("{TOPIC}/keys/k")), 404, "no_such_key", "k");
    api.try_publish(&[weirline_e2e::event("kept", "k")]).expect(200);
    assert_eq!(api.get(&format!("{TOPIC}/keys/k"))["event"]["id"], "kept");
    for path in [&subscriber, SUBSCRIPTION, TOPIC] {
        api.bare("DELETE", path).expect(204);
        assert_problem(&api.bare("GET", path), 404, "not_found", path.rsplit('/').next().unwrap());
    }

    assert_eq!(api.get("/v1/whoami")["tenant"], "default");
    api.json("PUT", "/v1/tenants/acme", json!({"quotas": {"topics": 1}})).expect(201);
    assert_eq!(api.get("/v1/tenants")["tenants"][0], api.get("/v1/tenants/acme"));
    let grants = json!([{"topics": "orders*", "actions": ["publish"], "type_prefixes": ["order."]}]);
    let made = api.json("POST", "/v1/tenants/acme/tokens", json!({"grants": grants})).expect(200);
    let token = format!("/v1/tenants/acme/tokens/{}", made["id"].as_str().unwrap());
    assert_eq!(api.get("/v1/tenants/acme/tokens")["tokens"], json!([api.get(&token)]));
    for path in [&token, "/v1/tenants/acme"] {
        api.bare("DELETE", path).expect(204);
        assert_problem(&api.bare("GET", path), 404, "not_found", path.rsplit('/').next().unwrap());
    }

    api.json("PUT", "/v1/agents/a", json!({})).expect(201);
    assert_eq!(api.get("/v1/agents")["agents"], json!([api.get("/v1/agents/a")]));
    assert_eq!(api.get("/a2a/a/.well-known/agent-card.json")["name"], "a");
    let message = json!({"messageId": "m", "role": "ROLE_USER", "parts": [{"text": "hello"}]});
    let params = json!({"message": message, "configuration": {"returnImmediately": true}});
    for path in ["/a2a/a?A2A-Version=1.0", "/a2a/a/?A2A-Version=1.0"] {
        let call = json!({"jsonrpc": "2.0", "id": 1, "method": "SendMessage", "params": params});
        let task = api.json("POST", path, call).expect(200)["result"]["task"].take();
        let record = format!("/v1/agents/a/tasks/{}", task["id"].as_str().unwrap());
        assert_eq!((&api.get(&record)["turn"], &api.get(&format!("{record}/content"))), (&task["id"], &task));
    }
    api.bare("DELETE", "/v1/agents/a").expect(204);

    api.json("PUT", "/v1/links/l", json!({"server": node.url(), "topics": "none"})).expect(201);
    assert_eq!(api.get("/v1/links")["links"][0]["name"], api.get("/v1/links/l")["name"]);
    assert_eq!(api.bare("POST", "/v1/links/l/promote").expect(200)["state"], "promoted");
    api.bare("DELETE", "/v1/links/l").expect(204);

    use_every_route_of(&api, "/v1/subscriptions/everything", json!({"topics": "many.*"}));
    use_every_route_of(&api, "/v1/topics/many.a/subscriptions/own", json!({}));
    assert_eq!(api.get("/v1/subscriptions"), json!({"subscriptions": []}));

    let all = api.document.operations().map(|(.., operation)| operation["operationId"].as_str().unwrap().to_owned());
    let untried: BTreeSet<String> = all.filter(|name| !api.exercised.borrow().contains(name)).collect();
    let in_backup = [
        "takeSnapshot",
        "exportPiece",
        "beginRestore",
        "importPiece",
        "finishRestore",
        "reportBackup",
        "beginTopicRestore",
    ];
    let untried: BTreeSet<String> = untried.into_iter().filter(|name| !in_backup.contains(&name.as_str())).collect();
    // These need a stream or a cluster, and have tests of their own.
    assert_eq!(
        untried,
        ["drainNode", "removeNode", "resumeNode", "stream", "streamOverTopics"].map(String::from).into()
    );
}

#[test]
fn request_schemas_list_exactly_the_fields_that_the_node_takes() {
    let node = Node::start();
    let api = Api::subscribed(&node, json!({}));
    for (method, pattern, operation) in api.document.operations() {
        let schema = api.document.resolve(&operation["requestBody"]["content"]["application/json"]["schema"]);
        let Some(described) = schema["properties"].as_object() else { continue };
        let problem = api.json(&method, &path_for(pattern), json!({"?": 1})).expect(400);
        let (_, taken) = problem["detail"].as_str().unwrap().split_once("expected one of: ").unwrap();
        assert_eq!(
            taken.split(", ").collect::<BTreeSet<_>>(),
            described.iter().filter(|(_, field)| field["readOnly"] != true).map(|(name, _)| name.as_str()).collect(),
            "{pattern}"
        );
    }
}

#[test]
fn every_route_but_the_public_ones_needs_the_token() {
    const TOKEN: &str = "a-long-enough-secret-for-the-administrator";
    let mut node = Node::builder().build();
    let file = node.scratch().join("admin.token");
    std::fs::write(&file, TOKEN).unwrap();
    node.reconfigure(|builder| builder.settings(&format!("[auth]\nadmin_token_file = {file:?}")));
    node.restart();
    let api = Api::new(&node);
    let mut public = Vec::new();
    for (method, pattern, operation) in api.document.operations() {
        let path = path_for(pattern);
        if operation["security"] == json!([]) {
            assert_eq!(api.bare(&method, &path).status, 200, "{path}");
            public.push(pattern);
            continue;
        }
        assert_problem(&api.bare(&method, &path), 401, "unauthenticated", "");
        for wrong in ["Bearer wrong", &format!("Basic {TOKEN}")] {
            assert_problem(&api.send(&method, &path, &[("authorization", wrong)], b""), 401, "unauthenticated", "");
        }
    }
    public.sort_unstable();
    public.retain(|pattern| *pattern != "/" && !pattern.starts_with("/console"));
    assert_eq!(public, ["/healthz", "/openapi.json", "/readyz"]);

    let admin = Api::new(&node.with_token(TOKEN));
    admin.bare("PUT", TOPIC).expect(201);
    let mut foreign = weirline_e2e::event(1, "k");
    foreign["tenantid"] = json!("other");
    assert_eq!(assert_problem(&admin.try_publish(&[foreign]), 403, "forbidden", "tenantid")["outcome"], "rejected");
}

#[test]
fn put_creates_with_defaults_and_updates_only_what_it_names() {
    let node = Node::start();
    let api = Api::new(&node);
    let topic = api.bare("PUT", TOPIC).expect(201);
    assert_eq!((&topic["partitions"], &topic["retention_ms"]), (&json!(8), &json!(604_800_000)));
    let as_curl_sends_it = [("content-type", "application/x-www-form-urlencoded")];
    api.send("PUT", TOPIC, &as_curl_sends_it, br#"{"dedup_window_ms": 5000}"#).expect(200);
    let topic = api.json("PUT", TOPIC, json!({"retention_ms": null})).expect(200);
    assert_eq!((&topic["dedup_window_ms"], &topic["retention_ms"]), (&json!(5000), &Value::Null));

    let subscription = api.bare("PUT", SUBSCRIPTION).expect(201);
    assert_eq!(
        (&subscription["mode"], &subscription["topology"]),
        (&json!("load_balance"), &json!("partition_owned_pull"))
    );
    assert_eq!((&subscription["ack_timeout_ms"], &subscription["max_attempts"]), (&json!(30_000), &json!(6)));
    api.json("PUT", SUBSCRIPTION, json!({"max_attempts": 2})).expect(200);
    assert_eq!(api.json("PUT", SUBSCRIPTION, json!({"ack_timeout_ms": 1000})).expect(200)["max_attempts"], 2);
}

#[test]
fn name_made_again_shares_nothing_with_the_old_one() {
    let node = Node::start();
    let api = Api::subscribed(&node, json!({}));
    api.publish_ids(&["old"]);
    let old = api.take("", 1);
    api.bare("DELETE", TOPIC).expect(204);

    let api = Api::subscribed(&node, json!({}));
    api.publish_ids(&["new"]);
    let new = api.take("", 1);
    assert_eq!((ids(&new), field(&new, "offset")), (vec!["new"], vec![json!(0)]));
    assert_eq!(api.settle("ack", &old, json!({})), ["unknown"]);
    assert_eq!(api.get(SUBSCRIPTION)["lag"], 1);
}

#[test]
fn browsing_pages_through_a_partition_and_moves_no_cursor() {
    let node = Node::start();
    let api = Api::subscribed(&node, json!({}));
    api.publish_ids(&["a", "b", "c"]);
    api.publish_ids(&["d"]);
    for (query, expected, next) in
        [("max=2", "ab", 2), ("offset=2", "cd", 4), ("offset=1&max=1", "b", 2), ("offset=4", "", 4)]
    {
        let page = api.get(&format!("{TOPIC}/partitions/0/events?{query}"));
        assert_eq!(
            (ids(page["events"].as_array().unwrap()).concat(), &page["next_offset"]),
            (expected.into(), &json!(next))
        );
    }
    assert_eq!(api.get(SUBSCRIPTION)["lag"], 4);
}

#[test]
fn one_connection_serves_pipelined_requests_heads_and_refusals() {
    let node = Node::start();
    let mut raw = Raw::connect(&node);
    raw.head("HEAD", "/healthz", &[]);
    raw.head("POST", "/v1/topics/absent/events", &["content-length: 2"]).write("{}");
    raw.head("PUT", "/v1/topics/a%2Db", &["transfer-encoding: chunked"]).write("1\r\n{\r\n1\r\n}\r\n0\r\n\r\n");
    assert_eq!(raw.response_head().status, 200);
    assert_problem(&raw.response(), 404, "not_found", "absent");
    assert_eq!(raw.response().expect(201)["name"], "a-b");
}
