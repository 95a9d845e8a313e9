//! How a link brings its mirrors' settings and subscriptions into line with the source's. Each step may be repeated.

use serde::{Deserialize, Serialize};
use weirline_record::{NodeId, Offset, PartitionId, SubscriptionId, TopicId};
use weirline_replica::GroupId;

use super::{History, Link, LinkRefusal, Mirror, Over, SubscriptionCopy, subscriptions};
use crate::delivery::Role;
use crate::{Outcome, Refusal, State, TopicChange, TopicSettings, schedules, schemas, topics};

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
    /// Makes or changes a copy of a subscription.
    Subscription(Over, SubscriptionCopy),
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
        Step::Subscription(over, copy) => subscriptions::follow(state, link, &over, copy)?,
        Step::DropSubscription(id) => subscriptions::drop_copy(state, link, id)?,
        Step::Synced { time_ms } => {
            state.links.by_id.entry(link.id).and_modify(|link| link.synced_ms = Some(time_ms));
        }
    }
    Ok(Outcome::Done)
}

pub(super) fn own_mirror<'a>(state: &'a mut State, link: &Link, topic: TopicId) -> Result<&'a mut Mirror, Refusal> {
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
