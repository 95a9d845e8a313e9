//! Who is at the other end of a connection, and how each of their requests is admitted.
//!
//! A connection is a stranger's until a request on it has been admitted. At the connection limit the oldest stranger
//! makes way for a newcomer, so that those without a credential cannot keep out those with one.

use std::borrow::Cow;
use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::rc::Rc;

use futures_util::lock::Mutex;
use http::HeaderMap;
use http::header::AUTHORIZATION;
use http::request::Parts;
use weirline_broker::{Broker, ClientCertificate, Code, Connected, Context, Credentials, Problem};
use weirline_io::{Shutdown, Stream};

pub(crate) const TENANT_HEADER: &str = "Weirline-Tenant";

type Line = Rc<RefCell<BTreeMap<u64, Shutdown>>>;

/// One core's strangers, the oldest first.
#[derive(Default)]
pub(crate) struct Strangers {
    line: Line,
    last: Cell<u64>,
}

/// A place among the strangers, until this is dropped.
pub(crate) struct Stranger(Line, u64);

impl Strangers {
    /// `evicted` is triggered if the connection must make way.
    pub(crate) fn enter(&self, evicted: Shutdown) -> Stranger {
        self.last.update(|last| last + 1);
        self.line.borrow_mut().insert(self.last.get(), evicted);
        Stranger(self.line.clone(), self.last.get())
    }

    /// Says whether there was one.
    pub(crate) fn evict_oldest(&self) -> bool {
        let oldest = self.line.borrow_mut().pop_first();
        oldest.inspect(|(_, evicted)| evicted.trigger()).is_some()
    }
}

impl Drop for Stranger {
    fn drop(&mut self) {
        self.0.borrow_mut().remove(&self.1);
    }
}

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
