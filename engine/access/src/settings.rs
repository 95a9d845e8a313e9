//! What the entrance is told at start.

use serde::Deserialize;

#[derive(Clone)]
pub struct Settings {
    /// Its presence turns authentication on.
    pub admin_token: Option<String>,
    /// How long a node admits tokens without word from the control leader (`auth.max_stale_ms`).
    pub max_stale_ms: u64,
    pub audit: AuditSettings,
}

/// The `[audit]` table of a node's file.
#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct AuditSettings {
    /// By default, whenever authentication is on.
    pub enabled: Option<bool>,
    pub retention_ms: u64,
    pub retention_bytes: u64,
    /// For each core, and for callers with and without a credential apart.
    pub denials_per_s: u64,
}

impl Default for AuditSettings {
    fn default() -> AuditSettings {
        AuditSettings { enabled: None, retention_ms: 90 * 86_400_000, retention_bytes: 768 << 20, denials_per_s: 20 }
    }
}
