//! Tenants and their tokens. A tenant's id is never reused, and no token's secret is stored.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use weirline_record::TenantId;

use crate::{DEFAULT_TENANT, Grant, Outcome, Quota, Refusal, State};

pub const MOST_TENANTS: usize = 10_000;
pub const TOKENS_PER_TENANT: usize = 10_000;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Tenant {
    pub id: TenantId,
    pub name: Arc<str>,
    /// What is not here has no limit.
    pub quotas: BTreeMap<Quota, u64>,
}

/// Random, and no secret.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct TokenId(pub u64);

impl TokenId {
    /// The reverse of `Display`.
    pub fn parse(text: &str) -> Option<TokenId> {
        let plain = text.len() == 16 && text.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'));
        u64::from_str_radix(text, 16).ok().filter(|_| plain).map(TokenId)
    }
}

impl std::fmt::Display for TokenId {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{:016x}", self.0)
    }
}

/// How a caller shows that a token is theirs.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Proof {
    /// By the text with this SHA-256.
    Secret([u8; 32]),
    /// By a client certificate that bears this name.
    Certificate(String),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Token {
    pub id: TokenId,
    pub tenant: TenantId,
    pub proof: Proof,
    /// A note for people.
    pub name: Option<String>,
    pub grants: Arc<[Grant]>,
    /// May read the nodes' metrics.
    pub monitor: bool,
    pub created_ms: u64,
    pub expires_ms: Option<u64>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum TenantCommand {
    /// Creates or updates a tenant. A quota that is named without a limit is lifted, and the others are kept.
    Put {
        name: String,
        quotas: BTreeMap<Quota, Option<u64>>,
    },
    /// Deletes a tenant that has no topics, with its tokens.
    Delete(TenantId),
    Issue(Token),
    Revoke(TokenId),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
pub enum TenantRefusal {
    #[error("there is no such tenant")]
    NoSuchTenant,
    #[error("the tenant has no such token")]
    NoSuchToken,
    #[error("the tenant \"default\" cannot be deleted")]
    Default,
    #[error("the tenant still has {0} topics; delete them first")]
    HasTopics(usize),
    #[error("a cluster can have at most {MOST_TENANTS} tenants")]
    TooManyTenants,
    #[error("a tenant can have at most {TOKENS_PER_TENANT} tokens; revoke some")]
    TooManyTokens,
    #[error("token {0} already stands for that certificate name; revoke it first")]
    CertificateTaken(TokenId),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Tenants {
    by_id: BTreeMap<TenantId, Tenant>,
    by_name: BTreeMap<String, TenantId>,
    tokens: BTreeMap<TokenId, Token>,
    by_certificate: BTreeMap<String, TokenId>,
    last_id: TenantId,
    pub(crate) revision: u64,
}

impl Default for Tenants {
    fn default() -> Tenants {
        let default = Tenant { id: DEFAULT_TENANT, name: "default".into(), quotas: BTreeMap::new() };
        Tenants {
            by_name: BTreeMap::from([(default.name.to_string(), default.id)]),
            by_id: BTreeMap::from([(default.id, default)]),
            tokens: BTreeMap::new(),
            by_certificate: BTreeMap::new(),
            last_id: DEFAULT_TENANT,
            revision: 0,
        }
    }
}

impl Tenants {
    pub fn get(&self, id: TenantId) -> Option<&Tenant> {
        self.by_id.get(&id)
    }

    pub fn named(&self, name: &str) -> Option<&Tenant> {
        self.get(*self.by_name.get(name)?)
    }

    /// In the order of their names.
    pub fn all(&self) -> impl Iterator<Item = &Tenant> {
        self.by_name.values().map(|id| &self.by_id[id])
    }

    pub fn limit(&self, tenant: TenantId, quota: Quota) -> Option<u64> {
        self.get(tenant)?.quotas.get(&quota).copied()
    }

    pub fn token(&self, id: TokenId) -> Option<&Token> {
        self.tokens.get(&id)
    }

    pub fn token_for_certificate(&self, name: &str) -> Option<&Token> {
        self.token(*self.by_certificate.get(name)?)
    }

    pub(crate) fn token_ids(&self) -> impl Iterator<Item = TokenId> {
        self.tokens.keys().copied()
    }

    pub fn tokens_of(&self, tenant: TenantId) -> impl Iterator<Item = &Token> {
        self.tokens.values().filter(move |token| token.tenant == tenant)
    }

    /// Rises with each command. 0 in a cluster that has never been told of a tenant, a quota or a token.
    pub fn revision(&self) -> u64 {
        self.revision
    }

    fn put(&mut self, name: String, quotas: BTreeMap<Quota, Option<u64>>) -> Result<Outcome, TenantRefusal> {
        let created = !self.by_name.contains_key(&name);
        if created {
            if self.by_id.len() >= MOST_TENANTS {
                return Err(TenantRefusal::TooManyTenants);
            }
            self.last_id.0 += 1;
            let id = self.last_id;
            self.by_id.insert(id, Tenant { id, name: name.as_str().into(), quotas: BTreeMap::new() });
            self.by_name.insert(name.clone(), id);
        }
        let tenant = self.by_id.get_mut(&self.by_name[&name]).expect("a name has its tenant");
        for (quota, limit) in quotas {
            match limit {
                Some(limit) => tenant.quotas.insert(quota, limit),
                None => tenant.quotas.remove(&quota),
            };
        }
        Ok(Outcome::Tenant { tenant: tenant.id, created })
    }

    fn delete(&mut self, id: TenantId, topics: usize) -> Result<Outcome, TenantRefusal> {
        match (id, topics) {
            (DEFAULT_TENANT, _) => return Err(TenantRefusal::Default),
            (_, 1..) => return Err(TenantRefusal::HasTopics(topics)),
            _ => {}
        }
        let tenant = self.by_id.remove(&id).ok_or(TenantRefusal::NoSuchTenant)?;
        self.by_name.remove(&*tenant.name);
        self.drop_tokens(|token| token.tenant == id);
        Ok(Outcome::Done)
    }

    fn issue(&mut self, token: Token) -> Result<Outcome, TenantRefusal> {
        self.get(token.tenant).ok_or(TenantRefusal::NoSuchTenant)?;
        if let Proof::Certificate(name) = &token.proof
            && let Some(&holder) = self.by_certificate.get(name)
        {
            return Err(TenantRefusal::CertificateTaken(holder));
        }
        let is_full = |tenants: &Tenants| tenants.tokens_of(token.tenant).count() >= TOKENS_PER_TENANT;
        if is_full(self) {
            self.drop_tokens(|old| {
                old.tenant == token.tenant && old.expires_ms.is_some_and(|ms| ms < token.created_ms)
            });
        }
        if is_full(self) {
            return Err(TenantRefusal::TooManyTokens);
        }
        if let Proof::Certificate(name) = &token.proof {
            self.by_certificate.insert(name.clone(), token.id);
        }
        self.tokens.insert(token.id, token);
        Ok(Outcome::Done)
    }

    fn revoke(&mut self, id: TokenId) -> Result<Outcome, TenantRefusal> {
        if let Proof::Certificate(name) = self.tokens.remove(&id).ok_or(TenantRefusal::NoSuchToken)?.proof {
            self.by_certificate.remove(&name);
        }
        Ok(Outcome::Done)
    }

    fn drop_tokens(&mut self, goes: impl Fn(&Token) -> bool) {
        self.tokens.retain(|_, token| !goes(token));
        self.by_certificate.retain(|_, id| self.tokens.contains_key(id));
    }
}

pub(crate) fn apply(state: &mut State, command: TenantCommand) -> Result<Outcome, Refusal> {
    state.tenants.revision += 1;
    match command {
        TenantCommand::Put { name, quotas } => state.tenants.put(name, quotas),
        TenantCommand::Delete(id) => {
            let deleted = state.tenants.delete(id, state.topics.of_tenant(id).count());
            deleted.inspect(|_| {
                state.consumer_groups.drop_tenant(id);
                state.links.drop_tenant(id);
                state.delivery.drop_wildcards(|tenant| tenant == id);
            })
        }
        TenantCommand::Issue(token) if state.tenants.token(token.id).is_some() => return Err(Refusal::Outdated),
        TenantCommand::Issue(token) => state.tenants.issue(token),
        TenantCommand::Revoke(id) => state.tenants.revoke(id).inspect(|_| state.delivery.suspend_sinks_of(id)),
    }
    .map_err(Refusal::Tenant)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn token(id: u64, tenant: TenantId, expires_ms: Option<u64>) -> Token {
        let (proof, grants) = (Proof::Certificate(format!("client-{id}")), Arc::from([]));
        Token { id: TokenId(id), tenant, proof, name: None, grants, monitor: false, created_ms: 100, expires_ms }
    }

    #[test]
    fn tenant_that_is_made_again_has_none_of_the_old_ones_tokens() {
        let mut tenants = Tenants::default();
        tenants.put("acme".into(), BTreeMap::new()).unwrap();
        let first = tenants.named("acme").unwrap().id;
        tenants.issue(token(1, first, None)).unwrap();
        tenants.delete(first, 0).unwrap();
        tenants.put("acme".into(), BTreeMap::new()).unwrap();
        assert_ne!(tenants.named("acme").unwrap().id, first);
        assert!(tenants.token(TokenId(1)).is_none());
        assert_eq!(tenants.issue(token(1, first, None)).unwrap_err(), TenantRefusal::NoSuchTenant);
        tenants.issue(token(1, DEFAULT_TENANT, None)).unwrap();
    }

    #[test]
    fn expired_tokens_make_room_at_the_limit() {
        let mut tenants = Tenants::default();
        let full = (0..TOKENS_PER_TENANT as u64).map(|id| token(id, DEFAULT_TENANT, (id == 7).then_some(99)));
        tenants.tokens = full.map(|token| (token.id, token)).collect();
        tenants.issue(token(u64::MAX, DEFAULT_TENANT, None)).unwrap();
        assert!(tenants.token(TokenId(7)).is_none());
        assert_eq!(tenants.issue(token(7, DEFAULT_TENANT, None)).unwrap_err(), TenantRefusal::TooManyTokens);
    }
}
