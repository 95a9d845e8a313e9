//! One core's link to a core of another node: the production [`Outbox`], drained as fast as the bandwidth allows.
//!
//! Control frames go first, also between the packets of a bulk frame. What waits is lost with its process.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;
use weirline_core::{Lane, Outbox};
use weirline_record::Address;

use super::executor::Domain;
use super::network::Wires;

/// The default of `network.peer_timeout_ms`.
const PEER_TIMEOUT: Duration = Duration::from_secs(2);
const PACKET_BYTES: u64 = 1_200;
/// A bulk frame leaves in slices of at least a packet, and of so many to a second.
const SLICES_A_SECOND: u64 = 500;

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Idle,
    Sending,
    /// It is cut, and its transport holds all that it can.
    Blocked,
}

pub(super) struct Link {
    from: Address,
    to: Address,
    domain: Rc<Domain>,
    outbox: RefCell<Outbox>,
    state: Cell<State>,
    /// The bulk frame that is on its way out, and the bytes of it that have not left.
    leaving: Cell<Option<(Bytes, u64)>>,
}

impl Link {
    pub(super) fn new(from: Address, to: Address, domain: &Rc<Domain>, queue_bytes: usize) -> Rc<Link> {
        let (outbox, state) = (RefCell::new(Outbox::new(queue_bytes)), Cell::new(State::Idle));
        Rc::new(Link { from, to, domain: domain.clone(), outbox, state, leaving: Cell::new(None) })
    }

    /// Says whether there was room for the frame.
    pub(super) fn send(self: &Rc<Self>, wires: &Rc<Wires>, lane: Lane, frame: Bytes) -> bool {
        let now = wires.executor.now();
        if self.state.get() == State::Blocked {
            self.outbox.borrow_mut().drop_older_than(PEER_TIMEOUT, now);
        }
        let taken = self.outbox.borrow_mut().push(lane, vec![frame], now);
        if self.state.get() == State::Idle {
            self.drain(wires);
        }
        taken
    }

    pub(super) fn unblock(self: &Rc<Self>, wires: &Rc<Wires>) {
        self.outbox.borrow_mut().drop_older_than(PEER_TIMEOUT, wires.executor.now());
        self.drain(wires);
    }

    fn drain(self: &Rc<Self>, wires: &Rc<Wires>) {
        self.state.set(State::Idle);
        while !self.domain.is_dead() {
            if wires.is_backed_up(self.from.node, self.to.node) {
                self.state.set(State::Blocked);
                return wires.blocked.borrow_mut().push(self.clone());
            }
            let bandwidth = wires.bandwidth.get();
            let slice_bytes = bandwidth.map_or(u64::MAX, |rate| (rate / SLICES_A_SECOND).max(PACKET_BYTES));
            let Some((bytes, finished)) = self.next_slice(slice_bytes) else { return };
            let Some(bytes_per_s) = bandwidth else {
                self.hand_over(wires, finished);
                continue;
            };
            self.state.set(State::Sending);
            let (link, own_wires) = (self.clone(), wires.clone());
            return wires.executor.call_after(Duration::from_nanos(bytes * 1_000_000_000 / bytes_per_s), move || {
                link.hand_over(&own_wires, finished);
                link.drain(&own_wires);
            });
        }
    }

    /// The size of what leaves next, and the frame that has then left.
    fn next_slice(&self, slice_bytes: u64) -> Option<(u64, Option<(Lane, Bytes)>)> {
        let take = |lane| {
            let frame = self.outbox.borrow_mut().take(lane, 1).next()?.pop()?;
            Some((frame.clone(), frame.len() as u64))
        };
        if let Some((frame, bytes)) = take(Lane::Control) {
            return Some((bytes, Some((Lane::Control, frame))));
        }
        let (frame, left_bytes) = self.leaving.take().or_else(|| take(Lane::Bulk))?;
        if left_bytes <= slice_bytes {
            return Some((left_bytes, Some((Lane::Bulk, frame))));
        }
        self.leaving.set(Some((frame, left_bytes - slice_bytes)));
        Some((slice_bytes, None))
    }

    fn hand_over(&self, wires: &Rc<Wires>, finished: Option<(Lane, Bytes)>) {
        if let Some((lane, frame)) = finished {
            wires.carry((self.from, self.to, lane), frame);
        }
    }
}
