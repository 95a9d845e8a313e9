//! The `[tls]` files of a running node.

use weirline_broker::Trust;

use super::Credentials;
use super::live::Live;
use super::material::{Material, Sources};
use crate::NodeError;
use crate::config::TlsTable;
use crate::watched::Watched;

pub(crate) struct Certificates {
    table: TlsTable,
    watched: Watched<Sources>,
    credentials: Credentials,
    /// The name that clients are told, which the certificate must have.
    host: String,
}

impl Certificates {
    pub(crate) fn new(table: TlsTable, credentials: &Credentials, host: &str) -> Certificates {
        for defect in credentials.live.get().defects(host).iter().flatten() {
            tracing::warn!(defect, "tls.certificate_file may be refused");
        }
        let watched = Watched::new(credentials.sources.clone());
        Certificates { table, watched, credentials: credentials.clone(), host: host.into() }
    }

    /// Looks at the files once, and says whether new ones were put in use.
    pub(crate) fn poll(&mut self) -> Result<bool, String> {
        self.watched.poll(Sources::read(&self.table), |sources| replace(&self.credentials.live, sources, &self.host))
    }

    /// Whether a listener asks for certificates is fixed at its start, so an authority can change but not come or go.
    pub(crate) fn can_become(&self, table: &TlsTable) -> bool {
        let shape = |table: &TlsTable| (table.peer_ca_file.is_some(), table.client_ca_file.is_some());
        shape(&self.table) == shape(table)
    }

    /// Puts the files of `table` in use now, and watches those from then on.
    pub(crate) fn switch_to(&mut self, table: &TlsTable) -> Result<(), NodeError> {
        let sources = Sources::read(table)?;
        replace(&self.credentials.live, &sources, &self.host)?;
        (self.table, self.watched) = (table.clone(), Watched::new(sources));
        Ok(())
    }

    pub(crate) fn describe(&self, trust: &mut Trust) {
        trust.certificate_sha256 = Some(self.credentials.pin());
        trust.certificate_expiry = self.credentials.live.get().expiry();
    }
}

/// Puts new material in use, unless others would refuse it. A defect of its names or authority that the old one has
/// too is how the operator wants it.
fn replace(live: &Live, sources: &Sources, host: &str) -> Result<(), NodeError> {
    let (new, old) = (Material::parse(sources)?, live.get());
    let ([dates, names, authority], [_, old_names, old_authority]) = (new.defects(host), old.defects(host));
    let dates = dates.filter(|_| new.certified.cert != old.certified.cert);
    let defect = dates.or(names.filter(|_| old_names.is_none())).or(authority.filter(|_| old_authority.is_none()));
    if let Some(defect) = defect {
        return Err(sources.certificate.fault(defect));
    }
    live.set(new);
    Ok(())
}
