//! Connections to PostgreSQL, and which of its errors pass.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, anyhow, ensure};
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{WebPkiSupportedAlgorithms, verify_tls12_signature, verify_tls13_signature};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::{ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme};
use tokio_postgres::config::SslMode;
use tokio_postgres::{Client, Config};
use tokio_postgres_rustls::MakeRustlsConnect;

use super::Trouble;

const CONNECT_LIMIT: Duration = Duration::from_secs(10);
/// A server that vanishes without a word is given up after about this long.
const SILENCE_LIMIT: Duration = Duration::from_secs(30);
/// SQLSTATE classes: connection, transaction state, rollback, resources, a lock or object in use, shutdown, I/O.
const PASSING_CLASSES: [&str; 7] = ["08", "25", "40", "53", "55", "57", "58"];

pub struct Database {
    config: Config,
    tls: MakeRustlsConnect,
}

impl Database {
    pub fn new(url: &str, authorities: Option<&Path>) -> anyhow::Result<Database> {
        // The driver knows only `require`, which here checks all that these do.
        let url = url
            .trim()
            .replace("sslmode=verify-full", "sslmode=require")
            .replace("sslmode=verify-ca", "sslmode=require");
        let mut config: Config = url.parse().context("--database must be like postgres://user@host/name")?;
        if let (None, Ok(password)) = (config.get_password(), std::env::var("PGPASSWORD")) {
            config.password(password);
        }
        if config.get_application_name().is_none() {
            config.application_name("weirline relay");
        }
        if authorities.is_some() {
            config.ssl_mode(SslMode::Require);
        }
        config
            .keepalives_idle(SILENCE_LIMIT / 3)
            .keepalives_interval(SILENCE_LIMIT / 6)
            .tcp_user_timeout(SILENCE_LIMIT);
        let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
        let unchecked = Arc::new(AnyCertificate(provider.signature_verification_algorithms));
        let builder = ClientConfig::builder_with_provider(provider).with_safe_default_protocol_versions()?;
        let builder = match config.get_ssl_mode() {
            SslMode::Disable | SslMode::Prefer => builder.dangerous().with_custom_certificate_verifier(unchecked),
            _ => builder.with_root_certificates(roots(authorities)?),
        };
        Ok(Database { config, tls: MakeRustlsConnect::new(builder.with_no_client_auth()) })
    }

    pub async fn connect(&self) -> Result<Client, Trouble> {
        let connected = tokio::time::timeout(CONNECT_LIMIT, self.config.connect(self.tls.clone())).await;
        let silent = |_| Trouble::Passing(anyhow!("the database did not answer in {} s", CONNECT_LIMIT.as_secs()));
        let (client, connection) = connected.map_err(silent)??;
        // Its errors reach the client's next call.
        tokio::spawn(connection);
        Ok(client)
    }
}

impl From<tokio_postgres::Error> for Trouble {
    fn from(error: tokio_postgres::Error) -> Trouble {
        let Some(refusal) = error.as_db_error() else {
            return Trouble::Passing(anyhow!(error).context("cannot reach the database"));
        };
        let hint = refusal.hint().map(|hint| format!(" ({hint})")).unwrap_or_default();
        let error = anyhow!("the database says: {}{hint}", refusal.message());
        match PASSING_CLASSES.iter().any(|class| refusal.code().code().starts_with(class)) {
            true => Trouble::Passing(error),
            false => Trouble::Lasting(error),
        }
    }
}

fn roots(file: Option<&Path>) -> anyhow::Result<RootCertStore> {
    let mut roots = RootCertStore::empty();
    let Some(file) = file else {
        roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
        return Ok(roots);
    };
    let failed = || format!("cannot read --database-ca {}", file.display());
    let pem = std::fs::read(file).with_context(failed)?;
    for certificate in CertificateDer::pem_slice_iter(pem.strip_prefix(b"\xef\xbb\xbf").unwrap_or(&pem)) {
        roots.add(certificate.with_context(failed)?).with_context(failed)?;
    }
    ensure!(!roots.is_empty(), "--database-ca {} holds no PEM certificate", file.display());
    Ok(roots)
}

/// For `sslmode=prefer`, as in libpq. That mode accepts no TLS at all, so checking the certificate would add nothing.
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
