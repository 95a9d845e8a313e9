//! Which topics a link may follow, and how each stands.

use std::collections::BTreeSet;

use futures_util::{StreamExt, TryStreamExt, stream};
use weirline_broker::delivery::sink_origin;
use weirline_broker::service::GroupId;
use weirline_broker::{Action, Problem, Rule, Scope};
use weirline_control::delivery::{Role, Sink, Subscription};
use weirline_control::links::{History, SubscriberCopy, SubscriptionCopy};
use weirline_control::{Grant, Topic};
use weirline_record::{Offset, PartitionId, SubscriberId, TopicId};

use super::{Caller, hold};
use crate::protocol::{Catalog, Listed, Many, Outline, Survey, SurveyAsk, digest};

const ASKED_AT_ONCE: usize = 64;

pub(super) async fn catalog(caller: &Caller<'_>, hold: &str, pattern: Option<String>) -> Result<Catalog, Problem> {
    let control = caller.broker.control();
    caller.broker.access().permit(caller.context, Rule::Admitted)?;
    control.catch_up().await?;
    let pattern = pattern.map(|pattern| Grant::on(&pattern, Vec::new()));
    let (mut topics, mut spent) = (Vec::new(), Vec::new());
    let history = {
        let state = control.state();
        if state.awaits_cursors() {
            return Err(Problem::unavailable("it is being restored or upgraded"));
        }
        for topic in state.topics.of_tenant(caller.context.tenant()).filter(|topic| caller.is_offered(topic)) {
            let held = state.delivery.named(topic.id, hold).filter(|found| found.role == Role::Hold);
            match pattern.as_ref().is_some_and(|pattern| pattern.names(&topic.name)) {
                true => topics.push(Listed { name: topic.name.clone(), id: topic.id, is_held: held.is_some() }),
                false => spent.extend(held.map(|found| (found.id, format!("{}/{hold}", topic.name)))),
            }
        }
        History::of(&state)
    };
    for (id, subject) in spent {
        hold::release(caller, id, &subject).await?;
    }
    let (state, tenant) = (control.state(), caller.context.tenant());
    let (listed, mut wildcards, mut too_wide) = (BTreeSet::from_iter(topics.iter().map(|it| it.id)), Vec::new(), 0);
    for found in state.delivery.wildcards(tenant).filter(|found| found.role == Role::Own) {
        let Some(wildcard) = &found.wildcard else { continue };
        if caller.is_offered_many(found) && pattern.as_ref().is_some_and(|link| link.names(&wildcard.pattern)) {
            let (copy, ids) = copy_of(caller, &wildcard.pattern, found);
            let letters_start = copy.letter_log.and_then(|log| start_of(caller, log)).unwrap_or_default();
            wildcards.push(Many { pattern: wildcard.pattern.clone(), copy, ids, letters_start });
        } else {
            too_wide += u32::from(wildcard.topics().any(|topic| listed.contains(&topic)));
        }
    }
    let homes = BTreeSet::from_iter(state.consumer_groups.of_tenant(tenant).map(|(_, entry)| entry.home));
    // A restore may have begun meanwhile.
    caller.admit(history).map(|()| Catalog { history, topics, wildcards, too_wide, homes: Vec::from_iter(homes) })
}

pub(super) fn matching(caller: &Caller<'_>, pattern: &str) -> BTreeSet<TopicId> {
    let (state, pattern) = (caller.broker.control().state(), Grant::on(pattern, Vec::new()));
    let own = state.topics.of_tenant(caller.context.tenant());
    own.filter(|topic| pattern.names(&topic.name) && caller.is_offered(topic)).map(|topic| topic.id).collect()
}

/// Of an internal topic's one log.
fn start_of(caller: &Caller<'_>, topic: TopicId) -> Option<Offset> {
    Some(caller.broker.control().state().topics.partition(GroupId { topic, partition: PartitionId(0) })?.floor)
}

pub(super) async fn survey(caller: &Caller<'_>, ask: SurveyAsk) -> Result<Survey, Problem> {
    let (logs, topic) = (caller.broker.logs(), caller.topic(ask.history, ask.topic)?);
    if let Some((name, true)) = &ask.hold {
        hold::make(caller, &topic, name).await?;
    }
    let extent = async |group: GroupId| {
        let (kept, copied) = (logs.kept(group).await?, ask.ends.get(group.partition.0 as usize).copied());
        let (from, end) = (kept.start.max(copied.unwrap_or_default()), kept.end.max(kept.start));
        let oldest = if from < end { Some(logs.read(group, from, 1).await?) } else { None };
        Ok::<_, Problem>(((kept.start, end), oldest.and_then(|chunk| Some(chunk.batches.first()?.stored_ms))))
    };
    let extents: Vec<_> = stream::iter(topic.groups()).map(extent).buffered(ASKED_AT_ONCE).try_collect().await?;
    let oldest_ms = extents.iter().filter_map(|&(_, oldest_ms)| oldest_ms).min();
    let partitions: Vec<(Offset, Offset)> = extents.into_iter().map(|(extent, _)| extent).collect();
    if let Some((name, _)) = &ask.hold {
        let copied = ask.ends.iter().zip(&partitions).map(|(&copied, &(_, end))| copied.min(end));
        hold::advance(caller, topic.id, name, copied.collect()).await?;
    }

    let outline = outline(caller, &topic);
    let kept = async |topic: TopicId| {
        let kept = logs.kept(GroupId { topic, partition: PartitionId(0) }).await?;
        Ok::<_, Problem>((topic, (kept.start, kept.end)))
    };
    let schedule_logs = stream::iter(topic.schedule_logs()).map(kept).buffered(ASKED_AT_ONCE).try_collect().await?;
    let letter_logs = outline.subscriptions.iter().filter_map(|(copy, _)| copy.letter_log);
    let letter_logs = letter_logs.filter_map(|log| Some((log, start_of(caller, log)?))).collect();
    let waited_ms = oldest_ms.map_or(0, |oldest_ms| caller.broker.runtime().wall_ms().saturating_sub(oldest_ms));
    let outline = Some((digest(&outline), outline)).filter(|(digest, _)| Some(*digest) != ask.known);
    Ok(Survey { outline, partitions, waited_ms, letter_logs, schedule_logs })
}

/// `topic` is its topic's name, or its pattern.
fn copy_of(caller: &Caller<'_>, topic: &str, subscription: &Subscription) -> (SubscriptionCopy, Vec<SubscriberId>) {
    let mut config = subscription.config.clone();
    config.sink = config.sink.map(|sink| shown_sink(caller, topic, &subscription.name, sink));
    let copy = SubscriptionCopy {
        source: subscription.id,
        name: subscription.name.clone(),
        config,
        letter_log: subscription.letter_log,
        subscribers: subscription.subscribers.values().map(SubscriberCopy::of).collect(),
        dropped: Vec::new(),
    };
    (copy, subscription.subscribers.keys().copied().collect())
}

fn outline(caller: &Caller<'_>, topic: &Topic) -> Outline {
    let copy = |subscription: &Subscription| copy_of(caller, &topic.name, subscription);
    let state = caller.broker.control().state();
    Outline {
        settings: topic.settings.clone(),
        partitions: topic.partition_count(),
        growths: topic.growths.clone(),
        schemas: topic.schemas.clone(),
        schedule_logs: topic.partitions.iter().map(|partition| partition.schedule_log).collect(),
        subscriptions: state.delivery.of_topic(topic.id).filter(|it| it.role == Role::Own).map(copy).collect(),
    }
}

/// Without the grant for it, a link learns no more of a sink than a GET would show.
fn shown_sink(caller: &Caller<'_>, topic: &str, subscription: &str, sink: Sink) -> Sink {
    let whole = Sink { owner: None, generation: 0, ..sink };
    if caller.context.may(Action::Mirror, topic) {
        return whole;
    }
    let may_see_url = caller.context.may_within(Action::Subscribe, topic, Scope::Subscription(subscription));
    if may_see_url && whole.secret.is_none() && whole.headers.is_empty() {
        return whole;
    }
    let url = if may_see_url { whole.url } else { sink_origin(&whole.url).unwrap_or_default() };
    Sink { url, mode: whole.mode, handshake: whole.handshake, suspended: true, lacks_secrets: true, ..Sink::default() }
}
