//! `weirline log repair`. Nothing is changed before every plan has been shown, and any loss accepted.

use std::io::{self, IsTerminal};
use std::path::PathBuf;

use anyhow::{Context, bail, ensure};
use weirline_store::offline::{self, Plan, Source};

use crate::output::{self, counted};

const METADATA_ADVICE: &str = "Later entries of the metadata log build on these, so giving them up could mix up topics \
    and cursors. Restore a backup; `weirline log dump --events` still reads each partition";

pub struct Flags {
    pub yes: bool,
    pub dry_run: bool,
    pub json: bool,
}

pub async fn run(source: Source, logs: &[PathBuf], flags: Flags) -> anyhow::Result<()> {
    // Under --json the plan is still told before the repair, beside the one JSON value at the end.
    let say = |text: &str| {
        if !flags.json {
            return output::print(text);
        }
        output::note(text);
        Ok(())
    };
    let (mut plans, mut beyond_repair) = (Vec::new(), Vec::new());
    for log in logs {
        match offline::plan_repair(source.clone(), log).await {
            Ok(plan) if plan.is_empty() => {}
            Ok(plan) if breaks_metadata(&plan) => {
                say(&format!("{}\n  {METADATA_ADVICE}", plan.report))?;
                beyond_repair.push(log.to_string_lossy());
            }
            Ok(plan) => {
                say(&plan.to_string())?;
                plans.push(plan);
            }
            Err(error) => {
                say(&format!("{}: {error}", log.display()))?;
                beyond_repair.push(log.to_string_lossy());
            }
        }
    }

    let lost_events: u64 = plans.iter().map(Plan::lost_events).sum();
    let repairs = !flags.dry_run && !plans.is_empty();
    if repairs {
        if plans.iter().any(Plan::loses_data) && !flags.yes {
            confirm()?;
        }
        for plan in &plans {
            let failed = || format!("cannot repair {}", plan.report.directory.display());
            offline::repair(source.clone(), plan).await.with_context(failed)?;
        }
        say(&format!(
            "Repaired {}, giving up {}",
            counted(plans.len() as u64, "log"),
            counted(lost_events, "known event")
        ))?;
    } else if plans.is_empty() && beyond_repair.is_empty() {
        say("Nothing to repair")?;
    }
    if flags.json {
        let logs: Vec<_> = plans.iter().map(|plan| super::report_as_json(&plan.report)).collect();
        let summary = serde_json::json!({
            "repaired": repairs, "lost_events": lost_events, "logs": logs, "beyond_repair": beyond_repair,
        });
        output::print(&summary.to_string())?;
    }
    ensure!(beyond_repair.is_empty(), "{} cannot be repaired", counted(beyond_repair.len() as u64, "log"));
    Ok(())
}

/// Whether the plan would leave a hole in the part of the metadata log that a start replays.
fn breaks_metadata(Plan { report }: &Plan) -> bool {
    let first_replayed = report.checkpoint_index.unwrap_or(0) + 1;
    std::fs::canonicalize(&report.directory).is_ok_and(|directory| directory.ends_with("metadata"))
        && report.damage.iter().any(|damage| !damage.entries.is_empty() && damage.entries.end > first_replayed)
}

fn confirm() -> anyhow::Result<()> {
    output::note(
        "This gives up data for good. If the node is in a cluster, start it instead: it mends itself from its replicas.",
    );
    if !io::stdin().is_terminal() {
        bail!("nothing was changed; to accept the loss, run it again with --yes");
    }
    crate::confirm::ask("Type yes to go on:")
}
