//! Subscriptions, subscribers and cursors as they are shown, with their lag.

use std::time::Duration;

use futures_util::future::{join, join_all};
use serde_json::value::RawValue;
use weirline_control::Topic;
use weirline_control::delivery::{Start, Subscriber, Subscription};
use weirline_core::Problem;
use weirline_record::time::format_rfc3339;
use weirline_record::{Epoch, Offset, PartitionId, SubscriptionId};

use crate::parts::Parts;
use crate::summaries::{Scope, Summaries, Summary, summarize};
use crate::{CursorView, SinkView, SubscriberView, SubscriptionView};

/// How long a view waits for the partitions' leaders, and then for the cursor groups', before it shows what is known.
const PATIENCE: Duration = Duration::from_secs(2);
const GROUP_PATIENCE: Duration = Duration::from_secs(1);
/// The most cursors that a subscription lists. Each subscriber lists all of its own.
const LISTED_CURSORS: usize = 10_000;

/// What the leaders say of one topic and its cursors.
pub(crate) struct Extents {
    /// The start and end of each partition, where its leader has answered.
    bounds: Vec<Option<(Offset, Offset)>>,
    summaries: Summaries,
    /// Stands in for a subscription that was made after the groups were asked.
    nothing: Summary,
    /// A node that is cut off cannot tell whether the leases and sessions in its metadata still stand.
    in_touch: bool,
}

/// How many subscribers' cursors a subscription of `topic` lists.
pub(crate) fn listed_subscribers(topic: &Topic) -> usize {
    LISTED_CURSORS.div_ceil(topic.partitions.len())
}

impl Extents {
    /// Also brings this core's metadata up to date. The views show every settlement confirmed so far.
    pub async fn of(parts: &Parts, topic: &Topic, scope: Scope) -> Result<Extents, Problem> {
        let Parts { core, partitions, .. } = parts;
        let bounds = topic
            .groups()
            .map(async |group| core.runtime.timeout(PATIENCE, partitions.reader.bounds(group)).await?.ok());
        let (bounds, _) = join(join_all(bounds), core.control.try_catch_up()).await;
        let stored = |partition: PartitionId| bounds[partition.0 as usize].map_or(0..0, |(start, end)| start.0..end.0);
        let has_subscriptions = core.view.state().delivery.of_topic(topic.id).next().is_some();
        let summaries = match has_subscriptions {
            true => summarize(parts, (topic.id, scope), stored, Some(GROUP_PATIENCE)).await?,
            false => Summaries::new(),
        };
        Ok(Extents { bounds, summaries, nothing: Summary::default(), in_touch: core.presence.session().is_some() })
    }

    pub fn subscription(&self, topic: &Topic, subscription: &Subscription) -> SubscriptionView {
        let (config, Summary { total, tally, .. }) = (&subscription.config, self.summary(subscription.id));
        let is_known = self.summaries.contains_key(&subscription.id) && self.bounds.iter().all(Option::is_some);
        SubscriptionView {
            name: subscription.name.clone(),
            topic: topic.name.clone(),
            mode: config.mode,
            topology: config.mode.topology().to_string(),
            start: start_text(config.start),
            filters: json(&config.filters),
            ordered: config.ordered,
            ack_timeout_ms: config.ack_timeout_ms,
            max_attempts: config.max_attempts,
            backoff_ms: config.backoff_ms.clone(),
            max_in_flight: config.max_in_flight,
            subscriber_idle_ms: config.subscriber_idle_ms,
            sink: SinkView::of(subscription),
            subscribers: subscription.subscriber_names.len(),
            lag: (is_known || subscription.subscribers.is_empty()).then_some(total.lag),
            dead_letters: total.dead_letters,
            exhausted: total.exhausted,
            expired: tally.expired,
            dropped: tally.dropped,
            suspects: total.suspects,
            filter_errors: tally.filter_errors.count,
            last_filter_error: tally.filter_errors.last.as_deref().map(str::to_owned),
            cursors: self.cursors(subscription.id, subscription.subscribers.values()),
        }
    }

    pub fn subscriber(&self, subscription: SubscriptionId, subscriber: &Subscriber) -> SubscriberView {
        let cursors = self.cursors(subscription, [subscriber]);
        SubscriberView {
            id: subscriber.name.clone().unwrap_or_default(),
            filters: json(&subscriber.filters),
            node: subscriber.sessions.keys().next().map(|core| core.node).filter(|_| self.in_touch),
            dormant: subscriber.dormant,
            lag: cursors.iter().map(|cursor| cursor.lag).sum(),
            cursors,
        }
    }

    pub fn cursors<'a>(
        &self,
        subscription: SubscriptionId,
        subscribers: impl IntoIterator<Item = &'a Subscriber>,
    ) -> Vec<CursorView> {
        let listed = &self.summary(subscription).cursors;
        let cursors = subscribers.into_iter().flat_map(|subscriber| {
            let partitions = subscriber.assignments.iter().zip(&self.bounds).zip((0..).map(PartitionId));
            partitions.map(move |((assignment, &bounds), partition)| {
                // One that the groups did not list was made since they were asked.
                let found = listed.get(&(subscriber.id, partition));
                let offset = found.map_or(assignment.tenure.origin.offset, |it| it.floor);
                // A node that has been away can hear of a later holder's progress before it hears of that holder.
                let epoch = assignment.tenure.epoch.max(found.map_or(Epoch(0), |it| it.epoch));
                let holder = assignment.holder().filter(|_| self.in_touch && epoch == assignment.tenure.epoch);
                let lag = |(start, end): (Offset, Offset)| {
                    found.map_or(end.0.saturating_sub(start.max(offset).0), |it| it.figures.lag)
                };
                CursorView {
                    subscriber: subscriber.name.clone(),
                    partition,
                    offset,
                    end_offset: bounds.map(|(_, end)| end.max(offset)),
                    lag: bounds.map(lag),
                    epoch,
                    holder: holder.map(|holder| holder.node),
                }
            })
        });
        cursors.take(LISTED_CURSORS).collect()
    }

    fn summary(&self, subscription: SubscriptionId) -> &Summary {
        self.summaries.get(&subscription).unwrap_or(&self.nothing)
    }
}

pub(crate) fn start_text(start: Start) -> String {
    match start {
        Start::Earliest => "earliest".to_owned(),
        Start::Latest => "latest".to_owned(),
        Start::Time(time_ms) => format_rfc3339(time_ms),
    }
}

fn json(filters: &str) -> Box<RawValue> {
    RawValue::from_string(filters.to_owned()).unwrap_or_default()
}
