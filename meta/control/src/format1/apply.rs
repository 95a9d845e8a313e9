//! Applies an entry of format 1 exactly as release 0.1.0 did: one replica may have it in a checkpoint of that release,
//! while another still has it in its log.

use weirline_cursors::Lane;
use weirline_record::{NodeId, Offset, SubscriptionId, TopicId};
use weirline_replica::GroupId;

use super::command::{Delivery, Kind};
use super::{Command, Remains, SHARED_LETTER_LOG, Stores};
use crate::agents::{self, WORKERS};
use crate::delivery::{self, SINK_SUBSCRIBER};
use crate::state::Surroundings;
use crate::{Command as Kept, Quota, RestoreStep, SYSTEM_TENANT, State, TopicChange, topics};

/// The retention of the shared dead-letter log.
const LETTER_GRACE_MS: u64 = 10 * 60 * 1000;

pub(crate) fn apply(state: &mut State, Command(command): Command) {
    let mut stores = match state.format1.take() {
        Some(Remains::InUse(stores)) => stores,
        None if state.cluster.is_none() => Stores::default(),
        // After the mark. The release stops at that entry, so it writes none that follows.
        other => return state.format1 = other,
    };
    match *command {
        Kind::Form(nodes) => {
            let retention_ms = Some(Some(LETTER_GRACE_MS));
            let change = TopicChange { replicas: Some(3), retention_ms, ..TopicChange::default() };
            let _ = topics::put(state, SYSTEM_TENANT, "dead-letters".into(), change, &[nodes]);
        }
        Kind::RaiseFloors(floors) => floors.into_iter().for_each(|floor| raise_floor(state, &stores, floor)),
        Kind::Delivery(command) => deliver(state, &mut stores, command),
        Kind::Kept(Kept::Agent(topic, command)) => apply_to_agent(state, &mut stores, topic, command),
        Kind::Kept(command) => apply_kept(state, &mut stores, command),
    }
    state.format1 = Some(Remains::InUse(stores));
}

/// Carries out a command as it is carried out today, and lets the stores follow what it did.
fn apply_kept(state: &mut State, stores: &mut Stores, command: Kept) {
    let sessions: Vec<(NodeId, u64)> = state.members.values().filter_map(|it| Some((it.id, it.session?))).collect();
    let was_restoring = state.is_restoring();
    let (deletable, epoch) = match &command {
        Kept::DeleteTopic { topic } => (Vec::from_iter(state.topics.get(*topic).map(|topic| topic.id)), None),
        Kept::Restore(RestoreStep::Begin { .. }) => (state.topics.all().map(|topic| topic.id).collect(), None),
        Kept::Restore(RestoreStep::Finish { epoch, .. }) => (Vec::new(), Some(*epoch)),
        _ => (Vec::new(), None),
    };
    state.carry_out(command);

    for (node, session) in sessions {
        if state.members.get(&node).is_none_or(|member| member.session != Some(session)) {
            stores.end_session(node);
        }
    }
    // A restore deletes every topic, and brings some of their ids back.
    let has_begun_restore = state.is_restoring() && !was_restoring;
    for topic in deletable.into_iter().filter(|&topic| has_begun_restore || state.topics.get(topic).is_none()) {
        stores.drop_topic(topic);
    }
    if let (Some(Remains::InUse(mut saved)), Some(epoch)) = (state.format1.take(), epoch) {
        saved.start_anew(epoch, stores);
        *stores = saved;
    }
}

fn raise_floor(state: &mut State, stores: &Stores, (group, floor, force): (GroupId, Offset, bool)) {
    if state.is_restoring() {
        return;
    }
    let floor = first_needed(state, stores, group).filter(|_| !force).map_or(floor, |needed| needed.min(floor));
    if let Some(partition) = state.topics.partition_mut(group) {
        partition.floor = partition.floor.max(floor);
    }
}

fn first_needed(state: &State, stores: &Stores, group: GroupId) -> Option<Offset> {
    if group.topic == SHARED_LETTER_LOG.topic {
        return stores.subscriptions.values().flat_map(|it| it.cursors()).flat_map(|(.., it)| it.pointers()).min();
    }
    let subscribers = stores.of_topic(group.topic).flat_map(|subscription| subscription.subscribers.values());
    let floors = subscribers.filter_map(|subscriber| Some(subscriber.cursors.get(group.partition.0 as usize)?.floor()));
    floors.chain(state.agents.ledger(group).map(agents::Ledger::first_needed)).min()
}

fn deliver(state: &mut State, stores: &mut Stores, command: Delivery) {
    let buried = match &command {
        Delivery::PutSubscription { topic, name, .. } if exceeds_subscriptions(state, stores, *topic, name) => return,
        Delivery::PutSubscriber { subscription, name, .. }
            if exceeds_subscribers(state, stores, *subscription, name) =>
        {
            return;
        }
        Delivery::Bury(burial) if burial.lane == Lane::Log => {
            Some((burial.cursor, burial.letters.iter().map(|letter| Offset(letter.0)).collect::<Vec<_>>()))
        }
        _ => None,
    };
    stores.apply(command, &Surroundings { members: &state.members, topics: &state.topics });

    // An agent's tasks learn of their workers' dead letters in the step that makes them.
    if let Some((id, offsets)) = buried
        && let Some(workers) = stores.subscriptions.get(&id.key.subscription).filter(|found| found.name == WORKERS)
        && let Some(cursor) = stores.cursor(id)
    {
        let reasons = offsets.into_iter().filter_map(|at| Some((at, cursor.dead_letters.get(&at)?.reason.clone())));
        state.agents.note_dead_letters(GroupId { topic: workers.topic, partition: id.partition }, reasons);
    }
}

fn apply_to_agent(state: &mut State, stores: &mut Stores, topic: TopicId, command: agents::Command) {
    if let agents::Command::PutPush(push) = &command
        && exceeds_subscriptions(state, stores, push.topic, &push.subscription)
    {
        return;
    }
    let _ = agents::apply(state, topic, command, |_, command, cluster| match command {
        delivery::Command::PutSubscription { topic, name, change, start, .. } => {
            let put = stores.apply(Delivery::PutSubscription { topic, name: name.clone(), change, start }, cluster);
            let refused = delivery::Outcome::Refused(delivery::Refusal::NoSuchSubscription);
            put.and(stores.named(topic, &name))
                .map_or(refused, |id| delivery::Outcome::Subscription { id, created: true })
        }
        delivery::Command::DeleteSubscription(id) => {
            stores.apply(Delivery::DeleteSubscription(id), cluster);
            delivery::Outcome::Done
        }
        other => unreachable!("an agent only makes and deletes subscriptions, and asked for {other:?}"),
    });
}

fn exceeds_subscriptions(state: &State, stores: &Stores, topic: TopicId, name: &str) -> bool {
    stores.named(topic, name).is_none()
        && is_used_up(state, topic, Quota::Subscriptions, |topic| stores.of_topic(topic).count())
}

fn exceeds_subscribers(state: &State, stores: &Stores, subscription: SubscriptionId, name: &str) -> bool {
    let count = |topic| {
        let names = stores.of_topic(topic).map(|subscription| &subscription.subscriber_names);
        names.map(|names| names.len() - usize::from(names.contains_key(SINK_SUBSCRIBER))).sum()
    };
    stores.subscriptions.get(&subscription).is_some_and(|found| {
        let is_new = name != SINK_SUBSCRIBER && !found.subscriber_names.contains_key(name);
        is_new && is_used_up(state, found.topic, Quota::Subscribers, count)
    })
}

/// Whether the tenant of `topic` has no room for one more of what `count` finds in each of its topics.
fn is_used_up(state: &State, topic: TopicId, quota: Quota, count: impl Fn(TopicId) -> usize) -> bool {
    state.topics.get(topic).is_some_and(|topic| {
        let used = || state.topics.of_tenant(topic.tenant).map(|topic| count(topic.id) as u64).sum::<u64>();
        state.tenants.limit(topic.tenant, quota).is_some_and(|limit| used() >= limit)
    })
}
