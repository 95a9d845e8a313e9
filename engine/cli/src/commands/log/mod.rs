//! `weirline log`: verify, dump and repair the logs of a stopped node. Only `repair` writes.

mod dump;
mod lock;
mod repair;
mod runs;

use std::path::{Path, PathBuf};
use std::rc::Rc;

use anyhow::{Context, ensure};
use serde_json::{Value, json};
use weirline_io::RealDisk;
use weirline_store::offline::{self, Report, Source};
use weirline_store::{Damage, Disk};

use crate::output::{self, counted};

#[derive(clap::Args)]
pub struct Arguments {
    #[command(subcommand)]
    action: Action,
    /// Print JSON for programs to read
    #[arg(long, global = true)]
    json: bool,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Check every checksum, and exit 1 on damage
    Verify(Directory),
    /// Print each entry as a line of JSON, going on past damage
    Dump {
        #[command(flatten)]
        directory: Directory,
        /// Print the events instead, one a line, as `publish` reads them
        #[arg(long)]
        events: bool,
    },
    /// Say what a repair would give up and, once that is accepted, make the logs usable again
    Repair {
        #[command(flatten)]
        directory: Directory,
        /// Accept the loss without being asked
        #[arg(long)]
        yes: bool,
        /// Say what would be done, and change nothing
        #[arg(long, conflicts_with = "yes")]
        dry_run: bool,
    },
}

#[derive(clap::Args)]
struct Directory {
    /// A stopped node's data directory, or one log's directory within it
    #[arg(value_name = "DIR")]
    path: PathBuf,
}

pub fn run(Arguments { action, json }: Arguments) -> anyhow::Result<()> {
    weirline_io::check_process(1)?;
    weirline_io::block_on(async move {
        let disk: Rc<dyn Disk> = Rc::new(RealDisk::new(None).context("cannot start disk I/O")?);
        let (Action::Verify(directory) | Action::Dump { directory, .. } | Action::Repair { directory, .. }) = &action;
        let logs = find_logs(&*disk, &directory.path).await?;
        let writes = matches!(action, Action::Repair { dry_run: false, .. });
        let _locks = lock::data_directories(&logs, writes)?;
        let source = Source::of(disk, &logs).await;
        match action {
            Action::Verify(_) => verify(source, &logs, json).await,
            Action::Dump { events, .. } => dump::run(source, &logs, events).await,
            Action::Repair { yes, dry_run, .. } => {
                repair::run(source, &logs, repair::Flags { yes, dry_run, json }).await
            }
        }
    })
}

/// A directory without logs is an error, so that a mistyped path does not pass for a sound one.
async fn find_logs(disk: &dyn Disk, directory: &Path) -> anyhow::Result<Vec<PathBuf>> {
    let failed = || format!("cannot read {}", directory.display());
    let logs = offline::find_logs(disk, directory).await.with_context(failed)?;
    ensure!(!logs.is_empty(), "{} holds no log; name a node's data directory", directory.display());
    Ok(logs)
}

async fn verify(source: Source, logs: &[PathBuf], json: bool) -> anyhow::Result<()> {
    let (mut reports, mut unsound) = (Vec::new(), 0);
    for log in logs {
        let (mut text, mut value) = match offline::verify(source.clone(), log).await {
            Ok(report) => (report.to_string(), report_as_json(&report)),
            Err(error) => (
                format!("{}: UNREADABLE; {error}", log.display()),
                json!({ "log": log.to_string_lossy(), "sound": false, "error": error.to_string() }),
            ),
        };
        let damaged_runs = runs::damage(log);
        if !damaged_runs.is_empty() {
            text += &format!("\n{}: DAMAGED compacted events; {}", log.display(), damaged_runs.join("; "));
            (value["sound"], value["damaged_runs"]) = (json!(false), json!(damaged_runs));
        }
        unsound += u64::from(value["sound"] != true);
        if json { reports.push(value) } else { output::print(&text)? }
    }
    let all = counted(logs.len() as u64, "log");
    if json {
        output::print(&json!({ "sound": unsound == 0, "logs": reports }).to_string())?;
    } else if unsound == 0 {
        output::print(&format!("No damage in {all}"))?;
    }
    ensure!(
        unsound == 0,
        "damage in {unsound} of {all}; a node in a cluster mends itself from its replicas, and for a lone one, \
         `weirline log repair` says what can be saved"
    );
    Ok(())
}

fn report_as_json(report: &Report) -> Value {
    let damage = |damage: &Damage| {
        json!({
            "file": damage.file.to_string_lossy(), "position": damage.position, "detail": damage.to_string(),
            "from_offset": damage.offsets.start, "to_offset": damage.offsets.end,
        })
    };
    json!({
        "log": report.directory.to_string_lossy(), "sound": report.damage.is_empty(),
        "start_offset": report.base.offset, "end_offset": report.end.offset,
        "segments": report.segments, "bytes": report.bytes,
        "damage": report.damage.iter().map(damage).collect::<Vec<_>>(),
        "torn_write": report.torn_tail.as_ref().map(ToString::to_string),
    })
}
