//! The adapter's limits. A refusal names the field as the setting `http.<field>`.

use std::time::Duration;

use serde::{Deserialize, Serialize};

/// The `[http]` table of a node's file. Counts and sizes are for each core.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    /// Open connections.
    pub connections: usize,
    /// The request line and headers of one request.
    pub header_bytes: usize,
    /// The body of any request but a publish.
    pub json_bytes: usize,
    /// Answers that clients have yet to read. Above this, requests for more events wait.
    pub unsent_bytes: usize,
    /// For a TLS handshake, and from a request's first byte to the end of its headers.
    pub header_timeout_ms: u64,
    /// For each 256 KiB of a body, and for memory to hold a body or an answer.
    pub body_timeout_ms: u64,
    /// For a connection without a request, or one whose client reads nothing.
    pub idle_timeout_ms: u64,
    /// The longest silence on an event stream.
    pub keep_alive_ms: u64,
    /// How long requests in flight may take once the node is stopping.
    pub drain_ms: u64,
    /// Host names to accept under `local_only`, beside `localhost` and loopback addresses.
    pub allowed_hosts: Vec<String>,
    /// Only the loopback address guards the API, so requests that a foreign web page caused are refused.
    #[serde(skip)]
    pub local_only: bool,
}

impl Default for Settings {
    fn default() -> Settings {
        Settings {
            connections: 4096,
            header_bytes: 64 << 10,
            json_bytes: 4 << 20,
            unsent_bytes: 64 << 20,
            header_timeout_ms: 10_000,
            body_timeout_ms: 10_000,
            idle_timeout_ms: 75_000,
            keep_alive_ms: 10_000,
            drain_ms: 10_000,
            allowed_hosts: Vec::new(),
            local_only: true,
        }
    }
}

/// A setting as a duration that neither spins a loop nor overflows an `Instant`.
pub(crate) fn duration(ms: u64) -> Duration {
    Duration::from_millis(ms.clamp(1, u64::from(u32::MAX)))
}
