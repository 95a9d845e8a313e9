//! `weirline publish`: streams a file's events, or its lines as events, to a topic over QUIC.
//!
//! It stops reading at the first fault, waits for the answer to everything it has sent, and reports exactly that.

mod delay;
mod input;
mod lines;
mod tally;

use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{anyhow, bail};
use weirline_client::{Producer, ProducerOptions};
use weirline_record::{Event, Limits};

use self::delay::Delay;
use self::input::{Input, Pieces};
use self::tally::Tally;
use super::topic;
use crate::admin::Admin;
use crate::compose::Composer;
use crate::connection::{self, Connection};
use crate::interrupt::Interrupt;
use crate::output::{self, counted};
use crate::values;

#[derive(clap::Args)]
pub struct Arguments {
    /// The topic's name
    #[arg(value_parser = values::name)]
    topic: String,
    /// JSON Lines, a JSON array or pretty-printed events; with --type, lines of data [default: the standard input]
    file: Option<PathBuf>,
    /// How long to keep trying while the server is away
    #[arg(long, value_name = "DURATION", default_value = "30s", value_parser = values::duration_ms)]
    timeout: u64,
    /// How to compress the data where that pays: none, lz4 or zstd
    #[arg(long, value_name = "CODEC", default_value_t)]
    compression: weirline_client::Compression,
    /// Keep the events out of the topic for this long, such as 15m, or until this RFC 3339 time
    #[arg(long, value_name = "WHEN", value_parser = Delay::parse)]
    deliver_after: Option<Delay>,
    #[command(flatten)]
    composer: Composer,
    /// Take each line's key from before the first of these, such as : or \t
    #[arg(long, short = 'K', value_name = "TEXT", value_parser = delimiter, requires = "event_type")]
    #[arg(conflicts_with_all = ["key", "one_event"])]
    key_delimiter: Option<String>,
    /// Publish that data this many times, each with a new id
    #[arg(long, value_name = "N", requires = "one_event", conflicts_with = "id")]
    count: Option<u64>,
    #[command(flatten)]
    connection: Connection,
}

fn delimiter(text: &str) -> Result<String, &'static str> {
    if text.is_empty() { Err("give at least one character") } else { Ok(text.replace("\\t", "\t")) }
}

pub fn run(arguments: Arguments) -> anyhow::Result<()> {
    let input = Input::open(&arguments)?;
    connection::block_on(publish(&arguments, input))
}

async fn publish(arguments: &Arguments, input: Input) -> anyhow::Result<()> {
    let (deadline, compression) = (Duration::from_millis(arguments.timeout), arguments.compression);
    let options = ProducerOptions { deadline, compression, ..ProducerOptions::default() };
    let producer = arguments.connection.connect().await?.producer(&arguments.topic, options).await?;
    let required = required_attributes(arguments);
    let mut interrupt = Interrupt::watch()?;
    let started = Instant::now();

    let name = input.name.clone();
    let mut tally = Tally::new(input.progress_bar());
    let pieces = input.read(producer.limits())?;
    let sent = tokio::select! {
        sent = send(pieces, &producer, &required, arguments.deliver_after.as_ref(), &mut tally) => sent,
        () = interrupt.wait() => Err(anyhow!("interrupted")),
    };
    // The receipts tell each event's own failure, so the summary that this returns adds nothing.
    let _ = producer.close().await;
    tally.finish().await;

    let fault = tally.failure().or(sent.err()).map(|fault| format!("{name}: {fault:#}"));
    let seconds = started.elapsed().as_secs_f64();
    if arguments.connection.json {
        let Tally { stored, scheduled, duplicates, rejected, unknown, .. } = tally;
        let summary = serde_json::json!({
            "stored": stored, "duplicates": duplicates, "rejected": rejected, "unknown": unknown,
            "scheduled": scheduled, "seconds": seconds, "error": fault,
        });
        output::print(&summary.to_string())?;
    }
    match fault {
        Some(fault) => bail!("{fault}; {tally}"),
        None if arguments.connection.json => Ok(()),
        None => {
            let events = counted(tally.stored, "event");
            output::print(&format!("Published {events} to {} in {seconds:.2} s{}", arguments.topic, tally.asides()))
        }
    }
}

/// The server refuses a whole batch for one event that lacks an attribute, so only a check here can name its line.
/// A token that may not read the topic's settings leaves the check to the server.
fn required_attributes(arguments: &Arguments) -> Vec<String> {
    let settings =
        Admin::new(&arguments.connection).and_then(|admin| admin.get(&topic::path(&arguments.topic))?.json());
    let settings = settings.unwrap_or_default();
    let key = (settings["compact"] == true).then(|| "partitionkey".to_owned());
    output::items(&settings["required_attributes"]).iter().map(output::cell).chain(key).collect()
}

/// Ends early, without an error of its own, once the tally has a failure.
async fn send(
    mut pieces: Pieces,
    producer: &Producer,
    required: &[String],
    delay: Option<&Delay>,
    tally: &mut Tally,
) -> anyhow::Result<()> {
    while tally.is_clean() {
        let piece = tokio::select! {
            piece = pieces.recv() => piece,
            // Answers are counted while the input is quiet too, so that a failure ends a live pipe.
            () = tally.count_oldest() => continue,
        };
        let Some(piece) = piece else { break };
        for (event, line) in piece? {
            let delayed = delay.map(|delay| delay.apply(&event, &Limits::FORMAT)).transpose();
            let event = delayed.map_err(|error| anyhow!("line {line}: {error}"))?.unwrap_or(event);
            check_required(&event, line, required)?;
            tally.make_room().await;
            if !tally.is_clean() {
                break;
            }
            let receipt = producer.send_raw(event.view()).await.map_err(|error| anyhow!("line {line}: {error}"))?;
            tally.expect(receipt, line);
        }
        tally.show_progress();
    }
    Ok(())
}

fn check_required(event: &Event, line: u64, required: &[String]) -> anyhow::Result<()> {
    match required.iter().find(|name| event.view().text(name).is_none()) {
        Some(name) => {
            bail!("line {line}: the event lacks {name:?}, which the topic needs (required_attributes, or compact)")
        }
        None => Ok(()),
    }
}
