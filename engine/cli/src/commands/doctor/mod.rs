//! `weirline doctor`: examines a host, its node's settings and its cluster, and gives the remedy for each finding.
//!
//! It changes nothing and takes no lock, so it may run beside a node.

mod bundle;
mod disk;
mod finding;
mod host;
mod peers;
mod secrets;

use std::path::{Path, PathBuf};

use anyhow::ensure;
use serde_json::json;
use weirline_node::{Flags, Outline};

use self::finding::{Check, Finding, Level};
use self::peers::Cluster;
use crate::connection::Connection;
use crate::output::{self, counted};

/// Where the package keeps the node's file.
const INSTALLED_SETTINGS: &str = "/etc/weirline/weirline.toml";

#[derive(clap::Args)]
pub struct Arguments {
    /// The node's settings file [default: /etc/weirline/weirline.toml, if it exists]
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Examine this data directory, in place of those in the settings
    #[arg(long, value_name = "DIR")]
    data_dir: Option<PathBuf>,
    /// Make only these checks
    #[arg(long, value_name = "CHECKS", value_delimiter = ',')]
    only: Vec<Check>,
    /// Also write a support bundle, a .tar.gz without secrets or events
    #[arg(long, value_name = "FILE")]
    bundle: Option<PathBuf>,
    #[command(flatten)]
    connection: Connection,
}

pub fn run(Arguments { config, data_dir, only, bundle, connection }: Arguments) -> anyhow::Result<()> {
    let installed = Path::new(INSTALLED_SETTINGS);
    // One that this user may not see is a finding, not a reason to examine the defaults.
    let config = config.or_else(|| installed.try_exists().unwrap_or(true).then(|| installed.into()));
    let loaded = Outline::load(&Flags { config: config.clone(), data_dir: data_dir.clone(), ..Flags::default() });
    let outline = loaded.as_ref().ok();
    let cores = outline.map_or(1, |outline| outline.cores);
    let data_dirs = outline.map_or_else(|| Vec::from_iter(data_dir), |outline| outline.data_dirs.clone());
    let cluster = Cluster::new(&connection, outline)?;

    let mut findings = Vec::new();
    for &check in <Check as clap::ValueEnum>::value_variants() {
        // Other checks lean on the settings, so a fault in those is never left out.
        if !(only.is_empty() || only.contains(&check) || check == Check::Settings && outline.is_none()) {
            continue;
        }
        let verdicts = match check {
            Check::Settings => vec![host::settings(config.as_deref(), &loaded)],
            Check::Certificates => host::certificates(outline.map_or(&[], |outline| &outline.expiries)),
            Check::Kernel => vec![host::kernel()],
            Check::IoUring => vec![host::io_uring()],
            Check::Memlock => vec![host::memlock(cores)],
            Check::Descriptors => vec![host::descriptors()],
            Check::FileSystem => data_dirs.iter().flat_map(|directory| disk::file_system(directory)).collect(),
            Check::Sync => data_dirs.iter().map(|directory| disk::sync_latency(directory)).collect(),
            Check::UdpBuffers => vec![host::udp_buffers()],
            Check::Offloads => host::offloads(),
            Check::Clock => vec![host::clock()],
            Check::Peers => cluster.examine(outline.map_or(&[], |outline| &outline.seeds)),
        };
        findings.extend(verdicts.into_iter().map(|verdict| Finding { check, verdict }));
    }

    let count = |level| findings.iter().filter(|finding| finding.verdict.level == level).count() as u64;
    let (failures, warnings) = (count(Level::Failure), count(Level::Warning));
    let text = findings.iter().map(Finding::to_string).collect::<Vec<_>>().join("\n");
    output::print(&if connection.json {
        json!({"findings": findings, "failures": failures, "warnings": warnings}).to_string()
    } else {
        format!("{text}\n\n{}, {}", counted(failures, "failure"), counted(warnings, "warning"))
    })?;
    if let Some(path) = bundle {
        let given = connection.current_token()?;
        let tokens = [given.as_deref(), outline.and_then(|outline| outline.admin_token.as_deref())];
        let sources = bundle::Sources {
            report: &text,
            settings: config.as_deref(),
            data_dirs: &data_dirs,
            cluster: &cluster,
            tokens: tokens.into_iter().flatten().collect(),
        };
        bundle::write(&path, &sources)?;
        output::note(&format!("Wrote the support bundle {}", path.display()));
    }
    ensure!(failures == 0, "{} failed", counted(failures, "check"));
    Ok(())
}
