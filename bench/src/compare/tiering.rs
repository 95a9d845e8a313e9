//! The trials of tiering, with the file's events and an archive on the same disk as the log.
//!
//! The node has one CPU, so its threads that compress take their time from its core.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use futures_util::StreamExt;
use tempfile::TempDir;
use weirline_client::{Client, ClientOptions, ConsumerOptions};

use super::node::{Node, TOPIC, number};
use super::results::Figures;
use super::rig::Rig;

const LOAD: &str = "--events events.jsonl";
const PATIENCE: Duration = Duration::from_secs(120);
const PREFETCH_EVENTS: u32 = 16_384;
const PREFETCH_BYTES: u32 = 8 << 20;

fn start(rig: &Rig) -> anyhow::Result<(TempDir, Node<'_>)> {
    let archive = rig.scratch()?;
    let node =
        Node::start_with(rig, &format!("[archive]\nurl = \"file://{}\"", archive.path().canonicalize()?.display()))?;
    std::os::unix::fs::symlink(
        rig.events.as_ref().context("no file was given")?,
        node.scratch.path().join("events.jsonl"),
    )?;
    Ok((archive, node))
}

fn switch_on(node: &Node) -> anyhow::Result<()> {
    node.run(&format!("topic update {TOPIC} --local-retention 0")).map(drop)
}

/// Until no event is on the disk.
fn await_archived(node: &Node) -> anyhow::Result<Duration> {
    let (started, end) = (Instant::now(), node.total("end_offset")?);
    while node.total("local_start_offset")? < end {
        ensure!(started.elapsed() < PATIENCE, "the events did not leave the disk");
        std::thread::sleep(Duration::from_millis(100));
    }
    Ok(started.elapsed())
}

/// The log bypasses the page cache, and the archive does not.
fn evict(path: &Path) -> anyhow::Result<()> {
    if path.is_dir() {
        return path.read_dir()?.try_for_each(|entry| evict(&entry?.path()));
    }
    let file = File::open(path)?;
    // SAFETY: the descriptor is open, and the call takes no pointer.
    let failure = unsafe { libc::posix_fadvise(file.as_raw_fd(), 0, 0, libc::POSIX_FADV_DONTNEED) };
    ensure!(failure == 0, "cannot drop {} from the page cache", path.display());
    Ok(())
}

/// Consumes and acks the whole topic, and gives the events a second.
fn read_all(node: &Node, subscription: &str) -> anyhow::Result<f64> {
    node.run(&format!("subscription create {TOPIC} {subscription} --start earliest"))?;
    let (events, server) = (node.total("end_offset")?, format!("http://{}", node.http));
    node.rig.as_client(|| {
        tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
            let client = Client::connect(ClientOptions::new(server)).await?;
            let options = ConsumerOptions {
                prefetch_events: PREFETCH_EVENTS,
                prefetch_bytes: PREFETCH_BYTES,
                ..Default::default()
            };
            let (started, mut consumer) = (Instant::now(), client.consumer(TOPIC, subscription, options).await?);
            let reading = async {
                for _ in 0..events as u64 {
                    let delivery = consumer.next().await.context("the consumer has ended")??;
                    drop(consumer.ack(delivery.id()));
                }
                consumer.flush().await?;
                anyhow::Ok(())
            };
            tokio::time::timeout(PATIENCE, reading).await.context("not every event came")??;
            anyhow::Ok(events / started.elapsed().as_secs_f64())
        })
    })
}

/// Reads one backlog, of so many tenths of a trial's time, from the log and then from the archive, each after a restart.
pub(super) fn read(rig: &Rig, tenths: u32) -> anyhow::Result<Figures> {
    let (archive, node) = start(rig)?;
    node.bench(LOAD, rig.duration * tenths / 10)?;
    let node = node.restart()?;
    let (log_mb, local) = (node.total("stored_bytes")? / 1e6, read_all(&node, "local")?);
    switch_on(&node)?;
    await_archived(&node)?;
    let node = node.restart()?;
    evict(archive.path())?;
    Ok(vec![("log_mb", log_mb), ("local_events_per_s", local), ("events_per_s", read_all(&node, "archived")?)])
}

/// Publishes flat out without tiering, then with it at half of that rate, and then with it flat out.
pub(super) fn ingest(rig: &Rig, tenths: u32) -> anyhow::Result<Figures> {
    let ((_archive, node), duration) = (start(rig)?, rig.duration * tenths / 10);
    let rate = |flags: &str, duration: Duration| {
        let report = node.bench(&format!("{LOAD} --compression none {flags}"), duration)?;
        anyhow::Ok(number(&report["publish"], "events")? / number(&report, "seconds")?)
    };
    rate("", rig.duration / 4)?;
    let peak = rate("", rig.duration / 2)?;
    // That leaves a backlog, so the node is archiving from the first event on.
    switch_on(&node)?;
    let paced = rate(&format!("--rate {:.0}", (peak / 2.0).max(1.0)), duration)?;
    let catch_up = await_archived(&node)?;
    Ok(vec![
        ("peak_events_per_s", peak),
        ("offered_events_per_s", peak / 2.0),
        ("events_per_s", paced),
        ("catch_up_s", catch_up.as_secs_f64()),
        ("flat_out_events_per_s", rate("", duration.min(rig.duration))?),
    ])
}

/// The size in the archive of the file's events, published so many times with the default compression.
pub(super) fn size(rig: &Rig, times: u32) -> anyhow::Result<Figures> {
    let (_archive, node) = start(rig)?;
    switch_on(&node)?;
    for _ in 0..times {
        node.run(&format!("publish {TOPIC} events.jsonl"))?;
    }
    await_archived(&node)?;
    let file_bytes = node.scratch.path().join("events.jsonl").metadata()?.len() as f64 * f64::from(times);
    Ok(vec![("file_bytes", file_bytes), ("archived_bytes", node.total("archived_bytes")?)])
}
