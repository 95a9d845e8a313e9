//! The audit trail: what was changed and what was denied, as CloudEvents in a topic that only the nodes write to.
//!
//! Changes go to partition 0 and denials to partition 1. Each has half of the topic's space, so no flood of denials
//! pushes a change out. Denials are also limited in rate; those beyond it are counted, and the count is recorded.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::future::ready;
use std::rc::Rc;
use std::time::Duration;

use serde::Deserialize;
use serde_json::{Value, json};
use weirline_meta::{Command, OnFull, SYSTEM_TENANT, TopicChange, placement};
use weirline_record::time::format_rfc3339;
use weirline_record::{BatchBuilder, Data, Event, EventBuilder, Limits, PartitionId, ProducerId};
use weirline_replica::GroupId;

use super::Context;
use super::context::{Caller, Origin};
use crate::shard::Shard;
use crate::signal::Signal;
use crate::{Code, Problem};

/// No tenant can make a topic of this name.
pub const AUDIT_TOPIC: &str = "_audit";

const CHANGES: PartitionId = PartitionId(0);
const DENIALS: PartitionId = PartitionId(1);
const REPLICAS: u32 = 3;
/// What may wait for each partition, on each core. A record beyond it is logged and counted instead.
const QUEUE_BYTES: usize = 2 << 20;
/// How long the answer to a change waits for its record to be durable. The record is still written after that.
const RECORD_LIMIT: Duration = Duration::from_secs(2);
const RETRY_DELAY: Duration = Duration::from_millis(500);
/// Denials are gathered for this long, since each write takes a whole block.
const GATHER: Duration = Duration::from_millis(250);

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
        AuditSettings { enabled: None, retention_ms: 90 * 86_400_000, retention_bytes: 512 << 20, denials_per_s: 20 }
    }
}

/// The denials of one kind.
#[derive(Default)]
pub(super) struct Tally {
    total: Cell<u64>,
    /// A second, and the denials in it.
    recent: Cell<(u64, u64)>,
    unrecorded: Cell<u64>,
}

impl Tally {
    pub(super) fn total(&self) -> u64 {
        self.total.get()
    }

    /// Counts a denial, and says whether it is within the rate.
    fn count(&self, second: u64, limit: u64) -> bool {
        self.total.update(|total| total + 1);
        self.recent.update(|(then, count)| (second, if then == second { count + 1 } else { 1 }));
        self.recent.get().1 <= limit
    }
}

/// The records on their way to one partition.
#[derive(Default)]
struct Lane {
    queue: RefCell<VecDeque<Event>>,
    bytes: Cell<usize>,
    written: Cell<u64>,
    changed: Signal,
}

#[derive(Default)]
pub(super) struct Trail {
    lanes: [Lane; 2],
    pub(super) unauthenticated: Tally,
    pub(super) forbidden: Tally,
    pub(super) dropped: Cell<u64>,
}

pub(super) async fn start(shard: &Rc<Shard>) {
    if !shard.audits() {
        return;
    }
    // If this fails, the first record tries again.
    let _ = shard.put_audit_topic().await;
    let start_writers = |shard: Rc<Shard>| {
        shard.runtime.spawn(write(shard.clone(), CHANGES));
        shard.runtime.spawn(write(shard.clone(), DENIALS));
        ready(())
    };
    shard.on_all_cores(start_writers).await;
}

async fn write(shard: Rc<Shard>, partition: PartitionId) {
    let trail = &shard.admission.trail;
    let lane = &trail.lanes[partition.0 as usize];
    let tallies = [(Code::Unauthenticated, &trail.unauthenticated), (Code::Forbidden, &trail.forbidden)];
    let owes_count = || partition == DENIALS && tallies.iter().any(|(_, tally)| tally.unrecorded.get() > 0);
    loop {
        lane.changed.until(|| !lane.queue.borrow().is_empty() || owes_count()).await;
        if partition == DENIALS {
            shard.runtime.sleep(GATHER).await;
            for (code, count) in tallies.map(|(code, tally)| (code, tally.unrecorded.take())) {
                if count > 0 {
                    shard.record(DENIALS, "denials.skipped", None, None, &json!({"code": code.name(), "count": count}));
                }
            }
        }
        let (count, bytes) = (lane.queue.borrow().len(), lane.bytes.get());
        let mut batch = BatchBuilder::with_capacity(bytes);
        lane.queue.borrow().iter().for_each(|event| batch.push(event.view()));
        let written = async {
            let group = GroupId { topic: shard.audit_topic().await?, partition };
            shard.append(group, batch.finish(ProducerId(0), 0)).await
        };
        if written.await.is_ok() {
            lane.queue.borrow_mut().drain(..count);
            lane.bytes.update(|queued| queued - bytes);
            lane.written.update(|written| written + count as u64);
            lane.changed.notify();
        } else {
            shard.runtime.sleep(RETRY_DELAY).await;
        }
    }
}

fn describe(caller: Option<&Caller>, origin: Origin, mut data: Value) -> Value {
    data["tenant"] = json!(caller.map(|caller| &caller.tenant_name));
    data["principal"] = json!(caller.map(|caller| caller.principal.to_string()));
    data["address"] = json!(origin.address);
    data["operation"] = json!(origin.operation);
    data
}

impl Shard {
    fn audits(&self) -> bool {
        self.settings.audit.enabled.unwrap_or(self.settings.admin_token.is_some())
    }

    /// Records a change that has been made. `details` must hold no secret.
    pub(crate) async fn audit(&self, context: &Context, action: &str, subject: &str, details: Value) {
        if !self.audits() {
            return;
        }
        let data = describe(Some(&context.caller), context.origin, json!({"details": details}));
        self.record(CHANGES, action, Some(subject), context.trace(), &data);
        let lane = &self.admission.trail.lanes[CHANGES.0 as usize];
        let place = lane.written.get() + lane.queue.borrow().len() as u64;
        self.runtime.timeout(RECORD_LIMIT, lane.changed.until(|| lane.written.get() >= place)).await;
    }

    /// Counts and records a denial, and gives it back.
    pub(super) fn deny(&self, caller: Option<&Caller>, origin: Origin, problem: Problem) -> Problem {
        let trail = &self.admission.trail;
        let tally = if problem.code == Code::Forbidden { &trail.forbidden } else { &trail.unauthenticated };
        let within_rate = tally.count(self.runtime.now().as_secs(), self.settings.audit.denials_per_s);
        if self.audits() && within_rate {
            let data = describe(caller, origin, json!({"code": problem.code.name(), "detail": problem.detail}));
            self.record(DENIALS, "denied", None, None, &data);
        } else if self.audits() {
            tally.unrecorded.update(|count| count + 1);
            trail.lanes[DENIALS.0 as usize].changed.notify();
        }
        problem
    }

    fn record(&self, partition: PartitionId, action: &str, subject: Option<&str>, trace: Option<&str>, data: &Value) {
        let id = format!("{:016x}{:016x}", self.runtime.random(), self.runtime.random());
        let (source, event_type) =
            (format!("/weirline/nodes/{}", self.address.node), format!("weirline.audit.{action}"));
        let (time, data) = (format_rfc3339(self.runtime.wall_ms()), data.to_string());
        let attributes = [
            ("time", Some(&*time)),
            ("datacontenttype", Some("application/json")),
            ("subject", subject),
            ("traceparent", trace),
        ];
        let mut event = EventBuilder::new(&id, &source, &event_type).data(Data::Json(data.as_bytes()));
        for (name, value) in attributes.into_iter().filter_map(|(name, value)| Some((name, value?))) {
            event = event.attribute(name, value);
        }
        let trail = &self.admission.trail;
        let lane = &trail.lanes[partition.0 as usize];
        match event.build(&Limits::default()) {
            Ok(event) if lane.bytes.get() + event.bytes().len() <= QUEUE_BYTES => {
                lane.bytes.update(|bytes| bytes + event.bytes().len());
                lane.queue.borrow_mut().push_back(event);
                lane.changed.notify();
            }
            _ => {
                trail.dropped.update(|dropped| dropped + 1);
                if partition == CHANGES {
                    tracing::warn!(action, ?subject, ?data, "a change could not be put in the audit trail");
                }
            }
        }
    }

    async fn audit_topic(self: &Rc<Self>) -> Result<weirline_record::TopicId, Problem> {
        let find = || self.state().topics.named(SYSTEM_TENANT, AUDIT_TOPIC).map(|topic| topic.id);
        if find().is_none() {
            self.put_audit_topic().await?;
        }
        find().ok_or_else(|| Problem::unavailable("the audit trail has no topic yet"))
    }

    /// Makes the topic, or gives it this node's retention.
    async fn put_audit_topic(self: &Rc<Self>) -> Result<(), Problem> {
        let AuditSettings { retention_ms, retention_bytes, .. } = self.settings.audit;
        let wanted = (Some(retention_ms), Some(retention_bytes));
        let known = self.state().topics.named(SYSTEM_TENANT, AUDIT_TOPIC).map(|topic| topic.settings.clone());
        if known.is_some_and(|known| (known.retention_ms, known.retention_bytes) == wanted) {
            return Ok(());
        }
        let change = TopicChange {
            replicas: Some(REPLICAS),
            retention_ms: Some(wanted.0),
            retention_bytes: Some(wanted.1),
            on_full: Some(OnFull::DropOldest),
            ..TopicChange::default()
        };
        let placement = placement::for_new_topic(&self.state(), 2, REPLICAS);
        self.propose(Command::PutTopic { tenant: SYSTEM_TENANT, name: AUDIT_TOPIC.into(), change, placement })
            .await
            .map(drop)
    }
}
