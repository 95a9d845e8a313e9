//! A session's waiting requests, indexed so that a step touches only those that something has happened to.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound;
use std::time::Duration;

use crate::dispatcher::ConsumerId;

/// A place in the queue for events: streams that have lapsed come last, and otherwise the first to ask comes first.
pub(super) type Place = (bool, u64);

struct Entry<W> {
    waiter: W,
    place: Place,
    alarm: Option<Duration>,
}

/// A consumer has one request at a time.
pub(super) struct Waitlist<W> {
    entries: BTreeMap<ConsumerId, Entry<W>>,
    tickets: u64,
    /// Those with room for events.
    queue: BTreeMap<Place, ConsumerId>,
    alarms: BTreeSet<(Duration, ConsumerId)>,
    /// Those that may have an answer.
    marked: BTreeSet<ConsumerId>,
}

impl<W> Default for Waitlist<W> {
    fn default() -> Self {
        let (entries, queue, alarms, marked) = Default::default();
        Waitlist { entries, tickets: 0, queue, alarms, marked }
    }
}

impl<W> Waitlist<W> {
    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    pub fn get_mut(&mut self, consumer: ConsumerId) -> &mut W {
        &mut self.entries.get_mut(&consumer).expect("only waiters are indexed").waiter
    }

    pub fn add(&mut self, consumer: ConsumerId, waiter: W, has_lapsed: bool) {
        self.remove(consumer);
        self.tickets += 1;
        self.entries.insert(consumer, Entry { waiter, place: (has_lapsed, self.tickets), alarm: None });
        self.rouse(consumer, has_lapsed);
    }

    pub fn remove(&mut self, consumer: ConsumerId) -> Option<W> {
        self.set_alarm(consumer, None);
        let entry = self.entries.remove(&consumer)?;
        self.queue.remove(&entry.place);
        self.marked.remove(&consumer);
        Some(entry.waiter)
    }

    /// Marks a waiter, and gives it its place in the queue back.
    pub fn rouse(&mut self, consumer: ConsumerId, has_lapsed: bool) {
        let Some(entry) = self.entries.get_mut(&consumer) else { return };
        self.queue.remove(&entry.place);
        entry.place.0 = has_lapsed;
        self.queue.insert(entry.place, consumer);
        self.marked.insert(consumer);
    }

    /// The next in the queue.
    pub fn after(&self, place: Option<Place>) -> Option<(Place, ConsumerId)> {
        let from = place.map_or(Bound::Unbounded, Bound::Excluded);
        self.queue.range((from, Bound::Unbounded)).next().map(|(&place, &consumer)| (place, consumer))
    }

    /// Takes one that has no room out of the queue, until it is roused.
    pub fn park(&mut self, place: Place) {
        self.queue.remove(&place);
    }

    pub fn mark(&mut self, consumer: ConsumerId) {
        self.marked.insert(consumer);
    }

    pub fn mark_all(&mut self) {
        self.marked.extend(self.entries.keys());
    }

    pub fn take_marked(&mut self) -> BTreeSet<ConsumerId> {
        std::mem::take(&mut self.marked)
    }

    pub fn set_alarm(&mut self, consumer: ConsumerId, at: Option<Duration>) {
        let Some(entry) = self.entries.get_mut(&consumer) else { return };
        if let Some(old) = std::mem::replace(&mut entry.alarm, at) {
            self.alarms.remove(&(old, consumer));
        }
        self.alarms.extend(at.map(|at| (at, consumer)));
    }

    pub fn next_alarm(&self) -> Option<Duration> {
        self.alarms.first().map(|&(at, _)| at)
    }

    /// Those whose alarms are due. Each stays set until it is set again.
    pub fn alarmed(&self, now: Duration) -> impl Iterator<Item = ConsumerId> {
        self.alarms.iter().take_while(move |&&(at, _)| at <= now).map(|&(_, consumer)| consumer)
    }
}
