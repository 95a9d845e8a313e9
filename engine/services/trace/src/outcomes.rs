//! What has become of an event in each subscription of its topic, as the cursors record it.

use std::collections::BTreeMap;

use futures_util::{StreamExt, stream};
use serde::Serialize;
use weirline_broker::delivery::Fate;
use weirline_broker::service::GroupId;
use weirline_broker::{Broker, Problem};
use weirline_control::State;
use weirline_control::delivery::{Start, SubscriberKey};
use weirline_filter::{DEPTH_CEILING, Filter, FilterLimits};
use weirline_record::time::format_rfc3339;
use weirline_record::{EventRef, Offset};

use super::Hit;

/// The most deliveries in one trace, shared out among its events.
const MOST_DELIVERIES: usize = 100_000;
const DELIVERIES_AN_EVENT: usize = 1_000;
const ASKED_AT_ONCE: usize = 64;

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
    pub fates: BTreeMap<GroupId, Result<BTreeMap<(Offset, SubscriberKey), Fate>, Problem>>,
}

impl Outcomes {
    /// Asks the cursor groups of the partitions that `hits` are in.
    pub async fn gather(broker: &Broker, hits: &[Hit]) -> Outcomes {
        let most_an_event = (MOST_DELIVERIES / hits.len().max(1)).min(DELIVERIES_AN_EVENT);
        let mut events = BTreeMap::<GroupId, Vec<_>>::new();
        for hit in hits {
            let key = hit.event.view().partition_key().map(str::to_owned);
            events.entry(hit.topic.group(hit.partition)).or_default().push((hit.place.offset, key));
        }
        let ask = async |(group, events)| (group, broker.fates().of_events(group, events, most_an_event).await);
        let fates = stream::iter(events).map(ask).buffered(ASKED_AT_ONCE).collect().await;
        Outcomes { most_an_event, filters: BTreeMap::new(), fates }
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
                let key = SubscriberKey { subscription: subscription.id, subscriber: subscriber.id };
                let fates = self.fates.get(&hit.topic.group(hit.partition)).and_then(|fates| fates.as_ref().ok());
                deliveries.extend(
                    fates.and_then(|fates| fates.get(&(hit.place.offset, key))).map(|fate| delivery.after(fate)),
                );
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
    fn after(self, fate: &Fate) -> Delivery {
        let (attempts, replayed) = (fate.attempts, fate.is_replayed);
        match &fate.reason {
            Some(reason) => {
                Delivery { state: Outcome::DeadLettered, attempts, reason: Some(reason.to_string()), ..self }
            }
            None if attempts > 0 => Delivery {
                state: Outcome::Retrying,
                attempts,
                replayed,
                retry_at: Some(format_rfc3339(fate.retry_at_ms)),
                ..self
            },
            None if replayed => Delivery { state: Outcome::Waiting, replayed, ..self },
            None if fate.is_settled && self.state == Outcome::Waiting => Delivery { state: Outcome::Settled, ..self },
            None => self,
        }
    }
}
