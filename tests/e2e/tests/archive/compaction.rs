//! A compacted topic as users meet it: over HTTP, on the command line and in the SDK, through kills.

use std::path::PathBuf;

use serde_json::{Value, json};
use weirline_client::{Client, ClientOptions, Code};
use weirline_e2e::{Http, Node, event, run, wait_for, wait_until, weirline};

const SOON: &str = "[storage]\ncompaction_rest_ms = 100\ncompaction_keys = 64";

/// The offset and the id of each event in partition 0.
fn stored(node: &Http) -> Option<Vec<(u64, String)>> {
    let page = Some(node.get("/v1/topics/t/partitions/0/events?max=10000")).filter(|it| it.status == 200)?.json();
    let entry = |it: &Value| (it["offset"].as_u64().unwrap(), it["event"]["id"].as_str().unwrap().to_owned());
    Some(page["events"].as_array().unwrap().iter().map(entry).collect())
}

#[test]
fn stopped_node_shows_its_compacted_events_and_their_damage() {
    let mut node = Node::builder().settings(SOON).start();
    node.put("/v1/topics/t", json!({"partitions": 1, "compact": true, "compact_after_ms": 0})).expect(201);
    node.publish("t", &[event("first", "a"), event("second", "b"), event("third", "a")]);
    wait_until("a pass", || stored(&node).is_some_and(|events| events.len() == 2));
    node.stop();
    let files = |path: PathBuf| std::fs::read_dir(path).unwrap().map(|entry| entry.unwrap().path());
    let is_run = |path: &PathBuf| path.extension().is_some_and(|it| it == "run");
    let file = files(node.data_dir().join("partitions")).flat_map(files).find(is_run).unwrap();
    let log = |action: &[&str]| {
        run(weirline(&[&["log"][..], action, &[file.parent().unwrap().to_str().unwrap()]].concat()), b"")
    };
    let dumped = log(&["dump", "--events"]).success();
    let dumped = Vec::from_iter(dumped.lines().map(|line| serde_json::from_str::<Value>(line).unwrap()));
    assert_eq!(dumped, [event("second", "b"), event("third", "a")]);
    log(&["verify"]).success();
    let mut bytes = std::fs::read(&file).unwrap();
    bytes[100] ^= 1;
    std::fs::write(&file, bytes).unwrap();
    log(&["verify"]).assert_fails(1, &["damage in 1"]);
}

#[test]
fn key_is_set_read_and_deleted_on_the_command_line() {
    let node = Node::builder().settings(SOON).start();
    let cli = |arguments: &[&str]| node.cli(arguments, b"");
    let publish = |key: &str, data: &[&str]| {
        cli(&[&["publish", "t", "--type", "set", "--key", key][..], data].concat()).success()
    };
    cli(&["topic", "create", "t", "--partitions", "1"]).success();
    cli(&["get", "t", "a"]).assert_fails(1, &["not compacted"]);
    cli(&["topic", "update", "t", "--compact", "--compact-after", "0s", "--delete-retention", "0s"]).success();
    let odd = "a/b ?%#é";
    publish(odd, &["--data", "one"]);
    publish(odd, &["--data", "two"]);
    publish("empty", &["--data", ""]);
    publish("gone", &["--data", "three"]);
    publish("gone", &["--no-data"]);
    assert_eq!(cli(&["get", "t", odd, "--raw"]).success(), "two\n");
    let parsed = |arguments: &[&str]| serde_json::from_str::<Value>(&cli(arguments).success()).unwrap();
    assert_eq!(parsed(&["get", "t", "empty"])["data"], "");
    let found = parsed(&["get", "t", odd, "--json"]);
    assert_eq!(
        (&found["partition"], &found["offset"], &found["event"]["partitionkey"]),
        (&json!(0), &json!(1), &json!(odd))
    );
    cli(&["get", "t", "gone"]).assert_fails(1, &["no key", "no_such_key"]);
    cli(&["publish", "t", "--type", "set", "--data", "x"]).assert_fails(1, &["partitionkey"]);
    wait_until("a pass", || stored(&node).is_some_and(|events| events.iter().map(|it| it.0).eq([1, 2])));
    assert_eq!(cli(&["tail", "t", "--from", "earliest", "--max", "2", "--raw"]).success(), "two\n\n");
    assert!(cli(&["topic", "show", "t"]).success().contains("whatever the retention"));
    assert!(cli(&["export"]).success().contains("compact: true"));

    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    runtime.block_on(async {
        let client = Client::connect(ClientOptions::new(node.url())).await.unwrap();
        assert_eq!(client.get("t", odd).await.unwrap().map(|found| found.offset), Some(1));
        assert_eq!(client.get("t", "gone").await.unwrap(), None);
        assert_eq!(client.get("missing", "gone").await.unwrap_err().code(), Some(Code::NotFound));
    });
}

#[test]
fn compacted_topic_survives_kills_and_the_loss_of_a_disk() {
    let mut cluster = Node::builder().settings(SOON).settings(crate::LONG_LEASES).start_cluster(3);
    let settings = json!({"partitions": 1, "compact": true, "compact_after_ms": 0});
    wait_until("the topic", || cluster[1].put("/v1/topics/t", settings.clone()).status < 300);
    let key_of = |id: u64| format!("key-{}", if id.is_multiple_of(7) { id } else { id % 20 + 1_000 });
    for first in (0..600).step_by(100) {
        cluster[1].publish("t", &Vec::from_iter((first..first + 100).map(|id| event(id, &key_of(id)))));
    }
    let is_last = |&id: &u64| (id + 1..600).all(|later| key_of(later) != key_of(id));
    let expected = Some(Vec::from_iter((0..600).filter(is_last).map(|id| (id, id.to_string()))));
    wait_until("a pass", || stored(&cluster[1]) == expected);

    cluster[3].kill();
    cluster[3].wipe();
    cluster[3].restart();
    wait_until("the emptied node to have the runs", || {
        let text = cluster[3].get("/metrics").text();
        text.contains("\nweirline_compaction_missing_runs 0\n") && !text.contains("\nweirline_compaction_run_bytes 0\n")
    });
    cluster[3].cli(&["cluster", "wait"], b"").success();
    cluster.kill_all();
    cluster.restart_all();
    cluster[1].kill();
    let found = wait_for("a key", || Some(cluster[3].get("/v1/topics/t/keys/key-7")).filter(|it| it.status != 503));
    assert_eq!(found.expect(200)["event"], event(7, "key-7"));
    assert_eq!(wait_for("the events", || stored(&cluster[3])), expected.clone().unwrap());

    wait_until("a subscription", || {
        cluster[2].put("/v1/topics/t/subscriptions/s", json!({"start": "earliest"})).status < 300
    });
    let count = expected.iter().flatten().count().to_string();
    let printed = cluster[2].cli(&["consume", "t", "--subscription", "s", "--max", &count], b"").success();
    let ids =
        printed.lines().map(|line| serde_json::from_str::<Value>(line).unwrap()["id"].as_str().unwrap().to_owned());
    assert!(ids.eq(expected.into_iter().flatten().map(|(_, id)| id)), "{printed}");
}
