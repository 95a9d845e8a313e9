//! From the claims of a JWT whose signature is good to what its bearer holds: by its own word, or by the rules.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::Deserialize;
use serde_json::Value;
use weirline_control::Grant;

use super::{JwtRule, JwtSettings, Voucher};
use crate::rules::check_grants;

const TEXT_BYTES: usize = 255;

/// What a verified JWT amounts to.
pub(super) struct Claims {
    pub subject: Arc<str>,
    /// By the tenant's name. Never empty.
    pub holdings: BTreeMap<String, Holding>,
    pub not_before_ms: u64,
    pub expires_ms: u64,
}

/// What a JWT holds in one tenant.
pub(super) struct Holding {
    pub grants: Arc<[Grant]>,
    pub monitor: bool,
    /// Its key, and the rules that gave this.
    pub vouchers: Arc<[Voucher]>,
}

/// A name that starts with `/` is a JSON Pointer.
fn claim<'a>(claims: &'a Value, name: &str) -> Option<&'a Value> {
    if name.starts_with('/') { claims.pointer(name) } else { claims.get(name) }
}

fn text<'a>(claims: &'a Value, name: &str) -> Result<&'a str, String> {
    let text = claim(claims, name).and_then(Value::as_str).filter(|text| (1..=TEXT_BYTES).contains(&text.len()));
    text.ok_or_else(|| format!("its claim {name:?} must be a text of 1 to {TEXT_BYTES} bytes"))
}

/// A text, or the texts of a list.
fn texts(value: &Value) -> impl Iterator<Item = &str> {
    value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice).iter().filter_map(Value::as_str)
}

fn holds(value: &Value, wanted: &str) -> bool {
    texts(value).any(|text| text == wanted)
}

fn matches(rule: &JwtRule, claims: &Value, audience: &str) -> bool {
    // Another client's roles are for that client to name, so they say nothing here.
    let roles = [&claims["roles"], &claims["realm_access"]["roles"], &claims["resource_access"][audience]["roles"]];
    let scopes = || [&claims["scope"], &claims["scp"]].into_iter().flat_map(texts).flat_map(|list| list.split(' '));
    rule.role.iter().all(|role| roles.iter().any(|roles| holds(roles, role)))
        && rule.group.iter().all(|group| holds(&claims["groups"], group))
        && rule.scope.iter().all(|scope| scopes().any(|given| given == scope))
        && rule.service_account.iter().all(|pattern| is_service_account(claims, pattern))
        && rule.claims.iter().all(|(name, wanted)| claim(claims, name).is_some_and(|value| holds(value, wanted)))
}

fn is_service_account(claims: &Value, pattern: &str) -> bool {
    let account = claims["sub"].as_str().and_then(|sub| sub.strip_prefix("system:serviceaccount:")?.split_once(':'));
    let fits = |wanted: &str, given: &str| wanted == "*" || wanted == given;
    account
        .zip(pattern.split_once('/'))
        .is_some_and(|(given, wanted)| fits(wanted.0, given.0) && fits(wanted.1, given.1))
}

impl Claims {
    /// `rules` has the voucher of each of the settings' rules.
    pub(super) fn read(
        claims: &Value,
        settings: &JwtSettings,
        key: Voucher,
        rules: &[Voucher],
    ) -> Result<Claims, String> {
        let time_ms = |name: &str| match claims.get(name).map(Value::as_f64) {
            None => Ok(0),
            Some(Some(seconds)) => Ok((seconds * 1000.0) as u64),
            Some(None) => Err(format!("its claim {name:?} must be a number")),
        };
        let subject = text(claims, "sub")?;
        let mut holdings = BTreeMap::new();
        let mut give = |tenant: &str, grants: &[Grant], monitor: bool, rule: Option<Voucher>| {
            let nothing = || (Vec::new(), false, vec![key]);
            let holding = holdings.entry(tenant.to_owned()).or_insert_with(nothing);
            holding.0.extend_from_slice(grants);
            holding.1 |= monitor;
            holding.2.extend(rule);
        };
        if let Some(grants) = own_grants(claims, settings)? {
            give(text(claims, &settings.tenant_claim)?, &grants, false, None);
        }
        let mut obstacle = None;
        for (rule, &id) in
            settings.rules.iter().zip(rules).filter(|(rule, _)| matches(rule, claims, &settings.audience))
        {
            match rule.tenant.as_deref().map_or_else(|| text(claims, &settings.tenant_claim), Ok) {
                Ok(tenant) => give(tenant, &rule.grants, rule.monitor, Some(id)),
                Err(cause) => obstacle = Some(cause),
            }
        }
        if holdings.is_empty() {
            return Err(obstacle.unwrap_or_else(|| unmatched(claims, subject)));
        }
        let shared = |(tenant, (grants, monitor, vouchers)): (_, (Vec<_>, _, Vec<_>))| {
            (tenant, Holding { grants: grants.into(), monitor, vouchers: vouchers.into() })
        };
        Ok(Claims {
            subject: settings.name.as_ref().map_or_else(|| subject.into(), |name| format!("{name}:{subject}").into()),
            holdings: holdings.into_iter().map(shared).collect(),
            not_before_ms: time_ms("nbf")?.saturating_sub(settings.leeway_ms),
            expires_ms: time_ms("exp")?.saturating_add(settings.leeway_ms),
        })
    }
}

/// `None` if the JWT's own word gives it no place in a tenant.
fn own_grants(claims: &Value, settings: &JwtSettings) -> Result<Option<Vec<Grant>>, String> {
    let Some(name) = settings.grants_claim() else { return Ok(None) };
    let Some(value) = claim(claims, name) else { return Ok(settings.rules.is_empty().then(Vec::new)) };
    let grants = Vec::deserialize(value).map_err(|_| format!("its claim {name:?} is not a list of grants"))?;
    check_grants(&grants).map(|()| Some(grants))
}

fn unmatched(claims: &Value, subject: &str) -> String {
    let cause = format!("no rule of auth.jwt.rules matches {subject:?}");
    // Entra does this for a user in more than 200 groups.
    if claims["_claim_names"].get("groups").is_some() || claims["hasgroups"] == true {
        return cause + "; the issuer has left its groups out for their number, so give it a role";
    }
    cause
}
