//! Making, showing and revoking tokens. Only the operator does.
//!
//! A token is `wl_<id>_<secret>`. The secret is 256 random bits, so one plain hash of it is as good as a slow one.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::json;
use weirline_control::{Command, Grant, Proof, TenantCommand, Token, TokenId};
use weirline_core::{Code, Core, Problem};
use weirline_record::time::format_rfc3339;

use crate::identity::{NAME_BYTES, TOKEN_PREFIX, sha256};
use crate::rules::{TEXT_BYTES, check_grants};
use crate::{AUDIT_TOPIC, Access, Context};

#[derive(Clone, Debug, Default, Deserialize, schemars::JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct TokenRequest {
    #[schemars(length(max = 64))]
    pub grants: Vec<Grant>,
    /// A note for people.
    #[schemars(length(min = 1, max = TEXT_BYTES))]
    pub name: Option<String>,
    /// By default it does not expire.
    #[schemars(range(min = 1))]
    pub expires_in_ms: Option<u64>,
    /// May read the nodes' metrics, which tell of every tenant.
    pub monitor: bool,
    /// The token gets no secret, and stands for client certificates with this URI, DNS or common name.
    #[schemars(length(min = 1, max = NAME_BYTES))]
    pub certificate: Option<String>,
}

#[derive(Clone, Serialize, schemars::JsonSchema)]
#[schemars(rename = "Token")]
pub struct TokenView {
    pub id: String,
    /// Only in the answer that made it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub token: Option<String>,
    pub name: Option<String>,
    pub grants: Arc<[Grant]>,
    pub monitor: bool,
    pub certificate: Option<String>,
    pub created_at: String,
    pub expires_at: Option<String>,
}

impl TokenView {
    fn of(token: &Token) -> TokenView {
        TokenView {
            id: token.id.to_string(),
            token: None,
            name: token.name.clone(),
            grants: token.grants.clone(),
            monitor: token.monitor,
            certificate: if let Proof::Certificate(name) = &token.proof { Some(name.clone()) } else { None },
            created_at: format_rfc3339(token.created_ms),
            expires_at: token.expires_ms.map(format_rfc3339),
        }
    }
}

fn check_request(request: &TokenRequest, tenant: &str) -> Result<(), String> {
    check_grants(&request.grants)?;
    for (field, text, limit) in [("name", &request.name, TEXT_BYTES), ("certificate", &request.certificate, NAME_BYTES)]
    {
        if text.as_ref().is_some_and(|text| !(1..=limit).contains(&text.len()) || text.contains(char::is_control)) {
            return Err(format!("{field} must be 1 to {limit} bytes, without control characters"));
        }
    }
    if request.expires_in_ms == Some(0) {
        return Err("expires_in_ms must be at least 1; leave it out for a token that does not expire".into());
    }
    if tenant != "default" && request.grants.iter().any(|grant| grant.topics == AUDIT_TOPIC) {
        return Err(
            "the audit trail tells of every tenant, so only a token of the tenant \"default\" can read it".into()
        );
    }
    Ok(())
}

pub struct Tokens<'a> {
    pub(crate) access: &'a Access,
    pub(crate) core: &'a Core,
}

impl Tokens<'_> {
    /// Makes a token. Its secret is in this answer and nowhere else.
    pub async fn issue(&self, context: &Context, tenant: &str, request: TokenRequest) -> Result<TokenView, Problem> {
        let owner = self.access.tenants().find(context, tenant).await?;
        check_request(&request, tenant).map_err(Problem::invalid)?;
        let TokenRequest { grants, name, expires_in_ms, monitor, certificate } = request;
        let id = TokenId(self.core.runtime.random());
        let (proof, text) = match certificate {
            Some(name) => (Proof::Certificate(name), None),
            None => {
                // The runtime's randomness can be replayed, which is just what a secret must not allow.
                let mut secret = [0; 32];
                aws_lc_rs::rand::fill(&mut secret)
                    .map_err(|_| Problem::unavailable("the system gave no random bytes"))?;
                let text = format!("{TOKEN_PREFIX}{id}_{}", hex::encode(secret));
                (Proof::Secret(sha256(&text)), Some(text))
            }
        };
        let created_ms = self.core.runtime.wall_ms();
        let expires_ms = expires_in_ms.map(|ms| created_ms.saturating_add(ms));
        let token = Token { id, tenant: owner.id, proof, name, grants: grants.into(), monitor, created_ms, expires_ms };
        let view = TokenView::of(&token);
        let record = self.access.audit.record_of(context, "token.created", &format!("{tenant}/{id}"), json!(view));
        self.core.control.propose(Command::Tenants(TenantCommand::Issue(token)).audited(record)).await?;
        Ok(TokenView { token: text, ..view })
    }

    /// A tenant's tokens, the oldest first.
    pub async fn list(&self, context: &Context, tenant: &str) -> Result<Vec<TokenView>, Problem> {
        let owner = self.access.tenants().find(context, tenant).await?;
        let state = self.core.view.state();
        let mut tokens: Vec<&Token> = state.tenants.tokens_of(owner.id).collect();
        tokens.sort_by_key(|token| token.created_ms);
        Ok(tokens.into_iter().map(TokenView::of).collect())
    }

    pub async fn get(&self, context: &Context, tenant: &str, id: &str) -> Result<TokenView, Problem> {
        Ok(TokenView::of(&self.find(context, tenant, id).await?))
    }

    /// Once this returns, no live node admits the token, and its streams are ending.
    pub async fn revoke(&self, context: &Context, tenant: &str, id: &str) -> Result<(), Problem> {
        let token = self.find(context, tenant, id).await?;
        let details = json!({"name": token.name});
        let record = self.access.audit.record_of(context, "token.revoked", &format!("{tenant}/{id}"), details);
        self.access.tenants().change(context, TenantCommand::Revoke(token.id), record).await.map(drop)
    }

    async fn find(&self, context: &Context, tenant: &str, id: &str) -> Result<Token, Problem> {
        let owner = self.access.tenants().find(context, tenant).await?;
        // Not repeated in the refusal: it may be a whole token, given in place of its id.
        let id = TokenId::parse(id).ok_or_else(|| Problem::invalid("a token's id is 16 lower-case hex digits"))?;
        let find = || self.core.view.state().tenants.token(id).filter(|token| token.tenant == owner.id).cloned();
        if find().is_none() {
            self.core.control.catch_up().await?;
        }
        find().ok_or_else(|| Problem::new(Code::NotFound, format!("tenant {tenant:?} has no token {id}")))
    }
}
