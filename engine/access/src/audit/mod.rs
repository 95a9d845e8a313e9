//! The audit trail: what was changed and what was denied, as CloudEvents in a topic that only the nodes write to.
//!
//! `changes`, `denials` and the changes beyond a tenant's share each have a partition, with an equal part of the topic's
//! space. So no flood of either kind pushes another's change out. `visits` are the operator's requests within a tenant,
//! which count as changes.

mod changes;
mod denials;
mod trail;
mod visits;

use std::rc::Rc;

use serde_json::{Value, json};
use weirline_control::audit::Record;
use weirline_control::{Command, DEFAULT_TENANT};
use weirline_core::{Core, FIRST_CORE, Problem, Report, Retry};
use weirline_partition::Partitions;

use self::denials::Denials;
use self::trail::Trail;
use self::visits::Visits;
use crate::context::{Caller, Origin};
use crate::{Context, Settings};

/// One core's end of the audit trail.
pub struct Audit {
    core: Rc<Core>,
    is_on: bool,
    trail: Rc<Trail>,
    denials: Rc<Denials>,
    visits: Visits,
}

impl Audit {
    pub(crate) fn new(core: &Rc<Core>, partitions: &Partitions, settings: &Settings) -> Audit {
        let is_on = settings.audit.enabled.unwrap_or(settings.admin_token.is_some());
        Audit {
            core: core.clone(),
            is_on,
            trail: Rc::new(Trail::new(core, partitions, settings.audit)),
            denials: Rc::new(Denials::new(core, is_on.then_some(settings.audit.denials_per_s))),
            visits: Visits::default(),
        }
    }

    /// Called on the first core, before any other writes to the trail.
    pub(crate) async fn open_trail(&self) {
        // Whatever this node's settings say: as the control leader it writes the records of the others.
        self.core.runtime.spawn(changes::write(self.core.clone(), self.trail.clone()));
        if self.is_on {
            // If this fails, the first record tries again.
            let _ = self.trail.put_topic().await;
        }
    }

    /// Called on each core.
    pub(crate) fn start(&self) {
        if self.is_on {
            self.core.runtime.spawn(self.denials.clone().write(self.trail.clone()));
        }
    }

    /// The record to commit with a change, if this node audits. `details` is an object, and must hold no secret. An
    /// `action` that ends in `.updated` is written as `.created` if the change makes the thing.
    pub fn record_of(&self, context: &Context, action: &str, subject: &str, details: Value) -> Option<Record> {
        self.is_on.then(|| Record {
            id: self.core.runtime.random(),
            node: self.core.address.node,
            time_ms: self.core.runtime.wall_ms(),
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
    pub fn record_of_sweep(&self) -> Option<Record> {
        let context = Context::internal(&self.core.view.state(), DEFAULT_TENANT, "sweep");
        self.record_of(&context, "subscriber.deleted", "", json!({"reason": "idle"}))
    }

    /// Commits the record of an act that changes no metadata. The act must wait for this, and fail with it.
    pub async fn act(&self, context: &Context, action: &str, subject: &str, details: Value) -> Result<(), Problem> {
        let Some(record) = self.record_of(context, action, subject, details) else { return Ok(()) };
        let committed = self.core.control.propose_with(Command::AuditOnly.audited([record]), Retry::Always).await;
        committed.map(drop).map_err(|problem| Problem::unavailable(format!("it cannot be audited: {}", problem.detail)))
    }

    /// Commits the record of the operator's request within a tenant, unless one just like it is recent.
    pub(crate) async fn visit(&self, context: &Context, path: Option<&str>) -> Result<(), Problem> {
        let (visit, now) = (visits::Visit::of(context, path), self.core.runtime.now());
        if self.visits.is_due(&visit, now) {
            self.act(context, "tenant.accessed", context.tenant_name(), json!({"path": visit.path})).await?;
            self.visits.note(visit, now);
        }
        Ok(())
    }

    /// Counts and records a denial, and gives it back.
    pub(crate) fn deny(&self, caller: Option<&Caller>, origin: Origin, problem: Problem) -> Problem {
        self.denials.add(caller, origin, &problem);
        problem
    }

    pub(crate) fn report(&self, out: &mut Report) {
        self.denials.report(out);
        if self.core.address.core == FIRST_CORE {
            out.gauge("audit_backlog", "Records of changes that wait to be written to the audit trail")
                .add(self.core.view.state().audit.waiting().len() as u64);
        }
    }
}
