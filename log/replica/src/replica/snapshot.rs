//! A follower's side of a snapshot, from the leader's offer to the work for the writer.
//!
//! A snapshot is the place where the leader's log starts, and a checkpoint from there or later. The follower then
//! gets every retained entry as usual, and its machine skips those that the checkpoint includes.

use weirline_store::LogPosition;

use super::membership::Membership;
use crate::checkpoint::Checkpoint;
use crate::ids::{EntryId, ReplicaId};
use crate::raft_node::RaftNode;

#[derive(Default)]
pub(crate) struct SnapshotReceiver {
    /// The leader's latest offer, while its checkpoint is fetched.
    offer: Option<Offer>,
    install: Option<Install>,
}

#[derive(Clone, Copy)]
pub(super) struct Offer {
    pub from: ReplicaId,
    pub term: u64,
    pub start: LogPosition,
}

/// Work for the writer, during which Raft is left alone.
#[derive(Clone)]
pub(crate) struct Install {
    /// Where the log starts anew; `None` keeps the log.
    pub start: Option<LogPosition>,
    /// `None` keeps the machine's own state, which is new enough.
    pub checkpoint: Option<Checkpoint>,
}

impl SnapshotReceiver {
    pub fn pending_install(&self) -> Option<&Install> {
        self.install.as_ref()
    }

    pub(super) fn note_offer(&mut self, offer: Offer) {
        self.offer = Some(offer);
    }

    /// The latest offer, if its sender still leads.
    pub(super) fn take_offer(&mut self, raft: &RaftNode) -> Option<Offer> {
        self.offer.take().filter(|offer| offer.term == raft.term() && raft.leader() == Some(offer.from))
    }

    /// Tells whether Raft takes the snapshot. If so, its members hold from now on.
    pub(super) fn accept(
        &mut self,
        Offer { from, term, start }: Offer,
        checkpoint: Option<Checkpoint>,
        raft: &mut RaftNode,
        members: &mut Membership,
    ) -> bool {
        let next = checkpoint.as_ref().map_or(&members.current, |checkpoint| &checkpoint.summary.members).clone();
        if !raft.step_snapshot(from, term, EntryId { term: start.term, index: start.index }, &next) {
            return false;
        }
        members.current = next;
        *self = SnapshotReceiver { offer: None, install: Some(Install { start: Some(start), checkpoint }) };
        true
    }

    /// Has the machine's state replaced, and keeps the log.
    pub(super) fn restore(&mut self, checkpoint: Checkpoint) {
        self.install = Some(Install { start: None, checkpoint: Some(checkpoint) });
    }

    /// False if the install was given up meanwhile.
    pub(super) fn finish_install(&mut self) -> bool {
        self.install.take().is_some()
    }
}
