//! `weirline link`: create, list, show, update, promote and delete links from other clusters.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::Context;
use serde_json::{Value, json};

use crate::admin::{Admin, Answer};
use crate::confirm::Consent;
use crate::connection::Connection;
use crate::output::{self, cell, counted, items};
use crate::{text, values};

const FILE_BYTES: usize = 64 << 10;
/// How long `create` and `update` wait to say whether the source answers.
const CONNECT_LIMIT: Duration = Duration::from_secs(8);
const POLL: Duration = Duration::from_millis(100);

#[derive(clap::Args)]
pub struct Arguments {
    #[command(subcommand)]
    action: Action,
    #[command(flatten)]
    connection: Connection,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Mirror another cluster's topics here
    #[command(visible_alias = "add")]
    Create(Change),
    /// List the links, with their states and lags
    #[command(visible_alias = "ls")]
    List,
    /// Show a link, and the lag of each of its topics
    #[command(visible_aliases = ["describe", "info"])]
    Show(Link),
    /// Change the given settings and keep the others. A link that has diverged goes on, if the logs agree
    Update(Change),
    /// Stop mirroring, and let this cluster take publishes and consumers. It cannot be undone
    Promote(Parting),
    /// Delete a link. Unless it was promoted, its topics stay read-only
    #[command(visible_alias = "rm")]
    Delete(Parting),
}

#[derive(clap::Args)]
struct Link {
    /// The link's name
    #[arg(value_parser = values::name)]
    name: String,
}

#[derive(clap::Args)]
struct Parting {
    #[command(flatten)]
    link: Link,
    #[command(flatten)]
    consent: Consent,
}

#[derive(clap::Args)]
#[command(after_help = "--server, --token, --ca and --tenant are this cluster's, which receives.")]
struct Change {
    #[command(flatten)]
    link: Link,
    /// A node of the source, or several with commas between
    #[arg(long, visible_alias = "from", value_name = "URL")]
    source: Option<String>,
    /// The topics to mirror: a name, in which each * stands for any run of characters
    #[arg(long, value_name = "PATTERN", value_parser = values::name_or_pattern)]
    topics: Option<String>,
    /// A token of the source, with the mirror or the consume grant on those topics
    #[arg(long, value_name = "TOKEN", env = "WEIRLINE_SOURCE_TOKEN", hide_env_values = true)]
    source_token: Option<String>,
    /// A file that holds that token; - is the standard input
    #[arg(long, value_name = "FILE")]
    source_token_file: Option<PathBuf>,
    /// The authority of the source's certificates, in PEM
    #[arg(long, value_name = "FILE")]
    source_ca: Option<PathBuf>,
    /// The source's tenant, if the token is its admin token
    #[arg(long, value_name = "NAME", value_parser = values::name)]
    source_tenant: Option<String>,
}

fn read(path: &Path) -> anyhow::Result<String> {
    let (name, file) = text::open(path)?;
    text::read(file, FILE_BYTES).with_context(|| format!("cannot read {name}"))
}

impl Change {
    fn body(&self) -> anyhow::Result<Value> {
        let token = self.source_token_file.as_deref().map(read).transpose()?.or(self.source_token.clone());
        Ok(values::given([
            ("server", self.source.clone().map(Value::from)),
            ("topics", self.topics.clone().map(Value::from)),
            ("token", token.map(|token| token.trim().into())),
            ("ca", self.source_ca.as_deref().map(read).transpose()?.map(Value::from)),
            ("tenant", self.source_tenant.clone().map(Value::from)),
        ]))
    }
}

pub fn path(link: &str) -> String {
    format!("/v1/links/{link}")
}

pub fn run(arguments: Arguments) -> anyhow::Result<()> {
    let admin = Admin::new(&arguments.connection)?;
    match arguments.action {
        Action::Create(change) => put(&admin, &change),
        Action::List => admin.print(&admin.get("/v1/links")?, |list| describe_list(&list["links"])),
        Action::Show(Link { name }) => admin.print(&admin.get(&path(&name))?, describe),
        Action::Update(change) => {
            // The PUT alone would create a link under a mistyped name.
            admin.get(&path(&change.link.name))?;
            put(&admin, &change)
        }
        Action::Promote(Parting { link: Link { name }, consent }) => {
            consent.obtain_for("Promote it?", || {
                let link = admin.get(&path(&name))?.json()?;
                let loss = format!("Link {name} is {}, {}, and will copy no more", cell(&link["state"]), behind(&link));
                Ok(Some(loss).filter(|_| link["state"] != "promoted"))
            })?;
            admin.print(&admin.post(&format!("{}/promote", path(&name)), &json!({}))?, |link| {
                let topics = counted(items(&link["mirrors"]).len() as u64, "topic");
                match link["mirrors"] == json!([]) {
                    true => format!("Link {name} is promoted"),
                    false => format!("Promoted link {name}, with {topics}; it was {}", behind(link)),
                }
            })
        }
        Action::Delete(Parting { link: Link { name }, consent }) => {
            let link = admin.get(&path(&name))?.json()?;
            let is_promoted = link["state"] == "promoted";
            let loss = format!("Link {name} will copy no more, and the source will keep no events for it");
            consent.obtain(|| Ok(Some(loss).filter(|_| !is_promoted)))?;
            admin.print(&admin.delete(&path(&name))?, |_| format!("Deleted link {name}"))?;
            if !is_promoted && !items(&link["mirrors"]).is_empty() {
                output::note("note: its topics stay read-only; delete them, or create the link again and promote it");
            }
            if link["state"] != "running" && !link["problem"].is_null() {
                output::note(&format!(
                    "note: if the source is out of reach, delete its subscriptions link.{name}.* there"
                ));
            }
            Ok(())
        }
    }
}

fn put(admin: &Admin, change: &Change) -> anyhow::Result<()> {
    let (name, give_up_at) = (&change.link.name, Instant::now() + CONNECT_LIMIT);
    let verb = if admin.put(&path(name), &change.body()?)?.created { "Created" } else { "Updated" };
    let shown: Answer = loop {
        let answer = admin.get(&path(name))?;
        if answer.json()?["state"] != "connecting" || Instant::now() >= give_up_at {
            break answer;
        }
        std::thread::sleep(POLL);
    };
    admin.print(&shown, |link| {
        let mirrors = counted(items(&link["mirrors"]).len() as u64, "topic");
        format!("{verb} link {name}; it is {}, with {mirrors}", cell(&link["state"]))
    })?;
    if let Some(problem) = shown.json()?["problem"].as_str() {
        output::note(&format!("warning: {problem}"));
    }
    Ok(())
}

fn lag_time(view: &Value) -> String {
    view["lag_seconds"].as_f64().map_or("-".to_owned(), |seconds| format!("{seconds:.1} s"))
}

fn behind(link: &Value) -> String {
    match (link["lag_events"].as_u64().filter(|&events| events > 0), link["lag_seconds"].is_null()) {
        (_, true) => "behind by an unknown amount".to_owned(),
        (Some(events), false) => format!("{} and at least {} behind", lag_time(link), counted(events, "event")),
        (None, false) if link["lag_seconds"] == 0.0 => "not behind".to_owned(),
        (None, false) => format!("up to {} behind", lag_time(link)),
    }
}

fn describe_list(links: &Value) -> String {
    let row = |link: &Value| {
        let [name, server, topics, state, lag] =
            ["name", "server", "topics", "state", "lag_events"].map(|it| cell(&link[it]));
        [name, server, topics, state, lag, lag_time(link)]
    };
    output::table(["name", "source", "topics", "state", "lag_events", "lag_time"], items(links).iter().map(row))
}

fn describe(link: &Value) -> String {
    let settings = output::properties([
        ("Name", cell(&link["name"])),
        ("Source", cell(&link["server"])),
        ("Source tenant", cell(&link["tenant"])),
        ("Topics", cell(&link["topics"])),
        ("Token", cell(&link["has_token"])),
        ("Own authority", cell(&link["ca"].is_string().into())),
        ("State", cell(&link["state"])),
        ("Problem", cell(&link["problem"])),
        ("Lag events", cell(&link["lag_events"])),
        ("Lag time", lag_time(link)),
    ]);
    let row = |it: &Value| [cell(&it["topic"]), cell(&it["lag_events"]), lag_time(it), cell(&it["problem"])];
    match items(&link["mirrors"]) {
        [] => settings,
        mirrors => {
            format!(
                "{settings}\n\n{}",
                output::table(["topic", "lag_events", "lag_time", "problem"], mirrors.iter().map(row))
            )
        }
    }
}
