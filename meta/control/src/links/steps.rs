//! How a link brings its mirrors' settings and subscriptions into line with the source's. Each step may be repeated.

use serde::{Deserialize, Serialize};
use weirline_record::{NodeId, Offset, PartitionId, SubscriptionId, TopicId};
use weirline_replica::GroupId;

use super::{History, Link, LinkRefusal, Mirror};
use crate::delivery::{self, Config, ConfigChange, Role, SHARED, SubscriberKey, Subscription};
use crate::state::Surroundings;
use crate::{Outcome, Refusal, State, TopicChange, TopicSettings, cursor_groups, quotas, schedules, schemas, topics};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Step {
    /// Makes a mirror, or changes it.
    Topic(TopicCopy),
    /// Where the source's partitions start now.
    Starts(Vec<(TopicId, Vec<Offset>)>),
    /// These mirrors' events have been found in this history too, each under the second id. Their subscriptions are
    /// then copied anew.
    Adopt(History, Vec<(TopicId, TopicId)>),
    /// Makes the log of a partition's scheduled events.
    ScheduleLog {
        group: GroupId,
        source: TopicId,
        start: Offset,
    },
    /// Makes or changes a subscription of this mirror.
    Subscription(TopicId, SubscriptionCopy),
    DropSubscription(SubscriptionId),
    Synced {
        time_ms: u64,
    },
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TopicCopy {
    pub name: String,
    pub source: TopicId,
    pub history: History,
    pub settings: TopicSettings,
    /// The rest: its partitions, growths and schemas, and a new mirror's replicas.
    pub change: TopicChange,
    pub placement: Vec<Vec<NodeId>>,
    /// Where the partitions that are new here start.
    pub starts: Vec<Offset>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SubscriptionCopy {
    pub source: SubscriptionId,
    pub name: String,
    pub config: Config,
    /// The source's id of its dead-letter log.
    pub letter_log: Option<TopicId>,
    /// Those to make or change.
    pub subscribers: Vec<SubscriberCopy>,
    /// The names of those to delete.
    pub dropped: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SubscriberCopy {
    pub name: Option<String>,
    pub filters: String,
    pub dormant: bool,
    pub not_before_ms: u64,
}

impl SubscriberCopy {
    pub fn of(subscriber: &delivery::Subscriber) -> SubscriberCopy {
        let not_before_ms = subscriber.assignments.first().map_or(0, |it| it.tenure.origin.not_before_ms);
        let (name, filters) = (subscriber.name.clone(), subscriber.filters.clone());
        SubscriberCopy { name, filters, dormant: subscriber.dormant, not_before_ms }
    }
}

/// The source's settings, but for those that describe the mirror's own nodes and disks.
pub fn followed_settings(own: &TopicSettings, source: &TopicSettings) -> TopicSettings {
    let TopicSettings { replicas, awaits_nodes, local_retention_ms, was_tiered, .. } = *own;
    let settings = TopicSettings { replicas, awaits_nodes, local_retention_ms, was_tiered, ..source.clone() };
    // A tiered mirror cannot be compacted, so it keeps its keys by keeping everything.
    if was_tiered && source.keeps_keys() {
        return TopicSettings {
            compact: false,
            was_compact: false,
            retention_ms: None,
            retention_bytes: None,
            ..settings
        };
    }
    let compact = source.compact && !was_tiered;
    TopicSettings { compact, was_compact: own.was_compact || compact, ..settings }
}

/// Whether a subscription of a mirror follows the source's of its name. One that was made here does if nobody has used
/// it, as when one file is applied at both clusters.
pub fn may_follow(subscription: &Subscription) -> bool {
    let mut assignments = subscription.subscribers.values().flat_map(|subscriber| &subscriber.assignments);
    subscription.role != Role::Own || assignments.all(|assignment| assignment.tenure.epoch.0 == 0)
}

pub(super) fn apply(state: &mut State, link: &Link, step: Step) -> Result<Outcome, Refusal> {
    match step {
        Step::Topic(copy) => return put_topic(state, link, copy),
        Step::Starts(all) => {
            for (topic, starts) in all {
                own_mirror(state, link, topic)?.starts = starts;
            }
        }
        Step::Adopt(history, sources) => {
            for (topic, source) in sources {
                let mirror = own_mirror(state, link, topic)?;
                (mirror.history, mirror.source) = (history, source);
                let followed = state.delivery.of_topic(topic).filter(|it| it.role != Role::Own).map(|it| it.id);
                for id in Vec::from_iter(followed) {
                    state.delivery.edit(id).into_iter().for_each(|it| it.role = Role::Followed(SubscriptionId(0)));
                }
            }
            state.links.by_id.entry(link.id).and_modify(|link| link.may_adopt = false);
        }
        Step::ScheduleLog { group, source, start } => {
            let mirror = own_mirror(state, link, group.topic)?.clone();
            if let Outcome::Topic { topic, created: true } = schedules::open_log(state, group)? {
                let log = GroupId { topic, partition: PartitionId(0) };
                state.topics.partition_mut(log).into_iter().for_each(|partition| partition.floor = start);
                state.links.mirrors.insert(topic, Mirror { source, starts: Vec::new(), ..mirror });
            }
        }
        Step::Subscription(topic, copy) => follow_subscription(state, link, topic, copy)?,
        Step::DropSubscription(id) => {
            let found = state.delivery.subscription(id).filter(|it| matches!(it.role, Role::Followed(_)));
            let topic = found.ok_or(Refusal::Outdated)?.topic;
            own_mirror(state, link, topic)?;
            deliver(state, delivery::Command::DeleteSubscription(id))?;
        }
        Step::Synced { time_ms } => {
            state.links.by_id.entry(link.id).and_modify(|link| link.synced_ms = Some(time_ms));
        }
    }
    Ok(Outcome::Done)
}

fn own_mirror<'a>(state: &'a mut State, link: &Link, topic: TopicId) -> Result<&'a mut Mirror, Refusal> {
    let mirror = state.links.mirrors.get_mut(&topic);
    mirror.filter(|mirror| mirror.tenant == link.tenant && mirror.link == link.name).ok_or(Refusal::Outdated)
}

fn put_topic(state: &mut State, link: &Link, copy: TopicCopy) -> Result<Outcome, Refusal> {
    let TopicCopy { name, source, history, settings, change, placement, starts } = copy;
    let existing = state.topics.named(link.tenant, &name).map(|topic| (topic.id, topic.partitions.len()));
    if let Some((id, _)) = existing {
        let is_ours = own_mirror(state, link, id).is_ok_and(|it| (it.source, it.history) == (source, history));
        if !is_ours {
            return Err(LinkRefusal::NameTaken.into());
        }
    }
    change.schemas.iter().try_for_each(|copied| schemas::check_copied(state, link.tenant, &name, copied))?;
    let outcome = topics::put(state, link.tenant, name, change, &placement)?;
    let Outcome::Topic { topic, created } = outcome else { return Ok(outcome) };
    let own = state.topics.settings_mut(topic);
    *own = followed_settings(own, &settings);
    schedules::follow_settings(state, topic);
    let groups = state.topics.get(topic).map(|it| it.groups()).into_iter().flatten();
    for (group, &start) in groups.zip(&starts).skip(existing.map_or(0, |(_, partitions)| partitions)) {
        state.topics.partition_mut(group).into_iter().for_each(|partition| partition.floor = start);
    }
    if created {
        let mirror = Mirror { tenant: link.tenant, link: link.name.clone(), topic, source, history, starts };
        state.links.mirrors.insert(topic, mirror);
    }
    Ok(outcome)
}

fn deliver(state: &mut State, command: delivery::Command) -> Result<delivery::Outcome, Refusal> {
    let cluster = Surroundings { members: &state.members, topics: &state.topics };
    match state.delivery.apply(command, &cluster) {
        delivery::Outcome::Refused(refusal) => Err(LinkRefusal::Delivery(refusal).into()),
        outcome => Ok(outcome),
    }
}

/// Makes or changes a subscription that has `role`. A new one starts at the first event.
pub(super) fn put_subscription(
    state: &mut State,
    topic: TopicId,
    name: String,
    change: ConfigChange,
    role: Role,
) -> Result<SubscriptionId, Refusal> {
    if state.delivery.named(topic, &name).is_some_and(|found| found.role != role) {
        return Err(LinkRefusal::NameTaken.into());
    }
    if state.restores_alone(topic) {
        return Err(Refusal::RestoringTopic);
    }
    quotas::check_subscription(state, topic, &name)?;
    let command = delivery::Command::PutSubscription { topic, name, change, start: Vec::new(), not_before_ms: 0 };
    let delivery::Outcome::Subscription { id, .. } = deliver(state, command)? else { return Err(Refusal::Outdated) };
    let on_mirror = state.links.is_mirror(topic);
    state.delivery.edit(id).into_iter().for_each(|it| (it.role, it.on_mirror) = (role, on_mirror));
    Ok(id)
}

fn follow_subscription(state: &mut State, link: &Link, topic: TopicId, copy: SubscriptionCopy) -> Result<(), Refusal> {
    let SubscriptionCopy { source, name, config, letter_log, subscribers, dropped } = copy;
    let mirror = own_mirror(state, link, topic)?.clone();
    // Sinks are given in the name of the link's owner, and none may outlive that token.
    if link.config.owner.is_some_and(|owner| state.tenants.token(owner).is_none()) {
        return Err(Refusal::Outdated);
    }
    let gives_way = |found: &&Subscription| found.role != Role::Followed(source) && may_follow(found);
    if let Some(id) = state.delivery.named(topic, &name).filter(gives_way).map(|it| it.id) {
        deliver(state, delivery::Command::DeleteSubscription(id))?;
    }
    let subscription = put_subscription(state, topic, name, config.into(), Role::Followed(source))?;
    let id_of =
        |state: &State, name: &str| state.delivery.subscription(subscription)?.subscriber_names.get(name).copied();
    for name in dropped {
        if let Some(subscriber) = id_of(state, &name) {
            deliver(state, delivery::Command::DeleteSubscriber(SubscriberKey { subscription, subscriber }))?;
        }
    }
    for SubscriberCopy { name, filters, dormant, not_before_ms } in subscribers {
        let mut id = SHARED;
        if let Some(name) = name {
            quotas::check_subscriber(state, subscription, &name)?;
            let (filters, start) = (Some(filters), Vec::new());
            let command = delivery::Command::PutSubscriber { subscription, name, filters, start, not_before_ms };
            if let delivery::Outcome::Subscriber { id: put, .. } = deliver(state, command)? {
                id = put;
            }
        }
        if let Some(subscriber) = state.delivery.edit(subscription).and_then(|it| it.subscribers.get_mut(&id)) {
            subscriber.dormant = dormant;
            subscriber.assignments.iter_mut().for_each(|it| it.tenure.origin.not_before_ms = not_before_ms);
        }
    }
    if let Some(source) = letter_log
        && let Outcome::Topic { topic: log, .. } = cursor_groups::open_letter_log(state, subscription)?
    {
        state.links.mirrors.entry(log).or_insert(Mirror { source, starts: Vec::new(), ..mirror });
    }
    Ok(())
}
