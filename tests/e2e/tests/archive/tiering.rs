//! Tiering to a directory.

use std::path::{Path, PathBuf};

use serde_json::{Value, json};
use weirline_e2e::{Http, Node, NodeBuilder, event, run, wait_for, wait_until};

const TOPIC: &str = "/v1/topics/t";

fn archiving_to(directory: &Path) -> NodeBuilder {
    Node::builder().settings(&format!("[archive]\nurl = \"file://{}\"", directory.display()))
}

fn files(directory: &Path) -> Vec<PathBuf> {
    let paths = directory.read_dir().into_iter().flatten().flatten().map(|entry| entry.path());
    let paths = paths.filter(|path| path.extension().is_none_or(|it| it != "claims"));
    paths.flat_map(|path| if path.is_dir() { files(&path) } else { vec![path] }).collect()
}

fn order(number: u64) -> Value {
    let mut order = event(number, "k");
    order["correlationid"] = format!("flow-{}", number % 100).into();
    order["data"] = json!({"number": number, "note": "left at the door ".repeat(60)});
    order
}

fn publish(node: &Http, numbers: std::ops::Range<u64>) {
    for orders in Vec::from_iter(numbers.map(order)).chunks(50) {
        node.publish("t", orders);
    }
}

fn state(node: &Http) -> Value {
    node.get(TOPIC).expect(200)["partition_states"][0].take()
}

fn browse(node: &Http) -> Vec<Value> {
    let answered =
        || Some(node.get(&format!("{TOPIC}/partitions/0/events?offset=0&max=1000"))).filter(|it| it.status != 503);
    let page = wait_for("a page", answered).expect(200);
    page["events"].as_array().unwrap().iter().map(|item| item["event"].clone()).collect()
}

fn causes(node: &Http) -> String {
    node.get("/v1/cluster/health").json()["causes"].to_string()
}

#[test]
fn events_move_to_a_directory_are_served_from_it_by_a_new_node_and_go_with_their_topic() {
    let archive = tempfile::tempdir().unwrap();
    let mut cluster = archiving_to(archive.path()).settings(crate::LONG_LEASES).start_cluster(3);
    cluster[1].cli(&["topic", "create", "t", "--partitions", "1", "--local-retention", "100ms"], b"").success();
    publish(&cluster[1], 0..300);
    wait_until("the events to leave the disk", || state(&cluster[1])["local_start_offset"] == 300);
    let archived: u64 = files(archive.path()).iter().map(|file| file.metadata().unwrap().len()).sum();
    assert!(archived < 300 * 1_000 / 10, "{archived} bytes");
    let shown = cluster[1].cli(&["topic", "show", "t"], b"").success();
    assert!(shown.contains("100ms") && shown.to_lowercase().contains("archived"), "{shown}");

    cluster[3].wipe();
    cluster[3].restart();
    cluster[3].cli(&["cluster", "wait"], b"").success();
    wait_until("the change", || cluster[3].put(TOPIC, json!({"local_retention_ms": 3_600_000})).status == 200);
    publish(&cluster[3], 300..310);
    let orders = Vec::from_iter((0..310).map(order));
    assert_eq!(browse(&cluster[3]), orders);
    let settings = json!({"mode": "broadcast", "start": "earliest"});
    wait_until("the subscription", || {
        cluster[3].put(&format!("{TOPIC}/subscriptions/s"), settings.clone()).status < 300
    });
    assert!(cluster[3].consume("t", "s", 310).iter().map(|delivery| &delivery["event"]).eq(&orders));
    let traced = || cluster[3].get("/v1/trace/flow-7").expect(200)["events"].as_array().unwrap().len();
    wait_until("the whole flow", || traced() == 4);

    wait_until("the deletion", || cluster[2].delete(TOPIC).status != 503);
    wait_until("an empty archive", || files(archive.path()).is_empty());
}

#[test]
fn directory_that_cannot_be_written_is_named_in_the_health_and_costs_no_event() {
    let scratch = tempfile::tempdir().unwrap();
    let archive = scratch.path().join("archive");
    std::fs::write(&archive, "a file in its place").unwrap();
    let mut node = archiving_to(&archive).start();
    node.put(TOPIC, json!({"partitions": 1, "local_retention_ms": 0})).expect(201);
    publish(&node, 0..100);
    wait_until("the health to say so", || causes(&node).contains(archive.to_str().unwrap()));
    assert!(!node.get("/metrics").text().contains("\nweirline_archive_problems 0\n"));
    assert_eq!((state(&node)["local_start_offset"].as_u64(), browse(&node).len()), (Some(0), 100));

    std::fs::remove_file(&archive).unwrap();
    wait_until("the events to leave the disk", || state(&node)["local_start_offset"] == 100);
    // As a write leaves it that a crash interrupts.
    let runs = files(&archive);
    std::fs::write(format!("{}#1", runs[0].display()), "half").unwrap();
    node.restart();
    wait_until("the sweep", || files(&archive).len() == runs.len());
    assert_eq!(browse(&node), Vec::from_iter((0..100).map(order)));
    wait_until("health", || causes(&node) == "[]");
}

#[test]
fn copy_of_a_data_directory_deletes_nothing_of_the_original() {
    let archive = tempfile::tempdir().unwrap();
    let mut original = archiving_to(archive.path()).start();
    original.put(TOPIC, json!({"partitions": 1, "local_retention_ms": 0})).expect(201);
    publish(&original, 0..100);
    wait_until("the events to leave the disk", || state(&original)["local_start_offset"] == 100);
    original.kill();
    let mut copy = archiving_to(archive.path()).build();
    let mut command = std::process::Command::new("cp");
    command.arg("-aT").args([original.data_dir(), copy.data_dir()]);
    run(command, b"").success();
    copy.restart();
    assert_eq!(browse(&copy).len(), 100);
    copy.delete(TOPIC).expect(204);
    original.restart();
    wait_until("the copy to say what it is", || causes(&copy).contains("have been copied"));
    assert_eq!(browse(&original), Vec::from_iter((0..100).map(order)));
    original.delete(TOPIC).expect(204);
    wait_until("an empty archive", || files(archive.path()).is_empty());
}

#[test]
fn archive_that_cannot_be_meant_is_refused_at_the_start() {
    let keys = "endpoint = \"http://127.0.0.1:9\", access_key_id = \"key\", secret_access_key = \"secret\"";
    for (table, cause) in [
        ("url = \"/srv/archive\"".to_owned(), "neither file:///directory nor s3://bucket/prefix"),
        (format!("url = \"s3://bucket\"\noptions = {{ {keys}, regoin = \"x\" }}"), "S3 has no option \"regoin\""),
    ] {
        let node = Node::builder().settings(&format!("[archive]\n{table}")).build();
        run(node.serve_command(), b"").assert_fails(1, &["archive.url", cause]);
    }
}
