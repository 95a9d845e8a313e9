//! `weirline backup`: copies a running node or cluster to one file.
//!
//! Nothing is held still meanwhile. If retention or a deletion takes away events that the snapshot's cursors are owed,
//! a newer snapshot is taken, and only what has been added since is copied.

mod archive;
pub mod restore;

use std::path::PathBuf;

use anyhow::{Context, bail, ensure};
use weirline_backup::{GroupId, PartitionCopy, Piece, Snapshot};

use self::archive::{Progress, Writer};
use crate::admin::{Admin, Problem};
use crate::connection::Connection;
use crate::output;

const ROUNDS: u32 = 5;

#[derive(clap::Args)]
pub struct Arguments {
    /// The file to write, a tar archive
    file: PathBuf,
    /// Replace FILE if it exists, once the new backup is whole
    #[arg(long)]
    force: bool,
    #[command(flatten)]
    connection: Connection,
}

/// How well a partition's copy goes with the snapshot, from best to worst.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Fit {
    Whole,
    /// Events were settled and expired before they could be copied.
    Overtaken,
    Deleted,
}

pub fn run(Arguments { file, force, connection }: Arguments) -> anyhow::Result<()> {
    let is_plain = file.as_os_str() != "-" && file.metadata().map_or(true, |found| found.is_file());
    ensure!(is_plain, "{} is not a plain file; name the file to write", file.display());
    ensure!(force || !file.exists(), "{} exists; name another file, or replace it with --force", file.display());
    let admin = Admin::new(&connection)?;
    let (mut writer, mut progress) = (Writer::create(&file)?, Progress::default());
    for round in 1..=ROUNDS {
        let encoded = admin.transfer("/v1/backup", None)?;
        let snapshot = Snapshot::decode(&encoded).context("the server's snapshot cannot be read")?;
        let mut fit = Fit::Whole;
        for (group, topic, copy) in snapshot.partitions() {
            let copied = copy_partition(&admin, group, copy, &mut writer, &mut progress);
            fit = fit.max(copied.with_context(|| format!("cannot copy topic {:?}", topic.name))?);
        }
        if fit == Fit::Overtaken && round == ROUNDS {
            output::note(
                "warning: retention kept overtaking the backup; after a restore, consumers are told of a gap where \
                 events were settled and deleted while it ran",
            );
        } else if fit != Fit::Whole {
            output::note("events were deleted meanwhile; catching up with a newer snapshot");
            continue;
        }
        writer.finish(&encoded)?;
        return archive::print_summary("Backed up", &progress.summary(&snapshot, &file), connection.json);
    }
    bail!("topics were deleted during each of {ROUNDS} attempts; try again when that has stopped")
}

fn copy_partition(
    admin: &Admin,
    group: GroupId,
    PartitionCopy { end, owed_from }: PartitionCopy,
    writer: &mut Writer,
    progress: &mut Progress,
) -> anyhow::Result<Fit> {
    let mut fit = Fit::Whole;
    while progress.end_of(group) < end {
        let (GroupId { topic, partition }, from) = (group, progress.end_of(group));
        let path = format!("/v1/backup/pieces?log={topic}-{partition}&offset={from}&until={end}");
        let encoded = match admin.transfer(&path, None) {
            Err(error) if error.downcast_ref::<Problem>().is_some_and(|it| it.status == 404) => {
                return Ok(Fit::Deleted);
            }
            other => other?,
        };
        let piece = Piece::decode(&encoded).context("the server's piece cannot be read")?;
        ensure!(piece.group == group && piece.end() > from, "the server sent another piece than was asked for");
        progress.add(&piece)?;
        writer.add_piece(&piece, &encoded)?;
        if piece.expired > 0 && owed_from.is_some_and(|owed| owed < from + piece.expired) {
            fit = Fit::Overtaken;
        }
    }
    Ok(fit)
}
