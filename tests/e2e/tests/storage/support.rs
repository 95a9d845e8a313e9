//! Short forms for the topic `t` and its subscription `s`, and ways to harm a node's files.

use std::fs::{self, File};
use std::ops::Range;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};

use serde_json::{Value, json};
use weirline_e2e::{Finished, Http, Node, event, run, wait_for, weirline};

pub const TOPIC: &str = "/v1/topics/t";
pub const SUBSCRIPTION: &str = "/v1/topics/t/subscriptions/s";
/// Without a journal, each event is in its segment at once, in a block of its own.
pub const SMALL_SEGMENTS: &str = "[storage]\nsegment_bytes = 65536\njournal_bytes = 0";

/// Event `id`, with a key that is easy to find in a file, and `bytes` of data.
pub fn sized(id: u64, bytes: usize) -> Value {
    let mut event = event(id, &format!("marker-{id}-"));
    event["data"] = "x".repeat(bytes).into();
    event
}

/// Publishes each event in a write of its own.
#[track_caller]
pub fn publish_each(node: &Http, topic: &str, ids: Range<u64>, bytes: usize) {
    for id in ids {
        node.publish(topic, &[sized(id, bytes)]);
    }
}

pub fn ids(items: &[Value]) -> Vec<u64> {
    items.iter().map(|item| item["event"]["id"].as_str().unwrap().parse().unwrap()).collect()
}

pub fn list(value: &Value) -> &[Value] {
    value.as_array().unwrap()
}

/// Every event of a partition with its offset. It waits for the partition to be readable.
#[track_caller]
pub fn stored(node: &Http, topic: &str, partition: u32) -> Vec<Value> {
    let (mut events, mut offset) = (Vec::new(), json!(0));
    loop {
        let path = format!("/v1/topics/{topic}/partitions/{partition}/events?offset={offset}&max=10000");
        let page = wait_for("a readable partition", || Some(node.get(&path)).filter(|it| it.status != 503)).expect(200);
        if list(&page["events"]).is_empty() {
            return events;
        }
        events.extend_from_slice(list(&page["events"]));
        offset = page["next_offset"].clone();
    }
}

pub fn first_partition(node: &Http) -> Value {
    node.get(TOPIC).expect(200)["partition_states"][0].take()
}

/// The start and end offsets of the first partition.
#[track_caller]
pub fn bounds(node: &Http) -> (u64, u64) {
    wait_for("the partition's leader", || {
        let state = first_partition(node);
        state["start_offset"].as_u64().zip(state["end_offset"].as_u64())
    })
}

/// A pull that brought deliveries or gaps.
#[track_caller]
pub fn pull(node: &Http, subscription: &str, max: u32) -> Value {
    wait_for("deliveries", || {
        let answer =
            node.post(&format!("{subscription}/pull"), json!({"subscriber": "a", "max": max, "wait_ms": 1000}));
        let answer = Some(answer).filter(|answer| answer.status != 503)?.expect(200);
        let is_some = |field: &str| answer[field].as_array().is_some_and(|items| !items.is_empty());
        (is_some("deliveries") || is_some("gaps")).then_some(answer)
    })
}

/// Acks or nacks deliveries, and gives their statuses.
#[track_caller]
pub fn settle(node: &Http, subscription: &str, verb: &str, deliveries: &[Value]) -> Vec<String> {
    let ids: Vec<_> = deliveries.iter().map(|delivery| &delivery["delivery_id"]).collect();
    let answer = node.post(&format!("{subscription}/{verb}"), json!({"delivery_ids": ids})).expect(200);
    list(&answer["results"]).iter().map(|result| result["status"].as_str().unwrap().to_owned()).collect()
}

pub fn metric(node: &Http, name: &str) -> u64 {
    let text = node.get("/metrics").text();
    let values = text.lines().filter(|line| line.starts_with(name));
    values.map(|line| line.rsplit(' ').next().unwrap().parse::<u64>().unwrap()).sum()
}

/// The files below `directory` whose name holds `part`, sorted.
pub fn files(directory: &Path, part: &str) -> Vec<PathBuf> {
    let below = fs::read_dir(directory).into_iter().flatten().flatten().flat_map(|entry| match entry.path() {
        path if path.is_dir() => files(&path, part),
        path => Vec::from_iter(entry.file_name().to_string_lossy().contains(part).then_some(path)),
    });
    let mut found: Vec<_> = below.collect();
    found.sort();
    found
}

pub fn disk_bytes(directory: &Path) -> u64 {
    files(directory, "").iter().flat_map(fs::metadata).map(|file| file.blocks() * 512).sum()
}

/// The directory of the log that holds event `id`.
#[track_caller]
pub fn log_of(node: &Node, id: u64) -> PathBuf {
    wait_for("the event to be on disk", || find(node, id)).0.parent().unwrap().to_owned()
}

/// The segment and the byte where event `id` is, if it is there and whole.
pub fn find(node: &Node, id: u64) -> Option<(PathBuf, u64)> {
    find_text(&node.data_dir().join("partitions"), &format!("marker-{id}-"))
}

pub fn find_text(directory: &Path, text: &str) -> Option<(PathBuf, u64)> {
    files(directory, ".log").into_iter().find_map(|path| find_text_in(path, text))
}

pub fn find_text_in(path: PathBuf, text: &str) -> Option<(PathBuf, u64)> {
    // Text keeps its length when every other byte becomes a space, and searching text is fast in any build.
    let content: Vec<u8> = fs::read(&path).ok()?.into_iter().map(|it| if it < 128 { it } else { b' ' }).collect();
    Some((path, String::from_utf8(content).unwrap().find(text)? as u64))
}

pub fn flip((path, at): &(PathBuf, u64)) {
    let (file, mut byte) = (File::options().read(true).write(true).open(path).unwrap(), [0]);
    file.read_exact_at(&mut byte, *at).unwrap();
    file.write_all_at(&[byte[0] ^ 1], *at).and_then(|()| file.sync_all()).unwrap();
}

/// Cuts each of these files to a few bytes. There must be some.
#[track_caller]
pub fn cut(paths: &[PathBuf]) {
    assert!(!paths.is_empty(), "there is no such file");
    paths.iter().for_each(|path| File::options().write(true).open(path).unwrap().set_len(10).unwrap());
}

pub fn log_command(action: &str, directory: &Path) -> Finished {
    let mut command = weirline(&["log"]);
    command.args(action.split(' ')).arg(directory);
    run(command, b"")
}
