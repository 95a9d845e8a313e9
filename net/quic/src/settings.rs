//! The adapter's limits, each for one core.

use std::io;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use weirline_io::QuicSettings;
use weirline_transport::ServerConfig;

use crate::share::SMALLEST_SHARE_BYTES;

/// What waits for one handshake that has not been looked at, and for all of them.
const EARLY_BYTES: u64 = 16 * 1024;
const ALL_EARLY_BYTES: u64 = 4 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    /// Connections past their hello. One more is refused.
    pub connections: usize,
    /// Connections before their hello. Beyond a quarter of it a client must prove its address; one more is refused.
    pub handshakes: usize,
    /// Consumers on one connection.
    pub consumers_per_connection: u32,
    /// For the handshake and the hello together, and for a stream's attach.
    pub hello_timeout_ms: u64,
    /// In each such period a frame that has begun must end, or grow by 128 KiB.
    pub body_timeout_ms: u64,
    /// The batches that one connection may have unanswered.
    pub window_batches: usize,
    /// The same in bytes.
    pub window_bytes: usize,
    /// Shared among the busy publishers, for bytes that have arrived and are not yet read.
    pub receive_memory_bytes: usize,
    /// Shared among the busy consumers, for deliveries that are sent and have not yet arrived.
    pub send_memory_bytes: usize,
    /// How long a shutdown waits for answers in flight.
    pub drain_ms: u64,
}

impl Default for Settings {
    fn default() -> Settings {
        Settings {
            connections: 10_000,
            handshakes: 1024,
            consumers_per_connection: 16,
            hello_timeout_ms: 10_000,
            body_timeout_ms: 5_000,
            window_batches: 1024,
            window_bytes: 16 << 20,
            receive_memory_bytes: 32 << 20,
            send_memory_bytes: 32 << 20,
            drain_ms: 5_000,
        }
    }
}

impl Settings {
    /// Refuses values that cannot work, naming the setting.
    pub fn check(&self) -> Result<(), String> {
        let values = [
            ("connections", self.connections as u64),
            ("handshakes", self.handshakes as u64),
            ("consumers_per_connection", self.consumers_per_connection.into()),
            ("hello_timeout_ms", self.hello_timeout_ms),
            ("body_timeout_ms", self.body_timeout_ms),
            ("window_batches", self.window_batches as u64),
            ("window_bytes", self.window_bytes as u64),
        ];
        if let Some((name, _)) = values.iter().find(|(_, value)| !(1..=u32::MAX.into()).contains(value)) {
            return Err(format!("quic.{name} must be from 1 to {}", u32::MAX));
        }
        if self.consumers_per_connection > 1024 {
            return Err("quic.consumers_per_connection must be at most 1024".to_owned());
        }
        Ok(())
    }

    /// The configuration for the endpoint that [`serve`](crate::serve) is given: the shared transport settings, cut
    /// down to what a connection may use before its hello, with this protocol's name and without 0-RTT.
    pub fn server_config(&self, quic: &QuicSettings, mut tls: rustls::ServerConfig) -> io::Result<ServerConfig> {
        tls.alpn_protocols = vec![crate::ALPN.to_vec()];
        tls.max_early_data_size = 0;
        let mut transport = quic.transport();
        transport.max_concurrent_bidi_streams(1u8.into()).receive_window((SMALLEST_SHARE_BYTES as u32).into());
        let mut config = quic.server_config(tls)?;
        config
            .transport_config(Arc::new(transport))
            .max_incoming(self.handshakes)
            .incoming_buffer_size(EARLY_BYTES)
            .incoming_buffer_size_total(ALL_EARLY_BYTES);
        Ok(config)
    }
}
