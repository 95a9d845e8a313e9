//! A run: a stretch of the schedule log with copies of events and cancellations, in the order of their release.

use std::collections::{BTreeMap, VecDeque};
use std::ops::{AddAssign, Range, SubAssign};

use serde::{Deserialize, Serialize};
use weirline_broker::Problem;
use weirline_broker::service::schedule::{Item, Key, Record, ScheduleLog};
use weirline_record::Offset;

/// About what an item takes beside its event, in memory and in the log.
const ITEM_BYTES: usize = 128;
const PAGE_BYTES: usize = 16 << 10;

pub(crate) fn bytes_of(item: &Item) -> usize {
    match item {
        Item::Event(event) => ITEM_BYTES + event.bytes().len(),
        Item::Cancellation(_) => ITEM_BYTES,
    }
}

/// A run is written in batches of this size, and read a batch at a time.
pub(crate) fn page_bytes(memory_bytes: usize) -> usize {
    PAGE_BYTES.min(memory_bytes / 4)
}

/// The sum of some items. A cancellation takes its event's share of the first two away.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(crate) struct Weight {
    pub events: i64,
    pub live_bytes: i64,
    pub bytes: i64,
}

impl Weight {
    pub fn of(item: &Item) -> Weight {
        let bytes = bytes_of(item) as i64;
        match item {
            Item::Event(_) => Weight { events: 1, live_bytes: bytes, bytes },
            Item::Cancellation(undo) => {
                Weight { events: -1, live_bytes: -(bytes + i64::from(undo.event_bytes)), bytes }
            }
        }
    }
}

impl AddAssign for Weight {
    fn add_assign(&mut self, other: Weight) {
        self.events += other.events;
        self.live_bytes += other.live_bytes;
        self.bytes += other.bytes;
    }
}

impl SubAssign for Weight {
    fn sub_assign(&mut self, Weight { events, live_bytes, bytes }: Weight) {
        *self += Weight { events: -events, live_bytes: -live_bytes, bytes: -bytes };
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Run {
    pub start: Offset,
    /// The items that have been neither released nor merged into another run.
    pub left: Range<Offset>,
    /// None of those is earlier. It is the first one's key while a page of the run is in memory.
    pub head: Key,
    pub last: Key,
    pub weight: Weight,
    /// How much the log had taken before it, by the scheduler's count.
    pub after_bytes: u64,
    pub is_merging: bool,
}

type Page = VecDeque<(Offset, Key, Item)>;

impl Run {
    /// The items of the batch that has `from`. Those that a repair has given up are passed over.
    async fn read(&self, log: &ScheduleLog, from: Offset) -> Result<Page, Problem> {
        let (chunk, mut page) = (log.read(from, 1).await?, Page::new());
        if chunk.batches.is_empty() && chunk.start_offset < self.left.end {
            return Err(Problem::unavailable("a run of scheduled events lies beyond the end of their log"));
        }
        for (offset, stored) in chunk.events_from(from).take_while(|(offset, _)| *offset < self.left.end) {
            match Record::decode(stored?.view())? {
                Record::Sorted(key, item) => page.push_back((offset, key, item)),
                _ => return Err(Problem::unavailable("a run of scheduled events has a record of another kind")),
            }
        }
        Ok(page)
    }

    /// Moves on to about the first item beyond `after`, and never past it.
    pub async fn seek(&mut self, log: &ScheduleLog, after: Key) -> Result<(), Problem> {
        if self.last <= after {
            self.left.start = self.left.end;
        }
        let mut end = self.left.end;
        while self.head <= after && self.left.start < end {
            let middle = Offset(self.left.start.0.midpoint(end.0));
            match self.read(log, middle).await?.iter().take_while(|(_, key, _)| *key <= after).last() {
                Some(&(offset, ..)) => self.left.start = offset + 1,
                None => end = middle,
            }
        }
        Ok(())
    }
}

/// The next items of some runs, by each run's start.
#[derive(Default)]
pub(crate) struct Pages {
    pages: BTreeMap<Offset, Page>,
    bytes: usize,
}

impl Pages {
    pub fn has(&self, run: &Run) -> bool {
        self.pages.contains_key(&run.start)
    }

    /// Reads a run's next page. To stay within `most_bytes` it drops those that are needed last.
    pub async fn load(&mut self, log: &ScheduleLog, run: &mut Run, most_bytes: usize) -> Result<(), Problem> {
        let page = run.read(log, run.left.start).await?;
        let Some(&(offset, head, _)) = page.front() else {
            (run.left.start, run.weight) = (run.left.end, Weight::default());
            return Ok(());
        };
        (run.left.start, run.head) = (offset, head);
        let size = |page: &Page| page.iter().map(|(.., item)| bytes_of(item)).sum::<usize>();
        self.bytes += size(&page);
        while self.bytes > most_bytes
            && let Some((&last, _)) = self.pages.iter().max_by_key(|(_, page)| page.front().map(|(_, key, _)| *key))
        {
            self.bytes -= self.pages.remove(&last).map_or(0, |dropped| size(&dropped));
        }
        self.pages.insert(run.start, page);
        Ok(())
    }

    /// Takes a run's first item, if its page is here.
    pub fn take(&mut self, run: &mut Run) -> Option<Item> {
        let page = self.pages.get_mut(&run.start)?;
        let (offset, key, item) = page.pop_front()?;
        (run.left.start, run.head) = (offset + 1, page.front().map_or(key, |(_, next, _)| *next));
        if page.is_empty() {
            self.pages.remove(&run.start);
        }
        self.bytes -= bytes_of(&item);
        run.weight -= Weight::of(&item);
        Some(item)
    }
}
