//! The client's UDP socket: quinn's own, with large buffers, and with its bursts joined into larger sends.

use std::future::poll_fn;
use std::io::{self, IoSliceMut};
use std::net::{IpAddr, SocketAddr};
use std::pin::Pin;
use std::sync::{Arc, Mutex, Weak};
use std::task::{Context, Poll};

use quinn::udp::{EcnCodepoint, RecvMeta, Transmit};
use quinn::{AsyncUdpSocket, Endpoint, EndpointConfig, Runtime, TokioRuntime, UdpPoller};
use socket2::{Domain, Type};
use weirline_wire::{Datagrams, Mtu, Train};

use crate::lock;

const BUFFER_BYTES: usize = 4 * 1024 * 1024;

type Route = (SocketAddr, Option<EcnCodepoint>, Option<IpAddr>);

struct Socket {
    inner: Arc<dyn AsyncUdpSocket>,
    train: Mutex<Train<Route>>,
    mtu: Mtu,
}

/// An endpoint as the SDK's connections use it. It is public so that the bare sink's sender can have the same.
pub fn bind_endpoint(address: SocketAddr, mtu: u16) -> io::Result<Endpoint> {
    let (mtu, mut config) = (Mtu(mtu), EndpointConfig::default());
    config.max_udp_payload_size(mtu.accepted_bytes()).map_err(io::Error::other)?;
    let socket = socket2::Socket::new(Domain::for_address(address), Type::DGRAM, None)?;
    // The system may grant less, which costs speed and nothing else.
    let _ = socket.set_recv_buffer_size(BUFFER_BYTES);
    let _ = socket.set_send_buffer_size(BUFFER_BYTES);
    socket.bind(&address.into())?;
    let socket = Arc::new(Socket { inner: TokioRuntime.wrap_udp_socket(socket.into())?, train: Mutex::default(), mtu });
    tokio::spawn(send_what_is_left(Arc::downgrade(&socket)));
    Endpoint::new_with_abstract_socket(config, None, socket, Arc::new(TokioRuntime))
}

async fn send_what_is_left(socket: Weak<Socket>) {
    let left = |context: &mut Context<'_>| {
        let Some(socket) = socket.upgrade() else { return Poll::Ready(None) };
        let left = lock(&socket.train).poll_left(context);
        left.map(|()| Some(socket))
    };
    while let Some(socket) = poll_fn(left).await {
        if lock(&socket.train).flush(|datagrams| socket.send(datagrams)).is_err() {
            let mut poller = socket.inner.clone().create_io_poller();
            if poll_fn(|context| poller.as_mut().poll_writable(context)).await.is_err() {
                return;
            }
        }
    }
}

impl Socket {
    fn send(&self, Datagrams { route, segment_bytes, contents }: Datagrams<'_, Route>) -> io::Result<()> {
        let (destination, ecn, src_ip) = route;
        self.inner.try_send(&Transmit { destination, ecn, contents, segment_size: segment_bytes, src_ip })
    }
}

impl AsyncUdpSocket for Socket {
    fn create_io_poller(self: Arc<Self>) -> Pin<Box<dyn UdpPoller>> {
        self.inner.clone().create_io_poller()
    }

    fn try_send(&self, transmit: &Transmit<'_>) -> io::Result<()> {
        let &Transmit { destination, ecn, contents, segment_size, src_ip } = transmit;
        let datagrams = Datagrams { route: (destination, ecn, src_ip), segment_bytes: segment_size, contents };
        lock(&self.train).offer(datagrams, self.inner.max_transmit_segments(), |datagrams| self.send(datagrams))
    }

    fn poll_recv(
        &self,
        context: &mut Context<'_>,
        buffers: &mut [IoSliceMut<'_>],
        meta: &mut [RecvMeta],
    ) -> Poll<io::Result<usize>> {
        self.inner.poll_recv(context, buffers, meta)
    }

    fn local_addr(&self) -> io::Result<SocketAddr> {
        self.inner.local_addr()
    }

    fn max_transmit_segments(&self) -> usize {
        self.mtu.send_segments(self.inner.max_transmit_segments())
    }

    fn max_receive_segments(&self) -> usize {
        self.mtu.receive_segments(self.inner.max_receive_segments())
    }

    fn may_fragment(&self) -> bool {
        self.inner.may_fragment()
    }
}

impl std::fmt::Debug for Socket {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.inner.fmt(f)
    }
}
