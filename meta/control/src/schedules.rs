//! The internal logs in which scheduled events wait: one beside each partition that has had such an event.

use weirline_record::{PartitionId, TopicId};
use weirline_replica::GroupId;

use crate::cursor_groups::{add_internal, nodes_beside};
use crate::{DEFAULT_REPLICAS, Outcome, Partition, Refusal, State, TopicKind, descriptors};

pub(crate) fn log_name(topic: &str, partition: PartitionId) -> String {
    format!("{topic}/scheduled/{partition}")
}

pub(crate) fn open_log(state: &mut State, group: GroupId) -> Result<Outcome, Refusal> {
    let topic = state.topics.get(group.topic).filter(|it| it.kind == TopicKind::Events).cloned();
    let topic = topic.ok_or(Refusal::NoSuchTopic)?;
    let beside = topic.partitions.get(group.partition.0 as usize).ok_or(Refusal::NoSuchTopic)?;
    if let Some(topic) = beside.schedule_log {
        return Ok(Outcome::Topic { topic, created: false });
    }
    if state.is_filling(topic.id) {
        return Err(Refusal::Restoring);
    }
    let mut nodes = nodes_beside(state, beside, group.partition.0 as usize);
    nodes.extend(beside.nodes().into_iter().skip(nodes.len()));
    descriptors::check(state, [&nodes].into_iter())?;
    let mut partition = Partition::new(&nodes, 0, &mut state.members.clone());
    for replica in &mut partition.replicas {
        replica.slot = beside.replica_on(replica.id.node).unwrap_or(&beside.replicas[0]).slot;
    }
    let kind = TopicKind::Scheduled { topic: topic.id, partition: group.partition, tenant: topic.tenant };
    let log = add_internal(state, log_name(&topic.name, group.partition), kind, vec![partition]);
    state.topics.partition_mut(group).expect("it was just found").schedule_log = Some(log);
    follow_settings(state, topic.id);
    Ok(Outcome::Topic { topic: log, created: true })
}

/// An event that waits is as safe as one that is stored, and is taken for a repeat on the same terms.
pub(crate) fn follow_settings(state: &mut State, id: TopicId) {
    let Some(topic) = state.topics.get(id).cloned() else { return };
    let wanted = (topic.settings.replicas.max(DEFAULT_REPLICAS), topic.settings.dedup_window_ms);
    for log in topic.schedule_logs() {
        if state.topics.get(log).is_some_and(|it| (it.settings.replicas, it.settings.dedup_window_ms) != wanted) {
            let settings = state.topics.settings_mut(log);
            (settings.replicas, settings.dedup_window_ms) = wanted;
        }
    }
}
