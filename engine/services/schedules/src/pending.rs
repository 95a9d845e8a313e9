//! What a schedule log holds that has yet to be released.
//!
//! The newest records are in memory. When they fill its share, they are written to the same log again as a sorted run, and
//! only that run's place stays. So the next events can be found without a scan, on any replica, by a checkpoint that
//! lists the runs. When most of the log is waste, the runs are merged into new ones and its start moves on.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use weirline_broker::Problem;
use weirline_broker::service::schedule::{Item, Key, Record, Released, ScheduleLog, Step};
use weirline_control::Routing;
use weirline_record::{Event, Offset};
use weirline_runtime::Runtime;

use crate::merge::Merge;
use crate::runs::{Pages, Run, Weight, bytes_of, page_bytes};

const READ_BYTES: usize = 256 << 10;
/// The most items in one release, by their size.
const RELEASED_BYTES: usize = 1 << 20;
/// Runs are merged once the log has taken this many times what is pending, since the oldest of them.
const WASTE_FACTOR: i64 = 4;
/// Less waste than this is left alone.
const SLACK_BYTES: usize = 128 << 10;
const SMALL_RUNS: usize = 32;
const PAGES_A_TURN: usize = 16;

/// What a scheduler has to go on from, beside the runs.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Progress {
    /// Into whichever partition.
    pub released: Released,
    /// By which later releases choose their partitions.
    pub routing: Option<Routing>,
}

/// The body of a checkpoint.
#[derive(Default, Serialize, Deserialize)]
struct Saved {
    progress: Progress,
    runs: Vec<Run>,
    /// The records below this offset count only through the runs.
    sorted_end: Offset,
    taken_bytes: u64,
}

/// Events that are due, and what will have been released with them.
pub(crate) struct Round {
    pub steps: Vec<(Step, Vec<(Key, Event)>)>,
    /// More are due.
    pub is_cut: bool,
    last: Option<Key>,
    runs_before: Vec<Run>,
}

pub(crate) struct Pending {
    log: ScheduleLog,
    saved: Saved,
    /// The records from `sorted_end` up to `read_end`.
    unsorted: BTreeMap<Key, Item>,
    unsorted_weight: Weight,
    read_end: Offset,
    /// What the log has taken in that stretch, needed or not.
    tail_bytes: usize,
    pages: Pages,
    /// The most for `unsorted`, and as much again for `pages`.
    pub memory_bytes: usize,
    /// Something has been released or cancelled since the last checkpoint.
    pub has_changed: bool,
    /// Since the log was last looked at for waste.
    has_written: bool,
}

impl Pending {
    /// As of the last checkpoint. The records since have yet to be read.
    pub async fn load(log: ScheduleLog, memory_bytes: usize) -> Result<Pending, Problem> {
        let mut saved = Saved::default();
        if let Some(offset) = log.checkpoint() {
            let chunk = log.read(offset, 1).await?;
            let stored = chunk.events_from(offset).next().filter(|(found, _)| *found == offset);
            match stored.map(|(_, stored)| Record::decode(stored?.view())).transpose()? {
                Some(Record::Checkpoint(body)) => {
                    let unreadable = |error| Problem::unavailable(format!("a checkpoint cannot be read: {error}"));
                    saved = postcard::from_bytes(&body).map_err(unreadable)?;
                }
                _ => return Err(Problem::unavailable(format!("the checkpoint at offset {offset} is missing"))),
            }
        }
        let (unsorted, unsorted_weight, pages) = Default::default();
        let (read_end, has_changed, has_written) = (saved.sorted_end, false, true);
        Ok(Pending {
            log,
            saved,
            unsorted,
            unsorted_weight,
            read_end,
            tail_bytes: 0,
            pages,
            memory_bytes,
            has_changed,
            has_written,
        })
    }

    pub fn progress(&mut self) -> &mut Progress {
        &mut self.saved.progress
    }

    pub fn read_end(&self) -> Offset {
        self.read_end
    }

    pub fn events(&self) -> u64 {
        self.weight().events.max(0) as u64
    }

    /// No event is due sooner.
    pub fn next_due_ms(&self) -> Option<u64> {
        let heads = self.saved.runs.iter().map(|run| &run.head);
        heads.chain(self.unsorted.keys().next()).map(|key| key.due_ms).min()
    }

    pub fn is_full(&self) -> bool {
        self.tail_bytes >= self.memory_bytes
    }

    pub fn is_merging(&self) -> bool {
        self.saved.runs.iter().any(|run| run.is_merging)
    }

    fn weight(&self) -> Weight {
        let mut weight = self.unsorted_weight;
        self.saved.runs.iter().for_each(|run| weight += run.weight);
        weight
    }

    /// Takes in some more of the log, which must have more.
    pub async fn read_on(&mut self) -> Result<(), Problem> {
        let from = self.read_end;
        if let Some(own) = self.saved.runs.iter().find(|run| (run.start..run.left.end).contains(&from)) {
            self.read_end = own.left.end;
            return Ok(());
        }
        let chunk = self.log.read(from, READ_BYTES.min(self.memory_bytes)).await?;
        self.read_end = from.max(chunk.start_offset);
        for (offset, stored) in chunk.events_from(self.read_end) {
            match Record::decode(stored?.view())? {
                Record::Published { due_ms, event } => self.add(Key { due_ms, published: offset }, Item::Event(event)),
                Record::Cancelled(key, undo) => {
                    self.has_changed = true;
                    self.add(key, Item::Cancellation(undo));
                }
                Record::Freed(_) | Record::Sorted(..) | Record::Checkpoint(_) => {}
            }
            self.read_end = offset + 1;
        }
        match self.read_end > from {
            true => Ok(()),
            false => Err(Problem::unavailable(format!("the schedule log gives nothing at offset {from}"))),
        }
    }

    fn add(&mut self, key: Key, item: Item) {
        self.tail_bytes += bytes_of(&item);
        self.saved.taken_bytes += bytes_of(&item) as u64;
        if self.saved.progress.released.covers(key) {
            return;
        }
        match self.unsorted.remove(&key) {
            Some(cancelled) => self.unsorted_weight -= Weight::of(&cancelled),
            None => {
                self.unsorted_weight += Weight::of(&item);
                self.unsorted.insert(key, item);
            }
        }
    }

    /// The events that still wait, among all of the log's records about one identity.
    pub fn among(&self, records: Vec<(Offset, Record)>) -> BTreeMap<Key, Event> {
        let (mut events, mut cancelled) = (BTreeMap::new(), BTreeSet::new());
        for (offset, record) in records {
            match record {
                Record::Published { due_ms, event } => {
                    let key = Key { due_ms, published: offset };
                    events.extend(self.unsorted.contains_key(&key).then_some((key, event)));
                }
                Record::Sorted(key, Item::Event(event)) => {
                    events.extend(self.saved.runs.iter().any(|run| run.left.contains(&offset)).then_some((key, event)));
                }
                Record::Cancelled(key, _) | Record::Sorted(key, Item::Cancellation(_)) => {
                    cancelled.insert(key);
                }
                Record::Freed(_) | Record::Checkpoint(_) => {}
            }
        }
        events.retain(|key, _| !cancelled.contains(key));
        events
    }

    /// A copy of the runs, and of enough of the rest for `most` events beyond `after`.
    pub fn copy(&self, after: Option<Key>, most: usize) -> (Vec<Run>, BTreeMap<Key, Item>) {
        let (mut unsorted, mut events) = (BTreeMap::new(), 0);
        for (key, item) in self.unsorted.range(after.unwrap_or_default()..).filter(|(key, _)| Some(**key) > after) {
            unsorted.insert(*key, item.clone());
            events += usize::from(matches!(item, Item::Event(_)));
            if events == most {
                break;
            }
        }
        (self.saved.runs.clone(), unsorted)
    }

    /// Takes out the next events that are due. The round must then be [ended](Pending::end_round).
    pub async fn begin_round(&mut self, now_ms: u64) -> Result<Round, Problem> {
        let (runs_before, end, most_bytes) =
            (self.saved.runs.clone(), self.read_end, RELEASED_BYTES.min(self.memory_bytes));
        let memory = (&mut self.pages, self.memory_bytes);
        let mut merge = Merge::new(&self.log, self.unsorted.iter(), self.saved.runs.iter_mut(), memory);
        let (mut events, mut last) = (Vec::new(), None);
        while merge.read_bytes < most_bytes
            && let Some((key, item)) = merge.next(now_ms).await?
        {
            if let Some(Item::Event(event)) = item {
                events.push((key, event));
            }
            last = Some(key);
        }
        let cut = last.zip(merge.peek(now_ms).await?);
        let steps = match cut {
            None => vec![(Step { due_ms: now_ms, end }, events)],
            Some((last, next)) if next.due_ms > last.due_ms => vec![(Step { due_ms: last.due_ms, end }, events)],
            Some((Key { due_ms, published }, _)) => {
                let tied = events.split_off(events.partition_point(|(key, _)| key.due_ms < due_ms));
                let earlier = Step { due_ms: due_ms.saturating_sub(1), end };
                vec![(earlier, events), (Step { due_ms, end: published + 1 }, tied)]
            }
        };
        Ok(Round { steps, is_cut: cut.is_some(), last, runs_before })
    }

    /// Unless it `is_released` in full, its events are put back.
    pub fn end_round(&mut self, round: Round, is_released: bool) {
        if !is_released {
            (self.saved.runs, self.pages) = (round.runs_before, Pages::default());
            return;
        }
        while let Some(first) = self.unsorted.first_entry().filter(|first| Some(*first.key()) <= round.last) {
            self.unsorted_weight -= Weight::of(&first.remove());
        }
        self.saved.runs.retain(|run| !run.left.is_empty());
        self.has_changed |= round.last.is_some();
    }

    /// Writes a checkpoint, after sorting if that lets the log give space back.
    pub async fn save(&mut self, runtime: &dyn Runtime) -> Result<(), Problem> {
        let kept_bytes = self.unsorted_weight.bytes as usize;
        let bytes = if kept_bytes == 0 || self.tail_bytes > 2 * kept_bytes + self.slack_bytes() || self.is_wasteful() {
            self.sort(runtime).await?
        } else {
            let bytes = self.write(runtime, Vec::new(), false).await?;
            self.tail_bytes += bytes;
            bytes
        };
        // A trickle of releases would otherwise fill the log with checkpoints that nothing counts as waste.
        self.saved.taken_bytes += bytes as u64;
        Ok(())
    }

    /// Moves the items in memory to a run, and gives the size of the checkpoint.
    pub async fn sort(&mut self, runtime: &dyn Runtime) -> Result<usize, Problem> {
        let items = Vec::from_iter(std::mem::take(&mut self.unsorted));
        (self.saved.sorted_end, self.unsorted_weight, self.tail_bytes) = (self.read_end, Weight::default(), 0);
        self.write(runtime, items, true).await
    }

    /// Moves the next items of the runs that are being merged to a new one.
    pub async fn merge_on(&mut self, runtime: &dyn Runtime) -> Result<(), Problem> {
        let (none, mut items, most_bytes) = (BTreeMap::new(), Vec::new(), self.memory_bytes);
        let merging = self.saved.runs.iter_mut().filter(|run| run.is_merging);
        let mut merge = Merge::new(&self.log, none.iter(), merging, (&mut self.pages, most_bytes));
        let mut turns = 1;
        while merge.read_bytes < most_bytes
            && let Some((key, item)) = merge.next(u64::MAX).await?
        {
            items.extend(item.map(|item| (key, item)));
            if merge.read_bytes >= turns * READ_BYTES {
                turns += 1;
                runtime.yield_now().await;
            }
        }
        self.saved.runs.retain(|run| !run.left.is_empty());
        self.write(runtime, items, false).await.map(drop)
    }

    /// Whether the last write has left little that is needed in a segment with much that is not. It tells once.
    pub fn keeps_waste(&mut self) -> bool {
        !self.is_merging()
            && std::mem::take(&mut self.has_written)
            && self.log.bytes_kept_by(self.needed()) > self.weight().bytes as u64 + self.slack_bytes() as u64
    }

    /// Begins to write all that is needed again, at the log's end.
    pub async fn move_on(&mut self, runtime: &dyn Runtime) -> Result<(), Problem> {
        self.saved.runs.iter_mut().for_each(|run| run.is_merging = true);
        self.sort(runtime).await.map(drop)
    }

    fn needed(&self) -> Offset {
        self.saved.runs.iter().map(|run| run.start).fold(self.saved.sorted_end, Offset::min)
    }

    fn slack_bytes(&self) -> usize {
        SLACK_BYTES.min(16 * self.memory_bytes)
    }

    fn is_wasteful(&self) -> bool {
        let Some(oldest) = self.saved.runs.iter().map(|run| run.after_bytes).min() else { return false };
        let wanted = WASTE_FACTOR * self.weight().live_bytes + self.slack_bytes() as i64;
        !self.is_merging() && self.saved.taken_bytes.saturating_sub(oldest) as i64 > wanted
    }

    fn plan_merge(&mut self) {
        let (is_wasteful, small_bytes) = (self.is_wasteful(), self.memory_bytes as i64 / 2);
        let is_small = |run: &Run| run.weight.bytes < small_bytes;
        if is_wasteful
            || (!self.is_merging() && self.saved.runs.iter().filter(|run| is_small(run)).count() > SMALL_RUNS)
        {
            self.saved.runs.iter_mut().for_each(|run| run.is_merging = is_wasteful || is_small(run));
        }
    }

    /// Appends `items` as a run, if there are any, and a checkpoint, whose size it gives once all is durable.
    async fn write(
        &mut self,
        runtime: &dyn Runtime,
        items: Vec<(Key, Item)>,
        may_merge: bool,
    ) -> Result<usize, Problem> {
        let bounds = items.first().zip(items.last()).map(|(first, last)| (first.0, last.0));
        let (count, mut weight, mut batches) = (items.len() as u64, Weight::default(), Vec::new());
        let mut items = items.into_iter().peekable();
        while items.peek().is_some() {
            let full = weight.bytes + page_bytes(self.memory_bytes) as i64;
            let mut page = Vec::new();
            while let Some((key, item)) = items.next_if(|_| page.is_empty() || weight.bytes < full) {
                weight += Weight::of(&item);
                page.push(Record::Sorted(key, item));
            }
            batches.push(ScheduleLog::batch_of(page));
            if batches.len().is_multiple_of(PAGES_A_TURN) {
                runtime.yield_now().await;
            }
        }
        // From here to the append nothing else may run, or the run would be at other offsets.
        if let Some((head, last)) = bounds {
            let (start, after_bytes) = (self.log.next_offset(), self.saved.taken_bytes);
            self.saved.runs.push(Run {
                start,
                left: start..start + count,
                head,
                last,
                weight,
                after_bytes,
                is_merging: false,
            });
            self.saved.taken_bytes += weight.bytes as u64;
        }
        if may_merge {
            self.plan_merge();
        }
        let body = postcard::to_stdvec(&self.saved).expect("numbers serialise without failing");
        let bytes = body.len();
        batches.push(ScheduleLog::checkpoint_of(body.into(), self.needed()));
        self.log.append(batches)?.await?;
        (self.has_changed, self.has_written) = (false, true);
        Ok(bytes)
    }
}
