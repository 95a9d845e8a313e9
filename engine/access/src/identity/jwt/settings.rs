//! One issuer's table in a node's file, and its rules.

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde::Deserialize;
use weirline_control::Grant;

use crate::check_name;
use crate::rules::check_grants;

const MOST_ISSUERS: usize = 16;
const MOST_RULES: usize = 1024;

/// One `[auth.jwt]` table. The node gets the keys, and the engine is given their text.
#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct JwtSettings {
    /// Goes before each `sub` in a principal, since two issuers may each have a subject of one name.
    pub name: Option<String>,
    pub issuer: String,
    pub audience: String,
    /// A JSON Web Key Set. Without it the keys are fetched.
    pub keys_file: Option<PathBuf>,
    /// Where they are fetched from, in place of the address that the issuer's discovery document gives.
    pub keys_url: Option<String>,
    pub ca_file: Option<PathBuf>,
    /// Holds a bearer token to fetch them with.
    pub token_file: Option<PathBuf>,
    pub refresh_ms: u64,
    pub tenant_claim: String,
    pub grants_claim: Option<String>,
    /// How far the issuer's clock may differ.
    pub leeway_ms: u64,
    pub rules: Vec<JwtRule>,
}

impl Default for JwtSettings {
    fn default() -> JwtSettings {
        JwtSettings {
            name: None,
            issuer: String::new(),
            audience: String::new(),
            keys_file: None,
            keys_url: None,
            ca_file: None,
            token_file: None,
            refresh_ms: 300_000,
            tenant_claim: "tenant".into(),
            grants_claim: None,
            leeway_ms: 30_000,
            rules: Vec::new(),
        }
    }
}

/// Gives grants in a tenant to each JWT that meets all of its conditions.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct JwtRule {
    pub role: Option<String>,
    pub group: Option<String>,
    pub scope: Option<String>,
    /// `namespace/name`, where either may be `*`.
    pub service_account: Option<String>,
    /// Each of these claims must be its text, or a list that holds it.
    pub claims: BTreeMap<String, String>,
    /// Without it, the tenant that the JWT names.
    pub tenant: Option<String>,
    pub grants: Vec<Grant>,
    pub monitor: bool,
}

impl JwtSettings {
    /// The claim that holds grants. With rules there is none unless it is named: an issuer that knows nothing of us
    /// may let its users set claims.
    pub(super) fn grants_claim(&self) -> Option<&str> {
        self.grants_claim.as_deref().or(self.rules.is_empty().then_some("grants"))
    }

    /// Refuses tables that cannot work, naming the setting.
    pub fn check_all(issuers: &[JwtSettings]) -> Result<(), String> {
        if issuers.len() > MOST_ISSUERS {
            return Err(format!("auth.jwt can have at most {MOST_ISSUERS} issuers"));
        }
        for (index, settings) in issuers.iter().enumerate() {
            let clashes = |other: &JwtSettings| other.issuer == settings.issuer || other.name == settings.name;
            if issuers.len() > 1 && (settings.name.is_none() || issuers[..index].iter().any(clashes)) {
                return Err("each of several [[auth.jwt]] tables needs a name and an issuer of its own".into());
            }
            settings.check().map_err(|cause| match &settings.name {
                Some(name) => format!("{cause} (in the table named {name:?})"),
                None => cause,
            })?;
        }
        Ok(())
    }

    fn check(&self) -> Result<(), String> {
        let is_for_fetching = self.keys_url.is_some() || self.ca_file.is_some() || self.token_file.is_some();
        let rules = [
            (!self.issuer.is_empty() && !self.audience.is_empty(), "issuer and auth.jwt.audience must not be empty"),
            (self.keys_file.is_none() || !is_for_fetching, "keys_file cannot go with keys_url, ca_file or token_file"),
            ((1000..=3_600_000).contains(&self.refresh_ms), "refresh_ms must be from 1000 to 3600000"),
            (self.rules.len() <= MOST_RULES, "rules can be at most 1024"),
        ];
        if let Some((_, rule)) = rules.iter().find(|(holds, _)| !holds) {
            return Err(format!("auth.jwt.{rule}"));
        }
        if let Some(name) = &self.name {
            check_name("issuer", name).map_err(|problem| format!("auth.jwt.name: {}", problem.detail))?;
        }
        let mut rules = self.rules.iter().enumerate();
        rules.try_for_each(|(index, rule)| rule.check().map_err(|cause| format!("auth.jwt.rules[{index}]: {cause}")))
    }
}

impl JwtRule {
    fn check(&self) -> Result<(), String> {
        let named = [&self.role, &self.group, &self.scope, &self.service_account].into_iter().flatten();
        let conditions: Vec<&String> = named.chain(self.claims.values()).collect();
        let is_part = |part: &str| part == "*" || !part.is_empty() && !part.contains(['*', '/', ':']);
        let is_account =
            |text: &String| text.split_once('/').is_some_and(|(left, right)| is_part(left) && is_part(right));
        let cause = if conditions.is_empty() || conditions.iter().any(|text| text.is_empty()) {
            "it needs a role, a group, a scope, a service_account or claims to match, and none may be empty"
        } else if !self.service_account.iter().all(is_account) {
            "service_account must be namespace/name, where either may be * as a whole"
        } else if self.scope.as_ref().is_some_and(|scope| scope.contains(' ')) {
            "scope must be one scope, without spaces"
        } else if self.grants.is_empty() && !self.monitor {
            "it gives nothing: it needs grants, or monitor = true"
        } else {
            self.tenant.iter().try_for_each(|name| check_name("tenant", name)).map_err(|problem| problem.detail)?;
            return check_grants(&self.grants);
        };
        Err(cause.into())
    }
}
