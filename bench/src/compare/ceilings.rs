//! What the machine can do without a broker: the bare transport and the bare disk.

use std::time::Duration;

use weirline_io::QuicSettings;
use weirline_store::BLOCK_BYTES;

use super::results::Figures;
use super::rig::Rig;
use super::{EVENT_BYTES, MTU, PARTITIONS};
use crate::disk;
use crate::sink::Sink;

const WRITE_BYTES: usize = 1 << 20;

fn milliseconds(time: Duration) -> f64 {
    time.as_secs_f64() * 1e3
}

fn settings() -> QuicSettings {
    QuicSettings { mtu: MTU, ..QuicSettings::default() }
}

pub(super) fn sink(rig: &Rig) -> anyhow::Result<Figures> {
    let transfer = Sink::start(rig.server_cpu, settings())?.send(rig.client_cpu, rig.duration)?;
    let cpu_ms_per_mb = milliseconds(transfer.sink_cpu) * 1e6 / transfer.bytes as f64;
    Ok(vec![("mb_per_s", transfer.mb_per_s()), ("cpu_ms_per_mb", cpu_ms_per_mb)])
}

pub(super) fn round_trip(rig: &Rig) -> anyhow::Result<Figures> {
    let sink = Sink::start(rig.server_cpu, settings())?;
    Ok(vec![("p50_ms", milliseconds(sink.round_trip(rig.client_cpu, EVENT_BYTES as usize, rig.duration / 3)?))])
}

pub(super) fn disk(rig: &Rig) -> anyhow::Result<Figures> {
    Ok(vec![("mb_per_s", write(rig, PARTITIONS as usize, WRITE_BYTES, rig.duration)?.mb_per_s())])
}

pub(super) fn sync(rig: &Rig) -> anyhow::Result<Figures> {
    Ok(vec![("p50_ms", milliseconds(write(rig, 1, BLOCK_BYTES, rig.duration / 3)?.median))])
}

/// From the server's CPU, since the way of a completion differs from one to another.
fn write(rig: &Rig, files: usize, write_bytes: usize, duration: Duration) -> anyhow::Result<disk::Writes> {
    let scratch = rig.scratch()?;
    let work = || {
        weirline_io::pin_thread(&[rig.server_cpu])?;
        disk::write(scratch.path(), files, write_bytes, duration)
    };
    Ok(std::thread::scope(|scope| scope.spawn(work).join().expect("the writer does not panic"))?)
}
