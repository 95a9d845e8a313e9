//! Reading a compacted partition's runs. Bytes that this replica lacks, or has damaged, are read from another.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::io;
use std::ops::Range;
use std::path::Path;
use std::rc::Rc;

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use weirline_archive::{BlockInfo, HEAD_BYTES, RunIndex, StoredBatch};
use weirline_control::{Compacted, CompactedRun, RunId};
use weirline_core::{Code, Core, Problem, Request};
use weirline_record::{BatchBuilder, Offset};
use weirline_replica::GroupId;
use weirline_store::Entry;

use super::files::RUN_EXTENSION;
use super::list_of;
use crate::machine::NO_PRODUCER;
use crate::replicas::{Replica, Replicas};

/// Blocks of up to this size together are decompressed on the core.
const QUICK_BYTES: u64 = 256 << 10;
/// More than any block, and less than a frame between nodes.
const MOST_READ_BYTES: u64 = 56 << 20;

pub(super) fn file_name(id: RunId) -> String {
    format!("{:012}-{:016x}{RUN_EXTENSION}", id.version, id.random)
}

pub(super) fn id_of(file_name: &str) -> Option<RunId> {
    let (version, random) = file_name.strip_suffix(RUN_EXTENSION)?.split_once('-')?;
    Some(RunId { version: version.parse().ok()?, random: u64::from_str_radix(random, 16).ok()? })
}

/// What a replica knows of its files.
#[derive(Default)]
pub(super) struct RunFiles {
    /// Those that were there when the directory was last listed, and those written since.
    pub(super) present: RefCell<BTreeSet<RunId>>,
    /// They stay until they are replaced, since their other blocks may be the last copies.
    pub(super) damaged: RefCell<BTreeSet<RunId>>,
    pub(super) copying: super::copies::Copying,
    last_index: RefCell<Option<(RunId, Rc<RunIndex>)>>,
}

impl RunFiles {
    pub(super) fn has(&self, id: RunId) -> bool {
        self.present.borrow().contains(&id) && !self.damaged.borrow().contains(&id)
    }

    pub(super) fn missing<'a>(&'a self, list: &'a Compacted) -> impl Iterator<Item = &'a CompactedRun> {
        list.runs.iter().filter(|run| !self.has(run.id))
    }

    pub(super) fn note_written(&self, id: RunId) {
        self.present.borrow_mut().insert(id);
        self.damaged.borrow_mut().remove(&id);
    }
}

/// To any replica: some bytes of its file of a run, unchecked.
#[derive(Clone, Serialize, Deserialize)]
struct ReadRun {
    group: GroupId,
    id: RunId,
    bytes: Range<u64>,
}

#[derive(Serialize, Deserialize)]
struct RunBytes(#[serde(skip)] Vec<Bytes>);

impl Request for ReadRun {
    const NAME: &'static str = "compaction.read_run";
    type Response = RunBytes;

    fn response_payload(bytes: &mut RunBytes) -> Option<&mut Vec<Bytes>> {
        Some(&mut bytes.0)
    }
}

pub(super) fn register(core: &Core, replicas: &Rc<Replicas>) {
    core.peers.handle(replicas, |replicas, ReadRun { group, id, bytes }| async move {
        // Its runs are good even if its log cannot be opened.
        let directory = replicas.held.borrow().get(&group).map(|held| held.directory.clone());
        let directory = directory.ok_or_else(|| replicas.core.leaders.not_leader(group))?;
        let read = read_file(&replicas.core, &directory, id, bytes).await;
        read.map(|bytes| RunBytes(vec![bytes])).map_err(|error| Problem::unavailable(error.to_string()))
    });
}

async fn read_file(core: &Core, directory: &Path, id: RunId, bytes: Range<u64>) -> io::Result<Bytes> {
    let length = bytes.end.saturating_sub(bytes.start).min(MOST_READ_BYTES) as usize;
    core.disk.open(&directory.join(file_name(id))).await?.read(bytes.start, length).await
}

/// One run, as a replica reads it.
#[derive(Clone, Copy)]
pub(super) struct Source<'a> {
    pub(super) core: &'a Core,
    pub(super) replica: &'a Replica,
    pub(super) run: &'a CompactedRun,
}

impl Source<'_> {
    /// What `check` makes of the first copy of `bytes` that it takes.
    async fn read<T>(self, bytes: Range<u64>, check: impl Fn(Bytes) -> Result<T, String>) -> Result<T, Problem> {
        let (Source { core, replica, run }, local) = (self, &self.replica.compaction);
        let path = || local.directory.join(file_name(run.id));
        let own = read_file(core, &local.directory, run.id, bytes.clone()).await;
        let cause = match own.map_err(|error| error.to_string()).and_then(&check) {
            Ok(checked) => return Ok(checked),
            Err(cause) => cause,
        };
        let is_listed = list_of(core, replica.id).runs_from(run.offsets.start).first() == Some(run);
        if is_listed && local.runs.has(run.id) && local.runs.damaged.borrow_mut().insert(run.id) {
            tracing::error!("{} cannot be read, and is copied from another replica: {cause}", path().display());
        }
        let mut others = core.leaders.holders_of(replica.id);
        others.retain(|other| other.node != core.address.node);
        others.sort_by_key(|other| !core.view.state().is_live(other.node));
        for other in others {
            let request = ReadRun { group: replica.id, id: run.id, bytes: bytes.clone() };
            if let Ok(RunBytes(mut parts)) = core.peers.call(other, request).await
                && let Ok(checked) = check(parts.pop().unwrap_or_default())
            {
                return Ok(checked);
            }
        }
        let (name, Range { start, end }) = (core.leaders.name_of(replica.id), &run.offsets);
        let detail =
            format!("{name} has no good copy at hand of offsets {start} to {end}: {}: {cause}", path().display());
        Err(Problem::new(Code::Fenced, detail))
    }

    /// The index, and its bytes.
    pub(super) async fn head(self) -> Result<(RunIndex, Bytes), Problem> {
        let mut length = HEAD_BYTES;
        loop {
            let check = |bytes: Bytes| match RunIndex::length(&bytes).map_err(|error| error.to_string())? {
                needed if needed > length && needed as u64 <= self.run.bytes && length == HEAD_BYTES => Ok(Err(needed)),
                needed => match RunIndex::decode(&bytes).map_err(|error| error.to_string())? {
                    index if index.checksum == self.run.checksum => Ok(Ok((index, bytes.slice(..needed)))),
                    _ => Err("it holds another run".to_owned()),
                },
            };
            let read = self.read(0..length as u64, check).await?;
            match read {
                Ok(head) => return Ok(head),
                Err(needed) => length = needed,
            }
        }
    }

    pub(super) async fn index(self) -> Result<Rc<RunIndex>, Problem> {
        let last = &self.replica.compaction.runs.last_index;
        let known = last.borrow().clone().filter(|(id, _)| *id == self.run.id);
        if let Some((_, index)) = known {
            return Ok(index);
        }
        let index = Rc::new(self.head().await?.0);
        last.replace(Some((self.run.id, index.clone())));
        Ok(index)
    }

    /// The bytes of each of `blocks`, which follow one another. They have passed their checksums.
    pub(super) async fn packed(self, blocks: &[BlockInfo]) -> Result<Vec<Bytes>, Problem> {
        let (start, end) = (blocks[0].bytes.start, blocks[blocks.len() - 1].bytes.end);
        let check = |bytes: Bytes| -> Result<Vec<Bytes>, String> {
            let of_block = |block: &BlockInfo| {
                let packed = bytes.get((block.bytes.start - start) as usize..(block.bytes.end - start) as usize);
                let packed = packed.filter(|packed| crc32fast::hash(packed) == block.checksum);
                let cause = || format!("its block at byte {} fails its checksum", block.bytes.start);
                packed.map(|packed| bytes.slice_ref(packed)).ok_or_else(cause)
            };
            blocks.iter().map(of_block).collect()
        };
        self.read(start..end, check).await
    }

    async fn batches(self, blocks: &[BlockInfo]) -> Result<Vec<StoredBatch>, Problem> {
        let is_quick = blocks.iter().map(|block| u64::from(block.plain_bytes)).sum::<u64>() <= QUICK_BYTES;
        let (packed, blocks) = (self.packed(blocks).await?, blocks.to_vec());
        let unpack = move || -> Result<Vec<Vec<StoredBatch>>, weirline_archive::RunError> {
            blocks.iter().zip(&packed).map(|(block, packed)| block.unpack(packed)).collect()
        };
        let unpacked = if is_quick { unpack() } else { self.core.runtime.offload(unpack).await };
        let unpacked = unpacked.map_err(|error| self.core.leaders.fenced(self.replica.id, &error.to_string()))?;
        Ok(unpacked.into_iter().flatten().collect())
    }
}

/// The first of `blocks`, and as many more as come to about `max_bytes` before compression.
pub(super) fn blocks_within(blocks: &[BlockInfo], max_bytes: usize) -> &[BlockInfo] {
    let (mut bytes, max_bytes) = (0, max_bytes.min(MOST_READ_BYTES as usize / 8));
    let beyond = blocks.iter().position(|block| {
        bytes += block.plain_bytes as usize;
        bytes >= max_bytes
    });
    &blocks[..beyond.map_or(blocks.len(), |at| at + 1)]
}

/// The entries for the offsets from `from` up to `until`, which has `batches`, as far as `max_bytes` go. An entry that
/// counts more events than its batch has ends in a hole.
fn entries_of(batches: Vec<StoredBatch>, from: Offset, until: Offset, max_bytes: usize) -> Vec<Entry> {
    let mut batches = Vec::from_iter(batches.into_iter().filter(|stored| stored.end() > from));
    let has_hole = batches.first().is_none_or(|first| first.offset > from);
    if has_hole {
        let stored_ms = batches.first().map_or(0, |first| first.stored_ms);
        batches.insert(0, StoredBatch { offset: from, stored_ms, batch: BatchBuilder::new().finish(NO_PRODUCER, 0) });
    }
    let (mut entries, mut bytes) = (Vec::new(), 0);
    for (at, stored) in batches.iter().enumerate() {
        let offsets = batches.get(at + 1).map_or(until, |next| next.offset).0 - stored.offset.0;
        let (events, data) = (u32::try_from(offsets).unwrap_or(u32::MAX), stored.batch.bytes().clone());
        bytes += if has_hole && at == 0 { 0 } else { data.len() };
        entries.push(Entry { offset: stored.offset, events, timestamp_ms: stored.stored_ms, data, ..Entry::default() });
        if bytes >= max_bytes.max(1) || u64::from(events) < offsets {
            break;
        }
    }
    entries
}

async fn read_listed(
    core: &Core,
    replica: &Replica,
    list: &Compacted,
    from: Offset,
    max_bytes: usize,
) -> Result<Vec<Entry>, Problem> {
    for run in list.runs_from(from) {
        let source = Source { core, replica, run };
        let index = source.index().await?;
        if let Some(at) = index.block_at(from) {
            let blocks = blocks_within(&index.blocks[at..], max_bytes);
            let until = index.blocks.get(at + blocks.len()).map_or(run.offsets.end, |next| next.start);
            return Ok(entries_of(source.batches(blocks).await?, from, until, max_bytes));
        }
    }
    Ok(entries_of(Vec::new(), from, list.end, max_bytes))
}

/// Entries from the one that holds `from` on, which must be below the end of the partition's list.
pub(crate) async fn read(
    core: &Core,
    replica: &Replica,
    from: Offset,
    max_bytes: usize,
) -> Result<Vec<Entry>, Problem> {
    loop {
        let list = list_of(core, replica.id);
        if from >= list.end {
            return Err(core.leaders.not_leader(replica.id));
        }
        let floor = replica.start_offset(core);
        if from < floor {
            return Ok(vec![crate::tiering::without_events(from..floor)]);
        }
        match read_listed(core, replica, &list, from, max_bytes).await {
            // A pass has replaced the run meanwhile.
            Err(_) if list_of(core, replica.id).version != list.version => {}
            read => return read,
        }
    }
}

/// The offset of the first event in the runs that was stored at or after `time_ms`.
pub(crate) async fn offset_at_time(core: &Core, replica: &Replica, time_ms: u64) -> Result<Option<Offset>, Problem> {
    loop {
        let list = list_of(core, replica.id);
        let kept = list.runs_from(replica.start_offset(core));
        let Some(run) = kept.iter().find(|run| run.newest_ms >= time_ms) else { return Ok(None) };
        let source = Source { core, replica, run };
        let found: Result<Option<Offset>, Problem> = async {
            let index = source.index().await?;
            let Some(at) = index.block_at_time(time_ms) else { return Ok(None) };
            let batches = source.batches(&index.blocks[at..=at]).await?;
            Ok(batches.iter().find(|stored| stored.stored_ms >= time_ms).map(|stored| stored.offset))
        }
        .await;
        if found.is_ok() || list_of(core, replica.id).version == list.version {
            return found;
        }
    }
}
