//! The client's QUIC settings, and how it decides to trust a server: by a CA, or else by a pin.

use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use rustls::RootCertStore;
use rustls::crypto::CryptoProvider;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use weirline_transport::{ClientConfig, Connection, Mtu, QuicClientConfig, TransportConfig, VarInt};

use crate::session::Purpose;
use crate::socket::Endpoints;
use crate::{Error, Identity, lock};

const STREAM_WINDOW_BYTES: u32 = 8 * 1024 * 1024;

pub(crate) struct Transport {
    provider: Arc<CryptoProvider>,
    authorities: Vec<CertificateDer<'static>>,
    roots: Option<Arc<RootCertStore>>,
    identity: Option<Identity>,
    mtu: u16,
    endpoints: Mutex<Endpoints>,
}

impl Transport {
    pub fn new(ca_file: Option<&Path>, identity: Option<Identity>, mtu: u16) -> Result<Transport, Error> {
        if !Mtu::RANGE.contains(&mtu) {
            return Err(Error::Options(format!("the MTU must be from {} to {}", Mtu::RANGE.start(), Mtu::RANGE.end())));
        }
        let mut transport = Transport {
            provider: weirline_wire::crypto_provider(),
            authorities: Vec::new(),
            roots: None,
            identity,
            mtu,
            endpoints: Mutex::default(),
        };
        if let Some(path) = ca_file {
            let unusable =
                |cause: String| Error::Options(format!("cannot use the CA file {}: {cause}", path.display()));
            let certificates = CertificateDer::pem_file_iter(path).and_then(Iterator::collect);
            transport.authorities = certificates.map_err(|error| unusable(error.to_string()))?;
            let mut roots = RootCertStore::empty();
            if roots.add_parsable_certificates(transport.authorities.iter().cloned()).0 == 0 {
                return Err(unusable("it holds no PEM certificate".to_owned()));
            }
            transport.roots = Some(Arc::new(roots));
        }
        Ok(transport)
    }

    /// The same trust, for HTTPS. Without a CA file it is that of the system's store.
    pub fn https(&self) -> ureq::tls::TlsConfig {
        let roots = match self.roots {
            Some(_) => self.authorities.iter().map(|der| ureq::tls::Certificate::from_der(der).to_owned()).into(),
            None => ureq::tls::RootCerts::PlatformVerifier,
        };
        let config = ureq::tls::TlsConfig::builder().unversioned_rustls_crypto_provider(self.provider.clone());
        config.root_certs(roots).client_cert(self.identity.as_ref().map(Identity::for_https)).build()
    }

    /// Shakes hands with `address` (`host:port`), trying each of the host's addresses.
    pub async fn connect(&self, address: &str, pin: Option<&str>, purpose: Purpose) -> Result<Connection, Error> {
        let failed = |cause: String| Error::Unreachable(format!("cannot connect to {address} over QUIC: {cause}"));
        let host = address.rsplit_once(':').map_or(address, |(host, _)| host).trim_matches(['[', ']']);
        let crypto = self.crypto(address, pin)?;
        let found = tokio::net::lookup_host(address).await.map_err(|error| failed(error.to_string()))?;
        let attempts = found.map(|remote| {
            let mut config = ClientConfig::new(crypto.clone());
            async move {
                let mtu = Mtu(self.mtu).towards(remote);
                config.transport_config(Arc::new(transport_config(purpose, mtu)));
                let started =
                    lock(&self.endpoints).next(remote, mtu, purpose).and_then(|own| own.connect(config, remote, host));
                let connection = started.map_err(|error| failed(error.to_string()))?;
                connection.established().await.map_err(|error| failed(error.to_string()))?;
                Ok(connection)
            }
        });
        crate::hedge::first_success(attempts.collect()).await
    }

    fn crypto(&self, address: &str, pin: Option<&str>) -> Result<Arc<QuicClientConfig>, Error> {
        let builder = rustls::ClientConfig::builder_with_provider(self.provider.clone())
            .with_protocol_versions(&[&rustls::version::TLS13])
            .expect("the provider has TLS 1.3");
        let builder = match (&self.roots, pin) {
            (Some(roots), _) => builder.with_root_certificates(roots.clone()),
            (None, Some(pin)) => builder.dangerous().with_custom_certificate_verifier(weirline_wire::pinned(pin)),
            (None, None) => {
                return Err(Error::Unreachable(format!("no certificate pin is known for {address}; give a CA file")));
            }
        };
        let mut tls = match &self.identity {
            Some(identity) => builder.with_client_cert_resolver(identity.for_quic()),
            None => builder.with_no_client_auth(),
        };
        tls.alpn_protocols = vec![weirline_wire::ALPN.to_vec()];
        Ok(Arc::new(QuicClientConfig::try_from(tls).expect("the provider has QUIC's initial cipher suite")))
    }
}

fn transport_config(purpose: Purpose, mtu: Mtu) -> TransportConfig {
    // A consumer's death must be noticed soon, by both sides, because it holds deliveries.
    let (keep_alive_ms, idle_ms) = if purpose == Purpose::Consume { (500, 5_000) } else { (3_000, 10_000) };
    let mut config = mtu.transport_config();
    config
        .keep_alive_interval(Some(Duration::from_millis(keep_alive_ms)))
        .max_idle_timeout(Some(VarInt::from_u32(idle_ms).into()))
        .max_concurrent_bidi_streams(0u8.into())
        .stream_receive_window(STREAM_WINDOW_BYTES.into())
        .send_window(STREAM_WINDOW_BYTES.into());
    config
}
