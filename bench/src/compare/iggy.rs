//! Apache Iggy 0.8 with an fsync before each answer, under its own load generator.
//!
//! Its client has one request in flight on a connection, so its rate comes from several producers and large batches.

use std::path::Path;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, ensure};
use serde_json::Value;
use tempfile::TempDir;

use super::node::number;
use super::process::Process;
use super::results::{Figures, throughput};
use super::rig::{Rig, certificate, free_address};
use super::{EVENT_BYTES, PARTITIONS, SMALL_EVENT_BYTES};

/// Its generator runs for a volume and not for a time. These rates turn the one into the other.
const EXPECTED_BYTES_PER_S: f64 = 400e6;
const EXPECTED_SINGLES_PER_S: f64 = 2_000.0;
/// A shard writes and syncs one batch at a time, so larger ones may be faster. Eight of the large ones are what Weirline's
/// producer has in flight.
pub(super) const BATCH_BYTES: u32 = 1_024_000;
pub(super) const LARGE_BATCH_BYTES: u32 = 4 * BATCH_BYTES;
/// For latency: the time of a batch's first event stands for all of them.
const PACED_BATCH_EVENTS: u32 = 250;

const SETTINGS: [(&str, &str); 18] = [
    ("IGGY_SYSTEM_PARTITION_ENFORCE_FSYNC", "true"),
    ("IGGY_SYSTEM_PARTITION_MESSAGES_REQUIRED_TO_SAVE", "1"),
    ("IGGY_SYSTEM_SEGMENT_CACHE_INDEXES", "all"),
    ("IGGY_SYSTEM_LOGGING_FILE_ENABLED", "false"),
    ("IGGY_SYSTEM_LOGGING_LEVEL", "warn"),
    ("IGGY_HTTP_ENABLED", "false"),
    ("IGGY_WEBSOCKET_ENABLED", "false"),
    ("IGGY_TCP_SOCKET_OVERRIDE_DEFAULTS", "true"),
    ("IGGY_TCP_SOCKET_NODELAY", "true"),
    ("IGGY_TCP_SOCKET_RECV_BUFFER_SIZE", "4 MiB"),
    ("IGGY_TCP_SOCKET_SEND_BUFFER_SIZE", "4 MiB"),
    ("IGGY_TCP_TLS_SELF_SIGNED", "false"),
    ("IGGY_QUIC_INITIAL_MTU", "1452 B"),
    ("IGGY_QUIC_SEND_WINDOW", "16 MiB"),
    ("IGGY_QUIC_RECEIVE_WINDOW", "16 MiB"),
    ("IGGY_QUIC_SOCKET_OVERRIDE_DEFAULTS", "true"),
    ("IGGY_QUIC_SOCKET_RECV_BUFFER_SIZE", "4 MiB"),
    ("IGGY_QUIC_SOCKET_SEND_BUFFER_SIZE", "4 MiB"),
];

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Transport {
    Quic,
    Tls,
    /// TCP without encryption.
    Plain,
}

struct Server<'a> {
    /// Declared before its directory, so that it ends first.
    process: Process,
    scratch: TempDir,
    /// The generator's words for reaching this server.
    transport: String,
    programs: &'a Path,
    rig: &'a Rig,
}

/// One side's part of a run.
struct Side {
    events: f64,
    /// Over the time of the slowest actor. The generator's own total adds up rates that did not hold at once.
    events_per_s: f64,
    /// The measured time of all actors together.
    actor_seconds: f64,
    summary: Value,
    cpu: Duration,
}

impl Side {
    fn rates(&self, size: u32) -> Figures {
        throughput(self.events, self.events_per_s, size, self.cpu)
    }

    fn latencies(&self) -> anyhow::Result<Figures> {
        let of = |name| number(&self.summary, name);
        Ok(vec![("p50_ms", of("average_p50_latency_ms")?), ("p99_ms", of("average_p99_latency_ms")?)])
    }
}

impl<'a> Server<'a> {
    fn start(rig: &'a Rig, transport: Transport) -> anyhow::Result<Server<'a>> {
        let programs = rig.iggy.as_deref().context("no Iggy was given")?;
        let (scratch, address) = (rig.scratch()?, free_address()?.to_string());
        let (certificate, key) = certificate(scratch.path())?;
        let mut command = Command::new(programs.join("iggy-server"));
        command.current_dir(scratch.path()).arg("--with-default-root-credentials").envs(SETTINGS);
        command.env("IGGY_SYSTEM_SHARDING_CPU_ALLOCATION", format!("{}..{}", rig.server_cpu, rig.server_cpu + 1));
        command.env("IGGY_TCP_ADDRESS", &address).env("IGGY_QUIC_ADDRESS", &address);
        command.env("IGGY_TCP_TLS_ENABLED", (transport == Transport::Tls).to_string());
        command.env("IGGY_TCP_TLS_CERT_FILE", certificate).env("IGGY_TCP_TLS_KEY_FILE", key);
        let mut process = Process::start(&mut command, rig.server_cpu)?;
        process.wait_until("it listened", |_| std::net::TcpStream::connect(&address).is_ok())?;
        let transport = match transport {
            Transport::Quic => format!("quic --server-address {address}"),
            Transport::Tls => format!("tcp --server-address {address} --nodelay --tls"),
            Transport::Plain => format!("tcp --server-address {address} --nodelay"),
        };
        Ok(Server { process, scratch, transport, programs, rig })
    }

    /// Moves about `events` in batches of `batch_events`, and gives the figures of the `producers` or the `consumers`.
    fn bench(&self, size: u32, batch_events: u32, events: f64, words: &str, side: &str) -> anyhow::Result<Side> {
        let output = tempfile::tempdir_in(self.scratch.path())?;
        let shape = format!("-m {size} -P {batch_events} -T {:.0}B", events * f64::from(size));
        let mut command = Command::new(self.programs.join("iggy-bench"));
        command.args(format!("{shape} {words} {} output -o", self.transport).split(' ')).arg(output.path());
        let mut bench = Process::start(&mut command, self.rig.client_cpu)?;
        // Logging in hashes a password, which is not counted.
        bench.wait_until("it began", |bench| bench.has_said(", using "))?;
        let before = self.process.cpu_time()?;
        bench.wait_until("it was done", |bench| bench.has_said("All actors joined"))?;
        let cpu = self.process.cpu_time()? - before;
        let report = || {
            let run = std::fs::read_dir(output.path()).ok()?.next()?.ok()?;
            serde_json::from_slice::<Value>(&std::fs::read(run.path().join("report.json")).ok()?).ok()
        };
        bench.wait_until("it wrote its report", |_| report().is_some())?;
        let report = report().context("its report has gone")?;
        let groups = report["group_metrics"].as_array().into_iter().flatten();
        let summary = groups.map(|group| &group["summary"]).find(|summary| summary["kind"] == side);
        let summary = summary.with_context(|| format!("its report has no {side}"))?.clone();
        let actors = report["individual_metrics"].as_array().into_iter().flatten().map(|actor| &actor["summary"]);
        let (mut events, mut longest, mut actor_seconds) = (0.0, 0.0, 0.0);
        for actor in actors.filter(|actor| actor["actor_kind"].as_str() == side.strip_suffix('s')) {
            events += number(actor, "total_messages")?;
            let seconds = number(actor, "total_time_secs")?;
            (longest, actor_seconds) = (seconds.max(longest), actor_seconds + seconds);
        }
        ensure!(events > 0.0, "its {side} moved nothing");
        Ok(Side { events, events_per_s: events / longest, actor_seconds, summary, cpu })
    }

    fn publish(&self, size: u32, batch_bytes: u32) -> anyhow::Result<Side> {
        // As for Weirline, so that it has touched its memory and opened its files.
        let words = format!("-w {}ms pinned-producer -p {PARTITIONS}", self.rig.duration.as_millis() / 4);
        self.bench(size, batch_bytes / size, self.volume(size, batch_bytes), &words, "producers")
    }

    /// Events for about the time of a trial, in whole batches for every producer.
    fn volume(&self, size: u32, batch_bytes: u32) -> f64 {
        let bytes = EXPECTED_BYTES_PER_S * self.rig.duration.as_secs_f64();
        (bytes / f64::from(batch_bytes * PARTITIONS)).ceil() * f64::from(batch_bytes / size * PARTITIONS)
    }
}

/// Publishes, and reads it back by offset: from the page cache, with no ack at all.
pub(super) fn publish_and_consume(rig: &Rig, transport: Transport, batch_bytes: u32) -> anyhow::Result<Figures> {
    let server = Server::start(rig, transport)?;
    let published = server.publish(EVENT_BYTES, batch_bytes)?;
    let words = format!("pinned-consumer -c {PARTITIONS}");
    let read = server.bench(EVENT_BYTES, batch_bytes / EVENT_BYTES, published.events, &words, "consumers")?;
    let consumed = read.events_per_s * f64::from(EVENT_BYTES) / 1e6;
    Ok([published.rates(EVENT_BYTES), vec![("consume_mb_per_s", consumed)]].concat())
}

pub(super) fn small(rig: &Rig, transport: Transport, batch_bytes: u32) -> anyhow::Result<Figures> {
    Ok(Server::start(rig, transport)?.publish(SMALL_EVENT_BYTES, batch_bytes)?.rates(SMALL_EVENT_BYTES))
}

/// Producers that each send one event and wait for its answer.
pub(super) fn singles(rig: &Rig, transport: Transport, producers: u32) -> anyhow::Result<Figures> {
    let events = EXPECTED_SINGLES_PER_S * rig.duration.as_secs_f64();
    // Each starts its clock when its own warm-up ends, so that must outlast the logins of all the others.
    let words = format!("-w 4s balanced-producer -p {producers} -a {PARTITIONS}");
    let side = Server::start(rig, transport)?.bench(EVENT_BYTES, 1, events, &words, "producers")?;
    Ok([vec![("events_per_s", side.events / side.actor_seconds * f64::from(producers))], side.latencies()?].concat())
}

/// Publishes while a consumer for each partition polls by offset, which stores no ack.
pub(super) fn flat_out(rig: &Rig, transport: Transport, batch_bytes: u32) -> anyhow::Result<Figures> {
    let server = Server::start(rig, transport)?;
    let words = format!("pinned-producer-and-consumer -p {PARTITIONS} -c {PARTITIONS}");
    let events = server.volume(EVENT_BYTES, batch_bytes);
    let side = server.bench(EVENT_BYTES, batch_bytes / EVENT_BYTES, events, &words, "consumers")?;
    Ok([side.rates(EVENT_BYTES), side.latencies()?].concat())
}

/// From a batch's actual send time to its delivery.
pub(super) fn paced(rig: &Rig, transport: Transport, events_per_s: f64) -> anyhow::Result<Figures> {
    // It divides the limit among producers and consumers alike.
    let bytes_per_s = 2.0 * events_per_s * f64::from(EVENT_BYTES);
    let words = format!("-r {bytes_per_s:.0}B pinned-producer-and-consumer -p {PARTITIONS} -c {PARTITIONS} -R 4");
    let events = events_per_s * rig.duration.as_secs_f64();
    let side = Server::start(rig, transport)?.bench(EVENT_BYTES, PACED_BATCH_EVENTS, events, &words, "consumers")?;
    Ok([side.rates(EVENT_BYTES), side.latencies()?, vec![("rate", events_per_s)]].concat())
}
