//! One lane's connection to a core of another node: the production [`Outbox`], drained as fast as the bandwidth allows.
//!
//! The lanes do not wait for each other. What waits is lost with its process.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::time::Duration;

use bytes::{Buf, Bytes};
use weirline_core::{Outbox, as_received};

use super::executor::Domain;
use super::network::{Channel, Wires};

/// The default of `network.peer_timeout_ms`.
const PEER_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Idle,
    Sending,
    /// It is cut, and its transport holds all that it can.
    Blocked,
}

pub(super) struct Link {
    channel: Channel,
    domain: Rc<Domain>,
    outbox: RefCell<Outbox>,
    state: Cell<State>,
}

impl Link {
    pub(super) fn new(channel: Channel, domain: &Rc<Domain>, queue_bytes: usize) -> Rc<Link> {
        let (outbox, state) = (RefCell::new(Outbox::new(channel.2, queue_bytes)), Cell::new(State::Idle));
        Rc::new(Link { channel, domain: domain.clone(), outbox, state })
    }

    /// Says whether there was room for the frame.
    pub(super) fn send(self: &Rc<Self>, wires: &Rc<Wires>, parts: Vec<Bytes>) -> bool {
        let now = wires.executor.now();
        if self.state.get() == State::Blocked {
            self.outbox.borrow_mut().drop_older_than(PEER_TIMEOUT, now);
        }
        let taken = self.outbox.borrow_mut().push(parts, now);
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
            if wires.is_backed_up(self.channel) {
                self.state.set(State::Blocked);
                return wires.blocked.borrow_mut().push(self.clone());
            }
            let Some(parts) = self.outbox.borrow_mut().pop() else { return };
            let frame = as_received(&parts).expect("the outbox takes no frame that is too large");
            let Some(bytes_per_s) = wires.bandwidth.get() else {
                wires.carry(self.channel, frame);
                continue;
            };
            self.state.set(State::Sending);
            let (link, own_wires, bytes) = (self.clone(), wires.clone(), frame.remaining() as u64);
            return wires.executor.call_after(Duration::from_nanos(bytes * 1_000_000_000 / bytes_per_s), move || {
                if !link.domain.is_dead() {
                    own_wires.carry(link.channel, frame);
                }
                link.drain(&own_wires);
            });
        }
    }
}
