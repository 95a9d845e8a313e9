//! `weirline consume`: prints a subscription's events, one a line, or gives each to a command, over QUIC.
//!
//! Invariant: an event is acked only after its reader has it, or its command has succeeded. One that nobody has seen is
//! handed back at no attempt. The command ends only after its settlements are durable.

mod exec;
mod pipe;
mod print;

use std::time::{Duration, Instant};

use anyhow::Context;
use futures_util::StreamExt;
use weirline_client::{Consumer, ConsumerOptions, Delivery, DeliveryId, Gap};
use weirline_record::json;

use crate::connection::{self, Connection};
use crate::interrupt::Interrupt;
use crate::output::{self, counted};
use crate::values;

/// How often a quiet consumer looks for gaps and checks that it is still attached.
const QUIET_CHECK: Duration = Duration::from_millis(100);
/// How often the ack timeouts are started again while a reader or a command takes its time.
const KEEP_ALIVE: Duration = Duration::from_millis(200);
/// How long a run that is meant to end waits for a server that has gone.
const RECONNECT_LIMIT: Duration = Duration::from_secs(30);

#[derive(clap::Args)]
pub struct Arguments {
    /// The topic's name, or a pattern such as 'orders.*' for a subscription over many topics
    #[arg(value_parser = values::name_or_pattern)]
    topic: String,
    /// The subscription to read
    #[arg(long, value_name = "NAME", value_parser = values::name)]
    subscription: String,
    /// Who is reading; needed by broadcast and multicast subscriptions
    #[arg(long, value_name = "NAME", value_parser = values::name)]
    subscriber: Option<String>,
    /// End after this many events, and take no more than that
    #[arg(long, short = 'n', value_name = "N")]
    max: Option<u64>,
    /// End when no event has come for this long
    #[arg(long, value_name = "SECONDS", value_parser = seconds)]
    idle_exit: Option<Duration>,
    /// Run this shell command for each event, with the event on its stdin; status 0 acks it, and any other fails it
    #[arg(long, value_name = "COMMAND", value_parser = command, conflicts_with = "prefetch")]
    exec: Option<String>,
    /// The most events to hold unprinted
    #[arg(long, value_name = "N", default_value_t = 1024, value_parser = clap::value_parser!(u32).range(1..))]
    prefetch: u32,
    /// Print {"partition", "offset", "attempt", "event"} in place of the bare event; with many topics, also "topic"
    #[arg(long)]
    envelope: bool,
    /// Print only each event's data
    #[arg(long, conflicts_with = "envelope")]
    raw: bool,
    #[command(flatten)]
    connection: Connection,
}

fn seconds(text: &str) -> Result<Duration, &'static str> {
    let plain = text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    let duration = plain.or_else(|| values::duration_ms(text).ok().map(Duration::from_millis));
    duration.ok_or("give a number of seconds, such as 5 or 0.5")
}

/// An empty one, as from a variable that is not set, would ack every event.
fn command(text: &str) -> Result<String, &'static str> {
    if text.trim().is_empty() { Err("give a command") } else { Ok(text.to_owned()) }
}

struct Session<'a> {
    consumer: Consumer,
    interrupt: Interrupt,
    arguments: &'a Arguments,
}

pub fn run(arguments: Arguments) -> anyhow::Result<()> {
    connection::block_on(consume(&arguments))
}

async fn consume(arguments: &Arguments) -> anyhow::Result<()> {
    let options = ConsumerOptions {
        subscriber: arguments.subscriber.clone(),
        max_events: arguments.max,
        prefetch_events: if arguments.exec.is_some() { 1 } else { arguments.prefetch },
        read_ahead: arguments.exec.is_none(),
        reconnect_timeout: (arguments.max.is_some() || arguments.idle_exit.is_some()).then_some(RECONNECT_LIMIT),
        ..ConsumerOptions::default()
    };
    let mut interrupt = Interrupt::watch()?;
    let attach = async {
        let client = arguments.connection.connect().await?;
        anyhow::Ok(client.consumer(&arguments.topic, &arguments.subscription, options).await?)
    };
    let consumer = tokio::select! {
        consumer = attach => consumer?,
        () = interrupt.wait() => return Ok(()),
    };
    let mut session = Session { consumer, interrupt, arguments };
    let handled = match &arguments.exec {
        Some(command) => exec::run(&mut session, command).await,
        None => print::run(&mut session).await,
    };
    report_gaps(&session.consumer);
    let confirmed = session.consumer.close().await;
    handled?;
    if confirmed.context("some acks are not confirmed, so their events may come again")?.stale > 0 {
        output::note("warning: some events may come again, because the cursor moved before their acks");
    }
    Ok(())
}

impl Session<'_> {
    /// `None` at the end of the stream, after a signal, or after the idle time. Time without a connection is not idle
    /// time: a subscription that cannot be reached must not pass for an empty one.
    async fn next(&mut self) -> Result<Option<Delivery>, weirline_client::Error> {
        let mut quiet_since = Instant::now();
        loop {
            report_gaps(&self.consumer);
            tokio::select! {
                biased;
                () = self.interrupt.wait() => return Ok(None),
                next = self.consumer.next() => return next.transpose(),
                () = tokio::time::sleep(QUIET_CHECK) => {}
            }
            if !self.consumer.is_connected() {
                quiet_since = Instant::now();
            } else if self.arguments.idle_exit.is_some_and(|limit| quiet_since.elapsed() >= limit) {
                return Ok(None);
            }
        }
    }

    /// These deliveries, and those that wait behind them.
    fn keep_alive(&self, ids: &[DeliveryId]) {
        if self.consumer.is_connected() {
            ids.iter().for_each(|&id| drop(self.consumer.extend(id)));
            self.consumer.extend_prefetched();
        }
    }

    fn write_line(&self, delivery: &Delivery, lines: &mut Vec<u8>) {
        if !self.arguments.envelope {
            return output::push_event(delivery.raw(), self.arguments.raw, lines);
        }
        let (partition, offset, attempt) = (delivery.partition(), delivery.offset(), delivery.attempt());
        let topic =
            delivery.topic().map(|topic| format!(r#""topic":{},"#, serde_json::Value::from(topic))).unwrap_or_default();
        lines.extend(
            format!(r#"{{{topic}"partition":{partition},"offset":{offset},"attempt":{attempt},"event":"#).bytes(),
        );
        json::write_event(delivery.raw(), lines);
        lines.extend_from_slice(b"}\n");
    }
}

fn report_gaps(consumer: &Consumer) {
    for (topic, Gap { partition, from, to }) in consumer.take_gaps_by_topic() {
        let topic = topic.map(|topic| format!(" of topic {topic}")).unwrap_or_default();
        let events = counted(to.0.saturating_sub(from.0), "event");
        output::note(&format!(
            "warning: partition {partition}{topic} no longer holds {events}, from offset {from} up to {to}"
        ));
    }
}
