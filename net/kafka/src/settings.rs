//! The adapter's limits. A refusal names the field as the setting `kafka.<field>`.

use std::time::Duration;

use serde::{Deserialize, Serialize};

/// The `[kafka]` table of a node's file. Counts and sizes are for each core.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    /// Whether a client that may manage a topic makes it by asking for it.
    pub auto_create_topics: bool,
    /// Open connections.
    pub connections: usize,
    /// One request, other than a produce.
    pub request_bytes: usize,
    /// All such requests that are being read or handled.
    pub request_memory_bytes: usize,
    /// Answers that clients have yet to read. Above this, fetches wait.
    pub fetch_memory_bytes: usize,
    /// For the TLS handshake, and then for SASL.
    pub login_timeout_ms: u64,
    /// For each 128 KiB of a request, and of an answer while others wait for its memory.
    pub body_timeout_ms: u64,
    /// For a connection without a request, or one whose client reads nothing.
    pub idle_timeout_ms: u64,
    /// How long requests in flight may take once the node is stopping.
    pub drain_ms: u64,
}

impl Default for Settings {
    fn default() -> Settings {
        Settings {
            auto_create_topics: true,
            connections: 4096,
            request_bytes: 4 << 20,
            request_memory_bytes: 64 << 20,
            fetch_memory_bytes: 64 << 20,
            login_timeout_ms: 10_000,
            body_timeout_ms: 10_000,
            idle_timeout_ms: 600_000,
            drain_ms: 5_000,
        }
    }
}

impl Settings {
    /// Refuses values that cannot work, naming the setting.
    pub fn check(&self) -> Result<(), String> {
        let values = [
            ("connections", self.connections as u64),
            ("request_bytes", self.request_bytes as u64),
            ("request_memory_bytes", self.request_memory_bytes as u64),
            ("fetch_memory_bytes", self.fetch_memory_bytes as u64),
            ("login_timeout_ms", self.login_timeout_ms),
            ("body_timeout_ms", self.body_timeout_ms),
            ("idle_timeout_ms", self.idle_timeout_ms),
            ("drain_ms", self.drain_ms),
        ];
        let wrong = values.iter().find(|(_, value)| !(1..=u32::MAX.into()).contains(value));
        wrong.map_or(Ok(()), |(name, _)| Err(format!("kafka.{name} must be from 1 to {}", u32::MAX)))
    }

    pub(crate) fn body_timeout(&self) -> Duration {
        Duration::from_millis(self.body_timeout_ms)
    }

    pub(crate) fn idle_timeout(&self) -> Duration {
        Duration::from_millis(self.idle_timeout_ms)
    }
}
