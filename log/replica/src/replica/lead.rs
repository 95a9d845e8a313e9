//! A leader's duties to its callers: proposals, reads, membership and handing over.

use std::collections::VecDeque;

use bytes::Bytes;
use futures_channel::oneshot::{self, Receiver, Sender};
use raft::eraftpb::{self, MessageType};
use weirline_store::{Entry, MAX_ENTRY_BYTES};

use super::Replica;
use super::election::Election;
use super::peer::Peer;
use crate::error::ProposeError;
use crate::group::Proposal;
use crate::ids::ReplicaId;
use crate::members::{Members, Step};
use crate::{entry, translate};

/// What lasts as long as one term of leadership. Dropping it fails everybody who waits.
pub(super) struct Office {
    pub term: u64,
    /// By index.
    waiting: VecDeque<(u64, Sender<()>)>,
    read_round: u64,
    readers: Vec<Sender<u64>>,
    /// Readers that came after the round in flight had started, which proves nothing to them.
    next_readers: Vec<Sender<u64>>,
    /// The last and commit indexes that the followers were told of.
    pub announced: (u64, u64),
    /// The commit index at two recent moments. A follower that has reached the older is caught up.
    marks: [u64; 2],
    /// The next change of members, and the ticks since it was decided.
    planned: Option<(Members, u32)>,
    ticks: u32,
}

impl Office {
    /// Fails those who wait for an entry after `index`.
    pub fn give_up_after(&mut self, index: u64) {
        self.waiting.retain(|(awaited, _)| *awaited <= index);
    }

    pub fn has_readers(&self) -> bool {
        !self.readers.is_empty() || !self.next_readers.is_empty()
    }
}

impl Replica {
    pub(super) fn take_office(&mut self) {
        tracing::debug!(group = %self.group, term = self.raft.term, "leading");
        let commit = self.raft.raft_log.committed;
        self.office = Some(Office {
            term: self.raft.term,
            waiting: VecDeque::new(),
            read_round: 0,
            readers: Vec::new(),
            next_readers: Vec::new(),
            announced: (self.raft.raft_log.last_index(), commit),
            marks: [commit; 2],
            planned: None,
            ticks: 0,
        });
        self.election = Election::new(&self.hub);
        self.peers.values_mut().for_each(|peer| (peer.disk_full, peer.recovering) = (false, false));
        self.hub.counts.borrow_mut().elections += 1;
        self.end_doubt();
    }

    pub fn propose(&mut self, data: Bytes, events: u32, dated_ms: Option<u64>) -> Result<Proposal, ProposeError> {
        if let Some(fault) = self.fault() {
            return Err(ProposeError::Fenced(fault.to_owned()));
        }
        if self.office.is_none() || self.raft.lead_transferee.is_some() {
            return Err(ProposeError::NotLeader);
        }
        if data.len() > MAX_ENTRY_BYTES {
            return Err(ProposeError::TooLarge);
        }
        if !self.find_room(data.len()) || !self.members.has_majority(|id| !self.is_follower_full(id)) {
            self.stir();
            return Err(ProposeError::DiskFull);
        }
        let proposal = self.append(entry::PROPOSED, data, events, dated_ms);
        self.fence.clone().map_or(Ok(proposal), |cause| Err(ProposeError::Fenced(cause)))
    }

    fn append(&mut self, kind: u8, data: Bytes, events: u32, dated_ms: Option<u64>) -> Proposal {
        let (tip, term) = (self.log.tip(), self.raft.term);
        let timestamp_ms = dated_ms.unwrap_or_else(|| self.next_timestamp_ms());
        let (index, offset) = (tip.index + 1, tip.offset);
        let entry = Entry { index, term, kind, offset, events, timestamp_ms, data };
        self.raft.raft_log.append(&[entry::to_raft(&entry)]);
        self.settle();
        self.signals.driver.raise();
        Proposal { index, term, offset, timestamp_ms }
    }

    pub fn await_applied(&mut self, index: u64, term: u64) -> Receiver<()> {
        let (sender, receiver) = oneshot::channel();
        let office = self.office.as_mut().filter(|office| office.term == term);
        if index <= self.applied.index {
            if self.log.term(index).map_or(office.is_some(), |stored| stored == term) {
                sender.send(()).ok();
            }
        } else if let Some(Office { waiting, .. }) = office {
            waiting.insert(waiting.partition_point(|&(earlier, _)| earlier <= index), (index, sender));
        }
        receiver
    }

    pub fn answer_applied(&mut self) {
        let Some(office) = &mut self.office else { return };
        while let Some((_, sender)) = office.waiting.pop_front_if(|(index, _)| *index <= self.applied.index) {
            sender.send(()).ok();
        }
    }

    pub fn await_read_index(&mut self) -> Receiver<u64> {
        let (sender, receiver) = oneshot::channel();
        if let Some(office) = &mut self.office {
            office.next_readers.push(sender);
            self.stir();
            self.signals.driver.raise();
        }
        receiver
    }

    pub(super) fn start_read_round(&mut self) {
        let Some(office) = &mut self.office else { return };
        if office.next_readers.is_empty() || !office.readers.is_empty() || !self.raft.commit_to_current_term() {
            return;
        }
        office.readers = std::mem::take(&mut office.next_readers);
        office.read_round += 1;
        let round = eraftpb::Entry { data: translate::read_context(office.read_round), ..Default::default() };
        let entries = vec![round].into();
        self.step(eraftpb::Message { msg_type: MessageType::MsgReadIndex, entries, ..Default::default() });
    }

    pub(super) fn finish_read_round(&mut self) {
        for state in std::mem::take(&mut self.raft.read_states) {
            let round = translate::read_round(&state.request_ctx);
            let Some(office) = self.office.as_mut().filter(|office| office.read_round == round) else { continue };
            for reader in office.readers.drain(..) {
                reader.send(state.index).ok();
            }
            self.signals.driver.raise();
        }
    }

    pub(super) fn tick_leader(&mut self, beat: bool) {
        self.raft.tick();
        self.consider_sleep();
        self.settle();
        let Some(office) = &mut self.office else { return };
        office.ticks = office.ticks.wrapping_add(1);
        if office.ticks.is_multiple_of(self.hub.settings.election_ticks / 2) {
            office.marks = [office.marks[1], self.raft.raft_log.committed];
        }
        // A hand-over holds proposals back for up to an election timeout, so it is tried half as often.
        if office.ticks.is_multiple_of(2 * self.hub.settings.election_ticks)
            && (self.is_disk_full() || self.is_disk_hung())
        {
            self.hand_over_to_a_better_disk();
        }
        if beat {
            self.offer_snapshots();
        }
        self.read_for_lagging_followers(false);
        self.work_towards_goal();
    }

    fn is_follower_full(&self, id: ReplicaId) -> bool {
        self.peers.get(&id).is_some_and(|peer| peer.disk_full)
    }

    pub(super) fn is_in_step(&self, id: ReplicaId) -> bool {
        let (Some(office), Some(progress)) = (&self.office, self.raft.prs().get(id.raft_id())) else { return false };
        let is_well = |peer: &Peer| !peer.disk_full && !peer.recovering;
        let is_caught_up = progress.matched >= office.marks[0].max(1);
        id == self.id || (is_caught_up && self.is_present(id) && self.peers.get(&id).is_some_and(is_well))
    }

    pub fn set_goal(&mut self, goal: Members) {
        if goal.is_valid() && self.goal.as_ref() != Some(&goal) {
            if self.office.is_some() && goal != self.members {
                self.stir();
            }
            self.goal = Some(goal);
        }
    }

    /// One change at a time, and none before an entry of this term is applied: until then a change that an earlier
    /// leader began might still be committed beside it.
    fn work_towards_goal(&mut self) {
        let planned = self.office.as_mut().and_then(|office| office.planned.take());
        if !self.is_ready_leader() || self.raft.has_pending_conf() || self.raft.lead_transferee.is_some() {
            return;
        }
        let Some(goal) = self.goal.as_ref().filter(|&goal| *goal != self.members) else {
            // Whoever stores the repeat knows, also after a crash, that the change before it is committed.
            if self.members_are_new {
                self.propose_members(&self.members.clone());
            }
            return;
        };
        match self.members.step_towards(goal, self.id, |id| self.is_in_step(id)) {
            Some(Step::Change(next)) => {
                let age_ticks = planned.filter(|(earlier, _)| *earlier == next).map_or(0, |(_, ticks)| ticks + 1);
                self.change_members_once_confirmed(next, age_ticks);
            }
            Some(Step::HandOver(to)) => self.hand_over(to),
            None => {}
        }
    }

    /// A voter counts as present for a while after it has died. So a change waits until a majority of its voters has
    /// spoken since it was decided: else it might leave the group with a majority that is gone for good.
    fn change_members_once_confirmed(&mut self, next: Members, age_ticks: u32) {
        let has_spoken = |id| id == self.id || self.peers.get(&id).is_some_and(|peer| peer.silent_ticks <= age_ticks);
        if next.has_majority(has_spoken) {
            self.propose_members(&next);
        } else if let Some(office) = &mut self.office {
            office.planned = Some((next, age_ticks));
            self.stir();
        }
    }

    fn propose_members(&mut self, members: &Members) {
        self.raft.pending_conf_index = self.log.last_index() + 1;
        self.append(entry::MEMBERS, members.encode(), 0, None);
    }

    pub fn hand_over(&mut self, to: ReplicaId) {
        if to != self.id && self.members.voters.contains(&to) && self.is_in_step(to) {
            self.stir();
            self.step_local(MessageType::MsgTransferLeader, to);
        }
    }

    fn hand_over_to_a_better_disk(&mut self) {
        let can_go_on = |id| id != self.id && self.is_in_step(id);
        if self.members.has_majority(can_go_on)
            && let Some(to) = self.other_voters().into_iter().find(|&id| can_go_on(id))
        {
            self.hand_over(to);
        }
    }
}
