//! The `raft` crate's `RawNode`, in our own types. No other module holds it.
//!
//! After each input the replica takes a [`Ready`], queues its entries for the disk and hands it back at once; a flush
//! then reports the readies that it covered. The few changes that `RawNode` has no call for are in [`bypass`].

mod bypass;
mod storage;
mod translate;

use raft::eraftpb::{self, MessageType, Snapshot};
use raft::{Config, INVALID_ID, Progress, RaftState, RawNode, ReadState, StateRole};
use weirline_record::Offset;
use weirline_store::{Entry, HardState};

use self::bypass::Bypass;
pub(crate) use self::storage::Storage;
use crate::entry;
use crate::ids::{EntryId, ReplicaId};
use crate::members::Members;
use crate::message::{Body, Message};
use crate::settings::RaftSettings;

/// Messages with entries that a follower may leave unanswered before the leader waits for it.
const MESSAGES_IN_FLIGHT: usize = 64;
/// Once so many readies wait for a flush, messages and reads alone make no more of them.
const READIES_AWAITING_FLUSH: u64 = 256;
/// Raft keeps the memory that the largest ready took.
const PROPOSALS_IN_A_READY: usize = 64;

/// Counts a replica's readies.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct ReadyNumber(u64);

pub(crate) struct RaftNode {
    node: RawNode<Storage>,
    /// The last ready that was handed back, the last that had entries, and the last that is durable.
    latest: ReadyNumber,
    with_entries: ReadyNumber,
    synced: ReadyNumber,
    /// The proposals since the last ready.
    proposals: usize,
    applicable_index: u64,
}

/// What Raft has decided. Nothing may change the node until it is handed back to [`RaftNode::advance`].
pub(crate) struct Ready {
    ready: Option<raft::Ready>,
    entries: Vec<eraftpb::Entry>,
    output: Output,
}

impl Ready {
    /// To be appended to the log. The first replaces any that has its index, and all after that.
    pub fn entries(&self) -> impl Iterator<Item = Entry> {
        self.entries.iter().map(translate::entry_from_raft)
    }
}

/// What is left of a ready once its entries are in the log.
#[derive(Default)]
pub(crate) struct Output {
    /// The role, the leader, the term, the vote or the commit index has changed.
    pub has_moved: bool,
    messages: Vec<eraftpb::Message>,
    reads: Vec<ReadState>,
}

impl Output {
    /// Each must wait until what it promises is durable.
    pub fn messages(&self) -> impl Iterator<Item = (ReplicaId, Body, Vec<Entry>)> {
        self.messages.iter().filter_map(|message| {
            let (body, entries) = translate::from_raft(message)?;
            Some((ReplicaId::from_raft_id(message.to), body, entries))
        })
    }

    /// The read rounds that a majority has confirmed, each with its commit index.
    pub fn reads(&self) -> impl Iterator<Item = (u64, u64)> {
        self.reads.iter().map(|state| (translate::read_round(&state.request_ctx), state.index))
    }
}

impl RaftNode {
    /// A follower whose machine includes the entries up to `applied_index`, among `members`.
    pub fn new(
        id: ReplicaId,
        settings: &RaftSettings,
        mut storage: Storage,
        members: &Members,
        applied_index: u64,
    ) -> RaftNode {
        let (HardState { term, vote, commit }, last) = (storage.log.hard_state(), storage.log.end());
        let commit = commit.clamp(applied_index, last.index);
        let hard_state = eraftpb::HardState { term: term.max(last.term), vote, commit, ..Default::default() };
        storage.initial = RaftState::new(hard_state, translate::conf_state(members));
        let config = Config {
            id: id.raft_id(),
            election_tick: settings.election_ticks as usize,
            heartbeat_tick: settings.heartbeat_ticks as usize,
            applied: applied_index,
            // The replica chooses what a message carries.
            max_size_per_msg: raft::NO_LIMIT,
            max_inflight_msgs: MESSAGES_IN_FLIGHT,
            check_quorum: true,
            pre_vote: true,
            // The driver tells the followers, once for many acknowledgements and together with new entries.
            skip_bcast_commit: true,
            ..Default::default()
        };
        let logger = slog::Logger::root(slog::Discard, slog::o!());
        let node =
            RawNode::new(&config, storage, &logger).expect("the settings are normalised and the members checked");
        let none = ReadyNumber::default();
        RaftNode { node, latest: none, with_entries: none, synced: none, proposals: 0, applicable_index: commit }
    }

    /// The way to change the node. It first takes one ready for the proposals that are in the log already, so that Raft
    /// reads them from there.
    fn node_mut(&mut self) -> &mut RawNode<Storage> {
        if std::mem::take(&mut self.proposals) > 0 {
            let ready = self.node.ready();
            self.latest = ReadyNumber(ready.number());
            self.with_entries = self.latest;
            self.node.advance_append_async(ready);
        }
        &mut self.node
    }

    /// Gives a leader's next index to an entry, which the caller must append to the log at once.
    pub fn propose(&mut self, changes_members: bool) {
        if self.proposals == PROPOSALS_IN_A_READY {
            self.node_mut();
        }
        debug_assert!(self.proposals > 0 || !self.node.has_ready(), "a ready of proposals holds nothing else");
        Bypass(&mut self.node.raft).append_placeholder(changes_members);
        self.proposals += 1;
    }

    pub fn bypass(&mut self) -> Bypass<'_> {
        Bypass(&mut self.node_mut().raft)
    }

    pub fn role(&self) -> StateRole {
        self.node.raft.state
    }

    pub fn is_leader(&self) -> bool {
        self.role() == StateRole::Leader
    }

    pub fn leader(&self) -> Option<ReplicaId> {
        let id = self.node.raft.leader_id;
        (id != INVALID_ID).then(|| ReplicaId::from_raft_id(id))
    }

    pub fn term(&self) -> u64 {
        self.node.raft.term
    }

    pub fn commit_index(&self) -> u64 {
        self.node.raft.raft_log.committed
    }

    pub fn hard_state(&self) -> HardState {
        HardState { term: self.term(), vote: self.node.raft.vote, commit: self.commit_index() }
    }

    /// The last entry that is both committed and synced here.
    pub fn applicable_index(&self) -> u64 {
        self.applicable_index
    }

    /// Whether every entry is durable. Raft panics if a replica becomes leader while one is not.
    pub fn is_synced(&self) -> bool {
        self.with_entries <= self.synced && self.proposals == 0
    }

    pub fn is_voter(&self) -> bool {
        self.node.raft.promotable()
    }

    pub fn is_handing_over(&self) -> bool {
        self.node.raft.lead_transferee.is_some()
    }

    /// Whether the log may hold a change of members that is not yet applied.
    pub fn is_changing_members(&self) -> bool {
        self.node.raft.has_pending_conf()
    }

    pub fn has_committed_in_term(&self) -> bool {
        self.node.raft.commit_to_current_term()
    }

    pub fn progress(&self, id: ReplicaId) -> Option<&Progress> {
        self.node.raft.prs().get(id.raft_id())
    }

    /// Raft takes no notice of the messages that are ours alone.
    pub fn step(&mut self, message: &Message) {
        if let Some(Err(error)) = translate::to_raft(message).map(|message| self.node_mut().step(message)) {
            tracing::debug!(group = %message.group, %error, "Raft ignored a message");
        }
    }

    /// Tells whether Raft takes the leader's word that its log starts after `start`. If so, the log must be replaced
    /// before the node is used again.
    pub fn step_snapshot(&mut self, from: ReplicaId, term: u64, start: EntryId, members: &Members) -> bool {
        let mut snapshot = Snapshot::default();
        let metadata = snapshot.mut_metadata();
        (metadata.index, metadata.term) = (start.index, start.term);
        metadata.set_conf_state(translate::conf_state(members));
        let (msg_type, from, to) = (MessageType::MsgSnapshot, from.raft_id(), self.node.raft.id);
        let mut message = eraftpb::Message { msg_type, from, to, term, ..Default::default() };
        message.set_snapshot(snapshot);
        self.node_mut().step(message).is_ok() && self.node.snap().is_some()
    }

    /// Only for a leader: see [`Bypass::tick_silence`].
    pub fn tick(&mut self) {
        self.node_mut().tick();
    }

    pub fn campaign(&mut self) {
        self.node_mut().campaign().expect("Raft refuses no campaign with an error");
    }

    pub fn read_index(&mut self, round: u64) {
        self.node_mut().read_index(round.to_le_bytes().into());
    }

    pub fn transfer_leader(&mut self, to: ReplicaId) {
        self.node_mut().transfer_leader(to.raft_id());
    }

    /// A leader sends `id` no more entries until it answers.
    pub fn report_unreachable(&mut self, id: ReplicaId) {
        self.node_mut().report_unreachable(id.raft_id());
    }

    pub fn change_members(&mut self, from: &Members, to: &Members) {
        for change in translate::changes(from, to) {
            self.node_mut().apply_conf_change(&change).expect("a single change that leaves a voter is valid");
        }
    }

    pub fn advance_apply_to(&mut self, index: u64) {
        self.node_mut().advance_apply_to(index);
    }

    /// Sends a follower `entries`, which start with its next one, and the commit index. Tells whether they went.
    pub fn send_append<'a>(&mut self, to: ReplicaId, entries: impl Iterator<Item = &'a Entry>) -> bool {
        self.node_mut().store().staged.set(entries.map(translate::entry_to_raft).collect());
        self.bypass().send_append(to);
        self.node.store().staged.take().is_empty()
    }

    /// Raft makes a new leader's first entry itself, without the offset and the time that `next` gives.
    pub fn ready(&mut self, next: impl FnOnce() -> (Offset, u64)) -> Option<Ready> {
        let mut output = Output::default();
        if self.latest.0 - self.synced.0 >= READIES_AWAITING_FLUSH {
            (output.messages, output.reads) = self.bypass().take_messages_and_reads();
        }
        if !self.node_mut().has_ready() {
            let is_empty = output.messages.is_empty() && output.reads.is_empty();
            return (!is_empty).then_some(Ready { ready: None, entries: Vec::new(), output });
        }
        let mut ready = self.node.ready();
        output.has_moved = ready.ss().is_some() || ready.hs().is_some();
        // Raft would hold all of a follower's messages back for the flush, and none of a leader's. The caller tells
        // them apart by kind, so that a slow disk delays no answer to a heartbeat.
        for messages in [ready.take_messages(), ready.take_persisted_messages()] {
            if !messages.is_empty() {
                output.messages = messages;
            }
        }
        if !ready.read_states().is_empty() {
            output.reads = ready.take_read_states();
        }
        let mut entries = ready.take_entries();
        if entries.last().is_some_and(|last| last.context.is_empty()) {
            let (offset, timestamp_ms) = next();
            let stamp = translate::stamp(entry::ELECTED, offset, 0, timestamp_ms, None);
            let sent = output.messages.iter_mut().flat_map(|message| message.entries.iter_mut());
            entries.iter_mut().chain(sent).filter(|it| it.context.is_empty()).for_each(|it| it.context = stamp.clone());
        }
        Some(Ready { ready: Some(ready), entries, output })
    }

    /// The ready's entries are in the log, though not yet synced.
    pub fn advance(&mut self, Ready { ready, entries, output }: Ready) -> Output {
        let Some(ready) = ready else { return output };
        self.latest = ReadyNumber(ready.number());
        if !entries.is_empty() {
            self.with_entries = self.latest;
        }
        if let Some(last) = ready.committed_entries().last() {
            self.applicable_index = last.index;
        }
        let snapshot_index = (!ready.snapshot().is_empty()).then(|| ready.snapshot().get_metadata().index);
        self.node.advance_append_async(ready);
        // A ready with a snapshot is taken only once the log has been replaced.
        if snapshot_index.is_some() || self.is_synced() {
            self.on_persist_ready(self.latest);
        }
        if let Some(index) = snapshot_index {
            self.node.advance_apply_to(index);
            self.applicable_index = index;
        }
        output
    }

    pub fn latest_ready(&mut self) -> ReadyNumber {
        self.node_mut();
        self.latest
    }

    /// The entries of this ready and of all before it are durable.
    pub fn on_persist_ready(&mut self, number: ReadyNumber) {
        let latest = self.latest_ready();
        // Later readies need no flush unless they have entries.
        self.synced = if self.with_entries <= number { latest } else { self.synced.max(number) };
        self.node.on_persist_ready(self.synced.0);
    }
}

#[cfg(test)]
mod tests {
    use std::cell::RefCell;
    use std::rc::Rc;

    use weirline_record::NodeId;
    use weirline_store::sim::SimDisk;
    use weirline_store::{Log, Options};

    use super::*;
    use crate::cache::TailCache;
    use crate::ids::GroupId;

    #[test]
    fn heartbeats_go_on_without_piling_up_readies_whether_or_not_the_disk_does() {
        for is_disk_stuck in [true, false] {
            let opening = Log::open(SimDisk::new(1).handle(), "/log".as_ref(), Options::default());
            let (log, _) = futures_lite::future::block_on(opening).unwrap();
            let [voter, learner] = [1, 2].map(|node| ReplicaId { node: NodeId(node), incarnation: 1 });
            let storage = Storage::new(Rc::new(RefCell::new(TailCache::new(0))), GroupId::METADATA, log.clone());
            let members = Members::new(vec![voter], vec![learner]);
            let mut raft = RaftNode::new(voter, &RaftSettings::default(), storage, &members, 0);
            raft.campaign();
            let mut heartbeats = 0;
            for tick in 0..2000 {
                raft.tick();
                let Some(ready) = raft.ready(|| (Offset(0), 0)) else { continue };
                ready.entries().for_each(|entry| log.append(&entry).unwrap());
                heartbeats +=
                    raft.advance(ready).messages().filter(|it| matches!(it.1, Body::Heartbeat { .. })).count();
                if tick == 0 && !is_disk_stuck {
                    let latest = raft.latest_ready();
                    raft.on_persist_ready(latest);
                }
            }
            assert_eq!((heartbeats, raft.is_synced()), (1000, !is_disk_stuck));
            assert_eq!(raft.latest.0 - raft.synced.0, if is_disk_stuck { READIES_AWAITING_FLUSH } else { 0 });
        }
    }
}
