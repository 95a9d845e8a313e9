//! Making, showing and deleting tenants. Only the operator does.

use std::collections::BTreeMap;

use serde::de::value::StringDeserializer;
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::json;
use weirline_control::audit::Record;
use weirline_control::{Command, Outcome, Quota, Tenant, TenantCommand};
use weirline_core::{Code, Core, Problem, unexpected};

use crate::quotas::RATES;
use crate::{Access, Context, Rule, check_name};

/// The body of a PUT. An omitted quota keeps its value, and a `null` one is no limit.
#[derive(Clone, Debug, Default, Deserialize, schemars::JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct TenantRequest {
    /// For the whole cluster. An omitted quota keeps its value, and `null` is no limit.
    #[serde(deserialize_with = "by_name")]
    pub quotas: BTreeMap<Quota, Option<u64>>,
}

/// Reads each key as a text first, so that the refusal of a value can name it.
fn by_name<'de, D: Deserializer<'de>>(deserializer: D) -> Result<BTreeMap<Quota, Option<u64>>, D::Error> {
    let named = BTreeMap::<String, Option<u64>>::deserialize(deserializer)?.into_iter();
    named.map(|(name, limit)| Ok((Quota::deserialize(StringDeserializer::<D::Error>::new(name))?, limit))).collect()
}

#[derive(Clone, Debug, Serialize, schemars::JsonSchema)]
#[schemars(rename = "Tenant")]
pub struct TenantView {
    pub name: String,
    pub quotas: BTreeMap<Quota, Option<u64>>,
    /// Of each quota but the rates; `null` where it is not known.
    pub usage: BTreeMap<Quota, Option<u64>>,
}

pub struct Tenants<'a> {
    pub(crate) access: &'a Access,
    pub(crate) core: &'a Core,
}

impl Tenants<'_> {
    /// Creates or updates a tenant, and says whether it was created. A lowered quota takes nothing away.
    pub async fn put(
        &self,
        context: &Context,
        name: &str,
        TenantRequest { quotas }: TenantRequest,
    ) -> Result<(TenantView, bool), Problem> {
        self.access.permit(context, Rule::Operator)?;
        check_name("tenant", name)?;
        for rate in RATES {
            if quotas.get(&rate) == Some(&Some(0)) {
                return Err(Problem::invalid(format!(
                    "quotas.{} must be at least 1, or null for no limit",
                    rate.name()
                )));
            }
        }
        self.core.presence.serving().await?;
        let record = self.access.audit.record_of(context, "tenant.updated", name, json!({"quotas": quotas}));
        let command = TenantCommand::Put { name: name.to_owned(), quotas };
        let Outcome::Tenant { tenant, created } = self.change(context, command, record).await? else {
            return unexpected();
        };
        let tenant = self.core.view.state().tenants.get(tenant).cloned();
        let tenant = tenant.ok_or_else(|| Problem::new(Code::Conflict, "the tenant was deleted meanwhile"))?;
        Ok((self.view(tenant).await, created))
    }

    pub async fn get(&self, context: &Context, name: &str) -> Result<TenantView, Problem> {
        Ok(self.view(self.find(context, name).await?).await)
    }

    /// Every tenant, by name.
    pub async fn list(&self, context: &Context) -> Result<Vec<TenantView>, Problem> {
        self.access.permit(context, Rule::Operator)?;
        self.core.control.try_catch_up().await?;
        let tenants: Vec<Tenant> = self.core.view.state().tenants.all().cloned().collect();
        let mut views = Vec::with_capacity(tenants.len());
        for tenant in tenants {
            views.push(self.view(tenant).await);
        }
        Ok(views)
    }

    /// Deletes a tenant that has no topics, and revokes its tokens.
    pub async fn delete(&self, context: &Context, name: &str) -> Result<(), Problem> {
        let tenant = self.find(context, name).await?;
        let record = self.access.audit.record_of(context, "tenant.deleted", name, json!({}));
        self.change(context, TenantCommand::Delete(tenant.id), record).await.map(drop)
    }

    /// The tenant of this name, as of now, for the operator.
    pub(crate) async fn find(&self, context: &Context, name: &str) -> Result<Tenant, Problem> {
        self.access.permit(context, Rule::Operator)?;
        check_name("tenant", name)?;
        self.core.control.try_catch_up().await?;
        if self.core.view.state().tenants.named(name).is_none() {
            self.core.control.catch_up().await?;
        }
        let tenant = self.core.view.state().tenants.named(name).cloned();
        tenant.ok_or_else(|| Problem::new(Code::NotFound, format!("there is no tenant {name:?}")))
    }

    /// Commits `command`, and returns once every live node acts on it.
    pub(crate) async fn change(
        &self,
        context: &Context,
        command: TenantCommand,
        record: Option<Record>,
    ) -> Result<Outcome, Problem> {
        let entry = Command::Tenants(command).audited(record).provided(context.precondition());
        let outcome = self.core.control.propose(entry).await?;
        self.access.spread().await;
        Ok(outcome)
    }

    async fn view(&self, tenant: Tenant) -> TenantView {
        let id = tenant.id;
        let connections = self.access.quotas.connections_of(id).await;
        let (state, in_touch) = (self.core.view.state(), self.core.presence.session().is_some());
        let counted = Quota::ALL.into_iter().filter_map(|quota| Some((quota, Some(state.counted(id, quota)?))));
        // Only its leader counts a partition's bytes.
        let is_led = |group| self.core.leaders.leader_of(group).is_some_and(|leader| state.is_live(leader));
        let all_led = in_touch && state.topics.of_tenant(id).flat_map(|topic| topic.groups()).all(is_led);
        let measured = [
            (Quota::Connections, in_touch.then_some(connections)),
            (Quota::StoredBytes, all_led.then(|| self.access.quotas.stored_bytes_of(id))),
        ];
        TenantView {
            name: tenant.name.to_string(),
            quotas: Quota::ALL.map(|quota| (quota, tenant.quotas.get(&quota).copied())).into(),
            usage: counted.chain(measured).collect(),
        }
    }
}
