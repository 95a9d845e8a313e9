//! Every trial, in the order in which a round runs them. Those that are compared run close together.

use anyhow::Context;

use super::iggy::Transport::{Plain, Quic, Tls};
use super::iggy::{BATCH_BYTES, LARGE_BATCH_BYTES};
use super::results::{Figures, Round};
use super::rig::Rig;
use super::{
    EVENT_BYTES, PARTITIONS, SMALL_EVENT_BYTES, ceilings, clients, cluster, growth, http, iggy, kafka, links, nats,
    plan, schedules, tiering, weirline, wildcards,
};

const SINGLE_PRODUCERS: u32 = 64;

pub(super) struct Trial {
    pub name: &'static str,
    pub title: &'static str,
    pub subject: Subject,
    /// It is long and steady, so only the first round runs it.
    pub once: bool,
    /// The trials whose figures it reads.
    pub after: &'static [&'static str],
    /// It is given what the round has measured so far.
    pub run: Run,
}

type Run = fn(&Rig, &Round) -> anyhow::Result<Figures>;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Subject {
    Machine,
    Iggy,
    Nats,
    /// The SDKs and the Kafka clients, against the first build alone.
    Clients,
    /// Each build of Weirline whose `bench` or `plan` has these flags.
    Weirline(&'static [&'static str]),
}

impl Trial {
    pub fn can_run(&self, rig: &Rig) -> bool {
        let mut earlier = TRIALS.iter().filter(|trial| self.after.contains(&trial.name));
        earlier.all(|trial| trial.can_run(rig))
            && match self.subject {
                Subject::Machine => true,
                Subject::Iggy => rig.iggy.is_some(),
                Subject::Nats => rig.nats.is_some(),
                Subject::Clients => rig.clients.is_some(),
                Subject::Weirline(flags) => {
                    flags.iter().all(|&flag| rig.has_flag(flag) && (flag != EVENTS || rig.events.is_some()))
                }
            }
    }

    const fn once(self) -> Trial {
        Trial { once: true, ..self }
    }

    const fn after(self, after: &'static [&'static str]) -> Trial {
        Trial { after, ..self }
    }

    const fn with(self, flags: &'static [&'static str]) -> Trial {
        Trial { subject: Subject::Weirline(flags), ..self }
    }
}

const EVENTS: &str = "--events";
/// It came with the costs that `plan` is given here.
const RATIO: &str = "--compression-ratio";
/// It came with backups to a directory.
const TIERING: &str = "--local-retention";

const fn ours(name: &'static str, title: &'static str, run: Run) -> Trial {
    Trial { name, title, subject: Subject::Weirline(&[]), once: false, after: &[], run }
}

const fn bare(name: &'static str, title: &'static str, run: Run) -> Trial {
    Trial { subject: Subject::Machine, ..ours(name, title, run) }
}

const fn of_iggy(name: &'static str, title: &'static str, run: Run) -> Trial {
    Trial { subject: Subject::Iggy, ..ours(name, title, run) }
}

const fn of_client(name: &'static str, title: &'static str, run: Run) -> Trial {
    Trial { subject: Subject::Clients, ..ours(name, title, run) }
}

/// The trials that fill these rows, with those that they read.
pub(super) fn needed(is_wanted: impl Fn(&str) -> bool) -> Vec<&'static Trial> {
    let mut needed: Vec<&Trial> = Vec::new();
    for trial in TRIALS.iter().rev() {
        if is_wanted(trial.name) || needed.iter().any(|later| later.after.contains(&trial.name)) {
            needed.insert(0, trial);
        }
    }
    needed
}

fn peak(round: &Round, trial: &str) -> anyhow::Result<f64> {
    round.get(&format!("{trial}.events_per_s")).context("the trial that gives its rate failed")
}

/// A rate that both can hold.
fn shared_rate(round: &Round) -> anyhow::Result<f64> {
    Ok(peak(round, "iggy-tls-both")?.min(peak(round, "both")?) / 2.0)
}

#[rustfmt::skip]
pub(super) const TRIALS: &[Trial] = &[
    bare("sink", "Bare QUIC sink", |rig, _| ceilings::sink(rig)),
    bare("disk", "Bare disk, synced writes", |rig, _| ceilings::disk(rig)),
    ours("ingest", "Ingest", |rig, _| weirline::publish(rig, PARTITIONS, "")),
    ours("ingest-default-mtu", "Ingest, default MTU", |rig, _| weirline::publish(&rig.at_default_mtu(), PARTITIONS, "")),
    of_iggy("iggy-quic", "Iggy ingest, QUIC", |rig, _| iggy::publish_and_consume(rig, Quic, BATCH_BYTES)),
    of_iggy("iggy-tls", "Iggy ingest, TCP with TLS", |rig, _| iggy::publish_and_consume(rig, Tls, BATCH_BYTES)),
    of_iggy("iggy-tls-large", "Iggy ingest, TLS, batches of 4 MB", |rig, _| {
        iggy::publish_and_consume(rig, Tls, LARGE_BATCH_BYTES)
    }),
    of_iggy("iggy-plain", "Iggy ingest, plain TCP", |rig, _| iggy::publish_and_consume(rig, Plain, BATCH_BYTES)),
    ours("consume", "Consume", |rig, _| weirline::consume(rig, EVENT_BYTES)),
    ours("consume-default-mtu", "Consume, default MTU", |rig, _| weirline::consume(&rig.at_default_mtu(), EVENT_BYTES)),
    ours("link", "A link on loopback", |rig, _| links::near(rig, 0.2)),
    ours("link-10n", "The same with ten times the backlog", |rig, _| links::near(rig, 2.0)),
    ours("link-far", "A link with 50 ms of delay", |rig, _| links::far(rig)),
    ours("few-topics", "One subscription over 20 topics", |rig, _| wildcards::consume(rig, 20)),
    ours("many-topics", "The same backlog in 200 topics", |rig, _| wildcards::consume(rig, 200)),
    ours("unchecked", "JSON events, no schema", |rig, _| growth::check(rig, 0)),
    ours("checked", "The same, with a schema", |rig, _| growth::check(rig, 1)),
    ours("many-schemas", "The same, among 100 schemas", |rig, _| growth::check(rig, 100)),
    ours("small-growth", "From 4 partitions to 8, in use", |rig, _| growth::grow(rig, 4)),
    ours("large-growth", "From 40 partitions to 80, in use", |rig, _| growth::grow(rig, 40)),
    ours("few-timers", "Schedule, release and consume", |rig, _| schedules::release(rig, 1)),
    ours("many-timers", "The same with 10 times the events", |rig, _| schedules::release(rig, 10)),
    ours("held-1m", "Releases beside 1 million that wait", |rig, _| schedules::hold(rig, 10)).once(),
    ours("held-10m", "Releases beside 10 million that wait", |rig, _| schedules::hold(rig, 100)).once(),
    ours("ids-never", "Small events, no id indexed", |rig, _| weirline::indexing(rig, Some(0))),
    ours("ids-default", "Small events, ids indexed by default", |rig, _| weirline::indexing(rig, None)),
    ours("ids-always", "Small events, every id indexed", |rig, _| weirline::indexing(rig, Some(u32::MAX))),
    ours("two-cores", "Consume, two cores", |rig, _| weirline::two_cores(rig)).once(),
    Trial { subject: Subject::Nats, ..ours("nats", "NATS ingest, not synced", |rig, _| nats::run(rig)).once() },
    ours("partitions", "Ingest, 256 partitions, keyed", |rig, _| weirline::publish(rig, 256, "--keyed")),
    ours("many-partitions", "Ingest, 4,096 partitions, keyed", |rig, _| weirline::publish(rig, 4096, "--keyed")),
    ours("connections", "Ingest, 1,000 connections", |rig, _| weirline::connections(rig, 1_000)),
    ours("catch-up", "Ingest beside a cold reader", |rig, _| weirline::catch_up(rig)).once(),
    ours("http", "Ingest, HTTPS batches", |rig, _| http::publish(rig)).once(),
    of_client("kafka-produce", "Kafka produce, librdkafka", |rig, _| kafka::run(rig, "produce")),
    of_client("kafka-fetch", "Kafka fetch, librdkafka", |rig, _| kafka::run(rig, "fetch")),
    of_client("kafka-connections", "Kafka, 1,000 connections", |rig, _| kafka::run(rig, "connections")).once(),
    of_client("python", "Python SDK", |rig, _| clients::python(rig, clients::SDK)),
    of_client("confluent-kafka", "Python, confluent-kafka", |rig, _| clients::python(rig, "confluent-kafka")),
    of_client("node", "TypeScript SDK", |rig, _| clients::node_js(rig, clients::SDK)),
    of_client("kafkajs", "Node.js, kafkajs", |rig, _| clients::node_js(rig, "kafkajs")),
    ours("small", "Ingest, 128 B", |rig, _| weirline::publish(rig, PARTITIONS, &format!("--size {SMALL_EVENT_BYTES}"))),
    of_iggy("iggy-quic-small", "Iggy ingest, 128 B, QUIC", |rig, _| iggy::small(rig, Quic, BATCH_BYTES)),
    of_iggy("iggy-tls-small", "Iggy ingest, 128 B, TLS", |rig, _| iggy::small(rig, Tls, BATCH_BYTES)),
    of_iggy("iggy-tls-large-small", "Iggy ingest, 128 B, TLS, batches of 4 MB", |rig, _| {
        iggy::small(rig, Tls, LARGE_BATCH_BYTES)
    }),
    ours("consume-small", "Consume, 128 B", |rig, _| weirline::consume(rig, SMALL_EVENT_BYTES)),
    ours("events", "The file's events, uncompressed", |rig, _| weirline::events(rig, "none")).with(&[EVENTS]),
    ours("events-lz4", "The file's events, lz4", |rig, _| weirline::events(rig, "lz4")).with(&[EVENTS]),
    ours("events-zstd", "The file's events, zstd", |rig, _| weirline::events(rig, "zstd")).with(&[EVENTS]),
    ours("tiered-read", "Reading the log, then the archive", |rig, _| tiering::read(rig, 2)).with(&[EVENTS]).once(),
    ours("tiered-read-10n", "The same, ten times as much", |rig, _| tiering::read(rig, 20)).with(&[EVENTS]).once(),
    ours("tiered-ingest", "Ingest while archiving", |rig, _| tiering::ingest(rig, 2)).with(&[EVENTS]).once(),
    ours("tiered-ingest-10n", "The same, ten times as long", |rig, _| tiering::ingest(rig, 20)).with(&[EVENTS]).once(),
    ours("tiered-size", "The file's events in the archive", |rig, _| tiering::size(rig, 1)).with(&[EVENTS]).once(),
    ours("tiered-size-10n", "The same, ten times over", |rig, _| tiering::size(rig, 10)).with(&[EVENTS]).once(),
    ours("singles", "64 producers, one in flight each", |rig, _| {
        weirline::publish(rig, PARTITIONS, &format!("--producers {SINGLE_PRODUCERS} --in-flight 1"))
    }),
    of_iggy("iggy-quic-singles", "Iggy, 64 producers, QUIC", |rig, _| iggy::singles(rig, Quic, SINGLE_PRODUCERS)).once(),
    of_iggy("iggy-tls-singles", "Iggy, 64 producers, TLS", |rig, _| iggy::singles(rig, Tls, SINGLE_PRODUCERS)).once(),
    bare("round-trip", "Bare QUIC round trip", |rig, _| ceilings::round_trip(rig)),
    bare("sync", "Bare synced write, 4 KiB", |rig, _| ceilings::sync(rig)),
    ours("single", "One event in flight", |rig, _| weirline::publish(rig, PARTITIONS, "--in-flight 1")),
    ours("light-1k", "End to end, 1,000 a second, 128 B", |rig, _| weirline::paced(rig, SMALL_EVENT_BYTES, 1e3)),
    ours("light-10k", "End to end, 10,000 a second, 128 B", |rig, _| weirline::paced(rig, SMALL_EVENT_BYTES, 1e4)),
    ours("replicated-light", "End to end, 1,000 a second, 128 B, 3 replicas", |rig, _| {
        cluster::measure(rig, &format!("--scenario end-to-end --size {SMALL_EVENT_BYTES} --rate 1000"))
    }),
    ours("both", "End to end, flat out", |rig, _| weirline::end_to_end(rig, "")),
    ours("replicated-both", "End to end, flat out, 1 partition, 3 replicas", |rig, _| {
        cluster::measure(rig, "--scenario end-to-end")
    }),
    of_iggy("iggy-tls-both", "Iggy end to end, flat out, TLS", |rig, _| iggy::flat_out(rig, Tls, BATCH_BYTES)),
    of_iggy("iggy-tls-large-both", "Iggy end to end, flat out, TLS, batches of 4 MB", |rig, _| {
        iggy::flat_out(rig, Tls, LARGE_BATCH_BYTES)
    }),
    ours("paced-10", "End to end, 10% of that peak", |rig, round| {
        weirline::paced(rig, EVENT_BYTES, 0.1 * peak(round, "both")?)
    }).after(&["both"]),
    ours("paced-70", "End to end, 70% of that peak", |rig, round| {
        weirline::paced(rig, EVENT_BYTES, 0.7 * peak(round, "both")?)
    }).after(&["both"]),
    of_iggy("iggy-tls-paced", "Iggy end to end, half of the lower peak, TLS", |rig, round| {
        iggy::paced(rig, Tls, shared_rate(round)?)
    }).after(&["both", "iggy-tls-both"]),
    ours("paced-as-iggy", "End to end, at that rate", |rig, round| {
        weirline::paced(rig, EVENT_BYTES, round.get("iggy-tls-paced.rate").context("Iggy's trial failed")?)
    }).after(&["iggy-tls-paced"]),
    ours("one-partition", "Ingest, 1 partition", |rig, _| weirline::publish(rig, 1, "")),
    ours("replicated", "Ingest, 1 partition, 3 replicas", |rig, _| cluster::measure(rig, "")),
    ours("planned", "The planned workload", plan::flat_out).with(&[RATIO]).after(plan::INPUTS),
    ours("planned-light", "The planned workload, 3,000 a second", plan::light).with(&[RATIO]).after(plan::INPUTS),
    ours("planned-replicated", "The planned workload, 3 replicas", plan::replicated).with(&[RATIO]).after(plan::INPUTS),
    ours("planned-events", "The plan for the file's events", plan::events).with(&[RATIO, EVENTS])
        .after(&["planned", "events", "events-lz4"]),
    ours("backup", "A second backup, after N events", |rig, _| super::backup::second(rig, 1)).with(&[TIERING]),
    ours("backup-large", "A second backup, after 10 N events", |rig, _| super::backup::second(rig, 10)).with(&[TIERING]),
    ours("compaction", "Overwriting N keys", |rig, _| super::compaction::overwrite(rig, 1)).with(&[TIERING]),
    ours("compaction-large", "Overwriting 10 N keys", |rig, _| super::compaction::overwrite(rig, 10)).with(&[TIERING]),
    ours("lone-events", "Events of 128 B, one at a time", |rig, _| weirline::lone_events(rig)).once(),
    ours("many-connections", "Ingest, 10,000 connections", |rig, _| weirline::connections(rig, 10_000)).once(),
    ours("memory", "Stalled consumer", |rig, _| weirline::memory(rig)).once(),
];

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_trial_brings_those_that_it_reads_which_run_before_it() {
        for (place, trial) in TRIALS.iter().enumerate() {
            assert!(trial.after.iter().all(|name| TRIALS[..place].iter().any(|it| it.name == *name && !it.once)));
        }
        let names = Vec::from_iter(needed(|name| name == "paced-as-iggy").iter().map(|trial| trial.name));
        assert_eq!(names, ["both", "iggy-tls-both", "iggy-tls-paced", "paced-as-iggy"]);
    }
}
