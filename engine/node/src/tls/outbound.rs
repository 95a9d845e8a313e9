//! Whom the node trusts when it asks a collector or an issuer over HTTPS.

use std::path::Path;
use std::sync::Arc;

use ureq::tls::{Certificate, PemItem, RootCerts, TlsConfig};

use crate::NodeError;
use crate::config::read_text;

/// The authorities in `ca_file`, which `setting` names, or else those of the system's store.
pub(crate) fn trusting(setting: &'static str, ca_file: Option<&Path>) -> Result<TlsConfig, NodeError> {
    let roots = ca_file.map_or(Ok(RootCerts::PlatformVerifier), |path| authorities(setting, path))?;
    let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
    Ok(TlsConfig::builder().unversioned_rustls_crypto_provider(provider).root_certs(roots).build())
}

fn authorities(setting: &'static str, path: &Path) -> Result<RootCerts, NodeError> {
    let pem = read_text(setting, path)?;
    let certificate = |item| if let Ok(PemItem::Certificate(certificate)) = item { Some(certificate) } else { None };
    let certificates: Vec<Certificate> = ureq::tls::parse_pem(pem.as_bytes()).filter_map(certificate).collect();
    if certificates.is_empty() {
        return Err(NodeError::file(setting, path, "it holds no PEM certificate"));
    }
    Ok(RootCerts::new_with_certs(&certificates))
}
