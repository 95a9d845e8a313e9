//! Settles a doubtful tail: a last write that did not check out, and was cut when the log was opened.
//!
//! Most likely it was torn and never acknowledged, but it may have been acknowledged and damaged since. So the
//! replica may lack entries that a commit rests on, and its own log is no measure of a candidate's. With a leader,
//! the doubt ends once the replica holds all that the leader held. Without one, it asks every other voter where its
//! log ends, and backs only a log as good as the best: that holds every committed entry of which a copy survives.
//! If the cut write still tells where it ended, a log that reaches as far needs no such round.

use std::collections::BTreeMap;

use super::Replica;
use crate::ids::{Position, ReplicaId};
use crate::message::Body;

/// The rounds of asking after which the log names the voters that have not answered.
const ROUNDS_BEFORE_WARNING: u32 = 50;

pub(super) struct Doubt {
    /// Tells answers to this run of the process from those to an earlier one.
    nonce: u64,
    /// Where the log would end with the cut write, if that is known.
    uncut: Option<Position>,
    lasts: BTreeMap<ReplicaId, Position>,
    rounds: u32,
    /// The leader's term and last index when it forgot this replica's acknowledgements.
    target: Option<Position>,
    acknowledged: Position,
}

impl Doubt {
    pub fn new(nonce: u64, cut: &weirline_store::TornTail) -> Doubt {
        let uncut = cut.last.map(|tip| Position { term: tip.term, index: tip.index });
        Doubt { nonce, uncut, lasts: BTreeMap::new(), rounds: 0, target: None, acknowledged: Position::default() }
    }
}

impl Replica {
    /// Whether a log that ends at `last` may have this replica's vote, as far as doubt is concerned.
    pub(super) fn doubt_allows(&self, last: Position) -> bool {
        let Some(doubt) = &self.doubt else { return true };
        let is_as_good = |id| doubt.lasts.get(&id).is_some_and(|&theirs| last >= theirs);
        doubt.uncut.is_some_and(|uncut| last >= uncut)
            || (!self.members.voters.is_empty() && self.other_voters().into_iter().all(is_as_good))
    }

    pub(super) fn tick_doubt(&mut self, beat: bool) {
        let asks = beat && self.leader().is_none();
        let Some(doubt) = self.doubt.as_mut().filter(|_| asks) else { return };
        doubt.rounds = doubt.rounds.saturating_add(1);
        let (nonce, warns) = (doubt.nonce, doubt.rounds == ROUNDS_BEFORE_WARNING);
        self.tell(self.other_voters(), Body::AskLast { nonce });
        for ReplicaId { node, .. } in if warns { self.unheard_voters() } else { Vec::new() } {
            tracing::warn!(
                group = %self.group,
                "the last write was torn or damaged, so an election waits to hear what node {node} holds; \
                 start that node, on an empty directory if its disk is lost"
            );
        }
    }

    /// The voters that a doubtful replica without a leader has asked in vain.
    pub(super) fn unheard_voters(&self) -> Vec<ReplicaId> {
        let Some(doubt) = self.doubt.as_ref().filter(|_| self.leader().is_none()) else { return Vec::new() };
        self.other_voters().into_iter().filter(|id| !doubt.lasts.contains_key(id)).collect()
    }

    pub(super) fn last_for_peer(&self) -> Position {
        if self.fence.is_none() {
            return self.last();
        }
        // What a fenced replica had queued will never be written.
        let index = self.log.synced_index();
        self.log.term(index).map_or(self.last(), |term| Position { term, index })
    }

    pub(super) fn receive_last(&mut self, from: ReplicaId, nonce: u64, last: Position) {
        if let Some(doubt) = self.doubt.as_mut().filter(|doubt| doubt.nonce == nonce)
            && self.members.contains(from)
        {
            doubt.lasts.insert(from, last);
        }
    }

    /// A voter whose log no longer exists cannot answer, and holds nothing.
    pub fn stop_waiting_for(&mut self, lost: ReplicaId) {
        if let Some(doubt) = self.doubt.as_mut().filter(|_| self.members.contains(lost)) {
            doubt.lasts.entry(lost).or_default();
        }
    }

    pub(super) fn ask_to_rewind(&mut self, leader: ReplicaId) {
        let (term, last_index) = (self.raft.term, self.log.last_index());
        let nonce = self.doubt.as_ref().map_or(0, |doubt| doubt.nonce);
        let settling = self.doubt.as_ref().and_then(|doubt| doubt.target).is_some_and(|target| target.term == term);
        self.tell([leader], Body::Rewind { term, nonce, last_index, settling });
    }

    pub(super) fn receive_rewound(&mut self, term: u64, nonce: u64, index: u64) {
        let Some(doubt) = self.doubt.as_mut().filter(|doubt| doubt.nonce == nonce) else { return };
        if doubt.target.is_none_or(|target| target.term < term) {
            doubt.target = Some(Position { term, index });
        }
        self.end_doubt_if_caught_up();
    }

    pub(super) fn note_acknowledged(&mut self, term: u64, index: u64) {
        if let Some(doubt) = &mut self.doubt {
            doubt.acknowledged = doubt.acknowledged.max(Position { term, index });
            self.end_doubt_if_caught_up();
        }
    }

    fn end_doubt_if_caught_up(&mut self) {
        if let Some(Doubt { target: Some(target), acknowledged, .. }) = self.doubt
            && acknowledged.term == target.term
            && acknowledged.index >= target.index
        {
            self.end_doubt();
        }
    }

    /// A sole voter has nobody to ask.
    pub(super) fn settle_doubt_alone(&mut self) {
        if self.doubt.is_some()
            && self.is_sole_voter()
            && self.applied.index == self.raft.raft_log.committed
            && let Some(cut) = self.log.torn_tail()
        {
            tracing::warn!(
                group = %self.group, %cut,
                "the last write was torn or damaged and there is no other replica; it was cut"
            );
            self.end_doubt();
        }
    }

    pub(super) fn end_doubt(&mut self) {
        if self.doubt.take().is_some() {
            self.spawn(|shared| async move {
                // If this fails the doubt returns at the next start, and is settled again.
                if let Err(error) = shared.log.settle_torn_tail().await {
                    tracing::warn!(group = %shared.id, %error, "could not record that the log's tail is settled");
                }
            });
        }
    }
}
