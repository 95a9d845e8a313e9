//! The second half of a pass: it rewrites the runs and the log's oldest events into new runs, with only the survivors.
//!
//! Each run is listed as soon as a majority has it, in the order of the offsets. So a pass needs the space of one run,
//! may end anywhere, and never drops a deletion before the values that it stands for.

use std::io;
use std::ops::Range;

use weirline_archive::{RunWriter, StoredBatch};
use weirline_control::{Command, CompactedRun, Compaction, CompactionStep, PassEnd, RunId};
use weirline_core::{Core, Problem};
use weirline_record::{Batch, BatchBuilder, Offset};
use weirline_store::Entry;

use super::files::{self, Sink};
use super::plan::Plan;
use super::runs::file_name;
use super::survivors::{self, Survivors, unreadable};
use super::{copies, indexer};
use crate::history;
use crate::replicas::{Replica, Replicas};

const RUN_BYTES: u64 = 16 << 20;
/// Small, since reading one key costs a block.
const BLOCK_BYTES: usize = 64 << 10;
const READ_BYTES: usize = 1 << 20;

/// The size of a run, but more for one that is very large when opened or has very many events.
fn weight(bytes: u64, plain_bytes: u64, events: u64) -> u64 {
    bytes.max(plain_bytes / 8).max(events * 16)
}

pub(super) async fn commit(core: &Core, replica: &Replica, version: u64, step: CompactionStep) -> Result<(), Problem> {
    let change = Compaction { group: replica.id, incarnation: replica.member.incarnation, version, step };
    core.control.propose(Command::Compaction(change)).await.map(drop)
}

/// A run in the making.
struct Output {
    start: Offset,
    writer: RunWriter,
    plain_bytes: u64,
    events: u64,
    removed: u64,
}

impl Output {
    fn new(start: Offset) -> Output {
        Output { start, writer: RunWriter::new(start, BLOCK_BYTES), plain_bytes: 0, events: 0, removed: 0 }
    }

    fn weight(&self) -> u64 {
        weight(self.writer.packed_bytes() as u64, self.plain_bytes, self.events)
    }

    /// Adds the events of `entry` that are among `kept`, which are sorted.
    fn push(&mut self, entry: &Entry, kept: &[Offset]) {
        // An entry that a repair gave up is no batch.
        let Ok(batch) = Batch::trusted(entry.data.clone()) else { return };
        let (count, before) = (u64::from(batch.count()), self.events);
        let kept = within(kept, entry.offset..entry.offset + count);
        let stretches = match kept.len() as u64 {
            0 => Vec::new(),
            all if all == count => vec![(0, batch)],
            _ => BatchBuilder::stretches(&batch, |index| kept.binary_search(&(entry.offset + index.into())).is_ok()),
        };
        for (first, batch) in stretches {
            let stored = StoredBatch { offset: entry.offset + first.into(), stored_ms: entry.timestamp_ms, batch };
            // Only a block that cannot be opened, and so stays whole, can begin below the floor.
            if stored.offset >= self.start {
                self.plain_bytes += stored.batch.bytes().len() as u64;
                self.events += u64::from(stored.batch.count());
                self.writer.push(&stored);
            }
        }
        self.removed += count - (self.events - before);
    }
}

fn within(sorted: &[Offset], offsets: Range<Offset>) -> &[Offset] {
    &sorted[sorted.partition_point(|&it| it < offsets.start)..sorted.partition_point(|&it| it < offsets.end)]
}

struct Pass<'a> {
    replicas: &'a Replicas,
    replica: &'a Replica,
    plan: &'a Plan,
    /// That of the list, with this pass's changes.
    version: u64,
    /// A run has been written that may not be listed.
    has_orphan: bool,
    output: Output,
}

pub(super) async fn run(replicas: &Replicas, replica: &Replica, plan: &Plan, most_keys: usize) -> Result<(), Problem> {
    let (core, local) = (&replicas.core, &replica.compaction);
    indexer::reach(replicas, replica, plan.offsets.end, core.settings.timing.request_timeout()).await?;

    let (version, output) = (plan.partition(replica).compacted.version, Output::new(plan.offsets.start));
    let mut pass = Pass { replicas, replica, plan, version, has_orphan: false, output };
    let outcome = match survivors::select(replicas, replica, plan, local.index.all(), most_keys).await {
        Ok(survivors) => pass.rewrite(survivors).await,
        Err(problem) => Err(problem),
    };
    if outcome.is_err() && pass.has_orphan {
        // If this fails too, the next change of the list lets the file go.
        let _ = pass.commit(CompactionStep::Tidy).await;
    }
    outcome
}

impl Pass<'_> {
    async fn rewrite(&mut self, mut survivors: Survivors) -> Result<(), Problem> {
        let (replicas, plan) = (self.replicas, self.plan);
        let (list, full) =
            (plan.partition(self.replica).compacted.clone(), RUN_BYTES.min(replicas.core.settings.segment_bytes));
        for run in list.runs_from(plan.offsets.start) {
            let mut offsets = run.offsets.start.max(plan.offsets.start)..run.offsets.end;
            let (kept, size) =
                (survivors.below(replicas, offsets.end).await?, weight(run.bytes, run.plain_bytes, run.events));
            if size >= full / 4 && kept.len() as u64 >= run.events && self.are_all_kept(offsets.clone(), &kept).await? {
                self.finish_run(offsets.start).await?;
                self.output = Output::new(offsets.end);
                continue;
            }
            if self.output.events > 0 && self.output.weight() + size > full {
                self.finish_run(offsets.start).await?;
            }
            while !offsets.is_empty() {
                let (entries, read) = self.read(&mut offsets).await?;
                self.add(entries, within(&kept, read).to_vec()).await;
            }
        }
        let mut offsets = list.end.max(plan.offsets.start)..plan.offsets.end;
        while !offsets.is_empty() {
            if self.output.weight() >= full {
                self.finish_run(offsets.start).await?;
            }
            let (entries, read) = self.read(&mut offsets).await?;
            self.add(entries, survivors.below(replicas, read.end).await?).await;
        }
        self.finish_run(plan.offsets.end).await?;

        let remembered = list.deletions.last().map(|&(end, _)| end).filter(|&end| end > plan.expired_below);
        let end = PassEnd {
            at_ms: replicas.core.runtime.wall_ms(),
            expired_below: plan.expired_below,
            cleared_below: survivors.deletions.map_or(plan.expired_below, |(first, _)| first.min(plan.expired_below)),
            has_new_deletions: survivors.deletions.is_some_and(|(_, last)| last >= remembered.unwrap_or_default()),
            asked: list.asked,
        };
        self.commit(CompactionStep::Finish(end)).await?;
        replicas.compactions.passes.add(1);
        Ok(())
    }

    /// The first entries of `offsets`, and the part of those that they stand for, which it takes off.
    async fn read(&self, offsets: &mut Range<Offset>) -> Result<(Vec<Entry>, Range<Offset>), Problem> {
        self.replicas.core.runtime.yield_now().await;
        self.plan.check(self.replicas, self.replica)?;
        let most_bytes = READ_BYTES.min(self.replicas.core.settings.segment_bytes as usize / 2);
        let mut entries = history::read(self.replicas, self.replica, offsets.start, most_bytes).await?;
        let reached = entries.last().map(Entry::end_offset).filter(|&end| end > offsets.start);
        let reached =
            reached.ok_or_else(|| Problem::unavailable(format!("offset {} cannot be read", offsets.start)))?;
        entries.retain(|entry| entry.offset < offsets.end);
        let read = offsets.start..reached.min(offsets.end);
        offsets.start = read.end;
        Ok((entries, read))
    }

    /// Their number alone cannot tell, since the index may name events that have gone.
    async fn are_all_kept(&self, mut offsets: Range<Offset>, kept: &[Offset]) -> Result<bool, Problem> {
        let is_kept = |entry: &Entry| {
            let count = Batch::trusted(entry.data.clone()).map_or(0, |batch| u64::from(batch.count()));
            within(kept, entry.offset..entry.offset + count).len() as u64 == count
        };
        while !offsets.is_empty() {
            if !self.read(&mut offsets).await?.0.iter().all(is_kept) {
                return Ok(false);
            }
        }
        Ok(true)
    }

    async fn add(&mut self, entries: Vec<Entry>, kept: Vec<Offset>) {
        let mut output = std::mem::replace(&mut self.output, Output::new(Offset(0)));
        let push = move || {
            entries.iter().for_each(|entry| output.push(entry, &kept));
            output
        };
        self.output = self.replicas.core.runtime.offload(push).await;
    }

    /// Puts the output in the place of the offsets up to `end`, and begins another there.
    async fn finish_run(&mut self, end: Offset) -> Result<(), Problem> {
        let (replicas, replica, plan) = (self.replicas, self.replica, self.plan);
        let Output { start, writer, events, removed, .. } = std::mem::replace(&mut self.output, Output::new(end));
        if start >= end {
            return Ok(());
        }
        let mut run = None;
        if events > 0 {
            let made = replicas.core.runtime.offload(move || Some(writer.finish(end)).filter(|it| it.verify().is_ok()));
            let made = made.await.ok_or_else(|| Problem::unavailable("a new run does not read back"))?;
            let (id, index) = (RunId { version: self.version, random: replicas.core.runtime.random() }, &made.index);
            let listed = CompactedRun {
                id,
                offsets: start..end,
                events,
                bytes: index.bytes(),
                plain_bytes: index.plain_bytes(),
                newest_ms: index.newest_ms(),
                checksum: index.checksum,
            };
            let fill = async |sink: &mut Sink<'_>| -> io::Result<String> {
                sink.use_reserve();
                sink.push(&made.bytes).await?;
                Ok(file_name(id))
            };
            files::create(replicas, replica, fill).await.map_err(unreadable)?;
            replica.compaction.runs.note_written(id);
            replicas.compactions.written_bytes.add(listed.bytes);
            self.has_orphan = true;
            copies::spread(&replicas.core, replica, plan.partition(replica), &listed).await?;
            run = Some(listed);
        }
        let (expired_below, placement, seen) = (plan.expired_below, plan.partition(replica).version, plan.seen);
        self.commit(CompactionStep::Replace { offsets: start..end, run, expired_below, placement, seen }).await?;
        replicas.compactions.removed_events.add(removed);
        Ok(())
    }

    async fn commit(&mut self, step: CompactionStep) -> Result<(), Problem> {
        commit(&self.replicas.core, self.replica, self.version, step).await?;
        (self.version, self.has_orphan) = (self.version + 1, false);
        Ok(())
    }
}
