//! What Linux tells about a route and a socket. Elsewhere the answers are unknown, which costs only speed.

#[cfg(target_os = "linux")]
pub(crate) use linux::{is_half_full, route_payload_bytes};

#[cfg(not(target_os = "linux"))]
pub(crate) fn route_payload_bytes(_: std::net::SocketAddr) -> Option<u16> {
    None
}

#[cfg(not(target_os = "linux"))]
pub(crate) fn is_half_full(_: &socket2::Socket) -> bool {
    false
}

#[cfg(target_os = "linux")]
mod linux {
    use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
    use std::os::fd::AsRawFd;

    /// Those of IPv6 and UDP. IPv4's are smaller.
    const HEADER_BYTES: u32 = 48;

    /// The largest UDP payload that the route to `remote` takes. Nothing is sent.
    pub(crate) fn route_payload_bytes(remote: SocketAddr) -> Option<u16> {
        let (any, level, name): (SocketAddr, _, _) = match remote {
            SocketAddr::V4(_) => ((Ipv4Addr::UNSPECIFIED, 0).into(), libc::IPPROTO_IP, libc::IP_MTU),
            SocketAddr::V6(_) => ((Ipv6Addr::UNSPECIFIED, 0).into(), libc::IPPROTO_IPV6, libc::IPV6_MTU),
        };
        let socket = UdpSocket::bind(any).ok()?;
        socket.connect(remote).ok()?;
        let [frame_bytes] = option(&socket, level, name)?;
        Some(u16::try_from(frame_bytes.saturating_sub(HEADER_BYTES)).unwrap_or(u16::MAX))
    }

    /// Whether unread datagrams take more than half of the receive buffer.
    pub(crate) fn is_half_full(socket: &socket2::Socket) -> bool {
        option(socket, libc::SOL_SOCKET, libc::SO_MEMINFO).is_some_and(|[queued, capacity]| queued > capacity / 2)
    }

    /// The first numbers of a socket option.
    fn option<const COUNT: usize>(
        socket: &impl AsRawFd,
        level: libc::c_int,
        name: libc::c_int,
    ) -> Option<[u32; COUNT]> {
        let mut values = [0; COUNT];
        let mut length = size_of_val(&values) as libc::socklen_t;
        // SAFETY: the descriptor is open, and `values` has the stated length.
        let status =
            unsafe { libc::getsockopt(socket.as_raw_fd(), level, name, values.as_mut_ptr().cast(), &mut length) };
        (status == 0).then_some(values)
    }
}
