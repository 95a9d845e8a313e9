//! Making a mirror and its subscriptions, and keeping their settings as the source's are.
//!
//! What the source says is checked as a user's request would be: the link's tenant chose that server.

use std::collections::{BTreeMap, BTreeSet};

use futures_util::{StreamExt, TryStreamExt, stream};
use serde_json::json;
use weirline_broker::service::{GroupId, check_name};
use weirline_broker::{Problem, TopicRequest};
use weirline_control::delivery::{Config, Sink, Subscriber, Subscription};
use weirline_control::links::{Over, Step, SubscriberCopy, SubscriptionCopy, TopicCopy, followed_settings, may_follow};
use weirline_control::{DEFAULT_REPLICAS, Growth, State, Topic, TopicChange, placement};
use weirline_record::{Offset, PartitionId, SubscriptionId, TopicId};

use super::connection::out_of_place;
use super::tail::end_of;
use super::turn::Round;
use crate::api::check_pattern;
use crate::protocol::{Listed, MOST_OFFSET, Outline};

/// The most subscribers in one entry of the control log.
const SUBSCRIBERS_A_STEP: usize = 256;
const ASKED_AT_ONCE: usize = 64;

/// Says whether it changed anything. `starts` are the source's, and `ends` the mirror's.
pub(super) async fn follow_topic(
    round: &Round<'_>,
    listed: &Listed,
    outline: &Outline,
    (starts, ends): (&[Offset], &[Offset]),
) -> Result<bool, Problem> {
    let (broker, settings) = (round.broker, &outline.settings);
    let local = broker.control().state().topics.named(round.link.tenant, &listed.name).cloned();
    // A growth waits until all events from before it are here. So no promotion leaves a key's later events without its
    // earlier ones, or a partition shorter than a growth says.
    let reached = |at: usize| ends.get(at).or(starts.get(at)).copied().unwrap_or_default();
    let is_reached = |growth: &&Growth| growth.ends.iter().enumerate().all(|(at, &end)| reached(at) >= end);
    let growths: Vec<Growth> = outline.growths.iter().take_while(is_reached).cloned().collect();
    let partitions = outline.growths.get(growths.len()).map_or(outline.partitions, Growth::partitions_before);
    let is_same = local.as_ref().is_some_and(|topic| {
        (topic.partition_count(), &topic.growths, &topic.schemas) == (partitions, &growths, &outline.schemas)
            && followed_settings(&topic.settings, settings) == topic.settings
    });
    if is_same {
        return Ok(false);
    }

    check_name("topic", &listed.name)?;
    let request = TopicRequest {
        partitions: Some(partitions),
        retention_ms: Some(settings.retention_ms),
        retention_bytes: Some(settings.retention_bytes),
        required_attributes: Some(settings.required_attributes.clone()),
        ..TopicRequest::default()
    };
    broker.topics().validate(&request, None)?;
    let schemas = Some(outline.schemas.clone());
    let mut change =
        TopicChange { partitions: Some(partitions), growths: Some(growths), schemas, ..TopicChange::default() };
    let replicas = local.as_ref().map_or(DEFAULT_REPLICAS, |topic| topic.settings.replicas);
    let placement = placement::for_new_topic(&broker.control().state(), partitions, replicas);
    if local.is_none() {
        let nodes = broker.control().state().members.len() as u32;
        (change.replicas, change.awaits_nodes) = (Some(replicas.min(nodes)), nodes < replicas);
    }
    let copy = TopicCopy {
        name: listed.name.clone(),
        source: listed.id,
        history: round.history,
        settings: settings.clone(),
        change,
        placement,
        starts: starts.to_vec(),
    };
    let context = broker.access().context_for(round.link.tenant, "link");
    let record =
        broker.access().audit.record_of(&context, "topic.updated", &listed.name, json!({"link": round.link.name}));
    round.step(Step::Topic(copy), record).await.map(|_| true)
}

/// Makes the logs of scheduled events that the mirror lacks, and says how many of their records have yet to come.
/// `kept` has the start and end of the source's.
pub(super) async fn follow_schedule_logs(
    round: &Round<'_>,
    topic: &Topic,
    outline: &Outline,
    kept: &BTreeMap<TopicId, (Offset, Offset)>,
) -> Result<u64, Problem> {
    let lag = async |(group, source): (GroupId, &Option<TopicId>)| {
        let Some((&source, &(start, end))) = source.and_then(|source| kept.get_key_value(&source)) else {
            return Ok(0);
        };
        let own = || round.broker.control().state().topics.partition(group).and_then(|it| it.schedule_log);
        match own() {
            Some(topic) => {
                let own_end = end_of(round.broker, GroupId { topic, partition: PartitionId(0) }).await?;
                Ok(end.0.saturating_sub(own_end.max(start).0))
            }
            None if start > MOST_OFFSET => out_of_place(),
            None => round
                .step(Step::ScheduleLog { group, source, start }, None)
                .await
                .map(|_| end.0.saturating_sub(start.0)),
        }
    };
    let lags = stream::iter(topic.groups().zip(&outline.schedule_logs)).map(lag).buffered(ASKED_AT_ONCE);
    let lags: Result<Vec<u64>, Problem> = lags.try_collect().await;
    Ok(lags?.into_iter().fold(0, u64::saturating_add))
}

#[derive(Default)]
pub(super) struct Subscriptions {
    pub problem: Option<String>,
    pub is_failing: bool,
}

/// Those of one topic.
pub(super) async fn follow_subscriptions(round: &Round<'_>, topic: TopicId, outline: &Outline) -> Subscriptions {
    let theirs = Vec::from_iter(outline.subscriptions.iter().map(|(copy, _)| (Over::Topic(topic), copy)));
    let gone = gone(round, round.broker.control().state().delivery.of_topic(topic), &theirs);
    follow_all(round, gone, theirs).await
}

pub(super) async fn follow_wildcards(round: &Round<'_>) -> Subscriptions {
    let theirs = Vec::from_iter(round.many().map(|(over, many)| (over, &many.copy)));
    let gone = gone(round, round.broker.control().state().delivery.wildcards(round.link.tenant), &theirs);
    follow_all(round, gone, theirs).await
}

/// The link's copies among `ours` whose originals the source no longer has.
fn gone<'a>(
    round: &Round<'_>,
    ours: impl Iterator<Item = &'a Subscription>,
    theirs: &[(Over, &SubscriptionCopy)],
) -> Vec<(SubscriptionId, String)> {
    let (state, names) = (round.broker.control().state(), BTreeSet::from_iter(theirs.iter().map(|(_, it)| &it.name)));
    let gone = ours.filter(|found| round.link.keeps(&state, found) && !names.contains(&found.name));
    gone.map(|found| (found.id, found.name.clone())).collect()
}

/// One that cannot be followed keeps none of the others from it.
async fn follow_all(
    round: &Round<'_>,
    gone: Vec<(SubscriptionId, String)>,
    theirs: Vec<(Over, &SubscriptionCopy)>,
) -> Subscriptions {
    let (control, mut result) = (round.broker.control(), Subscriptions::default());
    let mut outcomes = Vec::new();
    for (id, name) in gone {
        outcomes.push((name, round.step(Step::DropSubscription(id), None).await.map(drop)));
    }
    for (over, copy) in theirs {
        let name = &copy.name;
        let is_taken = |state: &State| {
            over.named(state, round.link, name).is_some_and(|it| !may_follow(state, round.link, &over, it))
        };
        if is_taken(&control.state()) {
            result.problem =
                Some(format!("the subscription {name:?} is in use here, and does not follow the source's"));
            continue;
        }
        if copy.config.sink.as_ref().is_some_and(|sink| sink.lacks_secrets) {
            result.problem.get_or_insert_with(|| {
                format!("the sink of {name:?} must be given again after a promotion: the token lacks the mirror grant")
            });
        }
        outcomes.push((name.clone(), follow_subscription(round, over, copy).await));
    }
    for (name, outcome) in outcomes {
        if let Err(problem) = outcome {
            (result.problem, result.is_failing) = (Some(format!("subscription {name:?}: {}", problem.detail)), true);
        }
    }
    result
}

async fn follow_subscription(round: &Round<'_>, over: Over, theirs: &SubscriptionCopy) -> Result<(), Problem> {
    let control = round.broker.control();
    let sink = theirs.config.sink.clone().map(|sink| Sink { owner: round.link.config.owner, ..sink });
    let config = Config { sink, ..theirs.config.clone() };
    let (is_same, changed, mut dropped) = {
        let state = control.state();
        let ours = over.copy_of(&state, round.link, theirs);
        let subscribers = ours.into_iter().flat_map(|ours| ours.subscribers.values());
        let mut left = BTreeMap::from_iter(subscribers.map(|subscriber| (&subscriber.name, subscriber)));
        // One over many topics may have no cursor yet, and then has no time to start at, and no place for dead letters.
        let differs = |ours: &Subscriber, copy: &SubscriberCopy| match SubscriberCopy::of(ours) {
            own if ours.assignments.is_empty() => SubscriberCopy { not_before_ms: copy.not_before_ms, ..own } != *copy,
            own => own != *copy,
        };
        let has_log = |it: &Subscription| it.letter_log.is_some() || it.logs(&state.topics).is_empty();
        let is_new = |copy: &&SubscriberCopy| left.remove(&copy.name).is_none_or(|ours| differs(ours, copy));
        let changed: Vec<SubscriberCopy> = theirs.subscribers.iter().filter(is_new).cloned().collect();
        let is_same = ours.is_some_and(|it| it.config == config && (theirs.letter_log.is_none() || has_log(it)));
        (is_same, changed, Vec::from_iter(left.into_keys().flatten().cloned()))
    };
    if is_same && changed.is_empty() && dropped.is_empty() {
        return Ok(());
    }

    check_name("subscription", &theirs.name)?;
    if let Over::Pattern(pattern, _) = &over {
        check_pattern(pattern)?;
    }
    control.check_mode(config.mode)?;
    control.check_config(&config)?;
    for SubscriberCopy { name, filters, .. } in &changed {
        name.iter().try_for_each(|name| check_name("subscriber", name))?;
        control.check_config(&Config { filters: filters.clone(), ..Config::default() })?;
    }
    for part in changed.chunks(SUBSCRIBERS_A_STEP).chain(changed.is_empty().then_some(&[][..])) {
        let copy = SubscriptionCopy {
            source: theirs.source,
            name: theirs.name.clone(),
            config: config.clone(),
            letter_log: theirs.letter_log,
            subscribers: part.to_vec(),
            dropped: std::mem::take(&mut dropped),
        };
        round.step(Step::Subscription(over.clone(), copy), None).await?;
    }
    Ok(())
}
