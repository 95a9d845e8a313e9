//! The client's UDP sockets, on tokio.

use std::collections::btree_map::{BTreeMap, Entry};
use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Instant;

use socket2::{Domain, SockRef, Type};
use tokio::io::Interest;
use tokio::net::UdpSocket;
use tokio::time::Sleep;
use weirline_transport::{Endpoint, Host, Mtu};

use crate::session::Purpose;

const BUFFER_BYTES: usize = 4 * 1024 * 1024;

/// The most sockets of one kind.
const SOCKETS: usize = 16;

/// One task drives a socket, so connections are spread over as many as the runtime has threads. Consumers have sockets
/// of their own, so that no producer's answer waits behind deliveries.
#[derive(Default)]
pub(crate) struct Endpoints {
    made: BTreeMap<(Kind, usize), Endpoint>,
    connections: usize,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Kind {
    is_ipv6: bool,
    is_for_consumers: bool,
    mtu: u16,
}

impl Endpoints {
    /// The endpoint for one more connection.
    pub fn next(&mut self, remote: SocketAddr, mtu: Mtu, purpose: Purpose) -> io::Result<&Endpoint> {
        let kind = Kind { is_ipv6: remote.is_ipv6(), is_for_consumers: purpose == Purpose::Consume, mtu: mtu.0 };
        let threads = tokio::runtime::Handle::current().metrics().num_workers();
        self.connections += 1;
        Ok(match self.made.entry((kind, self.connections % threads.min(SOCKETS))) {
            Entry::Occupied(made) => made.into_mut(),
            Entry::Vacant(place) => place.insert(bind_endpoint(remote, mtu)?),
        })
    }
}

/// An endpoint from which to reach `remote`. It is public so that the bare sink's sender can have the same.
pub fn bind_endpoint(remote: SocketAddr, mtu: Mtu) -> io::Result<Endpoint> {
    let any: SocketAddr =
        if remote.is_ipv6() { (Ipv6Addr::UNSPECIFIED, 0).into() } else { (Ipv4Addr::UNSPECIFIED, 0).into() };
    let socket = socket2::Socket::new(Domain::for_address(any), Type::DGRAM, None)?;
    // The system may grant less, which costs speed and nothing else.
    let _ = socket.set_recv_buffer_size(BUFFER_BYTES);
    let _ = socket.set_send_buffer_size(BUFFER_BYTES);
    socket.set_nonblocking(true)?;
    socket.bind(&any.into())?;
    let host = TokioHost {
        socket: UdpSocket::from_std(socket.into())?,
        timer: Box::pin(tokio::time::sleep(Default::default())),
    };
    let (endpoint, driver) = Endpoint::new(host, mtu.endpoint_config(), None)?;
    tokio::spawn(driver.run());
    Ok(endpoint)
}

struct TokioHost {
    socket: UdpSocket,
    timer: Pin<Box<Sleep>>,
}

impl Host for TokioHost {
    fn socket(&self) -> SockRef<'_> {
        SockRef::from(&self.socket)
    }

    fn poll_read(
        &mut self,
        context: &mut Context<'_>,
        mut attempt: impl FnMut(SockRef<'_>) -> io::Result<()>,
    ) -> Poll<()> {
        while ready!(self.socket.poll_recv_ready(context)).is_ok()
            && self.socket.try_io(Interest::READABLE, || attempt(self.socket())).is_err()
        {}
        Poll::Ready(())
    }

    fn poll_write(
        &mut self,
        context: &mut Context<'_>,
        mut attempt: impl FnMut(SockRef<'_>) -> io::Result<()>,
    ) -> Poll<()> {
        while ready!(self.socket.poll_send_ready(context)).is_ok()
            && self.socket.try_io(Interest::WRITABLE, || attempt(self.socket())).is_err()
        {}
        Poll::Ready(())
    }

    fn poll_timer(&mut self, context: &mut Context<'_>, deadline: Instant) -> Poll<()> {
        if self.timer.deadline() != deadline.into() {
            self.timer.as_mut().reset(deadline.into());
        }
        self.timer.as_mut().poll(context)
    }

    fn yield_now() -> impl Future<Output = ()> + Send {
        tokio::task::yield_now()
    }
}
