//! What a second backup costs, beside a first one of N events and of ten times as many.

use std::time::{Duration, Instant};

use anyhow::ensure;

use super::PARTITIONS;
use super::node::{Node, number};
use super::results::Figures;
use super::rig::Rig;

/// The events of the smaller first backup. As many are added before each second one.
const EVENTS: u32 = 20_000;

/// The load repeats its data, so a larger backup compresses better. Only the two second backups, which are of one size,
/// can be compared byte for byte.
pub(super) fn second(rig: &Rig, times: u32) -> anyhow::Result<Figures> {
    let node = Node::start(rig, PARTITIONS)?;
    let publish = |events: u32| {
        let before = node.total("end_offset")?;
        // The rate is one that a slow build keeps up with.
        node.bench(
            &format!("--rate {}", 2 * EVENTS),
            Duration::from_secs_f64(f64::from(events) / f64::from(2 * EVENTS)),
        )?;
        anyhow::Ok(node.total("end_offset")? - before)
    };
    let back_up = || {
        let (started, cpu) = (Instant::now(), node.process.cpu_time()?);
        let summary = node.run("backup backups/")?;
        let (seconds, cpu) = (started.elapsed().as_secs_f64(), node.process.cpu_time()? - cpu);
        ensure!(number(&summary, "events")? == node.total("end_offset")?, "the backup lacks events: {summary}");
        anyhow::Ok((number(&summary, "added_bytes")?, seconds, cpu.as_secs_f64()))
    };
    let (old, (first_bytes, first_seconds, _)) = (publish(times * EVENTS)?, back_up()?);
    let (new, (bytes, seconds, cpu_seconds)) = (publish(EVENTS)?, back_up()?);
    Ok(vec![
        ("first_events", old),
        ("first_us", first_seconds * 1e6 / old),
        ("share", bytes / first_bytes),
        ("bytes", bytes / new),
        ("us", seconds * 1e6 / new),
        ("cpu_us", cpu_seconds * 1e6 / new),
    ])
}
