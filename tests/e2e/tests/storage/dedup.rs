//! The dedup index on a real disk.

use std::fs;
use std::path::PathBuf;

use serde_json::json;
use weirline_e2e::{Node, event, wait_until};

use crate::support::TOPIC;

const EVENTS: u64 = 2_000;

fn start() -> Node {
    Node::builder().settings("[storage]\ndedup_events = 50").start()
}

fn publish_all(node: &Node, duplicate: bool) {
    for first in (0..EVENTS).step_by(100) {
        let (numbers, place) = (first..first + 100, |n| json!({"partition": 0, "offset": n, "duplicate": duplicate}));
        let answers = node.publish("t", &numbers.clone().map(|n| event(n, "k")).collect::<Vec<_>>());
        assert_eq!(json!(answers), json!(numbers.map(place).collect::<Vec<_>>()));
    }
}

fn index_files(node: &Node) -> Vec<PathBuf> {
    let replicas = fs::read_dir(node.data_dir().join("partitions")).unwrap().flatten();
    let files = replicas.flat_map(|replica| fs::read_dir(replica.path()).into_iter().flatten().flatten());
    files.map(|file| file.path()).filter(|path| path.extension().is_some_and(|it| it == "dedup")).collect()
}

#[test]
fn repeats_are_known_beyond_memory_after_a_kill_damage_and_a_restore() {
    let mut node = start();
    node.put(TOPIC, json!({"partitions": 1, "dedup_window_ms": 3_600_000})).expect(201);
    publish_all(&node, false);
    node.kill();
    node.restart();
    publish_all(&node, true);

    node.kill();
    assert!(!index_files(&node).is_empty());
    for path in index_files(&node) {
        let mut bytes = fs::read(&path).unwrap();
        bytes.iter_mut().skip(8_200).step_by(4_096).for_each(|byte| *byte ^= 1);
        fs::write(path, bytes).unwrap();
    }
    node.restart();
    publish_all(&node, true);
    wait_until("the damage to be named", || node.log().contains("a file of the dedup index is rebuilt"));

    let (file, restored) = (node.scratch().join("backup.tar"), start());
    node.cli(&["backup", file.to_str().unwrap()], b"").success();
    restored.cli(&["restore", file.to_str().unwrap()], b"").success();
    publish_all(&restored, true);
}
