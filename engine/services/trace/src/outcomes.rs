//! What has become of an event in each subscription of its topic, as the cursors record it.

use std::collections::BTreeMap;

use serde::Serialize;
use weirline_control::State;
use weirline_control::delivery::{Cursor, Lane, Start};
use weirline_filter::{DEPTH_CEILING, Filter, FilterLimits};
use weirline_record::EventRef;
use weirline_record::time::format_rfc3339;

use super::Hit;

/// The most deliveries in one trace, shared out among its events.
const MOST_DELIVERIES: usize = 100_000;
const DELIVERIES_AN_EVENT: usize = 1_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
enum Outcome {
    /// It has not gone out, or its first attempt is open.
    Waiting,
    Retrying,
    /// Acked, or else expired, purged, or passed over by the subscription's start or a seek.
    Settled,
    DeadLettered,
    /// The filters, as they are now, do not match it.
    Filtered,
}

#[derive(Clone, Debug, Serialize)]
pub(super) struct Delivery {
    subscription: String,
    subscriber: Option<String>,
    state: Outcome,
    /// The failed ones. They are forgotten once it is settled.
    attempts: u32,
    /// It is a dead letter on its way out again.
    replayed: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    retry_at: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    reason: Option<String>,
}

pub(super) struct Outcomes {
    most_an_event: usize,
    /// Compiled filters, by their text.
    filters: BTreeMap<String, Filter>,
}

impl Outcomes {
    pub fn new(events: usize) -> Outcomes {
        let most_an_event = (MOST_DELIVERIES / events.max(1)).min(DELIVERIES_AN_EVENT);
        Outcomes { most_an_event, filters: BTreeMap::new() }
    }

    /// The event's deliveries, and the number of those left out.
    pub fn of(&mut self, state: &State, hit: &Hit) -> (Vec<Delivery>, usize) {
        let (mut deliveries, mut all, event) = (Vec::new(), 0, hit.event.view());
        for subscription in state.delivery.of_topic(hit.topic.id) {
            let room = self.most_an_event - deliveries.len();
            let wanted = room > 0 && self.matches(&subscription.config.filters, event);
            let fresh = |subscriber, wanted| Delivery {
                subscription: subscription.name.clone(),
                subscriber,
                state: if wanted { Outcome::Waiting } else { Outcome::Filtered },
                attempts: 0,
                replayed: false,
                retry_at: None,
                reason: None,
            };
            // Its first subscriber will be given the event.
            if subscription.subscribers.is_empty() && subscription.config.start == Start::Earliest {
                deliveries.extend((room > 0).then(|| fresh(None, wanted)));
                all += 1;
            }
            all += subscription.subscribers.len();
            for subscriber in subscription.subscribers.values().take(room) {
                let delivery = fresh(subscriber.name.clone(), wanted && self.matches(&subscriber.filters, event));
                deliveries.push(delivery.after(&subscriber.cursors[hit.partition.0 as usize], hit));
            }
        }
        let omitted = all - deliveries.len();
        (deliveries, omitted)
    }

    fn matches(&mut self, filters: &str, event: EventRef<'_>) -> bool {
        if !self.filters.contains_key(filters) {
            let limits = FilterLimits { bytes: filters.len(), depth: DEPTH_CEILING };
            self.filters.insert(filters.to_owned(), Filter::compile(filters, &limits).unwrap_or_default());
        }
        self.filters[filters].matches(event)
    }
}

impl Delivery {
    /// This delivery, which knows only the filters' verdict, with what the cursor says.
    fn after(self, cursor: &Cursor, hit: &Hit) -> Delivery {
        let offset = hit.place.offset;
        let is_parked = hit.event.view().partition_key().is_some_and(|key| cursor.log.parked.holds(key, offset.0));
        let settled = cursor.log.settled.contains(offset.0) && !is_parked;
        // After a seek back, a dead letter's event is open again, and that is the news.
        if let Some(letter) = cursor.dead_letters.get(&offset).filter(|_| settled) {
            let reason = Some(letter.reason.to_string());
            return Delivery { state: Outcome::DeadLettered, attempts: letter.attempts, reason, ..self };
        }
        let replay = cursor.replays.iter().find(|(_, replay)| replay.offset == offset);
        let (lane, position) = replay.map_or((Lane::Log, offset.0), |(&generation, _)| (Lane::Replay, generation));
        let replayed = lane == Lane::Replay;
        match cursor.progress(lane).failures.get(position).filter(|(_, failure)| failure.attempts > 0) {
            Some((_, failure)) => Delivery {
                state: Outcome::Retrying,
                attempts: failure.attempts,
                replayed,
                retry_at: Some(format_rfc3339(failure.retry_at_ms)),
                ..self
            },
            None if replayed => Delivery { state: Outcome::Waiting, replayed, ..self },
            None if settled && self.state == Outcome::Waiting => Delivery { state: Outcome::Settled, ..self },
            None => self,
        }
    }
}
