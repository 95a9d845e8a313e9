//! Calls the HTTP API for the administrative commands, and turns each failure into one line.

use std::fmt;
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::{Context, bail, ensure};
use serde_json::Value;
use ureq::http::{Method, Request, Response, Uri};
use ureq::tls::{PemItem, RootCerts, TlsConfig};

use crate::connection::Connection;
use crate::output;

const CONNECT_LIMIT: Duration = Duration::from_secs(5);
/// How long one of several servers has to say that it is ready.
const PROBE_LIMIT: Duration = Duration::from_secs(2);
const REQUEST_LIMIT: Duration = Duration::from_secs(120);
/// How long a request that is safe to repeat waits for a node that answers 503, as during an election.
const UNAVAILABLE_LIMIT: Duration = Duration::from_secs(10);
/// The same for one step of a backup or a restore, where giving up wastes far more.
const TRANSFER_UNAVAILABLE_LIMIT: Duration = Duration::from_secs(30);
const RETRY_PAUSE: Duration = Duration::from_millis(250);
const REDIRECT_LIMIT: usize = 5;
/// The largest answer is a backup's snapshot.
const ANSWER_LIMIT_BYTES: u64 = weirline_backup::MAX_SNAPSHOT_BYTES as u64;

/// A request's media type and bytes.
type Body<'a> = Option<(&'static str, &'a [u8])>;

pub struct Admin {
    agent: ureq::Agent,
    connection: Connection,
    /// The server that is asked, until it fails.
    chosen: Mutex<Option<String>>,
}

/// A successful answer.
pub struct Answer {
    pub created: bool,
    /// The body as it came, which keeps the key order and numbers of any event in it.
    pub text: String,
}

impl Answer {
    pub fn json(&self) -> anyhow::Result<Value> {
        self.parse()
    }

    pub fn parse<'a, T: serde::Deserialize<'a>>(&'a self) -> anyhow::Result<T> {
        serde_json::from_str(&self.text).context("the answer is not what was expected; is that a Weirline node?")
    }
}

/// The server's refusal.
#[derive(Debug)]
pub struct Problem {
    pub status: u16,
    pub body: Value,
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Problem { status, body } = self;
        match (body["detail"].as_str(), body["code"].as_str()) {
            (Some(detail), Some(code)) => write!(f, "{} ({status} {code})", output::printable(detail))?,
            _ => write!(f, "the server answered {status} without a reason; is that a Weirline node?")?,
        }
        if *status == 401 { f.write_str("; give a valid token with --token or WEIRLINE_TOKEN") } else { Ok(()) }
    }
}

impl std::error::Error for Problem {}

/// The status of the server's refusal, if `error` is one.
pub fn status_of(error: &anyhow::Error) -> Option<u16> {
    error.downcast_ref::<Problem>().map(|problem| problem.status)
}

impl Admin {
    pub fn new(connection: &Connection) -> anyhow::Result<Admin> {
        let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
        let roots = connection.ca.as_deref().map_or(Ok(RootCerts::PlatformVerifier), read_authorities)?;
        let tls = TlsConfig::builder().client_cert(connection.identity()?.map(|identity| identity.for_https()));
        let config = ureq::Agent::config_builder()
            .tls_config(tls.unversioned_rustls_crypto_provider(provider).root_certs(roots).build())
            .timeout_connect(Some(CONNECT_LIMIT))
            .timeout_global(Some(REQUEST_LIMIT))
            .http_status_as_error(false)
            // Followed below instead, because the library would drop the token and refuse to resend a body.
            .max_redirects(0)
            // As in the SDK, whose QUIC needs the nodes in direct reach.
            .proxy(None);
        Ok(Admin { agent: config.build().into(), connection: connection.clone(), chosen: Mutex::default() })
    }

    /// The server to ask. Of several it is the first that is ready, or else the first that answers at all. They are
    /// tried beforehand, so that even a request which must not be repeated goes to one that works.
    pub fn server(&self) -> anyhow::Result<String> {
        let mut chosen = self.chosen.lock().expect("no holder panics");
        if let Some(server) = chosen.as_ref().or(self.connection.servers.first().filter(|_| !self.has_choice())) {
            return Ok(server.clone());
        }
        let (mut answering, mut failures) = (None, Vec::new());
        for server in &self.connection.servers {
            let url: Uri = format!("{server}/readyz").parse()?;
            match read(&url, self.agent.get(&url).config().timeout_global(Some(PROBE_LIMIT)).build().call()) {
                Ok(response) if response.status() == 200 => return Ok(chosen.insert(server.clone()).clone()),
                Ok(_) => answering = answering.or(Some(server.clone())),
                Err(error) => failures.push(error.to_string()),
            }
        }
        answering.with_context(|| failures.join("\n"))
    }

    fn has_choice(&self) -> bool {
        self.connection.servers.len() > 1
    }

    fn choose_again(&self) {
        self.chosen.lock().expect("no holder panics").take();
    }

    /// For a caller that needs other time limits, or the headers of an answer.
    pub fn agent(&self) -> &ureq::Agent {
        &self.agent
    }

    pub fn get(&self, path: &str) -> anyhow::Result<Answer> {
        self.call(Method::GET, path, None)
    }

    pub fn put(&self, path: &str, body: &Value) -> anyhow::Result<Answer> {
        self.call(Method::PUT, path, Some(body))
    }

    pub fn post(&self, path: &str, body: &Value) -> anyhow::Result<Answer> {
        self.call(Method::POST, path, Some(body))
    }

    /// One try, with a body that goes as it is, and no redirect.
    pub fn post_bytes(&self, path: &str, media_type: &str, body: &[u8], limit: Duration) -> anyhow::Result<Answer> {
        let url: Uri = format!("{}{path}", self.server()?).parse()?;
        let mut request = self.agent.post(&url).content_type(media_type);
        for (name, value) in self.connection.headers()? {
            request = request.header(name, value);
        }
        let response = read(&url, request.config().timeout_global(Some(limit)).build().send(body))?;
        let (status, text) = (response.status().as_u16(), String::from_utf8_lossy(response.body()).into_owned());
        ensure!(status == 200, Problem { status, body: serde_json::from_str(&text).unwrap_or_default() });
        Ok(Answer { created: false, text })
    }

    pub fn delete(&self, path: &str) -> anyhow::Result<Answer> {
        self.call(Method::DELETE, path, None)
    }

    /// Prints the answer itself under `--json`, and otherwise what `describe` makes of it.
    pub fn print(&self, answer: &Answer, describe: impl FnOnce(&Value) -> String) -> anyhow::Result<()> {
        let text = if answer.text.is_empty() { "{}" } else { answer.text.trim_end() };
        let json = if answer.text.is_empty() { Value::Null } else { answer.json()? };
        output::print(&if self.connection.json { text.to_owned() } else { describe(&json) })
    }

    /// A GET, or with a body a POST that is safe to repeat, of bytes that are not JSON.
    pub fn transfer(&self, path: &str, body: Option<&[u8]>) -> anyhow::Result<Vec<u8>> {
        let method = if body.is_some() { Method::POST } else { Method::GET };
        let body = body.map(|bytes| ("application/octet-stream", bytes));
        Ok(self.exchange(&method, path, body, TRANSFER_UNAVAILABLE_LIMIT)?.into_body())
    }

    fn call(&self, method: Method, path: &str, body: Option<&Value>) -> anyhow::Result<Answer> {
        let text = body.map(Value::to_string);
        let patience = if matches!(method, Method::GET | Method::PUT) { UNAVAILABLE_LIMIT } else { Duration::ZERO };
        let body = text.as_ref().map(|text| ("application/json", text.as_bytes()));
        let response = self.exchange(&method, path, body, patience)?;
        Ok(Answer { created: response.status() == 201, text: String::from_utf8_lossy(response.body()).into_owned() })
    }

    /// With `patience` the request is safe to repeat: for that long while the answer is 503, and at another server.
    fn exchange(
        &self,
        method: &Method,
        path: &str,
        body: Body,
        patience: Duration,
    ) -> anyhow::Result<Response<Vec<u8>>> {
        let (started, mut others) = (Instant::now(), self.connection.servers.len() - 1);
        loop {
            let sent = self.follow(method, format!("{}{path}", self.server()?).parse()?, body);
            if sent.as_ref().ok().is_none_or(|response| response.status() == 503) {
                self.choose_again();
            }
            if sent.is_err() && others > 0 && !patience.is_zero() {
                others -= 1;
                continue;
            }
            let response = sent?;
            match response.status().as_u16() {
                200..300 => return Ok(response),
                503 if started.elapsed() < patience => std::thread::sleep(RETRY_PAUSE),
                status => bail!(Problem { status, body: serde_json::from_slice(response.body()).unwrap_or_default() }),
            }
        }
    }

    fn follow(&self, method: &Method, mut url: Uri, body: Body) -> anyhow::Result<Response<Vec<u8>>> {
        for _ in 0..=REDIRECT_LIMIT {
            let response = self.send(method, &url, body)?;
            match response.headers().get("location").filter(|_| response.status() == 307) {
                Some(location) => url = redirected(&url, location.to_str()?)?,
                None => return Ok(response),
            }
        }
        bail!("the nodes redirected the request more than {REDIRECT_LIMIT} times; try again shortly")
    }

    fn send(&self, method: &Method, url: &Uri, body: Body) -> anyhow::Result<Response<Vec<u8>>> {
        let mut request = Request::builder().method(method).uri(url);
        for (name, value) in self.connection.headers()? {
            request = request.header(name, value);
        }
        let unusable = "the token or the tenant has a character that a header cannot carry";
        let sent = match body {
            Some((media_type, bytes)) => {
                self.agent.run(request.header("content-type", media_type).body(bytes).context(unusable)?)
            }
            None => self.agent.run(request.body(()).context(unusable)?),
        };
        read(url, sent)
    }
}

fn read(url: &Uri, sent: Result<Response<ureq::Body>, ureq::Error>) -> anyhow::Result<Response<Vec<u8>>> {
    let (head, mut body) = sent.map_err(|error| unreachable_node(url, error))?.into_parts();
    let bytes = body.with_config().limit(ANSWER_LIMIT_BYTES).read_to_vec();
    Ok(Response::from_parts(head, bytes.map_err(|error| unreachable_node(url, error))?))
}

fn origin(url: &Uri) -> String {
    format!("{}://{}", url.scheme_str().unwrap_or("http"), url.authority().map_or("", |authority| authority.as_str()))
}

fn unreachable_node(url: &Uri, error: ureq::Error) -> anyhow::Error {
    let cause = match error {
        ureq::Error::Io(error) if error.kind() == std::io::ErrorKind::ConnectionRefused => {
            "connection refused; start a node with `weirline serve`, or name one with --server".to_owned()
        }
        ureq::Error::Io(error) => error.to_string(),
        other => other.to_string(),
    };
    anyhow::anyhow!("cannot reach {}: {cause}", origin(url))
}

fn redirected(from: &Uri, location: &str) -> anyhow::Result<Uri> {
    let base = if location.starts_with('/') { origin(from) } else { String::new() };
    let to: Uri = format!("{base}{location}").parse().context("the server redirected to an invalid address")?;
    ensure!(
        from.scheme_str() != Some("https") || to.scheme_str() == Some("https"),
        "the server redirected from HTTPS to {location}, where the token would travel unencrypted"
    );
    Ok(to)
}

fn read_authorities(file: &Path) -> anyhow::Result<RootCerts> {
    let failed = || format!("cannot read --ca {}", file.display());
    let pem = std::fs::read(file).with_context(failed)?;
    let mut certificates = Vec::new();
    for item in ureq::tls::parse_pem(&pem) {
        if let PemItem::Certificate(certificate) = item.with_context(failed)? {
            certificates.push(certificate);
        }
    }
    ensure!(!certificates.is_empty(), "--ca {} holds no PEM certificate", file.display());
    Ok(RootCerts::new_with_certs(&certificates))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_redirect_may_change_the_node_but_not_leave_https() {
        let from = Uri::from_static("https://one:7680/v1/topics");
        assert_eq!(redirected(&from, "https://two:7680/a?b").unwrap(), "https://two:7680/a?b");
        assert_eq!(redirected(&from, "/a").unwrap(), "https://one:7680/a");
        assert!(redirected(&from, "http://two:7680/a").is_err());
    }
}
