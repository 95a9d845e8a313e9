//! A topic's events from all its partitions, merged by the time that they were stored, and read in either direction.
//!
//! A page's edge is an offset in each partition, so paging shows every event once, whatever its size and the clocks.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::time::Duration;

use futures_util::{StreamExt, stream};
use schemars::JsonSchema;
use serde::Serialize;
use weirline_broker::delivery::mentions;
use weirline_broker::service::{Chunk, GroupId, event_as_json};
use weirline_broker::{Action, Broker, Code, Context, Problem};
use weirline_record::time::format_rfc3339;
use weirline_record::{Event, EventBuilder, EventRef, Limits, Offset, PartitionId};

const DEFAULT_EVENTS: usize = 100;
const MOST_EVENTS: usize = 200;
/// Larger data is left out.
const DATA_BYTES: usize = 8 << 10;
const READ_BYTES: usize = 256 << 10;
const READ_AT_ONCE: usize = 16;
const LISTED_GAPS: usize = 100;
/// What a search may spend once it has had a look at each partition.
const SEARCH_TIME: Duration = Duration::from_secs(2);
const SEARCH_BYTES: usize = 64 << 20;
/// For one answer of a partition's leader, which may have to read the archive, and for the first look at all of them.
const PATIENCE: Duration = Duration::from_secs(5);
const FIRST_LOOK_TIME: Duration = Duration::from_secs(10);

#[derive(Clone, Debug, Default)]
pub struct HistoryQuery {
    pub partition: Option<PartitionId>,
    /// Text in an attribute or the data, in either case.
    pub search: Option<String>,
    /// The `older` of another page. Without this and `after`, the page has the newest events.
    pub before: Option<String>,
    /// The `newer` of another page, or `0` for the oldest events.
    pub after: Option<String>,
    pub max: Option<usize>,
}

#[derive(Clone, Debug, Serialize, JsonSchema)]
pub struct History {
    /// The newest first. A search that has read its share ends the page early, even with none found.
    events: Vec<Stored>,
    /// Give it as `before`: an offset for each partition, with dots between.
    older: String,
    /// Give it as `after`.
    newer: String,
    /// Whether there are events that way, whether they match the search or not.
    has_older: bool,
    has_newer: bool,
    /// Up to 100 partitions that could not be read in full.
    gaps: Vec<Gap>,
}

#[derive(Clone, Debug, Serialize, JsonSchema)]
#[schemars(rename = "HistoryEvent")]
struct Stored {
    partition: PartitionId,
    offset: Offset,
    #[schemars(extend("format" = "date-time"))]
    stored_at: String,
    /// The size of data over 8 KiB, which `event` then lacks.
    #[serde(skip_serializing_if = "Option::is_none")]
    data_omitted_bytes: Option<usize>,
    #[serde(serialize_with = "event_as_json")]
    event: Event,
}

#[derive(Clone, Debug, Serialize, JsonSchema)]
#[schemars(rename = "HistoryGap")]
struct Gap {
    partition: PartitionId,
    reason: String,
}

/// The lowest is the nearest to where the page begins. It rises along each partition.
type Rank = (u64, u32, u64);

/// What all partitions are read for.
struct Errand<'a> {
    broker: &'a Broker,
    is_backward: bool,
    /// In lower case.
    search: Option<String>,
    most: usize,
}

impl Errand<'_> {
    fn rank(&self, stored_ms: u64, PartitionId(partition): PartitionId, Offset(offset): Offset) -> Rank {
        if self.is_backward { (!stored_ms, !partition, !offset) } else { (stored_ms, partition, offset) }
    }

    async fn patiently<T>(
        &self,
        limit: Duration,
        answer: impl Future<Output = Result<T, Problem>>,
    ) -> Result<T, Problem> {
        let answer = self.broker.runtime().timeout(limit, answer).await;
        answer.unwrap_or_else(|| Err(Problem::unavailable("its leader does not answer")))
    }
}

/// How far one partition has been read.
struct Progress {
    log: GroupId,
    /// Where the page begins. If that was not given, it is not known until the leader has answered.
    origin: Option<u64>,
    /// The offsets still to read.
    unread: Option<Range<u64>>,
    has_behind: bool,
    /// Of the last event that was looked at.
    reached: Option<Rank>,
    /// How many offsets the next read backward covers.
    window: u64,
    /// The first event that matched and has no room on the page.
    left_over: Option<u64>,
    has_failed: bool,
    trouble: Option<String>,
}

/// The events that one read found, and the bytes that it went through.
type Found = (Vec<(Rank, Stored)>, usize);

impl Progress {
    fn new(log: GroupId, origin: Option<u64>) -> Progress {
        let (unread, has_behind, reached, left_over, has_failed, trouble) = Default::default();
        Progress { log, origin, unread, has_behind, reached, window: 4, left_over, has_failed, trouble }
    }

    fn has_more(&self) -> bool {
        self.unread.as_ref().is_some_and(|unread| !unread.is_empty())
    }

    async fn advance(&mut self, errand: &Errand<'_>, limit: Duration) -> Found {
        let read = errand.patiently(limit, self.read(errand)).await;
        read.unwrap_or_else(|problem| {
            (self.has_failed, self.trouble) = (true, Some(problem.detail));
            Found::default()
        })
    }

    async fn read(&mut self, errand: &Errand<'_>) -> Result<Found, Problem> {
        if self.unread.is_none() {
            let Range { start: Offset(start), end: Offset(end) } = errand.broker.logs().kept(self.log).await?;
            let origin = *self.origin.get_or_insert(if errand.is_backward { end } else { start });
            let (below, above) = (start..origin.min(end), origin.max(start)..end);
            let (ahead, behind) = if errand.is_backward { (below, above) } else { (above, below) };
            (self.unread, self.has_behind) = (Some(ahead), !behind.is_empty());
        }
        let Some(unread) = self.unread.clone().filter(|unread| !unread.is_empty()) else { return Ok(Found::default()) };
        let from =
            if errand.is_backward { unread.end.saturating_sub(self.window).max(unread.start) } else { unread.start };
        let chunk = errand.broker.logs().read_latest(self.log, Offset(from), READ_BYTES).await?;
        let bytes: usize = chunk.batches.iter().map(|stored| stored.batch.size()).sum();
        let read_to = if chunk.next_offset.0 > from { chunk.next_offset.0 } else { unread.end };
        let read_to = read_to.clamp(from + 1, unread.end);
        if !errand.is_backward {
            self.unread = Some(read_to..unread.end);
            return Ok((self.sift(errand, &chunk, from..read_to), bytes));
        }
        if read_to < unread.end {
            self.window = (self.window / 4).clamp(1, unread.end - read_to);
            return Ok((Vec::new(), bytes));
        }
        // A batch is read whole, so its earlier events come for nothing.
        let from = chunk.batches.first().map_or(from, |first| first.offset.0.clamp(unread.start, from));
        self.window = (unread.end - from).saturating_mul(if bytes < READ_BYTES / 2 { 2 } else { 1 });
        self.unread = Some(unread.start..from);
        Ok((self.sift(errand, &chunk, from..read_to), bytes))
    }

    /// The events at `offsets` that match. Of more than a page only one more is kept, which marks where the next begins.
    fn sift(&mut self, errand: &Errand<'_>, chunk: &Chunk, offsets: Range<u64>) -> Vec<(Rank, Stored)> {
        let (partition, mut found) = (self.log.partition, VecDeque::new());
        for (offset, event) in chunk.events_from(Offset(offsets.start)).take_while(|(at, _)| at.0 < offsets.end) {
            let stored_ms = chunk.batches[chunk.batches.partition_point(|it| it.offset <= offset) - 1].stored_ms;
            self.reached = self.reached.max(Some(errand.rank(stored_ms, partition, offset)));
            match event {
                Ok(event) if errand.search.as_deref().is_none_or(|text| mentions(event.view(), text)) => {
                    found.push_back((stored_ms, offset, event));
                    if found.len() > errand.most + 1 {
                        drop(if errand.is_backward { found.pop_front() } else { found.pop_back() });
                    }
                }
                Ok(_) => {}
                Err(cause) => self.trouble = Some(format!("the event at offset {offset} cannot be read: {cause}")),
            }
        }
        let shown = found.into_iter().map(|(stored_ms, offset, event)| {
            let ((event, data_omitted_bytes), stored_at) = (abridged(event.view()), format_rfc3339(stored_ms));
            (
                errand.rank(stored_ms, partition, offset),
                Stored { partition, offset, stored_at, data_omitted_bytes, event },
            )
        });
        shown.collect()
    }

    /// Where the next page in the same direction begins.
    fn edge(&self, is_backward: bool) -> Option<u64> {
        match (self.left_over, &self.unread) {
            (Some(offset), _) => Some(offset + u64::from(is_backward)),
            (None, Some(unread)) => Some(if is_backward { unread.end } else { unread.start }),
            (None, None) => self.origin,
        }
    }
}

/// A copy, without its data if that is large.
fn abridged(event: EventRef<'_>) -> (Event, Option<usize>) {
    let bytes = event.data().bytes().len();
    match (bytes > DATA_BYTES).then(|| EventBuilder::from(event.head()).build(&Limits::FORMAT)) {
        Some(Ok(head)) => (head, Some(bytes)),
        _ => (event.to_event(), None),
    }
}

/// An empty place stands for an offset that was not known. Partitions past the last place were added since.
fn parse_edge(text: &str) -> Result<Vec<Option<u64>>, Problem> {
    let places = text.split('.').map(|place| (!place.is_empty()).then(|| place.parse::<u64>()).transpose());
    let places: Result<Vec<_>, _> = places.collect();
    places.map_err(|_| Problem::invalid("before and after must be the \"older\" and \"newer\" of another page"))
}

fn edge_text(partitions: u32, edges: impl Iterator<Item = (PartitionId, Option<u64>)>) -> String {
    let mut places = vec![String::new(); partitions as usize];
    for (partition, edge) in edges {
        places[partition.0 as usize] = edge.map(|offset| offset.to_string()).unwrap_or_default();
    }
    places.join(".")
}

pub(crate) async fn page(
    broker: &Broker,
    context: &Context,
    topic: &str,
    query: HistoryQuery,
) -> Result<History, Problem> {
    let HistoryQuery { partition: only, search, before, after, max } = query;
    let most = max.unwrap_or(DEFAULT_EVENTS).min(MOST_EVENTS);
    if most == 0 || (before.is_some() && after.is_some()) {
        return Err(Problem::invalid("max must be at least 1, and only one of before and after may be given"));
    }
    let errand = Errand { broker, is_backward: after.is_none(), search: search.map(|it| it.to_lowercase()), most };
    let origins = before.or(after).as_deref().map(parse_edge).transpose()?;
    let topic = broker.access().topic_for(context, topic, Action::Consume).await?;
    if let Some(partition) = only.filter(|partition| partition.0 >= topic.partition_count()) {
        return Err(Problem::new(Code::NotFound, format!("topic {:?} has no partition {partition}", topic.name)));
    }
    let origin = |log: GroupId| origins.as_ref()?.get(log.partition.0 as usize).copied().unwrap_or(Some(0));
    let logs = topic.groups().filter(|log| only.is_none_or(|only| only == log.partition));
    let mut partitions: Vec<Progress> = logs.map(|log| Progress::new(log, origin(log))).collect();
    let events = merge(&errand, &mut partitions).await;

    let count = topic.partition_count();
    let ahead = edge_text(count, partitions.iter().map(|it| (it.log.partition, it.edge(errand.is_backward))));
    let behind = edge_text(count, partitions.iter().map(|it| (it.log.partition, it.origin)));
    let has_ahead = partitions.iter().any(|it| it.left_over.is_some() || it.has_more());
    let has_behind = partitions.iter().any(|it| it.has_behind);
    let gaps = partitions.into_iter().filter_map(|it| Some(Gap { partition: it.log.partition, reason: it.trouble? }));
    let (events, gaps): (_, Vec<Gap>) = (events.into_values(), gaps.take(LISTED_GAPS).collect());
    Ok(if errand.is_backward {
        History {
            events: events.collect(),
            older: ahead,
            newer: behind,
            has_older: has_ahead,
            has_newer: has_behind,
            gaps,
        }
    } else {
        let events = events.rev().collect();
        History { events, older: behind, newer: ahead, has_older: has_behind, has_newer: has_ahead, gaps }
    })
}

/// Reads on wherever an event that belongs on the page may still be.
async fn merge(errand: &Errand<'_>, partitions: &mut [Progress]) -> BTreeMap<Rank, Stored> {
    let (runtime, mut page, mut bytes) = (errand.broker.runtime(), BTreeMap::<Rank, Stored>::new(), 0);
    let (mut left_over, first_look_ends_at) = (BTreeMap::<PartitionId, u64>::new(), runtime.now() + FIRST_LOOK_TIME);
    let (mut ends_at, cut_off) = (None::<Duration>, !errand.broker.control().has_session());
    loop {
        let last = page.last_key_value().map(|(&rank, _)| rank).filter(|_| page.len() >= errand.most);
        let is_due = |it: &&mut Progress| {
            let may_have_more = it.unread.is_none() || it.has_more();
            may_have_more && !it.has_failed && last.is_none_or(|last| it.reached < Some(last))
        };
        let due: Vec<&mut Progress> = partitions.iter_mut().filter(is_due).collect();
        if due.is_empty() || ends_at.is_some_and(|at| runtime.now() >= at || bytes >= SEARCH_BYTES) {
            break;
        }
        let patience = if cut_off { PATIENCE / 5 } else { PATIENCE };
        let until = ends_at.map_or(first_look_ends_at, |at| at + patience);
        let reads = due.into_iter().map(|it| it.advance(errand, patience.min(until.saturating_sub(runtime.now()))));
        let mut reads = stream::iter(reads).buffer_unordered(READ_AT_ONCE);
        while let Some((found, read_bytes)) = reads.next().await {
            bytes += if ends_at.is_some() { read_bytes } else { 0 };
            page.extend(found);
            while page.len() > errand.most
                && let Some((_, Stored { partition, offset: Offset(offset), .. })) = page.pop_last()
            {
                let nearest = left_over.entry(partition).or_insert(offset);
                *nearest = if errand.is_backward { offset.max(*nearest) } else { offset.min(*nearest) };
            }
        }
        ends_at.get_or_insert(runtime.now() + if errand.search.is_some() { SEARCH_TIME } else { FIRST_LOOK_TIME });
        runtime.yield_now().await;
    }
    partitions.iter_mut().for_each(|it| it.left_over = left_over.get(&it.log.partition).copied());
    page
}
