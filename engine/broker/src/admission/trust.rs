//! What the node has read from its certificate, key and token files, and fetched from issuers. It
//! may change while it runs.

use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use weirline_control::Command;

use super::JwtKeys;
use crate::Engine;
use crate::shard::Shard;

const CHECK_INTERVAL: Duration = Duration::from_secs(1);

/// The token's SHA-256.
#[derive(Clone, Copy, Debug)]
pub struct AdminToken(pub(super) [u8; 32]);

impl AdminToken {
    pub fn new(token: &str) -> AdminToken {
        AdminToken(super::identify::sha256(token))
    }
}

#[derive(Clone, Debug, Default)]
pub struct Trust {
    pub issuers: Vec<Arc<JwtKeys>>,
    /// Takes the place of the token that the node started with.
    pub admin_token: Option<AdminToken>,
    /// The pin of the node's certificate, if that can change.
    pub certificate_sha256: Option<String>,
    /// By the certificate's role, in seconds since 1970.
    pub certificate_expiry: Vec<(&'static str, u64)>,
    /// Changes of the files that could not be used.
    pub reload_failures: u64,
}

impl Engine {
    /// Called on each core. A credential that it no longer vouches for loses its streams.
    pub fn set_trust(&self, trust: Arc<Trust>) {
        self.shard.admission.verified.forget_if_changed(&self.shard.admission.trust.borrow(), &trust);
        self.shard.admission.trust.replace(trust);
        self.shard.admission.changed.notify();
    }
}

/// Keeps the pin that clients are told equal to the certificate in use. Each new session registers the pin that the
/// node started with, so this never ends.
pub(super) async fn advertise_certificate(shard: Rc<Shard>) {
    let (admission, node) = (&shard.admission, shard.address.node);
    let in_use = || admission.trust.borrow().certificate_sha256.clone();
    admission.changed.until(|| in_use().is_some()).await;
    while !shard.presence.is_leaving() {
        let changed = admission.changed.listen();
        let told = shard.state().members.get(&node).map(|member| member.profile.certificate_sha256.clone());
        if let Some((sha256, _)) = in_use().zip(told).filter(|(in_use, told)| in_use != told) {
            // If it fails, the next round asks again.
            let _ = shard.propose(Command::SetCertificate { node, sha256 }).await;
        }
        shard.runtime.timeout(CHECK_INTERVAL, changed).await;
    }
}
