//! What a replica knows of another, beside Raft's own progress.

use std::cell::Cell;
use std::collections::VecDeque;
use std::rc::Rc;

use raft::ProgressState;
use weirline_record::CoreId;

use super::Replica;
use crate::hub::Hub;
use crate::ids::ReplicaId;

/// Strangers are remembered only so that they can be answered, and only up to this many peers in all.
const PEERS: usize = 256;

pub(super) struct Peer {
    /// Where its last message came from.
    pub core: CoreId,
    /// Counted only while this replica is awake.
    pub silent_ticks: u32,
    pub disk_full: bool,
    pub recovering: bool,
    pub reading: bool,
    /// Messages that were read from disk for it and are not yet acknowledged, oldest first.
    pub catch_up: VecDeque<CatchUp>,
}

pub(super) struct CatchUp {
    pub last_index: u64,
    pub age_ticks: u32,
    pub _permit: Permit,
}

/// One of the core's few places for a message that was read from disk.
pub(super) struct Permit(Rc<Cell<usize>>);

impl Permit {
    pub fn take(hub: &Hub) -> Option<Permit> {
        (hub.catch_up.get() < hub.settings.catch_up_messages).then(|| {
            hub.catch_up.update(|taken| taken + 1);
            Permit(hub.catch_up.clone())
        })
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        self.0.update(|taken| taken - 1);
    }
}

impl Peer {
    pub fn end_catch_up(&mut self) {
        self.catch_up.clear();
    }
}

impl Replica {
    pub(super) fn hear(&mut self, from: ReplicaId, core: CoreId) {
        if let Some(peer) = self.peers.get_mut(&from) {
            (peer.core, peer.silent_ticks) = (core, 0);
        } else if self.peers.len() < PEERS || self.members.contains(from) {
            let peer = Peer {
                core,
                silent_ticks: 0,
                disk_full: false,
                recovering: false,
                reading: false,
                catch_up: VecDeque::new(),
            };
            self.peers.insert(from, peer);
        }
    }

    /// Whether `id` has spoken within an election timeout.
    pub(super) fn is_present(&self, id: ReplicaId) -> bool {
        id == self.id || self.peers.get(&id).is_some_and(|peer| peer.silent_ticks < self.hub.settings.election_ticks)
    }

    pub(super) fn tick_peers(&mut self) {
        let limit_ticks = self.hub.settings.election_ticks;
        self.peers.retain(|&id, peer| {
            peer.silent_ticks = peer.silent_ticks.saturating_add(1);
            peer.catch_up.iter_mut().for_each(|message| message.age_ticks += 1);
            peer.catch_up.retain(|message| message.age_ticks < limit_ticks);
            if peer.silent_ticks == limit_ticks
                && let Some(progress) = self.raft.mut_prs().get_mut(id.raft_id())
                && progress.state == ProgressState::Replicate
            {
                // It is sent nothing more until it answers.
                progress.become_probe();
                progress.pause();
            }
            peer.silent_ticks <= limit_ticks || self.members.contains(id)
        });
    }
}
