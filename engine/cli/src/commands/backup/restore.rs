//! `weirline restore`. A whole backup is checked before the cluster is touched, and what could act by itself
//! afterwards is held until `--resume`.

use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use serde_json::{Value, json};
use weirline_backup::copier::{self, Backup, Source};

use super::outside::{self, Api, Place};
use super::{file, summary};
use crate::admin::Admin;
use crate::connection::Connection;
use crate::output::{self, cell, items};
use crate::values::{self, show_bytes, show_duration};

const HELD: &str = "These are held until `weirline restore --resume`. First change or delete the sinks that this cluster\n\
    must not call, lengthen the retention of what must stay, and revoke the tokens that were revoked after the backup.";

#[derive(clap::Args)]
pub struct Arguments {
    /// A directory, an s3://bucket/prefix or a file that `weirline backup` wrote to
    #[arg(required_unless_present_any = ["held", "resume"])]
    place: Option<PathBuf>,
    /// Which of the backups in a directory or in S3, as `backup --list` numbers them [default: the newest that has the topic]
    #[arg(long, value_name = "N", requires = "place")]
    backup: Option<u64>,
    /// Restore only this topic, with its subscriptions, beside the topics that the cluster has
    #[arg(long, value_name = "NAME", requires = "place", conflicts_with = "check", value_parser = values::name)]
    topic: Option<String>,
    /// The name to give that topic [default: its own]
    #[arg(long = "as", value_name = "NAME", requires = "topic", value_parser = values::name)]
    name: Option<String>,
    /// Only check the backup and say what it holds; this needs no server
    #[arg(long)]
    check: bool,
    /// List what a restore holds
    #[arg(long, conflicts_with_all = ["place", "check", "resume"])]
    held: bool,
    /// Release it: sinks are sent to, links run, retention deletes, and the tokens are admitted
    #[arg(long, conflicts_with_all = ["place", "check"])]
    resume: bool,
    #[command(flatten)]
    connection: Connection,
}

pub fn run(arguments: Arguments) -> anyhow::Result<()> {
    let Some(place) = &arguments.place else {
        let admin = Admin::new(&arguments.connection)?;
        return match arguments.resume {
            true => admin.print(&admin.post("/v1/restore/resume", &json!({}))?, |hold| describe(hold, "Released:")),
            false => admin.print(&admin.get("/v1/restore")?, |hold| describe(hold, HELD)),
        };
    };
    outside::finish(async {
        match Place::of(place)? {
            Place::File(path) => {
                ensure!(arguments.backup.is_none(), "{} is no directory, so --backup has no use", path.display());
                let (reader, backup) = file::Reader::open(&path)?;
                load(&arguments, &reader, &backup, place).await
            }
            Place::Repository(repository) => {
                let number = match &arguments.topic {
                    // Backups may have been taken since it was deleted.
                    Some(topic) if arguments.backup.is_none() => {
                        let tenant = arguments.connection.in_tenant.as_deref().unwrap_or("default");
                        repository.newest_with(tenant, topic).await?
                    }
                    _ => arguments.backup,
                };
                let backup = repository.open(number).await?;
                // A topic that cannot be restored is simply deleted, and the others need not be read.
                if arguments.topic.is_none() {
                    copier::check(&repository, &backup.manifest).await?;
                }
                load(&arguments, &repository, &backup, place).await
            }
        }
    })
}

async fn load(arguments: &Arguments, source: &impl Source, backup: &Backup, place: &Path) -> anyhow::Result<()> {
    let (manifest, json) = (&backup.manifest, arguments.connection.json);
    let mut summary = summary::of(manifest, place);
    if arguments.check {
        let text = summary::describe("The backup is sound. It has", &summary);
        return output::print(&if json { summary.to_string() } else { text });
    }
    let api = Api(Admin::new(&arguments.connection)?);
    if let Some(topic) = &arguments.topic {
        let name = arguments.name.as_ref().unwrap_or(topic);
        let places = copier::restore_topic(&api, source, backup, (topic, name)).await?;
        summary = summary::of_topics(manifest, manifest.outline.topics.iter().filter(|it| it.id == places.source));
        summary["subscriptions"] = json!(places.subscriptions);
        summary["topics"].as_array_mut().into_iter().flatten().for_each(|topic| topic["name"] = json!(name));
    } else {
        output::note("the backup is sound; copying its events");
        copier::restore(&api, source, backup).await?;
    }
    let hold = api.0.get("/v1/restore").and_then(|answer| answer.json());
    summary["hold"] = hold.context("the backup is restored, and `weirline restore --held` lists what is held")?;
    let text = format!("{}\n\n{}", summary::describe("Restored", &summary), describe(&summary["hold"], HELD));
    output::print(&if json { summary.to_string() } else { text })
}

fn describe(hold: &Value, lead: &str) -> String {
    if hold["held"] != true {
        return "Nothing is held".to_owned();
    }
    let retention = items(&hold["retention"]).iter().map(|it| {
        [
            cell(&it["tenant"]),
            cell(&it["topic"]),
            show_duration(&it["retention_ms"]),
            show_bytes(&it["retention_bytes"]),
        ]
    });
    let sections = [
        ("sinks", "Sinks", output::table_of(["tenant", "topic", "subscription", "url"], &hold["sinks"])),
        ("links", "Links", output::table_of(["tenant", "name", "server"], &hold["links"])),
        ("retention", "Retention", output::table(["tenant", "topic", "age", "size"], retention)),
        ("tokens", "Tokens", output::table_of(["tenant", "id", "name", "expires_at"], &hold["tokens"])),
    ];
    sections.into_iter().fold(lead.to_owned(), |text, (member, title, table)| match items(&hold[member]) {
        [] => format!("{text}\n\n{title}: none"),
        _ => format!("{text}\n\n{title}:\n{table}"),
    })
}
