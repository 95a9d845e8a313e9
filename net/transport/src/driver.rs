//! The task behind an endpoint. In each turn it sends, receives, fires timers and wakes readers, each within a bound.
//! Then it lets the readers run, so that they find their data in the cache and their answers share the next send.
//!
//! The bounds also divide a busy core. A connection may send a little more in a turn than all together may receive, so
//! a consumer that can keep up with the publishers does.

use std::cell::RefCell;
use std::future::poll_fn;
use std::io;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll};
use std::time::Instant;

use bytes::BytesMut;
use quinn_udp::RecvMeta;
use socket2::SockRef;

use crate::link::Link;
use crate::socket::{RECEIVE_BYTES, Socket};
use crate::table::Table;
use crate::{kernel, lock};

/// What one connection may send in a turn, and all of them.
const SEND_BYTES: usize = 300 << 10;
const ALL_SEND_BYTES: usize = 1 << 20;
/// A call to the kernel takes about as long as this many bytes.
const CALL_BYTES: usize = 4096;
/// What a turn may receive to keep the socket from overflowing. It then waits in its connection, within its window.
const RELIEF_BYTES: usize = 2 << 20;

thread_local! {
    static OUTGOING: RefCell<Vec<u8>> = const { RefCell::new(Vec::new()) };
}

/// What a driver needs of its runtime.
pub trait Host {
    /// It does not block.
    fn socket(&self) -> SockRef<'_>;

    /// Calls `attempt` if datagrams may wait. Pending if it did not, or if that ended with `WouldBlock`.
    fn poll_read(&mut self, context: &mut Context<'_>, attempt: impl FnMut(SockRef<'_>) -> io::Result<()>) -> Poll<()>;

    /// The same for room to send.
    fn poll_write(&mut self, context: &mut Context<'_>, attempt: impl FnMut(SockRef<'_>) -> io::Result<()>)
    -> Poll<()>;

    /// Ready from `deadline` on. Each call replaces the deadline before.
    fn poll_timer(&mut self, context: &mut Context<'_>, deadline: Instant) -> Poll<()>;

    /// Ends after the tasks that are ready have run.
    fn yield_now() -> impl Future<Output = ()> + Send;
}

pub struct Driver<H> {
    host: H,
    socket: Socket,
    table: Arc<Mutex<Table>>,
    received: Vec<(RecvMeta, BytesMut)>,
}

impl<H: Host> Driver<H> {
    pub(crate) fn new(host: H, socket: Socket, table: Arc<Mutex<Table>>) -> Driver<H> {
        Driver { host, socket, table, received: Vec::new() }
    }

    /// Ends when the endpoint and all of its connections have.
    pub async fn run(mut self) {
        let table = self.table.clone();
        while poll_fn(|context| self.turn(context, &mut lock(&table))).await {
            H::yield_now().await;
        }
    }

    /// Pending if nothing is left to do, and otherwise whether the driver is still needed.
    fn turn(&mut self, context: &mut Context<'_>, table: &mut Table) -> Poll<bool> {
        lock(&table.agenda).driver = None;
        self.send(context, table);
        let may_receive = self.receive(context, table);
        table.fire_timers(Instant::now());
        let has_arrivals = table.wake_readers(RECEIVE_BYTES);
        let is_due = table.next_alarm().is_some_and(|alarm| self.host.poll_timer(context, alarm).is_ready());

        let mut agenda = lock(&table.agenda);
        let may_send = !(agenda.senders.is_empty() && table.responses.is_empty());
        let may_send = if self.socket.is_blocked() { self.unblock(context) } else { may_send };
        if may_send || may_receive || has_arrivals || is_due {
            return Poll::Ready(true);
        }
        if !table.is_owned && table.quic.open_connections() == 0 {
            return Poll::Ready(false);
        }
        agenda.driver = Some(context.waker().clone());
        Poll::Pending
    }

    fn unblock(&mut self, context: &mut Context<'_>) -> bool {
        self.host.poll_write(context, |socket| self.socket.unblock(&socket)).is_ready()
    }

    fn send(&mut self, context: &mut Context<'_>, table: &mut Table) {
        if self.socket.is_blocked() && !self.unblock(context) {
            return;
        }
        while !self.socket.is_blocked()
            && let Some((transmit, contents)) = table.responses.pop_front()
        {
            self.socket.send(&self.host.socket(), transmit, &contents);
        }
        let (mut senders, mut spent_bytes) = (lock(&table.agenda).senders.len(), 0);
        while senders > 0 && spent_bytes < ALL_SEND_BYTES && !self.socket.is_blocked() {
            senders -= 1;
            let handle = lock(&table.agenda).senders.pop_front();
            if let Some(shared) = handle.and_then(|handle| table.link(handle)) {
                let mut link = lock(&shared);
                link.is_queued = false;
                spent_bytes += OUTGOING.with_borrow_mut(|contents| self.send_for(&mut link, contents));
                table.settle(&mut link);
            }
        }
    }

    /// Tells what it spent. A connection with more to send goes to the back of the agenda.
    fn send_for(&mut self, link: &mut Link, contents: &mut Vec<u8>) -> usize {
        let (now, mut spent_bytes) = (Instant::now(), 0);
        while spent_bytes < SEND_BYTES && !self.socket.is_blocked() {
            contents.clear();
            let segments = self.socket.segments(link.quic.current_mtu());
            let Some(transmit) = link.quic.poll_transmit(now, segments, contents) else { return spent_bytes };
            spent_bytes += transmit.size.max(CALL_BYTES);
            self.socket.send(&self.host.socket(), transmit, contents);
        }
        link.queue();
        spent_bytes
    }

    /// Tells whether more may wait.
    fn receive(&mut self, context: &mut Context<'_>, table: &mut Table) -> bool {
        let mut spent_bytes = 0;
        let attempt = |socket: SockRef<'_>| loop {
            let may_have_more = self.socket.receive(&socket, &mut self.received);
            let now = Instant::now();
            spent_bytes += CALL_BYTES;
            for (meta, datagrams) in self.received.drain(..) {
                spent_bytes += meta.len.max(CALL_BYTES / 2);
                table.receive(now, &meta, datagrams);
            }
            if !may_have_more {
                return Err(io::ErrorKind::WouldBlock.into());
            }
            if spent_bytes >= RELIEF_BYTES || spent_bytes >= RECEIVE_BYTES * 7 / 8 && !kernel::is_half_full(&socket) {
                return Ok(());
            }
        };
        self.host.poll_read(context, attempt).is_ready()
    }
}

impl<H> Drop for Driver<H> {
    fn drop(&mut self) {
        lock(&self.table).abandon();
    }
}
