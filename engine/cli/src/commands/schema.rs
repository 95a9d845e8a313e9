//! `weirline schema`: set, list, show and delete the JSON Schemas of a topic's event types.

use std::path::PathBuf;

use anyhow::Context;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::Value;

use super::topic;
use crate::admin::Admin;
use crate::connection::Connection;
use crate::output::{self, cell};
use crate::{text, values};

/// Far more than the server takes, which then names its own limit.
const FILE_BYTES: usize = 1 << 20;

#[derive(clap::Args)]
pub struct Arguments {
    #[command(subcommand)]
    action: Action,
    #[command(flatten)]
    connection: Connection,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Give an event type a schema, or a new version of it
    #[command(visible_aliases = ["put", "create", "update"])]
    Set {
        #[command(flatten)]
        schema: Schema,
        /// A JSON Schema for the events' data; - is the standard input
        #[arg(long, short)]
        file: PathBuf,
        /// Store it even if it would refuse data that the present version takes
        #[arg(long)]
        force: bool,
        /// Check it, and change nothing
        #[arg(long)]
        dry_run: bool,
    },
    /// List a topic's schemas
    #[command(visible_alias = "ls")]
    List {
        /// The topic's name
        #[arg(value_parser = values::name)]
        topic: String,
    },
    /// Print a schema
    #[command(visible_aliases = ["describe", "info"])]
    Show(Schema),
    /// Stop checking the events of a type
    #[command(visible_alias = "rm")]
    Delete(Schema),
}

#[derive(clap::Args)]
struct Schema {
    /// The topic's name
    #[arg(value_parser = values::name)]
    topic: String,
    /// The events' type, such as order.created
    #[arg(value_name = "TYPE", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    event_type: String,
}

pub fn collection(topic: &str) -> String {
    format!("{}/schemas", topic::path(topic))
}

pub fn path(topic: &str, event_type: &str) -> String {
    format!("{}/{}", collection(topic), utf8_percent_encode(event_type, NON_ALPHANUMERIC))
}

pub fn run(arguments: Arguments) -> anyhow::Result<()> {
    let admin = Admin::new(&arguments.connection)?;
    match arguments.action {
        Action::Set { schema: Schema { topic, event_type }, file, force, dry_run } => {
            let (name, input) = text::open(&file)?;
            let schema = text::read(input, FILE_BYTES).with_context(|| format!("cannot read {name}"))?;
            let schema: Value = serde_json::from_str(&schema).with_context(|| format!("{name} is not JSON"))?;
            let answer =
                admin.put(&format!("{}?force={force}&dry_run={dry_run}", path(&topic, &event_type)), &schema)?;
            admin.print(&answer, |stored| {
                let verb = if dry_run { "would have" } else { "has" };
                format!(
                    "In topic {topic}, {} {verb} version {} of its schema",
                    cell(&stored["type"]),
                    stored["version"]
                )
            })
        }
        Action::List { topic } => admin
            .print(&admin.get(&collection(&topic))?, |list| output::table_of(["type", "version"], &list["schemas"])),
        Action::Show(Schema { topic, event_type }) => {
            admin.print(&admin.get(&path(&topic, &event_type))?, |stored| format!("{:#}", stored["schema"]))
        }
        Action::Delete(Schema { topic, event_type }) => admin.print(&admin.delete(&path(&topic, &event_type))?, |_| {
            format!("Deleted the schema for {} of topic {topic}", output::printable(&event_type))
        }),
    }
}
