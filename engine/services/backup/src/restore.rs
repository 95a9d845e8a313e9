//! The three steps of a restore: make the partitions, fill them, and put the metadata in force. Each may be repeated.

use std::collections::BTreeMap;

use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};
use serde_json::json;
use weirline_broker::{Broker, Code, Context, Problem};
use weirline_control::{Command, Refusal, Restore, RestoreStep, State, Topic, Topology, format1, placement};
use weirline_record::{Epoch, NodeId, Offset};

use crate::{ASKED_AT_ONCE, HoldView, Piece, Snapshot, admit_copying, know_partition};

/// One of format 1 is converted, so that its cursor groups and dead-letter logs are made with the other partitions.
fn saved_state(snapshot: &Snapshot) -> Result<State, Problem> {
    let unreadable = |error| Problem::invalid(format!("the snapshot cannot be read: {error}"));
    let mut saved = State::decode(&snapshot.state).map_err(unreadable)?;
    format1::mark(&mut saved);
    Ok(saved)
}

fn check_topology(saved: &State, topology: Topology) -> Result<(), Problem> {
    for subscription in saved.delivery.subscriptions() {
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
fn place(saved: &State, here: &State) -> Vec<(Topic, Vec<Vec<NodeId>>)> {
    let mut counts: BTreeMap<u32, u32> = BTreeMap::new();
    saved.topics.all().for_each(|topic| *counts.entry(topic.settings.replicas).or_default() += topic.partition_count());
    let spread = |(replicas, partitions)| (replicas, placement::for_new_topic(here, partitions, replicas).into_iter());
    let mut places: BTreeMap<u32, _> = counts.into_iter().map(spread).collect();
    let placed = saved.topics.all().map(|topic| {
        let places = places.get_mut(&topic.settings.replicas).expect("every topic was counted");
        (Topic::clone(topic), places.take(topic.partitions.len()).collect())
    });
    placed.collect()
}

#[derive(Clone)]
pub struct Restores {
    broker: Broker,
}

impl Restores {
    pub fn new(broker: &Broker) -> Restores {
        Restores { broker: broker.clone() }
    }

    /// Makes the partitions of an encoded [`Snapshot`], which nobody can use yet. The cluster must have no topics.
    pub async fn begin(&self, context: &Context, snapshot: &[u8]) -> Result<(), Problem> {
        let broker = &self.broker;
        admit_copying(&self.broker, context).await?;
        let snapshot = Snapshot::decode(snapshot)?;
        let saved = saved_state(&snapshot)?;
        check_topology(&saved, broker.control().topology())?;
        broker.control().catch_up().await?;
        let (topics, last_id) = (place(&saved, &broker.control().state()), saved.topics.last_id());
        broker
            .control()
            .propose(Command::Restore(RestoreStep::Begin { backup: snapshot.id, topics, last_id }))
            .await
            .map(drop)
    }

    /// Stores an encoded [`Piece`] on a majority. A partition's pieces must come in order.
    pub async fn import(&self, context: &Context, piece: Bytes) -> Result<(), Problem> {
        admit_copying(&self.broker, context).await?;
        let group = Piece::decode(&piece)?.group;
        if !self.broker.control().state().is_restoring() {
            self.broker.control().catch_up().await?;
        }
        if !self.broker.control().state().is_restoring() {
            return Err(Refusal::CannotRestore("no restore has begun".into()).into());
        }
        know_partition(&self.broker, group).await?;
        self.broker.logs().import(group, piece).await
    }

    /// Puts the snapshot's topics, cursors and all else in force, unless a partition is short of its end.
    pub async fn finish(&self, context: &Context, snapshot: &[u8]) -> Result<(), Problem> {
        let broker = &self.broker;
        admit_copying(&self.broker, context).await?;
        let mut snapshot = Snapshot::decode(snapshot)?;
        broker.control().catch_up().await?;
        match broker.control().state().restore {
            Some(Restore::UnderWay(id)) if id == snapshot.id => {}
            Some(Restore::Done(id)) if id == snapshot.id => return Ok(()),
            _ => return Err(Refusal::CannotRestore("no restore of this backup has begun".into()).into()),
        }
        let floor = |(group, wanted): (_, Offset)| async move {
            let end = broker.logs().confirmed_end(group).await?;
            if end < wanted {
                let cause =
                    format!("{} ends at offset {end}, and the snapshot at {wanted}", broker.logs().name_of(group));
                return Err(Problem::from(Refusal::CannotRestore(cause)));
            }
            Ok((group, broker.logs().read_latest(group, Offset(0), 1).await?.start_offset))
        };
        let ends = snapshot.partitions().map(|(group, _, copy)| (group, copy.end));
        let floors = stream::iter(ends).map(floor).buffered(ASKED_AT_ONCE).try_collect().await?;
        let mut saved = saved_state(&snapshot)?;
        crate::cursors::restore(broker, &saved, std::mem::take(&mut snapshot.cursors)).await?;
        if let Some(migration) = format1::migration(&saved) {
            broker.logs().migrate(migration).await?;
            format1::finish(&mut saved);
            snapshot.state = saved.encode();
        }
        // Epochs rise far more slowly than milliseconds pass, so no delivery of the old cluster can have this one.
        let epoch = Epoch(broker.runtime().wall_ms());
        let step = RestoreStep::Finish { backup: snapshot.id, state: snapshot.state, floors, epoch, hold: true };
        let origin = json!({"cluster": snapshot.cluster, "taken_ms": snapshot.taken_ms});
        let record =
            broker.access().audit.record_of(context, "backup.restored", &format!("{:016x}", snapshot.id), origin);
        broker.control().propose(Command::Restore(step).audited(record)).await.map(drop)
    }

    pub async fn hold(&self, context: &Context) -> Result<HoldView, Problem> {
        admit_copying(&self.broker, context).await?;
        self.broker.control().catch_up().await?;
        let state = self.broker.control().state();
        if state.is_restoring() {
            return Err(Problem::new(Code::Conflict, Refusal::Restoring.to_string()));
        }
        Ok(HoldView::of(&state))
    }

    /// Ends the hold on every live node, and says what was held.
    pub async fn resume(&self, context: &Context) -> Result<HoldView, Problem> {
        let (broker, view) = (&self.broker, self.hold(context).await?);
        let backup = broker.control().state().hold.as_ref().map(|hold| hold.backup);
        if let Some(backup) = backup {
            let counts = json!({"sinks": view.sinks.len(), "tokens": view.tokens.len()});
            let record = broker.access().audit.record_of(context, "backup.resumed", &format!("{backup:016x}"), counts);
            broker.control().propose(Command::ResumeRestore { backup }.audited(record)).await?;
            broker.access().spread().await;
        }
        Ok(view)
    }
}
