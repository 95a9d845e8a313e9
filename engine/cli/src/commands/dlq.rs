//! `weirline dlq`: list, replay and purge a subscription's dead letters.

use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Deserialize;
use serde_json::Value;
use serde_json::value::RawValue;

use super::subscription::Subscription;
use crate::admin::Admin;
use crate::connection::Connection;
use crate::output::{self, cell, counted};
use crate::values;

const PAGE_LETTERS: u64 = 100;

#[derive(clap::Args)]
pub struct Arguments {
    #[command(subcommand)]
    action: Action,
    #[command(flatten)]
    connection: Connection,
}

#[derive(clap::Subcommand)]
enum Action {
    /// List dead letters with their reasons; --json adds the events
    List {
        #[command(flatten)]
        subscription: Subscription,
        /// Only this subscriber's
        #[arg(long, value_name = "NAME", value_parser = values::name)]
        subscriber: Option<String>,
        /// The most to list
        #[arg(long, value_name = "N", default_value_t = 1000, value_parser = clap::value_parser!(u64).range(1..))]
        max: u64,
        /// Go on after an earlier listing, which printed this value
        #[arg(long, value_name = "NEXT")]
        after: Option<String>,
    },
    /// Deliver dead letters again, to this subscription alone: all, or a selection
    Replay(Selection),
    /// Delete dead letters for good: all, or a selection
    Purge(Selection),
}

#[derive(clap::Args)]
struct Selection {
    #[command(flatten)]
    subscription: Subscription,
    /// Only this subscriber's
    #[arg(long, value_name = "NAME", value_parser = values::name)]
    subscriber: Option<String>,
    /// Only this partition's
    #[arg(long, value_name = "N")]
    partition: Option<u32>,
    /// Only those at these offsets of the partition, separated by commas
    #[arg(long, value_delimiter = ',', requires = "partition")]
    offsets: Option<Vec<u64>>,
}

/// Letters stay text, so that their events keep their key order and long numbers.
#[derive(Deserialize, serde::Serialize)]
struct Page {
    dead_letters: Vec<Box<RawValue>>,
    next: Option<String>,
}

/// What the table shows. The event's data is skipped, however deeply it nests.
#[derive(Deserialize)]
struct Letter {
    partition: u32,
    offset: u64,
    attempts: u32,
    reason: String,
    #[serde(default)]
    subscriber: Value,
    #[serde(default)]
    time: Value,
    event: Identity,
}

#[derive(Deserialize)]
struct Identity {
    id: String,
    r#type: String,
}

pub fn run(arguments: Arguments) -> anyhow::Result<()> {
    let admin = Admin::new(&arguments.connection)?;
    match arguments.action {
        Action::List { subscription, subscriber, max, after } => {
            let page = fetch(&admin, &subscription, subscriber, max, after)?;
            output::print(&if arguments.connection.json { serde_json::to_string(&page)? } else { describe(&page)? })?;
            if let Some(next) = page.next {
                output::note(&format!("There are more; go on with --after {next}"));
            }
            Ok(())
        }
        Action::Replay(selection) => settle(&admin, selection, "replay", "Replayed"),
        Action::Purge(selection) => settle(&admin, selection, "purge", "Purged"),
    }
}

fn fetch(
    admin: &Admin,
    subscription: &Subscription,
    subscriber: Option<String>,
    max: u64,
    after: Option<String>,
) -> anyhow::Result<Page> {
    let mut all = Page { dead_letters: Vec::new(), next: after };
    loop {
        let wanted = PAGE_LETTERS.min(max - all.dead_letters.len() as u64);
        let mut path = format!("{}/dead-letters?max={wanted}", subscription.path());
        for (name, value) in [("subscriber", &subscriber), ("after", &all.next)] {
            path.extend(value.iter().map(|value| format!("&{name}={}", utf8_percent_encode(value, NON_ALPHANUMERIC))));
        }
        let page: Page = admin.get(&path)?.parse()?;
        all.dead_letters.extend(page.dead_letters);
        all.next = page.next;
        if all.next.is_none() || all.dead_letters.len() as u64 >= max {
            return Ok(all);
        }
    }
}

fn describe(page: &Page) -> anyhow::Result<String> {
    let mut rows = Vec::new();
    for text in &page.dead_letters {
        let Letter { partition, offset, attempts, reason, subscriber, time, event } = serde_json::from_str(text.get())?;
        let (partition, offset, attempts) = (partition.to_string(), offset.to_string(), attempts.to_string());
        rows.push([partition, offset, cell(&subscriber), attempts, cell(&time), event.r#type, event.id, reason]);
    }
    Ok(output::table(["partition", "offset", "subscriber", "attempts", "time", "type", "id", "reason"], rows))
}

/// The answer's count is named after `done`, in lower case.
fn settle(admin: &Admin, selection: Selection, route: &str, done: &str) -> anyhow::Result<()> {
    let body = values::given([
        ("subscriber", selection.subscriber.map(Value::from)),
        ("partition", selection.partition.map(Value::from)),
        ("offsets", selection.offsets.map(Value::from)),
    ]);
    let answer = admin.post(&format!("{}/dead-letters/{route}", selection.subscription.path()), &body)?;
    admin.print(&answer, |answer| {
        format!("{done} {}", counted(answer[done.to_lowercase()].as_u64().unwrap_or(0), "dead letter"))
    })
}
