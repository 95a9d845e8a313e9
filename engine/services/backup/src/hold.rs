//! What a restored cluster holds back until its operator resumes it: sinks, links, retention and tokens.
//!
//! A copy on a scratch node must not call production's receivers, delete what it was made to show, or admit a token
//! that was revoked after the backup.

use serde::Serialize;
use weirline_broker::service::tenant_name;
use weirline_control::{SYSTEM_TENANT, State};
use weirline_record::time::format_rfc3339;

#[derive(Clone, Debug, Default, Serialize, schemars::JsonSchema)]
#[schemars(rename = "RestoreHold")]
pub struct HoldView {
    /// Whether a restore was waiting to be resumed when the request came.
    pub held: bool,
    pub sinks: Vec<HeldSink>,
    pub links: Vec<HeldLink>,
    pub retention: Vec<HeldRetention>,
    pub tokens: Vec<HeldToken>,
}

#[derive(Clone, Debug, Serialize, schemars::JsonSchema)]
pub struct HeldSink {
    pub tenant: String,
    pub topic: String,
    pub subscription: String,
    pub url: String,
}

#[derive(Clone, Debug, Serialize, schemars::JsonSchema)]
pub struct HeldLink {
    pub tenant: String,
    pub name: String,
    pub server: String,
}

#[derive(Clone, Debug, Serialize, schemars::JsonSchema)]
pub struct HeldRetention {
    pub tenant: String,
    pub topic: String,
    pub retention_ms: Option<u64>,
    pub retention_bytes: Option<u64>,
}

#[derive(Clone, Debug, Serialize, schemars::JsonSchema)]
pub struct HeldToken {
    pub tenant: String,
    pub id: String,
    pub name: Option<String>,
    pub expires_at: Option<String>,
}

impl HoldView {
    pub(crate) fn of(state: &State) -> HoldView {
        let Some(hold) = &state.hold else { return HoldView::default() };
        let sinks = state.delivery.subscriptions().filter(|found| found.sink_held).filter_map(|subscription| {
            let (tenant, topic) = subscription.scope(&state.topics)?;
            Some(HeldSink {
                tenant: tenant_name(state, tenant),
                topic: topic.to_owned(),
                subscription: subscription.name.clone(),
                url: subscription.config.sink.as_ref().filter(|sink| !sink.suspended)?.url.clone(),
            })
        });
        let links = state.links.all().filter(|link| link.held).map(|link| HeldLink {
            tenant: tenant_name(state, link.tenant),
            name: link.name.clone(),
            server: link.config.remote.servers.join(","),
        });
        let topics = state.topics.all().filter(|topic| topic.tenant != SYSTEM_TENANT);
        let retention = topics.filter(|topic| state.holds_retention(topic.id)).map(|topic| HeldRetention {
            tenant: tenant_name(state, topic.tenant),
            topic: topic.name.clone(),
            retention_ms: topic.settings.retention_ms,
            retention_bytes: topic.settings.retention_bytes,
        });
        let tokens = hold.tokens.iter().filter_map(|&id| state.tenants.token(id)).map(|token| HeldToken {
            tenant: tenant_name(state, token.tenant),
            id: token.id.to_string(),
            name: token.name.clone(),
            expires_at: token.expires_ms.map(format_rfc3339),
        });
        HoldView {
            held: true,
            sinks: sinks.collect(),
            links: links.collect(),
            retention: retention.filter(|it| it.retention_ms.or(it.retention_bytes).is_some()).collect(),
            tokens: tokens.collect(),
        }
    }
}
