//! The node's certificate, and the TLS configurations made from it. Each handshake uses the files' latest good content.
//!
//! Without `[tls]` the node signs a certificate for itself and keeps it in its data directory. Clients pin it by the
//! hash that `GET /v1/cluster` gives, so it must outlive a restart.

pub(crate) mod issue;
mod live;
mod material;
pub(crate) mod outbound;
pub(crate) mod reload;

use std::io;
use std::path::Path;
use std::sync::Arc;

use aws_lc_rs::digest::{SHA256, digest};
use rustls::server::{NoServerSessionStorage, WebPkiClientVerifier};
use rustls::{ClientConfig, ServerConfig};
use weirline_io::crypto_provider;

use self::live::{Caller, Live, Verifier};
use self::material::{Material, Source, Sources};
use crate::config::TlsTable;
use crate::{NodeError, peer};

const SELF_SIGNED_FILE: &str = "self-signed.pem";
const SELF_SIGNED: &str = "the node's own certificate (remove it, and the node makes another)";

#[derive(Clone)]
pub(crate) struct Credentials {
    live: Arc<Live>,
    /// What the node started with.
    sources: Sources,
    /// Derived from the private key that the node started with, and as secret.
    seed: Vec<u8>,
}

impl Credentials {
    pub(crate) fn from_files(table: &TlsTable) -> Result<Credentials, NodeError> {
        Credentials::new(Sources::read(table)?)
    }

    /// The certificate kept in `data_dir`, which is made at the first start.
    pub(crate) fn self_signed(data_dir: &Path) -> Result<Credentials, NodeError> {
        let path = data_dir.join(SELF_SIGNED_FILE);
        if !path.exists() {
            write_self_signed(&path).map_err(|error| NodeError::file("cannot write", &path, error))?;
        }
        let both = Source::read(SELF_SIGNED, &path)?;
        Credentials::new(Sources { certificate: both.clone(), key: both, peer_ca: None, client_ca: None })
    }

    fn new(sources: Sources) -> Result<Credentials, NodeError> {
        let live = Arc::new(Live::new(Material::parse(&sources)?));
        Ok(Credentials {
            live,
            seed: digest(&SHA256, sources.key.private_key()?.secret_der()).as_ref().to_vec(),
            sources,
        })
    }

    /// The SHA-256 of the certificate's DER, in lower-case hex.
    pub(crate) fn pin(&self) -> String {
        hex::encode(digest(&SHA256, &self.live.get().certified.cert[0]))
    }

    /// A secret that is the same after a restart, and differs for each `purpose`.
    pub(crate) fn secret(&self, purpose: &str) -> [u8; 32] {
        digest(&SHA256, &[&self.seed, purpose.as_bytes()].concat()).as_ref().try_into().expect("SHA-256 has 32 bytes")
    }

    /// For clients that speak `protocol`. With `tls.client_ca_file`, each may show a certificate from that authority.
    pub(crate) fn server(&self, protocol: &[u8]) -> ServerConfig {
        self.server_for(Caller::Client, protocol)
    }

    /// For other nodes. With `tls.peer_ca_file`, each must show a certificate from that authority.
    pub(crate) fn peer_server(&self) -> ServerConfig {
        let mut config = self.server_for(Caller::Peer, peer::ALPN);
        (config.enable_secret_extraction, config.send_tls13_tickets) = (true, 0);
        config
    }

    /// For dialling other nodes. Without `tls.peer_ca_file` the traffic is encrypted, but nobody is identified.
    pub(crate) fn peer_client(&self) -> ClientConfig {
        let mut config = ClientConfig::builder_with_provider(crypto_provider())
            .with_protocol_versions(&[&rustls::version::TLS13])
            .expect("the provider has TLS 1.3")
            .dangerous()
            .with_custom_certificate_verifier(Verifier::new(&self.live, Caller::Peer))
            .with_client_cert_resolver(self.live.clone());
        config.alpn_protocols = vec![peer::ALPN.into()];
        config.enable_secret_extraction = true;
        config
    }

    fn server_for(&self, caller: Caller, protocol: &[u8]) -> ServerConfig {
        let verifies = caller.authority(&self.live.get()).is_some();
        let mut config = ServerConfig::builder_with_provider(crypto_provider())
            .with_safe_default_protocol_versions()
            .expect("the provider has the default versions")
            .with_client_cert_verifier(match verifies {
                true => Verifier::new(&self.live, caller),
                false => WebPkiClientVerifier::no_client_auth(),
            })
            .with_cert_resolver(self.live.clone());
        config.alpn_protocols = vec![protocol.into()];
        // OpenSSL asks for AES-256 first, which costs the node more.
        config.ignore_client_order = true;
        if verifies {
            // A resumed session would go on with a certificate whose authority has since been taken away.
            config.session_storage = Arc::new(NoServerSessionStorage {});
            config.send_tls13_tickets = 0;
        }
        config
    }
}

/// The key and its certificate share a file, so that one rename stores both or neither.
fn write_self_signed(path: &Path) -> io::Result<()> {
    let made = rcgen::generate_simple_self_signed(["localhost".to_owned()]).map_err(io::Error::other)?;
    issue::write_whole(path, &(made.cert.pem() + &made.signing_key.serialize_pem()), issue::PRIVATE)
}

#[cfg(test)]
mod tests {
    use std::fs;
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
            Credentials::from_files(&TlsTable { certificate_file, key_file, peer_ca_file: None, client_ca_file: None })
                .err()
                .unwrap();
        assert!(error.to_string().contains("does not go with the certificate"), "{error}");
    }
}
