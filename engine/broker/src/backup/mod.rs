//! Backup and restore of a running cluster, through any one node. The caller holds the file and drives each step.
//!
//! A backup is a [`Snapshot`] and the [`Piece`]s of each partition up to the end that the snapshot names. The ends are
//! taken after the metadata, so no cursor is ahead of its log.

mod format;
mod hold;
mod restore;

use std::ops::Range;

use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};
use serde_json::json;
use weirline_control::{OnFull, Refusal, SYSTEM_TENANT};
pub use weirline_partition::piece::{FormatError, Piece, Span};
use weirline_record::Offset;
pub use weirline_replica::GroupId;

pub use self::format::{MAX_PART_BYTES, PartitionCopy, Snapshot, TopicCopy};
pub(crate) use self::hold::restore_finding;
pub use self::hold::{HeldRetention, HeldSink, HeldToken, HoldView};
use crate::admission::Rule;
use crate::{Code, Context, Engine, Problem};

const ASKED_AT_ONCE: usize = 128;

impl Engine {
    /// An encoded [`Snapshot`] that covers every publish and every ack confirmed before the call.
    pub async fn snapshot(&self, context: &Context) -> Result<Bytes, Problem> {
        let shard = &self.shard;
        self.admit_copying(context).await?;
        shard.catch_up().await?;
        let (mut snapshot, owed) = {
            let state = shard.state();
            if state.is_restoring() {
                return Err(Problem::new(Code::Conflict, Refusal::Restoring.to_string()));
            }
            let topics = state.topics.all().map(|topic| TopicCopy {
                id: topic.id,
                name: topic.name.clone(),
                is_internal: topic.tenant == SYSTEM_TENANT,
                partitions: Vec::new(),
            });
            let owed = state.topics.partitions().map(|(group, topic, partition)| {
                let needed = state.first_needed(group).filter(|_| topic.settings.on_full == OnFull::Reject);
                (group, needed.map(|needed| needed.max(partition.floor)))
            });
            let snapshot = Snapshot {
                id: shard.runtime.random(),
                cluster: state.cluster.as_ref().map(|cluster| cluster.name.clone()).unwrap_or_default(),
                taken_ms: shard.runtime.wall_ms(),
                subscriptions: state.delivery.subscriptions().count() as u64,
                topics: topics.collect(),
                state: state.encode(),
            };
            (snapshot, owed.collect::<Vec<_>>())
        };
        let limit = shard.settings.timing.request_timeout();
        let copy = |(group, owed_from)| async move {
            match shard.confirmed_end(group, limit).await {
                Ok(end) => Ok((group, PartitionCopy { end, owed_from })),
                Err(problem) if problem.code == Code::NotFound => Err(Problem::from(Refusal::Outdated)),
                Err(problem) => Err(problem),
            }
        };
        let copies: Vec<_> = stream::iter(owed).map(copy).buffered(ASKED_AT_ONCE).try_collect().await?;
        for (topic, copies) in snapshot.topics.iter_mut().zip(copies.chunk_by(|one, next| one.0.topic == next.0.topic))
        {
            topic.partitions = copies.iter().map(|&(_, copy)| copy).collect();
        }
        let encoded = snapshot.encode();
        if encoded.len() > MAX_PART_BYTES {
            let detail = format!(
                "the metadata takes {} bytes, and a backup holds {MAX_PART_BYTES}; purge dead letters or delete subscribers",
                encoded.len()
            );
            return Err(Problem::new(Code::Conflict, detail));
        }
        shard.audit_act(context, "backup.taken", &format!("{:016x}", snapshot.id), json!({})).await?;
        Ok(encoded)
    }

    /// An encoded [`Piece`] with the first part of `offsets`.
    pub async fn export(&self, context: &Context, group: GroupId, offsets: Range<Offset>) -> Result<Bytes, Problem> {
        self.admit_copying(context).await?;
        if offsets.is_empty() {
            return Err(Problem::invalid("until must be beyond offset"));
        }
        self.know_partition(group).await?;
        self.shard.partitions.copier.export(group, offsets).await
    }

    async fn admit_copying(&self, context: &Context) -> Result<(), Problem> {
        self.shard.permit(context, Rule::Operator)?;
        self.shard.serving().await
    }

    async fn know_partition(&self, group: GroupId) -> Result<(), Problem> {
        let is_known = || self.shard.state().topics.partition(group).is_some();
        if !is_known() {
            self.shard.catch_up().await?;
        }
        if is_known() { Ok(()) } else { Err(Refusal::NoSuchTopic.into()) }
    }
}
