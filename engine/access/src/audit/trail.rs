//! The topic of the audit trail, and the form of its events.

use std::rc::Rc;

use serde_json::Value;
use weirline_control::{Command, OnFull, SYSTEM_TENANT, TopicChange, placement};
use weirline_core::{Core, Problem};
use weirline_partition::{Partitions, Writer};
use weirline_record::time::format_rfc3339;
use weirline_record::{BatchBuilder, Data, Event, EventBuilder, EventError, Limits, NodeId, PartitionId, ProducerId};

use crate::{AUDIT_TOPIC, AuditSettings};

const PARTITIONS: u32 = 3;
const REPLICAS: u32 = 3;
/// A record that was written just before a crash is written again after it, however long the nodes were down.
const DEDUP_WINDOW_MS: u64 = 3650 * 86_400_000;

/// The attributes of an event of the trail.
pub(super) struct Heading<'a> {
    pub id: &'a str,
    pub node: NodeId,
    pub time_ms: u64,
    pub action: &'a str,
    pub subject: Option<&'a str>,
    pub traceparent: Option<&'a str>,
}

impl Heading<'_> {
    pub fn with_data(&self, data: &Value) -> Result<Event, EventError> {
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
pub(super) enum Stream {
    Changes,
    Denials,
    Surplus,
}

pub(super) struct Trail {
    core: Rc<Core>,
    writer: Rc<Writer>,
    settings: AuditSettings,
}

impl Trail {
    pub fn new(core: &Rc<Core>, partitions: &Partitions, settings: AuditSettings) -> Trail {
        Trail { core: core.clone(), writer: partitions.writer.clone(), settings }
    }

    pub async fn append(&self, stream: Stream, batch: BatchBuilder) -> Result<(), Problem> {
        // A restore may have taken the topic away, or brought one without a dedup window.
        let find = || {
            let state = self.core.view.state();
            let topic = state.topics.named(SYSTEM_TENANT, AUDIT_TOPIC)?;
            // A trail that an earlier release made has two partitions.
            let partition = PartitionId((stream as u32).min(topic.partition_count() - 1));
            (topic.settings.dedup_window_ms > 0).then(|| topic.group(partition))
        };
        if find().is_none() {
            self.put_topic().await?;
        }
        let group = find().ok_or_else(|| Problem::unavailable("the audit trail has no topic yet"))?;
        self.writer.append(group, batch.finish(ProducerId(0), 0)).await.map(drop)
    }

    /// Makes the topic, or gives it this node's retention.
    pub async fn put_topic(&self) -> Result<(), Problem> {
        let AuditSettings { retention_ms, retention_bytes, .. } = self.settings;
        let wanted = (Some(retention_ms), Some(retention_bytes), DEDUP_WINDOW_MS);
        let known = self.core.view.state().topics.named(SYSTEM_TENANT, AUDIT_TOPIC).map(|topic| topic.settings.clone());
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
        let placement = placement::for_new_topic(&self.core.view.state(), PARTITIONS, REPLICAS);
        let command = Command::PutTopic { tenant: SYSTEM_TENANT, name: AUDIT_TOPIC.into(), change, placement };
        self.core.control.propose(command).await.map(drop)
    }
}
