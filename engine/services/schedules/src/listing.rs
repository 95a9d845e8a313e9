//! A page of a topic's scheduled events: each schedule log's earliest, and then the earliest of those.

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;

use schemars::JsonSchema;
use serde::Serialize;
use weirline_broker::Problem;
use weirline_broker::service::event_as_json;
use weirline_broker::service::schedule::{Item, Key, ScheduleLog};
use weirline_record::time::format_rfc3339;
use weirline_record::{Event, Limits, Offset, PartitionId};
use weirline_runtime::Runtime;

use crate::inbox::{List, Listed, Snapshot};
use crate::merge::Merge;
use crate::runs::Pages;

/// A page ends with the event that takes it past this size.
const PAGE_BYTES: usize = 1 << 20;
/// For the runs that one listing reads.
const MEMORY_BYTES: usize = 1 << 20;

/// An event's place in a listing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Bookmark {
    due_ms: u64,
    partition: PartitionId,
    published: Offset,
}

impl Bookmark {
    /// The last key of a partition's schedule log that does not come after it.
    pub(crate) fn key_in(self, partition: PartitionId) -> Key {
        let Bookmark { due_ms, published, .. } = self;
        match partition.cmp(&self.partition) {
            std::cmp::Ordering::Less => Key { due_ms, published: Offset(u64::MAX) },
            std::cmp::Ordering::Equal => Key { due_ms, published },
            std::cmp::Ordering::Greater => Key { due_ms: due_ms.saturating_sub(1), published: Offset(u64::MAX) },
        }
    }
}

impl fmt::Display for Bookmark {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{}-{}", self.due_ms, self.partition, self.published)
    }
}

impl FromStr for Bookmark {
    type Err = Problem;

    fn from_str(text: &str) -> Result<Bookmark, Problem> {
        let parsed = text.split_once('-').and_then(|(due_ms, rest)| {
            let (partition, published) = rest.split_once('-')?;
            let (partition, published) = (PartitionId(partition.parse().ok()?), Offset(published.parse().ok()?));
            Some(Bookmark { due_ms: due_ms.parse().ok()?, partition, published })
        });
        parsed.ok_or_else(|| Problem::invalid("after must be the `next` of an earlier page"))
    }
}

#[derive(Debug, Serialize, JsonSchema)]
pub struct ScheduledEvent {
    /// Where it was published.
    pub partition: PartitionId,
    /// Its `deliverafter`, in UTC.
    #[schemars(extend("format" = "date-time"))]
    pub deliver_after: String,
    #[serde(serialize_with = "event_as_json")]
    pub event: Event,
}

#[derive(Debug, Serialize, JsonSchema)]
pub struct ScheduledPage {
    pub events: Vec<ScheduledEvent>,
    /// All that the query matches, on any page.
    pub count: u64,
    /// The `after` of the next page, if there is one.
    pub next: Option<String>,
}

/// One log's share of a page.
pub(crate) async fn read(
    runtime: &dyn Runtime,
    log: &ScheduleLog,
    Snapshot { mut runs, unsorted, count }: Snapshot,
    List { after, most, .. }: List,
) -> Result<Listed, Problem> {
    let needed = runs.iter().map(|run| run.left.start).min();
    if let Some(after) = after {
        for run in &mut runs {
            run.seek(log, after).await?;
            runtime.yield_now().await;
        }
    }
    let (mut listed, mut pages, mut bytes, mut turns) = (Listed { count, ..Listed::default() }, Pages::default(), 0, 1);
    let mut merge = Merge::new(log, unsorted.iter(), runs.iter_mut(), (&mut pages, MEMORY_BYTES));
    while let Some((key, item)) = merge.next(u64::MAX).await? {
        if merge.read_bytes >= turns * PAGE_BYTES {
            turns += 1;
            runtime.yield_now().await;
        }
        let Some(Item::Event(event)) = item.filter(|_| Some(key) > after) else { continue };
        if listed.keys.len() == most || bytes >= PAGE_BYTES {
            listed.has_more = true;
            break;
        }
        bytes += event.bytes().len();
        listed.keys.push(key);
        listed.events.push(event.into_bytes());
    }
    match needed.is_some_and(|needed| needed < log.start()) {
        true => Err(Problem::unavailable("the scheduled events were moved while they were read")),
        false => Ok(listed),
    }
}

pub(crate) struct Gathering {
    most: usize,
    events: BTreeMap<Bookmark, Event>,
    bytes: usize,
    count: u64,
    /// Beyond it some events are missing.
    end: Option<Bookmark>,
}

impl Gathering {
    pub fn new(most: usize) -> Gathering {
        Gathering { most, events: BTreeMap::new(), bytes: 0, count: 0, end: None }
    }

    pub fn add(&mut self, partition: PartitionId, listed: Listed) -> Result<(), Problem> {
        let place = |key: &Key| Bookmark { due_ms: key.due_ms, partition, published: key.published };
        let cut = listed.keys.last().filter(|_| listed.has_more).map(place);
        (self.count, self.end) = (self.count + listed.count, self.end.into_iter().chain(cut).min());
        for (key, bytes) in listed.keys.iter().zip(listed.events) {
            self.bytes += bytes.len();
            self.events.insert(place(key), Event::validate(bytes, &Limits::FORMAT)?);
        }
        while let Some((&last, size)) = self.events.last_key_value().map(|(last, event)| (last, event.bytes().len()))
            && (self.events.len() > self.most
                || self.bytes - size >= PAGE_BYTES
                || self.end.is_some_and(|end| last > end))
        {
            self.events.pop_last();
            self.bytes -= size;
            self.end = self.end.into_iter().chain(self.events.keys().next_back().copied()).min();
        }
        Ok(())
    }

    pub fn finish(self) -> ScheduledPage {
        let events = self.events.into_iter().map(|(Bookmark { due_ms, partition, .. }, event)| ScheduledEvent {
            partition,
            deliver_after: format_rfc3339(due_ms),
            event,
        });
        ScheduledPage { events: events.collect(), count: self.count, next: self.end.map(|end| end.to_string()) }
    }
}
