//! A client certificate with its key, for HTTPS and QUIC alike.

use std::path::Path;
use std::sync::Arc;

use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use ureq::tls::{Certificate, ClientCert, PrivateKey};

use crate::Error;

#[derive(Clone)]
pub struct Identity {
    quic: Arc<SingleCertAndKey>,
    https: ClientCert,
}

impl Identity {
    /// Reads a PEM certificate, with any intermediates after it, and its unencrypted PEM key.
    pub fn from_files(certificate_file: &Path, key_file: &Path) -> Result<Identity, Error> {
        let unusable = |path: &Path, cause: &str| Error::Options(format!("cannot use {}: {cause}", path.display()));
        let read = |path: &Path| match std::fs::read_to_string(path) {
            Ok(text) => Ok(text.trim_start_matches('\u{feff}').as_bytes().to_vec()),
            Err(error) => Err(unusable(path, &error.to_string())),
        };
        let (chain, key) = (read(certificate_file)?, read(key_file)?);
        let chain =
            CertificateDer::pem_slice_iter(&chain).collect::<Result<Vec<_>, _>>().ok().filter(|it| !it.is_empty());
        let chain = chain.ok_or_else(|| unusable(certificate_file, "it holds no PEM certificate"))?;
        // The parsers' errors may quote a line of the key, so they are left out.
        let keys = PrivateKeyDer::from_pem_slice(&key).ok().zip(PrivateKey::from_pem(&key).ok());
        let (quic_key, https_key) = keys.ok_or_else(|| unusable(key_file, "it holds no unencrypted PEM key"))?;
        let copies: Vec<_> = chain.iter().map(|der| Certificate::from_der(der).to_owned()).collect();
        let certified = CertifiedKey::from_der(chain, quic_key, &rustls::crypto::aws_lc_rs::default_provider())
            .map_err(|_| unusable(key_file, "the key does not go with the certificate"))?;
        Ok(Identity { quic: Arc::new(certified.into()), https: ClientCert::new_with_certs(&copies, https_key) })
    }

    pub(crate) fn for_quic(&self) -> Arc<SingleCertAndKey> {
        self.quic.clone()
    }

    /// For a program that also calls the HTTP API, with `ureq`.
    pub fn for_https(&self) -> ClientCert {
        self.https.clone()
    }
}
