//! Tracing a flow: the stored events with one `correlationid`, from every partition that the caller may consume.
//!
//! A partition that cannot be searched does not fail the trace. It is named among the gaps.

#![forbid(unsafe_code)]

mod outcomes;
mod tree;

use std::cell::Cell;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use futures_util::{StreamExt, stream};
use serde::Serialize;
use weirline_broker::service::{Found, GroupId, Place, event_as_json};
use weirline_broker::{Action, Broker, Context, Problem, Rule};
use weirline_control::Topic;
use weirline_record::time::format_rfc3339;
use weirline_record::{Event, Limits, Offset, PartitionId};
use weirline_runtime::Signal;

use self::outcomes::Delivery;
use self::tree::Cause;

const DEFAULT_EVENTS: u32 = 1_000;
const MOST_EVENTS: u32 = 10_000;
const LISTED_GAPS: usize = 100;
const SEARCHED_AT_ONCE: usize = 16;
/// Further traces on a core wait their turn.
const TRACES_AT_ONCE: usize = 4;
const PARTITION_LIMIT: Duration = Duration::from_secs(8);
const TRACE_LIMIT: Duration = Duration::from_secs(20);
/// The same two at a node that is cut off from the majority, where waiting for elections is of no use.
const LIMITS_IN_OUTAGE: (Duration, Duration) = (Duration::from_secs(1), Duration::from_secs(3));

#[derive(Clone, Debug, Serialize, schemars::JsonSchema)]
pub struct Trace {
    correlationid: String,
    /// Each event stands after its cause, and before its cause's next effect.
    events: Vec<TracedEvent>,
    /// The positions in `events` of those that have no parent.
    roots: Vec<usize>,
    /// There are more events, and these are the earliest.
    truncated: bool,
    /// Every partition was searched to its end.
    complete: bool,
    /// Up to 100 partitions that were not searched in full.
    gaps: Vec<Gap>,
    gaps_omitted: usize,
    /// The caller's grants do not cover every topic, so the flow may have events that it is not shown.
    restricted: bool,
}

#[derive(Clone, Debug, Serialize, schemars::JsonSchema)]
struct TracedEvent {
    topic: String,
    partition: PartitionId,
    offset: Offset,
    /// By the clock of the partition's leader.
    #[schemars(extend("format" = "date-time"))]
    stored_at: String,
    /// What its `causationid` led to. Unless `found`, the event is a root.
    cause: Cause,
    /// A position in `events`.
    parent: Option<usize>,
    /// Positions in `events`.
    children: Vec<usize>,
    depth: usize,
    deliveries: Vec<Delivery>,
    deliveries_omitted: usize,
    /// The size of data over 8 KiB, which `event` then lacks.
    #[serde(skip_serializing_if = "Option::is_none")]
    data_omitted_bytes: Option<u32>,
    #[serde(serialize_with = "event_as_json")]
    event: Event,
}

#[derive(Clone, Debug, Serialize, schemars::JsonSchema)]
#[schemars(rename = "TraceGap")]
struct Gap {
    topic: String,
    partition: PartitionId,
    reason: String,
}

/// One event of the flow.
struct Hit {
    topic: Rc<Topic>,
    partition: PartitionId,
    place: Place,
    event: Event,
}

#[derive(Default)]
struct Turns {
    running: Cell<usize>,
    ended: Signal,
}

struct Turn<'a>(&'a Turns);

impl Turns {
    async fn take(&self) -> Turn<'_> {
        self.ended.until(|| self.running.get() < TRACES_AT_ONCE).await;
        self.running.update(|running| running + 1);
        Turn(self)
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        self.0.running.update(|running| running - 1);
        self.0.ended.notify();
    }
}

/// The earliest events seen so far, as many as the limits allow.
#[derive(Default)]
struct Earliest {
    hits: BTreeMap<(u64, GroupId, Offset), Hit>,
    bytes: usize,
    truncated: bool,
}

impl Earliest {
    fn add(&mut self, hit: Hit, most: usize) {
        self.bytes += hit.event.bytes().len();
        self.hits.insert((hit.place.stored_ms, hit.topic.group(hit.partition), hit.place.offset), hit);
        while self.hits.len() > most || (self.bytes > Found::MOST_BYTES && self.hits.len() > 1) {
            self.bytes -= self.hits.pop_last().map_or(0, |(_, last)| last.event.bytes().len());
            self.truncated = true;
        }
    }
}

/// One core's traces.
#[derive(Clone)]
pub struct Tracer {
    broker: Broker,
    turns: Rc<Turns>,
}

impl Tracer {
    pub fn new(broker: &Broker) -> Tracer {
        Tracer { broker: broker.clone(), turns: Rc::default() }
    }

    async fn find_flow(
        &self,
        group: GroupId,
        id: &str,
        most: usize,
        (limit, end): (Duration, Duration),
    ) -> Result<Found, Problem> {
        if !self.broker.logs().has_live_replica(group) {
            return Err(Problem::unavailable("every node that holds it is down"));
        }
        let limit = limit.min(end.saturating_sub(self.broker.runtime().now()));
        if limit.is_zero() {
            return Err(Problem::unavailable("the trace ran out of time before its turn"));
        }
        self.broker.logs().find_flow(group, id, most, limit).await
    }

    /// The earliest `max` events with this `correlationid`, as a causation tree, with what became of each.
    pub async fn trace(&self, context: &Context, correlation_id: &str, max: Option<u32>) -> Result<Trace, Problem> {
        let broker = &self.broker;
        let most = max.unwrap_or(DEFAULT_EVENTS) as usize;
        if !(1..=MOST_EVENTS as usize).contains(&most) {
            return Err(Problem::invalid(format!("max must be from 1 to {MOST_EVENTS}")));
        }
        let _turn = self.turns.take().await;
        broker.control().try_catch_up().await?;
        broker.access().permit(context, Rule::Admitted)?;
        let may_read = |topic: &&Rc<Topic>| context.may(Action::Consume, &topic.name);
        let topics: Vec<Rc<Topic>> =
            broker.control().state().topics.of_tenant(context.tenant()).filter(may_read).cloned().collect();

        let (each, all) =
            if broker.control().has_session() { (PARTITION_LIMIT, TRACE_LIMIT) } else { LIMITS_IN_OUTAGE };
        let limits = (each, broker.runtime().now() + all);
        let partitions = topics.iter().flat_map(|topic| topic.groups().map(move |group| (topic.clone(), group)));
        let search = async |(topic, group): (Rc<Topic>, GroupId)| {
            (topic, group.partition, self.find_flow(group, correlation_id, most, limits).await)
        };
        let mut searches = stream::iter(partitions).map(search).buffer_unordered(SEARCHED_AT_ONCE);
        let (mut earliest, mut gaps) = (Earliest::default(), Vec::new());
        while let Some((topic, partition, found)) = searches.next().await {
            let found = found.unwrap_or_else(|problem| Found { problem: Some(problem.detail), ..Found::default() });
            if let Some(reason) = found.problem {
                gaps.push(Gap { topic: topic.name.clone(), partition, reason });
            }
            earliest.truncated |= found.truncated;
            for (place, bytes) in found.places.into_iter().zip(found.events) {
                // A copy, so that what is kept does not hold on to a peer's whole answer.
                let event = Event::validate(bytes, &Limits::FORMAT)?.view().to_event();
                earliest.add(Hit { topic: topic.clone(), partition, place, event }, most);
            }
        }
        let hits: Vec<Hit> = earliest.hits.into_values().collect();
        let outcomes = outcomes::Outcomes::gather(broker, &hits).await;
        for (group, reason) in outcomes.doubts() {
            let topic = hits.iter().find(|hit| hit.topic.id == group.topic);
            gaps.extend(topic.map(|hit| Gap { topic: hit.topic.name.clone(), partition: group.partition, reason }));
        }
        gaps.sort_by(|left, right| (&left.topic, left.partition).cmp(&(&right.topic, right.partition)));

        let gaps_omitted = gaps.split_off(gaps.len().min(LISTED_GAPS)).len();

        let events = describe(broker, hits, outcomes).await;
        let roots = (0..events.len()).filter(|&at| events[at].parent.is_none()).collect();
        let (truncated, complete) = (earliest.truncated, gaps.is_empty() && !earliest.truncated);
        let (correlationid, restricted) = (correlation_id.to_owned(), !context.may_everywhere(Action::Consume));
        Ok(Trace { correlationid, events, roots, truncated, complete, gaps, gaps_omitted, restricted })
    }
}

/// `hits` are in the order that they were stored.
async fn describe(broker: &Broker, hits: Vec<Hit>, mut outcomes: outcomes::Outcomes) -> Vec<TracedEvent> {
    let links: Vec<_> = hits.iter().map(|hit| (hit.event.view().id(), hit.event.view().text("causationid"))).collect();

    let mut events: Vec<TracedEvent> = Vec::with_capacity(hits.len());
    for tree::Branch { event, cause, parent, depth } in tree::arrange(&links) {
        let (hit, at) = (&hits[event], events.len());
        if let Some(parent) = parent {
            events[parent].children.push(at);
        }
        let (deliveries, deliveries_omitted) = outcomes.of(&broker.control().state(), hit);
        events.push(TracedEvent {
            topic: hit.topic.name.clone(),
            partition: hit.partition,
            offset: hit.place.offset,
            stored_at: format_rfc3339(hit.place.stored_ms),
            cause,
            parent,
            children: Vec::new(),
            depth,
            deliveries,
            deliveries_omitted,
            data_omitted_bytes: hit.place.omitted_bytes,
            event: hit.event.clone(),
        });
        if at % 32 == 31 {
            broker.runtime().yield_now().await;
        }
    }
    events
}
