//! Every trial, in the order in which a round runs them. Those that are compared run close together.

use anyhow::Context;

use super::iggy::Transport::{Plain, Quic, Tls};
use super::results::{Figures, Round};
use super::rig::Rig;
use super::{EVENT_BYTES, PARTITIONS, SMALL_EVENT_BYTES, ceilings, http, iggy, nats, weirline};

const SINGLE_PRODUCERS: u32 = 64;

pub(super) struct Trial {
    pub name: &'static str,
    pub title: &'static str,
    /// It is long and steady, so only the first round runs it.
    pub once: bool,
    /// It is given what the round has measured so far.
    pub run: Run,
}

type Run = fn(&Rig, &Round) -> anyhow::Result<Figures>;

impl Trial {
    pub fn can_run(&self, rig: &Rig) -> bool {
        (!self.name.contains("iggy") || rig.iggy.is_some()) && (self.name != "nats" || rig.nats.is_some())
    }
}

const fn trial(name: &'static str, title: &'static str, run: Run) -> Trial {
    Trial { name, title, once: false, run }
}

fn half_of(round: &Round, trials: &[&str]) -> anyhow::Result<f64> {
    let peaks = trials.iter().filter_map(|trial| round.get(&format!("{trial}.events_per_s")));
    Ok(peaks.reduce(f64::max).context("the trial that gives its rate failed")? / 2.0)
}

/// A rate that both can hold.
fn shared_rate(round: &Round) -> anyhow::Result<f64> {
    Ok(half_of(round, &["iggy-quic", "iggy-tls"])?.min(half_of(round, &["ingest"])?))
}

pub(super) const TRIALS: &[Trial] = &[
    trial("sink", "Bare QUIC sink", |rig, _| ceilings::sink(rig)),
    trial("disk", "Bare disk, synced writes", |rig, _| ceilings::disk(rig)),
    trial("ingest", "Ingest", |rig, _| weirline::publish(rig, PARTITIONS, "")),
    trial("iggy-quic", "Iggy ingest, QUIC", |rig, _| iggy::publish_and_consume(rig, Quic)),
    trial("iggy-tls", "Iggy ingest, TCP with TLS", |rig, _| iggy::publish_and_consume(rig, Tls)),
    trial("iggy-plain", "Iggy ingest, plain TCP", |rig, _| iggy::publish_and_consume(rig, Plain)),
    trial("consume", "Consume", |rig, _| weirline::consume(rig, EVENT_BYTES)),
    trial("two-cores", "Consume, two cores", |rig, _| weirline::two_cores(rig)),
    trial("nats", "NATS ingest, not synced", |rig, _| nats::run(rig)),
    trial("partitions", "Ingest, 256 partitions, keyed", |rig, _| weirline::publish(rig, 256, "--keyed")),
    trial("connections", "Ingest, 1,000 connections", |rig, _| {
        // Each connection needs a few round trips under load to learn its delay and its window.
        weirline::publish(rig, PARTITIONS, &format!("--producers 1000 --warmup {}", rig.duration.as_secs_f64()))
    }),
    trial("catch-up", "Ingest beside a cold reader", |rig, _| weirline::catch_up(rig)),
    trial("http", "Ingest, HTTPS batches", |rig, _| http::publish(rig)),
    trial("small", "Ingest, 128 B", |rig, _| {
        weirline::publish(rig, PARTITIONS, &format!("--size {SMALL_EVENT_BYTES}"))
    }),
    trial("iggy-quic-small", "Iggy ingest, 128 B, QUIC", |rig, _| iggy::small(rig, Quic)),
    trial("iggy-tls-small", "Iggy ingest, 128 B, TLS", |rig, _| iggy::small(rig, Tls)),
    trial("consume-small", "Consume, 128 B", |rig, _| weirline::consume(rig, SMALL_EVENT_BYTES)),
    trial("singles", "64 producers, one in flight each", |rig, _| {
        weirline::publish(rig, PARTITIONS, &format!("--producers {SINGLE_PRODUCERS} --in-flight 1"))
    }),
    trial("iggy-quic-singles", "Iggy, 64 producers, QUIC", |rig, _| iggy::singles(rig, Quic, SINGLE_PRODUCERS)),
    trial("iggy-tls-singles", "Iggy, 64 producers, TLS", |rig, _| iggy::singles(rig, Tls, SINGLE_PRODUCERS)),
    trial("round-trip", "Bare QUIC round trip", |rig, _| ceilings::round_trip(rig)),
    trial("sync", "Bare synced write, 4 KiB", |rig, _| ceilings::sync(rig)),
    trial("single", "One event in flight", |rig, _| weirline::publish(rig, PARTITIONS, "--in-flight 1")),
    trial("paced", "End to end, half of own peak", |rig, round| {
        weirline::end_to_end(rig, half_of(round, &["ingest"])?)
    }),
    trial("paced-as-iggy", "End to end, at Iggy's rate", |rig, round| weirline::end_to_end(rig, shared_rate(round)?)),
    trial("iggy-quic-paced", "Iggy end to end, QUIC", |rig, round| iggy::end_to_end(rig, Quic, shared_rate(round)?)),
    trial("iggy-tls-paced", "Iggy end to end, TLS", |rig, round| iggy::end_to_end(rig, Tls, shared_rate(round)?)),
    trial("one-partition", "Ingest, 1 partition", |rig, _| weirline::publish(rig, 1, "")),
    trial("replicated", "Ingest, 1 partition, 3 replicas", |rig, _| weirline::replicated(rig)),
    trial("planned", "The planned workload", weirline::planned),
    Trial { once: true, ..trial("memory", "Stalled consumer", |rig, _| weirline::memory(rig)) },
];
