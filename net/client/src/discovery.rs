//! What the SDK asks over HTTP: above all `GET /v1/cluster`, the members' QUIC addresses and certificate pins.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use serde::Deserialize;
use serde::de::DeserializeOwned;
use weirline_record::NodeId;
use weirline_wire::{ClientFrame, Code, Failure};

use crate::Error;
use crate::token::Token;
use crate::transport::Transport;

const REQUEST_LIMIT: Duration = Duration::from_secs(5);
/// More than the largest task.
const BODY_LIMIT_BYTES: u64 = 32 * 1024 * 1024;

/// A node of the cluster.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[non_exhaustive]
pub struct Member {
    pub id: NodeId,
    pub http: String,
    /// `host:port` of core 0.
    pub quic: String,
    #[serde(default)]
    pub certificate_sha256: Option<String>,
}

#[derive(Deserialize)]
struct Listing {
    nodes: Vec<Member>,
}

#[derive(Clone)]
pub(crate) struct Discovery {
    pub agent: ureq::Agent,
    token: Arc<Token>,
    tenant: Option<String>,
}

/// The scheme for a bare `host:port`. Off loopback a node has TLS, and a token must not go out in plain text to learn that.
pub fn default_scheme(address: &str) -> &'static str {
    let authority = address.trim().split('/').next().unwrap_or_default().parse::<ureq::http::uri::Authority>();
    let is_loopback = |host: &str| {
        let ip = host.trim_matches(['[', ']']).parse::<IpAddr>();
        host.eq_ignore_ascii_case("localhost") || ip.is_ok_and(|ip| ip.to_canonical().is_loopback())
    };
    if authority.is_ok_and(|authority| is_loopback(authority.host())) { "http" } else { "https" }
}

/// `server` as a URL without a closing slash; `scheme` is used if it names none.
pub(crate) fn base_url(server: &str, scheme: &str) -> String {
    let server = server.trim().trim_end_matches('/');
    if server.contains("://") { server.to_owned() } else { format!("{scheme}://{server}") }
}

/// A thread of its own, because a runtime that shuts down would wait for a blocking task on a silent server.
pub(crate) async fn on_thread<T: Send + 'static>(call: impl FnOnce() -> T + Send + 'static) -> Result<T, Error> {
    let (answer, answered) = tokio::sync::oneshot::channel();
    std::thread::Builder::new()
        .name("weirline-http".to_owned())
        .spawn(move || drop(answer.send(call())))
        .map_err(|error| Error::Unreachable(format!("cannot start a thread: {error}")))?;
    answered.await.map_err(|_| Error::Closed)
}

impl Discovery {
    pub fn new(transport: &Transport, token: Token, tenant: Option<String>) -> Discovery {
        let config = ureq::Agent::config_builder()
            .tls_config(transport.https())
            .timeout_global(Some(REQUEST_LIMIT))
            .http_status_as_error(false)
            .max_redirects(0)
            .max_idle_connections(0)
            // QUIC cannot use a proxy, so the nodes must be in direct reach anyway.
            .proxy(None);
        Discovery { agent: config.build().into(), token: Arc::new(token), tenant }
    }

    /// Says over QUIC who is asking, as [`Discovery::authorized`] does over HTTP.
    pub fn hello(&self) -> ClientFrame {
        ClientFrame::Hello { token: self.token.current(), tenant: self.tenant.clone() }
    }

    pub async fn members(&self, server: String) -> Result<Vec<Member>, Error> {
        match self.get::<Listing>(server.clone(), "/v1/cluster").await?.nodes {
            nodes if nodes.is_empty() => {
                Err(Error::Server(Failure::new(Code::Unavailable, format!("{server}: it lists no nodes"))))
            }
            nodes => Ok(nodes),
        }
    }

    pub fn authorized<B>(&self, request: ureq::RequestBuilder<B>) -> ureq::RequestBuilder<B> {
        let request = self.tenant.iter().fold(request, |request, tenant| request.header("weirline-tenant", tenant));
        match self.token.current() {
            Some(token) => request.header("authorization", format!("Bearer {token}")),
            None => request,
        }
    }

    pub async fn get<T: DeserializeOwned>(&self, server: String, path: &str) -> Result<T, Error> {
        let (this, asked) = (self.clone(), (server.clone(), path.to_owned()));
        let (status, body) = on_thread(move || this.fetch(&asked.0, &asked.1)).await??;
        let foreign = |what: String| Error::Protocol(format!("{server}{path} {what}; is that a Weirline node?"));
        if status == 200 {
            return serde_json::from_slice(&body).map_err(|error| foreign(format!("is not as expected ({error})")));
        }
        let problem = serde_json::from_slice::<serde_json::Value>(&body).unwrap_or_default();
        let code = match status {
            400 if problem["code"].is_string() => Code::InvalidRequest,
            401 => Code::Unauthenticated,
            403 => Code::Forbidden,
            404 if problem["code"] == "not_found" => Code::NotFound,
            429 => Code::QuotaExceeded,
            500.. => Code::Unavailable,
            _ => return Err(foreign(format!("answers {status}"))),
        };
        let detail = problem["detail"].as_str().unwrap_or("it gives no cause");
        Err(Error::Server(Failure::new(code, format!("{server}: {detail}"))))
    }

    fn fetch(&self, server: &str, path: &str) -> Result<(u16, Vec<u8>), Error> {
        let failed = |error| match error {
            ureq::Error::BadUri(_) | ureq::Error::Http(_) => {
                Error::Options(format!("cannot make a request from the server address {server:?} and token: {error}"))
            }
            _ => Error::Unreachable(format!("cannot reach {server}: {error}")),
        };
        let request = self.authorized(self.agent.get(format!("{server}{path}")));
        let mut response = request.call().map_err(failed)?;
        let body = response.body_mut().with_config().limit(BODY_LIMIT_BYTES).read_to_vec().map_err(failed)?;
        Ok((response.status().as_u16(), body))
    }
}
