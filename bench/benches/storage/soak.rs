//! A node that takes, delivers and deletes events at a steady rate should use as much at the end as near the start.
//!
//! One topic is bounded by age and one by size. Each has a producer and a consumer, which are replaced six times.
//! `WEIRLINE_SOAK_SECONDS` (1800) and `WEIRLINE_SOAK_MB_PER_S` (4) set the length and the rate.
//! The run ends at once if the node's files outgrow what retention should keep several times over.

use std::time::{Duration, Instant};

use serde_json::json;
use weirline_e2e::{DEADLINE, Node, Process, wait_for};

use crate::probe::{self, MIB, median};
use crate::setting;

const EVENT_BYTES: u64 = 16 << 10;
const PARTS: u64 = 6;
const TOPICS: [&str; 2] = ["by-age", "by-size"];
const MEASURES: [&str; 3] = ["memory (MiB)", "descriptors", "disk (MiB)"];
/// The most that a measure may grow from the second part to the last. The first is the time to fill up.
const MOST_GROWTH: f64 = 1.15;

pub fn run() -> bool {
    let part_seconds = (setting("WEIRLINE_SOAK_SECONDS", 1800, PARTS) / PARTS).max(1);
    let rate = (setting("WEIRLINE_SOAK_MB_PER_S", 4, 1) * 1_000_000 / EVENT_BYTES / 2).max(1);
    let mut node = Node::start();
    let limit_seconds = (part_seconds / 5).max(1);
    node.put("/v1/topics/by-age", json!({"partitions": 4, "retention_ms": limit_seconds * 1000})).expect(201);
    let limit_bytes = (limit_seconds * rate * EVENT_BYTES).max(16 << 20);
    node.put("/v1/topics/by-size", json!({"partitions": 4, "retention_bytes": limit_bytes})).expect(201);
    let most_disk_bytes = 8 * limit_bytes + (256 << 20);

    println!("soak: the median, and the most, in each {part_seconds} s\npart\tevents so far\t{}", MEASURES.join("\t"));
    let (mut medians, mut failures) = (Vec::new(), 0);
    for part in 1..=PARTS {
        let (samples, failed) = run_part(&mut node, part_seconds, rate, most_disk_bytes);
        failures += failed;
        let column = |measure: usize| samples.iter().map(move |sample| sample[measure]);
        let levels: [f64; 3] = std::array::from_fn(|measure| median(column(measure)));
        let cell = |measure: usize| format!("{:.0}, {:.0}", levels[measure], column(measure).fold(0.0, f64::max));
        println!("{part}\t{}\t{}\t{}\t{}", events_so_far(&node), cell(0), cell(1), cell(2));
        medians.push(levels);
    }
    let growth: [f64; 3] = std::array::from_fn(|measure| medians[medians.len() - 1][measure] / medians[1][measure]);
    for (name, growth) in MEASURES.iter().zip(growth) {
        println!("soak: {name}, last part / second part: {growth:.2}");
    }
    println!("soak: {failures} loads failed");
    failures == 0 && growth.iter().all(|&growth| growth <= MOST_GROWTH)
}

/// The samples, and how many loads failed. One that fails is started again, so that the levels are still those of work.
fn run_part(node: &mut Node, seconds: u64, rate: u64, most_disk_bytes: u64) -> (Vec<[f64; 3]>, u64) {
    let (process, started) = (node.process().id(), Instant::now());
    let mut loads: [Option<Process>; 2] = [None, None];
    let (mut samples, mut failures) = (Vec::new(), 0);
    loop {
        let seconds_left = seconds.saturating_sub(started.elapsed().as_secs());
        for (topic, place) in TOPICS.iter().zip(&mut loads) {
            if let Some(ended) = place.take_if(|load| load.status().is_some()).map(|mut load| load.finish())
                && !ended.status.success()
            {
                eprintln!("soak: the load on {topic} failed: {}", ended.stderr.lines().last().unwrap_or_default());
                failures += 1;
            }
            if place.is_none() && seconds_left > 0 {
                *place = start_load(node, topic, seconds_left, rate);
            }
        }
        if seconds_left == 0 && loads.iter().all(Option::is_none) {
            return (samples, failures);
        }
        assert!(started.elapsed() < Duration::from_secs(seconds) + 2 * DEADLINE, "a load does not end");
        std::thread::sleep(Duration::from_secs(1));
        let disk_bytes = probe::disk_bytes(&node.data_dir());
        assert!(disk_bytes <= most_disk_bytes, "retention has not kept up: the node holds {disk_bytes} bytes");
        samples.push([probe::resident_mib(process), probe::descriptors(process), disk_bytes as f64 / MIB]);
    }
}

/// `None` while the subscription of a failed load cannot be deleted: it would hold events back from retention.
fn start_load(node: &Node, topic: &str, seconds: u64, rate: u64) -> Option<Process> {
    let path = format!("/v1/topics/{topic}/subscriptions");
    for left in node.get(&path).json()["subscriptions"].as_array()? {
        (node.delete(&format!("{path}/{}", left["name"].as_str()?)).status == 204).then_some(())?;
    }
    let load = format!(
        "bench --scenario end-to-end --keyed --topic {topic} --size {EVENT_BYTES} --rate {rate} --seconds {seconds}"
    );
    Some(Process::start(node.command(&load.split(' ').collect::<Vec<_>>())))
}

fn events_so_far(node: &Node) -> u64 {
    let of_topic = |topic| {
        let view = node.get(&format!("/v1/topics/{topic}")).json();
        view["partition_states"].as_array()?.iter().map(|state| state["end_offset"].as_u64()).sum::<Option<u64>>()
    };
    wait_for("the end offsets", || TOPICS.into_iter().map(of_topic).sum())
}
