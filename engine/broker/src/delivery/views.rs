//! Subscriptions, subscribers and cursors as they are shown, with their lag.

use std::rc::Rc;
use std::time::Duration;

use futures_util::future::{join, join_all};
use serde_json::value::RawValue;
use weirline_control::Topic;
use weirline_control::delivery::{Cursor, Start, Subscriber, Subscription};
use weirline_record::time::format_rfc3339;
use weirline_record::{Offset, PartitionId};

use super::{CursorView, SinkView, SubscriberView, SubscriptionView};
use crate::shard::Shard;

/// How long a view waits for the leaders before it shows what this node knows.
const PATIENCE: Duration = Duration::from_secs(2);
/// The most cursors that a subscription lists. Each subscriber lists all of its own.
const LISTED_CURSORS: usize = 10_000;

pub(super) struct Extents {
    /// The start and end of each partition of a topic, where its leader has answered.
    bounds: Vec<Option<(Offset, Offset)>>,
    /// A node that is cut off cannot tell whether the leases and sessions in its metadata still stand.
    in_touch: bool,
}

impl Extents {
    /// Also brings this core's metadata up to date, so that the views show every settlement confirmed so far.
    pub async fn of(shard: &Rc<Shard>, topic: &Topic) -> Extents {
        let bounds = topic.groups().map(async |group| shard.runtime.timeout(PATIENCE, shard.bounds(group)).await?.ok());
        let (bounds, _) = join(join_all(bounds), shard.try_catch_up()).await;
        Extents { bounds, in_touch: shard.session().is_some() }
    }

    pub fn subscription(&self, topic: &Topic, subscription: &Subscription) -> SubscriptionView {
        let (config, subscribers) = (&subscription.config, || subscription.subscribers.values());
        let cursors = || subscribers().flat_map(|subscriber| &subscriber.cursors);
        SubscriptionView {
            name: subscription.name.clone(),
            topic: topic.name.clone(),
            mode: config.mode,
            topology: config.mode.topology().to_string(),
            start: match config.start {
                Start::Earliest => "earliest".to_owned(),
                Start::Latest => "latest".to_owned(),
                Start::Time(time_ms) => format_rfc3339(time_ms),
            },
            filters: json(&config.filters),
            ordered: config.ordered,
            ack_timeout_ms: config.ack_timeout_ms,
            max_attempts: config.max_attempts,
            backoff_ms: config.backoff_ms.clone(),
            max_in_flight: config.max_in_flight,
            subscriber_idle_ms: config.subscriber_idle_ms,
            sink: SinkView::of(subscription),
            subscribers: subscription.subscriber_names.len(),
            lag: subscribers().map(|subscriber| self.total_lag(subscriber)).sum(),
            dead_letters: cursors().map(|cursor| cursor.dead_letters.len() as u64).sum(),
            expired: subscription.expired,
            dropped: subscription.dropped,
            suspects: cursors().map(suspects).sum(),
            filter_errors: subscription.filter_errors.count,
            last_filter_error: subscription.filter_errors.last.as_deref().map(str::to_owned),
            cursors: self.cursors(subscribers()),
        }
    }

    pub fn subscriber(&self, subscriber: &Subscriber) -> SubscriberView {
        SubscriberView {
            id: subscriber.name.clone().unwrap_or_default(),
            filters: json(&subscriber.filters),
            node: subscriber.sessions.keys().next().copied().filter(|_| self.in_touch),
            dormant: subscriber.dormant,
            lag: self.total_lag(subscriber),
            cursors: self.cursors([subscriber]),
        }
    }

    pub fn cursors<'a>(&self, subscribers: impl IntoIterator<Item = &'a Subscriber>) -> Vec<CursorView> {
        let cursors = subscribers.into_iter().flat_map(|subscriber| {
            subscriber.cursors.iter().zip(&self.bounds).zip(0..).map(|((cursor, &extent), partition)| CursorView {
                subscriber: subscriber.name.clone(),
                partition: PartitionId(partition),
                offset: cursor.floor(),
                end_offset: extent.map(|(_, end)| end),
                lag: lag(cursor, extent),
                epoch: cursor.epoch,
                holder: cursor.lease.filter(|_| self.in_touch).map(|lease| lease.node),
            })
        });
        cursors.take(LISTED_CURSORS).collect()
    }

    fn total_lag(&self, subscriber: &Subscriber) -> Option<u64> {
        subscriber.cursors.iter().zip(&self.bounds).map(|(cursor, &extent)| lag(cursor, extent)).sum()
    }
}

fn lag(cursor: &Cursor, extent: Option<(Offset, Offset)>) -> Option<u64> {
    extent.map(|(start, end)| cursor.log.lag(start.0..end.0) + cursor.replays.len() as u64)
}

fn suspects(cursor: &Cursor) -> u64 {
    let failures = cursor.log.failures.iter().chain(cursor.replay.failures.iter());
    failures.filter(|(_, failure)| failure.suspicion.is_some()).map(|(range, _)| range.end - range.start).sum()
}

fn json(filters: &str) -> Box<RawValue> {
    RawValue::from_string(filters.to_owned()).unwrap_or_default()
}
