//! Records of changes. Each is committed in the metadata entry that makes its change.
//!
//! The metadata leader copies them to the topic, and strikes them off once they are durable there. After a crash between
//! the two they are written again under the same ids, and the topic's dedup window drops them.

use std::rc::Rc;
use std::time::Duration;

use serde_json::{Value, json};
use weirline_control::audit::{Effect, Record, Waiting};
use weirline_control::{Command, DEFAULT_TENANT};
use weirline_core::Retry;
use weirline_record::{BatchBuilder, identity_hash};

use super::{Heading, Stream, append};
use crate::shard::Shard;
use crate::{Context, Problem, TopicView};

/// A batch is closed once it has reached this.
const BATCH_BYTES: usize = 1 << 20;
const RETRY_DELAY: Duration = Duration::from_millis(500);

impl Shard {
    /// The record to commit with a change, if this node audits. `details` is an object, and must hold no secret. An
    /// `action` that ends in `.updated` is written as `.created` if the change makes the thing.
    pub(crate) fn record_of(&self, context: &Context, action: &str, subject: &str, details: Value) -> Option<Record> {
        self.audits().then(|| Record {
            id: self.runtime.random(),
            node: self.address.node,
            time_ms: self.runtime.wall_ms(),
            action: action.to_owned(),
            subject: subject.to_owned(),
            tenant: context.tenant_name().to_owned(),
            principal: context.principal().to_string(),
            by_operator: context.is_operator(),
            address: context.origin.address.map(|address| address.to_string()),
            operation: context.origin.operation.to_owned(),
            traceparent: context.trace().map(str::to_owned),
            details: details.to_string(),
        })
    }

    /// Applying the sweep fills in the tenants and the subscribers.
    pub(crate) fn record_of_sweep(&self) -> Option<Record> {
        self.record_of(&self.context_for(DEFAULT_TENANT, "sweep"), "subscriber.deleted", "", json!({"reason": "idle"}))
    }

    /// Commits the record of an act that changes no metadata. The act must wait for this, and fail with it.
    pub(crate) async fn audit_act(
        self: &Rc<Self>,
        context: &Context,
        action: &str,
        subject: &str,
        details: Value,
    ) -> Result<(), Problem> {
        let Some(record) = self.record_of(context, action, subject, details) else { return Ok(()) };
        let committed = self.propose_with(Command::AuditOnly.audited([record]), Retry::Always).await;
        committed.map(drop).map_err(|problem| Problem::unavailable(format!("it cannot be audited: {}", problem.detail)))
    }
}

/// Runs on the first core.
pub(super) async fn write(shard: Rc<Shard>) {
    let leads = || shard.led_metadata().is_ok();
    while !shard.presence.is_leaving() {
        shard.core.control_log.changed.until(leads).await;
        shard.core.view.applied.until(|| shard.state().audit.waiting().len() > 0).await;
        if leads()
            && let Err(problem) = write_oldest(&shard).await
        {
            tracing::debug!(%problem, "the audit trail could not be written, and will be tried again");
            shard.runtime.sleep(RETRY_DELAY).await;
        }
    }
}

async fn write_oldest(shard: &Rc<Shard>) -> Result<(), Problem> {
    let (mut changes, mut surplus, mut end) = (BatchBuilder::new(), BatchBuilder::new(), shard.state().audit.written());
    for Waiting { record, effect, is_surplus } in shard.state().audit.waiting() {
        push_events(record, effect, if *is_surplus { &mut surplus } else { &mut changes });
        end += 1;
        if changes.len() + surplus.len() >= BATCH_BYTES {
            break;
        }
    }
    for (stream, batch) in [(Stream::Changes, changes), (Stream::Surplus, surplus)] {
        if !batch.is_empty() {
            append(shard, stream, batch).await?;
        }
    }
    shard.propose_with(Command::AuditWritten(end), Retry::Always).await.map(drop)
}

fn push_events(record: &Record, effect: &Effect, batch: &mut BatchBuilder) {
    let Record { node, time_ms, subject, tenant, principal, address, operation, .. } = record;
    let mut details: Value = serde_json::from_str(&record.details).unwrap_or_default();
    let mut subjects = vec![subject.clone()];
    match effect {
        Effect::Done | Effect::Created => {}
        Effect::Count(count) => details["count"] = json!(count),
        Effect::Topic { partitions, settings, .. } => {
            details = json!(TopicView::with_settings(subject.clone(), *partitions, settings.clone()));
        }
        Effect::Removed(names) => subjects = names.iter().map(|name| format!("{subject}/{name}")).collect(),
    }
    let is_new = matches!(effect, Effect::Created | Effect::Topic { created: true, .. });
    let action = &if is_new { record.action.replace(".updated", ".created") } else { record.action.clone() };
    let data = json!({"tenant": tenant, "principal": principal, "address": address, "operation": operation, "details": details});
    for subject in &subjects {
        let id = &format!("{:016x}{:016x}", record.id, identity_hash(tenant, subject) as u64);
        let traceparent = record.traceparent.as_deref();
        let heading = Heading { id, node: *node, time_ms: *time_ms, action, subject: Some(subject), traceparent };
        match heading.with_data(&data) {
            Ok(event) => batch.push(event.view()),
            Err(error) => tracing::error!(%error, action, ?subject, %data, "a change cannot be put in the audit trail"),
        }
    }
}
