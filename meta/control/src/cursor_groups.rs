//! The internal logs of delivery, and where they are: the cursor groups, and the subscriptions' dead-letter logs.
//!
//! The cursor groups are the partitions of one internal topic, which gains one for each core that is to lead a partition
//! of events. All cursors of that partition live in that group for good, so an ack is committed by the core that made
//! the delivery, and the acks of all its partitions share a write.

use std::collections::BTreeSet;
use std::rc::Rc;

use weirline_record::{Address, NodeId, PartitionId, SubscriptionId, TopicId};
use weirline_replica::GroupId;

use crate::{
    DEFAULT_REPLICAS, Outcome, Partition, Refusal, SYSTEM_TENANT, Standing, State, Topic, TopicKind, TopicSettings,
    delivery, descriptors, topics,
};

/// No tenant can name an internal topic.
pub(crate) const CURSORS_TOPIC: &str = "cursors";

pub(crate) fn add_internal(state: &mut State, name: String, kind: TopicKind, partitions: Vec<Partition>) -> TopicId {
    // The replicas are a wish: it grows to three as nodes are added.
    let settings = TopicSettings { replicas: DEFAULT_REPLICAS, retention_ms: None, ..TopicSettings::default() };
    state.topics.add(|id| Topic::new(id, (SYSTEM_TENANT, name), settings, partitions, kind))
}

/// Makes the topic of the cursor groups, with none yet.
pub(crate) fn open(state: &mut State) {
    if state.topics.cursors().is_none() {
        add_internal(state, CURSORS_TOPIC.into(), TopicKind::Cursors, Vec::new());
    }
}

/// Gives each partition of a topic that has none its cursor group, unless the cluster has none yet.
pub(crate) fn assign(state: &mut State, topic: TopicId) {
    let Some(cursors) = state.topics.cursors().map(|cursors| cursors.id) else { return };
    for group in state.topics.get(topic).into_iter().flat_map(|topic| topic.groups()).collect::<Vec<_>>() {
        let partition = state.topics.partition(group).expect("it was just listed").clone();
        let chosen = partition.cursor_group.unwrap_or_else(|| group_beside(state, cursors, &partition));
        state.topics.partition_mut(group).expect("it was just listed").cursor_group = Some(chosen);
    }
}

/// Sees to it that there is this cursor group. Only the first is ever made for a consumer group, which may come before
/// any topic.
pub(crate) fn provide(state: &mut State, group: PartitionId, nodes: &Vec<NodeId>) -> Result<(), Refusal> {
    let (cursors, count) = state.topics.cursors().map(|it| (it.id, it.partition_count())).ok_or(Refusal::Outdated)?;
    if group.0 < count {
        return Ok(());
    }
    if group.0 > 0 || !topics::can_hold(state, nodes) {
        return Err(Refusal::Outdated);
    }
    descriptors::check(state, [nodes].into_iter())?;
    let first = Partition::new(nodes, state.topics.deleted_incarnation, &mut state.members.clone());
    state.topics.add_partition(cursors, first);
    Ok(())
}

/// The nodes of each group that [`assign`] would make for these partitions.
pub(crate) fn needed_by(state: &State, partitions: &[Partition]) -> Vec<Vec<NodeId>> {
    let Some(cursors) = state.topics.cursors() else { return Vec::new() };
    let mut served: BTreeSet<_> = cursors.partitions.iter().map(|group| led_at(state, group)).collect();
    let unserved = partitions.iter().filter(|partition| served.insert(led_at(state, partition)));
    unserved.zip(cursors.partitions.len()..).map(|(partition, turn)| nodes_beside(state, partition, turn)).collect()
}

fn led_at(state: &State, partition: &Partition) -> Option<Address> {
    partition.replicas.first().and_then(|first| Some(state.members.get(&first.id.node)?.address_of(first.slot)))
}

/// The group that is led where `partition` is, made if there is none.
fn group_beside(state: &mut State, cursors: TopicId, partition: &Partition) -> PartitionId {
    let groups = &state.topics.get(cursors).expect("the caller found it").partitions;
    let found = groups.iter().position(|group| led_at(state, group) == led_at(state, partition));
    let at = PartitionId(found.unwrap_or(groups.len()) as u32);
    if found.is_none() {
        // A restore may have removed a group of this number, whose replicas must not be taken for the new one's.
        let (nodes, after) = (nodes_beside(state, partition, at.0 as usize), state.topics.deleted_incarnation);
        let mut group = Partition::new(&nodes, after, &mut state.members.clone());
        for replica in &mut group.replicas {
            replica.slot = partition.replica_on(replica.id.node).unwrap_or(&partition.replicas[0]).slot;
        }
        state.topics.add_partition(cursors, group);
    }
    at
}

/// Three nodes if there are as many: those of `partition`, then others that are active, from the one at `turn` on.
pub(crate) fn nodes_beside(state: &State, partition: &Partition, turn: usize) -> Vec<NodeId> {
    let mut nodes = partition.nodes();
    let others = state.members.values().filter(|it| it.standing == Standing::Active && !nodes.contains(&it.id));
    let mut others: Vec<_> = others.collect();
    let turn = turn.checked_rem(others.len()).unwrap_or(0);
    others.rotate_left(turn);
    others.sort_by_key(|member| member.session.is_none());
    nodes.extend(others.iter().map(|member| member.id));
    nodes.truncate(DEFAULT_REPLICAS as usize);
    nodes
}

/// Makes a subscription's dead-letter log, beside one of its topic's partitions, unless it has one.
pub(crate) fn open_letter_log(state: &mut State, id: SubscriptionId) -> Result<Outcome, Refusal> {
    let missing = Outcome::Delivery(delivery::Outcome::Refused(delivery::Refusal::NoSuchSubscription));
    let Some(subscription) = state.delivery.subscription(id) else { return Ok(missing) };
    if let Some(topic) = subscription.letter_log {
        return Ok(Outcome::Topic { topic, created: false });
    }
    let logs = subscription.logs(&state.topics);
    let (_, beside) = *logs.get((id.0 % logs.len().max(1) as u64) as usize).ok_or(Refusal::NoSuchTopic)?;
    let topic: Rc<Topic> = state.topics.get(beside.topic).ok_or(Refusal::NoSuchTopic)?.clone();
    let (turn, scope) =
        (beside.partition.0 as usize, subscription.wildcard.as_ref().map_or(&topic.name, |it| &it.pattern));
    let nodes = nodes_beside(state, &topic.partitions[turn], turn);
    descriptors::check(state, [&nodes].into_iter())?;
    let name = format!("{scope}/{}/dead-letters/{id}", subscription.name);
    let partitions = vec![Partition::new(&nodes, 0, &mut state.members.clone())];
    let log = add_internal(state, name, TopicKind::DeadLetters { subscription: id, tenant: topic.tenant }, partitions);
    let slot = topic.partitions[turn].replicas[0].slot;
    let made = state.topics.partition_mut(GroupId { topic: log, partition: PartitionId(0) }).expect("it was just made");
    made.replicas.iter_mut().for_each(|replica| replica.slot = slot);
    state.delivery.set_letter_log(id, log);
    Ok(Outcome::Topic { topic: log, created: true })
}
