//! The costs that `weirline plan` is fed with, and what it predicts from a round's own costs for workloads that it was not
//! given. No other trial has their size, their fan-out or their rate.

use std::process::Command;

use anyhow::Context;
use serde_json::{Value, json};

use super::node::number;
use super::process::Process;
use super::results::{Figures, Round};
use super::rig::Rig;
use super::{EVENT_BYTES, SMALL_EVENT_BYTES, cluster, weirline};

const PLANNED_BYTES: u32 = 400;
const PLANNED_FAN_OUT: u32 = 2;
const PLANNED_LIGHT_RATE: f64 = 3_000.0;

/// The trials that the costs come from.
pub(super) const INPUTS: &[&str] = &[
    "disk",
    "ingest",
    "consume",
    "small",
    "consume-small",
    "single",
    "light-1k",
    "light-10k",
    "replicated-light",
    "paced-10",
    "one-partition",
    "replicated",
];

/// What `weirline plan --measured` reads, if all the trials behind it have run.
pub(super) fn costs(figure: &dyn Fn(&str) -> Option<f64>) -> Option<Value> {
    let of = |trial: &str, name: &str| figure(&format!("{trial}.{name}"));
    let point = |trial, size: u32| Some(json!({ "size": size, "cpu_us": of(trial, "cpu_us")? }));
    let paced = |trial, size: u32, cores| {
        Some(json!({ "rate": of(trial, "events_per_s")?, "size": size, "cores": of(trial, cores)? }))
    };
    let (lone, leader) = (of("one-partition", "cpu_us")?, of("replicated", "cpu_us")?);
    Some(json!({
        "version": 1,
        "publish": [point("small", SMALL_EVENT_BYTES)?, point("ingest", EVENT_BYTES)?],
        "consume": [point("consume-small", SMALL_EVENT_BYTES)?, point("consume", EVENT_BYTES)?],
        "paced": [
            paced("light-1k", SMALL_EVENT_BYTES, "cores")?,
            paced("light-10k", SMALL_EVENT_BYTES, "cores")?,
            paced("paced-10", EVENT_BYTES, "cores")?,
        ],
        "batch_cpu_us": of("single", "cpu_us")?,
        "commit_factor": of("replicated-light", "cluster_cores")? / of("light-1k", "cores")?,
        "leader_factor": leader / lone,
        "follower_factor": (of("replicated", "cluster_cpu_us")? - leader) / 2.0 / lone,
        "disk_mb_per_s": of("disk", "mb_per_s")?,
        "overhead_bytes": of("ingest", "stored_bytes")? - f64::from(EVENT_BYTES),
    }))
}

/// For nodes of one core and one disk.
fn predict(rig: &Rig, round: &Round, workload: &str) -> anyhow::Result<Value> {
    let scratch = rig.scratch()?;
    let path = scratch.path().join("costs.json");
    std::fs::write(&path, costs(&|name| round.get(name)).context("a trial before it failed")?.to_string())?;
    let words = format!("plan --json --node-cores 1 --node-disks 1 --node-gbit 1000 --retention 1s {workload}");
    let mut command = Command::new(&rig.weirline);
    let plan = Process::start(command.args(words.split(' ')).arg("--measured").arg(path), rig.client_cpu)?.finish()?;
    Ok(serde_json::from_str(&plan)?)
}

pub(super) fn flat_out(rig: &Rig, round: &Round) -> anyhow::Result<Figures> {
    let plan =
        predict(rig, round, &format!("--rate 1000 --size {PLANNED_BYTES} --fan-out {PLANNED_FAN_OUT} --replicas 1"))?;
    let flags = format!("--scenario fan-out --consumers {PLANNED_FAN_OUT} --size {PLANNED_BYTES}");
    let predicted = vec![
        ("predicted_events_per_s", number(&plan, "peak_rate")?),
        ("predicted_cpu_us", number(&plan, "cpu_us_per_event")?),
        ("predicted_stored_bytes", number(&plan, "stored_bytes_per_event")?),
    ];
    Ok([weirline::end_to_end(rig, &flags)?, predicted].concat())
}

pub(super) fn light(rig: &Rig, round: &Round) -> anyhow::Result<Figures> {
    let plan = predict(rig, round, &format!("--rate {PLANNED_LIGHT_RATE} --size {PLANNED_BYTES} --replicas 1"))?;
    let predicted = vec![("predicted_cores", number(&plan, "busy_cores")?)];
    Ok([weirline::paced(rig, PLANNED_BYTES, PLANNED_LIGHT_RATE)?, predicted].concat())
}

pub(super) fn replicated(rig: &Rig, round: &Round) -> anyhow::Result<Figures> {
    let plan = predict(rig, round, &format!("--rate 1000 --size {PLANNED_BYTES} --replicas 3"))?;
    let predicted = vec![("predicted_cpu_us", number(&plan, "cpu_us_per_event")?)];
    Ok([cluster::measure(rig, &format!("--scenario end-to-end --size {PLANNED_BYTES}"))?, predicted].concat())
}

/// It is told only the events' size and how well they compress.
pub(super) fn events(rig: &Rig, round: &Round) -> anyhow::Result<Figures> {
    let figure = |name| round.get(name).context("a trial before it failed");
    let (size, ratio) = (figure("events.size")?, figure("events.stored_bytes")? / figure("events-lz4.stored_bytes")?);
    let workload = format!("--rate 1000 --size {size} --compression-ratio {} --fan-out 0 --replicas 1", ratio.max(1.0));
    Ok(vec![("predicted_cpu_us", number(&predict(rig, round, &workload)?, "cpu_us_per_event")?)])
}
