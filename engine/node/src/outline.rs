//! What a node's settings amount to, for a tool that examines the host. Nothing is bound, locked or written.

use std::path::{Path, PathBuf};

use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;

use crate::config::{Config, read_text};
use crate::tls::Credentials;
use crate::{Flags, NodeError};

pub struct Outline {
    pub cores: usize,
    pub data_dirs: Vec<PathBuf>,
    /// Of the node's own HTTP API.
    pub url: String,
    pub admin_token: Option<String>,
    /// The authority of the cluster's nodes.
    pub ca_file: Option<PathBuf>,
    /// Each certificate file, and when its first certificate expires, in seconds since 1970.
    pub expiries: Vec<(PathBuf, i64)>,
    /// The id and peer address of every other seed.
    pub seeds: Vec<(u32, String)>,
}

impl Outline {
    /// Fails where `serve` would refuse the settings, the token, the JWT keys or the certificates.
    pub fn load(flags: &Flags) -> Result<Outline, NodeError> {
        let config = Config::load(flags)?;
        let tls = config.tls.as_ref();
        tls.map(Credentials::from_files).transpose()?;
        crate::reload::check_issuers(&config)?;
        let ca_file = tls.and_then(|tls| tls.peer_ca_file.clone());
        let certificates = tls.map(|tls| tls.certificate_file.clone()).into_iter().chain(ca_file.clone());
        let seeds = config.broker.cluster.iter().flat_map(|cluster| &cluster.seeds);
        Ok(Outline {
            cores: config.cpus.len(),
            data_dirs: config.broker.data_dirs.clone(),
            url: format!("http{}://{}", if tls.is_some() { "s" } else { "" }, config.advertised(config.http_address)),
            admin_token: config.broker.admin_token.clone(),
            ca_file,
            expiries: certificates.filter_map(|path| Some((path.clone(), expiry(&path)?))).collect(),
            seeds: seeds.filter(|seed| *seed.0 != config.broker.node).map(|(id, peer)| (id.0, peer.clone())).collect(),
        })
    }
}

fn expiry(path: &Path) -> Option<i64> {
    let certificate = CertificateDer::from_pem_slice(read_text("a certificate", path).ok()?.as_bytes()).ok()?;
    Some(x509_parser::parse_x509_certificate(&certificate).ok()?.1.validity().not_after.timestamp())
}
