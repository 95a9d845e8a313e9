//! A block of loopback addresses that no other test uses. All of 127.0.0.0/8 is local on Linux.
//!
//! Owning addresses, rather than finding free ports, lets a node restart where it was with no race for its ports.

use std::net::{Ipv4Addr, SocketAddr, TcpListener};

/// Below the range that the kernel hands out, and apart from the defaults, which a developer's node may hold.
const HTTP_PORT: u16 = 17680;
const QUIC_PORT: u16 = 17700;
const PEER_PORT: u16 = 17900;
const CLAIM_PORT: u16 = 17679;

/// The addresses `127.a.b.1` to `127.a.b.254`, held until this is dropped, or a private block.
pub struct Subnet {
    prefix: [u8; 3],
    skipped: u32,
    _claim: Option<TcpListener>,
}

impl Subnet {
    pub fn claim() -> Subnet {
        crate::wait_for("a free block of loopback addresses", || {
            let prefix = [127, fastrand::u8(100..=250), fastrand::u8(..)];
            let claim = TcpListener::bind((Ipv4Addr::new(prefix[0], prefix[1], prefix[2], 1), CLAIM_PORT)).ok()?;
            Some(Subnet { prefix, skipped: 0, _claim: Some(claim) })
        })
    }

    /// `10.77.0.1` to `10.77.0.254`, for a test that has network namespaces of its own.
    pub fn private() -> Subnet {
        Subnet { prefix: [10, 77, 0], skipped: 0, _claim: None }
    }

    /// Without its first addresses, which another cluster has.
    pub fn after(self, skipped: u32) -> Subnet {
        Subnet { skipped, ..self }
    }

    pub fn ip(&self, node: u32) -> Ipv4Addr {
        let last = (self.skipped + node).try_into().expect("a node id below 255");
        Ipv4Addr::new(self.prefix[0], self.prefix[1], self.prefix[2], last)
    }

    pub fn http(&self, node: u32) -> SocketAddr {
        (self.ip(node), HTTP_PORT).into()
    }

    pub fn quic(&self, node: u32) -> SocketAddr {
        (self.ip(node), QUIC_PORT).into()
    }

    pub fn peer(&self, node: u32) -> SocketAddr {
        (self.ip(node), PEER_PORT).into()
    }
}
