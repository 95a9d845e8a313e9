//! The rows of topics and of subscriptions, and how they are searched, sorted and cut into pages.

use std::cmp::Reverse;
use std::str::FromStr;

use schemars::JsonSchema;
use serde::Serialize;
use weirline_broker::delivery::{Mode, SinkState};
use weirline_broker::{Action, Context, Problem, Scope, TopicView};
use weirline_control::delivery::Subscription;
use weirline_control::{State, Topic};
use weirline_groups::{GroupView, Phase};

use crate::figures::Figures;

const DEFAULT_ROWS: usize = 100;
const MOST_ROWS: usize = 1_000;

/// Each but `Name` puts the greatest first, and what is unknown before that.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Sort {
    /// By state, then by lag, then by dead letters.
    #[default]
    Worst,
    Name,
    Lag,
    DeadLetters,
    Events,
    Bytes,
}

impl FromStr for Sort {
    type Err = Problem;

    fn from_str(text: &str) -> Result<Sort, Problem> {
        Ok(match text {
            "worst" => Sort::Worst,
            "name" => Sort::Name,
            "lag" => Sort::Lag,
            "dead_letters" => Sort::DeadLetters,
            "events" => Sort::Events,
            "bytes" => Sort::Bytes,
            _ => return Err(Problem::invalid("sort must be worst, name, lag, dead_letters, events or bytes")),
        })
    }
}

/// A figure that is unknown is not taken for 0.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Only {
    #[default]
    All,
    /// With lag, dead letters or a bad state.
    Troubled,
    DeadLetters,
}

impl FromStr for Only {
    type Err = Problem;

    fn from_str(text: &str) -> Result<Only, Problem> {
        Ok(match text {
            "all" => Only::All,
            "troubled" => Only::Troubled,
            "dead_letters" => Only::DeadLetters,
            _ => return Err(Problem::invalid("only must be all, troubled or dead_letters")),
        })
    }
}

#[derive(Clone, Debug, Default)]
pub struct ListQuery {
    /// Text in the name, in either case. For a subscription, its topic's name counts too.
    pub search: Option<String>,
    pub only: Only,
    pub sort: Sort,
    pub skip: usize,
    pub max: Option<usize>,
}

/// What a row is judged by.
#[derive(Clone, Copy)]
struct Measures {
    /// 0 is a good state.
    severity: u8,
    lag: Option<u64>,
    dead_letters: Option<u64>,
    events: Option<u64>,
    bytes: Option<u64>,
}

impl ListQuery {
    pub(crate) fn check(&self) -> Result<(), Problem> {
        match self.max {
            Some(0) => Err(Problem::invalid("max must be at least 1")),
            _ => Ok(()),
        }
    }

    fn finds(&self) -> impl Fn(&str) -> bool {
        let text = self.search.as_deref().unwrap_or_default().to_lowercase();
        move |name| text.is_empty() || name.to_lowercase().contains(&text)
    }

    /// The page, and how many rows all pages have. Rows that rank alike keep their order.
    fn page<Row>(&self, mut rows: Vec<(Measures, Row)>) -> (Vec<Row>, usize) {
        rows.retain(|(it, _)| match self.only {
            Only::All => true,
            Only::Troubled => it.severity > 0 || it.lag != Some(0) || it.dead_letters != Some(0),
            Only::DeadLetters => it.dead_letters != Some(0),
        });
        rows.sort_by_key(|(it, _)| {
            let severity = Some(u64::from(it.severity));
            let figures = match self.sort {
                Sort::Worst => [severity, it.lag, it.dead_letters],
                Sort::Name => [None; 3],
                Sort::Lag => [it.lag, None, None],
                Sort::DeadLetters => [it.dead_letters, None, None],
                Sort::Events => [it.events, None, None],
                Sort::Bytes => [it.bytes, None, None],
            };
            Reverse(figures.map(|figure| figure.unwrap_or(u64::MAX)))
        });
        let (matched, most) = (rows.len(), self.max.unwrap_or(DEFAULT_ROWS).min(MOST_ROWS));
        (rows.into_iter().skip(self.skip).take(most).map(|(_, row)| row).collect(), matched)
    }
}

#[derive(Clone, Debug, Serialize, JsonSchema)]
pub struct TopicRows {
    topics: Vec<TopicRow>,
    /// On all pages.
    matched: usize,
    /// All that the caller may see.
    total: usize,
}

#[derive(Clone, Debug, Serialize, JsonSchema)]
struct TopicRow {
    topic: TopicView,
    /// Partitions whose leader did not answer.
    unavailable_partitions: u32,
    /// Partitions that refuse publishes for want of space.
    full_partitions: u32,
    /// Partitions with a replica that is down or behind.
    under_replicated_partitions: u32,
    /// From each partition's first offset to its last, so compaction leaves fewer. `null` if that is not known.
    events: Option<u64>,
    /// Of one replica of each partition.
    stored_bytes: Option<u64>,
    /// The subscriptions and Kafka groups that the caller may see. The figures below are their sums in this topic.
    subscriptions: usize,
    lag: Option<u64>,
    dead_letters: Option<u64>,
    /// Webhooks that are not active.
    troubled_sinks: usize,
}

#[derive(Clone, Debug, Serialize, JsonSchema)]
pub struct SubscriptionRows {
    subscriptions: Vec<SubscriptionRow>,
    /// On all pages.
    matched: usize,
    /// All that the caller may see.
    total: usize,
    /// No Kafka group is missing for want of its coordinator's answer.
    complete: bool,
}

#[derive(Clone, Debug, Serialize, JsonSchema)]
struct SubscriptionRow {
    name: String,
    /// Its topic, or the pattern of its topics.
    topic: String,
    /// The pattern, if it is over many topics.
    #[serde(skip_serializing_if = "Option::is_none")]
    topics: Option<String>,
    /// The link that moves its cursors.
    #[serde(skip_serializing_if = "Option::is_none")]
    link: Option<String>,
    /// `null` for a Kafka group.
    mode: Option<Mode>,
    /// `null` unless it is a webhook.
    sink_state: Option<SinkState>,
    /// `null` unless it is a Kafka group.
    group_state: Option<Phase>,
    /// Or a Kafka group's members.
    subscribers: usize,
    /// `null` if it is not known. A Kafka group has none before its first commit.
    lag: Option<u64>,
    dead_letters: Option<u64>,
}

impl SubscriptionRow {
    /// `figures` are its lag and its dead letters.
    fn of(
        state: &State,
        topic: &str,
        subscription: &Subscription,
        (lag, dead_letters): (Option<u64>, Option<u64>),
    ) -> SubscriptionRow {
        SubscriptionRow {
            name: subscription.name.clone(),
            topic: topic.to_owned(),
            topics: subscription.wildcard.as_ref().map(|wildcard| wildcard.pattern.clone()),
            link: state.links.mover_of(subscription).map(str::to_owned),
            mode: Some(subscription.config.mode),
            sink_state: subscription.sink_state(),
            group_state: None,
            subscribers: subscription.subscriber_names.len(),
            lag,
            dead_letters,
        }
    }

    fn of_group(group: &GroupView) -> SubscriptionRow {
        SubscriptionRow {
            name: group.name.clone(),
            topic: group.topic.clone(),
            topics: None,
            link: None,
            mode: None,
            sink_state: None,
            group_state: Some(group.state),
            subscribers: group.members,
            lag: if group.commits.is_empty() { Some(0) } else { group.lag },
            dead_letters: Some(0),
        }
    }

    fn has_troubled_sink(&self) -> bool {
        self.sink_state.is_some_and(|state| state != SinkState::Active)
    }
}

fn is_seen(context: &Context, row: &SubscriptionRow) -> bool {
    context.may_within(Action::Inspect, &row.topic, Scope::Subscription(&row.name))
}

/// Those of one topic that the caller may see. One over many topics has only its figures in this one.
fn readers(state: &State, figures: &Figures, context: &Context, topic: &Topic) -> Vec<SubscriptionRow> {
    let has_all_logs = topic.groups().all(|log| figures.logs.contains_key(&log));
    let row = |it: &Subscription| {
        let backlog = figures.backlogs.get(&it.id).filter(|backlog| backlog.is_whole);
        let (lag, dead_letters) = backlog.and_then(|backlog| backlog.by_topic.get(&topic.id).copied()).unzip();
        let scope = it.wildcard.as_ref().map_or(&topic.name, |wildcard| &wildcard.pattern);
        SubscriptionRow::of(state, scope, it, (lag.filter(|_| has_all_logs), dead_letters))
    };
    let groups = figures.groups.get(&topic.name).into_iter().flatten().map(SubscriptionRow::of_group);
    state.delivery.reading(topic.id).map(row).chain(groups).filter(|row| is_seen(context, row)).collect()
}

/// With its figures in all its topics.
fn over_many_topics(state: &State, figures: &Figures, subscription: &Subscription) -> Option<SubscriptionRow> {
    let logs = subscription.logs(&state.topics);
    let has_all_logs = logs.iter().all(|(_, log)| figures.logs.contains_key(log));
    let backlog = figures.backlogs.get(&subscription.id).filter(|backlog| backlog.is_whole);
    let matches_none = logs.is_empty().then_some((0, 0));
    let (lag, dead_letters) = backlog.map(|it| (it.lag, it.dead_letters)).or(matches_none).unzip();
    let pattern = &subscription.wildcard.as_ref()?.pattern;
    Some(SubscriptionRow::of(state, pattern, subscription, (lag.filter(|_| has_all_logs), dead_letters)))
}

pub(crate) fn subscriptions(
    state: &State,
    figures: &Figures,
    context: &Context,
    query: &ListQuery,
) -> SubscriptionRows {
    let own = state.topics.of_tenant(context.tenant()).flat_map(|topic| readers(state, figures, context, topic));
    let others = state.delivery.wildcards(context.tenant()).filter_map(|it| over_many_topics(state, figures, it));
    let mut all: Vec<SubscriptionRow> =
        own.filter(|row| row.topics.is_none()).chain(others.filter(|row| is_seen(context, row))).collect();
    all.sort_by(|one, other| one.name.cmp(&other.name));
    let (total, finds) = (all.len(), query.finds());
    let measured = all.into_iter().filter(|row| finds(&row.name) || finds(&row.topic)).map(|row| {
        let (severity, lag, dead_letters) = (row.has_troubled_sink().into(), row.lag, row.dead_letters);
        (Measures { severity, lag, dead_letters, events: None, bytes: None }, row)
    });
    let (subscriptions, matched) = query.page(measured.collect());
    SubscriptionRows { subscriptions, matched, total, complete: figures.has_all_groups }
}

impl TopicRow {
    fn of(state: &State, figures: &Figures, context: &Context, topic: &Topic) -> TopicRow {
        let logs = || topic.groups().map(|log| figures.logs.get(&log));
        let led = || logs().zip(&topic.partitions).filter_map(|(log, partition)| Some((log?, partition)));
        let lacking = led().filter(|(log, partition)| partition.nodes().iter().any(|node| !log.in_sync.contains(node)));
        let readers = readers(state, figures, context, topic);
        let lag: Option<u64> = readers.iter().map(|row| row.lag).sum();
        TopicRow {
            topic: TopicView::within(state, topic),
            unavailable_partitions: logs().filter(Option::is_none).count() as u32,
            full_partitions: led().filter(|(log, _)| log.full || figures.is_over_quota).count() as u32,
            under_replicated_partitions: lacking.count() as u32,
            events: logs().map(|log| log.map(|log| log.end_offset.0.saturating_sub(log.start_offset.0))).sum(),
            stored_bytes: logs().map(|log| log.map(|log| log.stored_bytes)).sum(),
            subscriptions: readers.len(),
            lag: lag.filter(|_| figures.has_all_groups),
            dead_letters: readers.iter().map(|row| row.dead_letters).sum(),
            troubled_sinks: readers.iter().filter(|row| row.has_troubled_sink()).count(),
        }
    }

    fn measures(&self) -> Measures {
        let troubles = [
            self.under_replicated_partitions > 0,
            self.troubled_sinks > 0,
            self.full_partitions > 0,
            self.unavailable_partitions > 0,
        ];
        let severity = troubles.iter().rposition(|&holds| holds).map_or(0, |at| at as u8 + 1);
        Measures {
            severity,
            lag: self.lag,
            dead_letters: self.dead_letters,
            events: self.events,
            bytes: self.stored_bytes,
        }
    }
}

pub(crate) fn topics(state: &State, figures: &Figures, context: &Context, query: &ListQuery) -> TopicRows {
    let seen: Vec<_> =
        state.topics.of_tenant(context.tenant()).filter(|it| context.may(Action::Describe, &it.name)).collect();
    let finds = query.finds();
    let rows = seen.iter().filter(|topic| finds(&topic.name)).map(|topic| TopicRow::of(state, figures, context, topic));
    let (topics, matched) = query.page(rows.map(|row| (row.measures(), row)).collect());
    TopicRows { topics, matched, total: seen.len() }
}
