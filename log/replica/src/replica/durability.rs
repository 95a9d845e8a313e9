//! What is queued for the disk, what is synced, and the messages that wait for the difference.
//!
//! Flushes are numbered. A vote or an acknowledgement waits for the flush that covers all that was queued before
//! it. Any other message waits only for the term and vote, so a leader sends while its own write is in flight.

use std::collections::VecDeque;

use raft::eraftpb::Message as RaftMessage;
use weirline_store::{HardState, Tip, WriteError};

use super::Replica;
use crate::ids::ReplicaId;
use crate::message::{Body, Message};
use crate::{entry, translate};

/// Beyond this many held messages the oldest is lost, as it might be on the network.
const HELD_MESSAGES: usize = 256;
/// A flush that takes this many election timeouts is more than load.
const HUNG_ELECTION_TIMEOUTS: u32 = 15;

#[derive(Default)]
pub(super) struct Durability {
    started: u64,
    finished: u64,
    /// The flush that covers everything queued so far.
    for_all: u64,
    /// The flush that covers the current term and vote.
    for_vote: u64,
    held: VecDeque<(u64, Message)>,
    /// For how long the flush in progress has run.
    flush_ticks: u32,
    /// The last flush found no room.
    blocked: bool,
    /// The size of an entry that was refused for lack of room.
    wanted_bytes: Option<usize>,
}

impl Durability {
    pub fn discard_held(&mut self) {
        self.held.clear();
    }

    pub fn is_vote_synced(&self) -> bool {
        self.for_vote <= self.finished
    }

    /// Makes what follows wait for a flush that has not started yet.
    pub fn mark_queued(&mut self) {
        self.for_all = self.started + 1;
    }
}

/// A flush in progress.
#[derive(Clone, Copy)]
pub(crate) struct Flush {
    number: u64,
    tip: Tip,
}

impl Replica {
    /// Moves Raft's new entries, term and vote to the log's queue.
    pub(super) fn queue_for_disk(&mut self) {
        let (term, vote) = (self.raft.term, self.raft.vote);
        let stored = self.log.hard_state();
        if (stored.term, stored.vote) != (term, vote) {
            self.log.set_hard_state(HardState { term, vote, ..stored });
            self.durability.mark_queued();
            self.durability.for_vote = self.durability.for_all;
            self.signals.writer.raise();
        }
        if self.transfer.is_installing() {
            return;
        }
        self.stamp_first_entry_of_term();
        if let Err(error) = self.queue_entries() {
            return self.fence(error.to_string());
        }
        let commit = self.raft.raft_log.committed;
        if commit != stored.commit {
            self.log.set_hard_state(HardState { term, vote, commit });
        }
    }

    /// Raft makes a new leader's first entry itself, and has already copied it into its messages.
    fn stamp_first_entry_of_term(&mut self) {
        if self.raft.raft_log.unstable.entries.last().is_none_or(|last| !last.context.is_empty()) {
            return;
        }
        let stamp = entry::stamp(entry::ELECTED, self.log.tip().offset, 0, self.next_timestamp_ms());
        let sent = self.raft.msgs.iter_mut().flat_map(|message| message.entries.iter_mut());
        for entry in self.raft.r.raft_log.unstable.entries.iter_mut().chain(sent) {
            if entry.context.is_empty() {
                entry.context = stamp.clone();
            }
        }
    }

    fn queue_entries(&mut self) -> Result<(), WriteError> {
        let unstable = &self.raft.raft_log.unstable.entries;
        let (Some(first), Some(last)) = (unstable.first(), unstable.last()) else { return Ok(()) };
        let (replaces, last_index, last_term) = (first.index <= self.log.last_index(), last.index, last.term);
        let mut cache = self.hub.cache.borrow_mut();
        if replaces {
            cache.truncate(self.group, first.index);
        }
        for entry in unstable.iter().map(entry::from_raft) {
            self.log.append(&entry)?;
            self.newest_ms = self.newest_ms.max(entry.timestamp_ms);
            cache.push(self.group, entry);
        }
        drop(cache);
        self.raft.raft_log.stable_entries(last_index, last_term);
        self.durability.mark_queued();
        self.signals.writer.raise();
        self.stir();
        if replaces {
            self.review_damage();
        }
        Ok(())
    }

    pub(super) fn next_timestamp_ms(&self) -> u64 {
        self.hub.runtime.wall_ms().max(self.newest_ms)
    }

    pub(super) fn send_for_raft(&mut self, message: &RaftMessage) {
        let to = ReplicaId::from_raft_id(message.to);
        let Some((mut body, entries)) = translate::from_raft(message) else { return };
        match &mut body {
            Body::Heartbeat { sleep, read: 0, .. } => *sleep = self.sleep.is_offered(),
            Body::HeartbeatReply { asleep, disk_full, recovering, .. } => {
                (*asleep, *disk_full, *recovering) =
                    (self.sleep.is_asleep(), self.is_disk_full(), self.is_recovering() || self.is_disk_hung());
            }
            Body::Append { .. } if self.peers.get(&to).is_some_and(|peer| peer.disk_full) => return,
            _ => {}
        }
        self.send_when_durable(self.message(to, body, entries));
    }

    pub(super) fn send_when_durable(&mut self, message: Message) {
        if self.is_stopped() {
            return;
        }
        let Durability { finished, for_all, for_vote, held, .. } = &mut self.durability;
        let flush = match message.body {
            Body::Appended { .. } | Body::Refused { .. } | Body::VoteRequest { .. } | Body::VoteReply { .. } => {
                *for_all
            }
            _ => *for_vote,
        };
        if flush <= *finished {
            return self.release(message);
        }
        let is_superseded = |(earlier_flush, earlier): &mut (u64, Message)| match (earlier.body, message.body) {
            (Body::Appended { term: earlier_term, index: earlier_index, .. }, Body::Appended { term, index, .. }) => {
                (*earlier_flush, earlier.to, earlier_term) == (flush, message.to, term) && earlier_index <= index
            }
            _ => false,
        };
        held.pop_back_if(is_superseded);
        if held.len() == HELD_MESSAGES {
            held.pop_front();
        }
        held.push_back((flush, message));
    }

    fn release(&mut self, message: Message) {
        if let Body::Appended { term, index, .. } = message.body {
            self.note_acknowledged(term, index);
        }
        self.post(message);
    }

    /// The flush to make now, if any is needed.
    pub fn start_flush(&mut self) -> Option<Flush> {
        if self.durability.for_all <= self.durability.finished && !self.log.needs_flush() {
            return None;
        }
        self.durability.started += 1;
        Some(Flush { number: self.durability.started, tip: self.log.tip() })
    }

    pub fn finish_flush(&mut self, flush: Flush, outcome: Result<(), WriteError>) {
        self.durability.flush_ticks = 0;
        self.durability.blocked = matches!(outcome, Err(WriteError::Full));
        match outcome {
            // The flush does not cover a snapshot that arrived meanwhile; the next one reports for both.
            Ok(()) if self.is_idle() => {}
            Ok(()) => {
                self.durability.finished = flush.number;
                if self.log.term(flush.tip.index) == Some(flush.tip.term) {
                    self.hub.cache.borrow_mut().mark_synced(self.group, flush.tip.index);
                }
                self.raft.on_persist_entries(flush.tip.index, flush.tip.term);
                self.release_held(flush.number);
                self.settle();
                self.signals.driver.raise();
            }
            // Room may be long in coming, so callers are told now. A log that may use the reserve is about to get some.
            Err(WriteError::Full) => {
                let has_reserve = self.shared.upgrade().is_some_and(|shared| shared.compact);
                if let Some(office) = self.office.as_mut().filter(|_| !has_reserve) {
                    office.give_up_after(self.log.synced_index());
                }
            }
            Err(error) => self.fence(error.to_string()),
        }
    }

    fn release_held(&mut self, through_flush: u64) {
        for _ in 0..self.durability.held.len() {
            match self.durability.held.pop_front() {
                Some((flush, message)) if flush <= through_flush => self.release(message),
                waiting => self.durability.held.extend(waiting),
            }
        }
    }

    /// The planted bug: entries count as durable as soon as they are queued.
    pub(super) fn pretend_synced(&mut self) {
        if !self.is_idle() && self.durability.is_vote_synced() {
            let tip = self.log.tip();
            self.raft.on_persist_entries(tip.index, tip.term);
            self.release_held(u64::MAX);
            self.signals.driver.raise();
        }
    }

    pub fn is_disk_full(&self) -> bool {
        self.durability.blocked || self.durability.wanted_bytes.is_some()
    }

    /// Whether the log takes `bytes` more. If not, the replica looks for room until it does.
    pub(super) fn find_room(&mut self, bytes: usize) -> bool {
        let has_room = !self.durability.blocked && self.log.has_room(bytes);
        if !has_room && self.durability.wanted_bytes.replace(bytes).is_none() {
            self.signals.upkeep.raise();
        }
        has_room
    }

    /// The room to ask the disk for, if there is still too little.
    pub fn wanted_room(&mut self) -> Option<usize> {
        self.durability.wanted_bytes.take_if(|bytes| self.log.has_room(*bytes));
        self.durability.wanted_bytes
    }

    pub(super) fn is_disk_hung(&self) -> bool {
        self.durability.flush_ticks > HUNG_ELECTION_TIMEOUTS * self.hub.settings.election_ticks
    }

    pub(super) fn tick_disk(&mut self, beat: bool) {
        if self.durability.started > self.durability.finished {
            self.durability.flush_ticks = self.durability.flush_ticks.saturating_add(1);
        }
        if beat && self.durability.blocked {
            self.signals.writer.raise();
        }
        if beat && (self.durability.wanted_bytes.is_some() || self.log.needs_upkeep()) {
            self.signals.upkeep.raise();
        }
    }
}
