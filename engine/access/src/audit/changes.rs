//! Records of changes. Each is committed in the control entry that makes its change.
//!
//! The control leader copies them to the topic, and strikes them off once they are durable there. After a crash between
//! the two they are written again under the same ids, and the topic's dedup window drops them.

use std::rc::Rc;
use std::time::Duration;

use serde_json::{Value, json};
use weirline_control::Command;
use weirline_control::audit::{Effect, Record, Waiting};
use weirline_core::{Core, Problem, Retry};
use weirline_record::{BatchBuilder, identity_hash};

use super::trail::{Heading, Stream, Trail};

/// A batch is closed once it has reached this.
const BATCH_BYTES: usize = 1 << 20;
const RETRY_DELAY: Duration = Duration::from_millis(500);

/// Runs on the first core.
pub(super) async fn write(core: Rc<Core>, trail: Rc<Trail>) {
    let leads = || core.control_log.led().is_ok();
    while !core.presence.is_leaving() {
        core.control_log.changed.until(leads).await;
        core.view.applied.until(|| core.view.state().audit.waiting().len() > 0).await;
        if leads()
            && let Err(problem) = write_oldest(&core, &trail).await
        {
            tracing::debug!(%problem, "the audit trail could not be written, and will be tried again");
            core.runtime.sleep(RETRY_DELAY).await;
        }
    }
}

async fn write_oldest(core: &Core, trail: &Trail) -> Result<(), Problem> {
    let (mut changes, mut surplus, mut end) =
        (BatchBuilder::new(), BatchBuilder::new(), core.view.state().audit.written());
    for Waiting { record, effect, is_surplus } in core.view.state().audit.waiting() {
        push_events(record, effect, if *is_surplus { &mut surplus } else { &mut changes });
        end += 1;
        if changes.len() + surplus.len() >= BATCH_BYTES {
            break;
        }
    }
    for (stream, batch) in [(Stream::Changes, changes), (Stream::Surplus, surplus)] {
        if !batch.is_empty() {
            trail.append(stream, batch).await?;
        }
    }
    core.control.propose_with(Command::AuditWritten(end), Retry::Always).await.map(drop)
}

fn push_events(record: &Record, effect: &Effect, batch: &mut BatchBuilder) {
    let Record { node, time_ms, subject, tenant, principal, address, operation, .. } = record;
    let mut details: Value = serde_json::from_str(&record.details).unwrap_or_default();
    let mut subjects = vec![subject.clone()];
    match effect {
        Effect::Done | Effect::Created => {}
        Effect::Count(count) => details["count"] = json!(count),
        Effect::Topic { partitions, settings, .. } => {
            details = json!({
                "name": subject,
                "partitions": partitions,
                "replicas": settings.replicas,
                "retention_ms": settings.retention_ms,
                "retention_bytes": settings.retention_bytes,
                "on_full": settings.on_full,
                "dedup_window_ms": settings.dedup_window_ms,
                "required_attributes": settings.required_attributes,
                "key_hash": settings.key_hash,
                "compact": settings.compact,
                "delete_retention_ms": settings.compaction.delete_retention_ms,
                "compact_after_ms": settings.compaction.compact_after_ms,
                "expire_keys": settings.compaction.expire_keys,
            });
            if settings.was_tiered {
                details["local_retention_ms"] = json!(settings.local_retention_ms);
            }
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
