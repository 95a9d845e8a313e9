//! The callers that wait on a leader. Dropping these types fails them all.

use std::collections::VecDeque;

use futures_channel::oneshot::Sender;

use crate::raft_node::RaftNode;

/// Those who wait for an entry to be applied, by index.
#[derive(Default)]
pub(super) struct Proposers(VecDeque<(u64, Sender<()>)>);

impl Proposers {
    pub fn add(&mut self, index: u64, sender: Sender<()>) {
        self.0.insert(self.0.partition_point(|&(earlier, _)| earlier <= index), (index, sender));
    }

    pub fn answer_through(&mut self, index: u64) {
        while let Some((_, sender)) = self.0.pop_front_if(|(awaited, _)| *awaited <= index) {
            sender.send(()).ok();
        }
    }

    pub fn fail_after(&mut self, index: u64) {
        self.0.retain(|(awaited, _)| *awaited <= index);
    }
}

/// Those who wait for a read index. One round of heartbeats is in flight at a time, and serves many.
#[derive(Default)]
pub(super) struct Readers {
    round: u64,
    current: Vec<Sender<u64>>,
    /// They came after the round in flight had started, which proves nothing to them.
    next: Vec<Sender<u64>>,
}

impl Readers {
    pub fn is_empty(&self) -> bool {
        self.current.is_empty() && self.next.is_empty()
    }

    pub fn add(&mut self, sender: Sender<u64>) {
        self.next.push(sender);
    }

    /// Tells whether a round has started.
    pub fn start_round(&mut self, raft: &mut RaftNode) -> bool {
        if self.next.is_empty() || !self.current.is_empty() || !raft.has_committed_in_term() {
            return false;
        }
        self.current = std::mem::take(&mut self.next);
        self.round += 1;
        raft.read_index(self.round);
        true
    }

    pub fn finish_round(&mut self, round: u64, index: u64) {
        if round == self.round {
            for reader in self.current.drain(..) {
                reader.send(index).ok();
            }
        }
    }
}
