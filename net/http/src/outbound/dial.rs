//! Opens connections to one sink.
//!
//! Invariant: the private-address rule judges the very addresses that are dialled, so a name that changes its answer
//! between a check and a connection gains nothing.

use std::cell::{OnceCell, RefCell};
use std::io;
use std::net::SocketAddr;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::FutureExt;
use futures_util::future::{LocalBoxFuture, Shared};
use rustls::pki_types::CertificateDer;
use rustls::{ClientConfig, RootCertStore};
use url::Url;
use weirline_broker::delivery::is_private_address;
use weirline_io::{Stream, TcpStream, crypto_provider, off_core, timeout};

/// For each address, so that a dead one leaves time for the next.
const CONNECT_LIMIT: Duration = Duration::from_secs(5);
/// How long the connections of a burst share one look-up.
const LOOK_UP_LIFE: Duration = Duration::from_secs(1);

pub(super) type Resolver = fn(String, u16) -> LocalBoxFuture<'static, io::Result<Vec<SocketAddr>>>;
type LookUp = Shared<LocalBoxFuture<'static, (Instant, Result<Vec<SocketAddr>, String>)>>;

pub(super) const SYSTEM_RESOLVER: Resolver =
    |host, port| async move { weirline_io::resolve(&host, port).await }.boxed_local();

/// The authorities that sinks' certificates must chain to. The system's are read when the first sink needs them.
pub(super) struct Trust {
    extra: Vec<CertificateDer<'static>>,
    config: OnceCell<Shared<LocalBoxFuture<'static, Arc<ClientConfig>>>>,
}

impl Trust {
    pub fn new(extra: Vec<CertificateDer<'static>>) -> Trust {
        Trust { extra, config: OnceCell::new() }
    }

    async fn config(&self) -> Arc<ClientConfig> {
        self.config.get_or_init(|| client_config(self.extra.clone()).boxed_local().shared()).clone().await
    }
}

async fn client_config(extra: Vec<CertificateDer<'static>>) -> Arc<ClientConfig> {
    let system = off_core(|| Ok(rustls_native_certs::load_native_certs().certs)).await.unwrap_or_default();
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(system.into_iter().chain(extra));
    if roots.is_empty() {
        tracing::warn!("no https sink can be trusted: install the system's certificates, or set webhooks.ca_file");
    }
    let builder = ClientConfig::builder_with_provider(crypto_provider()).with_safe_default_protocol_versions();
    let builder = builder.expect("the provider has the default versions");
    let mut config = builder.with_root_certificates(roots).with_no_client_auth();
    config.alpn_protocols = vec![b"http/1.1".to_vec()];
    Arc::new(config)
}

pub(super) struct SinkDialer {
    /// What errors call the other end.
    party: &'static str,
    host: String,
    port: u16,
    /// `None` for plain HTTP.
    trust: Option<Rc<Trust>>,
    allow_private: bool,
    resolver: Resolver,
    /// One at a time, so that a name that gets no answer holds one of the resolver's threads and not all.
    look_up: RefCell<Option<LookUp>>,
}

impl SinkDialer {
    pub fn new(url: &Url, trust: &Rc<Trust>, allow_private: bool, resolver: Resolver) -> SinkDialer {
        SinkDialer {
            party: "sink",
            host: url.host_str().unwrap_or_default().to_owned(),
            port: url.port_or_known_default().unwrap_or_default(),
            trust: (url.scheme() == "https").then(|| trust.clone()),
            allow_private,
            resolver,
            look_up: RefCell::new(None),
        }
    }

    pub fn of(self, party: &'static str) -> SinkDialer {
        SinkDialer { party, ..self }
    }

    pub async fn open(&self) -> Result<Stream, String> {
        let tcp = self.connect_tcp().await?;
        let Some(trust) = &self.trust else { return Ok(Stream::plain(tcp)) };
        let stream = Stream::connect_tls(tcp, trust.config().await, &self.host).await;
        stream.map_err(|error| format!("TLS with the {} failed: {error}", self.party))
    }

    async fn connect_tcp(&self) -> Result<TcpStream, String> {
        let mut cause = "its name has no address".to_owned();
        for address in permitted(self.addresses().await.1?, self.allow_private, self.party)? {
            match timeout(CONNECT_LIMIT, TcpStream::connect(address)).await {
                Some(Ok(tcp)) => return Ok(tcp),
                Some(Err(error)) => cause = error.to_string(),
                None => cause = format!("no answer in {} s", CONNECT_LIMIT.as_secs()),
            }
        }
        Err(format!("cannot connect to the {}: {cause}", self.party))
    }

    fn addresses(&self) -> LookUp {
        let mut known = self.look_up.borrow_mut();
        known.take_if(|known| known.peek().is_some_and(|(at, _)| at.elapsed() >= LOOK_UP_LIFE));
        let start = || {
            let found = (self.resolver)(self.host.clone(), self.port);
            let party = self.party;
            let explain = move |error| format!("cannot resolve the {party}'s name: {error}");
            found.map(move |found| (Instant::now(), found.map_err(explain))).boxed_local().shared()
        };
        known.get_or_insert_with(start).clone()
    }
}

/// The addresses that may be dialled. The refusal names none, since a tenant reads it.
fn permitted(mut addresses: Vec<SocketAddr>, allow_private: bool, party: &str) -> Result<Vec<SocketAddr>, String> {
    let found = addresses.len();
    addresses.retain(|address| allow_private || !is_private_address(address.ip()));
    if addresses.is_empty() && found > 0 {
        let cause = "is at a private, loopback or link-local address, and webhooks.allow_private_targets is off";
        return Err(format!("the {party} {cause}"));
    }
    Ok(addresses)
}

#[cfg(test)]
mod tests {
    use std::future::ready;
    use std::net::{Ipv4Addr, TcpListener};

    use super::*;

    #[test]
    fn private_addresses_are_left_out_of_a_mixed_answer() {
        let [private, public] = ["10.0.0.1:80", "11.0.0.1:80"].map(|text| text.parse::<SocketAddr>().unwrap());
        assert_eq!(permitted(vec![private, public], false, "sink").unwrap(), [public]);
        assert_eq!(permitted(vec![private, public], true, "sink").unwrap(), [private, public]);
    }

    #[test]
    fn name_that_resolves_to_a_private_address_is_not_dialled() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        listener.set_nonblocking(true).unwrap();
        let url = Url::parse(&format!("http://sink.test:{}", listener.local_addr().unwrap().port())).unwrap();
        let resolver: Resolver = |_, port| ready(Ok(vec![(Ipv4Addr::LOCALHOST, port).into()])).boxed_local();
        weirline_io::block_on(async {
            let trust = Rc::new(Trust::new(Vec::new()));
            let refusal = SinkDialer::new(&url, &trust, false, resolver).open().await.err();
            assert!(refusal.is_some_and(|cause| cause.contains("allow_private_targets")));
            assert_eq!(listener.accept().unwrap_err().kind(), io::ErrorKind::WouldBlock);
            assert!(SinkDialer::new(&url, &trust, true, resolver).open().await.is_ok());
        });
    }
}
