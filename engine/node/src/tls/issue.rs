//! Makes the authorities and certificates of `weirline cert`. Running it again changes only what needs changing.
//!
//! Nodes and clients have an authority each, so that no client can pass for a node. A certificate that is renewed
//! keeps its key, so one rename puts it in use.

use std::collections::BTreeSet;
use std::fs::{self, DirBuilder, File, OpenOptions};
use std::io::{self, Write};
use std::net::IpAddr;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use rcgen::ExtendedKeyUsagePurpose::{ClientAuth, ServerAuth};
use rcgen::{BasicConstraints, CertificateParams, DistinguishedName, DnType, IsCa, Issuer, KeyPair, KeyUsagePurpose};
use rustls::pki_types::{CertificateDer, UnixTime};
use x509_parser::prelude::{FromDer, GeneralName, X509Certificate};

use super::material::{Source, validity};
use crate::NodeError;

pub(super) const PRIVATE: u32 = 0o600;
const PUBLIC: u32 = 0o644;
const DAY_S: u64 = 86_400;
const AUTHORITY_DAYS: u64 = 3650;
/// A certificate is renewed with this much left, or with a third of its life if that is less.
const RENEW_S: u64 = 30 * DAY_S;
/// Lets a host whose clock is behind take a new certificate.
const BACKDATE_S: u64 = 3600;

/// What `directory` should hold.
#[derive(Clone, Debug)]
pub struct CertificateOrder {
    pub directory: PathBuf,
    /// Each node's name, which must be fit for a file, and its host names and addresses.
    pub nodes: Vec<(String, Vec<String>)>,
    pub clients: Vec<String>,
    pub days: u64,
    /// Renews the named certificates even if they are not near their end.
    pub renew: bool,
}

struct Authority {
    issuer: Issuer<'static, KeyPair>,
    certificate: CertificateDer<'static>,
}

struct Issuing<'a> {
    order: &'a CertificateOrder,
    written: Vec<PathBuf>,
}

/// Carries out `order`, and gives the files that it wrote.
pub fn issue_certificates(order: &CertificateOrder) -> Result<Vec<PathBuf>, NodeError> {
    let directory = &order.directory;
    // Several runs at once, one for each host, must end up with one authority.
    let lock = || make_directory(directory).and_then(|()| File::open(directory)).and_then(|it| it.lock().map(|()| it));
    let _lock = lock().map_err(|error| NodeError::file("cannot use the directory", directory, error))?;
    let mut issuing = Issuing { order, written: Vec::new() };
    if !order.nodes.is_empty() || order.clients.is_empty() {
        let authority = issuing.authority("ca", "Weirline nodes")?;
        for (name, hosts) in &order.nodes {
            issuing.certificate(&authority, "nodes", name, hosts)?;
        }
    }
    if !order.clients.is_empty() {
        let authority = issuing.authority("client-ca", "Weirline clients")?;
        for name in &order.clients {
            issuing.certificate(&authority, "clients", name, &[])?;
        }
    }
    Ok(issuing.written)
}

fn make_directory(path: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(path)
}

/// Replaces the file at one stroke, durably.
pub(super) fn write_whole(path: &Path, text: &str, mode: u32) -> io::Result<()> {
    let partial = path.with_added_extension("partial");
    // One that a crash has left would keep its own permissions.
    let _ = fs::remove_file(&partial);
    let mut file = OpenOptions::new().write(true).create_new(true).mode(mode).open(&partial)?;
    file.write_all(text.as_bytes())?;
    file.sync_all()?;
    fs::rename(partial, path)?;
    File::open(path.parent().expect("a file lies in a directory"))?.sync_all()
}

fn parameters(common_name: &str, hosts: &[String], days: u64) -> Result<CertificateParams, rcgen::Error> {
    let mut parameters = CertificateParams::new(hosts)?;
    let now = rcgen::date_time_ymd(1970, 1, 1) + Duration::from_secs(UnixTime::now().as_secs());
    parameters.not_before = now - Duration::from_secs(BACKDATE_S);
    parameters.not_after = now + Duration::from_secs(days * DAY_S);
    parameters.distinguished_name = DistinguishedName::new();
    parameters.distinguished_name.push(DnType::CommonName, common_name);
    // The default is made from the key, and would repeat at a renewal.
    let mut serial = [0; 16];
    aws_lc_rs::rand::fill(&mut serial).map_err(|_| rcgen::Error::RingUnspecified)?;
    serial[0] = serial[0] & 0x3f | 0x40;
    parameters.serial_number = Some(serial.to_vec().into());
    Ok(parameters)
}

fn has_key(certificate: &X509Certificate<'_>, key: &KeyPair) -> bool {
    *certificate.public_key().subject_public_key.data == *key.public_key_raw()
}

fn hosts_of(certificate: &X509Certificate<'_>) -> BTreeSet<String> {
    let names = certificate.subject_alternative_name().ok().flatten().map(|found| &found.value.general_names);
    let host = |name: &GeneralName<'_>| match *name {
        GeneralName::DNSName(name) => Some(name.to_owned()),
        GeneralName::IPAddress(bytes) => {
            let address =
                <[u8; 4]>::try_from(bytes).map(IpAddr::from).or(<[u8; 16]>::try_from(bytes).map(IpAddr::from));
            address.ok().map(|address| address.to_string())
        }
        _ => None,
    };
    names.into_iter().flatten().filter_map(host).collect()
}

/// Whether the certificate at `path` is what would be issued, and is not near its end.
fn is_current(path: &Path, authority: &Authority, key: &KeyPair, hosts: &[String]) -> Option<bool> {
    let der = Source::read("certificate", path).ok()?.certificates().ok()?.swap_remove(0);
    let (from, until) = validity(&der)?;
    let (certificate, root) =
        (X509Certificate::from_der(&der).ok()?.1, X509Certificate::from_der(&authority.certificate).ok()?.1);
    let plain = |host: &String| host.parse::<IpAddr>().map_or(host.clone(), |address| address.to_string());
    Some(
        certificate.verify_signature(Some(root.public_key())).is_ok()
            && has_key(&certificate, key)
            && hosts_of(&certificate) == hosts.iter().map(plain).collect()
            && UnixTime::now().as_secs() + RENEW_S.min(until.saturating_sub(from) / 3) < until,
    )
}

impl Issuing<'_> {
    fn write(&mut self, path: &Path, text: &str, mode: u32) -> Result<(), NodeError> {
        let written = make_directory(path.parent().expect("a file lies in a directory"))
            .and_then(|()| write_whole(path, text, mode));
        written.map_err(|error| NodeError::file("cannot write", path, error))?;
        self.written.push(path.into());
        Ok(())
    }

    /// The key at `path`, which is made if there is none.
    fn key(&mut self, path: &Path) -> Result<KeyPair, NodeError> {
        if !path.exists() {
            let key = KeyPair::generate().map_err(|error| NodeError::file("cannot make", path, error))?;
            self.write(path, &key.serialize_pem(), PRIVATE)?;
        }
        let source = Source::read("the key", path)?;
        KeyPair::try_from(&source.private_key()?)
            .map_err(|_| source.fault("it is of a kind that cannot sign certificates"))
    }

    fn authority(&mut self, stem: &str, purpose: &str) -> Result<Authority, NodeError> {
        let [path, key_path] = ["pem", "key"].map(|end| self.order.directory.join(format!("{stem}.{end}")));
        if path.exists() && !key_path.exists() {
            return Err(NodeError::file("the authority", &path, format!("its key, {stem}.key, is not beside it")));
        }
        let key = self.key(&key_path)?;
        if !path.exists() {
            // Two authorities of one name could not be told apart while one replaces the other.
            let name = format!("{purpose} {}", hex::encode(&key.public_key_raw()[1..5]));
            let made = parameters(&name, &[], AUTHORITY_DAYS).and_then(|mut parameters| {
                parameters.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
                parameters.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
                parameters.self_signed(&key)
            });
            self.write(&path, &made.map_err(|error| NodeError::file("cannot make", &path, error))?.pem(), PUBLIC)?;
        }
        let source = Source::read("the authority", &path)?;
        // During a change of authority the file holds the old one too.
        let is_own =
            |der: &CertificateDer<'_>| X509Certificate::from_der(der).is_ok_and(|(_, root)| has_key(&root, &key));
        let certificate = source.certificates()?.into_iter().find(is_own);
        let certificate = certificate.ok_or_else(|| source.fault(format!("{stem}.key is not its key")))?;
        if validity(&certificate).is_none_or(|(_, until)| until <= UnixTime::now().as_secs()) {
            return Err(source.fault("it has expired; remove it, and it is made again with the same key and name"));
        }
        let issuer = Issuer::from_ca_cert_der(&certificate, key).map_err(|error| source.fault(error))?;
        Ok(Authority { issuer, certificate })
    }

    /// A node's certificate if there are `hosts`, else a client's.
    fn certificate(
        &mut self,
        authority: &Authority,
        folder: &str,
        name: &str,
        hosts: &[String],
    ) -> Result<(), NodeError> {
        let [path, key_path] = ["pem", "key"].map(|end| self.order.directory.join(format!("{folder}/{name}.{end}")));
        let key = self.key(&key_path)?;
        if !self.order.renew && is_current(&path, authority, &key, hosts) == Some(true) {
            return Ok(());
        }
        let made = parameters(name, hosts, self.order.days).and_then(|mut parameters| {
            parameters.is_ca = IsCa::ExplicitNoCa;
            parameters.use_authority_key_identifier_extension = true;
            parameters.key_usages = vec![KeyUsagePurpose::DigitalSignature];
            parameters.extended_key_usages =
                if hosts.is_empty() { vec![ClientAuth] } else { vec![ServerAuth, ClientAuth] };
            parameters.signed_by(&key, &authority.issuer)
        });
        self.write(&path, &made.map_err(|error| NodeError::file("cannot make", &path, error))?.pem(), PUBLIC)
    }
}
