//! Several data directories.

use std::fs;
use std::path::Path;

use serde_json::json;
use weirline_e2e::{Node, run};

use crate::support::*;

#[test]
fn partitions_spread_over_the_directories_and_a_missing_one_fences_only_its_own() {
    let mut node = Node::builder().data_dirs(&[Path::new("first"), Path::new("second")]).start();
    node.put(TOPIC, json!({"partitions": 4})).expect(201);
    node.publish("t", &Vec::from_iter((0..40).map(|id| sized(id, 10))));
    node.stop();
    let (second, away) = (node.scratch().join("second"), node.scratch().join("away"));
    assert_eq!(files(&second, "manifest-a").len(), 2);

    fs::rename(&second, &away).unwrap();
    node.restart();
    let browse = |partition| node.get(&format!("{TOPIC}/partitions/{partition}/events"));
    let refusals: Vec<_> = (0..4).map(browse).filter(|answer| answer.status != 200).collect();
    assert_eq!(refusals.len(), 2);
    assert!(refusals.iter().all(|answer| answer.text().contains("its log is missing")), "{}", refusals[0].text());

    node.stop();
    fs::remove_dir_all(&second).and_then(|()| fs::rename(&away, &second)).unwrap();
    node.restart();
    assert_eq!((0..4).map(|partition| stored(&node, "t", partition).len()).sum::<usize>(), 40);
}

#[test]
fn partition_of_a_topic_that_the_metadata_never_had_is_neither_adopted_nor_deleted() {
    let mut node = Node::start();
    node.stop();
    let stray = node.data_dir().join("partitions/77-0-1");
    fs::create_dir(&stray).unwrap();
    run(node.serve_command(), b"").assert_fails(1, &["77-0-1", "the metadata has never had"]);
    assert!(stray.exists());
}
