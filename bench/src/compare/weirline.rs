//! Weirline's trials. The load is `weirline bench`, so each figure is one that a user can get.

use std::time::Duration;

use anyhow::{Context, ensure};
use serde_json::Value;

use super::node::{Node, TOPIC, number};
use super::process::Process;
use super::results::{Figures, throughput};
use super::rig::Rig;
use super::{EVENT_BYTES, PARTITIONS, SMALL_EVENT_BYTES};

/// The part of a given rate that a run must reach for its share of a core to count.
const KEPT_UP: f64 = 0.9;

/// What `weirline bench` said, and each node's processor time meanwhile.
pub(super) struct Run {
    report: Value,
    pub cpu: Vec<Duration>,
}

/// Loads the first node, and counts from when `bench` says `cue`. So making connections is not counted.
pub(super) fn run_measured(nodes: &[Node], flags: &str, cue: &str) -> anyhow::Result<Run> {
    let times = || nodes.iter().map(|node| node.process.cpu_time()).collect::<anyhow::Result<Vec<_>>>();
    let mut bench = nodes[0].start_bench(flags, nodes[0].rig.duration)?;
    bench.wait_until(&format!("it was {cue}"), |bench| bench.has_said(cue))?;
    let before = times()?;
    let report = serde_json::from_str(&bench.finish()?)?;
    Ok(Run { report, cpu: times()?.into_iter().zip(before).map(|(after, before)| after - before).collect() })
}

fn latencies(report: &Value) -> anyhow::Result<Figures> {
    ["p50_ms", "p99_ms", "p9999_ms"].into_iter().map(|name| Ok((name, number(report, name)?))).collect()
}

/// With consumers, the time runs until the last ack is durable. An event counts once, however many get it.
pub(super) fn figures_of(Run { report, cpu }: &Run) -> anyhow::Result<Figures> {
    let (events, seconds, size) =
        (number(&report["publish"], "events")?, number(report, "seconds")?, number(report, "size")?);
    let mut figures = [throughput(events, events / seconds, size as u32, cpu[0]), latencies(report)?].concat();
    // A node that fell behind the rate has done less work, and in larger batches.
    let has_kept_up = report["rate"].as_f64().is_none_or(|rate| events / seconds >= KEPT_UP * rate);
    figures.extend(has_kept_up.then_some(("cores", cpu[0].as_secs_f64() / seconds)));
    figures.push(("size", size));
    figures.extend(report["delivered_share"].as_f64().map(|share| ("delivered_share", share)));
    Ok(figures)
}

fn measure(node: Node, flags: &str) -> anyhow::Result<Figures> {
    let nodes = [node];
    let mut figures = figures_of(&run_measured(&nodes, flags, "publishing")?)?;
    let stored_bytes = nodes[0].total("stored_bytes")? / nodes[0].total("end_offset")?;
    let is_compressed = figures.iter().any(|&(name, size)| name == "size" && stored_bytes < size / 2.0);
    ensure!(!is_compressed || flags.contains("--events"), "{stored_bytes:.0} B are stored for an event of random data");
    figures.extend([("memory_mib", nodes[0].process.peak_memory_mib()?), ("stored_bytes", stored_bytes)]);
    Ok(figures)
}

/// Publishes with these flags of `weirline bench`.
pub(super) fn publish(rig: &Rig, partitions: u32, flags: &str) -> anyhow::Result<Figures> {
    let node = Node::start(rig, partitions)?;
    node.warm_up(flags)?;
    measure(node, flags)
}

/// Ingest of small events, with this `storage.id_index_events_per_s` or the default.
pub(super) fn indexing(rig: &Rig, events_per_s: Option<u32>) -> anyhow::Result<Figures> {
    let table = events_per_s.map(|rate| format!("[storage]\nid_index_events_per_s = {rate}")).unwrap_or_default();
    let (node, flags) = (Node::start_with(rig, &table)?, format!("--size {}", super::SMALL_EVENT_BYTES));
    node.warm_up(&flags)?;
    measure(node, &flags)
}

pub(super) fn connections(rig: &Rig, count: u32) -> anyhow::Result<Figures> {
    // The default limit is just the larger count, and the client asks for routes on a connection of its own.
    let node = Node::start_with(rig, &format!("[quic]\nconnections = {}", 10_000.max(count + 100)))?;
    // Each connection needs a few round trips under load to learn its delay and its window.
    measure(node, &format!("--producers {count} --warmup {}", rig.duration.as_secs_f64()))
}

/// Publishes the events of the given file.
pub(super) fn events(rig: &Rig, compression: &str) -> anyhow::Result<Figures> {
    let node = Node::start(rig, PARTITIONS)?;
    std::os::unix::fs::symlink(
        rig.events.as_ref().context("no file was given")?,
        node.scratch.path().join("events.jsonl"),
    )?;
    let flags = format!("--events events.jsonl --compression {compression}");
    node.warm_up(&flags)?;
    measure(node, &flags)
}

/// What stays on the disk, once a clean stop has emptied the journal, of events that each had a commit to themselves.
pub(super) fn lone_events(rig: &Rig) -> anyhow::Result<Figures> {
    let node = Node::start(rig, PARTITIONS)?;
    node.bench(&format!("--size {SMALL_EVENT_BYTES} --rate 1000 --in-flight 1"), rig.duration * 2)?;
    let node = node.restart()?;
    Ok(vec![("stored_bytes", node.total("stored_bytes")? / node.total("end_offset")?)])
}

/// Reads a backlog from the disk, with every event acked.
pub(super) fn consume(rig: &Rig, size: u32) -> anyhow::Result<Figures> {
    let flags = format!("--scenario consume --size {size}");
    figures_of(&run_measured(&[Node::start(rig, PARTITIONS)?], &flags, "consuming")?)
}

/// How the work of delivering one subscription's backlog is shared between two cores.
pub(super) fn two_cores(rig: &Rig) -> anyhow::Result<Figures> {
    let node = Node::start_with_two_cores(rig, PARTITIONS)?;
    let times = || anyhow::Ok([node.process.thread_time("core-0")?, node.process.thread_time("core-1")?]);
    let mut bench = node.start_bench("--scenario consume", rig.duration)?;
    bench.wait_until("it consumed", |bench| bench.has_said("consuming"))?;
    let before = times()?;
    let report = serde_json::from_str(&bench.finish()?)?;
    let after = times()?;
    let [first, second] = [0, 1].map(|core| after[core] - before[core]);
    let share = first.min(second).div_duration_f64(first + second);
    Ok([figures_of(&Run { report, cpu: vec![first + second] })?, vec![("lesser_share", share)]].concat())
}

/// Publishes to a consumer that acks every event, unless the flags name another scenario.
pub(super) fn end_to_end(rig: &Rig, flags: &str) -> anyhow::Result<Figures> {
    publish(
        rig,
        PARTITIONS,
        &if flags.contains("--scenario") { flags.into() } else { format!("--scenario e2e {flags}") },
    )
}

/// Latency runs from the intended send time to the delivery.
pub(super) fn paced(rig: &Rig, size: u32, events_per_s: f64) -> anyhow::Result<Figures> {
    let node = Node::start(rig, PARTITIONS)?;
    let flags = format!("--scenario e2e --size {size} --rate {:.0}", events_per_s.max(1.0));
    node.warm_up(&flags)?;
    figures_of(&run_measured(&[node], &flags, "publishing")?)
}

pub(super) fn catch_up(rig: &Rig) -> anyhow::Result<Figures> {
    let report = Node::start(rig, PARTITIONS)?.bench("--scenario catch-up", rig.duration)?;
    let rates =
        vec![("mb_per_s", number(&report, "mb_per_s")?), ("reader_mb_per_s", number(&report["consume"], "mb_per_s")?)];
    Ok([rates, latencies(&report)?].concat())
}

/// The peak memory behind a consumer that has stopped reading, at a tenth of the backlog and at all of it.
pub(super) fn memory(rig: &Rig) -> anyhow::Result<Figures> {
    let node = Node::start(rig, PARTITIONS)?;
    node.run(&format!("subscription create {TOPIC} stalled"))?;
    let mut consume = node.command(&format!("consume {TOPIC} --subscription stalled"));
    let _stalled = Process::start_unread(&mut consume, rig.client_cpu)?;
    let mut stored_mb = 0.0;
    let mut peak_at = |goal_mb: f64| {
        while stored_mb < goal_mb {
            stored_mb += number(&node.bench("", rig.duration / 3)?, "events")? * f64::from(EVENT_BYTES) / 1e6;
        }
        anyhow::Ok((stored_mb, node.process.peak_memory_mib()?))
    };
    let (early, late) = (peak_at(f64::from(rig.backlog_mb) / 10.0)?, peak_at(rig.backlog_mb.into())?);
    Ok(vec![
        ("early_backlog_mb", early.0),
        ("early_memory_mib", early.1),
        ("backlog_mb", late.0),
        ("memory_mib", late.1),
    ])
}
