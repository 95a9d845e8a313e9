//! A backup's file: a tar archive of each partition's pieces, in order, and last the snapshot that they belong to.
//!
//! Every member has its own version and checksum. A file that lacks a piece or the snapshot does not pass for a backup.

use std::collections::BTreeMap;
use std::fs::{self, File, OpenOptions};
use std::io::{BufReader, BufWriter, Read};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, bail, ensure};
use serde_json::{Value, json};
use weirline_backup::{GroupId, MAX_PART_BYTES, Piece, Snapshot};
use weirline_record::{Offset, time};

use crate::output::{self, cell, counted, items};

const SNAPSHOT: &str = "snapshot";

/// How far each partition's pieces reach.
#[derive(Default)]
pub struct Progress(BTreeMap<GroupId, Copied>);

#[derive(Clone, Copy, Default)]
struct Copied {
    end: Offset,
    events: u64,
}

impl Progress {
    fn end_of(&self, group: GroupId) -> Offset {
        self.0.get(&group).map_or(Offset(0), |copied| copied.end)
    }

    pub fn add(&mut self, piece: &Piece) -> anyhow::Result<()> {
        let copied = self.0.entry(piece.group).or_default();
        ensure!(piece.from == copied.end, "it starts at offset {}, where {} is due", piece.from, copied.end);
        let whole = piece.spans.iter().filter(|span| !span.batch.is_empty());
        (copied.end, copied.events) =
            (piece.end(), copied.events + whole.map(|span| u64::from(span.events)).sum::<u64>());
        Ok(())
    }

    /// What the backup holds.
    pub fn summary(&self, snapshot: &Snapshot, file: &Path) -> Value {
        let mut topics: BTreeMap<_, (&str, usize, u64)> = BTreeMap::new();
        for (group, topic, _) in snapshot.partitions().filter(|(_, topic, _)| !topic.is_internal) {
            let events = self.0.get(&group).map_or(0, |copied| copied.events);
            topics.entry(topic.id).or_insert((&topic.name, topic.partitions.len(), 0)).2 += events;
        }
        let (events, taken) =
            (topics.values().map(|topic| topic.2).sum::<u64>(), time::format_rfc3339(snapshot.taken_ms));
        let row = |&(name, partitions, events): &(&str, usize, u64)| json!({"name": name, "partitions": partitions, "events": events});
        json!({
            "file": file.to_string_lossy(), "bytes": fs::metadata(file).map(|file| file.len()).ok(),
            "cluster": snapshot.cluster, "taken": taken, "events": events, "subscriptions": snapshot.subscriptions,
            "topics": topics.values().map(row).collect::<Vec<_>>(),
        })
    }
}

/// Prints a [`Progress::summary`], after `verb`.
pub fn print_summary(verb: &str, summary: &Value, json: bool) -> anyhow::Result<()> {
    if json {
        return output::print(&summary.to_string());
    }
    let (topics, number) = (items(&summary["topics"]), |name: &str| summary[name].as_u64().unwrap_or(0));
    output::print(&format!(
        "{verb} {} with {} and {}, as of {}",
        counted(topics.len() as u64, "topic"),
        counted(number("events"), "event"),
        counted(number("subscriptions"), "subscription"),
        cell(&summary["taken"]),
    ))?;
    if topics.is_empty() {
        return Ok(());
    }
    output::print(&output::table_of(["name", "partitions", "events"], &summary["topics"]))
}

/// Writes under a temporary name, so that a file with the real one is always whole.
pub struct Writer {
    archive: tar::Builder<BufWriter<File>>,
    partial: PathBuf,
    path: PathBuf,
}

impl Writer {
    pub fn create(path: &Path) -> anyhow::Result<Writer> {
        let partial = path.with_added_extension("partial");
        let _ = fs::remove_file(&partial);
        // It holds every tenant's events, and the secrets of webhooks.
        let file = OpenOptions::new().write(true).create_new(true).mode(0o600).open(&partial);
        let file = file.with_context(|| format!("cannot create {}", partial.display()))?;
        Ok(Writer { archive: tar::Builder::new(BufWriter::new(file)), partial, path: path.to_owned() })
    }

    pub fn add_piece(&mut self, piece: &Piece, encoded: &[u8]) -> anyhow::Result<()> {
        let GroupId { topic, partition } = piece.group;
        self.add(&format!("partitions/{topic}-{partition}/{:020}", piece.from.0), encoded)
    }

    pub fn finish(mut self, snapshot: &[u8]) -> anyhow::Result<()> {
        self.add(SNAPSHOT, snapshot)?;
        let mut store = || {
            self.archive.finish()?;
            std::io::Write::flush(self.archive.get_mut())?;
            self.archive.get_ref().get_ref().sync_all()?;
            fs::rename(&self.partial, &self.path)?;
            File::open(std::path::absolute(&self.path)?.parent().unwrap_or(Path::new("/")))?.sync_all()
        };
        store().with_context(|| format!("cannot write {}", self.path.display()))
    }

    fn add(&mut self, name: &str, bytes: &[u8]) -> anyhow::Result<()> {
        let mut header = tar::Header::new_gnu();
        header.set_size(bytes.len() as u64);
        header.set_mode(0o600);
        self.archive
            .append_data(&mut header, name, bytes)
            .with_context(|| format!("cannot write {}", self.partial.display()))
    }
}

impl Drop for Writer {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.partial);
    }
}

/// What a sound file holds.
pub struct Contents {
    pub snapshot: Snapshot,
    pub encoded_snapshot: Vec<u8>,
    pub progress: Progress,
}

/// Checks the whole file, and gives each piece to `take` on the way.
pub fn read(path: &Path, mut take: impl FnMut(&Piece, &[u8]) -> anyhow::Result<()>) -> anyhow::Result<Contents> {
    let shown = path.display();
    let file = File::open(path).with_context(|| format!("cannot read {shown}"))?;
    ensure!(file.metadata()?.is_file(), "{shown} is not a file; a backup is read twice, so it cannot come from a pipe");
    let (mut archive, mut progress) = (tar::Archive::new(BufReader::new(file)), Progress::default());
    for (index, entry) in archive.entries()?.enumerate() {
        // The library's own words would quote the bytes that it found.
        let Ok(mut entry) = entry else {
            ensure!(index > 0, "{shown} is not a Weirline backup; if it is compressed, unpack it first");
            bail!("{shown} is damaged or cut short after member {index}");
        };
        let name = String::from_utf8_lossy(&entry.path_bytes()).into_owned();
        let bad = || format!("{shown} cannot be used: member {name:?}");
        let mut bytes = Vec::new();
        entry.by_ref().take(MAX_PART_BYTES as u64).read_to_end(&mut bytes).with_context(bad)?;
        ensure!(bytes.len() as u64 == entry.size(), "{} is cut short, or is no part of a backup", bad());
        if name != SNAPSHOT {
            let piece = Piece::decode(&bytes).with_context(bad)?;
            progress.add(&piece).with_context(bad)?;
            take(&piece, &bytes)?;
            continue;
        }
        let snapshot = Snapshot::decode(&bytes).with_context(bad)?;
        if let Some((group, topic, copy)) =
            snapshot.partitions().find(|(group, _, copy)| progress.end_of(*group) < copy.end)
        {
            let (partition, name) = (group.partition, &topic.name);
            bail!("{shown} lacks events of partition {partition} of topic {name:?}, before offset {}", copy.end);
        }
        return Ok(Contents { snapshot, encoded_snapshot: bytes, progress });
    }
    bail!("{shown} is cut short, or is not a Weirline backup: it has no snapshot")
}
