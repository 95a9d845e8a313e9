//! Writing a run from the log. A run lies within one segment, so retention is as fine in the store as on the disk.

use std::ops::Range;

use bytes::Bytes;
use weirline_archive::{BLOCK_BYTES, Run, RunRef, RunWriter, Splice, StoredBatch};
use weirline_record::{Batch, Offset};
use weirline_replica::{ReadError, SegmentInfo};
use weirline_store::Entry;

use super::extent::bytes_from;
use super::read::ANOTHER_OBJECT;
use super::store::Failure;
use super::sweep::delete_all;
use super::{Archive, Runs};
use crate::replicas::Replica;

const READ_BYTES: usize = 2 << 20;

/// The sealed and committed segments that are not all archived.
fn waiting(replica: &Replica, runs: &Runs) -> impl Iterator<Item = SegmentInfo> + use<> {
    let (next, committed) = (runs.next(), replica.group.end_offset());
    let sealed = replica.group.segments().into_iter().take_while(move |it| it.sealed && it.end_offset <= committed);
    sealed.filter(move |segment| segment.end_offset > next)
}

pub(super) fn pending_bytes(replica: &Replica, runs: &Runs) -> u64 {
    waiting(replica, runs).map(|segment| bytes_from(&segment, runs.next())).sum()
}

/// Archives the next run, and says whether there was one.
pub(super) async fn upload_next(archive: &Archive, replica: &Replica) -> Result<bool, Failure> {
    let (core, backlog) = (&archive.core, &replica.tiering.backlog);
    let is_on =
        core.view.state().topics.get(replica.id.topic).is_some_and(|it| it.settings.local_retention_ms.is_some());
    let pending = archive.runs_of(replica.id).filter(|_| is_on).map_or(0, |runs| pending_bytes(replica, &runs));
    let before = backlog.get().filter(|&(_, bytes)| bytes <= pending);
    backlog.set(before.or(Some((core.runtime.now(), pending))).filter(|_| pending > 0));
    let next = || {
        let runs = archive.runs_of(replica.id).filter(|_| is_on)?;
        let end = waiting(replica, &runs).next()?.end_offset;
        Some((runs, end))
    };
    if next().is_none() {
        return Ok(false);
    }
    // A run that cannot be committed is not worth writing.
    archive.claimant.allow_writing().await?;
    core.control.catch_up().await.map_err(|_| Failure::NoAgreement)?;
    let Some((runs, end)) = next() else { return Ok(false) };
    let run = pack(archive, replica, runs.next()..end, RunWriter::is_full).await?;
    let listed = RunRef::of_run(&run.index, &runs.list, core.runtime.random());
    add(archive, replica, &runs, (&listed, run.bytes), runs.list.append(listed.clone())).await?;
    Ok(true)
}

/// Writes a run or a page, and then makes the change that refers to it.
pub(super) async fn add(
    archive: &Archive,
    replica: &Replica,
    runs: &Runs,
    (object, bytes): (&RunRef, Bytes),
    splice: Splice,
) -> Result<(), Failure> {
    let outcome = match write(archive, runs, object, bytes).await {
        Ok(()) => archive.commit(runs, splice).await,
        failed => failed,
    };
    if matches!(outcome, Err(Failure::Outdated))
        && archive.core.control.catch_up().await.is_ok()
        && archive.runs_of(runs.group).is_none()
    {
        // The partition is gone, and its folder may have been swept already.
        let _ = delete_all(archive, &runs.folder, std::iter::once(object.name())).await;
    }
    outcome.inspect_err(|_| replica.tiering.sweeps.hasten(archive.core.runtime.now()))
}

/// Ends well only if the store gives the object back whole.
async fn write(archive: &Archive, runs: &Runs, object: &RunRef, bytes: Bytes) -> Result<(), Failure> {
    let (store, path, length) = (&archive.store, runs.path(object), bytes.len() as u64);
    archive.claimant.allow_writing().await?;
    store.put(&path, bytes).await?;
    #[cfg(feature = "planted-faults")]
    if super::planted::TRUST_WRITTEN_RUNS.get() {
        return Ok(());
    }
    let (bytes, object) = (store.get(&path, 0..length).await?, object.clone());
    let verify = move || {
        if object.is_page() {
            return object.decode_page(&bytes).map(drop);
        }
        let run = Run::decode(bytes)?;
        if run.index.checksum == object.checksum { run.verify() } else { Err(ANOTHER_OBJECT) }
    };
    archive.core.runtime.offload(verify).await.map_err(|error| store.unreadable(&path, error))
}

/// Writes a listed run again, which the store has lost and the log still has. Says no if it does not come out the same.
pub(super) async fn restore(archive: &Archive, replica: &Replica, runs: &Runs, lost: &RunRef) -> Result<bool, Failure> {
    if lost.offsets.start < replica.group.start_offset() {
        return Ok(false);
    }
    let run = pack(archive, replica, lost.offsets.clone(), |_| false).await?;
    if run.index.checksum != lost.checksum {
        return Ok(false);
    }
    archive.confirm(runs).await?;
    // Retention may yet take it off the list.
    replica.tiering.sweeps.hasten(archive.core.runtime.now());
    write(archive, runs, lost, run.bytes).await?;
    tracing::warn!("the archive had lost {}, and it has been written again", runs.path(lost));
    Ok(true)
}

/// A run of the first of `offsets`, which end between two entries.
async fn pack(
    archive: &Archive,
    replica: &Replica,
    offsets: Range<Offset>,
    is_full: fn(&RunWriter) -> bool,
) -> Result<Run, Failure> {
    let (runtime, mut reached, mut writer) = (&archive.core.runtime, offsets.start, None::<RunWriter>);
    let new_writer = |start| RunWriter::new(start, BLOCK_BYTES);
    while reached < offsets.end && !writer.as_ref().is_some_and(is_full) {
        let mut entries = match replica.group.read(reached, READ_BYTES).await {
            // Retention has passed them. If another leader's run has, this one will not commit.
            Err(ReadError::BelowStart(start)) if start > reached => {
                reached = start.min(offsets.end);
                continue;
            }
            other => other.map_err(|error| Failure::Log(error.to_string()))?,
        };
        entries.retain(|entry| entry.offset < offsets.end);
        reached = entries.last().ok_or(Failure::Outdated)?.end_offset().min(offsets.end);
        entries.retain(|entry| !entry.data.is_empty());
        // Retention may have stopped within a batch.
        let start = entries.first().map_or(offsets.start, |first| first.offset.min(offsets.start));
        let open = writer.take().unwrap_or_else(|| new_writer(start));
        writer = Some(runtime.offload(move || push_all(open, entries)).await?);
    }
    let writer = writer.unwrap_or_else(|| new_writer(offsets.start));
    Ok(runtime.offload(move || writer.finish(reached)).await)
}

fn push_all(mut writer: RunWriter, entries: Vec<Entry>) -> Result<RunWriter, Failure> {
    for Entry { offset, events, timestamp_ms, data, .. } in entries {
        // This copy will replace all the others, so it is held against its producer's checksum.
        let is_intact = |batch: &Batch| batch.count() <= events && crc32fast::hash(batch.bytes()) == batch.checksum();
        let batch = Batch::trusted(data).ok().filter(is_intact);
        let batch = batch.ok_or_else(|| Failure::Log(format!("the batch at offset {offset} fails its checksum")))?;
        writer.push(&StoredBatch { offset, stored_ms: timestamp_ms, batch });
    }
    Ok(writer)
}
