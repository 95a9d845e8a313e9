//! Reading a journal that is no longer written, for the logs whose manifests name it.
//!
//! A log takes the commits that continue it. If one is missing, or a block that might have held one cannot be read, the
//! log is in doubt. As in a segment, bad bytes with a later write after them were synced, and are damage.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use futures_util::{StreamExt, TryStreamExt, stream};

use super::format::{self, Block, Link, Summary};
use crate::error::optional;
use crate::format::{BLOCK, is_zero};
use crate::scan::{EIO, SWEEP_BYTES, read_what_is_left};
use crate::{BLOCK_BYTES, Disk, DiskFile, Entry, LogPosition, manifest};

pub(super) const FOLDER: &str = "journals";
const EXTENSION: &str = ".journal";
const MANIFESTS_AT_ONCE: usize = 16;

pub(super) fn file_name(id: u64) -> String {
    format!("{id:016x}{EXTENSION}")
}

/// Where a journal is if it is in the same data directory as the log.
pub(crate) fn path_beside(log: &Path, id: u64) -> PathBuf {
    let data_dir = log.parent().filter(|parent| parent.file_name().is_some()).and_then(Path::parent);
    data_dir.map_or_else(|| log.join("../.."), Path::to_owned).join(FOLDER).join(file_name(id))
}

/// What a journal adds to a log.
#[derive(Default)]
pub(crate) struct Replay {
    pub entries: Vec<Entry>,
    pub commit_index: u64,
    /// Set if more may have been acknowledged.
    pub doubt: Option<Doubt>,
}

pub(crate) struct Doubt {
    /// From the start of the journal's file.
    pub byte: u64,
    /// Where the log would end, if that is known.
    pub last: Option<LogPosition>,
    /// What is missing is known to have been synced.
    pub is_damage: bool,
}

#[derive(Clone, Copy)]
struct Spot {
    position: u64,
    byte: u64,
    was_synced: bool,
}

#[derive(Clone)]
struct Found {
    spot: Spot,
    summary: Summary,
    entries: Option<Vec<Entry>>,
}

/// All that a journal says about one log.
#[derive(Clone)]
struct Trace {
    commits: Vec<Found>,
    /// The first unreadable block after those. An earlier one shows as a gap between them, if it held any.
    hole: Option<Spot>,
}

impl Trace {
    fn replay(self, mut end: LogPosition) -> Replay {
        let (mut replay, written) = (Replay::default(), end.index);
        for Found { spot, summary, entries } in self.commits.into_iter().filter(|it| it.summary.after.index > written) {
            let follows = replay.doubt.is_none() && summary.before == end;
            if let Some(entries) = entries.filter(|_| follows) {
                replay.entries.extend(entries);
                (end, replay.commit_index) = (summary.after, summary.commit_index.min(summary.after.index));
            } else {
                replay.put_in_doubt(spot, Some(summary.after), !follows);
            }
        }
        if let Some(hole) = self.hole {
            replay.put_in_doubt(hole, None, false);
        }
        replay
    }
}

impl Replay {
    /// A commit after a gap proves that what the gap held was synced.
    fn put_in_doubt(&mut self, spot: Spot, last: Option<LogPosition>, is_after_gap: bool) {
        let doubt = self.doubt.get_or_insert(Doubt { byte: spot.byte, last, is_damage: false });
        doubt.last = last;
        doubt.is_damage |= spot.was_synced || is_after_gap;
    }
}

#[derive(Default)]
struct Contents {
    commits: BTreeMap<u64, Vec<Found>>,
    /// In the order of their positions.
    holes: Vec<Spot>,
}

impl Contents {
    fn trace(&self, link: Link) -> Trace {
        let commits = self.commits.get(&link.key).cloned().unwrap_or_default();
        let from = commits.last().map_or(link.from, |found| found.spot.position);
        Trace { commits, hole: self.holes.iter().find(|hole| hole.position >= from).copied() }
    }
}

/// The sound blocks of a file by their positions, wherever they lie.
#[derive(Default)]
struct Blocks {
    sound: BTreeMap<u64, Block>,
    /// The places in the file that hold neither a sound block nor zeros.
    bad_slots: BTreeSet<u64>,
    /// The device gave an error, which no torn write explains.
    is_unreadable: bool,
}

async fn read_blocks(file: &dyn DiskFile, id: u64, size: u64) -> io::Result<Blocks> {
    let mut blocks = Blocks::default();
    for start in (0..size).step_by(SWEEP_BYTES) {
        let length = (size - start).min(SWEEP_BYTES as u64) as usize;
        let bytes = match file.read(start, length).await {
            Err(error) if error.raw_os_error() == Some(EIO) => {
                blocks.is_unreadable = true;
                read_what_is_left(file, start, length).await?
            }
            other => other?,
        };
        for (slot, chunk) in (start / BLOCK..).zip(bytes.chunks(BLOCK_BYTES)).filter(|(_, chunk)| !is_zero(chunk)) {
            if let Some(block) = Block::decode(id, bytes.slice_ref(chunk))? {
                blocks.sound.insert(block.position, block);
            } else {
                blocks.bad_slots.insert(slot);
            }
        }
    }
    Ok(blocks)
}

async fn read_contents(file: Option<Rc<dyn DiskFile>>, link: Link) -> io::Result<Contents> {
    let (size, blocks) = match file {
        Some(file) => {
            let size = file.size().await?;
            (size, read_blocks(&*file, link.file, size).await?)
        }
        None => (0, Blocks::default()),
    };
    let Blocks { sound, bad_slots, is_unreadable } = blocks;
    let (tail, last) = sound.last_key_value().map_or((0, 0..0), |(_, block)| (block.tail, block.write.clone()));
    let slot = |position: u64| position % link.blocks.max(1);
    let spot =
        |position| Spot { position, byte: slot(position) * BLOCK, was_synced: position < last.start || is_unreadable };

    let (mut contents, mut position) = (Contents::default(), tail.max(last.end.saturating_sub(link.blocks)));
    while position < last.end {
        let first = sound.get(&position).filter(|block| block.write.start == position);
        let write = first.map_or(position..position + 1, |block| block.write.clone());
        let left = write.clone().map_while(|at| sound.get(&at).filter(|block| block.write == write));
        match format::decode_content(&left.map(|block| &block.payload[..]).collect::<Vec<_>>().concat()) {
            None => contents.holes.push(spot(position)),
            Some(commits) => commits.into_iter().for_each(|(summary, entries)| {
                contents.commits.entry(summary.key).or_default().push(Found { spot: spot(position), summary, entries });
            }),
        }
        position = write.end;
    }
    if size / BLOCK < link.blocks {
        contents.holes.push(Spot { position: u64::MAX, byte: size, was_synced: true });
    } else if bad_slots.contains(&slot(last.end)) {
        // The next write went here. It may have covered any log, even one that joined while it was under way.
        contents.holes.push(Spot { position: u64::MAX, ..spot(last.end) });
    }
    Ok(contents)
}

async fn links_of(disk: &dyn Disk, logs: &[PathBuf]) -> io::Result<Vec<(Link, PathBuf)>> {
    let read = |log: &PathBuf| {
        let log = log.clone();
        async move { io::Result::Ok(Vec::from_iter(manifest::links(disk, &log).await?.iter().map(|it| (*it, log.clone())))) }
    };
    stream::iter(logs).map(read).buffer_unordered(MANIFESTS_AT_ONCE).try_concat().await
}

/// Finds a log's commits in the journal that it names. Clones share what has been read ahead.
#[derive(Clone, Default)]
pub struct Replays {
    data_dirs: Rc<[PathBuf]>,
    /// By file and key.
    read_ahead: Rc<RefCell<BTreeMap<(u64, u64), Trace>>>,
}

impl Replays {
    /// It looks in a log's own data directory, and then in these, from which the log may have been moved.
    pub fn new(data_dirs: &[PathBuf]) -> Replays {
        Replays { data_dirs: data_dirs.into(), read_ahead: Rc::default() }
    }

    /// Reads each journal once for all of `logs`, none of which may be open. An error is left for their opening to meet.
    pub async fn read_ahead(&self, disk: &dyn Disk, logs: &[PathBuf]) {
        let mut links = links_of(disk, logs).await.unwrap_or_default();
        // The logs of one folder find the same file.
        links.sort_by(|one, other| (one.0.file, one.1.parent()).cmp(&(other.0.file, other.1.parent())));
        for sharing in links.chunk_by(|one, other| (one.0.file, one.1.parent()) == (other.0.file, other.1.parent())) {
            if let Ok(contents) = self.read(disk, &sharing[0].1, sharing[0].0).await {
                let traces = sharing.iter().map(|(link, _)| ((link.file, link.key), contents.trace(*link)));
                self.read_ahead.borrow_mut().extend(traces);
            }
        }
    }

    /// Frees what has been read ahead.
    pub fn clear(&self) {
        self.read_ahead.take();
    }

    async fn read(&self, disk: &dyn Disk, log: &Path, link: Link) -> io::Result<Contents> {
        let elsewhere = self.data_dirs.iter().map(|data_dir| data_dir.join(FOLDER).join(file_name(link.file)));
        for path in std::iter::once(path_beside(log, link.file)).chain(elsewhere) {
            if let Some(file) = optional(disk.open(&path).await)? {
                return read_contents(Some(file), link).await;
            }
        }
        read_contents(None, link).await
    }

    /// What the journal adds to the log in `directory`, whose segments end at `end`.
    pub(crate) async fn replay(
        &self,
        disk: &dyn Disk,
        directory: &Path,
        link: Link,
        end: LogPosition,
    ) -> io::Result<Replay> {
        let known = self.read_ahead.borrow().get(&(link.file, link.key)).cloned();
        let trace = match known {
            Some(trace) => trace,
            None => self.read(disk, directory, link).await?.trace(link),
        };
        Ok(trace.replay(end))
    }
}

/// The journals that earlier runs of a node left behind.
pub struct OldJournals(Vec<PathBuf>);

impl OldJournals {
    /// It must be called before any journal runs in these directories.
    pub async fn list(disk: &dyn Disk, data_dirs: &[PathBuf]) -> io::Result<OldJournals> {
        let mut paths = Vec::new();
        for folder in data_dirs.iter().map(|data_dir| data_dir.join(FOLDER)) {
            let entries = optional(disk.list(&folder).await)?.unwrap_or_default();
            paths.extend(entries.iter().filter(|it| it.name.ends_with(EXTENSION)).map(|it| folder.join(&it.name)));
        }
        Ok(OldJournals(paths))
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Deletes those that none of `logs` names, which must be all of the node's logs. They may be open.
    pub async fn remove_unneeded(self, disk: &dyn Disk, logs: &[PathBuf]) -> io::Result<()> {
        let needed: BTreeSet<String> =
            links_of(disk, logs).await?.iter().map(|(link, _)| file_name(link.file)).collect();
        for path in self.0.iter().filter(|path| !needed.iter().any(|name| path.ends_with(name))) {
            disk.remove(path).await?;
        }
        Ok(())
    }
}
