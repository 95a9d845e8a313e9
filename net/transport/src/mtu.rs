//! The size of datagrams.

use std::net::SocketAddr;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use quinn_proto::congestion::CubicConfig;
use quinn_proto::{EndpointConfig, MtuDiscoveryConfig, TransportConfig};

use crate::congestion::Factory;

/// The largest UDP payload of an Ethernet frame over IPv4.
const ETHERNET_PAYLOAD_BYTES: u16 = 1472;

/// What a new connection may send before its first ack: the usual ten small datagrams, or four of its largest. With less,
/// one probe for jumbo frames would fill its window.
const FIRST_WINDOW_BYTES: u64 = 12_000;
const FIRST_WINDOW_DATAGRAMS: u64 = 4;

/// The largest UDP payload that one end sends, within [`Mtu::RANGE`]. Path discovery works up to it.
#[derive(Clone, Copy, Debug)]
pub struct Mtu(pub u16);

impl Mtu {
    /// It fits a jumbo frame over IPv6 too.
    pub const DEFAULT: u16 = 8952;
    /// The same for an ordinary Ethernet frame.
    pub const ETHERNET: u16 = 1452;
    pub const RANGE: RangeInclusive<u16> = 1200..=65_000;

    /// No more than this machine's route to `remote` carries. Neither end then probes for what cannot be.
    pub fn towards(self, remote: SocketAddr) -> Mtu {
        let route = crate::kernel::route_payload_bytes(remote).unwrap_or(Mtu::ETHERNET);
        Mtu(self.0.min(route).max(*Mtu::RANGE.start()))
    }

    /// An Ethernet frame's payload is accepted, whatever this end sends.
    pub fn endpoint_config(self) -> EndpointConfig {
        let mut config = EndpointConfig::default();
        let accepted_bytes = self.0.clamp(ETHERNET_PAYLOAD_BYTES, *Mtu::RANGE.end());
        config.max_udp_payload_size(accepted_bytes).expect("QUIC allows the whole range");
        config
    }

    /// What both ends share, whatever a connection is for.
    pub fn transport_config(self) -> TransportConfig {
        let mut discovery = MtuDiscoveryConfig::default();
        // A burst of loss under load looks like a path that has shrunk, so look again soon.
        discovery.upper_bound(self.0).minimum_change(4).black_hole_cooldown(Duration::from_secs(1));
        let mut cubic = CubicConfig::default();
        cubic.initial_window(FIRST_WINDOW_BYTES.max(FIRST_WINDOW_DATAGRAMS * u64::from(self.0)));
        let mut config = TransportConfig::default();
        config
            .congestion_controller_factory(Arc::new(Factory(Arc::new(cubic))))
            .mtu_discovery_config(Some(discovery))
            // With the default, a first packet that meets a restarting server is repeated only after a second.
            .initial_rtt(Duration::from_millis(20))
            .max_concurrent_uni_streams(0u8.into())
            .datagram_receive_buffer_size(None);
        config
    }
}
