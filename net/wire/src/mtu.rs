//! The size of datagrams, and how many of them fit one call to the kernel.

use std::ops::RangeInclusive;

use crate::train::MAX_SEND_BYTES;

/// The largest UDP payload of an Ethernet frame over IPv4.
const ETHERNET_PAYLOAD_BYTES: u16 = 1472;
/// The most that the kernel merges into one receive.
const MAX_RECEIVE_BYTES: usize = 1 << 16;

/// The largest UDP payload that one end sends.
#[derive(Clone, Copy, Debug)]
pub struct Mtu(pub u16);

impl Mtu {
    /// It fits an Ethernet frame over IPv6 too.
    pub const DEFAULT: u16 = 1452;
    pub const RANGE: RangeInclusive<u16> = 1200..=65_000;

    /// The largest payload to receive. An Ethernet frame's is accepted, whatever this end sends.
    pub fn accepted_bytes(self) -> u16 {
        self.0.max(ETHERNET_PAYLOAD_BYTES)
    }

    /// The datagrams of one segmented send, where the socket would take `most`.
    pub fn send_segments(self, most: usize) -> usize {
        most.min(MAX_SEND_BYTES / usize::from(self.0)).max(1)
    }

    /// The datagrams of the accepted size that a buffer for one merged receive must hold.
    pub fn receive_segments(self, most: usize) -> usize {
        most.min(MAX_RECEIVE_BYTES.div_ceil(self.accepted_bytes().into()))
    }
}
