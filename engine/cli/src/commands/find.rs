//! `weirline find`: print a topic's stored events that have an `id`.

use anyhow::ensure;
use clap::builder::NonEmptyStringValueParser;
use serde::Deserialize;
use serde_json::value::RawValue;

use super::dlq::query;
use super::topic;
use crate::admin::Admin;
use crate::connection::Connection;
use crate::output::{self, counted, printable};
use crate::values;

#[derive(clap::Args)]
pub struct Arguments {
    /// The topic's name
    #[arg(value_parser = values::name)]
    topic: String,
    /// The event's id
    #[arg(long, value_parser = NonEmptyStringValueParser::new(), allow_hyphen_values = true)]
    id: String,
    /// The event's source [default: any]
    #[arg(long, value_parser = NonEmptyStringValueParser::new())]
    source: Option<String>,
    #[command(flatten)]
    connection: Connection,
}

#[derive(Deserialize)]
struct Answer {
    events: Vec<Found>,
    truncated: bool,
}

#[derive(Deserialize)]
struct Found {
    partition: u32,
    offset: u64,
    stored_at: String,
    event: Box<RawValue>,
}

pub fn run(Arguments { topic, id, source, connection }: Arguments) -> anyhow::Result<()> {
    let query = query([("id", Some(id.as_str())), ("source", source.as_deref())]);
    let answer = Admin::new(&connection)?.get(&format!("{}/events?{query}", topic::path(&topic)))?;
    let Answer { events, truncated } = answer.parse()?;
    if connection.json {
        output::print(answer.text.trim_end())?;
    }
    for Found { partition, offset, stored_at, event } in events.iter().filter(|_| !connection.json) {
        output::print(&format!("{topic}/{partition}@{offset}  {stored_at}  {}", printable(event.get())))?;
    }
    if truncated {
        output::note(&format!("There are more than these {}; see --source", counted(events.len() as u64, "event")));
    }
    let from = source.map(|source| format!(" and the source {source:?}")).unwrap_or_default();
    ensure!(!events.is_empty(), "no event that {topic} keeps has the id {id:?}{from}");
    Ok(())
}
