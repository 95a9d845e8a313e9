//! When a replica campaigns, and for whom it may vote.
//!
//! Raft's own election timer is never run: it draws from the thread's random source, and knows nothing of damage.

use raft::eraftpb::MessageType;
use raft::{INVALID_ID, StateRole};

use super::Replica;
use crate::hub::Hub;
use crate::ids::{Position, ReplicaId};
use crate::message::{Body, Message};

/// A group's first founder campaigns at every tick, for at most this many, until its peers have opened the group.
const EAGER_TRIES: u32 = 200;
/// A pre-vote is often ignored only because the voter's own timeout is a tick away. So many are repeated soon.
const BRISK_TRIES: u32 = 8;

pub(super) struct Election {
    /// Ticks of silence beyond the election timeout before the next campaign.
    jitter_ticks: u32,
    /// Campaigns since a leader was last known.
    tries: u32,
    eager: bool,
    leaderless_ticks: u32,
}

impl Election {
    pub fn new(hub: &Hub) -> Election {
        Election { jitter_ticks: jitter_ticks(hub), tries: 0, eager: false, leaderless_ticks: 0 }
    }

    pub fn be_eager(&mut self) {
        self.eager = true;
    }
}

fn jitter_ticks(hub: &Hub) -> u32 {
    1 + (hub.runtime.random() % u64::from(hub.settings.election_ticks / 2)) as u32
}

impl Replica {
    /// Whether this replica holds, whole, every entry that it may have acknowledged, and its state.
    pub(super) fn may_lead(&self) -> bool {
        self.raft.promotable()
            && !self.repair.is_needed()
            && self.applied.index >= self.machine_tip.index
            && self.doubt_allows(self.last())
    }

    fn may_campaign(&self) -> bool {
        self.may_lead()
            && self.is_synced()
            && self.durability.is_vote_synced()
            && self.applied.index == self.raft.raft_log.committed
    }

    /// A sole voter has nobody to wait for, and a first founder no leader to disturb.
    pub(super) fn campaign_at_once(&mut self) {
        let first_try = self.election.eager && self.election.tries == 0 && self.leader().is_none();
        if self.office.is_none() && (first_try || self.is_sole_voter()) && self.may_campaign() {
            self.campaign();
        }
    }

    fn campaign(&mut self) {
        self.election.tries += 1;
        self.election.jitter_ticks = jitter_ticks(&self.hub);
        self.raft.election_elapsed = 0;
        self.step_local(MessageType::MsgHup, self.id);
    }

    pub(super) fn tick_election(&mut self, beat: bool) {
        let (heartbeat_ticks, election_ticks) = (self.hub.settings.heartbeat_ticks, self.hub.settings.election_ticks);
        // An election cannot have failed while this replica's own vote has not left.
        if self.leader().is_none() && !self.durability.is_vote_synced() {
            return;
        }
        self.raft.election_elapsed += 1;
        let elapsed_ticks = u32::try_from(self.raft.election_elapsed).unwrap_or(u32::MAX);
        if let Some(leader) = self.leader() {
            self.election = Election { tries: 0, eager: false, leaderless_ticks: 0, ..self.election };
            if beat && elapsed_ticks > 2 * heartbeat_ticks {
                self.tell([leader], Body::Wake);
            }
        } else {
            if self.election.leaderless_ticks.is_multiple_of(election_ticks) {
                self.tell(self.other_voters(), Body::Wake);
            }
            self.election.leaderless_ticks = self.election.leaderless_ticks.wrapping_add(1);
        }
        let Election { jitter_ticks, tries, eager, .. } = self.election;
        let due_ticks = match self.raft.state {
            // Perhaps a split vote. Later tries wait in full, in case the voters' disks are merely slow.
            StateRole::Candidate if tries <= 2 => heartbeat_ticks + jitter_ticks,
            StateRole::Candidate => election_ticks + jitter_ticks,
            StateRole::PreCandidate | StateRole::Follower if eager && tries < EAGER_TRIES => 1,
            StateRole::PreCandidate if tries < BRISK_TRIES => heartbeat_ticks,
            _ => election_ticks + jitter_ticks,
        };
        if elapsed_ticks < due_ticks {
            return;
        }
        if self.may_campaign() {
            self.campaign();
        } else if elapsed_ticks >= election_ticks {
            self.raft.leader_id = INVALID_ID;
            self.settle();
        }
    }

    pub(super) fn receive_vote_request(&mut self, term: u64, last: Position, message: &Message) {
        if term > self.raft.term {
            self.leader_has_gone(message.from, self.raft.term);
        }
        if self.members.contains(message.from) && self.sleep.is_asleep() {
            self.stir();
        }
        if !self.doubt_allows(last) {
            return;
        }
        // Two that try at the same moment would grant each other's pre-vote and then split the vote. One gives way.
        let has_precedence = (last, self.id) > (self.last(), message.from);
        if self.raft.state == StateRole::PreCandidate && term > self.raft.term && has_precedence {
            self.raft.become_follower(self.raft.term, INVALID_ID);
        }
        self.step_message(message);
    }

    /// If `from` was the leader of `term`, acts as though it had been silent for a whole timeout.
    pub(super) fn leader_has_gone(&mut self, from: ReplicaId, term: u64) {
        if self.leader() == Some(from) && self.raft.term == term {
            self.raft.leader_id = INVALID_ID;
            self.raft.election_elapsed = self.hub.settings.election_ticks as usize;
            self.settle();
        }
    }
}
