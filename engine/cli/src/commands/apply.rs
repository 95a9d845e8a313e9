//! `weirline apply`: makes the cluster match a file.
//!
//! The whole file is checked and compared before the first change. Deletions come last, and only with `--prune`.

use std::path::PathBuf;

use anyhow::{Context, ensure};
use serde_json::json;

use super::manifest::file;
use super::manifest::live::Cluster;
use super::manifest::plan::{Action, Difference, Plan, Step};
use crate::admin::Admin;
use crate::confirm::Consent;
use crate::connection::Connection;
use crate::output::{self, counted};
use crate::{change, text};

const FILE_BYTES: usize = 16 << 20;

#[derive(clap::Args)]
pub struct Arguments {
    /// YAML or JSON, as `export` writes it; - is the standard input
    #[arg(long, short)]
    file: PathBuf,
    /// Show what would change, and change nothing
    #[arg(long)]
    dry_run: bool,
    /// Also delete what the file lacks, with its events; on a terminal it asks first
    #[arg(long)]
    prune: bool,
    /// Store schemas that would refuse data which their present versions take
    #[arg(long)]
    force: bool,
    #[command(flatten)]
    consent: Consent,
    #[command(flatten)]
    connection: Connection,
}

pub fn run(Arguments { file, dry_run, prune, force, consent, connection }: Arguments) -> anyhow::Result<()> {
    let (name, input) = text::open(&file)?;
    let text = text::read(input, FILE_BYTES).with_context(|| format!("cannot read {name}"))?;
    let cluster = Cluster::open(&connection)?;
    let wanted = file::read(&text, &cluster).with_context(|| name.clone())?;
    let live = cluster.manifest(wanted.tenants.is_some())?;
    let Plan { changes: mut steps, deletions: mut unlisted } = Plan::between(&live, &wanted, &cluster).context(name)?;
    for step in &mut steps {
        if let Some(cause) = &step.needs_force {
            ensure!(force, "{}: {cause}; to store it all the same, give --force", step.title());
            step.path.push_str("?force=true");
        }
    }
    if prune {
        let titles: Vec<_> = unlisted.iter().map(Step::title).collect();
        let loss = (!dry_run && !titles.is_empty()).then(|| format!("The file lacks {}", titles.join(", ")));
        consent.obtain_for("Delete them?", || Ok(loss))?;
        steps.append(&mut unlisted);
    }

    let mut done = 0;
    for of_tenant in steps.chunk_by(|one, next| one.tenant == next.tenant) {
        let admin = cluster.admin(of_tenant[0].tenant.as_deref())?;
        for step in of_tenant {
            if !dry_run {
                let failed = || {
                    format!("stopped after {done} of {}, at {}", counted(steps.len() as u64, "change"), step.title())
                };
                carry_out(&admin, step).with_context(failed)?;
            }
            if !connection.json {
                output::print(&describe(step))?;
            }
            done += 1;
        }
    }

    let count = |action| steps.iter().filter(|step| step.action == action).count();
    let [created, updated, deleted] = [Action::Create, Action::Update, Action::Delete].map(count);
    let changed = created + updated + deleted > 0;
    if connection.json {
        let unlisted: Vec<_> =
            unlisted.iter().map(|it| json!({"kind": it.kind, "tenant": it.tenant, "name": it.name})).collect();
        let report = json!({"changed": changed, "dry_run": dry_run, "changes": steps, "unlisted": unlisted});
        return output::print(&report.to_string());
    }
    if !unlisted.is_empty() {
        output::note(&format!(
            "note: the cluster has {} more than the file; --dry-run --prune lists them",
            unlisted.len()
        ));
    }
    output::print(&match (changed, dry_run) {
        (false, _) => "Nothing to change".to_owned(),
        (true, true) => format!("Would create {created}, change {updated} and delete {deleted}"),
        (true, false) => format!("Created {created}, changed {updated} and deleted {deleted}"),
    })
}

fn carry_out(admin: &Admin, step: &Step) -> anyhow::Result<()> {
    if step.action == Action::Delete { admin.delete(&step.path) } else { admin.put(&step.path, &step.body) }.map(drop)
}

fn describe(step: &Step) -> String {
    let title = match step.action {
        Action::Create => format!("+ {}", step.title()),
        Action::Update => format!("~ {}", step.title()),
        Action::Resend => format!(
            "= {}: its {} cannot be compared, and are sent again",
            step.title(),
            if step.kind == "link" { "credentials" } else { "sink's secrets" }
        ),
        Action::Delete => format!("- {}", step.title()),
    };
    let line = |(name, Difference { from, to }): (&String, &Difference)| {
        let [from, to] = [from, to].map(|value| output::printable(&change::shown(name, value)));
        if step.action == Action::Create {
            format!("\n    {name}: {to}")
        } else {
            format!("\n    {name}: {from} -> {to}")
        }
    };
    title + &step.settings.iter().map(line).collect::<String>()
}
