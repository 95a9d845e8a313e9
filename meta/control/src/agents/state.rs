//! All agents, and where their stores meet the others: topics, push subscriptions and dead letters.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use weirline_record::{Offset, SubscriptionId, TopicId};
use weirline_replica::GroupId;

use super::agent::Orphans;
use super::{Agent, Command, Ledger, NewPush, Notified, PUSHES_PER_TASK, Push, Refusal};
use crate::State;
use crate::delivery;
use crate::state::Surroundings;

/// The subscription that an agent's workers share.
pub const WORKERS: &str = "workers";
/// An agent's topic has the agent's name after this.
pub const TASKS_PREFIX: &str = "a2a-tasks.";

/// The name of the agent whose tasks are in `topic`.
pub fn name_of(topic: &crate::Topic) -> &str {
    topic.name.strip_prefix(TASKS_PREFIX).unwrap_or(&topic.name)
}

/// Every agent, by the topic of its tasks. It is deleted with that topic.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Agents {
    by_topic: BTreeMap<TopicId, Agent>,
    made: u64,
    revision: u64,
}

impl Agents {
    pub fn get(&self, topic: TopicId) -> Option<&Agent> {
        self.by_topic.get(&topic)
    }

    pub fn iter(&self) -> impl Iterator<Item = (TopicId, &Agent)> {
        self.by_topic.iter().map(|(&topic, agent)| (topic, agent))
    }

    pub fn ledger(&self, group: GroupId) -> Option<&Ledger> {
        self.get(group.topic)?.ledger(group.partition)
    }

    /// Rises whenever there may be a new agent.
    pub fn made(&self) -> u64 {
        self.made
    }

    /// Rises with each change.
    pub fn revision(&self) -> u64 {
        self.revision
    }

    /// Makes a restored store look changed to those who watched the one that it replaces.
    pub(crate) fn succeed(&mut self, replaced: &Agents) {
        (self.made, self.revision) = (replaced.made + 1, replaced.revision + 1);
    }

    /// Does nothing unless `group` has an agent's tasks.
    pub(crate) fn note_dead_letters(&mut self, group: GroupId, reasons: impl Iterator<Item = (Offset, Arc<str>)>) {
        if let Some(agent) = self.by_topic.get_mut(&group.topic) {
            agent.ledgers[group.partition.0 as usize].buried.extend(reasons);
            self.revision += 1;
        }
    }

    pub(crate) fn drop_topic(&mut self, topic: TopicId) {
        self.revision += u64::from(self.by_topic.remove(&topic).is_some());
    }
}

/// `subscribe` makes and deletes the subscriptions of its pushes.
pub(crate) fn apply(
    state: &mut State,
    topic: TopicId,
    command: Command,
    mut subscribe: impl FnMut(&mut delivery::State, delivery::Command, &Surroundings<'_>) -> delivery::Outcome,
) -> Result<(), Refusal> {
    let stored = state.topics.get(topic).cloned().ok_or(Refusal::NoSuchAgent)?;
    let floors = || stored.partitions.iter().map(|partition| partition.floor);
    state.agents.revision += 1;
    if matches!(command, Command::PutAgent { .. }) && state.agents.get(topic).is_none() {
        state.agents.by_topic.insert(topic, Agent::new(floors()));
        state.agents.made += 1;
    }
    let agent = state.agents.by_topic.get_mut(&topic).ok_or(Refusal::NoSuchAgent)?;
    let cluster = Surroundings { members: &state.members, topics: &state.topics };
    let mut orphans = Orphans::new();
    match command {
        Command::PutAgent { changes, defaults } => {
            agent.card.retain(|field, _| !changes.contains_key(field));
            let given = changes.into_iter().filter_map(|(field, value)| Some((field, value?)));
            agent.card = defaults.into_iter().chain(std::mem::take(&mut agent.card)).chain(given).collect();
        }
        Command::Follow { partition, from, to, time_ms, steps } => {
            agent.follow((partition, from, to), time_ms, steps, &mut orphans);
        }
        Command::DeadLettered { cursor, epoch, reasons } => {
            let is_held = state.delivery.assignment(cursor).is_some_and(|it| it.tenure.epoch == epoch);
            if let Some(ledger) = agent.ledgers.get_mut(cursor.partition.0 as usize).filter(|_| is_held) {
                ledger.buried.extend(reasons);
            }
        }
        Command::Abandoned(partition, offsets) => {
            if let Some(ledger) = agent.ledgers.get_mut(partition.0 as usize) {
                offsets.iter().for_each(|offset| drop(ledger.buried.remove(offset)));
            }
        }
        Command::Expire { before_ms } => agent.expire(before_ms, floors(), &mut orphans),
        Command::PutPush(push) => {
            put_push(agent, *push, &mut orphans, |put| subscribe(&mut state.delivery, put, &cluster))?
        }
        Command::DeletePush(task, id) => agent.change_pushes(&task, &mut orphans, |all| drop(all.remove(&id))),
        Command::Notified(reports) => {
            for Notified { task, subscription, positions, end } in reports {
                agent.change_pushes(&task, &mut orphans, |all| {
                    for push in pushes_through(all, subscription) {
                        (push.notified, push.end) = (push.notified.max(positions), push.end.max(end));
                    }
                });
            }
        }
        Command::ClosePushes(closed) => {
            for (task, subscription) in closed {
                agent.change_pushes(&task, &mut orphans, |all| {
                    pushes_through(all, subscription).for_each(|push| push.subscription = None);
                });
            }
        }
    }
    for subscription in orphans {
        subscribe(&mut state.delivery, delivery::Command::DeleteSubscription(subscription), &cluster);
    }
    Ok(())
}

fn pushes_through(all: &mut BTreeMap<String, Push>, subscription: SubscriptionId) -> impl Iterator<Item = &mut Push> {
    all.values_mut().filter(move |push| push.subscription == Some(subscription))
}

fn put_push(
    agent: &mut Agent,
    new: NewPush,
    orphans: &mut Orphans,
    subscribe: impl FnOnce(delivery::Command) -> delivery::Outcome,
) -> Result<(), Refusal> {
    let NewPush { task: task_id, id, url, scheme, from, topic, subscription: name, config, start } = new;
    let task = agent.tasks.get(&task_id).ok_or(Refusal::NoSuchTask)?;
    if task.pushes.len() >= PUSHES_PER_TASK && !task.pushes.contains_key(&id) {
        return Err(Refusal::TooManyPushes);
    }
    let notified = from.and_then(|from| task.index_of(from)).unwrap_or(task.positions.len());
    let mut subscription = None;
    if notified < task.positions.len() || !task.state.is_terminal() {
        match subscribe(delivery::Command::PutSubscription { topic, name, change: config, start, not_before_ms: 0 }) {
            delivery::Outcome::Subscription { id, .. } => subscription = Some(id),
            delivery::Outcome::Refused(refusal) => return Err(Refusal::Subscription(refusal)),
            outcome => unreachable!("a subscription is made or refused, not {outcome:?}"),
        }
    }
    let push = Push { url, scheme, subscription, notified, end: Offset(0) };
    agent.change_pushes(&task_id, orphans, |all| drop(all.insert(id, push)));
    Ok(())
}
