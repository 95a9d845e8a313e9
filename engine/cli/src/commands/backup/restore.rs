//! `weirline restore`. The whole file is checked before the cluster is touched, and what could act by itself
//! afterwards is held until `--resume`.

use std::collections::BTreeSet;
use std::path::PathBuf;

use anyhow::Context;
use serde_json::{Value, json};

use super::archive::{self, Contents};
use crate::admin::Admin;
use crate::connection::Connection;
use crate::output::{self, cell, items};
use crate::values::{show_bytes, show_duration};

const HELD: &str = "These are held until `weirline restore --resume`. First change or delete the sinks that this cluster\n\
    must not call, lengthen the retention of what must stay, and revoke the tokens that were revoked after the backup.";

#[derive(clap::Args)]
pub struct Arguments {
    /// A file that `weirline backup` wrote
    #[arg(required_unless_present_any = ["held", "resume"])]
    file: Option<PathBuf>,
    /// Only check the file and say what it holds; this needs no server
    #[arg(long)]
    check: bool,
    /// List the sinks, retention and tokens that a restore holds
    #[arg(long, conflicts_with_all = ["file", "check", "resume"])]
    held: bool,
    /// Release them: sinks are sent to, retention deletes, and the tokens are admitted
    #[arg(long, conflicts_with_all = ["file", "check"])]
    resume: bool,
    #[command(flatten)]
    connection: Connection,
}

pub fn run(Arguments { file, check, held: _, resume, connection }: Arguments) -> anyhow::Result<()> {
    let Some(file) = file else {
        let admin = Admin::new(&connection)?;
        return match resume {
            true => admin.print(&admin.post("/v1/restore/resume", &json!({}))?, |hold| describe(hold, "Released:")),
            false => admin.print(&admin.get("/v1/restore")?, |hold| describe(hold, HELD)),
        };
    };
    let Contents { snapshot, encoded_snapshot, progress } = archive::read(&file, |_, _| Ok(()))?;
    let mut summary = progress.summary(&snapshot, &file);
    if check {
        return archive::print_summary("The backup is sound. It has", &summary, connection.json);
    }
    let admin = Admin::new(&connection)?;
    admin.transfer("/v1/restore/begin", Some(&encoded_snapshot))?;
    output::note("the file is sound; copying its events");
    // A topic that was deleted during the backup has pieces in the file, and no place in its snapshot.
    let wanted: BTreeSet<_> = snapshot.partitions().map(|(group, ..)| group).collect();
    let filled = archive::read(&file, |piece, encoded| match wanted.contains(&piece.group) {
        true => admin.transfer("/v1/restore/pieces", Some(encoded)).map(drop),
        false => Ok(()),
    });
    let finished = filled.and_then(|_| admin.transfer("/v1/restore/finish", Some(&encoded_snapshot)));
    finished.context("the restore is unfinished, and goes on if this command is run again")?;
    let hold = admin.get("/v1/restore").and_then(|answer| answer.json());
    summary["hold"] = hold.context("the backup is restored, and `weirline restore --held` lists what is held")?;
    archive::print_summary("Restored", &summary, connection.json)?;
    if connection.json { Ok(()) } else { output::print(&format!("\n{}", describe(&summary["hold"], HELD))) }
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
        ("retention", "Retention", output::table(["tenant", "topic", "age", "size"], retention)),
        ("tokens", "Tokens", output::table_of(["tenant", "id", "name", "expires_at"], &hold["tokens"])),
    ];
    sections.into_iter().fold(lead.to_owned(), |text, (member, title, table)| match items(&hold[member]) {
        [] => format!("{text}\n\n{title}: none"),
        _ => format!("{text}\n\n{title}:\n{table}"),
    })
}
