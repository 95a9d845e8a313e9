//! The HTTP/1.1 client that carries webhooks, and finds the nodes of a link's source.

mod dial;
mod source;

use std::error::Error;
use std::rc::Rc;

use bytes::Bytes;
use futures_util::future::LocalBoxFuture;
use futures_util::{FutureExt, StreamExt, TryStreamExt};
use http::{Request, Response};
use http_body_util::{BodyExt, Full};
use hyper::client::conn::http1::{Builder, SendRequest};
use rustls::RootCertStore;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use url::Url;
use weirline_io::{Shutdown, spawn};
use weirline_webhooks::{ANSWER_BYTES, Body, Connection, Dialer, HttpClient};

use self::dial::{SYSTEM_RESOLVER, SinkDialer, Trust};
pub use self::source::list_source;

/// Authorities that sinks' certificates may chain to, beside the system's.
#[derive(Clone, Debug, Default)]
pub struct Authorities(Vec<CertificateDer<'static>>);

impl Authorities {
    pub fn from_pem(pem: &str) -> Result<Authorities, String> {
        let mut authorities = Vec::new();
        for certificate in CertificateDer::pem_slice_iter(pem.as_bytes()) {
            let certificate = certificate.map_err(|error| format!("it is not PEM: {error}"))?;
            let usable = RootCertStore::empty().add(certificate.clone());
            usable.map_err(|error| format!("it holds a certificate that cannot be used: {error}"))?;
            authorities.push(certificate);
        }
        if authorities.is_empty() { Err("it holds no PEM certificate".into()) } else { Ok(Authorities(authorities)) }
    }
}

/// One core's.
pub struct WebhookClient(Rc<Trust>);

impl WebhookClient {
    pub fn new(authorities: Authorities) -> WebhookClient {
        WebhookClient(Rc::new(Trust::new(authorities.0)))
    }
}

impl HttpClient for WebhookClient {
    fn dialer(&self, url: &Url, allow_private: bool) -> Box<dyn Dialer> {
        Box::new(SinkDialer::new(url, &self.0, allow_private, SYSTEM_RESOLVER))
    }
}

impl Dialer for SinkDialer {
    fn connect(&self) -> LocalBoxFuture<'_, Result<Box<dyn Connection>, String>> {
        Box::pin(async {
            let stream = self.open().await?;
            let (requests, driver) =
                Builder::new().max_buf_size(ANSWER_BYTES).handshake(stream).await.map_err(cause)?;
            let connection = SinkConnection { requests, closed: Shutdown::new() };
            let closed = connection.closed.clone();
            // Its errors reach the request that they concern.
            spawn(async move { drop(closed.until(driver).await) });
            Ok(Box::new(connection) as Box<dyn Connection>)
        })
    }
}

struct SinkConnection {
    requests: SendRequest<Full<Bytes>>,
    closed: Shutdown,
}

impl Drop for SinkConnection {
    fn drop(&mut self) {
        self.closed.trigger();
    }
}

impl Connection for SinkConnection {
    fn send(&mut self, request: Request<Bytes>) -> LocalBoxFuture<'_, Result<Response<Body>, String>> {
        async move {
            self.requests.ready().await.map_err(cause)?;
            let answer = self.requests.send_request(request.map(Full::new)).await.map_err(cause)?;
            Ok(answer.map(|body| body.into_data_stream().map_err(cause).boxed_local()))
        }
        .boxed_local()
    }
}

fn cause(error: hyper::Error) -> String {
    error.source().unwrap_or(&error).to_string()
}
