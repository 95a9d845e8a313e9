//! Reading a partition's runs: from the list through its pages to a run, and from the run's index to one block.

use std::ops::Range;
use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;
use weirline_archive::{BlockInfo, HEAD_BYTES, RunError, RunIndex, RunRef, StoredBatch};
use weirline_core::{Code, Problem};
use weirline_record::Offset;
use weirline_store::Entry;

use super::store::{Failure, Store};
use super::{Archive, Runs};
use crate::replicas::Replica;

/// A Kafka fetch reads its partitions in turn, and those at the tail must not wait long for each of the others.
const PATIENCE_IF_SLOW: Duration = Duration::from_millis(200);
const BLOCKS_AHEAD: usize = 4;
/// A read of less than this share of a block is copied, so that it does not keep the rest in memory.
const COPIED_BELOW_ONE_IN: usize = 8;
pub(super) const ANOTHER_OBJECT: RunError = RunError::Damaged("it is not the object that was written");

/// An entry for offsets whose events are gone, or for as many of them as one entry can count.
pub(crate) fn without_events(offsets: Range<Offset>) -> Entry {
    let events = u32::try_from(offsets.end.0 - offsets.start.0).unwrap_or(u32::MAX);
    Entry { kind: Entry::LOST, offset: offsets.start, events, ..Entry::default() }
}

/// The entries of a page, from the store itself.
pub(super) async fn load_page(store: &Store, path: &str, page: &RunRef) -> Result<Vec<RunRef>, Failure> {
    let bytes = store.get(path, 0..HEAD_BYTES as u64).await?;
    page.decode_page(&bytes).map_err(|error| store.unreadable(path, error))
}

/// The index of a run, from the store itself.
pub(super) async fn load_index(store: &Store, path: &str, run: &RunRef) -> Result<RunIndex, Failure> {
    let mut head = store.get(path, 0..HEAD_BYTES as u64).await?;
    if let Ok(length) = RunIndex::length(&head)
        && length > head.len()
    {
        head = store.get(path, 0..length as u64).await?;
    }
    let is_listed = |index: &RunIndex| index.checksum == run.checksum && index.offsets == run.offsets;
    let index = RunIndex::decode(&head).and_then(|index| Some(index).filter(is_listed).ok_or(ANOTHER_OBJECT));
    index.map_err(|error| store.unreadable(path, error))
}

async fn load_block(archive: Rc<Archive>, path: String, block: BlockInfo) -> Result<Rc<[StoredBatch]>, Failure> {
    let packed = archive.store.get(&path, block.bytes.clone()).await?;
    let batches = archive.core.runtime.offload(move || block.unpack(&packed)).await;
    batches.map(Rc::from).map_err(|error| archive.store.unreadable(&path, error))
}

pub(super) async fn page_entries(archive: &Archive, runs: &Runs, page: &RunRef) -> Result<Rc<[RunRef]>, Failure> {
    let (store, path, page) = (archive.store.clone(), runs.path(page), page.clone());
    let key = (path.clone(), 0);
    archive.pages.get(key, HEAD_BYTES, async move { load_page(&store, &path, &page).await.map(Rc::from) }).await
}

async fn index_of(archive: &Archive, runs: &Runs, run: &RunRef) -> Result<Rc<RunIndex>, Failure> {
    let (store, path, run) = (archive.store.clone(), runs.path(run), run.clone());
    let key = (path.clone(), 0);
    archive.indexes.get(key, HEAD_BYTES, async move { load_index(&store, &path, &run).await.map(Rc::new) }).await
}

async fn batches_of(
    archive: &Rc<Archive>,
    path: String,
    index: &RunIndex,
    at: usize,
) -> Result<Rc<[StoredBatch]>, Failure> {
    let block = index.blocks[at].clone();
    archive.blocks.get((path.clone(), at), block.plain_bytes as usize, load_block(archive.clone(), path, block)).await
}

/// The first run that `is_wanted`, which must also hold of the pages above it.
pub(super) async fn find(
    archive: &Archive,
    runs: &Runs,
    is_wanted: impl Fn(&RunRef) -> bool,
) -> Result<Option<RunRef>, Failure> {
    let mut found = runs.list.entries().iter().find(|entry| is_wanted(entry)).cloned();
    while let Some(page) = found.take_if(|entry| entry.is_page()) {
        found = page_entries(archive, runs, &page).await?.iter().find(|entry| is_wanted(entry)).cloned();
    }
    Ok(found)
}

/// Runs `look` on the present list, and again if that changes under it. It answers in time for its caller to ask again.
async fn consult<T>(
    archive: &Archive,
    replica: &Replica,
    at: Offset,
    look: impl AsyncFn(&Runs) -> Result<T, Failure>,
) -> Result<T, Problem> {
    let (core, trouble) = (&archive.core, &replica.tiering.reading);
    let looking = async {
        loop {
            let Some(runs) = archive.runs_of(replica.id) else { return Err(Failure::Outdated) };
            let outcome = look(&runs).await;
            if !matches!(outcome, Err(Failure::Missing(_))) {
                return outcome;
            }
            // The leader may have deleted it before this core heard why.
            let _ = core.control.catch_up().await;
            if archive.runs_of(replica.id).is_some_and(|now| now.list.revision() == runs.list.revision()) {
                return outcome;
            }
        }
    };
    let is_slow = archive.store.slowness().is_some();
    let patience = if is_slow { PATIENCE_IF_SLOW } else { core.settings.timing.request_timeout() / 3 };
    let cause = match core.runtime.timeout(patience, looking).await {
        Some(Ok(found)) => {
            trouble.succeeded(at);
            return Ok(found);
        }
        Some(Err(failure)) => {
            trouble.failed(core.runtime.now(), at, failure.clone());
            failure.to_string()
        }
        None => "the store has not answered yet".to_owned(),
    };
    let (node, name) = (core.address.node, core.leaders.name_of(replica.id));
    Err(Problem::new(Code::Archive, format!("node {node} cannot read the archive of {name}: {cause}")))
}

/// As [`crate::history::read`], from one block. It gives nothing if `from` is beyond the runs.
pub(crate) async fn read(
    archive: &Rc<Archive>,
    replica: &Replica,
    from: Offset,
    max_bytes: usize,
) -> Result<Vec<Entry>, Problem> {
    consult(archive, replica, from, async |runs: &Runs| read_in(archive, runs, from, max_bytes).await).await
}

async fn read_in(archive: &Rc<Archive>, runs: &Runs, from: Offset, max_bytes: usize) -> Result<Vec<Entry>, Failure> {
    let Some(first) = runs.list.reaching(from).first() else { return Ok(Vec::new()) };
    if first.offsets.start > from {
        return Ok(vec![without_events(from..first.offsets.start)]);
    }
    let Some(run) = find(archive, runs, |entry| entry.offsets.end > from).await? else { return Ok(Vec::new()) };
    let index = index_of(archive, runs, &run).await?;
    let Some(at) = index.block_at(from) else { return Ok(vec![without_events(from..run.offsets.end)]) };
    let batches = batches_of(archive, runs.path(&run), &index, at).await?;

    let rest = &batches[batches.partition_point(|stored| stored.end() <= from)..];
    if let Some(first) = rest.first().filter(|first| first.offset > from) {
        return Ok(vec![without_events(from..first.offset)]);
    }
    let (mut count, mut bytes) = (0, 0);
    while let Some(next) = rest.get(count)
        && (count == 0 || (next.offset == rest[count - 1].end() && bytes + next.batch.bytes().len() <= max_bytes))
    {
        (count, bytes) = (count + 1, bytes + next.batch.bytes().len());
    }
    // Whoever asks for a single batch is looking something up.
    if count == rest.len() && max_bytes > 1 {
        archive.blocks.finished(&(runs.path(&run), at));
        archive.core.runtime.spawn(read_ahead(archive.clone(), runs.clone(), index.blocks[at].end));
    }
    let is_copied = bytes < index.blocks[at].plain_bytes as usize / COPIED_BELOW_ONE_IN;
    let entry = |stored: &StoredBatch| Entry {
        offset: stored.offset,
        events: stored.batch.count(),
        timestamp_ms: stored.stored_ms,
        data: if is_copied { Bytes::copy_from_slice(stored.batch.bytes()) } else { stored.batch.bytes().clone() },
        ..Entry::default()
    };
    Ok(rest[..count].iter().map(entry).collect())
}

/// Starts to load the next few blocks. Whatever fails here fails again for the reader.
async fn read_ahead(archive: Rc<Archive>, runs: Runs, mut from: Offset) {
    for _ in 0..BLOCKS_AHEAD {
        let Ok(Some(run)) = find(&archive, &runs, |entry| entry.offsets.end > from).await else { return };
        let Ok(index) = index_of(&archive, &runs, &run).await else { return };
        let Some(at) = index.block_at(from) else { return };
        let (path, block) = (runs.path(&run), index.blocks[at].clone());
        from = block.end;
        let (key, bytes) = ((path.clone(), at), block.plain_bytes as usize);
        if !archive.blocks.read_ahead(key, bytes, load_block(archive.clone(), path, block)) {
            return;
        }
    }
}

/// The first offset in the runs that was stored at or after `time_ms`, unless the log has it and has said `in_log`.
pub(crate) async fn offset_at_time(
    archive: &Rc<Archive>,
    replica: &Replica,
    time_ms: u64,
    log_start: Offset,
    in_log: Offset,
) -> Result<Option<Offset>, Problem> {
    let is_log_enough =
        |entry: &RunRef| entry.offsets.start >= log_start || (entry.offsets.end > log_start && in_log > log_start);
    let is_late = |runs: &Runs, entry: &RunRef| entry.offsets.end > runs.floor && entry.newest_ms >= time_ms;
    let needs_store = |runs: Runs| {
        runs.list.entries().iter().find(|entry| is_late(&runs, entry)).is_some_and(|entry| !is_log_enough(entry))
    };
    if !archive.runs_of(replica.id).is_some_and(needs_store) {
        return Ok(None);
    }
    let look = async |runs: &Runs| -> Result<Option<Offset>, Failure> {
        let Some(run) = find(archive, runs, |entry| is_late(runs, entry)).await? else { return Ok(None) };
        let index = index_of(archive, runs, &run).await?;
        let Some(at) = index.block_at_time(time_ms) else { return Ok(Some(run.offsets.start)) };
        let batches = batches_of(archive, runs.path(&run), &index, at).await?;
        Ok(batches.iter().find(|stored| stored.stored_ms >= time_ms).map(|stored| stored.offset))
    };
    consult(archive, replica, log_start, look).await
}
