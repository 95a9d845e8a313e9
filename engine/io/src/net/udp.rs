//! quinn's UDP socket on a core, with segmentation and receive offload.
//!
//! quinn wants everything `Send`, while a wait on a descriptor belongs to one core. [`OnCore`] bridges the two by
//! checking the thread at each use.

use std::cell::{RefCell, RefMut};
use std::future::poll_fn;
use std::io::{self, IoSliceMut};
use std::mem::ManuallyDrop;
use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::os::fd::AsRawFd;
use std::pin::Pin;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};
use std::task::{Context, Poll, ready};
use std::thread::ThreadId;

use quinn::{AsyncUdpSocket, UdpPoller};
use quinn_udp::{EcnCodepoint, RecvMeta, Transmit, UdpSocketState};
use weirline_runtime::Queue;
use weirline_wire::{Datagrams, Mtu, Train};

use crate::readiness::{Interest, Readiness};

type Route = (SocketAddr, Option<EcnCodepoint>, Option<IpAddr>);

#[derive(Debug)]
pub(super) struct CoreUdpSocket {
    readable: OnCore<Readiness>,
    train: OnCore<Train<Route>>,
    socket: UdpSocket,
    state: UdpSocketState,
    /// Whether the last send found the buffer full. Until one does, nobody asks the kernel before sending.
    full: AtomicBool,
    mtu: Mtu,
}

impl CoreUdpSocket {
    /// `queue` is that of the endpoint's drivers, so that what they leave waiting is sent right after their turn.
    pub(super) fn new(socket: UdpSocket, mtu: Mtu, queue: Queue) -> io::Result<Arc<CoreUdpSocket>> {
        let state = UdpSocketState::new((&socket).into())?;
        let readable = OnCore::new(Readiness::new(socket.as_raw_fd(), Interest::Read)?);
        let (train, full) = (OnCore::new(Train::default()), AtomicBool::new(false));
        let socket = Arc::new(CoreUdpSocket { readable, train, socket, state, full, mtu });
        crate::spawn_in(queue, send_what_is_left(Arc::downgrade(&socket)));
        Ok(socket)
    }

    fn send(&self, datagrams: Datagrams<'_, Route>) -> io::Result<()> {
        let Datagrams { route: (destination, ecn, src_ip), segment_bytes: segment_size, contents } = datagrams;
        let result =
            self.state.send((&self.socket).into(), &Transmit { destination, ecn, contents, segment_size, src_ip });
        self.full.store(result.is_err(), Ordering::Relaxed);
        result
    }
}

async fn send_what_is_left(socket: Weak<CoreUdpSocket>) {
    let left = |context: &mut Context<'_>| match socket.upgrade() {
        Some(socket) => socket.clone().train.get().poll_left(context).map(|()| Some(socket)),
        None => Poll::Ready(None),
    };
    while let Some(socket) = poll_fn(left).await {
        if socket.train.get().flush(|datagrams| socket.send(datagrams)).is_err() {
            let mut poller = Poller { writable: None, socket };
            let _ = poll_fn(|context| Pin::new(&mut poller).poll_writable(context)).await;
        }
    }
}

impl AsyncUdpSocket for CoreUdpSocket {
    fn create_io_poller(self: Arc<Self>) -> Pin<Box<dyn UdpPoller>> {
        Box::pin(Poller { writable: None, socket: self })
    }

    fn try_send(&self, transmit: &Transmit<'_>) -> io::Result<()> {
        let route = (transmit.destination, transmit.ecn, transmit.src_ip);
        let datagrams = Datagrams { route, segment_bytes: transmit.segment_size, contents: transmit.contents };
        self.train.get().offer(datagrams, self.state.max_gso_segments(), |datagrams| self.send(datagrams))
    }

    fn poll_recv(
        &self,
        context: &mut Context<'_>,
        buffers: &mut [IoSliceMut<'_>],
        meta: &mut [RecvMeta],
    ) -> Poll<io::Result<usize>> {
        // Under a flood this is the core's inner loop, and a finished write should not wait for it to end.
        crate::disk::collect_completions();
        self.readable.get().poll_io(context, || {
            // Any other error would end the endpoint and all of its connections. It is an ICMP report or a
            // passing lack of memory, and QUIC copes with a lost datagram.
            self.state.recv((&self.socket).into(), buffers, meta).map_err(|_| io::ErrorKind::WouldBlock.into())
        })
    }

    fn local_addr(&self) -> io::Result<SocketAddr> {
        self.socket.local_addr()
    }

    fn max_transmit_segments(&self) -> usize {
        self.mtu.send_segments(self.state.max_gso_segments())
    }

    fn max_receive_segments(&self) -> usize {
        self.mtu.receive_segments(self.state.gro_segments())
    }

    fn may_fragment(&self) -> bool {
        self.state.may_fragment()
    }
}

/// One connection's wait for room in the send buffer.
#[derive(Debug)]
struct Poller {
    writable: Option<OnCore<Readiness>>,
    socket: Arc<CoreUdpSocket>,
}

impl UdpPoller for Poller {
    fn poll_writable(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        if self.socket.full.load(Ordering::Relaxed) {
            let descriptor = self.socket.socket.as_raw_fd();
            let writable = match &mut self.writable {
                Some(writable) => writable,
                empty => empty.insert(OnCore::new(Readiness::new(descriptor, Interest::Write)?)),
            };
            ready!(writable.get().poll_ready(context))?;
            self.socket.full.store(false, Ordering::Relaxed);
        }
        Poll::Ready(Ok(()))
    }
}

/// A value that may be held by any thread but is used only by the one that made it.
struct OnCore<T> {
    value: ManuallyDrop<RefCell<T>>,
    thread: ThreadId,
}

// SAFETY: the value is reached, and dropped, only after a check that this is the thread that made it.
unsafe impl<T> Send for OnCore<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for OnCore<T> {}

thread_local! {
    static THREAD: ThreadId = std::thread::current().id();
}

impl<T> OnCore<T> {
    fn new(value: T) -> OnCore<T> {
        OnCore { value: ManuallyDrop::new(RefCell::new(value)), thread: THREAD.with(|id| *id) }
    }

    fn is_home(&self) -> bool {
        THREAD.with(|id| *id == self.thread)
    }

    fn get(&self) -> RefMut<'_, T> {
        assert!(self.is_home(), "a QUIC endpoint is driven only by the core that made it");
        self.value.borrow_mut()
    }
}

impl<T> Drop for OnCore<T> {
    fn drop(&mut self) {
        if self.is_home() {
            // SAFETY: this is the value's only drop. On another thread it is leaked instead.
            unsafe { ManuallyDrop::drop(&mut self.value) }
        }
    }
}

impl<T> std::fmt::Debug for OnCore<T> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("OnCore").field("thread", &self.thread).finish_non_exhaustive()
    }
}
