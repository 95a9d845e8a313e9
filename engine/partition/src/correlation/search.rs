//! Finding a flow's events in one partition, at its leader. The index only names batches; the events in them decide.

use std::cell::LazyCell;
use std::collections::BTreeSet;
use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::{Stream, StreamExt, stream};
use serde::{Deserialize, Serialize};
use weirline_core::{Core, Problem, Request, Retry};
use weirline_record::{Attributes, Batch, Event, EventBuilder, EventRef, Limits, Offset};
use weirline_replica::GroupId;

use super::look_up::{INDEX_PATIENCE, READS_AT_ONCE, Search};
use super::{ATTRIBUTE, Indexes, hash_of};
use crate::history;
use crate::replicas::{Replica, Replicas};
use crate::tiering::first_stored;

/// How long a search takes in all, before it gives what it has.
const PATIENCE: Duration = Duration::from_millis(3_500);
/// Larger data is left out, so that a flow of large events can still be seen whole.
const DATA_BYTES: usize = 8 << 10;
/// The most batches that one request for offsets reads.
const LOCATED_BATCHES: usize = 64;

/// The earliest events of a flow in one partition.
#[derive(Default, Serialize, Deserialize)]
pub struct Found {
    pub places: Vec<Place>,
    /// One for each place.
    #[serde(skip)]
    pub events: Vec<Bytes>,
    /// A limit ended the search.
    pub truncated: bool,
    /// Why some of the partition was not searched.
    pub problem: Option<String>,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Place {
    pub offset: Offset,
    pub stored_ms: u64,
    /// The size of the data, if it was left out.
    pub omitted_bytes: Option<u32>,
}

impl Found {
    /// The most bytes of events in one trace.
    pub const MOST_BYTES: usize = 8 << 20;

    /// Gives the bytes that it added. `whole` is called only if the data is small enough to be shown.
    fn push(
        &mut self,
        head: Attributes<'_>,
        whole: impl Fn() -> Option<Event>,
        offset: Offset,
        stored_ms: u64,
    ) -> usize {
        let data_bytes = head.data_bytes();
        let omitted_bytes = (data_bytes > DATA_BYTES).then_some(data_bytes as u32);
        let event =
            if omitted_bytes.is_some() { EventBuilder::from(head).build(&Limits::FORMAT).ok() } else { whole() };
        let Some(event) = event else { return 0 };
        self.places.push(Place { offset, stored_ms, omitted_bytes });
        self.events.push(event.into_bytes());
        self.events[self.events.len() - 1].len()
    }
}

/// To a partition's leader.
#[derive(Clone, Serialize, Deserialize)]
struct FindFlow {
    group: GroupId,
    id: String,
    most: usize,
}

impl Request for FindFlow {
    const NAME: &'static str = "partition.find_flow";
    type Response = Found;

    fn response_payload(found: &mut Found) -> Option<&mut Vec<Bytes>> {
        Some(&mut found.events)
    }
}

/// Where some of a partition's events with one `correlationid` are.
#[derive(Serialize, Deserialize)]
pub struct Located {
    /// Some may be below the log's start.
    pub offsets: Vec<Offset>,
    /// Where to go on, if there may be more.
    pub next: Option<Offset>,
}

#[derive(Clone, Serialize, Deserialize)]
struct LocateFlow {
    group: GroupId,
    id: String,
    from: Offset,
}

impl Request for LocateFlow {
    const NAME: &'static str = "partition.locate_flow";
    /// The error says why the leader cannot search. As a problem it would be retried, and then lost.
    type Response = Result<Located, String>;
}

pub struct Flows {
    core: Rc<Core>,
    replicas: Rc<Replicas>,
    search: Search,
}

impl Flows {
    pub(crate) fn new(core: &Rc<Core>, replicas: &Rc<Replicas>, indexes: &Rc<Indexes>) -> Rc<Flows> {
        let flows =
            Rc::new(Flows { core: core.clone(), replicas: replicas.clone(), search: Search::new(core, indexes) });
        core.peers.handle(&flows, |flows, FindFlow { group, id, most }| async move {
            flows.find_here(group, &id, most).await
        });
        core.peers.handle(&flows, |flows, LocateFlow { group, id, from }| async move {
            let replica = flows.replicas.led(group)?;
            Ok(flows.locate_here(&replica, &id, from).await)
        });
        flows
    }

    /// Asks the partition's leader for the offsets of the events with this `correlationid`, from 0 or from an earlier
    /// answer's `next`. It fails rather than leave any out.
    pub async fn locate(&self, group: GroupId, id: &str, from: Offset) -> Result<Located, Problem> {
        let located =
            self.core.leaders.call(group, LocateFlow { group, id: id.to_owned(), from }, Retry::Always).await?;
        located.map_err(|why| Problem::unavailable(format!("the log cannot be searched: {why}")))
    }

    async fn locate_here(&self, replica: &Replica, id: &str, from: Offset) -> Result<Located, String> {
        let (mut batches, mut offsets) = (BTreeSet::new(), Vec::new());
        self.check_indexed(replica)?;
        // The log's start may lie within a batch, so the search begins at the first that is stored.
        let start = from.max(first_stored(&self.core, replica));
        self.search.look_up(replica, hash_of(id), (start.0..u64::MAX, LOCATED_BATCHES + 1), &mut batches).await?;
        let mut batches = batches.into_iter().map(Offset);
        for first in batches.by_ref().take(LOCATED_BATCHES) {
            let entries = history::read(&self.replicas, replica, first, 1).await.map_err(|problem| problem.detail)?;
            let entry = entries.into_iter().next();
            if let Some((first, Ok(batch))) = entry.map(|entry| (entry.offset, Batch::trusted(entry.data))) {
                let found = batch.iter().zip(0..).filter(|(event, _)| event.text(ATTRIBUTE) == Some(id));
                offsets.extend(found.map(|(_, at)| first + at));
            }
            self.core.runtime.yield_now().await;
        }
        Ok(Located { offsets, next: batches.next() })
    }

    fn check_indexed(&self, replica: &Replica) -> Result<(), String> {
        match *replica.machine.index.directory.borrow() {
            Some(_) => Ok(()),
            None => Err(format!("observability.trace_index is off on node {}", self.core.address.node)),
        }
    }

    /// Asks the partition's leader for its earliest events with this `correlationid`.
    pub async fn find(&self, group: GroupId, id: &str, most: usize, limit: Duration) -> Result<Found, Problem> {
        self.core.leaders.call_within(group, FindFlow { group, id: id.to_owned(), most }, Retry::Always, limit).await
    }

    async fn find_here(&self, group: GroupId, id: &str, most: usize) -> Result<Found, Problem> {
        let (replica, started, mut found) = (self.replicas.led(group)?, self.core.runtime.now(), Found::default());
        if let Err(why) = self.check_indexed(&replica) {
            return Ok(Found { problem: Some(why), ..found });
        }
        let start = replica.start_offset(&self.core);
        let mut batches = BTreeSet::new();
        found.problem =
            self.search.look_up(&replica, hash_of(id), (start.0..u64::MAX, most + 1), &mut batches).await.err();
        found.truncated = batches.len() > most;

        let read = |offset| history::read(&self.replicas, &replica, Offset(offset), 1);
        let (mut reads, mut bytes) =
            (stream::iter(batches.into_iter().take(most)).map(read).buffered(READS_AT_ONCE), 0);
        while let Some(read) = reads.next().await {
            let entries = read.unwrap_or_else(|problem| {
                found.problem = Some(problem.detail);
                Vec::new()
            });
            if found.problem.is_some() && entries.is_empty() && self.core.runtime.now() > started + INDEX_PATIENCE {
                break;
            }
            let Some((entry, Ok(batch))) = entries.first().map(|it| (it, Batch::trusted(it.data.clone()))) else {
                continue;
            };
            let mut end = entry.offset;
            for block in batch.blocks() {
                let (first, opened) = (end, LazyCell::new(|| block.open()));
                end = end + block.count().into();
                for (head, at) in block.iter().zip(0..).filter(|(event, _)| event.text(ATTRIBUTE) == Some(id)) {
                    if found.places.len() == most || bytes >= Found::MOST_BYTES {
                        return Ok(Found { truncated: true, ..found });
                    }
                    let whole = || match &*opened {
                        Ok(events) => events.iter().nth(at).map(EventRef::to_event),
                        Err(cause) => Some(head.without_data(cause)),
                    };
                    bytes += found.push(head, whole, first + at as u64, entry.timestamp_ms);
                }
            }
            if self.core.runtime.now() > started + PATIENCE && reads.size_hint().0 > 0 {
                found.problem = Some("reading its events took too long".to_owned());
                break;
            }
            self.core.runtime.yield_now().await;
        }
        Ok(found)
    }
}
