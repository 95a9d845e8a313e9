//! The support bundle: what somebody who cannot log in needs to see. It holds no token, key or event.

use std::fs::{self, OpenOptions};
use std::io::{self, Read};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::SystemTime;

use anyhow::Context;
use flate2::Compression;
use flate2::write::GzEncoder;

use super::peers::Cluster;
use super::secrets::Secrets;

const FOLDER: &str = "weirline-support";
const SYSTEM_FILES: &[&str] = &[
    "/etc/os-release",
    "/proc/version",
    "/proc/cpuinfo",
    "/proc/meminfo",
    "/proc/loadavg",
    "/proc/diskstats",
    "/proc/interrupts",
    "/proc/net/snmp",
    "/proc/net/dev",
];
const ROUTES: [(&str, &str); 3] =
    [("cluster.json", "/v1/cluster"), ("health.json", "/v1/cluster/health"), ("metrics.txt", "/metrics")];
const FILE_LIMIT_BYTES: u64 = 4 << 20;
const LISTED_FILES: usize = 50_000;

pub struct Sources<'a> {
    pub report: &'a str,
    pub settings: Option<&'a Path>,
    pub data_dirs: &'a [PathBuf],
    pub cluster: &'a Cluster,
    pub tokens: Vec<&'a str>,
}

pub fn write(path: &Path, sources: &Sources<'_>) -> anyhow::Result<()> {
    let mut secrets = Secrets::new(&sources.tokens);
    let mut files: Vec<(String, anyhow::Result<String>)> = vec![
        ("doctor.txt".into(), Ok(format!("weirline {}\n{}\n", env!("CARGO_PKG_VERSION"), sources.report))),
        ("data-files.txt".into(), Ok(list(sources.data_dirs))),
        ("journal.txt".into(), journal()),
    ];
    if let Some(settings) = sources.settings {
        files.push(("settings.toml".into(), read(settings).map(|text| secrets.take_from_settings(&text))));
    }
    files.extend(ROUTES.map(|(name, route)| (name.into(), sources.cluster.get(route))));
    files.extend(SYSTEM_FILES.iter().map(|file| (format!("host{file}"), read(file.as_ref()))));
    let files = files.into_iter().map(|(name, text)| match text {
        Ok(text) => (name, secrets.strike_from(&text)),
        Err(error) => (format!("{name}.missing"), secrets.strike_from(&format!("{error:#}\n"))),
    });
    pack(path, files).with_context(|| format!("cannot write the bundle {}", path.display()))
}

fn pack(path: &Path, files: impl Iterator<Item = (String, String)>) -> io::Result<()> {
    let file = OpenOptions::new().write(true).create_new(true).mode(0o600).open(path)?;
    let mut archive = tar::Builder::new(GzEncoder::new(file, Compression::default()));
    for (name, text) in files {
        let mut header = tar::Header::new_gnu();
        header.set_size(text.len() as u64);
        header.set_mode(0o600);
        header.set_mtime(SystemTime::UNIX_EPOCH.elapsed().map_or(0, |since| since.as_secs()));
        archive.append_data(&mut header, format!("{FOLDER}/{name}"), text.as_bytes())?;
    }
    archive.into_inner()?.finish()?.sync_all()
}

fn read(path: &Path) -> anyhow::Result<String> {
    let mut bytes = Vec::new();
    fs::File::open(path)?.take(FILE_LIMIT_BYTES).read_to_end(&mut bytes)?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

fn journal() -> anyhow::Result<String> {
    let arguments = ["--unit=weirline", "--lines=10000", "--output=cat", "--no-pager"];
    let output = Command::new("journalctl").args(arguments).stdin(Stdio::null()).output().context("journalctl")?;
    Ok(String::from_utf8_lossy(&[output.stderr, output.stdout].concat()).into_owned())
}

/// The size and name of each file. None is opened.
fn list(data_dirs: &[PathBuf]) -> String {
    let (mut waiting, mut found) = (data_dirs.to_vec(), Vec::new());
    while let Some(directory) = waiting.pop().filter(|_| found.len() < LISTED_FILES) {
        for entry in fs::read_dir(directory).into_iter().flatten().flatten().take(LISTED_FILES - found.len()) {
            match entry.metadata() {
                Ok(metadata) if metadata.is_dir() => waiting.push(entry.path()),
                Ok(metadata) => found.push((entry.path(), metadata.len())),
                // Retention has just deleted it.
                Err(_) => {}
            }
        }
    }
    found.sort();
    found.iter().map(|(path, bytes)| format!("{bytes:>12} {}\n", path.display())).collect()
}
