//! The operator within a tenant. No such request is served before the audit trail has it, or one just like it.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::Duration;

use serde_json::json;
use weirline_record::TenantId;

use crate::admission::context::Caller;
use crate::{Context, Engine, Problem};

/// One record stands for the like requests that reach a core within this time. Otherwise a console that is left open
/// would push the changes out of the trail.
const PERIOD: Duration = Duration::from_secs(600);
/// At the limit a core forgets them all, and so records more.
const REMEMBERED: usize = 1024;
const PATH_CHARACTERS: usize = 1024;

/// The tenant, the caller's host, the operation and the path.
type Visit = (TenantId, Option<IpAddr>, &'static str, Option<String>);

/// When each was last recorded.
#[derive(Default)]
pub(crate) struct Visits(RefCell<BTreeMap<Visit, Duration>>);

impl Engine {
    /// The caller's context in the tenant of this name. Only the operator may name another than their own. `path` says
    /// what the request is about, if the protocol tells.
    pub async fn enter_tenant(&self, context: Context, name: &str, path: Option<&str>) -> Result<Context, Problem> {
        let shard = &self.shard;
        if name == context.tenant_name() {
            return Ok(context);
        }
        if !context.is_operator() {
            return Err(shard.forbid(&context, "only the admin token may act in another tenant than its own".into()));
        }
        let known = shard.state().tenants.named(name).cloned();
        let tenant = match known.filter(|_| shard.presence.has_started()) {
            Some(tenant) => tenant,
            None => shard.tenant_for(&context, name).await?,
        };
        let context =
            Context { caller: Caller { tenant: tenant.id, tenant_name: tenant.name, ..context.caller }, ..context };

        let path = path.map(|path| path.chars().take(PATH_CHARACTERS).collect());
        let visit = (tenant.id, context.origin.address.map(|address| address.ip()), context.origin.operation, path);
        let (Visits(recorded), now) = (&shard.admission.visits, shard.runtime.now());
        if recorded.borrow().get(&visit).is_none_or(|&then| now >= then + PERIOD) {
            shard.audit_act(&context, "tenant.accessed", name, json!({"path": visit.3})).await?;
            let mut recorded = recorded.borrow_mut();
            if recorded.len() >= REMEMBERED {
                recorded.clear();
            }
            recorded.insert(visit, now);
        }
        Ok(context)
    }
}
