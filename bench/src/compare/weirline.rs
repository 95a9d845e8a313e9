//! Weirline's trials. The load is `weirline bench`, so each figure is one that a user can get.

use std::process::Command;
use std::time::Duration;

use anyhow::Context;
use serde_json::{Value, json};

use super::node::{Node, TOPIC, number};
use super::process::Process;
use super::results::{Figures, Round, throughput};
use super::rig::Rig;
use super::{EVENT_BYTES, PARTITIONS, SMALL_EVENT_BYTES};

/// The workload that `weirline plan` is checked on. No other trial has this size or this fan-out.
const PLANNED_BYTES: u32 = 400;
const PLANNED_FAN_OUT: u32 = 2;

fn latencies(report: &Value) -> anyhow::Result<Figures> {
    ["p50_ms", "p99_ms", "p9999_ms"].into_iter().map(|name| Ok((name, number(report, name)?))).collect()
}

fn rates(report: &Value, cpu: Duration) -> anyhow::Result<Figures> {
    Ok(throughput(number(report, "events")?, number(report, "events_per_s")?, number(report, "size")? as u32, cpu))
}

/// Publishes with these flags of `weirline bench`.
pub(super) fn publish(rig: &Rig, partitions: u32, flags: &str) -> anyhow::Result<Figures> {
    let node = Node::start(rig, partitions)?;
    if !flags.contains("--warmup") {
        node.warm_up(flags)?;
    }
    let mut bench = node.start_bench(flags, rig.duration)?;
    // Making connections is not counted.
    bench.wait_until("it published", |bench| bench.has_said("publishing"))?;
    let before = node.process.cpu_time()?;
    let report = serde_json::from_str(&bench.finish()?)?;
    let mut figures = [rates(&report, node.process.cpu_time()? - before)?, latencies(&report)?].concat();
    figures.push(("memory_mib", node.process.peak_memory_mib()?));
    figures.push(("stored_bytes", node.total("stored_bytes")? / node.total("end_offset")?));
    Ok(figures)
}

/// Reads a backlog from the disk, with every event acked.
pub(super) fn consume(rig: &Rig, size: u32) -> anyhow::Result<Figures> {
    let node = Node::start(rig, PARTITIONS)?;
    let mut bench = node.start_bench(&format!("--scenario consume --size {size}"), rig.duration)?;
    bench.wait_until("it consumed", |bench| bench.has_said("consuming"))?;
    let before = node.process.cpu_time()?;
    let report = serde_json::from_str(&bench.finish()?)?;
    rates(&report, node.process.cpu_time()? - before)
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
    Ok([rates(&report, first + second)?, vec![("lesser_share", share)]].concat())
}

/// From the intended send time to the delivery.
pub(super) fn end_to_end(rig: &Rig, events_per_s: f64) -> anyhow::Result<Figures> {
    let node = Node::start(rig, PARTITIONS)?;
    node.warm_up("")?;
    let report = node.bench(&format!("--scenario end-to-end --rate {:.0}", events_per_s.max(1.0)), rig.duration)?;
    let events_per_s = number(&report, "events_per_s")?;
    let rates = vec![("mb_per_s", events_per_s * f64::from(EVENT_BYTES) / 1e6), ("events_per_s", events_per_s)];
    Ok([rates, latencies(&report)?].concat())
}

pub(super) fn catch_up(rig: &Rig) -> anyhow::Result<Figures> {
    let report = Node::start(rig, PARTITIONS)?.bench("--scenario catch-up", rig.duration)?;
    let rates =
        vec![("mb_per_s", number(&report, "mb_per_s")?), ("reader_mb_per_s", number(&report["consume"], "mb_per_s")?)];
    Ok([rates, latencies(&report)?].concat())
}

/// One partition on three nodes. The leader has the server's CPU; its followers share the client's.
pub(super) fn replicated(rig: &Rig) -> anyhow::Result<Figures> {
    let nodes = Node::start_three(rig)?;
    nodes[0].warm_up("")?;
    let place = nodes[0].total("leader")? as usize - 1;
    let (leader, follower) = (&nodes[place], &nodes[(place + 1) % nodes.len()]);
    for (index, node) in nodes.iter().enumerate() {
        node.process.move_to(if index == place { rig.server_cpu } else { rig.client_cpu })?;
    }
    let before = [leader.process.cpu_time()?, follower.process.cpu_time()?];
    let report = leader.bench("", rig.duration)?;
    let mut figures = rates(&report, leader.process.cpu_time()? - before[0])?;
    let follower_ms = (follower.process.cpu_time()? - before[1]).as_secs_f64() * 1e3;
    let megabytes = number(&report, "events")? * f64::from(EVENT_BYTES) / 1e6;
    figures.push(("follower_cpu_ms_per_mb", follower_ms / megabytes));
    anyhow::ensure!(nodes[0].total("leader")? as usize - 1 == place, "the leader changed");
    Ok(figures)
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

/// What `weirline plan --measured` reads, if the trials behind it have run.
pub(super) fn costs(figure: &dyn Fn(&str) -> Option<f64>) -> Option<Value> {
    let point = |trial: &str, size: u32| {
        let cpu_us = figure(&format!("{trial}.cpu_ms_per_mb"))? * f64::from(size) / 1e3;
        Some(json!({ "size": size, "cpu_us": cpu_us }))
    };
    let single = figure("one-partition.cpu_ms_per_mb");
    let factor = |name| Some(figure(name)? / single?);
    Some(json!({
        "version": 1,
        "publish": [point("small", SMALL_EVENT_BYTES)?, point("ingest", EVENT_BYTES)?],
        "consume": [point("consume-small", SMALL_EVENT_BYTES)?, point("consume", EVENT_BYTES)?],
        "leader_factor": factor("replicated.cpu_ms_per_mb"),
        "follower_factor": factor("replicated.follower_cpu_ms_per_mb"),
        "disk_mb_per_s": figure("disk.mb_per_s")?,
        "overhead_bytes": figure("ingest.stored_bytes")? - f64::from(EVENT_BYTES),
    }))
}

/// What `weirline plan` predicts for one core from this round's figures, and what a real run then reaches.
pub(super) fn planned(rig: &Rig, round: &Round) -> anyhow::Result<Figures> {
    let node = Node::start(rig, PARTITIONS)?;
    let path = node.scratch.path().join("costs.json");
    std::fs::write(&path, costs(&|name| round.get(name)).context("a trial before it failed")?.to_string())?;
    let workload =
        format!("--rate 1000 --size {PLANNED_BYTES} --fan-out {PLANNED_FAN_OUT} --replicas 1 --retention 1s");
    let mut command = Command::new(&rig.weirline);
    command.args(["plan", "--json", "--node-cores", "1", "--node-disks", "1", "--node-gbit", "1000", "--measured"]);
    let plan = Process::start(command.arg(path).args(workload.split(' ')), rig.client_cpu)?.finish()?;
    let plan: Value = serde_json::from_str(&plan)?;

    let flags = format!("--scenario fan-out --consumers {PLANNED_FAN_OUT} --size {PLANNED_BYTES}");
    node.warm_up(&format!("--size {PLANNED_BYTES}"))?;
    let before = node.process.cpu_time()?;
    let report = node.bench(&flags, rig.duration)?;
    let (cpu, fan_out) = (node.process.cpu_time()? - before, f64::from(PLANNED_FAN_OUT));
    Ok(vec![
        ("events_per_s", number(&report, "events_per_s")? / fan_out),
        ("predicted_events_per_s", number(&plan, "peak_rate")?),
        ("cpu_us", cpu.as_secs_f64() * 1e6 / (number(&report, "events")? / fan_out)),
        ("predicted_cpu_us", number(&plan, "cpu_us_per_event")?),
        ("stored_bytes", node.total("stored_bytes")? / node.total("end_offset")?),
        ("predicted_stored_bytes", number(&plan, "stored_bytes_per_event")?),
    ])
}
