//! What the node has read from its certificate, key and token files, and fetched from issuers. It
//! may change while it runs.

use std::sync::Arc;

use super::JwtKeys;

/// The token's SHA-256.
#[derive(Clone, Copy, Debug)]
pub struct AdminToken(pub(super) [u8; 32]);

impl AdminToken {
    pub fn new(token: &str) -> AdminToken {
        AdminToken(super::sha256(token))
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
