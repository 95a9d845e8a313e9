//! From `sslmode` and the files beside it to a TLS client.
//!
//! It is libpq's behaviour, but that `require` checks what `verify-full` does, and that the system's authorities stand
//! in where no file names any.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, anyhow, bail, ensure};
use rustls::client::WebPkiServerVerifier;
use rustls::client::danger::ServerCertVerifier;
use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateRevocationListDer, PrivateKeyDer};
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::version::{TLS12, TLS13};
use rustls::{ClientConfig, RootCertStore, SupportedProtocolVersion};
use tokio_postgres_rustls::MakeRustlsConnect;
use x509_parser::pem::Pem;

use super::certificate::{Authorities, Verifier};
use super::hosts::Host;
use super::parameters::Parameters;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Mode {
    Disable,
    Allow,
    Prefer,
    Require,
    VerifyCa,
    VerifyFull,
}

const MODES: [(&str, Mode); 6] = [
    ("prefer", Mode::Prefer),
    ("disable", Mode::Disable),
    ("allow", Mode::Allow),
    ("require", Mode::Require),
    ("verify-ca", Mode::VerifyCa),
    ("verify-full", Mode::VerifyFull),
];
const VERSIONS: [(&str, u8); 4] = [("TLSv1.2", 2), ("TLSv1.3", 3), ("TLSv1.1", 1), ("TLSv1", 0)];

enum Roots {
    System,
    /// `~/.postgresql/root.crt`, if it is there.
    Usual(PathBuf),
    /// `sslrootcert`.
    Named(PathBuf),
    /// `--database-ca`, where an authority need not be a root.
    Flag(PathBuf),
}

pub struct Tls {
    pub mode: Mode,
    /// The handshake comes first, without asking.
    pub is_direct: bool,
    versions: Vec<&'static SupportedProtocolVersion>,
    sends_name: bool,
    roots: Roots,
    revocation_file: Option<PathBuf>,
    revocation_folder: Option<PathBuf>,
    certificate: Option<PathBuf>,
    key: PathBuf,
    key_password: Option<String>,
}

impl Tls {
    pub fn new(parameters: &Parameters, authorities: Option<&Path>) -> anyhow::Result<Tls> {
        let mut mode = parameters.choice("sslmode", &MODES)?;
        let roots = match (authorities, parameters.get("sslrootcert")) {
            (Some(file), _) => {
                mode = mode.max(Mode::Require);
                Roots::Flag(file.into())
            }
            (None, Some("system")) => {
                let is_full = mode == Mode::VerifyFull || parameters.get("sslmode").is_none();
                ensure!(is_full, "sslrootcert=system needs sslmode=verify-full");
                mode = Mode::VerifyFull;
                Roots::System
            }
            (None, Some(file)) => Roots::Named(file.into()),
            (None, None) => Roots::Usual(parameters.file("sslrootcert", ".postgresql/root.crt")),
        };
        let is_direct = parameters.choice("sslnegotiation", &[("postgres", false), ("direct", true)])?;
        ensure!(!is_direct || mode >= Mode::Require, "sslnegotiation=direct needs sslmode=require or above");
        let version = |key, usual| parameters.get(key).map_or(Ok(usual), |_| parameters.choice(key, &VERSIONS));
        let allowed = version("ssl_min_protocol_version", 2)?..=version("ssl_max_protocol_version", 3)?;
        let versions = [(3, &TLS13), (2, &TLS12)].into_iter().filter(|(minor, _)| allowed.contains(minor));
        let versions: Vec<_> = versions.map(|(_, version)| version).collect();
        ensure!(
            !versions.is_empty(),
            "ssl_min_protocol_version and ssl_max_protocol_version must allow TLSv1.2 or TLSv1.3"
        );
        let revocation_folder = parameters.get("sslcrldir").map(PathBuf::from);
        let has_file = parameters.get("sslcrl").is_some() || revocation_folder.is_none();
        let shows_certificate = parameters.choice("sslcertmode", &[("allow", true), ("disable", false)])?;
        Ok(Tls {
            mode,
            is_direct,
            versions,
            sends_name: parameters.get("sslsni").is_none_or(|flag| flag.starts_with('1')),
            roots,
            revocation_file: has_file.then(|| parameters.file("sslcrl", ".postgresql/root.crl")),
            revocation_folder,
            certificate: shows_certificate.then(|| parameters.file("sslcert", ".postgresql/postgresql.crt")),
            key: parameters.file("sslkey", ".postgresql/postgresql.key"),
            key_password: parameters.get("sslpassword").map(str::to_owned),
        })
    }

    pub fn connector(&self, host: &Host) -> anyhow::Result<MakeRustlsConnect> {
        ensure!(
            self.mode != Mode::VerifyFull || !host.name.is_empty(),
            "sslmode=verify-full needs a host beside hostaddr"
        );
        let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
        let builder = ClientConfig::builder_with_provider(provider.clone()).with_protocol_versions(&self.versions)?;
        let builder = builder.dangerous().with_custom_certificate_verifier(self.verifier(&provider)?);
        let mut config = match self.certificate.as_deref().filter(|file| file.exists()) {
            // Not `with_client_auth_cert`, which refuses the version 1 certificates of `openssl x509 -req`.
            Some(file) => {
                let key = self.private_key().with_context(|| format!("cannot use sslkey {}", self.key.display()))?;
                let identity = CertifiedKey::new(read_all(file)?, provider.key_provider.load_private_key(key)?);
                builder.with_client_cert_resolver(Arc::new(SingleCertAndKey::from(identity)))
            }
            None => builder.with_no_client_auth(),
        };
        config.enable_sni = self.sends_name;
        config.alpn_protocols = vec![b"postgresql".to_vec()];
        Ok(MakeRustlsConnect::new(config))
    }

    fn verifier(&self, provider: &Arc<CryptoProvider>) -> anyhow::Result<Arc<dyn ServerCertVerifier>> {
        let is_required = self.mode >= Mode::Require;
        let file = match &self.roots {
            Roots::Flag(file) => Some(file),
            Roots::Named(file) if is_required => Some(file),
            Roots::Named(file) | Roots::Usual(file) => Some(file).filter(|file| file.exists()),
            Roots::System => None,
        };
        if file.is_none() && is_required {
            // The name is checked even under verify-ca, since anyone can get some certificate from these.
            let mut roots = RootCertStore::empty();
            roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
            let builder = WebPkiServerVerifier::builder_with_provider(roots.into(), provider.clone());
            let verifier = builder.with_crls(self.revocations()?.unwrap_or_default()).build();
            return Ok(verifier.context("cannot use the system's authorities; name the database's in sslrootcert")?);
        }
        let authorities = file.map(|file| {
            anyhow::Ok(Authorities {
                certificates: read_all(file)?,
                needs_root: !matches!(self.roots, Roots::Flag(_)),
                revocations: self.revocations()?,
            })
        });
        let checks_name = matches!(self.mode, Mode::Require | Mode::VerifyFull);
        Ok(Arc::new(Verifier::new(provider, authorities.transpose()?, checks_name)))
    }

    /// `None` if revocation is not checked.
    fn revocations(&self) -> anyhow::Result<Option<Vec<CertificateRevocationListDer<'static>>>> {
        let mut files: Vec<_> = self.revocation_file.iter().filter(|file| file.exists()).cloned().collect();
        if let Some(folder) = &self.revocation_folder {
            for entry in folder.read_dir().with_context(|| format!("cannot read sslcrldir {}", folder.display()))? {
                // `openssl rehash` gives them names that end in .r0, .r1 and so on.
                let is_list = |ending: &str| ending.strip_prefix('r').is_some_and(|it| it.parse::<u32>().is_ok());
                files.extend(
                    Some(entry?.path()).filter(|file| file.extension().and_then(|it| it.to_str()).is_some_and(is_list)),
                );
            }
        } else if files.is_empty() {
            return Ok(None);
        }
        Ok(Some(files.iter().map(|file| read_all(file)).collect::<anyhow::Result<Vec<Vec<_>>>>()?.concat()))
    }

    fn private_key(&self) -> anyhow::Result<PrivateKeyDer<'static>> {
        let (metadata, bytes) = (self.key.metadata()?, std::fs::read(&self.key)?);
        let forbidden = if metadata.uid() == 0 { 0o037 } else { 0o077 };
        ensure!(metadata.mode() & forbidden == 0, "others may read it; chmod it to 0600, or to 0640 if root owns it");
        if let Some(block) =
            Pem::iter_from_buffer(&bytes).map_while(Result::ok).find(|it| it.label == "ENCRYPTED PRIVATE KEY")
        {
            let password = self.key_password.as_ref().context("it is encrypted; give sslpassword")?;
            let key = pkcs8::EncryptedPrivateKeyInfo::try_from(&*block.contents).and_then(|key| key.decrypt(password));
            let key = key.map_err(|error| anyhow!("sslpassword does not decrypt it: {error}"))?;
            return Ok(PrivateKeyDer::Pkcs8(key.as_bytes().to_vec().into()));
        }
        match PrivateKeyDer::from_pem_slice(&bytes).ok().or_else(|| PrivateKeyDer::try_from(bytes).ok()) {
            Some(key) => Ok(key),
            None => bail!("it is no key in PEM or DER; convert an encrypted one with `openssl pkcs8 -topk8`"),
        }
    }
}

fn read_all<T: PemObject>(file: &Path) -> anyhow::Result<Vec<T>> {
    let failed = || format!("cannot read {}", file.display());
    let pem = std::fs::read(file).with_context(failed)?;
    let items = T::pem_slice_iter(pem.strip_prefix(b"\xef\xbb\xbf").unwrap_or(&pem));
    let items: Vec<T> = items.collect::<Result<_, _>>().with_context(failed)?;
    ensure!(!items.is_empty(), "{} holds no certificate or revocation list in PEM, as it should", file.display());
    Ok(items)
}
