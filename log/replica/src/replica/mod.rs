//! One replica's protocol. Nothing here waits, or calls the machine or the router: an input changes the state and
//! leaves messages in the outbox and work for the tasks.
//!
//! Each module below owns one part of the state, and is handed the other parts that it reads. [`Replica`] gives each
//! input to them and to Raft, and then carries out Raft's decisions in [`Replica::handle_ready`].

mod apply;
mod checkpoint_transfer;
mod context;
mod disk_health;
mod durability;
mod election;
mod follow;
mod lead;
mod membership;
mod open;
mod peers;
mod receive;
mod repair;
mod replicate;
mod shared;
mod sleep;
mod snapshot;
mod status;
mod survivor;
mod torn_tail;
mod waiters;

use std::rc::Rc;

use bytes::Bytes;
use futures_channel::oneshot::{self, Receiver};
use weirline_record::Address;
use weirline_store::{Entry, LogPosition, MAX_ENTRY_BYTES, WriteError};

pub(crate) use self::apply::Next;
use self::checkpoint_transfer::{CheckpointFetcher, CheckpointServer};
use self::durability::{Durability, Flush};
use self::peers::Peers;
pub(crate) use self::receive::{receive, take_credit};
use self::repair::{Repair, Surroundings};
pub(crate) use self::shared::{Ending, Shared};
pub(crate) use self::snapshot::Install;
use self::snapshot::SnapshotReceiver;
pub(crate) use self::status::{Outlook, status};
pub(crate) use self::survivor::outlive;
use crate::checkpoint::{Checkpoint, Summary};
use crate::entry;
use crate::error::ProposeError;
use crate::group::Proposal;
use crate::ids::ReplicaId;
use crate::members::{Members, Step};
use crate::message::{Body, Message};
use crate::raft_node::{RaftNode, ReadyNumber};

pub(crate) struct Replica {
    context: Rc<context::Context>,
    pub raft: RaftNode,
    pub applier: apply::Applier,
    pub disk: disk_health::DiskHealth,
    pub snapshots: SnapshotReceiver,
    members: membership::Membership,
    peers: Peers,
    /// Present exactly while this replica leads.
    leader: Option<lead::LeaderState>,
    replication: replicate::Replication,
    durability: Durability,
    election: election::Election,
    sleep: sleep::Sleep,
    torn_tail: torn_tail::TornTail,
    repair: Repair,
    server: CheckpointServer,
    fetcher: CheckpointFetcher,
    /// No entry has a later timestamp.
    newest_ms: u64,
    /// Why the replica has stopped for good.
    fence: Option<String>,
    closed: bool,
}

impl Replica {
    pub fn is_ready_leader(&self) -> bool {
        self.leader.is_some() && self.applier.applied().term == self.raft.term()
    }

    pub fn fault(&self) -> Option<&str> {
        self.fence.as_deref().or(self.repair.fault())
    }

    pub fn is_closed(&self) -> bool {
        self.closed
    }

    pub fn is_stopped(&self) -> bool {
        self.closed || self.fence.is_some()
    }

    pub fn awaits_checkpoint(&self) -> bool {
        !self.is_stopped() && self.repair.lacks_checkpoint()
    }

    /// Whether Raft must be left alone: for good, or while the log is being replaced under it.
    fn is_idle(&self) -> bool {
        self.is_stopped() || self.snapshots.pending_install().is_some()
    }

    fn is_recovering(&self) -> bool {
        self.torn_tail.is_unsettled() || self.repair.is_needed()
    }

    fn leads_in(&self, term: u64) -> bool {
        self.leader.as_ref().is_some_and(|leader| leader.term == term)
    }

    /// Whether this replica holds, whole, every entry that it may have acknowledged, and its state.
    fn may_lead(&self) -> bool {
        self.raft.is_voter()
            && !self.repair.is_needed()
            && self.applier.applied().index >= self.applier.machine().index
            && self.torn_tail.allows(self.context.last(), &self.members)
    }

    fn may_campaign(&self) -> bool {
        let has_applied_all = self.applier.applied().index == self.raft.commit_index();
        self.may_lead() && self.raft.is_synced() && self.durability.is_vote_synced() && has_applied_all
    }

    /// Follows every change to Raft: queues its new entries, and holds each message until what it promises is durable.
    fn handle_ready(&mut self) {
        if self.is_idle() {
            return;
        }
        self.follow_role();
        let (context, newest_ms) = (&self.context, self.newest_ms);
        let next = || (context.log.end().offset, context.timestamp_after(newest_ms));
        let Some(ready) = self.raft.ready(next) else { return };
        if !self.queue_for_disk(ready.entries()) {
            return;
        }
        let output = self.raft.advance(ready);
        for (to, body, entries) in output.messages() {
            self.send_for_raft(Message { entries, ..self.context.message(to, body) });
        }
        if let Some(leader) = &mut self.leader {
            output.reads().for_each(|(round, index)| leader.readers.finish_round(round, index));
        }
        if output.has_moved {
            self.wake();
            self.context.signals.driver.raise();
        }
        self.start_read_round();
        self.pretend_synced();
    }

    /// Not left to the driver, which waits behind the core's data: nodes renew their leases through reads.
    fn start_read_round(&mut self) {
        if self.leader.as_mut().is_some_and(|leader| leader.readers.start_round(&mut self.raft)) {
            self.handle_ready();
        }
    }

    /// False if the log refused, and the replica is fenced.
    fn queue_for_disk(&mut self, entries: impl Iterator<Item = Entry>) -> bool {
        match self.durability.queue(self.raft.hard_state(), entries) {
            Ok(None) => {}
            Ok(Some(queued)) => {
                self.newest_ms = self.newest_ms.max(queued.newest_ms);
                self.wake();
                if queued.replaces {
                    self.review_damage();
                }
            }
            Err(error) => self.fence(error.to_string()),
        }
        self.fence.is_none()
    }

    /// The planted bug: entries count as durable as soon as they are queued.
    fn pretend_synced(&mut self) {
        if self.context.settings().acknowledges_before_sync() && self.durability.is_vote_synced() {
            let ready = self.raft.latest_ready();
            self.note_synced(ready, u64::MAX);
        }
    }

    fn follow_role(&mut self) {
        self.leader.take_if(|leader| !self.raft.is_leader() || leader.term != self.raft.term());
        if !self.raft.is_leader() {
            self.replication.stop();
        } else if self.leader.is_none() {
            tracing::debug!(group = %self.context.group, term = self.raft.term(), "leading");
            self.leader = Some(lead::LeaderState::new(self.context.clone(), &self.raft));
            self.election = election::Election::new(self.context.clone());
            self.peers.forget_health();
            self.context.manager.counts.borrow_mut().elections += 1;
            self.torn_tail.settle();
        }
    }

    fn send_for_raft(&mut self, mut message: Message) {
        match &mut message.body {
            // The tick at which the leader fell asleep made it, and it would wake the followers.
            Body::Heartbeat { .. } if self.sleep.is_asleep() => return,
            Body::Heartbeat { sleep, read: 0, .. } => *sleep = self.sleep.is_offered(),
            Body::HeartbeatReply { asleep, disk_full, recovering, .. } => {
                (*asleep, *disk_full) = (self.sleep.is_asleep(), self.disk.is_full());
                *recovering = self.is_recovering() || self.disk.is_hung();
            }
            Body::Append { .. } if self.peers.health(message.to).disk_full => return,
            _ => {}
        }
        if let Some(message) = self.durability.hold(message) {
            self.torn_tail.note_sent(&message);
            self.peers.post(message);
        }
    }

    pub fn start_flush(&mut self) -> Option<Flush> {
        self.durability.start_flush(self.raft.latest_ready())
    }

    pub fn finish_flush(&mut self, flush: Flush, outcome: Result<(), WriteError>) {
        self.disk.note_flush_ended(outcome == Err(WriteError::Full));
        match outcome {
            // The flush does not cover a snapshot that arrived meanwhile; the next one reports for both.
            Ok(()) if self.is_idle() => {}
            Ok(()) => {
                self.durability.finish_flush(flush);
                self.note_synced(flush.ready, flush.number);
            }
            // Room may be long in coming, so callers are told now. A log that may use the reserve is about to get some.
            Err(WriteError::Full) => {
                if let Some(leader) = self.leader.as_mut().filter(|_| !self.context.compact) {
                    leader.proposers.fail_after(self.context.log.synced_index());
                }
            }
            Err(error) => self.fence(error.to_string()),
        }
    }

    fn note_synced(&mut self, ready: ReadyNumber, flush: u64) {
        self.raft.on_persist_ready(ready);
        self.durability.release(flush, |message| {
            self.torn_tail.note_sent(&message);
            self.peers.post(message);
        });
        self.handle_ready();
        self.release_cached();
        self.context.signals.driver.raise();
    }

    fn step(&mut self, message: &Message) {
        self.raft.step(message);
        self.handle_ready();
    }

    fn step_down(&mut self) {
        if self.leader.take().is_some() {
            self.peers.tell(self.members.others(), Body::Resign { term: self.raft.term() });
        }
        self.raft.bypass().become_follower();
        self.follow_role();
        self.release_cached();
        self.context.signals.driver.raise();
    }

    /// Stops for good. Nothing that was waiting for the disk is acknowledged.
    pub fn fence(&mut self, cause: String) {
        if !self.is_stopped() {
            tracing::error!(group = %self.context.group, replica = %self.context.id, %cause, "replica is fenced");
            self.stop();
            self.fence = Some(cause);
        }
    }

    fn stop(&mut self) {
        self.step_down();
        self.wake();
        self.durability.discard_held();
        self.end_transfers();
        self.snapshots = SnapshotReceiver::default();
        self.context.signals.raise_all();
    }

    /// The work that is best done once for many inputs.
    pub fn advance(&mut self) {
        if self.is_idle() {
            return;
        }
        if self.applier.applied().index == self.raft.commit_index()
            && let Err(damage) = self.torn_tail.settle_if_alone(&self.members)
        {
            return self.fence(format!("{damage}, from offset {} on", self.context.log.end().offset));
        }
        if self.election.is_due_at_once(&self.raft, &self.members) && self.may_campaign() {
            self.election.campaign(&mut self.raft);
            self.handle_ready();
        }
        self.replicate();
        self.release_cached();
    }

    pub fn tick(&mut self, manager_tick: u64) {
        if self.is_idle() {
            return;
        }
        let beat = manager_tick.is_multiple_of(self.context.settings().heartbeat_ticks.into());
        self.disk.tick(beat, self.durability.is_flushing());
        self.with_repair(Repair::tick);
        self.server.tick();
        self.fetcher.tick(&self.peers);
        if self.sleep.is_asleep() {
            return;
        }
        self.peers.tick(&mut self.raft, &self.members);
        self.replication.tick(&self.raft);
        self.release_cached();
        if self.leader.is_some() {
            return self.tick_leader(beat);
        }
        if beat && self.raft.leader().is_none() {
            self.torn_tail.ask_voters(&self.members, &self.peers);
        }
        // An election cannot have failed while this replica's own vote has not left.
        if self.raft.leader().is_some() || self.durability.is_vote_synced() {
            self.election.tick(beat, self.may_campaign(), &mut self.raft, &self.members, &self.peers);
            self.handle_ready();
        }
    }

    fn tick_leader(&mut self, beat: bool) {
        self.raft.tick();
        let has_work = self.leader.as_ref().is_some_and(|leader| !leader.readers.is_empty())
            || self.applier.applied().index != self.context.log.last_index()
            || self.disk.is_full();
        self.sleep.tick_leader(has_work, &mut self.raft, &self.members, &self.peers);
        self.handle_ready();
        let Some(leader) = &mut self.leader else { return };
        leader.tick(&self.raft);
        if (self.disk.is_full() || self.disk.is_hung())
            && let Some(to) = leader.successor(&self.raft, &self.members, &self.peers)
        {
            self.hand_over(to);
        }
        if beat {
            Vec::from_iter(self.members.others()).into_iter().for_each(|id| self.offer_snapshot(id));
        }
        self.read_for_lagging_followers(false);
        let Some(leader) = &mut self.leader else { return };
        match leader.next_step(self.applier.applied().term, &self.raft, &self.members, &self.peers) {
            Some(Step::Change(next)) => {
                self.append(Entry { kind: entry::MEMBERS, data: next.encode(), ..Entry::default() }, None);
            }
            Some(Step::HandOver(to)) => self.hand_over(to),
            None if leader.is_planning() => self.wake(),
            None => {}
        }
    }

    fn wake(&mut self) {
        self.sleep.wake(&mut self.raft);
    }

    fn enrol_for_ticks(&mut self) {
        let is_transferring = || self.server.is_active() || self.fetcher.is_active();
        let has_chores = || self.repair.is_needed() || self.disk.is_full() || is_transferring();
        self.sleep.enrol_for_ticks(!self.is_stopped() && (!self.sleep.is_asleep() || has_chores()));
    }

    pub fn call_absent_followers(&mut self) {
        self.sleep.call_absent_followers(&self.raft, &self.members, &self.peers);
    }

    pub fn link_failed(&mut self, address: Address) {
        self.sleep.link_failed(address, &mut self.raft, &mut self.peers);
    }

    pub fn propose(
        &mut self,
        data: Bytes,
        events: u32,
        checksum: Option<u32>,
        dated_ms: Option<u64>,
    ) -> Result<Proposal, ProposeError> {
        if let Some(fault) = self.fault() {
            return Err(ProposeError::Fenced(fault.to_owned()));
        }
        if self.leader.is_none() || self.raft.is_handing_over() {
            return Err(ProposeError::NotLeader);
        }
        if data.len() > MAX_ENTRY_BYTES {
            return Err(ProposeError::TooLarge);
        }
        if !self.disk.find_room(data.len()) || !self.members.current.has_majority(|id| !self.peers.health(id).disk_full)
        {
            self.wake();
            return Err(ProposeError::DiskFull);
        }
        let proposal =
            self.append(Entry { kind: entry::PROPOSED, data, events, checksum, ..Entry::default() }, dated_ms);
        self.fence.clone().map_or(Ok(proposal), |cause| Err(ProposeError::Fenced(cause)))
    }

    /// Gives `entry` its place and its time.
    fn append(&mut self, entry: Entry, dated_ms: Option<u64>) -> Proposal {
        let (end, term) = (self.context.log.end(), self.raft.term());
        let timestamp_ms = dated_ms.unwrap_or_else(|| self.context.timestamp_after(self.newest_ms));
        let (index, offset) = (end.index + 1, end.offset);
        self.raft.propose(entry.kind == entry::MEMBERS);
        if self.queue_for_disk(std::iter::once(Entry { index, term, offset, timestamp_ms, ..entry })) {
            self.pretend_synced();
        }
        self.context.signals.driver.raise();
        Proposal { index, term, offset, timestamp_ms }
    }

    pub fn await_applied(&mut self, index: u64, term: u64) -> Receiver<()> {
        let (sender, receiver) = oneshot::channel();
        let leader = self.leader.as_mut().filter(|leader| leader.term == term);
        if index <= self.applier.applied().index {
            if self.context.log.term(index).map_or(leader.is_some(), |stored| stored == term) {
                sender.send(()).ok();
            }
        } else if let Some(leader) = leader {
            leader.proposers.add(index, sender);
        }
        receiver
    }

    pub fn answer_applied(&mut self) {
        if let Some(leader) = &mut self.leader {
            leader.proposers.answer_through(self.applier.applied().index);
        }
    }

    pub fn await_read_index(&mut self) -> Receiver<u64> {
        let (sender, receiver) = oneshot::channel();
        if let Some(leader) = &mut self.leader {
            leader.readers.add(sender);
            self.wake();
            self.start_read_round();
        }
        receiver
    }

    pub fn set_goal(&mut self, goal: Members) {
        if self.members.set_goal(goal) && self.leader.is_some() {
            self.wake();
        }
    }

    pub fn hand_over(&mut self, to: ReplicaId) {
        let is_in_sync = self.leader.as_ref().is_some_and(|leader| leader.is_in_sync(to, &self.raft, &self.peers));
        if is_in_sync && self.members.other_voters().any(|id| id == to) {
            self.wake();
            self.raft.transfer_leader(to);
            self.handle_ready();
        }
    }

    /// Tells the followers of new entries and of a new commit index.
    fn replicate(&mut self) {
        if self.leader.as_mut().is_some_and(|leader| leader.take_news(&self.raft)) {
            self.members.others().for_each(|id| self.replication.announce(id, &mut self.raft, &self.peers));
            self.handle_ready();
            self.read_for_lagging_followers(false);
        }
    }

    /// Tells the tail cache which of its entries this replica no longer needs.
    fn release_cached(&self) {
        let needs =
            |leader: &lead::LeaderState| leader.needs(self.applier.applied(), &self.raft, &self.members, &self.peers);
        self.context.manager.cache.borrow_mut().release(self.context.group, self.leader.as_ref().map(needs));
    }

    pub fn read_for_lagging_followers(&mut self, has_turn: bool) {
        self.replication.read_for_lagging(has_turn, &self.raft, &self.peers, &self.repair);
    }

    fn send_from_disk(&mut self, read: replicate::DiskRead) {
        if self.replication.finish_read(read, &mut self.raft, &self.peers) {
            self.handle_ready();
            self.read_for_lagging_followers(false);
        }
    }

    fn offer_snapshot(&mut self, to: ReplicaId) {
        if let Some(offer) = self.replication.snapshot_offer(to, &self.raft, &self.peers) {
            self.send_for_raft(offer);
        }
    }

    pub fn has_more_to_apply(&self) -> bool {
        !self.is_idle()
            && !self.repair.lacks_checkpoint()
            && self.raft.applicable_index() > self.applier.applied().index
    }

    pub fn next_to_apply(&self) -> Next {
        if self.has_more_to_apply() {
            self.applier.next(self.raft.applicable_index(), &self.repair)
        } else {
            Next::Nothing
        }
    }

    /// Counts `entry` as applied, and tells whether it is for the machine. `None` if it is no longer the next one,
    /// because the replica stopped or took a checkpoint while it was read.
    pub fn start_applying(&mut self, entry: &Entry) -> Option<bool> {
        let is_new = if self.is_idle() { None } else { self.applier.take(entry) }?;
        self.raft.advance_apply_to(entry.index);
        if is_new && entry.kind == entry::MEMBERS {
            match Members::decode(&entry.data) {
                Ok(members) => self.adopt_members(members),
                Err(cause) => self.fence(format!("entry {}: {cause}", entry.index)),
            }
        }
        Some(is_new && entry.kind == entry::PROPOSED)
    }

    /// The machine refused the entry after `before`.
    pub fn fail_applying(&mut self, before: LogPosition, cause: &str) {
        self.applier.move_to(Some(before), before);
        self.fence(format!("entry {} at offset {} cannot be applied: {cause}", before.index + 1, before.offset));
    }

    fn adopt_members(&mut self, members: Members) {
        // A follower that is being removed hears for the last time that the change is committed.
        self.replicate();
        if self.leader.is_some() && !members.voters.contains(&self.context.id) {
            self.answer_applied();
            self.step_down();
        }
        self.raft.change_members(&self.members.current, &members);
        self.members.adopt(members);
        self.server.withdraw();
        self.wake();
        self.handle_ready();
        self.review_damage();
    }

    /// What a checkpoint of the machine must be stored with; `None` if the machine has no state to give.
    pub fn summary(&self) -> Option<Summary> {
        let (position, timestamp_ms) = (self.applier.machine(), self.newest_ms);
        let has_state = self.fence.is_none() && !self.repair.lacks_checkpoint() && position.index > 0;
        has_state.then(|| Summary { position, timestamp_ms, members: self.members.current.clone() })
    }

    pub fn wants_checkpoint(&self) -> bool {
        !self.is_idle() && self.applier.is_level() && self.context.log.wants_checkpoint(self.applier.applied().index)
    }

    pub fn is_checkpoint_asked_for(&self) -> bool {
        self.server.is_asked()
    }

    pub fn publish_checkpoint(&mut self, checkpoint: Option<Checkpoint>) {
        self.server.publish(checkpoint, &self.members, &self.peers);
    }

    /// The log and the machine now are as the install asked.
    pub fn finish_install(&mut self, start: Option<LogPosition>, Checkpoint { summary, .. }: &Checkpoint) {
        if !self.snapshots.finish_install() {
            return;
        }
        self.applier.move_to(start, summary.position);
        self.newest_ms = self.newest_ms.max(summary.timestamp_ms);
        if start.is_some() {
            self.context.manager.cache.borrow_mut().truncate(self.context.group, 0);
            self.context.manager.counts.borrow_mut().snapshots_installed += 1;
        }
        self.repair.checkpoint_restored();
        self.adopt_members(summary.members.clone());
        self.context.signals.driver.raise();
    }

    fn end_transfers(&mut self) {
        self.server = CheckpointServer::new(self.context.clone());
        self.fetcher = CheckpointFetcher::new(self.context.clone());
    }

    pub fn stop_waiting_for(&mut self, lost: ReplicaId) {
        self.torn_tail.stop_waiting_for(lost, &self.members);
    }

    fn review_damage(&mut self) {
        self.with_repair(Repair::review);
    }

    fn with_repair(&mut self, work: impl FnOnce(&mut Repair, &mut Surroundings)) {
        let Replica { members, peers, fetcher, repair, .. } = self;
        let (machine_index, commit_index) = (self.applier.machine().index, self.raft.commit_index());
        work(repair, &mut Surroundings { members, peers, fetcher, machine_index, commit_index });
        if self.leader.is_some() && self.repair.fault().is_some() {
            self.step_down();
        }
    }
}
