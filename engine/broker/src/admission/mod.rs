//! The one entrance. Credentials become a [`Context`], and nothing outside this module can make one.
//!
//! `identify` says who a caller is, `rules` what they may do and `quota` how much. `audit` records what was changed
//! and what was denied. `tenants` and `tokens` are the administration of all this.

mod audit;
mod certificate;
mod context;
mod freshness;
mod identify;
mod jwt;
mod quota;
mod rules;
mod sharing;
mod tenants;
mod tokens;
mod trust;

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use weirline_runtime::Signal;

pub use self::audit::{AUDIT_TOPIC, AuditSettings};
pub use self::certificate::ClientCertificate;
pub use self::context::{Action, Context, ContextView, Principal, Scope};
pub(crate) use self::freshness::Watch;
pub use self::identify::Credentials;
pub use self::jwt::{JwtKeys, JwtRule, JwtSettings, KeyFetch};
pub use self::quota::Connected;
pub(crate) use self::rules::EventCheck;
pub use self::rules::{Rule, check_name};
pub use self::tenants::{TenantRequest, TenantView};
pub use self::tokens::{TokenRequest, TokenView};
pub use self::trust::{AdminToken, Trust};
use crate::shard::{FIRST_CORE, Shard};
use crate::{Engine, Report};

/// One core's share of the entrance.
#[derive(Default)]
pub(crate) struct Admission {
    /// A tenant, a token or the trusted keys have changed.
    changed: Signal,
    /// That of the tenants, as last announced.
    revision: Cell<u64>,
    trust: RefCell<Arc<Trust>>,
    verified: jwt::Verified,
    rounds: freshness::Rounds,
    meters: quota::Meters,
    reports: sharing::Reports,
    denials: audit::Denials,
    visits: audit::Visits,
}

/// What one node's entrance says to another's. Variants travel by position: add at the end.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) enum Note {
    Usage(sharing::Report),
    /// Answer once every core has applied the metadata up to this index.
    Apply(u64),
}

/// Starts the entrance's upkeep. Called on the first core, before the node serves.
pub(crate) async fn start(shard: &Rc<Shard>) {
    shard.runtime.spawn(sharing::make_rounds(shard.clone()));
    shard.runtime.spawn(trust::advertise_certificate(shard.clone()));
    shard.tell_all_cores(|shard| shard.runtime.spawn(freshness::keep_current(shard.clone())));
    audit::start(shard).await;
}

impl Shard {
    /// Called after each change of this core's metadata.
    pub(crate) fn notice_tenants(&self) {
        let revision = self.state().tenants.revision();
        if self.admission.revision.replace(revision) != revision {
            self.forget_deleted_tenants();
            self.admission.changed.notify();
        }
    }

    pub(crate) async fn serve_note(self: &Rc<Self>, note: Note) -> u64 {
        match note {
            Note::Usage(report) => self.take_report(report),
            Note::Apply(index) => self.apply_on_all_cores(index).await,
        }
        self.state().applied_index
    }
}

impl Engine {
    /// Whether callers must say who they are.
    pub fn authenticates(&self) -> bool {
        self.shard.settings.admin_token.is_some()
    }
}

pub(crate) fn report(shard: &Shard, out: &mut Report) {
    let Admission { denials: trail, trust, .. } = &shard.admission;
    let denials = out.counter("denials", "Requests refused for their credential or their grants");
    denials.with(&[("reason", "unauthenticated")], trail.unauthenticated.total());
    denials.with(&[("reason", "forbidden")], trail.forbidden.total());
    out.counter("audit_dropped", "Denials that did not fit in the audit trail's queue").add(trail.dropped.get());
    shard.report_refusals(out.counter("quota_refusals", "Requests refused, and QUIC batches held back, for a quota"));
    if shard.address.core == FIRST_CORE {
        out.gauge("audit_backlog", "Records of changes that wait to be written to the audit trail")
            .add(shard.state().audit.waiting().len() as u64);
        let trust = trust.borrow();
        out.counter("reload_failures", "Changed files that could not be used, and lasting failures to fetch keys")
            .add(trust.reload_failures);
        let expiry = out.gauge("certificate_expiry_timestamp_seconds", "When each certificate in use expires");
        trust.certificate_expiry.iter().for_each(|&(role, seconds)| expiry.with(&[("certificate", role)], seconds));
    }
}
