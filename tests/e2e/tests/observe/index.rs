//! The trace index through restarts, damage, retention and moves. Its files are made tiny, so that there are many.

use std::fs;
use std::ops::Range;
use std::path::PathBuf;

use serde_json::{Value, json};
use weirline_e2e::{Http, Node, NodeBuilder, wait_for, wait_until};

use crate::{ids, metric, step, whole_trace};

const BATCH: usize = 100;

fn with_small_files() -> NodeBuilder {
    Node::builder().settings(&format!("[observability]\ntrace_file_entries = {BATCH}\ntrace_memory_bytes = 65536"))
}

fn with_topic(builder: NodeBuilder, topic: Value) -> Node {
    let node = builder.start();
    node.put("/v1/topics/orders", topic).expect(201);
    node
}

/// Each batch has one event of `flow`, named by the batch's number. Every other event is a flow of its own.
fn fill(node: &Http, batches: Range<usize>) {
    for batch in batches {
        let mut events: Vec<Value> = (1..BATCH).map(|at| step(&format!("lone-{batch}-{at}"), "lone")).collect();
        events.insert(batch % BATCH, step("flow", &batch.to_string()));
        node.publish("orders", &events);
    }
}

#[track_caller]
fn assert_found(node: &Http, batches: Range<usize>) {
    assert_eq!(ids(&whole_trace(node, "flow")), batches.map(|batch| batch.to_string()).collect::<Vec<_>>());
}

fn replica_directories(node: &Node) -> Vec<PathBuf> {
    let all = fs::read_dir(node.data_dir().join("partitions")).unwrap().map(|entry| entry.unwrap().path());
    all.filter(|path| !path.file_name().unwrap().to_str().unwrap().starts_with("1-")).collect()
}

fn index_files(node: &Node) -> Vec<PathBuf> {
    let all =
        replica_directories(node).into_iter().flat_map(fs::read_dir).flatten().flatten().map(|entry| entry.path());
    let mut files: Vec<PathBuf> = all.filter(|path| path.extension().is_some_and(|it| it == "trace")).collect();
    files.sort();
    files
}

/// Fills in such a way that each batch gets a file.
fn fill_files(node: &Node, batches: Range<usize>) {
    for batch in batches {
        fill(node, batch..batch + 1);
        wait_until("the entries to be written", || metric(node, "trace_index_memory_bytes") == 0.0);
    }
}

fn log_reads(node: &Node) -> f64 {
    metric(node, r#"log_reads_total{from="cache"}"#) + metric(node, r#"log_reads_total{from="disk"}"#)
}

#[test]
fn look_up_reads_one_batch_and_a_restart_rereads_nothing() {
    let mut node = with_topic(with_small_files(), json!({"partitions": 1}));
    fill_files(&node, 0..18);
    wait_until("two merges", || index_files(&node).len() == 4);
    node.kill();
    node.restart();
    assert_found(&node, 0..18);
    assert_eq!(metric(&node, "trace_rebuilt_events_total"), 0.0);
    let before = log_reads(&node);
    assert_eq!(ids(&whole_trace(&node, "lone-3-99")), ["lone"]);
    assert_eq!(ids(&whole_trace(&node, "absent")), [""; 0]);
    assert_eq!(log_reads(&node) - before, 1.0);

    node.delete("/v1/topics/orders").expect(204);
    wait_until("the replica's directory to go", || replica_directories(&node).is_empty());
}

#[test]
fn damaged_missing_misplaced_and_newer_files_are_rebuilt() {
    let mut node = with_topic(with_small_files(), json!({"partitions": 1}));
    fill_files(&node, 0..7);
    node.stop();
    let files = index_files(&node);
    let change = |file: &PathBuf, change: fn(&mut Vec<u8>)| {
        let mut bytes = fs::read(file).unwrap();
        change(&mut bytes);
        fs::write(file, bytes).unwrap();
    };
    change(&files[0], |bytes| bytes[4096..8000].fill(0));
    change(&files[1], |bytes| bytes[40] = 0);
    change(&files[2], |bytes| bytes.truncate(5000));
    change(&files[3], |bytes| bytes[12] = 2);
    fs::remove_file(&files[4]).unwrap();
    fs::copy(&files[6], &files[5]).unwrap();
    let beyond_the_log = files[6].with_file_name("000000000700-000000000800.trace");
    fs::copy(&files[6], &beyond_the_log).unwrap();
    node.restart();
    assert!(!beyond_the_log.exists());
    assert_found(&node, 0..7);
    assert_eq!(metric(&node, "trace_discarded_files_total"), 5.0);
    assert_eq!(metric(&node, "trace_rebuilt_events_total"), 600.0);
    node.process().wait_for_log("format version 2");
}

#[test]
fn index_that_cannot_be_written_refuses_no_event_and_keeps_to_its_memory() {
    let node = with_topic(with_small_files(), json!({"partitions": 1}));
    let directory = &replica_directories(&node)[0];
    let in_the_way: Vec<_> =
        (1..=50).map(|batches| directory.join(format!("{:012}-{:012}.trace", 0, batches * BATCH))).collect();
    in_the_way.iter().for_each(|path| fs::create_dir(path).unwrap());
    fill(&node, 0..50);
    assert_eq!(metric(&node, "trace_index_memory_bytes"), 4100.0 * 16.0);
    let trace = node.get("/v1/trace/flow").expect(200);
    assert_eq!((ids(&trace).len(), &trace["gaps"][0]["reason"]), (41, &json!("900 of its events are not indexed yet")));

    in_the_way.iter().for_each(|path| fs::remove_dir(path).unwrap());
    assert_found(&node, 0..50);
}

#[test]
fn retention_takes_the_index_files_with_the_events() {
    let builder = with_small_files().settings("[storage]\nsegment_bytes = 16384");
    let node = with_topic(builder, json!({"partitions": 1}));
    fill_files(&node, 0..3);
    node.put("/v1/topics/orders", json!({"retention_ms": 1})).expect(200);
    wait_until("the files to go", || index_files(&node).is_empty());
    node.put("/v1/topics/orders", json!({"retention_ms": null})).expect(200);
    fill(&node, 3..5);
    assert_found(&node, 3..5);
}

#[test]
fn replica_that_moves_to_another_node_is_traced_there() {
    let mut cluster = with_small_files().settings("[storage]\nsegment_bytes = 16384").start_cluster(3);
    let topic = cluster[1].put("/v1/topics/orders", json!({"partitions": 1, "replicas": 1})).expect(201);
    let first = topic["partition_states"][0]["replicas"][0].as_u64().unwrap() as u32;
    fill_files(&cluster[first], 0..4);
    cluster[1].post(&format!("/v1/cluster/nodes/{first}/drain"), json!({})).expect(200);
    wait_until("the old replica to go", || replica_directories(&cluster[first]).is_empty());
    cluster[first].stop();
    assert_found(&cluster[first % 3 + 1], 0..4);
}

#[test]
fn events_stored_while_the_index_was_off_are_found_once_it_is_on() {
    let mut node =
        with_topic(Node::builder().settings("[observability]\ntrace_index = false"), json!({"partitions": 1}));
    fill(&node, 0..2);
    let reason =
        wait_for("a gap", || node.get("/v1/trace/flow").expect(200)["gaps"][0]["reason"].as_str().map(str::to_owned));
    assert_eq!(reason, "observability.trace_index is off on node 1");
    node.stop();
    node.reconfigure(|_| Node::builder());
    node.restart();
    assert_found(&node, 0..2);
}

#[test]
fn flows_whose_hashes_collide_stay_apart() {
    let node = with_topic(Node::builder(), json!({"partitions": 1}));
    let flows = ["flow-5653", "flow-25075"];
    flows.iter().for_each(|flow| drop(node.publish("orders", &[step(flow, flow)])));
    for flow in flows {
        let before = log_reads(&node);
        assert_eq!(ids(&whole_trace(&node, flow)), [flow]);
        assert_eq!(log_reads(&node) - before, 2.0, "the two ids should share a hash");
    }
}
