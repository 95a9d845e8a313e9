//! What the entrance needs of a client certificate. TLS has checked its chain and the proof of its key.

use x509_parser::prelude::{FromDer, GeneralName, X509Certificate};

/// More names than this, or longer ones, are not looked at.
const MOST_NAMES: usize = 16;
pub(crate) const NAME_BYTES: usize = 255;

#[derive(Clone, Debug)]
pub struct ClientCertificate {
    /// Its URI and DNS names, then its common names.
    pub(super) names: Vec<String>,
    pub(super) expires_ms: u64,
}

impl ClientCertificate {
    /// `der` must be the certificate that a TLS handshake has verified.
    pub fn verified_by_tls(der: &[u8]) -> Option<ClientCertificate> {
        let (_, certificate) = X509Certificate::from_der(der).ok()?;
        let alternatives = certificate.subject_alternative_name().ok()?;
        let alternatives =
            alternatives.iter().flat_map(|found| &found.value.general_names).filter_map(|name| match name {
                GeneralName::URI(name) | GeneralName::DNSName(name) => Some(*name),
                _ => None,
            });
        let common = certificate.subject().iter_common_name().filter_map(|name| name.as_str().ok());
        let names = alternatives.chain(common).filter(|name| name.len() <= NAME_BYTES).take(MOST_NAMES);
        let expires_s = u64::try_from(certificate.validity().not_after.timestamp()).ok()?;
        Some(ClientCertificate {
            names: names.map(str::to_owned).collect(),
            expires_ms: expires_s.saturating_mul(1000),
        })
    }
}
