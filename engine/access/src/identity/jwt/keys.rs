//! One issuer's public keys. The algorithm is tied to the key, and never taken on the token's word.

use std::collections::BTreeSet;
use std::fmt;
use std::sync::Arc;

use jsonwebtoken::errors::ErrorKind;
use jsonwebtoken::jwk::Jwk;
use jsonwebtoken::{Algorithm, AlgorithmFamily, DecodingKey, Header, Validation};
use serde::Deserialize;
use serde_json::Value;

use super::claims::Claims;
use super::{JwtSettings, Voucher};
use crate::identity::sha256;

const MOST_KEYS: usize = 64;
/// For a JWT without a `kid`, which any key might have signed.
const KEYS_TRIED: usize = 4;

#[derive(Debug)]
struct Key {
    id: Voucher,
    kid: Option<String>,
    algorithms: Vec<Algorithm>,
    key: DecodingKey,
}

#[derive(Debug)]
pub struct JwtKeys {
    pub(crate) settings: JwtSettings,
    /// `None` for keys from a file.
    pub(crate) fetch: Option<KeyFetch>,
    keys: Vec<Key>,
    /// Of each of the settings' rules.
    rules: Vec<Voucher>,
    /// Of every key and rule.
    pub(super) vouchers: BTreeSet<Voucher>,
}

/// How far the node has got in fetching an issuer's keys. Its tries are numbered as they start.
#[derive(Clone)]
pub struct KeyFetch {
    /// The last try that has ended.
    pub round: u64,
    pub succeeded: bool,
    /// Asks for another try, and gives the least number that it will have. It does not block.
    pub ask: Arc<dyn Fn() -> u64 + Send + Sync>,
}

impl fmt::Debug for KeyFetch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("KeyFetch").field("round", &self.round).field("succeeded", &self.succeeded).finish()
    }
}

impl Key {
    /// `None` for a key that is not for signatures, or of a kind that is not known.
    fn read(member: &Value, terms: &str) -> Result<Option<Key>, &'static str> {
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
        let id = sha256(&(["kty", "crv", "n", "e", "x", "y"].map(|name| member[name].to_string()).concat() + terms));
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
        // What a key or a rule means depends on these, so a change of them makes it another.
        let JwtSettings { name, issuer, audience, tenant_claim, leeway_ms, .. } = settings;
        let terms = format!("{:?}", (name, issuer, audience, tenant_claim, settings.grants_claim(), leeway_ms));
        let mut keys = Vec::new();
        for (index, member) in members.iter().enumerate() {
            keys.extend(Key::read(member, &terms).map_err(|cause| format!("keys[{index}] {cause}"))?);
        }
        if keys.is_empty() && !members.is_empty() {
            return Err("it has no RSA, P-256, P-384 or Ed25519 key for signatures".into());
        }
        let rules: Vec<_> = settings.rules.iter().map(|rule| sha256(&format!("{rule:?}{terms}"))).collect();
        let vouchers = keys.iter().map(|key| key.id).chain(rules.iter().copied()).collect();
        Ok(JwtKeys { settings: settings.clone(), fetch: None, keys, rules, vouchers })
    }

    /// Marks these as keys that can be fetched anew.
    pub fn fetched(self, fetch: KeyFetch) -> JwtKeys {
        JwtKeys { fetch: Some(fetch), ..self }
    }

    /// `None` if no key has signed it.
    pub(super) fn verify(&self, token: &str, header: &Header) -> Result<Option<Claims>, String> {
        let mut validation = Validation::new(header.alg);
        validation.validate_exp = false;
        validation.set_required_spec_claims(&["exp", "iss", "aud"]);
        validation.set_issuer(&[&self.settings.issuer]);
        validation.set_audience(&[&self.settings.audience]);
        let fits = |key: &&Key| key.algorithms.contains(&header.alg) && (header.kid.is_none() || key.kid == header.kid);
        for key in self.keys.iter().filter(fits).take(KEYS_TRIED) {
            match jsonwebtoken::decode::<Value>(token, &key.key, &validation).map_err(|error| error.into_kind()) {
                Ok(decoded) => return Claims::read(&decoded.claims, &self.settings, key.id, &self.rules).map(Some),
                Err(ErrorKind::InvalidSignature) => {}
                Err(ErrorKind::InvalidAudience) => return Err("its audience is not auth.jwt.audience".into()),
                Err(ErrorKind::MissingRequiredClaim(name)) => return Err(format!("it lacks the claim {name:?}")),
                Err(_) => return Err("it is malformed".into()),
            }
        }
        Ok(None)
    }
}
