//! `weirline scheduled`: list and cancel the events that wait for their `deliverafter`.

use clap::builder::NonEmptyStringValueParser;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use super::dlq::query;
use super::topic;
use crate::admin::Admin;
use crate::connection::Connection;
use crate::output::{self, counted};
use crate::{compose, values};

#[derive(clap::Args)]
pub struct Arguments {
    #[command(subcommand)]
    action: Action,
    #[command(flatten)]
    connection: Connection,
}

#[derive(clap::Subcommand)]
enum Action {
    /// List a topic's scheduled events, the earliest first; --json adds the events
    #[command(visible_alias = "ls")]
    List(Listing),
    /// Cancel a scheduled event, so that it never enters its topic
    Cancel {
        /// The topic's name
        #[arg(value_parser = values::name)]
        topic: String,
        /// The event's id
        #[arg(long, value_parser = NonEmptyStringValueParser::new(), allow_hyphen_values = true)]
        id: String,
        /// The event's source
        #[arg(long, default_value = compose::SOURCE, value_parser = NonEmptyStringValueParser::new())]
        source: String,
    },
}

#[derive(clap::Args)]
struct Listing {
    /// The topic's name
    #[arg(value_parser = values::name)]
    topic: String,
    /// Only the event with this id
    #[arg(long, value_parser = NonEmptyStringValueParser::new(), allow_hyphen_values = true)]
    id: Option<String>,
    /// That event's source [default: /weirline/cli]
    #[arg(long, requires = "id", value_parser = NonEmptyStringValueParser::new())]
    source: Option<String>,
    /// The most to list
    #[arg(long, value_name = "N", default_value_t = 100, value_parser = clap::value_parser!(u64).range(1..))]
    max: u64,
    /// Go on after an earlier listing, which printed this value
    #[arg(long, value_name = "NEXT")]
    after: Option<String>,
}

/// Events stay text, so that they keep their key order and long numbers.
#[derive(Default, Deserialize, Serialize)]
struct Page {
    events: Vec<Box<RawValue>>,
    count: u64,
    next: Option<String>,
}

/// What the table shows. The event's data is skipped, however deeply it nests.
#[derive(Deserialize)]
struct Scheduled {
    deliver_after: String,
    event: Identity,
}

#[derive(Deserialize)]
struct Identity {
    source: String,
    id: String,
    r#type: String,
}

pub fn run(Arguments { action, connection }: Arguments) -> anyhow::Result<()> {
    let admin = Admin::new(&connection)?;
    match action {
        Action::List(listing) => {
            let page = fetch(&admin, listing)?;
            output::print(&if connection.json { serde_json::to_string(&page)? } else { describe(&page)? })?;
            if let Some(next) = page.next {
                output::note(&format!("There are {} in all; go on with --after {next}", page.count));
            }
            Ok(())
        }
        Action::Cancel { topic, id, source } => {
            let query = query([("source", Some(source.as_str())), ("id", Some(id.as_str()))]);
            let answer = admin.delete(&format!("{}/scheduled?{query}", topic::path(&topic)))?;
            admin.print(&answer, |answer| {
                format!("Cancelled {}", counted(answer["cancelled"].as_u64().unwrap_or_default(), "scheduled event"))
            })
        }
    }
}

fn fetch(admin: &Admin, Listing { topic, id, source, max, after }: Listing) -> anyhow::Result<Page> {
    let source = id.is_some().then(|| source.as_deref().unwrap_or(compose::SOURCE));
    let mut all = Page { next: after, ..Page::default() };
    loop {
        let left = (max - all.events.len() as u64).to_string();
        let query = query([
            ("source", source),
            ("id", id.as_deref()),
            ("after", all.next.as_deref()),
            ("max", Some(left.as_str())),
        ]);
        let page: Page = admin.get(&format!("{}/scheduled?{query}", topic::path(&topic)))?.parse()?;
        all.events.extend(page.events);
        (all.count, all.next) = (page.count, page.next);
        if all.next.is_none() || all.events.len() as u64 >= max {
            return Ok(all);
        }
    }
}

fn describe(page: &Page) -> anyhow::Result<String> {
    let listed: Vec<Scheduled> =
        page.events.iter().map(|it| serde_json::from_str(it.get())).collect::<Result<_, _>>()?;
    let row = |Scheduled { deliver_after, event }| [deliver_after, event.source, event.id, event.r#type];
    Ok(output::table(["deliver_after", "source", "id", "type"], listed.into_iter().map(row)))
}
