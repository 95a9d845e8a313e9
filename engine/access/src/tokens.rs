//! Making, showing and revoking tokens. Only the operator does.
//!
//! A token is `wl_<id>_<secret>`. The secret is 256 random bits, so one plain hash of it is as good as a slow one.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::json;
use weirline_control::{Command, Grant, Permission, Proof, TenantCommand, Token, TokenId};
use weirline_core::{Code, Core, Problem};
use weirline_record::time::format_rfc3339;

use crate::identity::{NAME_BYTES, TOKEN_PREFIX, sha256};
use crate::{AUDIT_TOPIC, Access, Context};

const MOST_GRANTS: usize = 64;
const MOST_PREFIXES: usize = 32;
const TEXT_BYTES: usize = 200;
const PATTERN: &str = "1 to 200 letters, digits, '.', '_' and '-', with '*' for any run of them";

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct TokenRequest {
    pub grants: Vec<Grant>,
    /// A note for people.
    pub name: Option<String>,
    pub expires_in_ms: Option<u64>,
    /// May read the nodes' metrics, which tell of every tenant.
    pub monitor: bool,
    /// The token gets no secret, and stands for the client certificates that bear this name.
    pub certificate: Option<String>,
}

#[derive(Clone, Serialize)]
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

/// Refuses grants that are too large, or that could not mean what they say.
pub(crate) fn check_grants(grants: &[Grant]) -> Result<(), String> {
    if grants.len() > MOST_GRANTS {
        return Err(format!("there can be at most {MOST_GRANTS} grants"));
    }
    let is_short = |text: &String| (1..=TEXT_BYTES).contains(&text.len());
    let in_pattern = |byte: u8| byte.is_ascii_alphanumeric() || b"._-*".contains(&byte);
    let is_pattern = |text: &String| is_short(text) && text.bytes().all(in_pattern);
    let fits = |prefixes: &Vec<String>| (1..=MOST_PREFIXES).contains(&prefixes.len()) && prefixes.iter().all(is_short);
    for (index, grant) in grants.iter().enumerate() {
        let fault = if !is_pattern(&grant.topics) {
            format!("topics must be {PATTERN}")
        } else if !grant.subscriptions.iter().all(is_pattern) {
            format!("subscriptions must be {PATTERN}")
        } else if !(1..=4).contains(&grant.actions.len()) {
            "actions must name one to four of publish, consume, subscribe and manage".to_owned()
        } else if grant.subscriptions.is_some() && grant.actions.iter().all(|&action| action == Permission::Publish) {
            "subscriptions limits consume, subscribe and manage, none of which this grant gives".to_owned()
        } else if !grant.type_prefixes.iter().chain(&grant.source_prefixes).all(fits) {
            format!("a list of prefixes must have 1 to {MOST_PREFIXES}, each of 1 to {TEXT_BYTES} bytes")
        } else if grant.limits_events() && !grant.actions.contains(&Permission::Publish) {
            "prefixes limit only publishing, which this grant does not give".to_owned()
        } else if grant.topics == AUDIT_TOPIC && grant.actions.contains(&Permission::Publish) {
            "only the nodes write to the audit trail".to_owned()
        } else {
            continue;
        };
        return Err(format!("grants[{index}]: {fault}"));
    }
    Ok(())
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
        self.access.tenants().change(TenantCommand::Revoke(token.id), record).await.map(drop)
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
