//! From what a caller presents to who they are: the admin token, a tenant's token, a JWT or a client certificate.

use std::net::SocketAddr;
use std::sync::Arc;

use aws_lc_rs::constant_time::verify_slices_are_equal;
use aws_lc_rs::digest::{SHA256, digest};
use weirline_control::{DEFAULT_TENANT, Proof, Token, TokenId};

use super::context::{Caller, Origin};
use super::{AdminToken, ClientCertificate, Context, JwtKeys, Principal};
use crate::shard::Shard;
use crate::{Code, Engine, Problem};

/// Lets a scanner find a token that has been left where it should not be.
pub(super) const TOKEN_PREFIX: &str = "wl_";
/// Says the same of a token that never was, one that was revoked and one with a wrong secret.
const NOT_VALID: &str = "the token is not valid";
/// The length of a `traceparent` of version 00.
const TRACEPARENT_BYTES: usize = 55;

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

/// Why a caller is not admitted.
pub(super) enum Rejection {
    /// It may be right, and newer than this core's metadata.
    Unknown(String),
    Wrong(String),
    /// It may be right, and signed by a key that is newer than these.
    UnknownKey(Arc<JwtKeys>),
    /// The metadata is still being replayed, so a revoked token could pass.
    Starting,
}

pub(super) fn sha256(text: &str) -> [u8; 32] {
    digest(&SHA256, text.as_bytes()).as_ref().try_into().expect("SHA-256 has 32 bytes")
}

fn is_same(given: &[u8; 32], wanted: &[u8; 32]) -> bool {
    verify_slices_are_equal(given, wanted).is_ok()
}

impl Engine {
    /// Admits a caller by what this core knows now.
    pub fn admit(&self, credentials: Credentials<'_>) -> Result<Context, Problem> {
        self.shard.conclude(self.shard.identify(&credentials), &credentials)
    }

    /// As [`Engine::admit`], but a credential that has just been made through another node works too.
    pub async fn admit_when_known(&self, credentials: Credentials<'_>) -> Result<Context, Problem> {
        let shard = &self.shard;
        let mut caller = shard.identify(&credentials);
        if let Err(Rejection::UnknownKey(known)) = &caller {
            shard.await_keys(known).await?;
            caller = shard.identify(&credentials);
        }
        match caller {
            Err(Rejection::Unknown(_) | Rejection::Starting) => {
                shard.serving().await?;
                shard.catch_up_together().await?;
                self.admit(credentials)
            }
            Ok(caller) if shard.check_current(&caller).is_err() => {
                // If this fails, the refusal below gives the cause.
                let _ = shard.catch_up_together().await;
                self.admit(credentials)
            }
            known => shard.conclude(known, &credentials),
        }
    }
}

impl Shard {
    fn conclude(&self, caller: Result<Caller, Rejection>, credentials: &Credentials<'_>) -> Result<Context, Problem> {
        let origin = Origin { address: credentials.address, operation: credentials.operation };
        match caller {
            Ok(caller) => {
                self.check_current(&caller)?;
                let plain = |text: &&str| {
                    text.len() == TRACEPARENT_BYTES && text.bytes().all(|byte| byte.is_ascii_hexdigit() || byte == b'-')
                };
                Ok(Context { caller, origin, trace: credentials.traceparent.filter(plain).map(Into::into) })
            }
            Err(Rejection::Starting) => Err(Problem::unavailable("the node is still starting")),
            Err(Rejection::UnknownKey(_)) => {
                let detail = "the JWT is not valid: no key of its issuer has signed it";
                Err(self.deny(None, origin, Problem::new(Code::Unauthenticated, detail)))
            }
            Err(Rejection::Unknown(detail) | Rejection::Wrong(detail)) => {
                Err(self.deny(None, origin, Problem::new(Code::Unauthenticated, detail)))
            }
        }
    }

    fn identify(&self, credentials: &Credentials<'_>) -> Result<Caller, Rejection> {
        let operator = |principal| {
            let name = self.state().tenants.get(DEFAULT_TENANT).expect("it cannot be deleted").name.clone();
            Ok(Caller::unlimited(DEFAULT_TENANT, name, principal))
        };
        let admin_token = self.settings.admin_token.as_deref();
        let caller = match (credentials.token, credentials.certificate) {
            // Without authentication a tenant's token still leads to its tenant, so that tenants can be tried out.
            (token, _) if admin_token.is_none() && !token.is_some_and(|token| token.starts_with(TOKEN_PREFIX)) => {
                return operator(Principal::Anonymous);
            }
            (Some(token), _) => {
                let hash = sha256(token);
                if self.is_admin_token(&hash) {
                    return operator(Principal::Admin).map(|admin| Caller { vouchers: Some([hash].into()), ..admin });
                }
                match token.strip_prefix(TOKEN_PREFIX) {
                    Some(rest) => self.identify_token(rest, &hash)?,
                    None if token.split('.').count() == 3 => self.identify_jwt(token, hash, credentials.tenant)?,
                    None => return Err(Rejection::Wrong(NOT_VALID.into())),
                }
            }
            (None, Some(certificate)) => self.identify_certificate(certificate)?,
            (None, None) => return Err(Rejection::Wrong("a bearer token is needed".into())),
        };
        if !self.presence.has_started() {
            return Err(Rejection::Starting);
        }
        self.standing(&caller).map_err(|problem| Rejection::Wrong(problem.detail))?;
        Ok(caller)
    }

    pub(super) fn is_admin_token(&self, hash: &[u8; 32]) -> bool {
        let at_start = || self.settings.admin_token.as_deref().map(AdminToken::new);
        self.admission.trust.borrow().admin_token.or_else(at_start).is_some_and(|wanted| is_same(hash, &wanted.0))
    }

    fn identify_token(&self, rest: &str, hash: &[u8; 32]) -> Result<Caller, Rejection> {
        let id = rest.split_once('_').and_then(|(id, _)| TokenId::parse(id));
        let id = id.ok_or_else(|| Rejection::Wrong(NOT_VALID.into()))?;
        let state = self.state();
        let token = state.tenants.token(id).ok_or_else(|| Rejection::Unknown(NOT_VALID.into()))?;
        match &token.proof {
            Proof::Secret(wanted) if is_same(hash, wanted) => Ok(self.holder_of(token, Principal::Token(id))),
            _ => Err(Rejection::Wrong(NOT_VALID.into())),
        }
    }

    fn identify_certificate(&self, certificate: &ClientCertificate) -> Result<Caller, Rejection> {
        let state = self.state();
        let token = certificate.names.iter().find_map(|name| state.tenants.token_for_certificate(name));
        let token = token.ok_or_else(|| {
            Rejection::Unknown(format!("no token stands for the client certificate's names, {:?}", certificate.names))
        })?;
        let expires_ms = Some(certificate.expires_ms.min(token.expires_ms.unwrap_or(u64::MAX)));
        Ok(Caller { expires_ms, ..self.holder_of(token, Principal::Certificate(token.id)) })
    }

    fn holder_of(&self, token: &Token, principal: Principal) -> Caller {
        let name = self.state().tenants.get(token.tenant).expect("tokens go with their tenant").name.clone();
        Caller {
            grants: Some(token.grants.clone()),
            monitor: token.monitor,
            expires_ms: token.expires_ms,
            ..Caller::unlimited(token.tenant, name, principal)
        }
    }
}
