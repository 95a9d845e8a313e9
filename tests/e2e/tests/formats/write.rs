//! Writes this build's archive: `cargo test --workspace --test formats -- --ignored write_archive`.
//!
//! First extend the history here with each new kind of record. Nothing in it may expire.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::net::TcpListener;
use std::path::Path;

use flate2::Compression;
use flate2::write::GzEncoder;
use serde_json::{Map, Value, json};
use weirline_e2e::{Cluster, Http, Node, event, wait_for, wait_until};

use crate::{ORDERS, TENANTS, folder, insist};

const ARCHIVE: &str = "format-1.tar.gz";
const TASKS: &str = "a2a-tasks.echo";
const INPUT_REQUIRED: &str = "TASK_STATE_INPUT_REQUIRED";
const CENTURY_MS: u64 = 100 * 365 * 24 * 3_600_000;

fn put(http: &Http, path: &str, body: Value) {
    insist(http, "PUT", path, body);
}

/// A working token and a revoked one. A third stands for a certificate.
fn make_tenant(node: &Node, name: &str) -> [String; 2] {
    put(node, "/v1/tenants/deleted", json!({}));
    insist(node, "DELETE", "/v1/tenants/deleted", Value::Null);
    put(node, &format!("/v1/tenants/{name}"), json!({ "quotas": { "topics": 50, "publish_events_per_s": 100_000 } }));
    let tokens = format!("/v1/tenants/{name}/tokens");
    let grants = json!({ "grants": [
        { "topics": "*", "actions": ["publish", "consume", "manage"] },
        { "topics": "orders*", "actions": ["publish"], "type_prefixes": ["test."], "source_prefixes": ["/tests"] },
    ] });
    insist(node, "POST", &tokens, json!({ "grants": grants["grants"], "certificate": format!("{name}.example") }));
    let issued = [(); 2].map(|()| insist(node, "POST", &tokens, grants.clone()));
    insist(node, "DELETE", &format!("{tokens}/{}", issued[1]["id"].as_str().unwrap()), Value::Null);
    issued.map(|issued| issued["token"].as_str().unwrap().to_owned())
}

/// Eight events in `orders`, and a topic whose oldest events retention has dropped.
fn publish(node: &Node, http: &Http, token: &str) {
    let settings = json!({ "partitions": 1, "retention_ms": null, "dedup_window_ms": CENTURY_MS, "required_attributes": ["partitionkey"] });
    put(http, ORDERS, settings);
    for id in 0..6 {
        let mut event = event(id, "k");
        (event["correlationid"], event["causationid"]) = (json!("flow"), json!((id / 2).to_string()));
        (event["amount"], event["urgent"], event["time"]) =
            (json!(id), json!(true), json!("2026-01-31T10:00:00.120+02:00"));
        http.publish("orders", &[event]);
    }
    let binary = json!({ "specversion": "1.0", "id": "binary", "source": "/tests", "type": "other", "partitionkey": "k", "data_base64": "AP8=" });
    http.publish("orders", &[binary]);
    node.cli(&["publish", "orders", "--token", token], event("quic", "k").to_string().as_bytes()).success();

    put(http, "/v1/topics/deleted", json!({ "partitions": 1 }));
    insist(http, "DELETE", "/v1/topics/deleted", Value::Null);
    put(http, "/v1/topics/short", json!({ "partitions": 1, "retention_ms": 1, "on_full": "drop_oldest" }));
    http.publish("short", &[event(0, "k")]);
    wait_until("retention", || http.get("/v1/topics/short").json()["partition_states"][0]["start_offset"] == 1);
}

fn settle_next(http: &Http, subscription: &str, verb: &str) {
    let pull = || insist(http, "POST", &format!("{subscription}/pull"), json!({ "max": 1, "wait_ms": 1000 }));
    let id = wait_for("a delivery", || Some(pull()["deliveries"][0]["delivery_id"].take()).filter(Value::is_string));
    let mut request = json!({ "delivery_ids": [id] });
    if verb == "nack" {
        (request["reason"], request["delay_ms"]) = (json!("closed"), json!(0));
    }
    insist(http, "POST", &format!("{subscription}/{verb}"), request);
}

/// Leaves `billing` with "1" as a dead letter, "3" replayed, "5" waiting for a retry and "quic" unread.
fn deliver(http: &Http) {
    let billing = format!("{ORDERS}/subscriptions/billing");
    put(http, &billing, json!({ "filters": [{ "sql": "type LIKE 'test.%'" }], "max_attempts": 1, "start": "latest" }));
    insist(http, "POST", &format!("{billing}/seek"), json!({ "to": "earliest" }));
    let settle = |verb: &str| settle_next(http, &billing, verb);
    ["ack", "nack", "nack", "nack", "ack"].into_iter().for_each(settle);
    wait_until("the dead letters", || http.get(&billing).json()["dead_letters"] == 3);
    insist(http, "POST", &format!("{billing}/dead-letters/purge"), json!({ "partition": 0, "offsets": [2] }));
    put(http, &billing, json!({ "max_attempts": 9, "backoff_ms": [0, 10] }));
    settle("nack");
    insist(http, "POST", &format!("{billing}/dead-letters/replay"), json!({ "partition": 0, "offsets": [3] }));

    for (name, mode) in [("all", "broadcast"), ("some", "multicast"), ("deleted", "load_balance")] {
        let settings = json!({ "mode": mode, "ordered": true, "subscriber_idle_ms": CENTURY_MS });
        put(http, &format!("{ORDERS}/subscriptions/{name}"), settings);
    }
    http.consume("orders", "all", 2);
    put(
        http,
        &format!("{ORDERS}/subscriptions/some/subscribers/a"),
        json!({ "filters": [{ "exact": { "id": "4" } }] }),
    );
    put(http, &format!("{ORDERS}/subscriptions/some/subscribers/b"), json!({}));
    insist(http, "DELETE", &format!("{ORDERS}/subscriptions/some/subscribers/b"), Value::Null);
    insist(http, "DELETE", &format!("{ORDERS}/subscriptions/deleted"), Value::Null);
}

/// A sink that has answered 410, so that no later run calls it.
fn suspend_a_sink(http: &Http) {
    let (listener, hook) = (TcpListener::bind("127.0.0.1:0").unwrap(), format!("{ORDERS}/subscriptions/hook"));
    let url = format!("http://{}/events", listener.local_addr().unwrap());
    let sink = json!({ "url": url, "secret": "whsec_AAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAA", "mode": "structured", "handshake": false });
    put(http, &hook, json!({ "sink": sink, "max_in_flight": 1 }));
    let (mut connection, _) = listener.accept().unwrap();
    assert_ne!(connection.read(&mut [0; 4096]).unwrap(), 0);
    connection.write_all(b"HTTP/1.1 410 Gone\r\ncontent-length: 0\r\n\r\n").unwrap();
    wait_until("the suspension", || http.get(&hook).json()["sink"]["suspended"] == true);
}

fn call_agent(http: &Http, method: &str, parameters: Value) -> Value {
    let call = json!({ "jsonrpc": "2.0", "id": 1, "method": method, "params": parameters }).to_string();
    let headers = [("a2a-version", "1.0"), ("content-type", "application/json")];
    let mut answer = http.send("POST", "/a2a/echo/", &headers, call.as_bytes()).expect(200);
    assert_eq!(answer["error"], Value::Null, "{method}");
    answer["result"].take()
}

/// Sends a message, in a new task unless one is given, and gives the task's id.
fn send_message(http: &Http, task: Option<&str>) -> String {
    let id = task.unwrap_or("first");
    let message = json!({ "messageId": id, "taskId": task, "role": "ROLE_USER", "parts": [{ "text": "hello" }] });
    let parameters = json!({ "message": message, "configuration": { "returnImmediately": true } });
    call_agent(http, "SendMessage", parameters)["task"]["id"].as_str().unwrap().to_owned()
}

/// As a worker, takes the next message, and answers it with an artifact and a state.
fn work(http: &Http, state: &str) {
    let delivery = http.consume(TASKS, "workers", 1).remove(0);
    let asked = &delivery["event"];
    let report = |kind: &str, data: Value| {
        json!({
            "specversion": "1.0", "id": format!("{kind}{}", asked["id"]), "source": "/echo", "type": kind,
            "partitionkey": asked["partitionkey"], "correlationid": asked["correlationid"], "causationid": asked["id"],
            "runid": delivery["delivery_id"], "data": data,
        })
    };
    let artifact = report("a2a.artifact", json!({ "artifact": { "artifactId": "a", "parts": [{ "text": "hello" }] } }));
    http.publish(TASKS, &[artifact, report("a2a.status", json!({ "state": state }))]);
}

/// Gives the paths of a task that took two turns, one that waits for input, one that was given up and a cancelled one.
fn run_tasks(http: &Http) -> [String; 4] {
    put(http, "/v1/agents/deleted", json!({}));
    insist(http, "DELETE", "/v1/agents/deleted", Value::Null);
    put(http, "/v1/agents/echo", json!({ "description": "Repeats" }));
    put(http, &format!("/v1/topics/{TASKS}"), json!({ "retention_ms": null }));
    let reach = |task: &str, state: &str| {
        let path = format!("/v1/agents/echo/tasks/{task}/content");
        wait_until(state, || call_agent(http, "GetTask", json!({ "id": task }))["status"]["state"] == state);
        path
    };
    let [continued, waiting] = [(); 2].map(|()| {
        let task = send_message(http, None);
        work(http, INPUT_REQUIRED);
        reach(&task, INPUT_REQUIRED);
        task
    });
    send_message(http, Some(&continued));
    work(http, "TASK_STATE_COMPLETED");

    // Nothing more happens to this task, so nothing is ever sent there.
    for id in ["kept", "deleted"] {
        let push = json!({ "taskId": waiting, "id": id, "url": "http://127.0.0.1:1/", "token": "t" });
        call_agent(http, "CreateTaskPushNotificationConfig", push);
    }
    call_agent(http, "DeleteTaskPushNotificationConfig", json!({ "taskId": waiting, "id": "deleted" }));

    let (workers, failed) = (format!("/v1/topics/{TASKS}/subscriptions/workers"), send_message(http, None));
    put(http, &workers, json!({ "max_attempts": 1 }));
    settle_next(http, &workers, "nack");
    let cancelled = send_message(http, None);
    call_agent(http, "CancelTask", json!({ "id": cancelled }));
    [
        reach(&continued, "TASK_STATE_COMPLETED"),
        reach(&waiting, INPUT_REQUIRED),
        reach(&failed, "TASK_STATE_FAILED"),
        reach(&cancelled, "TASK_STATE_CANCELED"),
    ]
}

/// Makes a tenant with one of everything. Gives its tokens, and the paths that show it.
fn populate(node: &Node, tenant: &str) -> ([String; 2], Vec<String>) {
    let tokens = make_tenant(node, tenant);
    let http = node.with_token(&tokens[0]);
    publish(node, &http, &tokens[0]);
    deliver(&http);
    suspend_a_sink(&http);
    let below_orders = [
        "",
        "/partitions/0/events",
        "/subscriptions",
        "/subscriptions/billing",
        "/subscriptions/billing/dead-letters",
        "/subscriptions/all/subscribers",
        "/subscriptions/some/subscribers",
    ];
    let mut paths: Vec<_> = below_orders.map(|rest| format!("{ORDERS}{rest}")).into();
    paths.extend(["/v1/topics", "/v1/topics/short", "/v1/trace/flow", "/v1/agents/echo"].map(str::to_owned));
    paths.extend([
        format!("/v1/tenants/{tenant}"),
        format!("/v1/tenants/{tenant}/tokens"),
        "/v1/topics/a2a-push.echo/subscriptions".to_owned(),
    ]);
    paths.extend(run_tasks(&http));
    (tokens, paths)
}

/// As [`populate`], in another cluster, whose backup is then restored here.
fn populate_by_restore(node: &Node, tenant: &str) -> ([String; 2], Vec<String>) {
    let (source, folder) = (Node::builder().start_cluster(3), tempfile::tempdir().unwrap());
    let (made, backup) = (populate(&source[1], tenant), folder.path().join("backup.tar"));
    source[1].cli(&["backup", backup.to_str().unwrap()], b"").success();
    node.cli(&["restore", backup.to_str().unwrap()], b"").success();
    node.cli(&["restore", "--resume"], b"").success();
    made
}

fn await_health(cluster: &Cluster) {
    cluster[1].cli(&["cluster", "wait", "--timeout", "80s"], b"").success();
}

/// A fourth node comes and goes, and the third loses its disk.
fn change_members(cluster: &mut Cluster) {
    cluster.add().restart();
    await_health(cluster);
    cluster[1].cli(&["cluster", "remove", "4", "--wait=80s"], b"").success();
    cluster[3].wipe();
    cluster[3].restart();
    await_health(cluster);
}

fn pack(cluster: &Cluster, extras: &Path) {
    let file =
        File::create_new(folder().join(ARCHIVE)).expect("an archive is never replaced; give the new one its own name");
    let mut archive = tar::Builder::new(GzEncoder::new(file, Compression::best()));
    archive.mode(tar::HeaderMode::Deterministic);
    archive.sparse(false);
    for id in 1..=3 {
        // A node makes a new key when it has none.
        fs::remove_file(cluster[id].data_dir().join("self-signed.pem")).unwrap();
        archive.append_dir_all(format!("node-{id}"), cluster[id].data_dir()).unwrap();
    }
    archive.append_dir_all(".", extras).unwrap();
    archive.into_inner().unwrap().finish().unwrap();
}

#[test]
#[ignore = "it writes a file of the repository"]
fn write_archive() {
    // Small segments seal, and the trace index writes its files early.
    let small = "[storage]\nsegment_bytes = 16384\n[observability]\ntrace_file_entries = 2\n[audit]\nenabled = true";
    let mut cluster = Node::builder().settings(small).start_cluster(3);
    let restored = populate_by_restore(&cluster[1], TENANTS[0]);
    let sealed = populate(&cluster[1], TENANTS[1]);
    for id in 1..=3 {
        cluster[id].stop();
        cluster[id].reconfigure(|_| Node::builder());
    }
    cluster.restart_all();
    let tail = populate(&cluster[1], TENANTS[2]);
    change_members(&mut cluster);

    let (extras, mut recorded) = (tempfile::tempdir().unwrap(), Map::new());
    for (tenant, ([token, revoked], paths)) in TENANTS.into_iter().zip([restored, sealed, tail]) {
        let answer = |path: String| {
            let http =
                if path.starts_with("/v1/tenants") { (*cluster[1]).clone() } else { cluster[1].with_token(&token) };
            let answer = insist(&http, "GET", &path, Value::Null);
            (path, answer)
        };
        let answers: Map<_, _> = paths.into_iter().map(answer).collect();
        recorded.insert(tenant.into(), json!({ "token": token, "revoked": revoked, "answers": answers }));
    }
    fs::write(extras.path().join("answers.json"), serde_json::to_vec_pretty(&recorded).unwrap()).unwrap();
    cluster[1].cli(&["backup", extras.path().join("backup.tar").to_str().unwrap()], b"").success();
    cluster.kill_all();
    pack(&cluster, extras.path());
}
