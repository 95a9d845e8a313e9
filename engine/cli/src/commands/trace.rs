//! `weirline trace`: print a flow as a tree of causes and effects, with what became of each event.

use anyhow::ensure;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Deserialize;
use serde_json::Value;
use weirline_record::time::parse_rfc3339_ms;

use crate::admin::Admin;
use crate::connection::Connection;
use crate::output::{self, cell, counted, printable};

/// Deeper events are indented no further, so that a long chain stays on the screen.
const MOST_LEVELS: usize = 16;

#[derive(clap::Args)]
pub struct Arguments {
    /// The `correlationid` that the flow's events share
    #[arg(value_parser = clap::builder::NonEmptyStringValueParser::new())]
    correlation_id: String,
    /// The most events to show, the earliest first
    #[arg(long, value_name = "N", default_value_t = 1000, value_parser = clap::value_parser!(u32).range(1..=10_000))]
    max: u32,
    #[command(flatten)]
    connection: Connection,
}

#[derive(Deserialize)]
struct Trace {
    events: Vec<Traced>,
    truncated: bool,
    gaps: Vec<Gap>,
    #[serde(default)]
    gaps_omitted: u64,
    #[serde(default)]
    restricted: bool,
}

#[derive(Deserialize)]
struct Traced {
    topic: String,
    partition: u32,
    offset: u64,
    stored_at: String,
    cause: String,
    parent: Option<usize>,
    children: Vec<usize>,
    deliveries: Vec<Delivery>,
    deliveries_omitted: u64,
    event: Identity,
}

/// The event's data is skipped, however deeply it nests.
#[derive(Deserialize)]
struct Identity {
    id: String,
    r#type: String,
    #[serde(default)]
    causationid: Value,
}

#[derive(Deserialize)]
struct Delivery {
    subscription: String,
    subscriber: Option<String>,
    state: String,
    outcome: Option<String>,
    attempts: u64,
    replayed: bool,
    retry_at: Option<String>,
    reason: Option<String>,
}

#[derive(Deserialize)]
struct Gap {
    topic: String,
    partition: u32,
    reason: String,
}

pub fn run(Arguments { correlation_id, max, connection }: Arguments) -> anyhow::Result<()> {
    let path = format!("/v1/trace/{}?max={max}", utf8_percent_encode(&correlation_id, NON_ALPHANUMERIC));
    let answer = Admin::new(&connection)?.get(&path)?;
    let trace: Trace = answer.parse()?;
    if connection.json {
        output::print(answer.text.trim_end())?;
    } else if !trace.events.is_empty() {
        output::print(&draw(&trace.events))?;
    }
    if trace.truncated {
        output::note(&format!(
            "The flow has more than these {}; see --max",
            counted(trace.events.len() as u64, "event")
        ));
    }
    for Gap { topic, partition, reason } in &trace.gaps {
        output::note(&format!("Partition {partition} of {topic} was not searched in full: {reason}"));
    }
    if trace.gaps_omitted > 0 {
        output::note(&format!("Nor were {} more", trace.gaps_omitted));
    }
    if trace.restricted {
        output::note("The view is partial: only the topics that your token may consume were searched");
    }
    ensure!(trace.gaps.is_empty(), "the trace is incomplete");
    ensure!(!trace.events.is_empty(), "no stored event that you may consume has the correlationid {correlation_id:?}");
    Ok(())
}

fn draw(events: &[Traced]) -> String {
    let time_ms = |event: &Traced| parse_rfc3339_ms(&event.stored_at).unwrap_or(0);
    let Some(first) = events.iter().min_by_key(|event| time_ms(event)) else { return String::new() };
    let mut lines = vec![format!("{}, from {}", counted(events.len() as u64, "event"), first.stored_at)];
    // For each event so far, the rails that stand before its children.
    let mut rails: Vec<String> = Vec::new();
    for (at, traced) in events.iter().enumerate() {
        let Traced { topic, partition, offset, event: Identity { id, r#type, causationid }, .. } = traced;
        let (lead, rail) = match traced.parent.and_then(|parent| Some((events.get(parent)?, rails.get(parent)?))) {
            None => (String::new(), String::new()),
            Some((parent, above)) => {
                let (turn, onward) =
                    if parent.children.last() == Some(&at) { ("└─ ", "   ") } else { ("├─ ", "│  ") };
                let onward = if above.chars().count() < 3 * MOST_LEVELS { onward } else { "" };
                (format!("{above}{turn}"), format!("{above}{onward}"))
            }
        };
        let remark = match traced.cause.as_str() {
            "missing" => format!("  (its cause, {}, is not in the trace)", cell(causationid)),
            "cycle" => format!("  (a cycle: its cause, {}, follows from it)", cell(causationid)),
            _ => String::new(),
        };
        let since_ms = time_ms(traced) - time_ms(first);
        lines.push(format!("{lead}{type} {id}  {topic}/{partition}@{offset}  +{since_ms} ms{remark}"));
        let margin = format!("{rail}{}", if traced.children.is_empty() { "  " } else { "│ " });
        lines.extend(traced.deliveries.iter().map(|delivery| format!("{margin}  {}", describe(delivery))));
        lines.extend(
            Some(traced.deliveries_omitted).filter(|&more| more > 0).map(|more| format!("{margin}  and {more} more")),
        );
        rails.push(rail);
    }
    lines.iter().map(|line| printable(line)).collect::<Vec<_>>().join("\n")
}

fn describe(delivery: &Delivery) -> String {
    let Delivery { subscription, subscriber, state, outcome, attempts, replayed, retry_at, reason } = delivery;
    let mut text = subscription.clone();
    text.extend(subscriber.iter().map(|subscriber| format!("/{subscriber}")));
    text += &format!(": {}", state.replace('_', "-"));
    text.extend(outcome.iter().map(|outcome| format!(", {outcome}")));
    text.extend((*attempts > 0).then(|| format!(" after {}", counted(*attempts, "attempt"))));
    text.extend(replayed.then_some(", replayed"));
    text.extend(retry_at.iter().map(|time| format!(", next at {time}")));
    text.extend(reason.iter().map(|reason| format!(": {reason}")));
    text
}
