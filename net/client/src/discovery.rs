//! `GET /v1/cluster`: the members' QUIC addresses and certificate pins.

use std::time::Duration;

use serde::Deserialize;
use weirline_record::NodeId;
use weirline_wire::{Code, Failure};

use crate::Error;
use crate::transport::Transport;

const REQUEST_LIMIT: Duration = Duration::from_secs(5);
const BODY_LIMIT_BYTES: u64 = 4 * 1024 * 1024;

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
    token: Option<String>,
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
    pub fn new(transport: &Transport, token: Option<String>) -> Discovery {
        let config = ureq::Agent::config_builder()
            .tls_config(transport.https())
            .timeout_global(Some(REQUEST_LIMIT))
            .http_status_as_error(false)
            .max_redirects(0)
            .max_idle_connections(0)
            // QUIC cannot use a proxy, so the nodes must be in direct reach anyway.
            .proxy(None);
        Discovery { agent: config.build().into(), token }
    }

    pub async fn members(&self, server: String) -> Result<Vec<Member>, Error> {
        let this = self.clone();
        on_thread(move || this.fetch(&server)).await?
    }

    pub fn authorized<B>(&self, request: ureq::RequestBuilder<B>) -> ureq::RequestBuilder<B> {
        match &self.token {
            Some(token) => request.header("authorization", format!("Bearer {token}")),
            None => request,
        }
    }

    fn fetch(&self, server: &str) -> Result<Vec<Member>, Error> {
        let failed = |error| match error {
            ureq::Error::BadUri(_) | ureq::Error::Http(_) => {
                Error::Options(format!("cannot make a request from the server address {server:?} and token: {error}"))
            }
            _ => Error::Unreachable(format!("cannot reach {server}: {error}")),
        };
        let request = self.authorized(self.agent.get(format!("{server}/v1/cluster")));
        let mut response = request.call().map_err(failed)?;
        let body = response.body_mut().with_config().limit(BODY_LIMIT_BYTES).read_to_vec().map_err(failed)?;
        let foreign = |what: String| Error::Protocol(format!("{server}/v1/cluster {what}; is that a Weirline node?"));
        let code = match response.status().as_u16() {
            200 => {
                let listing = serde_json::from_slice::<Listing>(&body);
                let nodes = listing.map_err(|error| foreign(format!("is no list of nodes ({error})")))?.nodes;
                if !nodes.is_empty() {
                    return Ok(nodes);
                }
                Code::Unavailable
            }
            401 => Code::Unauthenticated,
            403 => Code::Forbidden,
            429 => Code::QuotaExceeded,
            500.. => Code::Unavailable,
            status => return Err(foreign(format!("answers {status}"))),
        };
        let problem = serde_json::from_slice::<serde_json::Value>(&body).unwrap_or_default();
        let detail = problem["detail"].as_str().unwrap_or("it lists no nodes");
        Err(Error::Server(Failure::new(code, format!("{server}: {detail}"))))
    }
}
