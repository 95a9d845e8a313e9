//! Fetches an issuer's key set, from where its OpenID Connect discovery document says.
//!
//! Whoever can alter either answer can make JWTs. So both come over HTTPS or loopback, and no redirect is followed.

use std::net::IpAddr;
use std::time::Duration;

use serde::Deserialize;
use ureq::http::Uri;
use weirline_broker::{JwtKeys, JwtSettings};

use crate::NodeError;
use crate::config::read_text;
use crate::tls::outbound;

const WELL_KNOWN: &str = "/.well-known/openid-configuration";
const REQUEST_LIMIT: Duration = Duration::from_secs(5);
const ANSWER_BYTES: u64 = 1 << 20;
const TOKEN_FILE: &str = "auth.jwt.token_file";

pub(super) struct Discovery {
    settings: Box<JwtSettings>,
    agent: ureq::Agent,
    /// That of the key set if the settings give it, and otherwise that of the discovery document.
    first: Uri,
    insecure: bool,
}

#[derive(Deserialize)]
struct Document {
    issuer: String,
    jwks_uri: String,
}

fn is_loopback(url: &Uri) -> bool {
    let host = url.host().unwrap_or_default().trim_matches(['[', ']']);
    host.eq_ignore_ascii_case("localhost") || host.parse::<IpAddr>().is_ok_and(|ip| ip.to_canonical().is_loopback())
}

/// `text` as a URL, if it is one of HTTPS, or one of HTTP that `may_be_plain`.
fn checked(text: &str, may_be_plain: impl Fn(&Uri) -> bool) -> Option<Uri> {
    let url: Uri = text.parse().ok()?;
    (url.scheme_str() == Some("https") || url.scheme_str() == Some("http") && may_be_plain(&url)).then_some(url)
}

impl Discovery {
    pub(super) fn new(settings: &JwtSettings, insecure: bool) -> Result<Discovery, NodeError> {
        let (setting, first) = match &settings.keys_url {
            Some(url) => ("keys_url", url.clone()),
            None => ("issuer", format!("{}{WELL_KNOWN}", settings.issuer.trim_end_matches('/'))),
        };
        let first = checked(&first, |url| insecure || is_loopback(url)).ok_or_else(|| {
            NodeError::Settings(format!(
                "auth.jwt.{setting} must be an https URL for the keys to be fetched, or an http one on loopback or with \
                 --insecure. Otherwise give the keys in auth.jwt.keys_file"
            ))
        })?;
        settings.token_file.iter().try_for_each(|path| read_text(TOKEN_FILE, path).map(drop))?;
        let tls = outbound::trusting("auth.jwt.ca_file", settings.ca_file.as_deref())?;
        let config = ureq::Agent::config_builder().tls_config(tls).timeout_global(Some(REQUEST_LIMIT));
        let config = config.http_status_as_error(false).max_redirects(0).max_idle_connections(0);
        // An outside issuer may be in reach only through the environment's proxy, which cannot see into TLS.
        let is_direct = is_loopback(&first) || first.scheme_str() == Some("http");
        let agent = if is_direct { config.proxy(None) } else { config }.build().into();
        Ok(Discovery { settings: Box::new(settings.clone()), agent, first, insecure })
    }

    /// The text of a key set that can be used.
    pub(super) fn fetch_keys(&self) -> Result<String, String> {
        let url = if self.settings.keys_url.is_some() { self.first.clone() } else { self.discover()? };
        let text = self.get(&url)?;
        JwtKeys::parse(&self.settings, &text).map_err(|cause| format!("{url}: {cause}"))?;
        Ok(text)
    }

    fn discover(&self) -> Result<Uri, String> {
        let Discovery { settings, first, insecure, .. } = self;
        let Document { issuer, jwks_uri } = serde_json::from_str(&self.get(first)?)
            .map_err(|error| format!("{first} is no discovery document: {error}"))?;
        if issuer != settings.issuer {
            return Err(format!("{first} is of the issuer {issuer:.200}, which is not auth.jwt.issuer"));
        }
        let may_be_plain = |url: &Uri| first.scheme_str() == Some("http") && (*insecure || is_loopback(url));
        checked(&jwks_uri, may_be_plain).ok_or_else(|| format!("{first} gives a jwks_uri that is no https URL"))
    }

    fn get(&self, url: &Uri) -> Result<String, String> {
        let mut request = self.agent.get(url);
        // Kubernetes replaces the token in its file every hour.
        if let Some(path) = &self.settings.token_file {
            let token = read_text(TOKEN_FILE, path).map_err(|error| error.to_string())?;
            request = request.header("authorization", format!("Bearer {}", token.trim()));
        }
        let failed = |error: ureq::Error| format!("{url}: {error}");
        let mut answer = request.call().map_err(failed)?;
        if answer.status() != 200 {
            return Err(format!("{url} answered {}", answer.status()));
        }
        answer.body_mut().with_config().limit(ANSWER_BYTES).read_to_string().map_err(failed)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn plain_http_is_for_loopback_or_insecure_alone() {
        let is_taken = |issuer: &str, insecure| {
            Discovery::new(&JwtSettings { issuer: issuer.into(), ..JwtSettings::default() }, insecure).is_ok()
        };
        for issuer in ["https://issuer.test/", "http://localhost:8080/realm", "http://127.0.0.9", "http://[::1]:1"] {
            assert!(is_taken(issuer, false), "{issuer}");
        }
        for issuer in ["http://issuer.test", "http://localhost.issuer.test", "http://127.0.0.1@issuer.test"] {
            assert_eq!([is_taken(issuer, false), is_taken(issuer, true)], [false, true], "{issuer}");
        }
    }
}
