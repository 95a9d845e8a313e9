//! A leader's state for one term: who waits, which followers are in sync, and the next change of members.

use std::rc::Rc;

use weirline_store::LogPosition;

use super::context::Context;
use super::membership::Membership;
use super::peers::{Health, Peers};
use super::waiters::{Proposers, Readers};
use crate::cache::Needs;
use crate::ids::ReplicaId;
use crate::members::{Members, Step};
use crate::raft_node::RaftNode;

pub(super) struct LeaderState {
    context: Rc<Context>,
    pub term: u64,
    pub proposers: Proposers,
    pub readers: Readers,
    /// The last and commit indexes that the followers were told of.
    announced: (u64, u64),
    /// The commit index at two recent moments. A follower that has reached the older is caught up.
    marks: [u64; 2],
    /// The next change of members, and the ticks since it was decided.
    planned: Option<(Members, u32)>,
    ticks: u32,
}

impl LeaderState {
    /// Raft has just sent its first entry of the term, which is not yet in the log.
    pub fn new(context: Rc<Context>, raft: &RaftNode) -> LeaderState {
        let commit = raft.commit_index();
        LeaderState {
            term: raft.term(),
            proposers: Proposers::default(),
            readers: Readers::default(),
            announced: (context.log.last_index() + 1, commit),
            marks: [commit; 2],
            planned: None,
            ticks: 0,
            context,
        }
    }

    /// Whether there are new entries or a new commit index, of which the caller now tells the followers.
    pub fn take_news(&mut self, raft: &RaftNode) -> bool {
        let now = (self.context.log.last_index(), raft.commit_index());
        std::mem::replace(&mut self.announced, now) != now
    }

    pub fn tick(&mut self, raft: &RaftNode) {
        self.ticks = self.ticks.wrapping_add(1);
        if self.ticks.is_multiple_of(self.context.settings().election_ticks / 2) {
            self.marks = [self.marks[1], raft.commit_index()];
        }
    }

    pub fn is_in_sync(&self, id: ReplicaId, raft: &RaftNode, peers: &Peers) -> bool {
        let Some(progress) = raft.progress(id) else { return false };
        let Health { disk_full, recovering } = peers.health(id);
        let is_caught_up = progress.matched >= self.marks[0].max(1);
        id == self.context.id || (is_caught_up && peers.is_present(id) && !disk_full && !recovering)
    }

    /// A follower that has fallen out of sync is fed from disk, so that it holds no memory.
    pub fn needs(&self, applied: LogPosition, raft: &RaftNode, members: &Membership, peers: &Peers) -> Needs {
        let in_sync = members.others().filter(|&id| self.is_in_sync(id, raft, peers));
        let to_send = in_sync.filter_map(|id| raft.progress(id)).map(|progress| progress.next_idx).min();
        Needs { to_apply: applied.index + 1, to_send: to_send.unwrap_or(u64::MAX) }
    }

    /// To whom a leader with a bad disk should hand over at this tick, if the others can go on without it.
    pub fn successor(&self, raft: &RaftNode, members: &Membership, peers: &Peers) -> Option<ReplicaId> {
        // A hand-over holds proposals back for up to an election timeout, so it is tried half as often.
        let is_due = self.ticks.is_multiple_of(2 * self.context.settings().election_ticks);
        let can_go_on = |id| id != self.context.id && self.is_in_sync(id, raft, peers);
        members.other_voters().find(|&id| can_go_on(id)).filter(|_| is_due && members.current.has_majority(can_go_on))
    }

    /// Whether a change of members is waiting to hear from its voters.
    pub fn is_planning(&self) -> bool {
        self.planned.is_some()
    }

    /// The step towards the wanted members to take at this tick. One change at a time, and none before an entry of this
    /// term is applied: until then a change that an earlier leader began might still be committed beside it.
    pub fn next_step(
        &mut self,
        applied_term: u64,
        raft: &RaftNode,
        members: &Membership,
        peers: &Peers,
    ) -> Option<Step> {
        let planned = self.planned.take();
        if applied_term != self.term || raft.is_changing_members() || raft.is_handing_over() {
            return None;
        }
        let Some(goal) = members.goal.as_ref().filter(|&goal| *goal != members.current) else {
            // Whoever stores the repeat knows, also after a crash, that the change before it is committed.
            return members.is_new.then(|| Step::Change(members.current.clone()));
        };
        let in_sync = |id| self.is_in_sync(id, raft, peers);
        let next = match members.current.step_towards(goal, self.context.id, in_sync, |id| peers.is_present(id))? {
            Step::Change(next) => next,
            hand_over => return Some(hand_over),
        };
        // A voter counts as present for a while after it has died. So a change waits until a majority of its voters has
        // spoken since it was decided: else it might leave the group with a majority that is gone for good.
        let age_ticks = planned.filter(|(earlier, _)| *earlier == next).map_or(0, |(_, ticks)| ticks + 1);
        if next.has_majority(|id| peers.has_spoken_within(id, age_ticks)) {
            return Some(Step::Change(next));
        }
        self.planned = Some((next, age_ticks));
        None
    }
}
