//! A backup's metadata on its way into a cluster: what the restore of all of it and that of one topic share.

use std::collections::BTreeMap;

use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};
use weirline_broker::{Broker, Code, Problem};
use weirline_control::delivery::{Role, Subscription};
use weirline_control::{Command, Refusal, State, Topic, Topology, format1, placement};
use weirline_record::{Epoch, NodeId, Offset};

use super::ASKED_AT_ONCE;
use crate::{GroupId, Snapshot};

/// The most of a backup's metadata that goes into one entry.
const ENTRY_BYTES: usize = 1 << 20;

/// The snapshot and its control state. One of format 1 is converted, so that its cursor groups and dead-letter logs are
/// made with the other partitions.
pub(super) async fn open(broker: &Broker, encoded: Bytes) -> Result<(Snapshot, State), Problem> {
    let snapshot = broker.runtime().offload(move || Snapshot::decode(&encoded)).await?;
    let unreadable = |error| Problem::invalid(format!("the snapshot cannot be read: {error}"));
    let mut saved = State::decode(&snapshot.state).map_err(unreadable)?;
    format1::mark(&mut saved);
    Ok((snapshot, saved))
}

pub(super) fn check_topology<'a>(
    subscriptions: impl Iterator<Item = &'a Subscription>,
    topology: Topology,
) -> Result<(), Problem> {
    // One that keeps events for a link has no consumers.
    for subscription in subscriptions.filter(|it| it.role != Role::Hold) {
        let (name, needed) = (&subscription.name, subscription.config.mode.topology());
        if !topology.includes(needed) {
            let detail =
                format!("subscription {name:?} needs the topology {needed}, and this cluster has only {topology}");
            return Err(Problem::new(Code::TopologyOff, detail));
        }
    }
    Ok(())
}

/// Nodes for every partition. A topic that wants more replicas than there are nodes gets them as nodes are added.
pub(super) fn place(topics: Vec<&Topic>, here: &State) -> Vec<(Topic, Vec<Vec<NodeId>>)> {
    let mut counts: BTreeMap<u32, u32> = BTreeMap::new();
    topics.iter().for_each(|topic| *counts.entry(topic.settings.replicas).or_default() += topic.partition_count());
    let spread = |(replicas, partitions)| (replicas, placement::for_new_topic(here, partitions, replicas).into_iter());
    let mut places: BTreeMap<u32, _> = counts.into_iter().map(spread).collect();
    let placed = topics.into_iter().map(|topic| {
        let places = places.get_mut(&topic.settings.replicas).expect("every topic was counted");
        (topic.clone(), places.take(topic.partitions.len()).collect())
    });
    placed.collect()
}

/// Refuses unless each log has reached its end.
pub(super) async fn check_ends(broker: &Broker, ends: impl Iterator<Item = (GroupId, Offset)>) -> Result<(), Problem> {
    let check = |(group, wanted): (GroupId, Offset)| async move {
        let end = broker.logs().confirmed_end(group).await?;
        if end < wanted {
            let name = broker.logs().name_of(group);
            let cause = format!("{name} ends at offset {end}, and the snapshot at {wanted}");
            return Err(Problem::from(Refusal::CannotRestore(cause)));
        }
        Ok(())
    };
    stream::iter(ends).map(check).buffered(ASKED_AT_ONCE).try_collect().await
}

/// Commits all of `bytes` but the last part, which it gives.
pub(super) async fn stage(
    broker: &Broker,
    mut bytes: Bytes,
    command: impl Fn(u32, Bytes) -> Command,
) -> Result<Bytes, Problem> {
    let mut at = 0;
    while bytes.len() > ENTRY_BYTES {
        broker.control().propose(command(at, bytes.split_to(ENTRY_BYTES))).await?;
        at += 1;
    }
    Ok(bytes)
}

/// Epochs rise far more slowly than milliseconds pass, so no delivery of the old cluster can have this one.
pub(super) fn new_epoch(broker: &Broker) -> Epoch {
    Epoch(broker.runtime().wall_ms())
}
