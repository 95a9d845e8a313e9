//! Sorts incoming messages, and keeps from Raft those that it would answer with a panic or a broken promise.

use raft::StateRole;
use weirline_record::CoreId;

use super::Replica;
use crate::ids::Position;
use crate::message::{Body, Message};
use crate::outbox::Whereabouts;
use crate::translate;

impl Replica {
    /// Takes a well-formed message, and tells whether it was for this replica.
    pub fn receive(&mut self, core: CoreId, message: Message) -> bool {
        if message.to != self.id || self.closed {
            self.answer_for_predecessor(core, &message);
            return false;
        }
        let from = message.from;
        self.hear(from, core);
        match message.body {
            // A fenced replica still helps its peers to recover.
            Body::AskLast { nonce } => self.tell([from], Body::Last { nonce, last: self.last_for_peer() }),
            Body::AskEntries { first_index, last_index } => self.serve_entries(from, first_index, last_index),
            _ if self.is_idle() => {}
            Body::Append { term, previous, .. } => self.receive_append(term, previous, &message),
            Body::Heartbeat { .. } => self.receive_heartbeat(core, message),
            Body::Snapshot { term, start, offset } => self.receive_snapshot(from, term, start, offset),
            Body::Appended { .. } | Body::Refused { .. } | Body::HeartbeatReply { .. } => {
                self.receive_from_follower(core, &message);
            }
            Body::VoteRequest { term, last, .. } => self.receive_vote_request(term, last, &message),
            // Raft asserts that a new leader's log is synced. A true vote never comes earlier.
            Body::VoteReply { .. } if self.raft.state == StateRole::Candidate && !self.is_synced() => {}
            Body::VoteReply { granted: true, .. } if !self.may_lead() => {}
            Body::VoteReply { .. } => self.step_message(&message),
            Body::TakeOver { .. } if !self.may_lead() || (self.is_sole_voter() && !self.is_synced()) => {}
            Body::TakeOver { .. } => self.step_message(&message),
            Body::Wake => self.receive_wake(from),
            Body::Resign { term } => self.leader_has_gone(from, term),
            Body::Rewind { term, nonce, last_index, settling } => self.rewind(from, term, nonce, last_index, settling),
            Body::Rewound { term, nonce, last_index } => self.receive_rewound(term, nonce, last_index),
            Body::Last { nonce, last } => self.receive_last(from, nonce, last),
            Body::Entries { first_index, start_index } => {
                self.receive_entries(from, first_index, start_index, message.entries);
            }
            Body::AskCheckpoint { id, position } => self.serve_checkpoint(from, id, position),
            Body::Checkpoint { id, position, total } => self.receive_piece(from, id, position, total, &message.data),
        }
        true
    }

    pub(super) fn step_message(&mut self, message: &Message) {
        if let Some(message) = translate::to_raft(message) {
            self.step(message);
        }
    }

    pub(super) fn is_synced(&self) -> bool {
        self.raft.raft_log.persisted == self.raft.raft_log.last_index()
    }

    /// A wiped replica never answers again. Its successor says that it holds nothing, or a peer with a doubtful
    /// tail would wait for it for ever.
    fn answer_for_predecessor(&self, core: CoreId, message: &Message) {
        if let Body::AskLast { nonce } = message.body
            && message.to.node == self.id.node
            && message.to.incarnation < self.id.incarnation
        {
            let answer = self.message(message.from, Body::Last { nonce, last: Position::default() }, Vec::new());
            self.hub.outbox.send(Whereabouts::Current(core), Message { from: message.to, ..answer });
        }
    }
}
