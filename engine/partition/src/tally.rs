//! What appending tells metrics and spans. The cost is for each batch, and not for each event.

use std::cell::{OnceCell, RefCell};
use std::collections::BTreeMap;
use std::time::Duration;

use weirline_control::State;
use weirline_core::{Core, Counter, Histogram, Problem, Report, tenant_name};
use weirline_record::{Batch, Offset, TopicId};
use weirline_replica::{GroupId, Latencies};

/// A batch whose wait for a majority has ended.
pub struct Commit<'a> {
    pub group: GroupId,
    pub batch: &'a Batch,
    pub offset: Offset,
    pub duration: Duration,
    pub failure: Option<&'a Problem>,
}

type Observer = Box<dyn Fn(Commit<'_>)>;

/// A batch between its append and its commit.
pub(crate) struct Appending {
    started: Duration,
    /// Kept only for an observer.
    batch: Option<(Batch, Offset)>,
}

#[derive(Default)]
pub(crate) struct Tally {
    /// Whether batches are timed, and counted by topic.
    detailed: bool,
    appended_events: Counter,
    appended_bytes: Counter,
    duplicate_events: Counter,
    publish_latency: Histogram,
    /// Events and bytes appended.
    by_topic: RefCell<BTreeMap<TopicId, (u64, u64)>>,
    observer: OnceCell<Observer>,
}

impl Tally {
    pub(crate) fn new(detailed: bool) -> Tally {
        Tally { detailed, ..Tally::default() }
    }

    pub(crate) fn totals(&self) -> (u64, u64) {
        (self.appended_events.get(), self.appended_bytes.get())
    }

    pub(crate) fn latency(&self) -> Latencies {
        self.publish_latency.get()
    }

    pub(crate) fn observe(&self, observer: Observer) {
        self.observer.get_or_init(|| observer);
    }

    pub(crate) fn appended(
        &self,
        core: &Core,
        topic: TopicId,
        batch: Batch,
        offset: Offset,
        duplicates: u32,
    ) -> Option<Appending> {
        let (events, bytes) = (u64::from(batch.count()), batch.bytes().len() as u64);
        self.appended_events.add(events);
        self.appended_bytes.add(bytes);
        self.duplicate_events.add(duplicates.into());
        if self.detailed {
            let mut by_topic = self.by_topic.borrow_mut();
            // Deleted topics go whenever the number reaches a power of two, so they do not pile up where nobody scrapes.
            if by_topic.len().is_power_of_two() && !by_topic.contains_key(&topic) {
                by_topic.retain(|&known, _| core.view.state().topics.get(known).is_some());
            }
            let totals = by_topic.entry(topic).or_default();
            *totals = (totals.0 + events, totals.1 + bytes);
        }
        let batch = self.observer.get().map(|_| (batch, offset));
        (self.detailed || batch.is_some()).then(|| Appending { started: core.runtime.now(), batch })
    }

    pub(crate) fn ended(&self, core: &Core, group: GroupId, appending: Option<Appending>, failure: Option<&Problem>) {
        let Some(Appending { started, batch }) = appending else { return };
        let duration = core.runtime.now().saturating_sub(started);
        if failure.is_none() {
            self.publish_latency.observe(duration);
        }
        if let Some(((batch, offset), observer)) = batch.zip(self.observer.get()) {
            observer(Commit { group, batch: &batch, offset, duration, failure });
        }
    }

    pub(crate) fn report(&self, state: &State, out: &mut Report) {
        out.counter("appended_events", "Events appended by this node as a leader").add(self.appended_events.get());
        out.counter("appended_bytes", "Bytes appended by this node as a leader").add(self.appended_bytes.get());
        out.counter("duplicate_events", "Events that a dedup window dropped").add(self.duplicate_events.get());
        out.histogram("publish_seconds", "From a batch's append until a majority has synced it", &self.publish_latency);

        let by_topic = self.by_topic.borrow();
        let topics = || by_topic.iter().filter_map(|(&id, totals)| Some((state.topics.get(id)?, totals)));
        let family = out.counter("topic_appended_events", "Events appended to a topic by this node as a leader");
        for (topic, (events, _)) in topics() {
            family.with(&[("tenant", &tenant_name(state, topic.tenant)), ("topic", &topic.name)], *events);
        }
        let family = out.counter("topic_appended_bytes", "Bytes appended to a topic by this node as a leader");
        for (topic, (_, bytes)) in topics() {
            family.with(&[("tenant", &tenant_name(state, topic.tenant)), ("topic", &topic.name)], *bytes);
        }
    }
}
