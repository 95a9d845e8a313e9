//! Damaged files: mended from a replica on three nodes, and named on one.

use std::path::PathBuf;

use serde_json::json;
use weirline_e2e::{Cluster, Http, Node, run, wait_for, wait_until};

use crate::support::*;

const EVENTS: u64 = 20;

/// Fills `t` past one segment, and gives `u` one event.
fn fill(node: &Http) {
    for topic in [TOPIC, "/v1/topics/u"] {
        node.put(topic, json!({"partitions": 1})).expect(201);
    }
    node.put(SUBSCRIPTION, json!({})).expect(201);
    publish_each(node, "t", 0..EVENTS, 100);
    publish_each(node, "u", 100..101, 100);
}

/// A place in a sealed segment, and one in the middle of the open one, with the ids of their events.
fn sealed_and_open(node: &Node) -> [(u64, (PathBuf, u64)); 2] {
    let (open, _) = wait_for("the last event", || find(node, EVENTS - 1));
    let places = [2, EVENTS - 3].map(|id| (id, find(node, id).unwrap()));
    assert!(places[0].1.0 != open && places[1].1.0 == open, "{places:?}");
    places
}

/// Has the metadata log take a checkpoint and drop its first segment on this node.
fn compact_metadata(node: &Node) {
    let (first, mut window_ms) = (node.data_dir().join("metadata/000000000001-0.log"), 0);
    while first.exists() {
        window_ms += 1;
        assert!(window_ms < 2000, "the metadata log is not compacted");
        node.put("/v1/topics/u", json!({"dedup_window_ms": window_ms})).expect(200);
    }
}

fn three_nodes() -> Cluster {
    let cluster = Node::builder().settings(SMALL_SEGMENTS).start_cluster(3);
    fill(&cluster[1]);
    cluster
}

/// The node's own files are sound and hold every event.
#[track_caller]
fn assert_whole(node: &mut Node) {
    wait_until("every event to be whole", || (0..EVENTS).all(|id| find(node, id).is_some()));
    let log = log_of(node, 0);
    node.stop();
    assert!(log_command("verify", &node.data_dir()).success().contains("No damage"));
    assert_eq!(log_command("dump --events", &log).success().lines().count() as u64, EVENTS);
}

#[test]
fn flipped_bits_in_a_sealed_and_in_the_open_segment_are_repaired_on_three_nodes() {
    let mut cluster = three_nodes();
    // The leader's, since a damaged replica that led on would erase the good copies.
    let leader = first_partition(&cluster[1])["leader"].as_u64().unwrap() as u32;
    let places = sealed_and_open(&cluster[leader]);
    cluster.kill_all();
    places.iter().for_each(|(_, place)| flip(place));
    assert_eq!(log_command("verify", &cluster[leader].data_dir()).status.code(), Some(1));
    cluster.restart_all();
    assert_eq!(ids(&stored(&cluster[leader], "t", 0)), Vec::from_iter(0..EVENTS));
    wait_until("both repairs", || metric(&cluster[leader], "weirline_repaired_entries_total") >= 2);
    assert_whole(&mut cluster[leader]);
}

#[test]
fn flipped_bit_in_a_sealed_or_in_the_open_segment_fences_one_partition_of_one_node_and_is_named() {
    for which in 0..2 {
        let mut node = Node::builder().settings(SMALL_SEGMENTS).start();
        fill(&node);
        let (id, place) = sealed_and_open(&node)[which].clone();
        node.kill();
        flip(&place);
        node.restart();
        // Nothing reads the event: in a sealed segment it is the scrub that finds it.
        let problem = wait_for("the fence", || {
            first_partition(&node)["problem"].as_str().filter(|it| it.contains("damaged")).map(str::to_owned)
        });
        let named = [&*place.0.to_string_lossy(), &format!("offset {id}")];
        assert!(named.iter().all(|part| problem.contains(part)), "{problem}");
        wait_until("the log to name the place", || named.iter().all(|part| node.log().contains(part)));
        assert_eq!(node.get(&format!("{TOPIC}/partitions/0/events")).expect(503)["code"], "partition_fenced");
        assert_eq!(node.try_publish("t", &[sized(0, 1)]).unwrap().expect(503)["outcome"], "rejected");
        publish_each(&node, "u", 101..102, 1);
        assert_eq!(ids(&stored(&node, "u", 0)), [100, 101]);

        node.stop();
        assert_eq!(log_command("verify", &node.data_dir()).status.code(), Some(1));
        assert!(log_command("repair --yes", &node.data_dir()).success().contains("giving up 1 known event"));
        node.restart();
        assert_eq!(ids(&stored(&node, "t", 0)), Vec::from_iter((0..EVENTS).filter(|&other| other != id)));
    }
}

#[test]
fn event_that_a_repair_gave_up_is_no_duplicate_when_it_is_sent_again() {
    let mut node = Node::builder().settings(SMALL_SEGMENTS).start();
    node.put(TOPIC, json!({"partitions": 1, "dedup_window_ms": 3_600_000})).expect(201);
    publish_each(&node, "t", 0..EVENTS, 100);
    let (id, place) = sealed_and_open(&node)[0].clone();
    node.stop();
    flip(&place);
    log_command("repair --yes", &node.data_dir()).success();
    node.restart();
    let again = node.publish("t", &[sized(id, 100), sized(id + 1, 100)]);
    assert_eq!((&again[0]["offset"], &again[1]["offset"]), (&json!(EVENTS), &json!(id + 1)));
    node.delete(TOPIC).expect(204);
    wait_until("its directory to go", || !place.0.parent().unwrap().exists());
}

#[test]
fn truncated_indexes_snapshots_segments_and_manifests_are_mended_on_three_nodes() {
    let mut cluster = three_nodes();
    compact_metadata(&cluster[1]);
    let cases =
        [(".index .checkpoint manifest-a", ".checkpoint"), ("000000000001-0.log", ".log"), ("manifest", "manifest")];
    let mut log = log_of(&cluster[1], EVENTS - 1);
    cluster[1].stop();
    for (in_partition, in_metadata) in cases {
        in_partition.split(' ').for_each(|part| cut(&files(&log, part)));
        cut(&files(&cluster[1].data_dir().join("metadata"), in_metadata));
        assert_eq!(log_command("verify", &log).status.code(), Some(1));
        cluster[1].restart();
        assert_eq!(list(&cluster[1].get("/v1/topics").expect(200)["topics"]).len(), 2, "after {in_metadata}");
        wait_until("the files to be written anew", || {
            let is_cut = |file: &PathBuf| file.metadata().is_ok_and(|file| file.len() == 10);
            !["metadata", "partitions"]
                .iter()
                .flat_map(|it| files(&cluster[1].data_dir().join(it), ""))
                .any(|it| is_cut(&it))
        });
        wait_until("three replicas in step", || list(&first_partition(&cluster[1])["in_step"]).len() == 3);
        log = log_of(&cluster[1], 0);
        assert_whole(&mut cluster[1]);
    }
}

#[test]
fn lone_node_with_damaged_metadata_names_the_file_and_deletes_nothing() {
    let mut node = Node::builder().settings(SMALL_SEGMENTS).start();
    fill(&node);
    compact_metadata(&node);
    node.stop();
    let (metadata, partitions) = (node.data_dir().join("metadata"), node.data_dir().join("partitions"));
    let before = files(&partitions, "");
    for part in [".checkpoint", "manifest"] {
        cut(&files(&metadata, part));
        run(node.serve_command(), b"").assert_fails(1, &[part, "is damaged"]);
        assert_eq!(files(&partitions, ""), before);
    }
}

#[test]
fn repair_leaves_no_hole_in_the_metadata() {
    let mut node = Node::start();
    node.put("/v1/topics/marked-topic", json!({"partitions": 1})).expect(201);
    node.put(TOPIC, json!({"partitions": 1})).expect(201);
    node.stop();
    flip(&find_text(&node.data_dir().join("metadata"), "marked-topic").unwrap());
    let refused = log_command("repair --yes", &node.data_dir());
    refused.assert_fails(1, &["cannot be repaired"]);
    assert!(refused.stdout.contains("Restore a backup"), "{}", refused.stdout);
    run(node.serve_command(), b"").assert_fails(1, &["metadata", "is damaged"]);
}

#[test]
fn events_after_a_lost_last_write_do_not_take_offsets_that_a_cursor_has_passed() {
    let mut node = Node::builder().settings(SMALL_SEGMENTS).start();
    fill(&node);
    node.consume("t", "s", EVENTS as usize);
    node.kill();
    flip(&find(&node, EVENTS - 1).unwrap());
    node.restart();
    node.process().wait_for_log("incomplete last write");
    assert_eq!(node.publish("t", &[sized(77, 1)])[0]["offset"], EVENTS);
    assert_eq!(ids(&node.consume("t", "s", 1)), [77]);
}

#[test]
fn damaged_journal_of_a_killed_node_is_named_and_fences_until_its_loss_is_accepted() {
    let mut node = Node::start();
    node.put(TOPIC, json!({"partitions": 1})).expect(201);
    publish_each(&node, "t", 0..EVENTS, 100);
    node.kill();
    let journal = files(&node.data_dir(), ".journal").into_iter().find_map(|path| find_text_in(path, "marker-15-"));
    let place = journal.expect("a small event is in a journal");
    flip(&place);
    let verified = log_command("verify", &node.data_dir());
    assert!(verified.status.code() == Some(1) && verified.stdout.contains(&*place.0.to_string_lossy()));
    node.restart();
    wait_until("the fence", || first_partition(&node)["problem"].as_str().is_some_and(|it| it.contains(".journal")));
    node.stop();
    log_command("repair --yes", &node.data_dir()).success();
    node.restart();
    assert_eq!(ids(&stored(&node, "t", 0)), Vec::from_iter(0..15));
}
