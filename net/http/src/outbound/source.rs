//! Asking a link's source for its nodes. The answer's pins are what QUIC then trusts.

use std::rc::Rc;

use bytes::Bytes;
use futures_util::TryStreamExt;
use http::header::{AUTHORIZATION, HOST};
use http::{Request, StatusCode};
use serde::Deserialize;
use url::{Position, Url};
use weirline_services::links::{Endpoint, Remote};
use weirline_webhooks::Dialer;

use super::Authorities;
use super::dial::{SYSTEM_RESOLVER, SinkDialer, Trust};

const LISTING_BYTES: usize = 1 << 20;

#[derive(Deserialize)]
struct Listing {
    nodes: Vec<Node>,
}

#[derive(Deserialize)]
struct Node {
    quic: String,
    certificate_sha256: String,
    live: bool,
}

#[derive(Deserialize)]
struct Refusal {
    code: String,
    detail: String,
}

/// The first core of each live node of the cluster at `server`. Nothing is repeated of an answer that is no node's.
pub async fn list_source(remote: &Remote, server: &str, allow_private: bool) -> Result<Vec<Endpoint>, String> {
    let url = Url::parse(server).map_err(|error| error.to_string())?;
    let authorities = remote.ca.as_deref().map(Authorities::from_pem).transpose();
    let authorities =
        authorities.map_err(|cause| format!("the link's ca cannot be used: {cause}"))?.unwrap_or_default();
    let dialer =
        SinkDialer::new(&url, &Rc::new(Trust::new(authorities.0)), allow_private, SYSTEM_RESOLVER).of("source");
    let mut request = Request::get("/v1/cluster").header(HOST, &url[Position::BeforeHost..Position::AfterPort]);
    if let Some(token) = &remote.token {
        request = request.header(AUTHORIZATION, format!("Bearer {token}"));
    }
    let request = request.body(Bytes::new()).map_err(|_| "its address and the token make no request")?;
    let mut connection = dialer.connect().await?;
    let (head, mut parts) = connection.send(request).await?.into_parts();
    let mut body = Vec::new();
    while body.len() <= LISTING_BYTES
        && let Some(part) = parts.try_next().await?
    {
        body.extend_from_slice(&part);
    }
    match (head.status, serde_json::from_slice(&body), serde_json::from_slice(&body)) {
        (StatusCode::OK, Ok(Listing { nodes }), _) => {
            let live = nodes.into_iter().filter(|node| node.live);
            Ok(live.map(|node| Endpoint { address: node.quic, pin: node.certificate_sha256 }).collect())
        }
        (_, _, Ok(Refusal { code, detail })) => Err(format!("it refuses: {detail} ({code})")),
        (status, ..) => Err(format!("it answers {} to GET /v1/cluster; is that a Weirline node?", status.as_u16())),
    }
}
