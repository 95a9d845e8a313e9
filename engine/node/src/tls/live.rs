//! What rustls asks for at each handshake, answered from the material that is in use at that moment.

use std::fmt;
use std::sync::{Arc, PoisonError, RwLock};

use rustls::client::ResolvesClientCert;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{WebPkiSupportedAlgorithms, verify_tls12_signature, verify_tls13_signature};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::server::{ClientHello, ResolvesServerCert};
use rustls::sign::CertifiedKey;
use rustls::{CertificateError, DigitallySignedStruct, DistinguishedName, Error, SignatureScheme};
use weirline_io::crypto_provider;

use super::material::{Authority, Material};

pub(super) struct Live(RwLock<Arc<Material>>);

impl Live {
    pub(super) fn new(material: Material) -> Live {
        Live(RwLock::new(Arc::new(material)))
    }

    pub(super) fn get(&self) -> Arc<Material> {
        self.0.read().unwrap_or_else(PoisonError::into_inner).clone()
    }

    pub(super) fn set(&self, material: Material) {
        *self.0.write().unwrap_or_else(PoisonError::into_inner) = Arc::new(material);
    }
}

/// Leaves out the key.
impl fmt::Debug for Live {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Live").finish_non_exhaustive()
    }
}

impl ResolvesServerCert for Live {
    fn resolve(&self, _: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        Some(self.get().certified.clone())
    }
}

impl ResolvesClientCert for Live {
    fn resolve(&self, _: &[&[u8]], _: &[SignatureScheme]) -> Option<Arc<CertifiedKey>> {
        Some(self.get().certified.clone())
    }

    fn has_certs(&self) -> bool {
        true
    }
}

/// Who is at the other end.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Caller {
    Peer,
    Client,
}

impl Caller {
    pub(super) fn authority(self, material: &Material) -> Option<&Authority> {
        match self {
            Caller::Peer => material.peers.as_ref(),
            Caller::Client => material.clients.as_ref(),
        }
    }
}

#[derive(Debug)]
pub(super) struct Verifier {
    live: Arc<Live>,
    caller: Caller,
    algorithms: WebPkiSupportedAlgorithms,
}

impl Verifier {
    pub(super) fn new(live: &Arc<Live>, caller: Caller) -> Arc<Verifier> {
        let algorithms = crypto_provider().signature_verification_algorithms;
        Arc::new(Verifier { live: live.clone(), caller, algorithms })
    }
}

/// Both of rustls's verifiers check the proof of a key in the same way.
macro_rules! verify_signatures {
    () => {
        fn verify_tls12_signature(
            &self,
            message: &[u8],
            certificate: &CertificateDer<'_>,
            signature: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            verify_tls12_signature(message, certificate, signature, &self.algorithms)
        }

        fn verify_tls13_signature(
            &self,
            message: &[u8],
            certificate: &CertificateDer<'_>,
            signature: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            verify_tls13_signature(message, certificate, signature, &self.algorithms)
        }

        fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
            self.algorithms.supported_schemes()
        }
    };
}

impl ClientCertVerifier for Verifier {
    /// A client may bring a token instead.
    fn client_auth_mandatory(&self) -> bool {
        self.caller == Caller::Peer
    }

    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        certificate: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        now: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        let material = self.live.get();
        let authority = self.caller.authority(&material).ok_or(CertificateError::UnknownIssuer)?;
        authority.of_clients.verify_client_cert(certificate, intermediates, now)
    }

    verify_signatures!();
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        match &self.live.get().peers {
            Some(peers) => peers.of_servers.verify_server_cert(certificate, intermediates, name, ocsp, now),
            // The settings name no authority, which only loopback or --insecure allows.
            None => Ok(ServerCertVerified::assertion()),
        }
    }

    verify_signatures!();
}
