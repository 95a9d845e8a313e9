//! Data that a release has stored opens, whole, in every later one.
//!
//! Each archive here holds the data directories of a killed three-node cluster, a backup of it, and what the cluster
//! answered. An archive is never changed. A release with a new format adds one; `write.rs` says how.

mod write;

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use flate2::read::GzDecoder;
use serde_json::{Value, json};
use tempfile::TempDir;
use weirline_e2e::{Http, Node, event, wait_for, wait_until};

/// Where each one's records are: brought by a restore, in checkpoints and sealed segments, or only in the logs' tails.
const TENANTS: [&str; 3] = ["restored", "sealed", "tail"];
const ORDERS: &str = "/v1/topics/orders";
/// Fields that depend on where and when a cluster runs.
const PASSING: &[&str] = &[
    "leader",
    "replicas",
    "in_step",
    "stored_bytes",
    "holder",
    "lease",
    "epoch",
    "node",
    "live",
    "idle_ms",
    "usage",
    "supportedInterfaces",
];

fn folder() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/formats")
}

fn unpacked_archives() -> Vec<TempDir> {
    let paths = fs::read_dir(folder()).unwrap().map(|entry| entry.unwrap().path());
    let unpack = |path: PathBuf| {
        let directory = tempfile::tempdir().unwrap();
        tar::Archive::new(GzDecoder::new(File::open(path).unwrap())).unpack(directory.path()).unwrap();
        directory
    };
    let all: Vec<_> = paths.filter(|path| path.extension().is_some_and(|it| it == "gz")).map(unpack).collect();
    assert!(!all.is_empty());
    all
}

/// Whether `found` has all that `wanted` has. A later release may add fields.
fn covers(found: &Value, wanted: &Value) -> bool {
    match (found, wanted) {
        (Value::Object(_), Value::Object(wanted)) => {
            wanted.iter().all(|(name, value)| PASSING.contains(&name.as_str()) || covers(&found[name], value))
        }
        (Value::Array(found), Value::Array(wanted)) => {
            found.len() == wanted.len() && found.iter().zip(wanted).all(|(found, wanted)| covers(found, wanted))
        }
        _ => found == wanted,
    }
}

/// The answer to a request that may be repeated, once the cluster can give one.
#[track_caller]
fn insist(http: &Http, method: &str, path: &str, body: Value) -> Value {
    let body = if body.is_null() { Vec::new() } else { body.to_string().into_bytes() };
    let answer = wait_for(path, || Some(http.send(method, path, &[], &body)).filter(|answer| answer.status != 503));
    assert!(answer.status < 300, "{method} {path}: {}", answer.text());
    answer.json()
}

fn sorted_ids(deliveries: &[Value]) -> Vec<&str> {
    let mut ids: Vec<_> = deliveries.iter().map(|delivery| delivery["event"]["id"].as_str().unwrap()).collect();
    ids.sort();
    ids
}

fn assert_whole(node: &Node, archive: &Path) {
    let recorded: Value = serde_json::from_slice(&fs::read(archive.join("answers.json")).unwrap()).unwrap();
    for tenant in TENANTS {
        let recorded = &recorded[tenant];
        let http = node.with_token(recorded["token"].as_str().unwrap());
        for (path, wanted) in recorded["answers"].as_object().unwrap() {
            let http = if path.starts_with("/v1/tenants") { node } else { &http };
            let mut last = Value::Null;
            wait_until(path, || {
                let found = insist(http, "GET", path, Value::Null);
                if !covers(&found, wanted) && found != last {
                    println!("{tenant} {path}\n  recorded {wanted}\n  found    {found}");
                }
                last = found;
                covers(&last, wanted)
            });
        }
        node.with_token(recorded["revoked"].as_str().unwrap()).get(ORDERS).expect(401);

        // Tasks that were stored without their maker are every caller's.
        let grants = json!({"grants": [{"topics": "a2a.echo", "actions": ["publish"]}]});
        let caller = insist(node, "POST", &format!("/v1/tenants/{tenant}/tokens"), grants);
        let list = json!({"jsonrpc": "2.0", "id": 1, "method": "ListTasks"});
        let [to_caller, to_worker] = [&node.with_token(caller["token"].as_str().unwrap()), &http].map(|http| {
            insist(http, "POST", "/a2a/echo/?A2A-Version=1.0", list.clone())["result"]["totalSize"].as_u64()
        });
        assert!(to_caller == to_worker && to_caller > Some(0), "{to_caller:?} of {to_worker:?}");

        let repeat =
            wait_for("a publish", || http.try_publish("orders", &[event(1, "k")]).ok().filter(|it| it.status != 503));
        assert_eq!(repeat.expect(200)["results"][0]["duplicate"], true);
        assert_eq!(sorted_ids(&http.consume("orders", "billing", 3)), ["3", "5", "quic"]);
        assert_eq!(
            insist(&http, "POST", &format!("{ORDERS}/subscriptions/billing/dead-letters/replay"), json!({}))["replayed"],
            1
        );
        assert_eq!(sorted_ids(&http.consume("orders", "billing", 1)), ["1"]);
        assert_eq!(http.publish("orders", &[event("new", "k")])[0]["offset"], 8);
    }
}

#[test]
fn data_directories_of_every_release_open_whole() {
    for archive in unpacked_archives() {
        let mut cluster = Node::builder().build_cluster(3);
        for id in 1..=3 {
            fs::rename(archive.path().join(format!("node-{id}")), cluster[id].data_dir()).unwrap();
            cluster[id].cli(&["log", "verify", cluster[id].data_dir().to_str().unwrap()], b"").success();
        }
        cluster.restart_all();
        assert_whole(&cluster[1], archive.path());
    }
}

#[test]
fn backups_of_every_release_restore_whole() {
    for archive in unpacked_archives() {
        let node = Node::start();
        node.cli(&["restore", archive.path().join("backup.tar").to_str().unwrap()], b"").success();
        node.cli(&["restore", "--resume"], b"").success();
        assert_whole(&node, archive.path());
    }
}
