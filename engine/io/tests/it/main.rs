//! The executor, disk and sockets, tested on the real kernel.

mod child;
mod disk;
mod executor;
mod preflight;
mod quic;
mod store;
mod tcp;
mod tls;

use std::future::Future;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use rustls::pki_types::PrivatePkcs8KeyDer;

const DEADLINE: Duration = Duration::from_secs(60);

/// Runs `future` on a core, and fails if it hangs.
fn on_core<T>(future: impl Future<Output = T>) -> T {
    weirline_io::block_on(async { weirline_io::timeout(DEADLINE, future).await.expect("the test hung") })
}

fn any_port() -> SocketAddr {
    SocketAddr::from(([127, 0, 0, 1], 0))
}

/// A server for `localhost`, and a client that trusts it.
fn tls_pair() -> (rustls::ServerConfig, rustls::ClientConfig) {
    tls_pair_with(weirline_io::crypto_provider())
}

fn tls_pair_with(provider: Arc<rustls::crypto::CryptoProvider>) -> (rustls::ServerConfig, rustls::ClientConfig) {
    let made = rcgen::generate_simple_self_signed(["localhost".to_owned()]).unwrap();
    let key = PrivatePkcs8KeyDer::from(made.signing_key.serialize_der());
    let server = rustls::ServerConfig::builder_with_provider(provider.clone())
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_no_client_auth()
        .with_single_cert(vec![made.cert.der().clone()], key.into())
        .unwrap();
    let mut roots = rustls::RootCertStore::empty();
    roots.add(made.cert.der().clone()).unwrap();
    let client = rustls::ClientConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_root_certificates(Arc::new(roots))
        .with_no_client_auth();
    (server, client)
}
