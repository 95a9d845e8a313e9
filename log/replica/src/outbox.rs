//! Gathers the messages of all groups of a core into a few packets for each other core.
//!
//! The router is called from here alone, in a task of its own, so it never runs inside a call to a group.

use std::cell::RefCell;
use std::collections::BTreeMap;

use weirline_record::{Address, CoreId};

use crate::entry::cost_bytes;
use crate::manager::Router;
use crate::message::Message;
use crate::packet::Packet;
use crate::signal::Signal;

/// A packet takes no further message that would bring it over this size.
const PACKET_BYTES: usize = 64 << 10;
const MESSAGE_BYTES: usize = 128;

/// What the sender knows of the core that hosts a message's receiver.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Whereabouts {
    /// It spoke from there just now, which is better knowledge than the router's.
    Current(CoreId),
    Earlier(CoreId),
    Unknown,
}

#[derive(Default)]
pub(crate) struct Outbox {
    pings: RefCell<Vec<(Address, u64)>>,
    messages: RefCell<Vec<(Whereabouts, Message)>>,
    signal: Signal,
}

impl Outbox {
    pub fn send(&self, whereabouts: Whereabouts, message: Message) {
        self.messages.borrow_mut().push((whereabouts, message));
        self.signal.raise();
    }

    pub fn ping(&self, to: Address, digest: u64) {
        self.pings.borrow_mut().push((to, digest));
        self.signal.raise();
    }

    pub async fn run(&self, router: &dyn Router) {
        loop {
            self.signal.wait().await;
            for (to, digest) in self.pings.take() {
                router.send(to, Packet { ping: Some(digest), messages: Vec::new() });
            }
            let mut open: BTreeMap<(bool, Address), (Packet, usize)> = BTreeMap::new();
            for (whereabouts, message) in self.messages.take() {
                let routed = || router.core_of(message.group, message.to.node);
                let core = match whereabouts {
                    Whereabouts::Current(core) => Some(core),
                    Whereabouts::Earlier(core) => routed().or(Some(core)),
                    Whereabouts::Unknown => routed(),
                };
                let Some(core) = core else { continue };
                let to = Address { node: message.to.node, core };
                let bytes = MESSAGE_BYTES + message.data.len() + message.entries.iter().map(cost_bytes).sum::<usize>();
                let (packet, packet_bytes) = open.entry((message.is_bulk(), to)).or_default();
                if *packet_bytes > 0 && *packet_bytes + bytes > PACKET_BYTES {
                    router.send(to, std::mem::take(packet));
                    *packet_bytes = 0;
                }
                packet.messages.push(message);
                *packet_bytes += bytes;
            }
            for ((_, to), (packet, _)) in open {
                router.send(to, packet);
            }
        }
    }
}
