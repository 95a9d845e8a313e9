//! JWTs, checked against a set of public keys. The claims name the tenant and the grants.
//!
//! The algorithm is tied to the key, never taken on the token's word, and times are checked by the engine's clock.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::path::PathBuf;
use std::rc::Rc;
use std::sync::Arc;

use jsonwebtoken::errors::ErrorKind;
use jsonwebtoken::jwk::Jwk;
use jsonwebtoken::{Algorithm, AlgorithmFamily, DecodingKey, Validation};
use serde::Deserialize;
use serde_json::Value;
use weirline_meta::Grant;

use super::Principal;
use super::context::Caller;
use super::identify::{Rejection, sha256};
use super::tokens::check_grants;
use crate::shard::Shard;

const MOST_KEYS: usize = 64;
/// For a JWT without a `kid`, which any key might have signed.
const KEYS_TRIED: usize = 4;
const SUBJECT_BYTES: usize = 255;
/// The JWTs that a core remembers as verified. At the limit it forgets them all.
const REMEMBERED: usize = 1024;

/// The `[auth.jwt]` table of a node's file.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct JwtSettings {
    /// A JSON Web Key Set. The node reads it; the engine is given its text.
    pub keys_file: PathBuf,
    pub issuer: String,
    pub audience: String,
    #[serde(default = "default_tenant_claim")]
    pub tenant_claim: String,
    #[serde(default = "default_grants_claim")]
    pub grants_claim: String,
    /// How far the issuer's clock may differ.
    #[serde(default = "default_leeway_ms")]
    pub leeway_ms: u64,
}

fn default_tenant_claim() -> String {
    "tenant".into()
}

fn default_grants_claim() -> String {
    "grants".into()
}

fn default_leeway_ms() -> u64 {
    30_000
}

/// The SHA-256 of a key's own members, so that a key that is replaced under its old `kid` is another key.
pub(super) type KeyId = [u8; 32];

#[derive(Debug)]
struct Key {
    id: KeyId,
    kid: Option<String>,
    algorithms: Vec<Algorithm>,
    key: DecodingKey,
}

#[derive(Debug)]
pub struct JwtKeys {
    settings: JwtSettings,
    keys: Vec<Key>,
}

/// What a verified JWT says.
struct Claims {
    key: KeyId,
    subject: Arc<str>,
    tenant: String,
    grants: Arc<[Grant]>,
    not_before_ms: u64,
    expires_ms: u64,
}

/// By the SHA-256 of the JWT, so that a signature is checked once and not on each request.
#[derive(Default)]
pub(super) struct Verified(RefCell<BTreeMap<[u8; 32], Rc<Claims>>>);

impl Key {
    /// `None` for a key that is not for signatures, or of a kind that is not known.
    fn read(member: &Value) -> Result<Option<Key>, &'static str> {
        if member["kty"] == "oct" || member.get("d").is_some() {
            return Err("is a secret key; give only public keys");
        }
        if member.get("use").is_some_and(|purpose| purpose != "sig") {
            return Ok(None);
        }
        let mut algorithms = match (member["kty"].as_str(), member["crv"].as_str()) {
            (Some("RSA"), _) => AlgorithmFamily::Rsa.algorithms().to_vec(),
            (Some("EC"), Some("P-256")) => vec![Algorithm::ES256],
            (Some("EC"), Some("P-384")) => vec![Algorithm::ES384],
            (Some("OKP"), Some("Ed25519")) => vec![Algorithm::EdDSA],
            _ => return Ok(None),
        };
        if let Some(named) = member["alg"].as_str() {
            algorithms.retain(|&algorithm| named.parse::<Algorithm>().is_ok_and(|named| named == algorithm));
        }
        if algorithms.is_empty() {
            return Ok(None);
        }
        let key =
            Jwk::deserialize(member).ok().and_then(|jwk| DecodingKey::from_jwk(&jwk).ok()).ok_or("is malformed")?;
        let id = sha256(&["kty", "crv", "n", "e", "x", "y"].map(|name| member[name].to_string()).concat());
        Ok(Some(Key { id, kid: member["kid"].as_str().map(str::to_owned), algorithms, key }))
    }
}

impl JwtKeys {
    /// Reads a JSON Web Key Set. An empty one is taken, and admits nobody. The error quotes nothing of `text`.
    pub fn parse(settings: &JwtSettings, text: &str) -> Result<JwtKeys, String> {
        let set: Value = serde_json::from_str(text).map_err(|error| format!("it is not JSON: {error}"))?;
        let members = set["keys"].as_array().ok_or(r#"it is not a JSON Web Key Set, {"keys": [...]}"#)?;
        if members.len() > MOST_KEYS {
            return Err(format!("it has over {MOST_KEYS} keys"));
        }
        let mut keys = Vec::new();
        for (index, member) in members.iter().enumerate() {
            keys.extend(Key::read(member).map_err(|cause| format!("keys[{index}] {cause}"))?);
        }
        if keys.is_empty() && !members.is_empty() {
            return Err("it has no RSA, P-256, P-384 or Ed25519 key for signatures".into());
        }
        Ok(JwtKeys { settings: settings.clone(), keys })
    }

    pub(super) fn has(&self, id: &KeyId) -> bool {
        self.keys.iter().any(|key| key.id == *id)
    }

    fn verify(&self, token: &str) -> Result<Claims, String> {
        let header = jsonwebtoken::decode_header(token).map_err(|_| "it is malformed, or unsigned")?;
        let mut validation = Validation::new(header.alg);
        validation.validate_exp = false;
        validation.set_required_spec_claims(&["exp", "iss", "aud"]);
        validation.set_issuer(&[&self.settings.issuer]);
        validation.set_audience(&[&self.settings.audience]);
        let fits = |key: &&Key| key.algorithms.contains(&header.alg) && (header.kid.is_none() || key.kid == header.kid);
        for key in self.keys.iter().filter(fits).take(KEYS_TRIED) {
            match jsonwebtoken::decode::<Value>(token, &key.key, &validation).map_err(|error| error.into_kind()) {
                Ok(decoded) => return self.read_claims(key.id, &decoded.claims),
                Err(ErrorKind::InvalidSignature) => {}
                Err(ErrorKind::InvalidIssuer) => return Err("its issuer is not auth.jwt.issuer".into()),
                Err(ErrorKind::InvalidAudience) => return Err("its audience is not auth.jwt.audience".into()),
                Err(ErrorKind::MissingRequiredClaim(name)) => return Err(format!("it lacks the claim {name:?}")),
                Err(_) => return Err("it is malformed".into()),
            }
        }
        Err("no key of auth.jwt.keys_file has signed it".into())
    }

    fn read_claims(&self, key: KeyId, claims: &Value) -> Result<Claims, String> {
        let JwtSettings { tenant_claim, grants_claim, leeway_ms, .. } = &self.settings;
        let text = |name: &str| {
            let text = claims[name].as_str().filter(|text| (1..=SUBJECT_BYTES).contains(&text.len()));
            text.ok_or_else(|| format!("its claim {name:?} must be a text of 1 to {SUBJECT_BYTES} bytes"))
        };
        let time_ms = |name: &str| match claims.get(name).map(Value::as_f64) {
            None => Ok(0),
            Some(Some(seconds)) => Ok((seconds * 1000.0) as u64),
            Some(None) => Err(format!("its claim {name:?} must be a number")),
        };
        let grants = claims.get(grants_claim).map(Vec::<Grant>::deserialize).transpose();
        let grants = grants.map_err(|_| format!("its claim {grants_claim:?} is not a list of grants"))?;
        let grants = grants.unwrap_or_default();
        check_grants(&grants)?;
        Ok(Claims {
            key,
            subject: text("sub")?.into(),
            tenant: text(tenant_claim)?.to_owned(),
            grants: grants.into(),
            not_before_ms: time_ms("nbf")?.saturating_sub(*leeway_ms),
            expires_ms: time_ms("exp")?.saturating_add(*leeway_ms),
        })
    }
}

impl Shard {
    /// Its expiry is checked with that of every other credential.
    pub(super) fn identify_jwt(&self, token: &str, hash: [u8; 32]) -> Result<Caller, Rejection> {
        let wrong = |cause: &str| Rejection::Wrong(format!("the JWT is not valid: {cause}"));
        let keys = self.admission.trust.borrow().jwt_keys.clone();
        let keys = keys.ok_or_else(|| wrong("this node has no [auth.jwt] table"))?;
        let mut verified = self.admission.verified.0.borrow_mut();
        let claims = match verified.get(&hash).filter(|claims| keys.has(&claims.key)) {
            Some(claims) => claims.clone(),
            None => {
                let claims = Rc::new(keys.verify(token).map_err(|cause| wrong(&cause))?);
                if verified.len() >= REMEMBERED {
                    verified.clear();
                }
                verified.insert(hash, claims.clone());
                claims
            }
        };
        if self.runtime.wall_ms() < claims.not_before_ms {
            return Err(wrong("its time has not come (nbf)"));
        }
        let state = self.state();
        let unknown = || Rejection::Unknown(format!("the JWT is not valid: there is no tenant {:?}", claims.tenant));
        let tenant = state.tenants.named(&claims.tenant).ok_or_else(unknown)?;
        Ok(Caller {
            grants: Some(claims.grants.clone()),
            expires_ms: Some(claims.expires_ms),
            signed_by: Some(claims.key),
            ..Caller::unlimited(tenant.id, tenant.name.clone(), Principal::Jwt(claims.subject.clone()))
        })
    }
}
