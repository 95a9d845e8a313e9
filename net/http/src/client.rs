//! Who is at the other end of a connection, and how each of their requests is admitted.
//!
//! A connection is a [`Stranger`]'s until a request on it has been admitted.

use std::borrow::Cow;
use std::cell::RefCell;
use std::net::SocketAddr;
use std::rc::Rc;

use futures_util::lock::Mutex;
use http::HeaderMap;
use http::header::AUTHORIZATION;
use http::request::Parts;
use weirline_broker::{Broker, ClientCertificate, Code, Connected, Context, Credentials, Problem};
use weirline_io::{Stranger, Stream};

pub(crate) const TENANT_HEADER: &str = "Weirline-Tenant";

pub(crate) struct Client {
    address: SocketAddr,
    certificate: Option<ClientCertificate>,
    stranger: RefCell<Option<Stranger>>,
    /// A connection counts for the tenant that used it last: a proxy may carry several.
    /// Requests that begin together take turns at it, so that the connection is counted once.
    connected: Mutex<Option<Connected>>,
}

impl Client {
    pub(crate) fn new(stream: &Stream, address: SocketAddr, stranger: Option<Stranger>) -> Rc<Client> {
        let certificate =
            stream.peer_certificates().and_then(|chain| ClientCertificate::verified_by_tls(chain.first()?));
        Rc::new(Client { address, certificate, stranger: RefCell::new(stranger), connected: Mutex::default() })
    }

    pub(crate) fn is_stranger(&self) -> bool {
        self.stranger.borrow().is_some()
    }

    pub(crate) async fn admit(
        &self,
        broker: &Broker,
        head: &Parts,
        operation: &'static str,
    ) -> Result<Context, Problem> {
        let (headers, tenant) = (&head.headers, named_tenant(&head.headers)?);
        let credentials = Credentials {
            token: bearer_token(headers),
            // A browser shows its certificate for any page that asks it to, as it would a cookie.
            certificate: self.certificate.as_ref().filter(|_| !crate::origin::is_foreign(headers)),
            tenant: tenant.as_deref(),
            traceparent: headers.get("traceparent").and_then(|value| value.to_str().ok()),
            address: Some(self.address),
            operation,
        };
        let mut context = broker.access().admit_when_known(credentials).await?;
        if let Some(tenant) = tenant {
            context = broker.access().enter_tenant(context, &tenant, Some(head.uri.path())).await?;
        }
        let mut connected = self.connected.lock().await;
        if !connected.as_ref().is_some_and(|connected| connected.is_for(&context)) {
            *connected = broker.access().quotas.connect(&context).await?;
        }
        self.stranger.take();
        Ok(context)
    }
}

/// The engine checks the name. An empty header names none.
fn named_tenant(headers: &HeaderMap) -> Result<Option<Cow<'_, str>>, Problem> {
    let mut names = headers.get_all(TENANT_HEADER).into_iter().filter(|name| !name.is_empty());
    match (names.next(), names.next()) {
        (name, None) => Ok(name.map(|name| String::from_utf8_lossy(name.as_bytes()))),
        (_, Some(_)) => Err(Problem::new(Code::Invalid, format!("the header {TENANT_HEADER} is given twice"))),
    }
}

fn bearer_token(headers: &HeaderMap) -> Option<&str> {
    let (scheme, token) = headers.get(AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
    scheme.eq_ignore_ascii_case("bearer").then(|| token.trim())
}
