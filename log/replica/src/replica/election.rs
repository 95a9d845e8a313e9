//! When a replica campaigns. Raft's own election timer is never run.

use std::rc::Rc;

use raft::StateRole;

use super::context::Context;
use super::membership::Membership;
use super::peers::Peers;
use crate::ids::{EntryId, ReplicaId};
use crate::message::Body;
use crate::raft_node::RaftNode;

/// A group's first founder campaigns at every tick, for at most this many, until its peers have opened the group.
const EAGER_TRIES: u32 = 200;
/// A pre-vote is often ignored only because the voter's own timeout is a tick away. So many are repeated soon.
const BRISK_TRIES: u32 = 8;

pub(super) struct Election {
    context: Rc<Context>,
    /// Ticks of silence beyond the election timeout before the next campaign.
    jitter_ticks: u32,
    /// Campaigns since a leader was last known.
    tries: u32,
    eager: bool,
    leaderless_ticks: u32,
}

impl Election {
    pub fn new(context: Rc<Context>) -> Election {
        Election { jitter_ticks: jitter_ticks(&context), context, tries: 0, eager: false, leaderless_ticks: 0 }
    }

    pub fn be_eager(&mut self) {
        self.eager = true;
    }

    /// A sole voter has nobody to wait for, and a first founder no leader to disturb.
    pub fn is_due_at_once(&self, raft: &RaftNode, members: &Membership) -> bool {
        let is_first_try = self.eager && self.tries == 0 && raft.leader().is_none();
        !raft.is_leader() && (is_first_try || members.is_sole_voter())
    }

    pub fn campaign(&mut self, raft: &mut RaftNode) {
        self.tries += 1;
        self.jitter_ticks = jitter_ticks(&self.context);
        raft.bypass().set_silence(0);
        raft.campaign();
    }

    /// A tick of a replica that does not lead.
    pub fn tick(&mut self, beat: bool, may_campaign: bool, raft: &mut RaftNode, members: &Membership, peers: &Peers) {
        let settings = self.context.settings();
        let (heartbeat_ticks, election_ticks) = (settings.heartbeat_ticks, settings.election_ticks);
        let silent_ticks = raft.bypass().tick_silence();
        if let Some(leader) = raft.leader() {
            (self.tries, self.eager, self.leaderless_ticks) = (0, false, 0);
            if beat && silent_ticks > 2 * heartbeat_ticks {
                peers.tell([leader], Body::Wake);
            }
        } else {
            if self.leaderless_ticks.is_multiple_of(election_ticks) {
                peers.tell(members.other_voters(), Body::Wake);
            }
            self.leaderless_ticks = self.leaderless_ticks.wrapping_add(1);
        }
        let due_ticks = match raft.role() {
            // Perhaps a split vote. Later tries wait in full, in case the voters' disks are merely slow.
            StateRole::Candidate if self.tries <= 2 => heartbeat_ticks + self.jitter_ticks,
            StateRole::Candidate => election_ticks + self.jitter_ticks,
            StateRole::PreCandidate | StateRole::Follower if self.eager && self.tries < EAGER_TRIES => 1,
            StateRole::PreCandidate if self.tries < BRISK_TRIES => heartbeat_ticks,
            _ => election_ticks + self.jitter_ticks,
        };
        if silent_ticks >= due_ticks && may_campaign {
            self.campaign(raft);
        } else if silent_ticks >= due_ticks.max(election_ticks) {
            raft.bypass().forget_leader();
        }
    }

    /// Two that try at the same moment would grant each other's pre-vote and then split the vote. One gives way.
    pub fn give_way(&self, rival: ReplicaId, term: u64, its_last: EntryId, raft: &mut RaftNode) {
        let has_precedence = (its_last, self.context.id) > (self.context.last(), rival);
        if raft.role() == StateRole::PreCandidate && term > raft.term() && has_precedence {
            raft.bypass().become_follower();
        }
    }

    /// If `from` was the leader of `term`, acts as though it had been silent for a whole timeout.
    pub fn note_leader_gone(&self, from: ReplicaId, term: u64, raft: &mut RaftNode) {
        if raft.leader() == Some(from) && raft.term() == term {
            raft.bypass().forget_leader();
            raft.bypass().set_silence(self.context.settings().election_ticks);
        }
    }
}

fn jitter_ticks(context: &Context) -> u32 {
    1 + (context.manager.runtime.random() % u64::from(context.settings().election_ticks / 2)) as u32
}
