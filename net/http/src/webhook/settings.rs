//! The `[webhooks]` table of a node's file.

use std::path::PathBuf;

use rustls::RootCertStore;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use serde::Deserialize;

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    /// As written. The engine is given what it comes to, and the senders ask the engine.
    pub allow_private_targets: Option<bool>,
    /// The name that requests give as their `WebHook-Request-Origin`.
    pub origin: String,
    /// Requests in flight to one sink.
    pub concurrency: usize,
    /// Each core's connections. Past it, a sink still gets one.
    pub connections: usize,
    /// Authorities to trust beside the system's. Its text goes to [`Settings::trust`].
    pub ca_file: Option<PathBuf>,
    #[serde(skip)]
    pub(super) authorities: Vec<CertificateDer<'static>>,
}

impl Default for Settings {
    fn default() -> Settings {
        Settings {
            allow_private_targets: None,
            origin: "weirline".to_owned(),
            concurrency: 16,
            connections: 1024,
            ca_file: None,
            authorities: Vec::new(),
        }
    }
}

impl Settings {
    pub fn check(&self) -> Result<(), String> {
        let in_name = |byte: u8| byte.is_ascii_alphanumeric() || b"-.".contains(&byte);
        if !(1..=253).contains(&self.origin.len()) || !self.origin.bytes().all(in_name) {
            return Err("webhooks.origin must be a DNS name, such as events.example.com".into());
        }
        if !(1..=1024).contains(&self.concurrency) {
            return Err("webhooks.concurrency must be from 1 to 1024".into());
        }
        Ok(())
    }

    /// Trusts the certificates in `pem`.
    pub fn trust(&mut self, pem: &str) -> Result<(), String> {
        for certificate in CertificateDer::pem_slice_iter(pem.as_bytes()) {
            let certificate = certificate.map_err(|error| format!("it is not PEM: {error}"))?;
            let usable = RootCertStore::empty().add(certificate.clone());
            usable.map_err(|error| format!("it holds a certificate that cannot be used: {error}"))?;
            self.authorities.push(certificate);
        }
        if self.authorities.is_empty() { Err("it holds no PEM certificate".into()) } else { Ok(()) }
    }
}
