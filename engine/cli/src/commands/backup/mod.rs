//! `weirline backup`: copies a running node or cluster to a directory, to S3 or to one file, and lists and prunes backups.

mod file;
mod outside;
pub mod restore;
mod summary;

use std::path::{Path, PathBuf};

use anyhow::{Context, bail, ensure};
use clap::{ArgGroup, value_parser};
use serde_json::{Value, json};
use weirline_backup::copier::{self, Keep, Repository};

use self::outside::{Api, Place, Process};
use crate::admin::Admin;
use crate::connection::Connection;
use crate::output::{self, cell, counted, items};
use crate::values;

#[derive(clap::Args)]
#[command(group = ArgGroup::new("kept").multiple(true))]
pub struct Arguments {
    /// A directory (one that exists, or with / at its end) or s3://bucket/prefix, which gets only what has changed.
    /// Any other name is a file to write, a tar archive
    place: PathBuf,
    /// Afterwards, delete all but this many of the newest backups
    #[arg(long, value_name = "N", group = "kept", value_parser = value_parser!(u64).range(1..))]
    keep: Option<u64>,
    /// Afterwards, delete the backups that are older than this, but never the newest, nor those of --keep
    #[arg(long, value_name = "DURATION", group = "kept", value_parser = values::duration_ms)]
    keep_for: Option<u64>,
    /// Copy all events anew, and use none of an earlier backup
    #[arg(long)]
    full: bool,
    /// Only list the backups; this needs no server
    #[arg(long, conflicts_with_all = ["kept", "full", "force", "prune"])]
    list: bool,
    /// Only delete by --keep and --keep-for; this needs no server
    #[arg(long, requires = "kept", conflicts_with_all = ["full", "force"])]
    prune: bool,
    /// Replace a file that exists, once the new backup is whole
    #[arg(long)]
    force: bool,
    #[command(flatten)]
    connection: Connection,
}

pub fn run(Arguments { place, keep, keep_for, full, list, prune, force, connection }: Arguments) -> anyhow::Result<()> {
    let keep = keep.or(keep_for).map(|_| Keep { newest: keep.unwrap_or(0), within_ms: keep_for.unwrap_or(0) });
    let show = |answer: &Value, text: String| output::print(&if connection.json { answer.to_string() } else { text });
    outside::finish(async {
        let repository = match Place::of(&place)? {
            Place::Repository(repository) => repository,
            Place::File(_) if list || keep.is_some() => {
                bail!("{0} is no directory; only a directory, such as {0}/, or S3 has several backups", place.display())
            }
            Place::File(file) => {
                let summary = to_file(&file, force, &connection).await?;
                return show(&summary, summary::describe("Backed up", &summary));
            }
        };
        if list {
            let backups = listing(&repository, &place).await?;
            return show(&json!({"backups": backups}), describe_listing(&backups));
        }
        let (mut answer, mut lines) = (json!({}), Vec::new());
        if !prune {
            answer = summary::of(&repository.add(&Api(Admin::new(&connection)?), full).await?, &place);
            lines.push(summary::describe("Backed up", &answer));
        }
        if let Some(keep) = keep {
            let failed = if prune { "cannot prune" } else { "the backup is stored, but the old ones cannot be pruned" };
            let pruned = repository.prune(keep).await.context(failed)?;
            let (backups, freed) = (counted(pruned.backups, "backup"), summary::size(&pruned.bytes.into()));
            lines.push(format!("Pruned {backups} and {freed}, and kept {}", pruned.kept));
            answer["pruned"] = json!(pruned);
        }
        show(&answer, lines.join("\n"))
    })
}

async fn to_file(file: &Path, force: bool, connection: &Connection) -> anyhow::Result<Value> {
    let is_plain = file.as_os_str() != "-" && file.metadata().map_or(true, |found| found.is_file());
    ensure!(is_plain, "{} is not a plain file; name the file to write", file.display());
    ensure!(force || !file.exists(), "{} exists; name another file, or replace it with --force", file.display());
    let api = Api(Admin::new(connection)?);
    let manifest = copier::take(&api, &Process, &mut file::Writer::create(file)?).await?;
    Ok(summary::of(&manifest, file))
}

async fn listing(repository: &Repository, place: &Path) -> anyhow::Result<Value> {
    let mut backups = Vec::new();
    let visited = repository.visit(|manifest| match manifest {
        Ok(manifest) => backups.push(summary::of(&manifest, place)),
        Err(error) => output::note(&format!("warning: {error}")),
    });
    visited.await?;
    Ok(backups.into())
}

fn describe_listing(backups: &Value) -> String {
    let row = |it: &Value| {
        let [number, taken, cluster, events] = ["backup", "taken", "cluster", "events"].map(|member| cell(&it[member]));
        [number, taken, cluster, events, summary::size(&it["bytes"]), summary::size(&it["added_bytes"])]
    };
    match items(backups) {
        [] => "There are no backups".to_owned(),
        backups => output::table(["backup", "taken", "cluster", "events", "size", "added"], backups.iter().map(row)),
    }
}
