//! From what a caller presents to who they are: the admin token, a tenant's token, a JWT or a client certificate.

mod certificate;
mod freshness;
mod jwt;
mod trust;

use std::cell::RefCell;
use std::net::SocketAddr;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use aws_lc_rs::constant_time::verify_slices_are_equal;
use aws_lc_rs::digest::{SHA256, digest};
use weirline_control::{Command, DEFAULT_TENANT, Proof, Token, TokenId};
use weirline_core::{Code, Core, Problem, Report};
use weirline_record::time::format_rfc3339;
use weirline_runtime::Signal;

pub use self::certificate::ClientCertificate;
pub(crate) use self::certificate::NAME_BYTES;
pub(crate) use self::freshness::Freshness;
use self::jwt::Issuers;
pub use self::jwt::{JwtKeys, JwtRule, JwtSettings, KeyFetch};
pub use self::trust::{AdminToken, Trust};
use crate::Principal;
use crate::context::Caller;

/// Lets a scanner find a token that has been left where it should not be.
pub(crate) const TOKEN_PREFIX: &str = "wl_";
/// Says the same of a token that never was, one that was revoked and one with a wrong secret.
const NOT_VALID: &str = "the token is not valid";
/// The length of a `traceparent` of version 00.
const TRACEPARENT_BYTES: usize = 55;
/// How long a JWT with an unknown key waits for the issuer's keys to be fetched.
const FETCH_WAIT: Duration = Duration::from_secs(8);
const PIN_CHECK_INTERVAL: Duration = Duration::from_secs(1);

/// What a caller presented, and what the adapter knows of the request.
#[derive(Clone, Copy, Default)]
pub struct Credentials<'a> {
    /// The bearer token. With one, the certificate is not looked at.
    pub token: Option<&'a str>,
    /// The certificate that TLS has verified.
    pub certificate: Option<&'a ClientCertificate>,
    /// The tenant that the caller names. It chooses among those of a JWT, and gives nothing by itself.
    pub tenant: Option<&'a str>,
    pub traceparent: Option<&'a str>,
    pub address: Option<SocketAddr>,
    /// Names the route or the protocol, for the audit trail.
    pub operation: &'static str,
}

impl Credentials<'_> {
    /// The `traceparent`, if it is plain enough to be repeated.
    pub(crate) fn trace(&self) -> Option<Arc<str>> {
        let plain = |text: &&str| {
            text.len() == TRACEPARENT_BYTES && text.bytes().all(|byte| byte.is_ascii_hexdigit() || byte == b'-')
        };
        self.traceparent.filter(plain).map(Into::into)
    }
}

/// Why a caller is not admitted.
pub(crate) enum Rejection {
    /// It may be right, and newer than this core's metadata.
    Unknown(String),
    Wrong(String),
    /// It may be right, and signed by a key that is newer than these.
    UnknownKey(Arc<JwtKeys>),
    /// The metadata is still being replayed, so a revoked token could pass.
    Starting,
}

pub(crate) fn sha256(text: &str) -> [u8; 32] {
    digest(&SHA256, text.as_bytes()).as_ref().try_into().expect("SHA-256 has 32 bytes")
}

fn is_same(given: &[u8; 32], wanted: &[u8; 32]) -> bool {
    verify_slices_are_equal(given, wanted).is_ok()
}

/// What one core knows of credentials beside the control state.
pub(crate) struct Identities {
    core: Rc<Core>,
    /// The one that the node started with. Its presence turns authentication on.
    admin_token: Option<AdminToken>,
    trust: RefCell<Arc<Trust>>,
    verified: jwt::Verified,
    changed: Signal,
}

impl Identities {
    pub fn new(core: &Rc<Core>, admin_token: Option<&str>, changed: &Signal) -> Rc<Identities> {
        Rc::new(Identities {
            core: core.clone(),
            admin_token: admin_token.map(AdminToken::new),
            trust: RefCell::default(),
            verified: jwt::Verified::default(),
            changed: changed.clone(),
        })
    }

    pub fn authenticates(&self) -> bool {
        self.admin_token.is_some()
    }

    pub fn set_trust(&self, trust: Arc<Trust>) {
        self.verified.forget_if_changed(Issuers(&self.trust.borrow().issuers), Issuers(&trust.issuers));
        self.trust.replace(trust);
        self.changed.notify();
    }

    pub fn identify(&self, credentials: &Credentials<'_>) -> Result<Caller, Rejection> {
        let operator = |principal| {
            let name = self.core.view.state().tenants.get(DEFAULT_TENANT).expect("it cannot be deleted").name.clone();
            Ok(Caller::unlimited(DEFAULT_TENANT, name, principal))
        };
        let caller = match (credentials.token, credentials.certificate) {
            // Without authentication a tenant's token still leads to its tenant, so that tenants can be tried out.
            (token, _) if !self.authenticates() && !token.is_some_and(|token| token.starts_with(TOKEN_PREFIX)) => {
                return operator(Principal::Anonymous);
            }
            (Some(token), _) => {
                let hash = sha256(token);
                if self.is_admin_token(&hash) {
                    return operator(Principal::Admin).map(|admin| Caller { vouchers: Some([hash].into()), ..admin });
                }
                match token.strip_prefix(TOKEN_PREFIX) {
                    Some(rest) => self.identify_token(rest, &hash)?,
                    None if token.split('.').count() == 3 => self.verified.identify(
                        &self.core,
                        Issuers(&self.trust.borrow().issuers),
                        token,
                        hash,
                        credentials.tenant,
                    )?,
                    None => return Err(Rejection::Wrong(NOT_VALID.into())),
                }
            }
            (None, Some(certificate)) => self.identify_certificate(certificate)?,
            (None, None) => return Err(Rejection::Wrong("a bearer token is needed".into())),
        };
        if !self.core.presence.has_started() {
            return Err(Rejection::Starting);
        }
        self.check_valid(&caller).map_err(|problem| Rejection::Wrong(problem.detail))?;
        Ok(caller)
    }

    /// Refuses a caller whose credential has expired or been revoked since it was admitted.
    pub fn check_valid(&self, caller: &Caller) -> Result<(), Problem> {
        let lapsed = |detail: String| Err(Problem::new(Code::Unauthenticated, detail));
        if let Some(expires_ms) = caller.expires_ms.filter(|&ms| ms <= self.core.runtime.wall_ms()) {
            return lapsed(format!("the credential expired at {}", format_rfc3339(expires_ms)));
        }
        let stands = match caller.principal {
            Principal::Anonymous | Principal::Internal(_) => true,
            Principal::Admin => caller.vouchers.as_ref().is_some_and(|hashes| self.is_admin_token(&hashes[0])),
            Principal::Token(id) | Principal::Certificate(id) if self.core.view.state().holds_token(id) => {
                return lapsed("the token came from a backup, and is held until `weirline restore --resume`".into());
            }
            Principal::Token(id) | Principal::Certificate(id) => self.core.view.state().tenants.token(id).is_some(),
            Principal::Jwt(_) => {
                let (trust, state) = (self.trust.borrow(), self.core.view.state());
                caller.vouchers.as_ref().is_some_and(|vouchers| Issuers(&trust.issuers).vouch_for(vouchers))
                    // After a restore the id may be another tenant's.
                    && state.tenants.get(caller.tenant).is_some_and(|tenant| tenant.name == caller.tenant_name)
            }
        };
        if stands { Ok(()) } else { lapsed("the credential has been revoked".into()) }
    }

    /// Waits until this core has keys that were fetched from now on. Without them a JWT may well be good,
    /// so the refusal is one to retry.
    pub async fn await_keys(&self, known: &JwtKeys) -> Result<(), Problem> {
        let Some(round) = known.fetch.as_ref().map(|fetch| (fetch.ask)()) else { return Ok(()) };
        let succeeded = || match Issuers(&self.trust.borrow().issuers)
            .named(&known.settings.issuer)
            .and_then(|keys| keys.fetch.as_ref())
        {
            Some(fetch) => (fetch.round >= round).then_some(fetch.succeeded),
            None => Some(true),
        };
        self.core.runtime.timeout(FETCH_WAIT, self.changed.until(|| succeeded().is_some())).await;
        if succeeded() == Some(true) {
            return Ok(());
        }
        Err(Problem::unavailable(
            "this node does not know the JWT's key, and cannot fetch the issuer's; its log says why",
        ))
    }

    /// Keeps the pin that clients are told equal to the certificate in use. Each new session registers the pin that the
    /// node started with, so this never ends.
    pub async fn advertise_certificate(self: Rc<Self>) {
        let node = self.core.address.node;
        let in_use = || self.trust.borrow().certificate_sha256.clone();
        self.changed.until(|| in_use().is_some()).await;
        while !self.core.presence.is_leaving() {
            let changed = self.changed.listen();
            let told =
                self.core.view.state().members.get(&node).map(|member| member.profile.certificate_sha256.clone());
            if let Some((sha256, _)) = in_use().zip(told).filter(|(in_use, told)| in_use != told) {
                // If it fails, the next round asks again.
                let _ = self.core.control.propose(Command::SetCertificate { node, sha256 }).await;
            }
            self.core.runtime.timeout(PIN_CHECK_INTERVAL, changed).await;
        }
    }

    /// The figures are the whole node's.
    pub fn report(&self, out: &mut Report) {
        let trust = self.trust.borrow();
        out.counter("reload_failures", "Changed files that could not be used, and lasting failures to fetch keys")
            .add(trust.reload_failures);
        let expiry = out.gauge("certificate_expiry_timestamp_seconds", "When each certificate in use expires");
        trust.certificate_expiry.iter().for_each(|&(role, seconds)| expiry.with(&[("certificate", role)], seconds));
    }

    fn is_admin_token(&self, hash: &[u8; 32]) -> bool {
        self.trust.borrow().admin_token.or(self.admin_token).is_some_and(|wanted| is_same(hash, &wanted.0))
    }

    fn identify_token(&self, rest: &str, hash: &[u8; 32]) -> Result<Caller, Rejection> {
        let id = rest.split_once('_').and_then(|(id, _)| TokenId::parse(id));
        let id = id.ok_or_else(|| Rejection::Wrong(NOT_VALID.into()))?;
        let state = self.core.view.state();
        let token = state.tenants.token(id).ok_or_else(|| Rejection::Unknown(NOT_VALID.into()))?;
        match &token.proof {
            Proof::Secret(wanted) if is_same(hash, wanted) => Ok(self.holder_of(token, Principal::Token(id))),
            _ => Err(Rejection::Wrong(NOT_VALID.into())),
        }
    }

    fn identify_certificate(&self, certificate: &ClientCertificate) -> Result<Caller, Rejection> {
        let state = self.core.view.state();
        let token = certificate.names.iter().find_map(|name| state.tenants.token_for_certificate(name));
        let token = token.ok_or_else(|| {
            Rejection::Unknown(format!("no token stands for the client certificate's names, {:?}", certificate.names))
        })?;
        let expires_ms = Some(certificate.expires_ms.min(token.expires_ms.unwrap_or(u64::MAX)));
        Ok(Caller { expires_ms, ..self.holder_of(token, Principal::Certificate(token.id)) })
    }

    fn holder_of(&self, token: &Token, principal: Principal) -> Caller {
        let name = self.core.view.state().tenants.get(token.tenant).expect("tokens go with their tenant").name.clone();
        Caller {
            grants: Some(token.grants.clone()),
            monitor: token.monitor,
            expires_ms: token.expires_ms,
            ..Caller::unlimited(token.tenant, name, principal)
        }
    }
}
