//! The audit trail: what was changed and what was denied, as CloudEvents in a topic that only the nodes write to.
//!
//! `changes`, `denials` and the changes beyond a tenant's share each have a partition, with an equal part of the topic's
//! space. So no flood of either kind pushes another's change out. `visits` are the operator's requests within a tenant,
//! which count as changes.

mod changes;
mod denials;
mod visits;

use std::future::ready;
use std::rc::Rc;

use serde::Deserialize;
use serde_json::Value;
pub use weirline_control::audit::AUDIT_TOPIC;
use weirline_control::{Command, OnFull, SYSTEM_TENANT, TopicChange, placement};
use weirline_record::time::format_rfc3339;
use weirline_record::{BatchBuilder, Data, Event, EventBuilder, EventError, Limits, NodeId, PartitionId, ProducerId};

pub(super) use self::denials::Denials;
pub(super) use self::visits::Visits;
use crate::Problem;
use crate::shard::Shard;

const PARTITIONS: u32 = 3;
const REPLICAS: u32 = 3;
/// A record that was written just before a crash is written again after it, however long the nodes were down.
const DEDUP_WINDOW_MS: u64 = 3650 * 86_400_000;

/// The `[audit]` table of a node's file.
#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct AuditSettings {
    /// By default, whenever authentication is on.
    pub enabled: Option<bool>,
    pub retention_ms: u64,
    pub retention_bytes: u64,
    /// For each core, and for callers with and without a credential apart.
    pub denials_per_s: u64,
}

impl Default for AuditSettings {
    fn default() -> AuditSettings {
        AuditSettings { enabled: None, retention_ms: 90 * 86_400_000, retention_bytes: 768 << 20, denials_per_s: 20 }
    }
}

pub(super) async fn start(shard: &Rc<Shard>) {
    // Whatever this node's settings say: as the metadata leader it writes the records of the others.
    shard.runtime.spawn(changes::write(shard.clone()));
    if !shard.audits() {
        return;
    }
    // If this fails, the first record tries again.
    let _ = put_topic(shard).await;
    let start_writer = |shard: Rc<Shard>| {
        shard.runtime.spawn(denials::write(shard.clone()));
        ready(())
    };
    shard.on_all_cores(start_writer).await;
}

impl Shard {
    fn audits(&self) -> bool {
        self.settings.audit.enabled.unwrap_or(self.settings.admin_token.is_some())
    }
}

/// The attributes of an event of the trail.
struct Heading<'a> {
    id: &'a str,
    node: NodeId,
    time_ms: u64,
    action: &'a str,
    subject: Option<&'a str>,
    traceparent: Option<&'a str>,
}

impl Heading<'_> {
    fn with_data(&self, data: &Value) -> Result<Event, EventError> {
        let (source, event_type) =
            (format!("/weirline/nodes/{}", self.node), format!("weirline.audit.{}", self.action));
        let (time, data) = (format_rfc3339(self.time_ms), data.to_string());
        let attributes = [
            ("time", Some(&*time)),
            ("datacontenttype", Some("application/json")),
            ("subject", self.subject),
            ("traceparent", self.traceparent),
        ];
        let mut event = EventBuilder::new(self.id, &source, &event_type).data(Data::Json(data.as_bytes()));
        for (name, value) in attributes.into_iter().filter_map(|(name, value)| Some((name, value?))) {
            event = event.attribute(name, value);
        }
        event.build(&Limits::FORMAT)
    }
}

/// In the order of their partitions.
#[derive(Clone, Copy)]
enum Stream {
    Changes,
    Denials,
    Surplus,
}

async fn append(shard: &Rc<Shard>, stream: Stream, batch: BatchBuilder) -> Result<(), Problem> {
    // A restore may have taken the topic away, or brought one without a dedup window.
    let find = || {
        let state = shard.state();
        let topic = state.topics.named(SYSTEM_TENANT, AUDIT_TOPIC)?;
        // A trail that an earlier release made has two partitions.
        let partition = PartitionId((stream as u32).min(topic.partition_count() - 1));
        (topic.settings.dedup_window_ms > 0).then(|| topic.group(partition))
    };
    if find().is_none() {
        put_topic(shard).await?;
    }
    let group = find().ok_or_else(|| Problem::unavailable("the audit trail has no topic yet"))?;
    shard.append(group, batch.finish(ProducerId(0), 0)).await.map(drop)
}

/// Makes the topic, or gives it this node's retention.
async fn put_topic(shard: &Rc<Shard>) -> Result<(), Problem> {
    let AuditSettings { retention_ms, retention_bytes, .. } = shard.settings.audit;
    let wanted = (Some(retention_ms), Some(retention_bytes), DEDUP_WINDOW_MS);
    let known = shard.state().topics.named(SYSTEM_TENANT, AUDIT_TOPIC).map(|topic| topic.settings.clone());
    if known.is_some_and(|known| (known.retention_ms, known.retention_bytes, known.dedup_window_ms) == wanted) {
        return Ok(());
    }
    let change = TopicChange {
        replicas: Some(REPLICAS),
        retention_ms: Some(wanted.0),
        retention_bytes: Some(wanted.1),
        on_full: Some(OnFull::DropOldest),
        dedup_window_ms: Some(DEDUP_WINDOW_MS),
        ..TopicChange::default()
    };
    let placement = placement::for_new_topic(&shard.state(), PARTITIONS, REPLICAS);
    let command = Command::PutTopic { tenant: SYSTEM_TENANT, name: AUDIT_TOPIC.into(), change, placement };
    shard.propose(command).await.map(drop)
}
