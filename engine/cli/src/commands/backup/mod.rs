//! `weirline backup`: copies a running node or cluster to one file.

mod archive;
pub mod restore;

use std::ops::Range;
use std::path::PathBuf;

use anyhow::{Context, bail, ensure};
use weirline_backup::{Fit, GroupId, Piece, Planner, ROUNDS, Snapshot, Step};
use weirline_record::Offset;

use self::archive::{Progress, Writer};
use crate::admin::{Admin, Problem};
use crate::connection::Connection;
use crate::output;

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

pub fn run(Arguments { file, force, connection }: Arguments) -> anyhow::Result<()> {
    let is_plain = file.as_os_str() != "-" && file.metadata().map_or(true, |found| found.is_file());
    ensure!(is_plain, "{} is not a plain file; name the file to write", file.display());
    ensure!(force || !file.exists(), "{} exists; name another file, or replace it with --force", file.display());
    let admin = Admin::new(&connection)?;
    let (mut writer, mut progress) = (Writer::create(&file)?, Progress::default());
    let (mut planner, mut latest) = (Planner::default(), None);
    let fit = loop {
        match planner.next_step() {
            Step::Snapshot => {
                if latest.is_some() {
                    output::note("events were deleted meanwhile; catching up with a newer snapshot");
                }
                let encoded = admin.transfer("/v1/backup", None)?;
                let snapshot = Snapshot::decode(&encoded).context("the server's snapshot cannot be read")?;
                planner.begin_round(&snapshot);
                latest = Some((snapshot, encoded));
            }
            Step::Piece(group, offsets) => {
                copy_piece(&admin, group, offsets, &mut planner, &mut writer, &mut progress).with_context(|| {
                    let mut topics = latest.iter().flat_map(|(snapshot, _)| &snapshot.topics);
                    let name = topics.find(|topic| topic.id == group.topic).map_or("", |topic| &topic.name);
                    format!("cannot copy topic {name:?}")
                })?;
            }
            Step::End(fit) => break fit,
        }
    };
    let Some((snapshot, encoded)) = latest.filter(|_| fit != Fit::Deleted) else {
        bail!("topics were deleted during each of {ROUNDS} attempts; try again when that has stopped")
    };
    if fit == Fit::Overtaken {
        output::note(
            "warning: retention kept overtaking the backup; after a restore, consumers are told of a gap where events \
             were settled and deleted while it ran",
        );
    }
    writer.finish(&encoded)?;
    archive::print_summary("Backed up", &progress.summary(&snapshot, &file), connection.json)
}

fn copy_piece(
    admin: &Admin,
    GroupId { topic, partition }: GroupId,
    Range { start, end }: Range<Offset>,
    planner: &mut Planner,
    writer: &mut Writer,
    progress: &mut Progress,
) -> anyhow::Result<()> {
    let path = format!("/v1/backup/pieces?log={topic}-{partition}&offset={start}&until={end}");
    let encoded = match admin.transfer(&path, None) {
        Err(error) if error.downcast_ref::<Problem>().is_some_and(|it| it.status == 404) => {
            planner.note_deletion();
            return Ok(());
        }
        other => other?,
    };
    let piece = Piece::decode(&encoded).context("the server's piece cannot be read")?;
    ensure!(planner.add(&piece), "the server sent another piece than was asked for");
    progress.add(&piece)?;
    writer.add_piece(&piece, &encoded)
}
