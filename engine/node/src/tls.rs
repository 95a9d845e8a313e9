//! The node's certificate, and the TLS configurations made from it.
//!
//! Without `[tls]` the node signs a certificate for itself and keeps it in its data directory. Clients pin it by the
//! hash that `GET /v1/cluster` gives, so it must outlive a restart.

use std::fs::{self, OpenOptions};
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::sync::Arc;

use aws_lc_rs::digest::{SHA256, digest};
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{WebPkiSupportedAlgorithms, verify_tls12_signature, verify_tls13_signature};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::server::WebPkiClientVerifier;
use rustls::server::danger::ClientCertVerifier;
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::{ClientConfig, DigitallySignedStruct, RootCertStore, ServerConfig, SignatureScheme};
use weirline_io::crypto_provider;

use crate::config::{TlsTable, read_text};
use crate::{NodeError, peer};

const SELF_SIGNED_FILE: &str = "self-signed.pem";
const SELF_SIGNED: &str = "the node's own certificate (remove it, and the node makes another)";

pub(crate) struct Credentials {
    certified: Arc<CertifiedKey>,
    /// Derived from the private key, and as secret.
    seed: Vec<u8>,
    peer_roots: Option<Arc<RootCertStore>>,
}

impl Credentials {
    pub(crate) fn from_files(table: &TlsTable) -> Result<Credentials, NodeError> {
        let chain = read_certificates("tls.certificate_file", &table.certificate_file)?;
        let mut credentials = Credentials::with_key(chain, "tls.key_file", &table.key_file)?;
        if let Some(path) = &table.peer_ca_file {
            let mut roots = RootCertStore::empty();
            for certificate in read_certificates("tls.peer_ca_file", path)? {
                roots.add(certificate).map_err(|error| NodeError::file("tls.peer_ca_file", path, error))?;
            }
            credentials.peer_roots = Some(Arc::new(roots));
        }
        Ok(credentials)
    }

    /// The certificate kept in `data_dir`, which is made at the first start.
    pub(crate) fn self_signed(data_dir: &Path) -> Result<Credentials, NodeError> {
        let path = data_dir.join(SELF_SIGNED_FILE);
        if !path.exists() {
            write_self_signed(data_dir, &path).map_err(|error| NodeError::file("cannot write", &path, error))?;
        }
        Credentials::with_key(read_certificates(SELF_SIGNED, &path)?, SELF_SIGNED, &path)
    }

    fn with_key(
        chain: Vec<CertificateDer<'static>>,
        what: &'static str,
        path: &Path,
    ) -> Result<Credentials, NodeError> {
        // The parser's error may quote a line of the key, so it is left out.
        let key = PrivateKeyDer::from_pem_slice(read_text(what, path)?.as_bytes())
            .map_err(|_| NodeError::file(what, path, "it holds no unencrypted private key in PEM form"))?;
        let seed = digest(&SHA256, key.secret_der()).as_ref().to_vec();
        let certified = CertifiedKey::from_der(chain, key, &crypto_provider()).map_err(|error| {
            NodeError::file(what, path, format!("the key does not go with the certificate: {error}"))
        })?;
        Ok(Credentials { certified: Arc::new(certified), seed, peer_roots: None })
    }

    /// The SHA-256 of the certificate's DER, in lower-case hex.
    pub(crate) fn pin(&self) -> String {
        hex::encode(digest(&SHA256, &self.certified.cert[0]))
    }

    /// A secret that is the same after a restart, and differs for each `purpose`.
    pub(crate) fn secret(&self, purpose: &str) -> [u8; 32] {
        digest(&SHA256, &[&self.seed, purpose.as_bytes()].concat()).as_ref().try_into().expect("SHA-256 has 32 bytes")
    }

    /// For clients that speak `protocol`.
    pub(crate) fn server(&self, protocol: &[u8]) -> ServerConfig {
        self.server_with(protocol, WebPkiClientVerifier::no_client_auth())
    }

    /// For other nodes. With `tls.peer_ca_file`, each must show a certificate from that authority.
    pub(crate) fn peer_server(&self) -> ServerConfig {
        let verifier = self.peer_roots.clone().map_or_else(WebPkiClientVerifier::no_client_auth, |roots| {
            WebPkiClientVerifier::builder_with_provider(roots, crypto_provider()).build().expect("there are roots")
        });
        self.server_with(peer::ALPN, verifier)
    }

    /// For dialling other nodes. Without `tls.peer_ca_file` the traffic is encrypted, but nobody is identified.
    pub(crate) fn peer_client(&self) -> ClientConfig {
        let builder = ClientConfig::builder_with_provider(crypto_provider()).with_safe_default_protocol_versions();
        let builder = builder.expect("the provider has the default versions");
        let builder = match &self.peer_roots {
            Some(roots) => builder.with_root_certificates(roots.clone()),
            None => {
                let verifier = AnyCertificate(crypto_provider().signature_verification_algorithms);
                builder.dangerous().with_custom_certificate_verifier(Arc::new(verifier))
            }
        };
        let mut config = builder.with_client_cert_resolver(Arc::new(SingleCertAndKey::from(self.certified.clone())));
        config.alpn_protocols = vec![peer::ALPN.into()];
        config
    }

    fn server_with(&self, protocol: &[u8], clients: Arc<dyn ClientCertVerifier>) -> ServerConfig {
        let mut config = ServerConfig::builder_with_provider(crypto_provider())
            .with_safe_default_protocol_versions()
            .expect("the provider has the default versions")
            .with_client_cert_verifier(clients)
            .with_cert_resolver(Arc::new(SingleCertAndKey::from(self.certified.clone())));
        config.alpn_protocols = vec![protocol.into()];
        config
    }
}

fn read_certificates(what: &'static str, path: &Path) -> Result<Vec<CertificateDer<'static>>, NodeError> {
    let parsed = CertificateDer::pem_slice_iter(read_text(what, path)?.as_bytes()).collect::<Result<Vec<_>, _>>();
    parsed
        .ok()
        .filter(|chain| !chain.is_empty())
        .ok_or_else(|| NodeError::file(what, path, "it holds no certificate in PEM form"))
}

/// The key and its certificate share a file, so that one rename stores both or neither.
fn write_self_signed(data_dir: &Path, path: &Path) -> io::Result<()> {
    let made = rcgen::generate_simple_self_signed(["localhost".to_owned()]).map_err(io::Error::other)?;
    let partial = path.with_extension("partial");
    let mut file = OpenOptions::new().write(true).create(true).truncate(true).mode(0o600).open(&partial)?;
    file.write_all((made.cert.pem() + &made.signing_key.serialize_pem()).as_bytes())?;
    file.sync_all()?;
    fs::rename(partial, path)?;
    fs::File::open(data_dir)?.sync_all()
}

#[derive(Debug)]
struct AnyCertificate(WebPkiSupportedAlgorithms);

impl ServerCertVerifier for AnyCertificate {
    fn verify_server_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls12_signature(message, certificate, signature, &self.0)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls13_signature(message, certificate, signature, &self.0)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.0.supported_schemes()
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::PermissionsExt;

    use super::*;

    #[test]
    fn a_self_signed_certificate_is_private_and_lasts() {
        let (directory, other) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
        let [first, again, foreign] =
            [&directory, &directory, &other].map(|it| Credentials::self_signed(it.path()).unwrap());
        assert_eq!((first.pin(), first.secret("a")), (again.pin(), again.secret("a")));
        assert_ne!(first.pin(), foreign.pin());
        assert_ne!(first.secret("a"), first.secret("b"));
        assert_eq!(fs::metadata(directory.path().join(SELF_SIGNED_FILE)).unwrap().permissions().mode() & 0o077, 0);
    }

    #[test]
    fn a_key_of_another_certificate_is_refused() {
        let directories = [tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap()];
        let [certificate_file, key_file] = directories.each_ref().map(|directory| {
            Credentials::self_signed(directory.path()).unwrap();
            directory.path().join(SELF_SIGNED_FILE)
        });
        let error =
            Credentials::from_files(&TlsTable { certificate_file, key_file, peer_ca_file: None }).err().unwrap();
        assert!(error.to_string().contains("does not go with the certificate"), "{error}");
    }
}
