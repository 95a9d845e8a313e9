//! One replica's protocol state. Nothing here waits, or calls the machine or the router: an input changes the
//! state and leaves messages in the outbox and work for the tasks.
//!
//! It drives `raft::Raft` directly. After every call into Raft, [`Replica::settle`] queues the new entries for the
//! disk and holds each message back until what it promises is durable.

mod apply;
mod doubt;
mod durability;
mod election;
mod follow;
mod lead;
mod peer;
mod receive;
mod repair;
mod replicate;
mod shared;
mod sleep;
mod snapshot;
mod survivor;

use std::collections::BTreeMap;
use std::rc::{Rc, Weak};

use bytes::Bytes;
use raft::eraftpb::{Message as RaftMessage, MessageType};
use raft::{INVALID_ID, Raft, StateRole};
use weirline_record::Offset;
use weirline_store::{Entry, Log, Tip};

pub(crate) use self::apply::Next;
pub(crate) use self::shared::{Ending, Shared, Signals};
pub(crate) use self::snapshot::Install;
use crate::group::Status;
use crate::hub::Hub;
use crate::ids::{GroupId, Position, ReplicaId};
use crate::members::Members;
use crate::message::{Body, Message};
use crate::outbox::Whereabouts;
use crate::storage::Storage;

pub(crate) struct Replica {
    group: GroupId,
    id: ReplicaId,
    hub: Rc<Hub>,
    log: Log,
    shared: Weak<Shared>,
    signals: Rc<Signals>,
    raft: Raft<Storage>,
    members: Members,
    /// Whether the last entry that named the members changed them.
    members_are_new: bool,
    goal: Option<Members>,
    peers: BTreeMap<ReplicaId, peer::Peer>,
    /// The last entry that readers may see.
    applied: Tip,
    /// The last entry that the machine's state and `members` include. It is ahead of `applied` while the entries
    /// that a checkpoint covers are still arriving.
    machine_tip: Tip,
    newest_ms: u64,
    /// Present exactly while this replica leads.
    office: Option<lead::Office>,
    durability: durability::Durability,
    election: election::Election,
    sleep: sleep::Sleep,
    doubt: Option<doubt::Doubt>,
    repair: repair::Repair,
    transfer: snapshot::Transfer,
    roll_wanted: bool,
    /// Why the replica has stopped for good.
    fence: Option<String>,
    closed: bool,
    /// The term, leader and commit index when the driver was last woken for them.
    noticed: (u64, u64, u64),
}

/// What [`crate::Machine::changed`] reports on.
#[derive(Default, PartialEq)]
pub(crate) struct Outlook {
    leader: Option<ReplicaId>,
    term: u64,
    ready: bool,
    members: Members,
    start_offset: Offset,
    fault: Option<String>,
}

impl Replica {
    pub fn leader(&self) -> Option<ReplicaId> {
        (self.raft.leader_id != INVALID_ID).then(|| ReplicaId::from_raft_id(self.raft.leader_id))
    }

    pub fn term(&self) -> u64 {
        self.raft.term
    }

    pub fn is_ready_leader(&self) -> bool {
        self.office.is_some() && self.applied.term == self.raft.term
    }

    pub fn applied(&self) -> Tip {
        self.applied
    }

    pub fn machine_index(&self) -> u64 {
        self.machine_tip.index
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

    pub fn status(&self) -> Status {
        Status {
            voters: self.members.voters.iter().copied().collect(),
            learners: self.members.learners.iter().copied().collect(),
            members_are_new: self.members_are_new,
            in_step: self.members.all().filter(|&id| self.is_in_step(id)).collect(),
            stored_bytes: self.log.stored_bytes(),
            last_index: self.log.last_index(),
            commit_index: self.raft.raft_log.committed,
            asleep: self.sleep.is_asleep(),
            disk_full: self.is_disk_full(),
            recovering: self.is_recovering(),
            unheard: self.unheard_voters(),
        }
    }

    /// Brings `outlook` up to date, and tells whether it was not.
    pub fn refresh(&self, outlook: &mut Outlook) -> bool {
        let (leader, term, ready) = (self.leader(), self.term(), self.is_ready_leader());
        let start_offset = self.log.base().offset;
        let same = (leader, term, ready, start_offset)
            == (outlook.leader, outlook.term, outlook.ready, outlook.start_offset)
            && self.members == outlook.members
            && self.fault() == outlook.fault.as_deref();
        if !same {
            let (members, fault) = (self.members.clone(), self.fault().map(str::to_owned));
            *outlook = Outlook { leader, term, ready, members, start_offset, fault };
        }
        !same
    }

    /// The work that is best done once for many inputs.
    pub fn advance(&mut self) {
        if self.is_idle() {
            return;
        }
        self.settle_doubt_alone();
        self.campaign_at_once();
        self.start_read_round();
        self.replicate();
    }

    pub fn tick(&mut self, hub_tick: u64) {
        if self.is_idle() {
            return;
        }
        let beat = hub_tick.is_multiple_of(self.hub.settings.heartbeat_ticks.into());
        self.tick_disk(beat);
        self.tick_repair();
        self.tick_transfer();
        if self.sleep.is_asleep() {
            return;
        }
        self.tick_peers();
        if self.office.is_some() {
            self.tick_leader(beat);
        } else {
            self.tick_doubt(beat);
            self.tick_election(beat);
        }
    }

    pub fn request_roll(&mut self) {
        self.roll_wanted |= self.log.segments().last().is_some_and(|it| !it.sealed && it.end_offset > it.start_offset);
        self.signals.upkeep.raise();
    }

    pub fn take_roll_request(&mut self) -> bool {
        std::mem::take(&mut self.roll_wanted)
    }

    /// Stops for good. Nothing that was waiting for the disk is acknowledged.
    pub fn fence(&mut self, cause: String) {
        if !self.is_stopped() {
            tracing::error!(group = %self.group, replica = %self.id, %cause, "replica is fenced");
            self.stop();
            self.fence = Some(cause);
        }
    }

    fn close(&mut self) {
        self.stop();
        self.closed = true;
    }

    fn stop(&mut self) {
        self.step_down();
        self.stir();
        self.durability.discard_held();
        self.transfer = snapshot::Transfer::default();
        self.signals.raise_all();
    }

    /// Whether Raft must be left alone: for good, or while the log is being replaced under it.
    fn is_idle(&self) -> bool {
        self.is_stopped() || self.transfer.is_installing()
    }

    fn is_recovering(&self) -> bool {
        self.doubt.is_some() || self.repair.is_needed()
    }

    fn step(&mut self, message: RaftMessage) {
        if let Err(error) = self.raft.step(message) {
            tracing::debug!(group = %self.group, %error, "Raft ignored a message");
        }
        self.settle();
    }

    fn step_local(&mut self, msg_type: MessageType, from: ReplicaId) {
        self.step(RaftMessage { msg_type, from: from.raft_id(), ..Default::default() });
    }

    /// Carries out what Raft decided.
    fn settle(&mut self) {
        self.follow_role();
        self.queue_for_disk();
        for message in std::mem::take(&mut self.raft.msgs) {
            self.send_for_raft(&message);
        }
        self.finish_read_round();
        let now = (self.raft.term, self.raft.leader_id, self.raft.raft_log.committed);
        if std::mem::replace(&mut self.noticed, now) != now {
            self.stir();
            self.signals.driver.raise();
        }
        if self.hub.settings.acknowledges_before_sync() {
            self.pretend_synced();
        }
    }

    fn step_down(&mut self) {
        if self.office.take().is_some() {
            self.tell(self.others(), Body::Resign { term: self.raft.term });
        }
        self.raft.become_follower(self.raft.term, INVALID_ID);
        self.raft.msgs.clear();
        self.follow_role();
        self.signals.driver.raise();
    }

    fn follow_role(&mut self) {
        let leads = self.raft.state == StateRole::Leader;
        if self.office.as_ref().is_some_and(|office| !leads || office.term != self.raft.term) {
            self.office = None;
        }
        if leads && self.office.is_none() {
            self.take_office();
        }
        if !leads {
            self.peers.values_mut().for_each(peer::Peer::end_catch_up);
        }
    }

    fn last(&self) -> Position {
        let Tip { term, index, .. } = self.log.tip();
        Position { term, index }
    }

    fn others(&self) -> Vec<ReplicaId> {
        self.members.all().filter(|&id| id != self.id).collect()
    }

    fn other_voters(&self) -> Vec<ReplicaId> {
        self.members.voters.iter().copied().filter(|&id| id != self.id).collect()
    }

    fn is_sole_voter(&self) -> bool {
        self.members.voters.len() == 1 && self.members.voters.contains(&self.id)
    }

    fn message(&self, to: ReplicaId, body: Body, entries: Vec<Entry>) -> Message {
        Message { group: self.group, from: self.id, to, body, entries, data: Bytes::new() }
    }

    /// Sends at once, so only for what promises nothing.
    fn tell(&self, receivers: impl IntoIterator<Item = ReplicaId>, body: Body) {
        for to in receivers {
            self.post(self.message(to, body, Vec::new()));
        }
    }

    fn post(&self, message: Message) {
        let whereabouts = match self.peers.get(&message.to) {
            Some(peer) if self.is_present(message.to) => Whereabouts::Current(peer.core),
            Some(peer) => Whereabouts::Earlier(peer.core),
            None => Whereabouts::Unknown,
        };
        self.hub.outbox.send(whereabouts, message);
    }

    /// Runs `job` as a task that closing waits for.
    fn spawn<F: Future<Output = ()> + 'static>(&self, job: impl FnOnce(Rc<Shared>) -> F) {
        if let Some(shared) = self.shared.upgrade() {
            shared.spawn(job);
        }
    }
}
