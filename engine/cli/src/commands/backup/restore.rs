//! `weirline restore`. The whole file is checked before the cluster is touched.

use std::collections::BTreeSet;
use std::path::PathBuf;

use anyhow::Context;

use super::archive::{self, Contents};
use crate::admin::Admin;
use crate::connection::Connection;
use crate::output;

#[derive(clap::Args)]
pub struct Arguments {
    /// A file that `weirline backup` wrote
    file: PathBuf,
    /// Only check the file and say what it holds; this needs no server
    #[arg(long)]
    check: bool,
    #[command(flatten)]
    connection: Connection,
}

pub fn run(Arguments { file, check, connection }: Arguments) -> anyhow::Result<()> {
    let Contents { snapshot, encoded_snapshot, progress } = archive::read(&file, |_, _| Ok(()))?;
    if check {
        return progress.print("The backup is sound. It has", &snapshot, &file, connection.json);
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
    progress.print("Restored", &snapshot, &file, connection.json)
}
