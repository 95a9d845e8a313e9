//! Taking ports, before any core starts. A port that another process holds is always an error.

use std::io;
use std::net::{SocketAddr, TcpListener, UdpSocket};
use std::sync::Once;

use socket2::{Domain, Socket, Type};

use crate::preflight::{PreflightError, retry_while_busy};

const BACKLOG: i32 = 4096;
pub(crate) const UDP_BUFFER_BYTES: usize = 4 << 20;
/// How often to look for a free run of ports when the system picks the first.
const RANGE_ATTEMPTS: usize = 64;

/// `count` listeners on one port, among which the kernel spreads connections. Port 0 picks a free one.
pub fn bind_tcp(address: SocketAddr, count: usize) -> Result<Vec<TcpListener>, PreflightError> {
    let bind_all = || {
        // The first listener shares its port only once it holds it. Otherwise it would quietly join the listeners
        // of another process and take a part of their connections.
        let first = listen(address, false)?;
        first.set_reuse_port(count > 1)?;
        let mut listeners = vec![TcpListener::from(first)];
        let bound = listeners[0].local_addr()?;
        while listeners.len() < count {
            listeners.push(listen(bound, true)?.into());
        }
        Ok(listeners)
    };
    retry_while_busy(io::ErrorKind::AddrInUse, bind_all).map_err(|error| bind_error("TCP", address, error))
}

fn listen(address: SocketAddr, share: bool) -> io::Result<Socket> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    socket.set_reuse_address(true)?;
    socket.set_reuse_port(share)?;
    socket.bind(&address.into())?;
    socket.listen(BACKLOG)?;
    Ok(socket)
}

/// A UDP socket with buffers large enough for QUIC at full speed.
pub fn bind_udp(address: SocketAddr) -> Result<UdpSocket, PreflightError> {
    retry_while_busy(io::ErrorKind::AddrInUse, || udp(address)).map_err(|error| bind_error("UDP", address, error))
}

/// `count` UDP sockets on consecutive ports from `first`. Port 0 picks a free run.
pub fn bind_udp_range(first: SocketAddr, count: usize) -> Result<Vec<UdpSocket>, PreflightError> {
    bind_range("UDP", first, count, udp, UdpSocket::local_addr)
}

/// `count` listeners on consecutive ports from `first`. Port 0 picks a free run.
pub fn bind_tcp_range(first: SocketAddr, count: usize) -> Result<Vec<TcpListener>, PreflightError> {
    bind_range("TCP", first, count, |address| Ok(listen(address, false)?.into()), TcpListener::local_addr)
}

fn bind_range<S>(
    protocol: &'static str,
    first: SocketAddr,
    count: usize,
    bind: fn(SocketAddr) -> io::Result<S>,
    address_of: fn(&S) -> io::Result<SocketAddr>,
) -> Result<Vec<S>, PreflightError> {
    let no_run = || PreflightError::PortRange { protocol, first, count };
    let nth = |base: u16, index: usize| Some(SocketAddr::new(first.ip(), (usize::from(base) + index).try_into().ok()?));
    let insist = |address| {
        retry_while_busy(io::ErrorKind::AddrInUse, || bind(address)).map_err(|it| bind_error(protocol, address, it))
    };
    if first.port() != 0 {
        return (0..count).map(|index| insist(nth(first.port(), index).ok_or_else(no_run)?)).collect();
    }
    for _ in 0..RANGE_ATTEMPTS {
        let mut sockets = vec![insist(first)?];
        let base = address_of(&sockets[0]).map_err(|error| bind_error(protocol, first, error))?.port();
        sockets.extend((1..count).map_while(|index| bind(nth(base, index)?).ok()));
        if sockets.len() >= count {
            return Ok(sockets);
        }
    }
    Err(no_run())
}

fn udp(address: SocketAddr) -> io::Result<UdpSocket> {
    let socket = Socket::new(Domain::for_address(address), Type::DGRAM, None)?;
    socket.bind(&address.into())?;
    if !force_buffer(&socket, libc::SO_RCVBUFFORCE) {
        socket.set_recv_buffer_size(UDP_BUFFER_BYTES)?;
    }
    if !force_buffer(&socket, libc::SO_SNDBUFFORCE) {
        socket.set_send_buffer_size(UDP_BUFFER_BYTES)?;
    }
    // The kernel reports twice what it granted.
    let granted_bytes = socket.recv_buffer_size()?.min(socket.send_buffer_size()?) / 2;
    if granted_bytes < UDP_BUFFER_BYTES {
        static WARNING: Once = Once::new();
        WARNING.call_once(|| {
            tracing::warn!(
                "UDP buffers are capped at {granted_bytes} bytes, which slows QUIC; raise them with \
                 `sysctl -w net.core.rmem_max={UDP_BUFFER_BYTES} net.core.wmem_max={UDP_BUFFER_BYTES}`"
            );
        });
    }
    Ok(socket.into())
}

/// Sets a buffer size past the system's cap, which needs CAP_NET_ADMIN.
fn force_buffer(socket: &Socket, option: libc::c_int) -> bool {
    let bytes = UDP_BUFFER_BYTES as libc::c_int;
    let descriptor = std::os::fd::AsRawFd::as_raw_fd(socket);
    let length = size_of_val(&bytes) as libc::socklen_t;
    // SAFETY: the descriptor is open, and the value is an integer of the stated length.
    unsafe { libc::setsockopt(descriptor, libc::SOL_SOCKET, option, (&raw const bytes).cast(), length) == 0 }
}

fn bind_error(protocol: &'static str, address: SocketAddr, error: io::Error) -> PreflightError {
    let advice = match error.kind() {
        io::ErrorKind::AddrInUse => return PreflightError::PortInUse { protocol, address },
        io::ErrorKind::AddrNotAvailable => "use an address of this machine (`ip address` lists them)",
        io::ErrorKind::PermissionDenied => "use a port above 1023, or grant CAP_NET_BIND_SERVICE",
        _ => "check the address",
    };
    PreflightError::Bind { protocol, address, error, advice }
}
