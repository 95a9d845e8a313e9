//! The content of the `[tls]` files, read and checked as one.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustls::RootCertStore;
use rustls::client::{WebPkiServerVerifier, verify_server_name};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::server::danger::ClientCertVerifier;
use rustls::server::{ParsedCertificate, WebPkiClientVerifier};
use rustls::sign::CertifiedKey;
use weirline_io::crypto_provider;
use weirline_record::time::format_rfc3339;
use x509_parser::prelude::{FromDer, X509Certificate};

use crate::NodeError;
use crate::config::{TlsTable, read_text};

/// A file's text, and the setting that names it.
#[derive(Clone, PartialEq, Eq)]
pub(super) struct Source {
    setting: &'static str,
    path: PathBuf,
    pub text: String,
}

#[derive(Clone, PartialEq, Eq)]
pub(super) struct Sources {
    pub certificate: Source,
    pub key: Source,
    pub peer_ca: Option<Source>,
    pub client_ca: Option<Source>,
}

impl Source {
    pub(super) fn read(setting: &'static str, path: &Path) -> Result<Source, NodeError> {
        Ok(Source { setting, path: path.into(), text: read_text(setting, path)? })
    }

    pub(super) fn fault(&self, cause: impl ToString) -> NodeError {
        NodeError::file(self.setting, &self.path, cause)
    }

    pub(super) fn certificates(&self) -> Result<Vec<CertificateDer<'static>>, NodeError> {
        let parsed = CertificateDer::pem_slice_iter(self.text.as_bytes()).collect::<Result<Vec<_>, _>>();
        let is_sound = |chain: &Vec<_>| !chain.is_empty() && chain.iter().all(|der| validity(der).is_some());
        parsed.ok().filter(is_sound).ok_or_else(|| self.fault("it holds no certificate in PEM form, or a damaged one"))
    }

    pub(super) fn private_key(&self) -> Result<PrivateKeyDer<'static>, NodeError> {
        // The parser's error may quote a line of the key, so it is left out.
        PrivateKeyDer::from_pem_slice(self.text.as_bytes())
            .map_err(|_| self.fault("it holds no unencrypted private key in PEM form"))
    }
}

impl Sources {
    pub(super) fn read(table: &TlsTable) -> Result<Sources, NodeError> {
        let optional = |setting, path: &Option<PathBuf>| path.as_ref().map(|it| Source::read(setting, it)).transpose();
        Ok(Sources {
            certificate: Source::read("tls.certificate_file", &table.certificate_file)?,
            key: Source::read("tls.key_file", &table.key_file)?,
            peer_ca: optional("tls.peer_ca_file", &table.peer_ca_file)?,
            client_ca: optional("tls.client_ca_file", &table.client_ca_file)?,
        })
    }
}

/// From and until when a certificate is valid, in seconds since 1970.
pub(super) fn validity(der: &CertificateDer<'_>) -> Option<(u64, u64)> {
    let (_, certificate) = X509Certificate::from_der(der).ok()?;
    let [from, until] = [certificate.validity().not_before, certificate.validity().not_after];
    Some((from.timestamp().max(0) as u64, until.timestamp().max(0) as u64))
}

/// The roots of one file.
#[derive(Debug)]
pub(super) struct Authority {
    roots: Arc<RootCertStore>,
    pub of_clients: Arc<dyn ClientCertVerifier>,
    pub of_servers: Arc<WebPkiServerVerifier>,
    /// That of the root that lasts longest: an old one may be kept beside its successor.
    expires_s: u64,
}

impl Authority {
    fn parse(source: &Source) -> Result<Authority, NodeError> {
        let (mut roots, mut expires_s) = (RootCertStore::empty(), 0);
        for certificate in source.certificates()? {
            expires_s = expires_s.max(validity(&certificate).unwrap_or_default().1);
            roots.add(certificate).map_err(|error| source.fault(error))?;
        }
        let roots = Arc::new(roots);
        let of_clients = WebPkiClientVerifier::builder_with_provider(roots.clone(), crypto_provider()).build();
        let of_servers = WebPkiServerVerifier::builder_with_provider(roots.clone(), crypto_provider()).build();
        let (of_clients, of_servers) = (of_clients.expect("there are roots"), of_servers.expect("there are roots"));
        Ok(Authority { roots, of_clients, of_servers, expires_s })
    }

    fn shares_a_key_with(&self, other: &Authority) -> bool {
        let keys = || other.roots.roots.iter().map(|root| &root.subject_public_key_info);
        self.roots.roots.iter().any(|root| keys().any(|key| *key == root.subject_public_key_info))
    }
}

pub(super) struct Material {
    pub certified: Arc<CertifiedKey>,
    pub peers: Option<Authority>,
    pub clients: Option<Authority>,
}

impl Material {
    pub(super) fn parse(sources: &Sources) -> Result<Material, NodeError> {
        let (chain, key) = (sources.certificate.certificates()?, sources.key.private_key()?);
        let certified = CertifiedKey::from_der(chain, key, &crypto_provider())
            .map_err(|error| sources.key.fault(format!("the key does not go with the certificate: {error}")))?;
        let peers = sources.peer_ca.as_ref().map(Authority::parse).transpose()?;
        let clients = sources.client_ca.as_ref().map(Authority::parse).transpose()?;
        if let (Some(peers), Some(clients), Some(source)) = (&peers, &clients, &sources.client_ca)
            && peers.shares_a_key_with(clients)
        {
            return Err(source.fault("it shares an authority with tls.peer_ca_file, so a client could pass for a node"));
        }
        Ok(Material { certified: Arc::new(certified), peers, clients })
    }

    /// By the certificate's role, in seconds since 1970.
    pub(super) fn expiry(&self) -> Vec<(&'static str, u64)> {
        let own = self.certified.cert.iter().filter_map(validity).map(|(_, until)| until).min();
        let [peers, clients] = [&self.peers, &self.clients].map(|authority| authority.as_ref().map(|it| it.expires_s));
        let roles = [("node", own), ("peer_ca", peers), ("client_ca", clients)];
        roles.into_iter().filter_map(|(role, seconds)| Some((role, seconds?))).collect()
    }

    /// Why others would refuse the certificate now: for its dates, for its names, and for its authority.
    pub(super) fn defects(&self, host: &str) -> [Option<String>; 3] {
        let (own, now) = (&self.certified.cert[0], UnixTime::now());
        let (from, until) = validity(own).unwrap_or_default();
        let dates = (!(from..until).contains(&now.as_secs())).then(|| {
            format!("it is valid only from {} until {}", format_rfc3339(from * 1000), format_rfc3339(until * 1000))
        });
        let is_named = ParsedCertificate::try_from(own).ok().zip(ServerName::try_from(host).ok());
        let is_named = is_named.is_some_and(|(parsed, name)| verify_server_name(&parsed, &name).is_ok());
        let names = (!is_named).then(|| format!("it does not name {host}, which is the host that others are told"));
        let refusal =
            |peers: &Authority| peers.of_clients.verify_client_cert(own, &self.certified.cert[1..], now).err();
        let authority = self.peers.as_ref().and_then(refusal);
        [dates, names, authority.map(|error| format!("other nodes would refuse it by tls.peer_ca_file: {error}"))]
    }
}
