//! The targets: which figure is divided by which, and what the ratio should be.

use self::Base::{Baseline, Largest, Number, Smallest, Sum};
use self::Target::{AtLeast, AtMost, Shown, Within};
use super::results::{Results, Round, Spread};

pub(super) struct Row {
    /// What `--rows` calls it. Several rows may share a name.
    pub name: &'static str,
    pub title: &'static str,
    figure: &'static str,
    base: Base,
    pub target: Target,
}

/// What a figure is divided by.
enum Base {
    Largest(&'static [&'static str]),
    Smallest(&'static [&'static str]),
    Sum(&'static [&'static str]),
    Number(f64),
    /// The same figure of the build that is compared with.
    Baseline,
}

#[derive(Clone, Copy)]
pub(super) enum Target {
    AtLeast(f64),
    AtMost(f64),
    /// No further than this from 1.
    Within(f64),
    /// It explains another row, and has no target of its own.
    Shown,
}

impl Target {
    pub fn is_met(self, ratio: f64) -> Option<bool> {
        match self {
            AtLeast(least) => Some(ratio >= least),
            AtMost(most) => Some(ratio <= most),
            Within(error) => Some((ratio - 1.0).abs() <= error),
            Shown => None,
        }
    }
}

impl std::fmt::Display for Target {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            AtLeast(least) => write!(f, "≥ {least}"),
            AtMost(most) => write!(f, "≤ {most}"),
            Within(error) => write!(f, "1 ± {error}"),
            Shown => Ok(()),
        }
    }
}

impl Row {
    fn bases(&self) -> &'static [&'static str] {
        match self.base {
            Largest(names) | Smallest(names) | Sum(names) => names,
            Number(_) | Baseline => &[],
        }
    }

    /// `None` unless the round has every figure, so that a peer's failed trial cannot flatter the ratio.
    fn ratio(&self, round: &Round, baseline: Option<&Round>) -> Option<f64> {
        let values = self.bases().iter().map(|name| round.get(name)).collect::<Option<Vec<_>>>()?.into_iter();
        let base = match self.base {
            Largest(_) => values.reduce(f64::max)?,
            Smallest(_) => values.reduce(f64::min)?,
            Sum(_) => values.sum(),
            Number(number) => number,
            Baseline => baseline?.get(self.figure)?,
        };
        Some(round.get(self.figure)? / base)
    }

    pub fn measured(&self, results: &Results, baseline: Option<&Results>) -> Option<Spread> {
        let ratio = |(number, round)| self.ratio(round, baseline.and_then(|baseline| baseline.rounds.get(number)));
        Spread::of(results.rounds.iter().enumerate().filter_map(ratio))
    }

    pub fn needs(&self, trial: &str) -> bool {
        let is_of_trial = |figure: &&str| figure.split_once('.').is_some_and(|(owner, _)| owner == trial);
        self.bases().iter().chain([&self.figure]).any(is_of_trial)
    }
}

pub(super) fn names() -> Vec<&'static str> {
    let mut names: Vec<_> = ROWS.iter().map(|row| row.name).collect();
    names.dedup();
    names
}

/// All of them, if none is named.
pub(super) fn chosen(names: &[String]) -> Vec<&'static Row> {
    ROWS.iter().filter(|row| names.is_empty() || names.iter().any(|name| name == row.name)).collect()
}

const fn row(name: &'static str, title: &'static str, figure: &'static str, base: Base, target: Target) -> Row {
    Row { name, title, figure, base, target }
}

const INGEST: Base = Largest(&["ingest.mb_per_s"]);
const IGGY_INGEST: Base = Largest(&["iggy-quic.mb_per_s", "iggy-tls.mb_per_s", "iggy-tls-large.mb_per_s"]);
const IGGY_CONSUME: Base = Largest(&["iggy-tls.consume_mb_per_s", "iggy-tls-large.consume_mb_per_s"]);
const IGGY_BOTH: Base = Largest(&["iggy-tls-both.mb_per_s", "iggy-tls-large-both.mb_per_s"]);
const LONE_CPU: Base = Largest(&["one-partition.cpu_ms_per_mb"]);
const PERCENT: Base = Number(0.01);
const AS_PLANNED: Target = Within(0.15);

#[rustfmt::skip]
const ROWS: &[Row] = &[
    row("headline", "End to end, one node / Iggy over TLS", "both.mb_per_s", IGGY_BOTH, Shown),
    row("headline", "End to end, 3 replicas / Iggy's one copy", "replicated-both.mb_per_s", IGGY_BOTH, Shown),
    row("headline", "The same, CPU a byte of all three nodes / Iggy's", "replicated-both.cluster_cpu_ms_per_mb",
        Smallest(&["iggy-tls-both.cpu_ms_per_mb", "iggy-tls-large-both.cpu_ms_per_mb"]), Shown),
    row("ingest", "Ingest for each CPU second / the bare sink's", "sink.cpu_ms_per_mb",
        Largest(&["ingest.cpu_ms_per_mb"]), AtLeast(0.85)),
    row("ingest", "Ingest / the bare sink", "ingest.mb_per_s", Largest(&["sink.mb_per_s"]), Shown),
    row("ingest", "Ingest / the bare disk", "ingest.mb_per_s", Largest(&["disk.mb_per_s"]), Shown),
    row("ingest", "Ingest / Iggy's better encrypted transport", "ingest.mb_per_s", IGGY_INGEST, AtLeast(3.0)),
    row("ingest", "The same at the default MTU", "ingest-default-mtu.mb_per_s", IGGY_INGEST, Shown),
    row("ingest", "Ingest / Iggy without encryption", "ingest.mb_per_s", Largest(&["iggy-plain.mb_per_s"]), Shown),
    row("ingest", "CPU a byte / Iggy's better encrypted transport", "ingest.cpu_ms_per_mb",
        Smallest(&["iggy-quic.cpu_ms_per_mb", "iggy-tls.cpu_ms_per_mb", "iggy-tls-large.cpu_ms_per_mb"]), Shown),
    row("small", "Ingest, 128 B / Iggy", "small.events_per_s",
        Largest(&["iggy-quic-small.events_per_s", "iggy-tls-small.events_per_s", "iggy-tls-large-small.events_per_s"]),
        AtLeast(5.0)),
    row("consume", "Consume / Iggy over TLS", "consume.mb_per_s", IGGY_CONSUME, AtLeast(1.25)),
    row("consume", "The same at the default MTU", "consume-default-mtu.mb_per_s", IGGY_CONSUME, Shown),
    row("consume", "Consume / Iggy over QUIC", "consume.mb_per_s", Largest(&["iggy-quic.consume_mb_per_s"]), AtLeast(2.0)),
    row("consume", "Consume / NATS", "consume.mb_per_s", Largest(&["nats.consume_mb_per_s"]), AtLeast(5.0)),
    row("consume", "Consume / NATS with cumulative acks", "consume.mb_per_s",
        Largest(&["nats.cumulative_consume_mb_per_s"]), Shown),
    row("replicas", "3 replicas, the leader's CPU a byte / a lone node's", "replicated.cpu_ms_per_mb", LONE_CPU, AtMost(2.3)),
    row("replicas", "3 replicas, the cluster's CPU a byte / a lone node's", "replicated.cluster_cpu_ms_per_mb", LONE_CPU,
        AtMost(4.5)),
    row("flat-out", "Flat out with one consumer: delivered / stored, while it runs", "both.delivered_share", Number(1.0),
        AtLeast(0.95)),
    row("latency", "End-to-end p99 at 70% of that peak / at 10%", "paced-70.p99_ms", Largest(&["paced-10.p99_ms"]),
        AtMost(5.0)),
    row("end-to-end", "End-to-end p99 / Iggy's at the same rate", "paced-as-iggy.p99_ms",
        Largest(&["iggy-tls-paced.p99_ms"]), AtMost(0.5)),
    row("light", "1,000 events a second, end to end: % of a core", "light-1k.cores", PERCENT, AtMost(20.0)),
    row("light", "Their median latency, ms", "light-1k.p50_ms", Number(1.0), Shown),
    row("light", "The same / the baseline's", "light-1k.p50_ms", Baseline, AtMost(1.0)),
    row("light", "10,000 events a second, end to end: % of a core", "light-10k.cores", PERCENT, AtMost(40.0)),
    row("light", "Their median latency, ms", "light-10k.p50_ms", Number(1.0), Shown),
    row("light", "The same / the baseline's", "light-10k.p50_ms", Baseline, AtMost(1.0)),
    row("lone-events", "Disk kept for an event of 128 B that comes alone, B", "lone-events.stored_bytes", Number(1.0),
        AtMost(400.0)),
    row("single", "One in flight, p50 / (a sync + a round trip)", "single.p50_ms",
        Sum(&["sync.p50_ms", "round-trip.p50_ms"]), AtMost(1.3)),
    row("singles", "64 producers, one in flight each / Iggy", "singles.events_per_s",
        Largest(&["iggy-quic-singles.events_per_s", "iggy-tls-singles.events_per_s"]), AtLeast(5.0)),
    row("partitions", "256 partitions, keyed / ingest", "partitions.mb_per_s", INGEST, AtLeast(0.85)),
    row("many-partitions", "4,096 partitions, keyed / ingest", "many-partitions.mb_per_s", INGEST, AtLeast(0.5)),
    row("connections", "1,000 connections / ingest", "connections.mb_per_s", INGEST, AtLeast(0.7)),
    row("many-connections", "Peak memory with 10,000 connections, MiB", "many-connections.memory_mib", Number(1.0),
        AtMost(256.0)),
    row("events", "The file's events for each CPU second, lz4 / uncompressed", "events.cpu_us",
        Largest(&["events-lz4.cpu_us"]), AtLeast(3.0)),
    row("events", "The same with zstd", "events.cpu_us", Largest(&["events-zstd.cpu_us"]), AtLeast(3.0)),
    row("events", "Their disk, lz4 / uncompressed", "events-lz4.stored_bytes", Largest(&["events.stored_bytes"]), AtMost(0.25)),
    row("events", "The same with zstd", "events-zstd.stored_bytes", Largest(&["events.stored_bytes"]), AtMost(0.25)),
    row("tiering", "Reading from a local archive / a cold read of the log", "tiered-read.events_per_s",
        Largest(&["tiered-read.local_events_per_s"]), AtLeast(0.5)),
    row("tiering", "The same at ten times the size", "tiered-read-10n.events_per_s",
        Largest(&["tiered-read-10n.local_events_per_s"]), AtLeast(0.5)),
    row("tiering", "Ingest while archiving / the half of its peak that is offered", "tiered-ingest.events_per_s",
        Largest(&["tiered-ingest.offered_events_per_s"]), AtLeast(0.8)),
    row("tiering", "The same for ten times as long", "tiered-ingest-10n.events_per_s",
        Largest(&["tiered-ingest-10n.offered_events_per_s"]), AtLeast(0.8)),
    row("tiering", "Ingest flat out while archiving / its peak", "tiered-ingest-10n.flat_out_events_per_s",
        Largest(&["tiered-ingest-10n.peak_events_per_s"]), Shown),
    row("tiering", "The file's events in the archive / the file", "tiered-size.archived_bytes",
        Largest(&["tiered-size.file_bytes"]), AtMost(0.2)),
    row("tiering", "The same ten times over", "tiered-size-10n.archived_bytes",
        Largest(&["tiered-size-10n.file_bytes"]), AtMost(0.2)),
    row("cores", "One subscription on two cores, the lesser core's share of the CPU", "two-cores.lesser_share", Number(1.0),
        AtLeast(0.4)),
    row("link", "A link on loopback / a consumer", "link.mb_per_s", Largest(&["consume-default-mtu.mb_per_s"]), AtLeast(0.7)),
    row("link", "The same at ten times the backlog", "link-10n.mb_per_s", Largest(&["consume-default-mtu.mb_per_s"]),
        AtLeast(0.7)),
    row("link", "With 50 ms of delay / a window for each round trip, or its rate on loopback", "link-far.mb_per_s",
        Smallest(&["link-far.window_mb_per_s", "link-10n.mb_per_s"]), AtLeast(0.7)),
    row("wildcard", "One subscription over 200 topics, CPU an event / over 20", "many-topics.cpu_us",
        Largest(&["few-topics.cpu_us"]), AtMost(1.2)),
    row("schemas", "With a schema, CPU an event / without", "checked.cpu_us", Largest(&["unchecked.cpu_us"]), Shown),
    row("schemas", "Among 100 schemas, CPU an event / with one", "many-schemas.cpu_us", Largest(&["checked.cpu_us"]),
        AtMost(1.2)),
    row("growth", "From 4 partitions to 8, the slowest publish, ms", "small-growth.slowest_ms", Number(1.0), Shown),
    row("growth", "From 40 to 80, the slowest publish / from 4 to 8", "large-growth.slowest_ms",
        Largest(&["small-growth.slowest_ms"]), AtMost(10.0)),
    row("schedules", "1 million scheduled events, CPU an event / 100,000", "many-timers.cpu_us",
        Largest(&["few-timers.cpu_us"]), AtMost(1.25)),
    row("schedules", "The latest of them at its consumer, ms", "many-timers.latest_ms", Number(1.0), AtMost(1000.0)),
    row("held-schedules", "Peak memory with 10 million scheduled events / 1 million", "held-10m.memory_mib",
        Largest(&["held-1m.memory_mib"]), AtMost(1.25)),
    row("held-schedules", "The latest release beside them, ms", "held-10m.latest_ms", Number(1.0), AtMost(1000.0)),
    row("ids", "Small events, CPU with the default id index / with none", "ids-default.cpu_us",
        Largest(&["ids-never.cpu_us"]), AtMost(1.03)),
    row("ids", "The same with every id indexed", "ids-always.cpu_us", Largest(&["ids-never.cpu_us"]), Shown),
    row("catch-up", "Beside a cold reader / ingest", "catch-up.mb_per_s", INGEST, AtLeast(0.5)),
    row("catch-up", "Beside a cold reader, p99 / ingest's", "catch-up.p99_ms", Largest(&["ingest.p99_ms"]), AtMost(3.0)),
    row("kafka", "Kafka produce, CPU a byte / QUIC ingest's", "kafka-produce.cpu_ms_per_mb",
        Largest(&["ingest.cpu_ms_per_mb"]), AtMost(1.25)),
    row("kafka", "Kafka fetch, CPU a byte / QUIC consume's", "kafka-fetch.cpu_ms_per_mb",
        Largest(&["consume.cpu_ms_per_mb"]), AtMost(1.25)),
    row("kafka", "Peak memory with 1,000 Kafka connections, MiB", "kafka-connections.memory_mib", Number(1.0), AtMost(256.0)),
    row("clients", "Python, publish / confluent-kafka", "python.events_per_s",
        Largest(&["confluent-kafka.events_per_s"]), AtLeast(1.0)),
    row("clients", "Python, consume / confluent-kafka", "python.consume_events_per_s",
        Largest(&["confluent-kafka.consume_events_per_s"]), AtLeast(1.0)),
    row("clients", "Node.js, publish / kafkajs", "node.events_per_s", Largest(&["kafkajs.events_per_s"]), AtLeast(1.0)),
    row("clients", "Node.js, consume / kafkajs", "node.consume_events_per_s",
        Largest(&["kafkajs.consume_events_per_s"]), AtLeast(1.0)),
    row("http", "HTTPS batches / ingest", "http.mb_per_s", INGEST, AtLeast(0.3)),
    row("memory", "Peak memory behind a stalled consumer, MiB", "memory.memory_mib", Number(1.0), AtMost(256.0)),
    row("memory", "The same / at a tenth of the backlog", "memory.memory_mib",
        Largest(&["memory.early_memory_mib"]), AtMost(1.2)),
    row("backup", "Second backup: bytes for a new event, at 10 N / at N", "backup-large.bytes",
        Largest(&["backup.bytes"]), AtMost(1.2)),
    row("backup", "Second backup, of N events / the first, of 10 N, in bytes", "backup-large.share", Number(1.0), Shown),
    row("backup", "Second backup: time for a new event, at 10 N / at N", "backup-large.us",
        Largest(&["backup.us"]), AtMost(1.5)),
    row("compaction", "Compaction: bytes rewritten / bytes published", "compaction-large.rewritten", Number(1.0), Shown),
    row("compaction", "The same with 10 N keys / with N", "compaction-large.rewritten",
        Largest(&["compaction.rewritten"]), AtMost(1.25)),
    row("compaction", "Reading a key, with 10 N keys / with N", "compaction-large.get_p50_ms",
        Largest(&["compaction.get_p50_ms"]), AtMost(2.0)),
    row("plan", "Plan: peak rate, predicted / real", "planned.predicted_events_per_s",
        Largest(&["planned.events_per_s"]), AS_PLANNED),
    row("plan", "Plan: CPU an event, predicted / real", "planned.predicted_cpu_us", Largest(&["planned.cpu_us"]), AS_PLANNED),
    row("plan", "Plan: stored bytes, predicted / real", "planned.predicted_stored_bytes",
        Largest(&["planned.stored_bytes"]), AS_PLANNED),
    row("plan", "Plan: CPU under light load, predicted / real", "planned-light.predicted_cores",
        Largest(&["planned-light.cores"]), AS_PLANNED),
    row("plan", "Plan: CPU with 3 replicas, predicted / real", "planned-replicated.predicted_cpu_us",
        Largest(&["planned-replicated.cluster_cpu_us"]), AS_PLANNED),
    row("plan", "Plan: CPU for the file's events with lz4, predicted / real", "planned-events.predicted_cpu_us",
        Largest(&["events-lz4.cpu_us"]), AS_PLANNED),
];

#[cfg(test)]
mod tests {
    use super::super::trials::{TRIALS, needed};
    use super::*;

    #[test]
    fn every_figure_comes_from_a_trial_and_every_trial_serves_a_row() {
        for figure in ROWS.iter().flat_map(|row| row.bases().iter().chain([&row.figure])) {
            assert!(TRIALS.iter().any(|trial| figure.starts_with(&format!("{}.", trial.name))), "{figure}");
        }
        assert_eq!(needed(|trial| ROWS.iter().any(|row| row.needs(trial))).len(), TRIALS.len());
    }

    #[test]
    fn a_peer_counts_with_its_better_transport_or_not_at_all() {
        let (row, mut round) = (chosen(&["small".to_owned()])[0], Round::default());
        round.record("small", &vec![("events_per_s", 12.0)]);
        round.record("iggy-quic-small", &vec![("events_per_s", 2.0)]);
        round.record("iggy-tls-large-small", &vec![("events_per_s", 5.0)]);
        assert_eq!(row.ratio(&round, None), None);
        round.record("iggy-tls-small", &vec![("events_per_s", 6.0)]);
        assert_eq!(row.ratio(&round, None), Some(2.0));
        assert_eq!(row.target.is_met(2.0), Some(false));
    }
}
