//! `weirline replay`: start, watch and cancel the replays of ranges of time into a subscription.

use std::time::Duration;

use anyhow::bail;
use serde_json::Value;

use super::subscription::{Filters, Source, Subscription};
use crate::admin::{Admin, Answer};
use crate::connection::Connection;
use crate::output::{self, cell, counted};
use crate::values;

const POLL: Duration = Duration::from_millis(500);
const COLUMNS: [&str; 8] = ["id", "state", "from", "to", "subscriber", "events", "remaining", "created_at"];

#[derive(clap::Args)]
pub struct Arguments {
    #[command(subcommand)]
    action: Action,
    #[command(flatten)]
    connection: Connection,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Deliver the events of a range of time again, beside the new ones; no cursor moves
    #[command(visible_alias = "create")]
    Start {
        #[command(flatten)]
        subscription: Subscription,
        /// earliest, an RFC 3339 time, or 1h for an hour ago
        #[arg(long, value_name = "POSITION", value_parser = values::position)]
        from: String,
        /// The same; events from then on are left out [default: latest]
        #[arg(long, value_name = "POSITION", value_parser = values::position)]
        to: Option<String>,
        #[command(flatten)]
        filters: Filters,
        /// Only for this subscriber
        #[arg(long, value_name = "NAME", value_parser = values::name)]
        subscriber: Option<String>,
        #[command(flatten)]
        source: Source,
        #[command(flatten)]
        waiting: Waiting,
    },
    /// List the replays that are under way, and the last that have ended
    #[command(visible_alias = "ls")]
    List(Subscription),
    /// Show how far a replay has got
    #[command(visible_aliases = ["describe", "info"])]
    Show {
        #[command(flatten)]
        replay: Replay,
        #[command(flatten)]
        waiting: Waiting,
    },
    /// Drop what is left of a replay
    Cancel(Replay),
}

#[derive(clap::Args)]
struct Replay {
    #[command(flatten)]
    subscription: Subscription,
    /// The replay's id
    id: u64,
}

#[derive(clap::Args)]
struct Waiting {
    /// Report its progress until it has ended, and fail if it was cancelled; Ctrl-C leaves it running
    #[arg(long)]
    wait: bool,
}

fn collection(subscription: &Subscription) -> String {
    format!("{}/replays", subscription.path())
}

pub fn run(arguments: Arguments) -> anyhow::Result<()> {
    let admin = Admin::new(&arguments.connection)?;
    match arguments.action {
        Action::Start { subscription, from, to, filters, subscriber, source, waiting } => {
            let body = values::given([
                ("from", Some(Value::from(from))),
                ("to", to.map(Value::from)),
                ("filters", filters.list()),
                ("subscriber", subscriber.map(Value::from)),
                ("topic", source.topic.map(Value::from)),
            ]);
            report(
                &admin,
                &subscription,
                admin.post(&format!("{}/replays", subscription.checked_path(&admin)?), &body)?,
                &waiting,
            )
        }
        Action::List(subscription) => {
            admin.print(&admin.get(&collection(&subscription))?, |list| output::table_of(COLUMNS, &list["replays"]))
        }
        Action::Show { replay: Replay { subscription, id }, waiting } => {
            report(&admin, &subscription, admin.get(&format!("{}/{id}", collection(&subscription)))?, &waiting)
        }
        Action::Cancel(Replay { subscription, id }) => {
            admin.print(&admin.delete(&format!("{}/replays/{id}", subscription.checked_path(&admin)?))?, describe)
        }
    }
}

fn report(admin: &Admin, subscription: &Subscription, mut answer: Answer, waiting: &Waiting) -> anyhow::Result<()> {
    let mut told = String::new();
    loop {
        let view = answer.json()?;
        if !waiting.wait || view["state"] != "running" {
            admin.print(&answer, describe)?;
            if waiting.wait && view["state"] == "cancelled" {
                bail!("the replay was cancelled");
            }
            return Ok(());
        }
        let progress = describe(&view);
        if progress != told {
            output::note(&progress);
            told = progress;
        }
        std::thread::sleep(POLL);
        answer = admin.get(&format!("{}/{}", collection(subscription), view["id"]))?;
    }
}

fn describe(view: &Value) -> String {
    let (id, events) = (cell(&view["id"]), counted(view["events"].as_u64().unwrap_or(0), "event"));
    match view["state"].as_str() {
        Some("done") => format!("Replay {id} is done: its range had {events}"),
        Some("cancelled") => format!("Replay {id} is cancelled, with {} of {events} left", view["remaining"]),
        _ => format!("Replay {id} is running, with {} of {events} left", view["remaining"]),
    }
}
