//! A node that was killed should come back as fast, and as small, with a long log as with a short one.
//!
//! Recovery reads the open segment, so that is filled equally far at both sizes.
//! `WEIRLINE_RESTART_SMALL_MB` (2000) and `WEIRLINE_RESTART_LARGE_MB` (20000) set the sizes.

use std::fs;
use std::ops::Range;
use std::time::{Duration, Instant};

use serde_json::{Value, json};
use weirline_e2e::{DEADLINE, Node};

use crate::probe::{self, MIB, median};
use crate::{is_measuring, setting};

const TOPIC: &str = "/v1/topics/long";
const RESTARTS: usize = 7;
const OPEN_SEGMENT_BYTES: Range<u64> = (56 << 20)..(72 << 20);
const MEASURES: [&str; 4] = ["ready (ms)", "read (MiB)", "memory (MiB)", "peak memory (MiB)"];
/// The most that a measure may grow while the log grows tenfold.
const MOST_GROWTH: f64 = 1.5;

pub fn run() -> bool {
    let sizes_mb = [setting("WEIRLINE_RESTART_SMALL_MB", 2000, 1), setting("WEIRLINE_RESTART_LARGE_MB", 20_000, 2)];
    // The scrub would add its own reads to those of recovery.
    let mut node = Node::builder().settings("[storage]\nscrub_bytes_per_s = 0").start();
    node.put(TOPIC, json!({"partitions": 1})).expect(201);
    println!("restart: medians of {RESTARTS} kills\nlog (MB)\topen segment (MB)\t{}", MEASURES.join("\t"));
    let [small, large] = sizes_mb.map(|size_mb| {
        fill(&node, size_mb * 1_000_000);
        let runs: Vec<[f64; 4]> = (0..RESTARTS).map(|_| restart(&mut node)).collect();
        let levels: [f64; 4] = std::array::from_fn(|measure| median(runs.iter().map(|run| run[measure])));
        let cells = levels.map(|level| format!("{level:.0}")).join("\t");
        println!("{}\t{}\t{cells}", stored_bytes(&node) / 1_000_000, open_segment_bytes(&node) / 1_000_000);
        levels
    });
    let growth: [f64; 4] = std::array::from_fn(|measure| large[measure] / small[measure]);
    for (name, growth) in MEASURES.iter().zip(growth) {
        println!("restart: {name}, large / small: {growth:.2}");
    }
    growth.iter().all(|&growth| growth <= MOST_GROWTH)
}

fn state(node: &Node) -> Value {
    node.get(TOPIC).expect(200)["partition_states"][0].take()
}

fn stored_bytes(node: &Node) -> u64 {
    weirline_e2e::wait_for("the partition's leader", || state(node)["stored_bytes"].as_u64())
}

/// What is stored beyond the segments that have an index.
fn open_segment_bytes(node: &Node) -> u64 {
    let logs = fs::read_dir(node.data_dir().join("partitions")).unwrap().flatten();
    let files = logs.flat_map(|log| fs::read_dir(log.path()).unwrap().flatten()).map(|file| file.path());
    let indexes = files.filter(|path| path.extension().is_some_and(|extension| extension == "index"));
    let sealed_bytes: u64 = indexes.map(|index| fs::metadata(index.with_extension("log")).unwrap().len()).sum();
    stored_bytes(node).saturating_sub(sealed_bytes)
}

fn fill(node: &Node, bytes: u64) {
    let load = |flags: &str| {
        let arguments = format!("bench --topic long --size 65536 {flags}");
        node.cli(&arguments.split(' ').collect::<Vec<_>>(), b"").success();
    };
    while let left @ 1.. = bytes.saturating_sub(stored_bytes(node)) {
        load(&format!("--seconds {}", (left as f64 / 2e9).clamp(0.1, 5.0)));
    }
    while is_measuring() && !OPEN_SEGMENT_BYTES.contains(&open_segment_bytes(node)) {
        load("--seconds 0.1 --rate 1280");
    }
}

/// From the start of the process until its partition takes a publish.
fn restart(node: &mut Node) -> [f64; 4] {
    node.kill();
    // The kernel frees a dead process's rings and ports in the background, which is no part of recovery.
    std::thread::sleep(Duration::from_millis(500));
    let started = Instant::now();
    node.launch();
    let event = [weirline_e2e::event("probe", "probe")];
    while !node.try_publish("long", &event).is_ok_and(|answer| answer.status == 200) {
        assert!(started.elapsed() < DEADLINE, "the node did not come back:\n{}", node.log());
        std::thread::sleep(Duration::from_millis(2));
    }
    let (ready_ms, process) = (started.elapsed().as_secs_f64() * 1e3, node.process().id());
    let read_mib = probe::field(process, "io", "read_bytes:") / MIB;
    [ready_ms, read_mib, probe::resident_mib(process), probe::field(process, "status", "VmHWM:") / 1024.0]
}
