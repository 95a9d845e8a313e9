//! An endpoint's state: its connections, their timers, and the callers who have not been accepted yet.
//!
//! Locks are taken in this order: the table, a connection's link, the agenda.

use std::collections::{BTreeSet, VecDeque};
use std::sync::{Arc, Mutex};
use std::time::Instant;

use bytes::BytesMut;
use quinn_proto::{ConnectionError, ConnectionHandle, DatagramEvent, EcnCodepoint, Incoming, Transmit};
use quinn_udp::RecvMeta;

use crate::link::{Agenda, Link, Watchers};
use crate::{Connection, lock};

/// Answers without a connection that may wait to be sent. Their callers try again.
const RESPONSES: usize = 256;
/// A connection that has received less since it was last read does not wait for its turn.
const BULK_BYTES: usize = 4096;

struct Entry {
    link: Arc<Mutex<Link>>,
    /// Its place among the timers. That may be too early, since moving it at each packet would cost more.
    alarm: Option<Instant>,
    /// What it has received since its readers were woken. From [`BULK_BYTES`] on it is among the arrivals.
    unread_bytes: usize,
}

pub(crate) struct Table {
    pub quic: quinn_proto::Endpoint,
    pub agenda: Arc<Mutex<Agenda>>,
    /// The server's configuration bounds them.
    pub callers: VecDeque<Incoming>,
    pub responses: VecDeque<(Transmit, Vec<u8>)>,
    pub watchers: Watchers,
    /// Whether an [`Endpoint`](crate::Endpoint) is left to make connections.
    pub is_owned: bool,
    entries: Vec<Option<Entry>>,
    timers: BTreeSet<(Instant, usize)>,
    /// The connections whose readers wait for their turn.
    arrivals: VecDeque<usize>,
}

impl Table {
    pub fn new(quic: quinn_proto::Endpoint) -> Table {
        let (agenda, callers, responses, watchers, entries, timers, arrivals) = Default::default();
        Table { quic, agenda, callers, responses, watchers, is_owned: true, entries, timers, arrivals }
    }

    pub fn insert(&mut self, (handle, quic): (ConnectionHandle, quinn_proto::Connection)) -> Connection {
        let link = Arc::new(Mutex::new(Link::new(handle, quic, self.agenda.clone())));
        if self.entries.len() <= handle.0 {
            self.entries.resize_with(handle.0 + 1, || None);
        }
        self.entries[handle.0] = Some(Entry { link: link.clone(), alarm: None, unread_bytes: 0 });
        lock(&link).queue();
        Connection::new(link)
    }

    pub fn link(&self, handle: ConnectionHandle) -> Option<Arc<Mutex<Link>>> {
        Some(self.entries.get(handle.0)?.as_ref()?.link.clone())
    }

    pub fn links(&self) -> impl Iterator<Item = &Mutex<Link>> {
        self.entries.iter().flatten().map(|entry| &*entry.link)
    }

    pub fn respond(&mut self, transmit: Transmit, contents: Vec<u8>) {
        if self.responses.len() < RESPONSES {
            self.responses.push_back((transmit, contents));
            lock(&self.agenda).wake_driver();
        }
    }

    /// Hands each datagram of one receive to its connection.
    pub fn receive(&mut self, now: Instant, meta: &RecvMeta, mut datagrams: BytesMut) {
        let ecn = meta.ecn.and_then(|mark| EcnCodepoint::from_bits(mark as u8));
        let mut route = |table: &mut Table| {
            let length = if meta.stride == 0 { datagrams.len() } else { meta.stride.min(datagrams.len()) };
            let mut response = Vec::new();
            let datagram = (length > 0).then(|| datagrams.split_to(length))?;
            Some(match table.quic.handle(now, meta.addr, meta.dst_ip, ecn, datagram, &mut response) {
                Some(DatagramEvent::ConnectionEvent(handle, event)) => Some((handle, event, length)),
                Some(DatagramEvent::NewConnection(caller)) => {
                    table.callers.push_back(caller);
                    table.watchers.wake();
                    None
                }
                Some(DatagramEvent::Response(transmit)) => {
                    table.respond(transmit, response);
                    None
                }
                None => None,
            })
        };
        let mut next = route(self);
        while let Some(routed) = &next {
            let Some(shared) = routed.as_ref().and_then(|(handle, ..)| self.link(*handle)) else {
                next = route(self);
                continue;
            };
            let (mut link, mut bytes) = (lock(&shared), 0);
            let own = link.handle;
            while let Some(Some((_, event, length))) = next.take_if(|next| next.as_ref().is_some_and(|to| to.0 == own))
            {
                link.quic.handle_event(event);
                bytes += length;
                next = route(self);
            }
            self.note_arrival(own, bytes);
            self.settle(&mut link);
            link.queue();
        }
    }

    fn note_arrival(&mut self, handle: ConnectionHandle, bytes: usize) {
        let Some(entry) = &mut self.entries[handle.0] else { return };
        if entry.unread_bytes < BULK_BYTES && bytes >= BULK_BYTES {
            self.arrivals.push_back(handle.0);
        }
        if entry.unread_bytes.max(bytes) >= BULK_BYTES {
            entry.unread_bytes += bytes;
        }
    }

    /// Wakes the readers of about `bytes`, and tells whether others still wait.
    ///
    /// Reading gives the senders credit. If all read at once, all would send at once, and the socket would overflow.
    pub fn wake_readers(&mut self, mut bytes: usize) -> bool {
        while bytes > 0
            && let Some(at) = self.arrivals.pop_front()
        {
            if let Some(entry) = &mut self.entries[at] {
                bytes = bytes.saturating_sub(std::mem::take(&mut entry.unread_bytes));
                lock(&entry.link).dispatch();
            }
        }
        !self.arrivals.is_empty()
    }

    /// Does what follows from a change to a connection, other than sending.
    pub fn settle(&mut self, link: &mut Link) {
        let at = link.handle.0;
        while let Some(event) = link.quic.poll_endpoint_events() {
            if let Some(answer) = self.quic.handle_event(link.handle, event) {
                link.quic.handle_event(answer);
                link.queue();
            }
        }
        let Some(entry) = &mut self.entries[at] else { return };
        if entry.unread_bytes == 0 || link.quic.is_closed() {
            link.dispatch();
        }
        if link.quic.is_drained() {
            entry.alarm.map(|alarm| self.timers.remove(&(alarm, at)));
            self.entries[at] = None;
            self.watchers.wake();
        } else if let Some(due) = link.quic.poll_timeout().filter(|due| entry.alarm.is_none_or(|alarm| *due < alarm)) {
            entry.alarm.replace(due).map(|alarm| self.timers.remove(&(alarm, at)));
            self.timers.insert((due, at));
        }
    }

    pub fn next_alarm(&self) -> Option<Instant> {
        self.timers.first().map(|(due, _)| *due)
    }

    /// Fires the timers that were due by `now`, each once.
    pub fn fire_timers(&mut self, now: Instant) {
        for _ in 0..self.timers.len() {
            let Some(&(due, at)) = self.timers.first().filter(|(due, _)| *due <= now) else { break };
            self.timers.remove(&(due, at));
            let Some(entry) = &mut self.entries[at] else { continue };
            entry.alarm = None;
            let shared = entry.link.clone();
            let mut link = lock(&shared);
            link.quic.handle_timeout(now);
            self.settle(&mut link);
            link.queue();
        }
    }

    /// With no driver, nobody may wait for anything.
    pub fn abandon(&mut self) {
        for entry in self.entries.drain(..).flatten() {
            lock(&entry.link).end(ConnectionError::LocallyClosed);
        }
        self.callers.drain(..).for_each(|caller| self.quic.ignore(caller));
        self.is_owned = false;
        self.watchers.wake();
    }
}
