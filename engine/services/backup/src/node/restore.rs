//! The three steps of a restore: make the partitions, fill them, and put the metadata in force. Each may be repeated.

use bytes::Bytes;
use serde_json::json;
use weirline_broker::{Broker, Code, Context, Problem};
use weirline_control::{Command, Refusal, Restore, RestoreStep, format1};
use weirline_record::TopicId;

use super::{admit_copying, cursors, know_partition, saved, topic};
use crate::{HoldView, Snapshot, decode_piece};

#[derive(Clone)]
pub struct Restores {
    broker: Broker,
}

impl Restores {
    pub fn new(broker: &Broker) -> Restores {
        Restores { broker: broker.clone() }
    }

    /// Makes the partitions of an encoded [`Snapshot`], which nobody can use yet. The cluster must have no topics.
    pub async fn begin(&self, context: &Context, snapshot: Bytes) -> Result<(), Problem> {
        let broker = &self.broker;
        admit_copying(broker, context).await?;
        let (snapshot, saved) = saved::open(broker, snapshot).await?;
        saved::check_topology(saved.delivery.subscriptions(), broker.control().topology())?;
        broker.control().catch_up().await?;
        let mut topics = saved::place(saved.topics.all().map(|topic| &**topic).collect(), &broker.control().state());
        // This is one entry, so it leaves out all that may be large. The schemas come with the rest of the state.
        for (topic, _) in &mut topics {
            topic.schemas = Default::default();
            topic
                .partitions
                .iter_mut()
                .for_each(|partition| (partition.archive, partition.compacted) = Default::default());
        }
        let step = RestoreStep::Begin { backup: snapshot.outline.id, topics, last_id: saved.topics.last_id() };
        broker.control().propose(Command::Restore(step)).await.map(drop)
    }

    /// Makes the partitions of one topic of the caller's tenant under `name`, and gives an encoded
    /// [`Renumbering`](crate::Renumbering).
    pub async fn begin_topic(
        &self,
        context: &Context,
        snapshot: Bytes,
        topic: &str,
        name: &str,
    ) -> Result<Bytes, Problem> {
        admit_copying(&self.broker, context).await?;
        Ok(topic::begin(&self.broker, context, snapshot, (topic, name)).await?.encode())
    }

    /// Stores an encoded [`Piece`](crate::Piece) on a majority. A partition's pieces must come in order.
    pub async fn import(&self, context: &Context, piece: Bytes) -> Result<(), Problem> {
        let broker = &self.broker;
        admit_copying(broker, context).await?;
        let opened = broker.runtime().offload(move || decode_piece(&piece).map(|it| (it.group, it.encode())));
        let (group, piece) = opened.await?;
        let is_due = || broker.control().state().is_filling(group.topic);
        if !is_due() {
            broker.control().catch_up().await?;
        }
        if !is_due() {
            return Err(Refusal::CannotRestore("no restore has begun".into()).into());
        }
        know_partition(broker, group).await?;
        broker.logs().import(group, piece).await
    }

    /// Puts the snapshot's topics, cursors and all else in force, unless a partition is short of its end.
    pub async fn finish(&self, context: &Context, snapshot: Bytes) -> Result<(), Problem> {
        let broker = &self.broker;
        admit_copying(broker, context).await?;
        let (Snapshot { outline, mut state, cursors: copies }, mut saved) = saved::open(broker, snapshot).await?;
        let backup = outline.id;
        broker.control().catch_up().await?;
        match broker.control().state().restore {
            Some(Restore::UnderWay(id)) if id == backup => {}
            Some(Restore::Done(id)) if id == backup => return Ok(()),
            _ => return Err(Refusal::CannotRestore("no restore of this backup has begun".into()).into()),
        }
        saved::check_ends(broker, outline.partitions().map(|(group, _, copy)| (group, copy.offsets.end))).await?;
        let seeds = copies.into_iter().filter_map(|(at, copy)| Some((saved.topics.cursors()?.group(at), copy)));
        cursors::seed(broker, seeds.collect()).await?;
        if let Some(migration) = format1::migration(&saved) {
            broker.logs().migrate(migration, format1::SHARED_LETTER_LOG).await?;
            format1::finish(&mut saved);
            state = saved.encode();
        }
        let staged = |at, part| Command::Restore(RestoreStep::Stage { backup, at, part });
        let state = saved::stage(broker, state, staged).await?;
        let floors = outline.partitions().map(|(group, _, copy)| (group, copy.offsets.start)).collect();
        let step = RestoreStep::Finish { backup, state, floors, epoch: saved::new_epoch(broker), hold: true };
        let origin = json!({"cluster": outline.cluster, "taken_ms": outline.taken_ms});
        let record = broker.access().audit.record_of(context, "backup.restored", &format!("{backup:016x}"), origin);
        broker.control().propose(Command::Restore(step).audited(record)).await.map(drop)
    }

    /// Gives a topic that [`Restores::begin_topic`] made its subscriptions, and opens it for use.
    pub async fn finish_topic(&self, context: &Context, snapshot: Bytes, topic: TopicId) -> Result<(), Problem> {
        admit_copying(&self.broker, context).await?;
        topic::finish(&self.broker, context, snapshot, topic).await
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
