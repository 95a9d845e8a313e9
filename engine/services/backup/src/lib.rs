//! Backup and restore of a running cluster, through any one node. The caller holds the file and drives each step.
//!
//! A backup is a [`Snapshot`] and the [`Piece`]s of each partition up to the end that the snapshot names. The cursors are
//! taken first, then the control state, then the ends. So no cursor is ahead of its lease, or of its log.

#![forbid(unsafe_code)]

mod cursors;
mod hold;
mod planner;
mod restore;
mod snapshot;

use std::collections::BTreeMap;
use std::ops::Range;

use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};
use serde_json::json;
pub use weirline_broker::service::GroupId;
pub use weirline_broker::service::piece::{FormatError, Piece, Span};
use weirline_broker::{Broker, Code, Context, Problem, Rule};
use weirline_control::{Refusal, SYSTEM_TENANT, TopicKind};
use weirline_record::Offset;

pub use self::hold::{HeldRetention, HeldSink, HeldToken, HoldView};
pub use self::planner::{Fit, Planner, ROUNDS, Step};
pub use self::restore::Restores;
pub use self::snapshot::{PartitionCopy, Snapshot, TopicCopy};

/// The most that a [`Piece`] or a [`Snapshot`] may take. The metadata must fit in one entry of its log.
pub const MAX_PART_BYTES: usize = 40 << 20;
const ASKED_AT_ONCE: usize = 128;

#[derive(Clone)]
pub struct Backups {
    broker: Broker,
}

impl Backups {
    pub fn new(broker: &Broker) -> Backups {
        Backups { broker: broker.clone() }
    }

    /// An encoded [`Snapshot`] that covers every publish and every ack confirmed before the call.
    pub async fn snapshot(&self, context: &Context) -> Result<Bytes, Problem> {
        let broker = &self.broker;
        admit_copying(&self.broker, context).await?;
        broker.control().catch_up().await?;
        // What retention takes from here on may be owed to a cursor as it is copied.
        let floors: BTreeMap<_, _> =
            broker.control().state().topics.partitions().map(|(group, _, it)| (group, it.floor)).collect();
        let copies = cursors::take(broker).await?;
        broker.control().catch_up().await?;
        let (mut snapshot, owed) = {
            let state = broker.control().state();
            if state.is_restoring() {
                return Err(Problem::new(Code::Conflict, Refusal::Restoring.to_string()));
            }
            let topics = state.topics.all().filter(|topic| topic.kind != TopicKind::Cursors).map(|topic| TopicCopy {
                id: topic.id,
                name: topic.name.clone(),
                is_internal: topic.tenant == SYSTEM_TENANT,
                partitions: Vec::new(),
            });
            let logs = state.topics.partitions().filter(|(_, topic, _)| topic.kind != TopicKind::Cursors);
            let owed = logs.map(|(group, topic, _)| {
                let needed = cursors::owed_from(&state, &copies, topic, group);
                (group, needed.map(|needed| floors.get(&group).map_or(needed, |&floor| needed.max(floor))))
            });
            let owed: Vec<_> = owed.collect();
            let snapshot = Snapshot {
                id: broker.runtime().random(),
                cluster: state.cluster.as_ref().map(|cluster| cluster.name.clone()).unwrap_or_default(),
                taken_ms: broker.runtime().wall_ms(),
                subscriptions: state.delivery.subscriptions().count() as u64,
                topics: topics.collect(),
                state: state.encode(),
                cursors: copies,
            };
            (snapshot, owed)
        };
        let copy = |(group, owed_from)| async move {
            match broker.logs().confirmed_end(group).await {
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
        broker.access().audit.act(context, "backup.taken", &format!("{:016x}", snapshot.id), json!({})).await?;
        Ok(encoded)
    }

    /// An encoded [`Piece`] with the first part of `offsets`.
    pub async fn export(&self, context: &Context, group: GroupId, offsets: Range<Offset>) -> Result<Bytes, Problem> {
        admit_copying(&self.broker, context).await?;
        if offsets.is_empty() {
            return Err(Problem::invalid("until must be beyond offset"));
        }
        know_partition(&self.broker, group).await?;
        self.broker.logs().export(group, offsets).await
    }
}

async fn admit_copying(broker: &Broker, context: &Context) -> Result<(), Problem> {
    broker.access().permit(context, Rule::Operator)?;
    broker.control().serving().await
}

async fn know_partition(broker: &Broker, group: GroupId) -> Result<(), Problem> {
    let is_known = || broker.control().state().topics.partition(group).is_some();
    if !is_known() {
        broker.control().catch_up().await?;
    }
    if is_known() { Ok(()) } else { Err(Refusal::NoSuchTopic.into()) }
}
