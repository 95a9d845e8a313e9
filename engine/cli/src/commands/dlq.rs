//! `weirline dlq`: list, show, replay and purge a subscription's dead letters.

use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Deserialize;
use serde_json::Value;
use serde_json::value::RawValue;

use super::subscription::{Source, Subscription};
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
    #[command(visible_alias = "ls")]
    List(Listing),
    /// Count dead letters by reason
    Reasons {
        #[command(flatten)]
        subscription: Subscription,
        /// Only this subscriber's
        #[arg(long, value_name = "NAME", value_parser = values::name)]
        subscriber: Option<String>,
    },
    /// Show one dead letter with its event
    #[command(visible_aliases = ["describe", "info"])]
    Show {
        #[command(flatten)]
        subscription: Subscription,
        /// Whose it is, in broadcast and multicast mode
        #[arg(long, value_name = "NAME", value_parser = values::name)]
        subscriber: Option<String>,
        #[command(flatten)]
        source: Source,
        /// The event's partition
        #[arg(long, value_name = "N")]
        partition: u32,
        /// The event's offset
        #[arg(long, value_name = "N")]
        offset: u64,
    },
    /// Deliver dead letters again, to this subscription alone: all, or a selection
    Replay(Selection),
    /// Delete dead letters for good: all, or a selection
    Purge(Selection),
}

#[derive(clap::Args)]
struct Listing {
    #[command(flatten)]
    subscription: Subscription,
    /// Only this subscriber's
    #[arg(long, value_name = "NAME", value_parser = values::name)]
    subscriber: Option<String>,
    /// Only those whose event has this id
    #[arg(long, value_name = "ID", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    id: Option<String>,
    #[command(flatten)]
    narrowing: Narrowing,
    /// The latest first, instead of by subscriber, partition and offset
    #[arg(long)]
    newest: bool,
    /// The most to list
    #[arg(long, value_name = "N", default_value_t = 1000, value_parser = clap::value_parser!(u64).range(1..))]
    max: u64,
    /// Go on after an earlier listing, which printed this value
    #[arg(long, value_name = "NEXT")]
    after: Option<String>,
}

#[derive(clap::Args)]
struct Selection {
    #[command(flatten)]
    subscription: Subscription,
    /// Only this subscriber's
    #[arg(long, value_name = "NAME", value_parser = values::name)]
    subscriber: Option<String>,
    #[command(flatten)]
    source: Source,
    /// Only this partition's
    #[arg(long, value_name = "N")]
    partition: Option<u32>,
    /// Only those at these offsets of the partition, separated by commas
    #[arg(long, value_delimiter = ',', requires = "partition")]
    offsets: Option<Vec<u64>>,
    #[command(flatten)]
    narrowing: Narrowing,
}

#[derive(clap::Args)]
struct Narrowing {
    /// Only those with this text in the reason, an attribute or the data
    #[arg(long, value_name = "TEXT", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    search: Option<String>,
    /// Only those with this reason, as `dlq reasons` prints it
    #[arg(long, value_name = "TEXT", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    reason: Option<String>,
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
    topic: Option<String>,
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
struct WholeEvent {
    event: Box<RawValue>,
}

#[derive(Deserialize)]
struct Identity {
    id: String,
    r#type: String,
}

pub fn run(arguments: Arguments) -> anyhow::Result<()> {
    let admin = Admin::new(&arguments.connection)?;
    match arguments.action {
        Action::List(listing) => {
            let page = fetch(&admin, listing)?;
            let letters = page.dead_letters.iter().map(|letter| letter.get());
            output::print(&if arguments.connection.json { serde_json::to_string(&page)? } else { describe(letters)? })?;
            if let Some(next) = page.next {
                output::note(&format!("There are more; go on with --after {next}"));
            }
            Ok(())
        }
        Action::Reasons { subscription, subscriber } => {
            let query = query([("subscriber", subscriber.as_deref())]);
            let answer = admin.get(&format!("{}/dead-letters/reasons?{query}", subscription.path()))?;
            admin.print(&answer, |counts| {
                if counts["read"] != counts["total"] {
                    output::note(&format!("These are the newest {} of {}", counts["read"], counts["total"]));
                }
                output::table_of(["count", "last_time", "reason"], &counts["reasons"])
            })
        }
        Action::Show { subscription, subscriber, source, partition, offset } => {
            anyhow::ensure!(
                source.topic.is_some() == subscription.is_over_many(),
                "--topic is needed for a subscription over many topics, and only there"
            );
            let topic = source.topic.map(|topic| topic + "/").unwrap_or_default();
            let query = query([("subscriber", subscriber.as_deref())]);
            let answer =
                admin.get(&format!("{}/dead-letters/{topic}{partition}/{offset}?{query}", subscription.path()))?;
            if arguments.connection.json {
                return output::print(answer.text.trim_end());
            }
            let WholeEvent { event } = answer.parse()?;
            output::print(&format!("{}\n\n{}", describe([answer.text.as_str()])?, output::printable(event.get())))
        }
        Action::Replay(selection) => settle(&admin, selection, "replay", "Replayed"),
        Action::Purge(selection) => settle(&admin, selection, "purge", "Purged"),
    }
}

pub(super) fn query<'a>(parameters: impl IntoIterator<Item = (&'a str, Option<&'a str>)>) -> String {
    let pair =
        |(name, value): (&str, Option<&str>)| Some(format!("{name}={}", utf8_percent_encode(value?, NON_ALPHANUMERIC)));
    parameters.into_iter().filter_map(pair).collect::<Vec<_>>().join("&")
}

fn fetch(admin: &Admin, listing: Listing) -> anyhow::Result<Page> {
    let Listing { subscription, subscriber, id, narrowing, newest, max, after } = listing;
    let mut all = Page { dead_letters: Vec::new(), next: after };
    loop {
        let wanted = PAGE_LETTERS.min(max - all.dead_letters.len() as u64).to_string();
        let query = query([
            ("max", Some(wanted.as_str())),
            ("subscriber", subscriber.as_deref()),
            ("event_id", id.as_deref()),
            ("search", narrowing.search.as_deref()),
            ("reason", narrowing.reason.as_deref()),
            ("order", newest.then_some("newest")),
            ("after", all.next.as_deref()),
        ]);
        let page: Page = admin.get(&format!("{}/dead-letters?{query}", subscription.path()))?.parse()?;
        all.dead_letters.extend(page.dead_letters);
        all.next = page.next;
        if all.next.is_none() || all.dead_letters.len() as u64 >= max {
            return Ok(all);
        }
    }
}

fn describe<'a>(letters: impl IntoIterator<Item = &'a str>) -> anyhow::Result<String> {
    let (mut rows, mut topics) = (Vec::new(), Vec::new());
    for text in letters {
        let Letter { topic, partition, offset, attempts, reason, subscriber, time, event } =
            serde_json::from_str(text)?;
        let (partition, offset, attempts) = (partition.to_string(), offset.to_string(), attempts.to_string());
        topics.push(topic);
        rows.push([partition, offset, cell(&subscriber), attempts, cell(&time), event.r#type, event.id, reason]);
    }
    let table = output::table(["partition", "offset", "subscriber", "attempts", "time", "type", "id", "reason"], rows);
    Ok(output::with_topics(table, topics))
}

/// The answer's count is named after `done`, in lower case.
fn settle(admin: &Admin, selection: Selection, route: &str, done: &str) -> anyhow::Result<()> {
    let body = values::given([
        ("subscriber", selection.subscriber.map(Value::from)),
        ("topic", selection.source.topic.map(Value::from)),
        ("partition", selection.partition.map(Value::from)),
        ("offsets", selection.offsets.map(Value::from)),
        ("search", selection.narrowing.search.map(Value::from)),
        ("reason", selection.narrowing.reason.map(Value::from)),
    ]);
    let answer = admin.post(&format!("{}/dead-letters/{route}", selection.subscription.checked_path(admin)?), &body)?;
    admin.print(&answer, |answer| {
        format!("{done} {}", counted(answer[done.to_lowercase()].as_u64().unwrap_or(0), "dead letter"))
    })
}
