//! Subscriptions, subscribers and cursors as they are shown, with their lag.

use std::collections::BTreeMap;
use std::time::Duration;

use futures_util::future::{join, join_all};
use serde_json::value::RawValue;
use weirline_control::State;
use weirline_control::delivery::{Start, Subscriber, Subscription};
use weirline_core::Problem;
use weirline_record::time::format_rfc3339;
use weirline_record::{Epoch, Offset, PartitionId, SubscriptionId, TopicId};
use weirline_replica::GroupId;

use crate::parts::{Logs, Parts, sources_of};
use crate::run::Sources;
use crate::summaries::{Scope, Summaries, Summary, summarize};
use crate::{CursorView, SinkView, SubscriberView, SubscriptionView};

/// How long a view waits for the partitions' leaders, and then for the cursor groups', before it shows what is known.
const PATIENCE: Duration = Duration::from_secs(2);
const GROUP_PATIENCE: Duration = Duration::from_secs(1);
/// The most cursors that a subscription lists. Each subscriber lists all of its own.
const LISTED_CURSORS: usize = 10_000;

/// What the leaders say of one topic's or one subscription's partitions and cursors.
pub(crate) struct Extents {
    /// The start and end of each partition, where its leader has answered.
    bounds: BTreeMap<PartitionId, Option<(Offset, Offset)>>,
    /// Empty unless the subscription is over many topics.
    sources: Sources,
    summaries: Summaries,
    /// Stands in for a subscription that was made after the groups were asked.
    nothing: Summary,
    /// A node that is cut off cannot tell whether the leases and sessions in its metadata still stand.
    in_touch: bool,
}

/// How many subscribers' cursors a subscription with so many partitions lists.
pub(crate) fn listed_subscribers(partitions: usize) -> usize {
    LISTED_CURSORS.div_ceil(partitions.max(1))
}

impl Extents {
    /// Also brings this core's metadata up to date. The views show every settlement confirmed so far.
    pub async fn of(parts: &Parts, (topic, logs): (TopicId, Logs), scope: Scope) -> Result<Extents, Problem> {
        let Parts { core, partitions, .. } = parts;
        let sources = {
            let state = core.view.state();
            scope.subscription.and_then(|id| sources_of(&state, state.delivery.subscription(id)?)).unwrap_or_default()
        };
        let bounds_of = async |(number, log): (PartitionId, GroupId)| {
            (number, core.runtime.timeout(PATIENCE, partitions.reader.bounds(log)).await.and_then(Result::ok))
        };
        let (bounds, _) = join(join_all(logs.into_iter().map(bounds_of)), core.control.try_catch_up()).await;
        let bounds = BTreeMap::from_iter(bounds);
        let stored = |number| bounds.get(&number).copied().flatten().map_or(0..0, |(start, end)| start.0..end.0);
        let has_subscriptions =
            scope.subscription.is_some() || core.view.state().delivery.of_topic(topic).next().is_some();
        let summaries = match has_subscriptions {
            true => summarize(parts, (topic, scope), stored, Some(GROUP_PATIENCE)).await?,
            false => Summaries::new(),
        };
        let in_touch = core.presence.session().is_some();
        Ok(Extents { bounds, sources, summaries, nothing: Summary::default(), in_touch })
    }

    pub fn subscription(&self, state: &State, subscription: &Subscription) -> SubscriptionView {
        let (config, Summary { total, tally, .. }) = (&subscription.config, self.summary(subscription.id));
        let is_known = self.summaries.contains_key(&subscription.id) && self.bounds.values().all(Option::is_some);
        let (_, topic) = subscription.scope(&state.topics).unwrap_or_default();
        let matched_topics = subscription.wildcard.as_ref().map(|wildcard| {
            let mut names: Vec<_> =
                wildcard.topics().filter_map(|id| Some(state.topics.get(id)?.name.clone())).collect();
            names.sort_unstable();
            names
        });
        SubscriptionView {
            name: subscription.name.clone(),
            topic: topic.to_owned(),
            topics: subscription.wildcard.as_ref().map(|wildcard| wildcard.pattern.clone()),
            matched_topics,
            link: state.links.mover_of(subscription).map(str::to_owned),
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
            lag: (is_known || subscription.subscribers.is_empty() || self.bounds.is_empty()).then_some(total.lag),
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
            let partitions =
                subscriber.cursors().filter_map(move |(number, it)| Some((number, it, *self.bounds.get(&number)?)));
            partitions.map(move |(partition, assignment, bounds)| {
                // One that the groups did not list was made since they were asked.
                let found = listed.get(&(subscriber.id, partition));
                let offset = found.map_or(assignment.tenure.origin.offset, |it| it.floor);
                // A node that has been away can hear of a later holder's progress before it hears of that holder.
                let epoch = assignment.tenure.epoch.max(found.map_or(Epoch(0), |it| it.epoch));
                let holder = assignment.holder().filter(|_| self.in_touch && epoch == assignment.tenure.epoch);
                let lag = |(start, end): (Offset, Offset)| {
                    found.map_or(end.0.saturating_sub(start.max(offset).0), |it| it.figures.lag)
                };
                let source = self.sources.get(&partition);
                CursorView {
                    subscriber: subscriber.name.clone(),
                    topic: source.map(|it| it.topic.to_string()),
                    partition: source.map_or(partition, |it| it.partition),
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

pub(crate) fn json(filters: &str) -> Box<RawValue> {
    RawValue::from_string(filters.to_owned()).unwrap_or_default()
}
