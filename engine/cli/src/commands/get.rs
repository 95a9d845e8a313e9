//! `weirline get`: prints the latest event of a key in a compacted topic.

use anyhow::Context;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::value::RawValue;
use weirline_record::{Limits, json};

use crate::admin::Admin;
use crate::commands::topic;
use crate::connection::Connection;
use crate::{output, values};

#[derive(clap::Args)]
pub struct Arguments {
    /// The topic's name
    #[arg(value_parser = values::name)]
    topic: String,
    /// The event's partitionkey
    #[arg(value_parser = clap::builder::NonEmptyStringValueParser::new())]
    key: String,
    /// Print only the event's data
    #[arg(long, conflicts_with = "json")]
    raw: bool,
    #[command(flatten)]
    connection: Connection,
}

#[derive(serde::Deserialize)]
struct Found<'a> {
    #[serde(borrow)]
    event: &'a RawValue,
}

pub fn run(Arguments { topic, key, raw, connection }: Arguments) -> anyhow::Result<()> {
    let path = format!("{}/keys/{}", topic::path(&topic), utf8_percent_encode(&key, NON_ALPHANUMERIC));
    let answer = Admin::new(&connection)?.get(&path)?;
    if connection.json {
        return output::print(answer.text.trim_end());
    }
    let Found { event } = answer.parse()?;
    let event = json::parse_event(event.get().as_bytes(), &Limits::FORMAT).context("the answer holds no CloudEvent")?;
    let mut line = Vec::new();
    output::push_event(event.view(), raw, &mut line);
    output::write(&line).map(drop)
}
