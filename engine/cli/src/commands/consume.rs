//! `weirline consume`: prints a subscription's events, one a line, over QUIC.
//!
//! An event is acked only after its whole line has been written, and the command ends only after its acks are durable.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Context;
use futures_util::{FutureExt, StreamExt};
use weirline_client::{Consumer, ConsumerOptions, Delivery, DeliveryId, Gap};
use weirline_record::json;

use crate::connection::{self, Connection};
use crate::interrupt::Interrupt;
use crate::output::{self, counted};
use crate::values;

/// Deliveries that are ready together are written together, up to about this size.
const WRITE_BYTES: usize = 64 << 10;
/// How often a quiet consumer looks for gaps and checks that it is still attached.
const QUIET_CHECK: Duration = Duration::from_millis(100);
/// How long a write that has begun may go on after a signal, so that the output ends with a whole line.
const WRITE_GRACE: Duration = Duration::from_secs(2);
/// How long a run that is meant to end waits for a server that has gone.
const RECONNECT_LIMIT: Duration = Duration::from_secs(30);

#[derive(clap::Args)]
pub struct Arguments {
    /// The topic's name
    #[arg(value_parser = values::name)]
    topic: String,
    /// The subscription to read
    #[arg(long, value_name = "NAME", value_parser = values::name)]
    subscription: String,
    /// Who is reading; needed by broadcast and multicast subscriptions
    #[arg(long, value_name = "NAME", value_parser = values::name)]
    subscriber: Option<String>,
    /// End after this many events, and take no more than that
    #[arg(long, value_name = "N")]
    max: Option<u64>,
    /// End when no event has come for this long
    #[arg(long, value_name = "SECONDS", value_parser = seconds)]
    idle_exit: Option<Duration>,
    /// The most events to hold unprinted; lower it for a slow reader, since their ack timeouts run
    #[arg(long, value_name = "N", default_value_t = 1024, value_parser = clap::value_parser!(u32).range(1..))]
    prefetch: u32,
    /// Print {"partition", "offset", "attempt", "event"} in place of the bare event
    #[arg(long)]
    envelope: bool,
    #[command(flatten)]
    connection: Connection,
}

fn seconds(text: &str) -> Result<Duration, &'static str> {
    let plain = text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    let duration = plain.or_else(|| values::duration_ms(text).ok().map(Duration::from_millis));
    duration.ok_or("give a number of seconds, such as 5 or 0.5")
}

pub fn run(arguments: Arguments) -> anyhow::Result<()> {
    connection::block_on(consume(&arguments))
}

async fn consume(arguments: &Arguments) -> anyhow::Result<()> {
    let options = ConsumerOptions {
        subscriber: arguments.subscriber.clone(),
        max_events: arguments.max,
        prefetch_events: arguments.prefetch,
        reconnect_timeout: (arguments.max.is_some() || arguments.idle_exit.is_some()).then_some(RECONNECT_LIMIT),
        ..ConsumerOptions::default()
    };
    let mut interrupt = Interrupt::watch()?;
    let attach = async {
        let client = arguments.connection.connect().await?;
        anyhow::Ok(client.consumer(&arguments.topic, &arguments.subscription, options).await?)
    };
    let mut consumer = tokio::select! {
        consumer = attach => consumer?,
        () = interrupt.wait() => return Ok(()),
    };
    let printed = print_events(&mut consumer, arguments, &mut interrupt).await;
    report_gaps(&consumer);
    let confirmed = consumer.close().await;
    printed?;
    let stale = confirmed.context("some acks are not confirmed, so printed events may come again")?.stale;
    if stale > 0 {
        let events = counted(stale, "printed event");
        output::note(&format!("warning: {events} may come again, because the cursor moved before the ack"));
    }
    Ok(())
}

async fn print_events(consumer: &mut Consumer, arguments: &Arguments, interrupt: &mut Interrupt) -> anyhow::Result<()> {
    // Not `io::stdout()`, which buffers, and reports a write to a bad descriptor as done.
    let stdout = Arc::new(File::from(io::stdout().as_fd().try_clone_to_owned().context("cannot use stdout")?));
    loop {
        let mut next = tokio::select! {
            biased;
            () = interrupt.wait() => return Ok(()),
            next = next_unless_idle(consumer, arguments.idle_exit) => next,
        };
        let (mut lines, mut ids) = (Vec::new(), Vec::<DeliveryId>::new());
        // The stream's end or failure waits until the lines before it are written and acked.
        let ending = loop {
            match next {
                Some(Ok(delivery)) => {
                    write_line(&delivery, arguments.envelope, &mut lines);
                    ids.push(delivery.id());
                }
                Some(Err(error)) => break Some(Err(error.into())),
                None => break Some(Ok(())),
            }
            match (lines.len() < WRITE_BYTES).then(|| consumer.next().now_or_never()).flatten() {
                Some(ready) => next = ready,
                None => break None,
            }
        };
        if !write(stdout.clone(), lines, interrupt).await? {
            return Ok(());
        }
        for id in ids {
            drop(consumer.ack(id));
        }
        report_gaps(consumer);
        if let Some(ending) = ending {
            return ending;
        }
    }
}

/// Time without a connection is not idle time: a subscription that cannot be reached must not pass for an empty one.
async fn next_unless_idle(
    consumer: &mut Consumer,
    idle_limit: Option<Duration>,
) -> Option<Result<Delivery, weirline_client::Error>> {
    let mut quiet_since = Instant::now();
    loop {
        if let Ok(next) = tokio::time::timeout(QUIET_CHECK, consumer.next()).await {
            return next;
        }
        report_gaps(consumer);
        if !consumer.is_connected() {
            quiet_since = Instant::now();
        } else if idle_limit.is_some_and(|limit| quiet_since.elapsed() >= limit) {
            return None;
        }
    }
}

fn write_line(delivery: &Delivery, envelope: bool, lines: &mut Vec<u8>) {
    if envelope {
        let (partition, offset, attempt) = (delivery.partition(), delivery.offset(), delivery.attempt());
        lines.extend(format!(r#"{{"partition":{partition},"offset":{offset},"attempt":{attempt},"event":"#).bytes());
    }
    json::write_event(delivery.raw(), lines);
    lines.extend_from_slice(if envelope { b"}\n" } else { b"\n" });
}

/// Whether all of it was written. If not, the reader has left, or was still stalled a while after a signal.
async fn write(stdout: Arc<File>, lines: Vec<u8>, interrupt: &mut Interrupt) -> anyhow::Result<bool> {
    let writing = tokio::task::spawn_blocking(move || (&*stdout).write_all(&lines));
    tokio::select! {
        written = writing => output::reader_remains(written?),
        () = interrupt.wait().then(|()| tokio::time::sleep(WRITE_GRACE)) => Ok(false),
    }
}

fn report_gaps(consumer: &Consumer) {
    for Gap { partition, from, to } in consumer.take_gaps() {
        let events = counted(to.0.saturating_sub(from.0), "event");
        output::note(&format!(
            "warning: partition {partition} no longer holds {events}, from offset {from} up to {to}"
        ));
    }
}
