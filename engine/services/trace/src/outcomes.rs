//! What has become of an event in each subscription of its topic, as the cursors record it.

use std::collections::BTreeMap;

use futures_util::{StreamExt, stream};
use serde::Serialize;
use weirline_broker::delivery::{Fate, Mark};
use weirline_broker::service::GroupId;
use weirline_broker::{Broker, Problem};
use weirline_control::State;
use weirline_control::delivery::{Start, Subscriber, SubscriberKey, Subscription};
use weirline_filter::{DEPTH_CEILING, Filter, FilterLimits};
use weirline_record::time::format_rfc3339;
use weirline_record::{EventRef, Offset};

use super::Hit;

/// The most deliveries in one trace, shared out among its events.
const MOST_DELIVERIES: usize = 100_000;
const DELIVERIES_AN_EVENT: usize = 1_000;
const ASKED_AT_ONCE: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, schemars::JsonSchema)]
#[serde(rename_all = "snake_case")]
#[schemars(rename = "TracedState")]
enum Stage {
    /// It has not gone out, or its first attempt is open.
    Waiting,
    Retrying,
    Settled,
    DeadLettered,
    /// The filters that judged it, or that will, do not match it.
    Filtered,
}

#[derive(Clone, Copy, Debug, Serialize, schemars::JsonSchema)]
#[serde(rename_all = "snake_case")]
#[schemars(rename = "TracedOutcome")]
enum Outcome {
    Acked,
    Expired,
    Purged,
    /// By the subscription's start, or by a seek.
    Skipped,
}

#[derive(Clone, Debug, Serialize, schemars::JsonSchema)]
#[schemars(rename = "TracedDelivery")]
pub(super) struct Delivery {
    subscription: String,
    /// The pattern, if the subscription is over many topics.
    #[serde(skip_serializing_if = "Option::is_none")]
    topics: Option<String>,
    subscriber: Option<String>,
    state: Stage,
    /// Of one that is settled, unless its cursor has no record of it.
    #[serde(skip_serializing_if = "Option::is_none")]
    outcome: Option<Outcome>,
    /// The failed ones. They are forgotten once it is settled.
    attempts: u32,
    /// It is a dead letter on its way out again.
    replayed: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(extend("format" = "date-time"))]
    retry_at: Option<String>,
    /// Why its last attempt failed, if it is retrying or a dead letter.
    #[serde(skip_serializing_if = "Option::is_none")]
    reason: Option<String>,
    /// That of its dead letter.
    #[serde(skip_serializing_if = "Option::is_none")]
    sequence: Option<u64>,
}

type PartitionFates = BTreeMap<(Offset, SubscriberKey), Fate>;

pub(super) struct Outcomes {
    most_an_event: usize,
    filters: Filters,
    /// Each with whether they may be out of date.
    fates: BTreeMap<GroupId, Result<(PartitionFates, bool), Problem>>,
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
        Outcomes { most_an_event, filters: Filters::default(), fates }
    }

    /// The partitions whose deliveries are missing or may be out of date, with the reason.
    pub fn doubts(&self) -> impl Iterator<Item = (GroupId, String)> {
        self.fates.iter().filter_map(|(&group, fates)| match fates {
            Ok((_, false)) => None,
            Ok((_, true)) => {
                Some((group, "no majority confirms its cursors, so its deliveries may be out of date".into()))
            }
            Err(problem) => Some((group, format!("its cursors cannot be read: {}", problem.detail))),
        })
    }

    /// The event's deliveries, and the number of those left out.
    pub fn of(&mut self, state: &State, hit: &Hit) -> (Vec<Delivery>, usize) {
        let (mut deliveries, mut all, event) = (Vec::new(), 0, hit.event.view());
        let fates = self.fates.get(&hit.topic.group(hit.partition)).and_then(|fates| Some(&fates.as_ref().ok()?.0));
        for subscription in state.delivery.reading(hit.topic.id) {
            let room = self.most_an_event - deliveries.len();
            // Its first subscriber will be given the event.
            if subscription.subscribers.is_empty() && subscription.config.start == Start::Earliest {
                let is_wanted = room > 0 && self.filters.matches(&subscription.config.filters, event);
                deliveries.extend((room > 0).then(|| Delivery::unseen(subscription, None, is_wanted)));
                all += 1;
            }
            all += subscription.subscribers.len();
            for subscriber in subscription.subscribers.values().take(room) {
                let key = SubscriberKey { subscription: subscription.id, subscriber: subscriber.id };
                let Some(fate) = fates.and_then(|fates| fates.get(&(hit.place.offset, key))) else { continue };
                let judges = judges(subscription, subscriber, fate.mark);
                let filters = judges.unwrap_or([&subscription.config.filters, &subscriber.filters]);
                let is_wanted = filters.iter().all(|filters| self.filters.matches(filters, event));
                let outcome = match fate.mark {
                    Some(Mark::Expired) => Some(Outcome::Expired),
                    Some(Mark::Purged) => Some(Outcome::Purged),
                    Some(Mark::Skipped) => Some(Outcome::Skipped),
                    Some(Mark::Judged(_)) | None => (judges.is_some() && is_wanted).then_some(Outcome::Acked),
                };
                deliveries
                    .push(Delivery::unseen(subscription, subscriber.name.clone(), is_wanted).after(fate, outcome));
            }
        }
        let omitted = all - deliveries.len();
        (deliveries, omitted)
    }
}

/// The filters that judged an event, if that is recorded and they are still kept.
fn judges<'a>(subscription: &'a Subscription, subscriber: &'a Subscriber, mark: Option<Mark>) -> Option<[&'a str; 2]> {
    let Some(Mark::Judged(editions)) = mark else { return None };
    Some([
        subscription.past_filters.get(editions.subscription, &subscription.config.filters)?,
        subscriber.past_filters.get(editions.subscriber, &subscriber.filters)?,
    ])
}

/// Compiled filters, by their text.
#[derive(Default)]
struct Filters(BTreeMap<String, Filter>);

impl Filters {
    fn matches(&mut self, filters: &str, event: EventRef<'_>) -> bool {
        if !self.0.contains_key(filters) {
            let limits = FilterLimits { bytes: filters.len(), depth: DEPTH_CEILING };
            self.0.insert(filters.to_owned(), Filter::compile(filters, &limits).unwrap_or_default());
        }
        self.0[filters].matches(event)
    }
}

impl Delivery {
    /// One of which only the filters' verdict is known.
    fn unseen(subscription: &Subscription, subscriber: Option<String>, is_wanted: bool) -> Delivery {
        Delivery {
            subscription: subscription.name.clone(),
            topics: subscription.wildcard.as_ref().map(|wildcard| wildcard.pattern.clone()),
            subscriber,
            state: if is_wanted { Stage::Waiting } else { Stage::Filtered },
            outcome: None,
            attempts: 0,
            replayed: false,
            retry_at: None,
            reason: None,
            sequence: None,
        }
    }

    /// With what the cursor says. `outcome` holds if it is settled.
    fn after(self, fate: &Fate, outcome: Option<Outcome>) -> Delivery {
        let (attempts, replayed) = (fate.attempts, fate.is_replayed);
        match &fate.reason {
            Some(reason) => Delivery {
                state: Stage::DeadLettered,
                attempts,
                reason: Some(reason.to_string()),
                sequence: fate.stored_at.map(|record| record.0),
                ..self
            },
            None if attempts > 0 => Delivery {
                state: Stage::Retrying,
                attempts,
                replayed,
                retry_at: Some(format_rfc3339(fate.retry_at_ms)),
                reason: fate.last_failure.as_deref().map(str::to_owned),
                ..self
            },
            None if replayed => Delivery { state: Stage::Waiting, replayed, ..self },
            None if fate.is_settled && (outcome.is_some() || self.state == Stage::Waiting) => {
                Delivery { state: Stage::Settled, outcome, ..self }
            }
            None => self,
        }
    }
}
