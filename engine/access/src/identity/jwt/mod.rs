//! JWTs: `keys` checks the signature, and `claims` finds the tenant and the grants by the issuer's `settings`.
//!
//! A caller stands for as long as its key and the rules that it met are all in force. Times are checked by the
//! engine's clock.

mod claims;
mod keys;
mod settings;

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;

use serde_json::Value;
use weirline_core::Core;

use self::claims::Claims;
pub use self::keys::{JwtKeys, KeyFetch};
pub use self::settings::{JwtRule, JwtSettings};
use super::Rejection;
use crate::Principal;
use crate::context::{Caller, Voucher};

/// The JWTs that a core remembers as verified. At the limit it forgets them all.
const REMEMBERED: usize = 1024;

/// By the SHA-256 of the JWT, so that a signature is checked once and not on each request.
#[derive(Default)]
pub(super) struct Verified(RefCell<BTreeMap<[u8; 32], Rc<Claims>>>);

impl Verified {
    /// Called before `new` takes the place of `old`.
    pub(super) fn forget_if_changed(&self, old: Issuers<'_>, new: Issuers<'_>) {
        if !old.0.iter().map(|keys| &keys.vouchers).eq(new.0.iter().map(|keys| &keys.vouchers)) {
            self.0.borrow_mut().clear();
        }
    }

    /// Its expiry is checked with that of every other credential.
    pub(super) fn identify(
        &self,
        core: &Core,
        issuers: Issuers<'_>,
        token: &str,
        hash: [u8; 32],
        tenant: Option<&str>,
    ) -> Result<Caller, Rejection> {
        let mut verified = self.0.borrow_mut();
        let claims = match verified.get(&hash) {
            Some(claims) => claims.clone(),
            None => {
                let claims = Rc::new(issuers.verify(token)?);
                if verified.len() >= REMEMBERED {
                    verified.clear();
                }
                verified.insert(hash, claims.clone());
                claims
            }
        };
        if core.runtime.wall_ms() < claims.not_before_ms {
            return Err(wrong("its time has not come (nbf)"));
        }
        let holdings = &claims.holdings;
        let only = || holdings.first_key_value().filter(|_| holdings.len() == 1);
        let (name, holding) = tenant.and_then(|name| holdings.get_key_value(name)).or_else(only).ok_or_else(|| {
            let names = holdings.keys();
            Rejection::Wrong(format!(
                "the JWT has several tenants, {names:?}; name one with --tenant or Weirline-Tenant"
            ))
        })?;
        let state = core.view.state();
        let unknown = || Rejection::Unknown(format!("the JWT is not valid: there is no tenant {name:?}"));
        let tenant = state.tenants.named(name).ok_or_else(unknown)?;
        Ok(Caller {
            grants: Some(holding.grants.clone()),
            monitor: holding.monitor,
            expires_ms: Some(claims.expires_ms),
            vouchers: Some(holding.vouchers.clone()),
            ..Caller::unlimited(tenant.id, tenant.name.clone(), Principal::Jwt(claims.subject.clone()))
        })
    }
}

/// The keys of the issuers that a node trusts.
#[derive(Clone, Copy)]
pub(super) struct Issuers<'a>(pub &'a [Arc<JwtKeys>]);

impl<'a> Issuers<'a> {
    pub(super) fn vouch_for(self, vouchers: &[Voucher]) -> bool {
        self.0.iter().any(|keys| vouchers.iter().all(|voucher| keys.vouchers.contains(voucher)))
    }

    pub(super) fn named(self, issuer: &str) -> Option<&'a Arc<JwtKeys>> {
        self.0.iter().find(|keys| keys.settings.issuer == issuer)
    }

    fn verify(self, token: &str) -> Result<Claims, Rejection> {
        if self.0.is_empty() {
            return Err(wrong("this node has no [auth.jwt] table"));
        }
        let malformed = |_| wrong("it is malformed, or unsigned");
        // This only chooses the keys. Nothing in it is believed before one of them has verified it.
        let unverified = jsonwebtoken::dangerous::insecure_decode::<Value>(token).map_err(malformed)?;
        let issuer = unverified.claims["iss"].as_str().ok_or_else(|| wrong("it lacks the claim \"iss\""))?;
        let keys = self.named(issuer).ok_or_else(|| wrong("its issuer is not auth.jwt.issuer"))?;
        match keys.verify(token, &unverified.header).map_err(|cause| wrong(&cause))? {
            Some(claims) => Ok(claims),
            None if keys.fetch.is_some() => Err(Rejection::UnknownKey(keys.clone())),
            None => Err(wrong("no key of auth.jwt.keys_file has signed it")),
        }
    }
}

fn wrong(cause: &str) -> Rejection {
    Rejection::Wrong(format!("the JWT is not valid: {cause}"))
}
