//! `weirline agent`: create, list, show, update and delete A2A agents.

use std::fs::File;
use std::path::{Path, PathBuf};

use anyhow::Context;
use serde_json::{Map, Value};

use crate::admin::Admin;
use crate::change::Applied;
use crate::confirm::Consent;
use crate::connection::Connection;
use crate::output::{self, cell, items};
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
    /// Create an agent with its topics, or apply the given fields to its card if it exists
    #[command(visible_alias = "add")]
    Create(Change),
    /// List the agents, their tasks, and whether they have workers
    #[command(visible_alias = "ls")]
    List,
    /// Show an agent
    #[command(visible_aliases = ["describe", "info"])]
    Show(Agent),
    /// Change the given fields of the card and keep the others
    Update(Change),
    /// Delete an agent with its topics and tasks; on a terminal it asks first if there are tasks
    #[command(visible_alias = "rm")]
    Delete {
        #[command(flatten)]
        agent: Agent,
        #[command(flatten)]
        consent: Consent,
    },
}

#[derive(clap::Args)]
struct Agent {
    /// The agent's name
    #[arg(value_parser = values::name)]
    name: String,
}

#[derive(clap::Args)]
struct Change {
    #[command(flatten)]
    agent: Agent,
    /// A file with an A2A agent card, or some of its fields, in JSON
    #[arg(long, value_name = "FILE")]
    card: Option<PathBuf>,
    /// What the agent does; it replaces the description in the file
    #[arg(long, value_name = "TEXT")]
    description: Option<String>,
}

impl Change {
    fn body(&self) -> anyhow::Result<Value> {
        let read = |file: &Path| read_card(file).with_context(|| format!("cannot read the card {}", file.display()));
        let mut card = self.card.as_deref().map(read).transpose()?.unwrap_or_default();
        card.extend(self.description.clone().map(|text| ("description".to_owned(), text.into())));
        Ok(card.into())
    }
}

fn read_card(file: &Path) -> anyhow::Result<Map<String, Value>> {
    serde_json::from_str(&text::read(File::open(file)?, FILE_BYTES)?).context("it must be one JSON object")
}

pub fn path(agent: &str) -> String {
    format!("/v1/agents/{agent}")
}

pub fn run(arguments: Arguments) -> anyhow::Result<()> {
    let admin = Admin::new(&arguments.connection)?;
    match arguments.action {
        Action::Create(change) => {
            let name = &change.agent.name;
            let change = Applied::create(&admin, &path(name), change.body()?)?;
            admin.print(&change.answer, |agent| match change.answer.created {
                true => format!("Created agent {name}, served below /a2a/{name}/"),
                false => format!("Agent {name} already exists; {}", change.of_member(agent, "card")),
            })
        }
        Action::List => admin.print(&admin.get("/v1/agents")?, |list| {
            output::table_of(["name", "live", "unfinished_tasks", "finished_tasks"], &list["agents"])
        }),
        Action::Show(Agent { name }) => admin.print(&admin.get(&path(&name))?, describe),
        Action::Update(change) => {
            let (name, card) = (&change.agent.name, change.body()?);
            let change = Applied::update(&admin, &path(name), card)?;
            admin.print(&change.answer, |agent| format!("Agent {name}: {}", change.of_member(agent, "card")))
        }
        Action::Delete { agent: Agent { name }, consent } => {
            consent.obtain(|| {
                let agent = admin.get(&path(&name))?.json()?;
                let tasks = ["unfinished_tasks", "finished_tasks"].iter().filter_map(|kind| agent[kind].as_u64()).sum();
                Ok((tasks > 0).then(|| format!("Agent {name} holds {}", output::counted(tasks, "task"))))
            })?;
            admin.print(&admin.delete(&path(&name))?, |_| format!("Deleted agent {name}"))
        }
    }
}

fn describe(agent: &Value) -> String {
    let skills = items(&agent["card"]["skills"]).iter().map(|skill| skill["id"].clone()).collect();
    output::properties([
        ("Name", cell(&agent["name"])),
        ("Description", cell(&agent["card"]["description"])),
        ("Skills", cell(&skills)),
        ("Topic", cell(&agent["topic"])),
        ("Subscription", cell(&agent["subscription"])),
        ("Workers on nodes", cell(&agent["nodes"])),
        ("Unfinished tasks", cell(&agent["unfinished_tasks"])),
        ("Finished tasks", cell(&agent["finished_tasks"])),
        ("Ignored events", cell(&agent["ignored_events"])),
    ])
}
