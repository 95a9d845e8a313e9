//! What a replica knows of the others, beside Raft's own progress, and how it reaches them.

use std::collections::BTreeMap;
use std::rc::Rc;

use weirline_record::{Address, CoreId};

use super::context::Context;
use super::membership::Membership;
use crate::ids::ReplicaId;
use crate::message::{Body, Message};
use crate::outbox::Whereabouts;
use crate::raft_node::RaftNode;

/// Strangers are remembered only so that they can be answered, and only up to this many peers in all.
const PEERS: usize = 256;

pub(super) struct Peers {
    context: Rc<Context>,
    known: BTreeMap<ReplicaId, Peer>,
}

struct Peer {
    /// Where its last message came from.
    core: CoreId,
    /// Counted only while this replica is awake.
    silent_ticks: u32,
    health: Health,
}

/// What a follower last told its leader of itself.
#[derive(Clone, Copy, Default)]
pub(super) struct Health {
    pub disk_full: bool,
    pub recovering: bool,
}

impl Peers {
    pub fn new(context: Rc<Context>) -> Peers {
        Peers { context, known: BTreeMap::new() }
    }

    pub fn hear(&mut self, from: ReplicaId, core: CoreId, members: &Membership) {
        if let Some(peer) = self.known.get_mut(&from) {
            (peer.core, peer.silent_ticks) = (core, 0);
        } else if self.known.len() < PEERS || members.contains(from) {
            self.known.insert(from, Peer { core, silent_ticks: 0, health: Health::default() });
        }
    }

    pub fn is_known(&self, id: ReplicaId) -> bool {
        self.known.contains_key(&id)
    }

    /// Where its last message came from.
    pub fn address(&self, id: ReplicaId) -> Option<Address> {
        self.known.get(&id).map(|peer| Address { node: id.node, core: peer.core })
    }

    pub fn has_spoken_within(&self, id: ReplicaId, ticks: u32) -> bool {
        id == self.context.id || self.known.get(&id).is_some_and(|peer| peer.silent_ticks <= ticks)
    }

    /// Whether `id` has spoken within an election timeout.
    pub fn is_present(&self, id: ReplicaId) -> bool {
        self.has_spoken_within(id, self.context.settings().election_ticks - 1)
    }

    /// The others that are present, members or not.
    pub fn present(&self) -> impl Iterator<Item = ReplicaId> {
        let limit_ticks = self.context.settings().election_ticks;
        self.known.iter().filter(move |(_, peer)| peer.silent_ticks < limit_ticks).map(|(&id, _)| id)
    }

    pub fn set_silence(&mut self, id: ReplicaId, ticks: u32) {
        self.known.entry(id).and_modify(|peer| peer.silent_ticks = ticks);
    }

    pub fn health(&self, id: ReplicaId) -> Health {
        self.known.get(&id).map(|peer| peer.health).unwrap_or_default()
    }

    pub fn set_health(&mut self, id: ReplicaId, health: Health) {
        self.known.entry(id).and_modify(|peer| peer.health = health);
    }

    pub fn forget_health(&mut self) {
        self.known.values_mut().for_each(|peer| peer.health = Health::default());
    }

    pub fn tick(&mut self, raft: &mut RaftNode, members: &Membership) {
        let limit_ticks = self.context.settings().election_ticks;
        self.known.retain(|&id, peer| {
            peer.silent_ticks = peer.silent_ticks.saturating_add(1);
            if peer.silent_ticks == limit_ticks {
                raft.report_unreachable(id);
            }
            peer.silent_ticks <= limit_ticks || members.contains(id)
        });
    }

    /// Sends at once, so only for what promises nothing.
    pub fn tell(&self, receivers: impl IntoIterator<Item = ReplicaId>, body: Body) {
        for to in receivers {
            self.post(self.context.message(to, body));
        }
    }

    pub fn post(&self, message: Message) {
        let whereabouts = match self.known.get(&message.to) {
            Some(peer) if self.is_present(message.to) => Whereabouts::Current(peer.core),
            Some(peer) => Whereabouts::Earlier(peer.core),
            None => Whereabouts::Unknown,
        };
        self.context.manager.outbox.send(whereabouts, message);
    }
}
