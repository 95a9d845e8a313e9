//! `weirline bench`: measures a running node or cluster through the SDK, as an application would see it.

mod consume;
mod measure;
mod merge;
mod pace;
mod publish;
mod report;
mod scenario;
mod workers;
mod workload;

use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use anyhow::{Context, anyhow, ensure};
use serde_json::{Value, json};
use weirline_client::Compression;
use weirline_record::time::parse_rfc3339_ms;

use self::report::Report;
use self::scenario::{Bench, Scenario};
use self::workers::Threads;
use crate::admin::{Admin, Problem};
use crate::connection::Connection;
use crate::interrupt::Interrupt;
use crate::{output, values};

#[derive(clap::Args)]
pub struct Arguments {
    /// What to measure
    #[arg(long, value_enum, default_value_t = Scenario::Publish)]
    scenario: Scenario,

    /// The topic to fill; it is created if it is missing, and its events stay
    #[arg(long, default_value = "bench", value_parser = values::name)]
    topic: String,

    /// The partitions of a new topic [default: the server's]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    partitions: Option<u32>,

    /// The replicas of a new topic [default: the server's]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    replicas: Option<u32>,

    /// The data of one event
    #[arg(long, value_name = "BYTES", default_value_t = 1024, value_parser = clap::value_parser!(u32).range(..=1 << 25))]
    size: u32,

    /// Send this file's events over and over, each with a new id [default: random data, which does not compress]
    #[arg(long, value_name = "FILE", conflicts_with_all = ["size", "keyed"])]
    events: Option<PathBuf>,

    /// How producers compress the data where that pays: none, lz4 or zstd
    #[arg(long, value_name = "CODEC", default_value_t)]
    compression: Compression,

    /// How long to publish
    #[arg(long, value_name = "N", default_value = "10", value_parser = positive_seconds)]
    seconds: Duration,

    /// Publish for this long first, unmeasured
    #[arg(long, value_name = "SECONDS", value_parser = positive_seconds)]
    warmup: Option<Duration>,

    /// Events a second, over all producers; latencies then count from the intended send time [default: flat out]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..=1_000_000_000))]
    rate: Option<u64>,

    /// Producers, each with connections of its own [default: one for each thread]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=100_000))]
    producers: Option<u32>,

    /// The most unacknowledged events of one producer [default: as many as its buffer holds]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    in_flight: Option<u32>,

    /// The size at which a producer seals a batch
    #[arg(long, value_name = "BYTES", default_value_t = weirline_client::ProducerOptions::default().batch_bytes)]
    batch_bytes: usize,

    /// Give the events keys that keep every partition busy
    #[arg(long)]
    keyed: bool,

    /// Give every event a correlationid that differs from its neighbours', which is the most work for the trace index
    #[arg(long)]
    correlated: bool,

    /// Consumers, or subscribers in a fan-out [default: one for each thread, or 8 in a fan-out]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=100_000))]
    consumers: Option<u32>,

    /// The threads of this client, each with a socket and a share of the producers and consumers
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u16).range(1..=1024))]
    threads: u16,

    /// When to start measuring, in RFC 3339 or in seconds since 1970, so that several hosts load a cluster together
    #[arg(long, value_name = "TIME", value_parser = time)]
    start_at: Option<SystemTime>,

    /// Run nothing, but join what --json printed on those hosts into one report
    #[arg(long, value_name = "FILE", num_args = 1.., conflicts_with_all = ["scenario", "seconds", "start_at"])]
    merge: Vec<PathBuf>,

    #[command(flatten)]
    connection: Connection,
}

fn positive_seconds(text: &str) -> Result<Duration, &'static str> {
    let seconds = text.parse::<f64>().ok().filter(|seconds| (0.001..=1e7).contains(seconds));
    seconds.map(Duration::from_secs_f64).ok_or("give a number of seconds above zero")
}

fn time(text: &str) -> Result<SystemTime, &'static str> {
    let from_seconds = || text.parse::<u32>().ok().map(|seconds| u64::from(seconds) * 1000);
    let ms = from_seconds().or_else(|| parse_rfc3339_ms(text));
    let ms = ms.ok_or("give a time such as 2030-01-31T12:00:00Z, or the seconds since 1970")?;
    Ok(SystemTime::UNIX_EPOCH + Duration::from_millis(ms))
}

fn print(report: &Report, arguments: &Arguments) -> anyhow::Result<()> {
    output::print(&if arguments.connection.json { report.json().to_string() } else { report.text() })
}

pub fn run(mut arguments: Arguments) -> anyhow::Result<()> {
    if !arguments.merge.is_empty() {
        return print(&merge::files(&arguments.merge)?, &arguments);
    }
    let read = |path: &PathBuf| workload::read_events(path).with_context(|| format!("--events {}", path.display()));
    let events = arguments.events.as_ref().map(read).transpose()?;
    if let Some(events) = &events {
        let data_bytes: usize = events.iter().map(|event| event.view().data().bytes().len()).sum();
        arguments.size = (data_bytes / events.len()) as u32;
    }
    let admin = Admin::new(&arguments.connection)?;
    let topic = prepare_topic(&admin, &arguments)?;
    let partitions = topic["partitions"].as_u64().context("the topic has no number of partitions")? as u32;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let threads = Threads::start(arguments.threads).context("cannot start the threads")?;
    let bench = Bench::new(&arguments, &admin, partitions);
    let measured = runtime.block_on(async {
        let mut interrupt = Interrupt::watch()?;
        tokio::select! {
            measured = bench.run(&threads, events) => measured,
            () = interrupt.wait() => Err(anyhow!("interrupted")),
        }
    });
    drop((runtime, threads));
    // A subscription left behind would hold the topic's events back from retention.
    let removed = bench.remove_subscription();
    print(&Report::new(&arguments, &topic, measured?)?, &arguments)?;
    removed
}

/// Creates the topic if it is missing. One that exists is never changed.
fn prepare_topic(admin: &Admin, arguments: &Arguments) -> anyhow::Result<Value> {
    let (name, path) = (&arguments.topic, format!("/v1/topics/{}", arguments.topic));
    let wanted = [("partitions", arguments.partitions), ("replicas", arguments.replicas)];
    let topic = match admin.get(&path) {
        Err(error) if error.downcast_ref::<Problem>().is_some_and(|problem| problem.status == 404) => {
            admin.put(&path, &values::given(wanted.map(|(field, count)| (field, count.map(Value::from)))))?.json()?
        }
        found => found?.json()?,
    };
    for (field, count) in wanted {
        let has = &topic[field];
        ensure!(count.is_none_or(|count| *has == json!(count)), "topic {name} has {has} {field}; name another --topic");
    }
    ensure!(
        arguments.events.is_some() || topic["dedup_window_ms"].as_u64().unwrap_or(0) == 0,
        "topic {name} has a dedup window, which would drop the benchmark's repeated events; name another --topic"
    );
    Ok(topic)
}
