//! One connection's state, which its handles and the driver share, and who waits for what in it.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Waker};
use std::time::Instant;

use bytes::Bytes;
use quinn_proto::{ConnectionError, ConnectionHandle, Event, StreamEvent, StreamId, VarInt};
use rustc_hash::FxHashMap;

use crate::{congestion, lock};

/// The connections that may have something to send, in turn, and the driver that sends it.
#[derive(Default)]
pub(crate) struct Agenda {
    pub senders: VecDeque<ConnectionHandle>,
    pub driver: Option<Waker>,
}

impl Agenda {
    pub fn wake_driver(&mut self) {
        if let Some(driver) = self.driver.take() {
            driver.wake();
        }
    }
}

/// Tasks that wait for a rare change, and all look again at any.
#[derive(Default)]
pub(crate) struct Watchers(Vec<Waker>);

impl Watchers {
    pub fn add(&mut self, context: &Context<'_>) {
        if !self.0.iter().any(|known| known.will_wake(context.waker())) {
            self.0.push(context.waker().clone());
        }
    }

    pub fn wake(&mut self) {
        self.0.drain(..).for_each(Waker::wake);
    }
}

/// Waits until `look` finds something in `state`, looking again whenever its `watchers` are woken.
pub(crate) async fn watch<S, T>(
    state: &Mutex<S>,
    watchers: fn(&mut S) -> &mut Watchers,
    mut look: impl FnMut(&mut S) -> Option<T>,
) -> T {
    poll_fn(|context| {
        let mut state = lock(state);
        let found = look(&mut state);
        if found.is_none() {
            watchers(&mut state).add(context);
        }
        found.map_or(Poll::Pending, Poll::Ready)
    })
    .await
}

pub(crate) struct Link {
    pub quic: quinn_proto::Connection,
    pub handle: ConnectionHandle,
    pub is_established: bool,
    /// Why it has ended.
    pub error: Option<ConnectionError>,
    pub readers: FxHashMap<StreamId, Waker>,
    pub writers: FxHashMap<StreamId, Waker>,
    pub watchers: Watchers,
    /// Whether it is among the agenda's senders.
    pub is_queued: bool,
    agenda: Arc<Mutex<Agenda>>,
}

impl Link {
    pub fn new(handle: ConnectionHandle, quic: quinn_proto::Connection, agenda: Arc<Mutex<Agenda>>) -> Link {
        let (readers, writers, watchers) = Default::default();
        Link { quic, handle, is_established: false, error: None, readers, writers, watchers, is_queued: false, agenda }
    }

    /// Has the driver look for something to send.
    pub fn queue(&mut self) {
        if !self.is_queued && !self.quic.is_drained() {
            self.is_queued = true;
            let mut agenda = lock(&self.agenda);
            agenda.senders.push_back(self.handle);
            agenda.wake_driver();
        }
    }

    /// Wakes those for whom something has happened.
    pub fn dispatch(&mut self) {
        while let Some(event) = self.quic.poll() {
            match event {
                Event::Stream(StreamEvent::Readable { id }) => {
                    self.readers.remove(&id).into_iter().for_each(Waker::wake);
                }
                Event::Stream(
                    StreamEvent::Writable { id } | StreamEvent::Finished { id } | StreamEvent::Stopped { id, .. },
                ) => self.writers.remove(&id).into_iter().for_each(Waker::wake),
                Event::Stream(StreamEvent::Opened { .. } | StreamEvent::Available { .. }) => self.watchers.wake(),
                Event::Connected => {
                    self.is_established = true;
                    self.watchers.wake();
                }
                Event::ConnectionLost { reason } => self.end(reason),
                Event::HandshakeDataReady | Event::DatagramReceived | Event::DatagramsUnblocked => {}
            }
        }
    }

    pub fn close(&mut self, code: VarInt, reason: Bytes) {
        if !self.quic.is_closed() {
            self.quic.close(Instant::now(), code, reason);
            congestion::open_for_close(&self.quic);
            self.end(ConnectionError::LocallyClosed);
            self.queue();
        }
    }

    pub fn end(&mut self, reason: ConnectionError) {
        self.error.get_or_insert(reason);
        self.readers.drain().chain(self.writers.drain()).for_each(|(_, waker)| waker.wake());
        self.watchers.wake();
    }

    pub fn check(&self) -> Result<(), ConnectionError> {
        self.error.clone().map_or(Ok(()), Err)
    }
}
