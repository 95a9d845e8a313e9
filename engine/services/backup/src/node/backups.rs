//! The steps of a backup: its snapshot, its pieces, and its reports, which keep what it has yet to copy in place.

use std::collections::BTreeMap;
use std::ops::Range;
use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};
use serde_json::json;
use weirline_broker::service::piece::Rewrites;
use weirline_broker::{Broker, Code, Context, Problem};
use weirline_control::{BackupStep, Command, Refusal, Restore, SYSTEM_TENANT, Topic, TopicKind};
use weirline_record::Offset;

use super::{ASKED_AT_ONCE, admit_copying, cursors, know_partition};
use crate::{GroupId, Outline, PartitionCopy, Progress, Snapshot, TopicCopy};

/// A backup that has not reported for this long holds nothing back any more.
const LAPSE: Duration = Duration::from_secs(30);
const LOOK_INTERVAL: Duration = Duration::from_secs(5);

#[derive(Clone)]
pub struct Backups {
    broker: Broker,
}

impl Backups {
    pub fn start(broker: &Broker) -> Backups {
        if broker.control().is_first_core() {
            broker.runtime().spawn(end_silent(broker.clone()));
        }
        Backups { broker: broker.clone() }
    }

    /// An encoded [`Snapshot`] that covers every publish and every ack confirmed before the call. Its events stay
    /// while the caller [reports](Backups::report). One that may ask twice chooses the `id`.
    pub async fn snapshot(&self, context: &Context, id: Option<u64>) -> Result<Bytes, Problem> {
        let (broker, id) = (&self.broker, id.unwrap_or_else(|| self.broker.runtime().random()));
        admit_copying(broker, context).await?;
        broker.control().propose(Command::Backup(BackupStep::Report { backup: id, uncopied: None })).await?;
        let cursors = cursors::take(broker).await?;
        broker.control().catch_up().await?;
        let (mut outline, state, topics) = {
            let state = broker.control().state();
            if state.is_restoring() {
                return Err(Problem::new(Code::Conflict, Refusal::Restoring.to_string()));
            }
            // Retention may since have taken what the cursors were owed.
            if state.backups.running().all(|(backup, _)| backup != id) {
                return Err(Refusal::Outdated.into());
            }
            let outline = Outline {
                id,
                cluster: state.cluster.as_ref().map(|cluster| cluster.name.clone()).unwrap_or_default(),
                cluster_id: state.cluster.as_ref().map_or(0, |cluster| cluster.id),
                restored_from: state.restore.map(|(Restore::Done(backup) | Restore::UnderWay(backup))| backup),
                taken_ms: broker.runtime().wall_ms(),
                subscriptions: state.delivery.subscriptions().count() as u64,
                topics: Vec::new(),
                restorable: state
                    .topics
                    .all()
                    .filter(|topic| !state.restores_alone(topic.id))
                    .filter_map(|topic| Some((state.tenants.get(topic.tenant)?.name.to_string(), topic.name.clone())))
                    .collect(),
            };
            let topics = Vec::from_iter(state.topics.all().filter(|topic| topic.kind != TopicKind::Cursors).cloned());
            (outline, state.encode(), topics)
        };
        outline.topics = describe(broker, &topics).await?;
        broker.access().audit.act(context, "backup.taken", &format!("{id:016x}"), json!({})).await?;
        let snapshot = Snapshot { outline, state, cursors };
        Ok(broker.runtime().offload(move || snapshot.encode()).await)
    }

    /// An encoded [`Piece`](crate::Piece) with the first part of `offsets`. It is refused unless they still
    /// have the [stamp](Rewrites::stamp) that is given.
    pub async fn export(
        &self,
        context: &Context,
        group: GroupId,
        offsets: Range<Offset>,
        rewrites: Option<u64>,
    ) -> Result<Bytes, Problem> {
        admit_copying(&self.broker, context).await?;
        if offsets.is_empty() {
            return Err(Problem::invalid("until must be beyond offset"));
        }
        know_partition(&self.broker, group).await?;
        self.broker.logs().export(group, offsets, rewrites).await
    }

    /// Takes an encoded [`Progress`].
    pub async fn report(&self, context: &Context, progress: &[u8]) -> Result<(), Problem> {
        admit_copying(&self.broker, context).await?;
        let step = match Progress::decode(progress)? {
            Progress { backup, is_stored: true, .. } => {
                BackupStep::Stored { backup, time_ms: self.broker.runtime().wall_ms() }
            }
            Progress { backup, uncopied, .. } => BackupStep::Report { backup, uncopied: Some(uncopied) },
        };
        self.broker.control().propose(Command::Backup(step)).await.map(drop)
    }
}

/// What of each partition goes with the control state that `topics` are from.
async fn describe(broker: &Broker, topics: &[Rc<Topic>]) -> Result<Vec<TopicCopy>, Problem> {
    let outdated = |problem: Problem| if problem.code == Code::NotFound { Refusal::Outdated.into() } else { problem };
    let offsets = |group: GroupId| async move {
        // A repair may have left a log that starts beyond its floor.
        let start = broker.logs().kept(group).await?.start;
        Ok::<_, Problem>((group, start..broker.logs().confirmed_end(group).await?))
    };
    // A log of scheduled events goes first, so that it counts none as released that its topic's copy lacks.
    let (first, others): (Vec<_>, Vec<_>) =
        topics.iter().partition(|it| matches!(it.kind, TopicKind::Scheduled { .. }));
    let mut found = BTreeMap::new();
    for turn in [first, others] {
        let asked = stream::iter(turn.iter().flat_map(|topic| topic.groups())).map(offsets).buffered(ASKED_AT_ONCE);
        found.extend(asked.try_collect::<Vec<_>>().await.map_err(outdated)?);
    }

    // A log may end beyond a growth of which the snapshot knows nothing.
    broker.control().catch_up().await?;
    let state = broker.control().state();
    let has_grown =
        |then: &Rc<Topic>| state.topics.get(then.id).is_some_and(|now| now.partition_count() != then.partition_count());
    if topics.iter().any(has_grown) {
        return Err(Refusal::Outdated.into());
    }
    let copy = |topic: &Rc<Topic>| {
        let own = topic.groups().zip(&topic.partitions).map(|(group, partition)| {
            let Range { start, end } = found[&group];
            PartitionCopy { offsets: start.max(partition.floor).min(end)..end, rewrites: Rewrites::of(partition) }
        });
        let is_internal = topic.tenant == SYSTEM_TENANT;
        TopicCopy { id: topic.id, name: topic.name.clone(), is_internal, partitions: own.collect() }
    };
    Ok(topics.iter().map(copy).collect())
}

/// Lets the backups lapse whose commands have died.
async fn end_silent(broker: Broker) {
    let (control, runtime) = (broker.control(), broker.runtime());
    let mut seen: BTreeMap<(u64, u64), Duration> = BTreeMap::new();
    while !control.is_leaving() {
        control.until(|state| state.backups.running().next().is_some()).await;
        let now = runtime.now();
        let running = Vec::from_iter(control.state().backups.running());
        seen = running.into_iter().map(|report| (report, seen.get(&report).copied().unwrap_or(now))).collect();
        for (&(backup, reports), _) in seen.iter().filter(|&(_, &since)| now >= since + LAPSE) {
            // If it fails, the next look tries again.
            let _ = control.propose(Command::Backup(BackupStep::Lapse { backup, reports })).await;
        }
        runtime.sleep(LOOK_INTERVAL).await;
    }
}
