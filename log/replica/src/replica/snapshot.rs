//! Moves checkpoints between replicas.
//!
//! A snapshot is the place where the leader's log starts, and a checkpoint from there or later. The follower then
//! gets every retained entry as usual, and its machine skips those that the checkpoint includes. The receiver asks
//! for a checkpoint one piece at a time, so that any size fits any link.

use bytes::{Bytes, BytesMut};
use raft::eraftpb::{Message as RaftMessage, MessageType, Snapshot};
use weirline_record::Offset;
use weirline_store::Tip;

use super::Replica;
use crate::checkpoint::Checkpoint;
use crate::ids::{Position, ReplicaId};
use crate::message::{Body, Message};

/// The largest checkpoint that a replica accepts.
const CHECKPOINT_BYTES: u64 = 1 << 30;

#[derive(Default)]
pub(super) struct Transfer {
    /// The checkpoint that peers are fetching, with its id and the ticks since one last asked.
    served: Option<(u64, Bytes, u32)>,
    /// The last entry that it includes. Once the log starts later, it is of no use.
    served_index: u64,
    /// Peers that wait for the machine to give one.
    askers: Vec<ReplicaId>,
    download: Option<Download>,
    /// The leader's latest offer.
    offer: Option<Offer>,
    install: Option<Install>,
}

struct Download {
    from: ReplicaId,
    id: u64,
    bytes: BytesMut,
    silent_ticks: u32,
}

#[derive(Clone, Copy)]
struct Offer {
    from: ReplicaId,
    term: u64,
    start: Tip,
}

/// Work for the writer, during which Raft is left alone.
#[derive(Clone)]
pub(crate) struct Install {
    /// Where the log starts anew; `None` keeps the log.
    pub start: Option<Tip>,
    /// `None` keeps the machine's own state, which is new enough.
    pub checkpoint: Option<Checkpoint>,
}

impl Transfer {
    pub fn is_installing(&self) -> bool {
        self.install.is_some()
    }

    pub fn is_active(&self) -> bool {
        self.served.is_some() || self.download.is_some()
    }

    /// A follower can use only a checkpoint that counts it as a member.
    pub fn withdraw_checkpoint(&mut self) {
        self.served = None;
    }
}

impl Replica {
    pub(super) fn receive_snapshot(&mut self, from: ReplicaId, term: u64, start: Position, offset: Offset) {
        let holds_start = start.index <= self.raft.raft_log.committed || self.log.term(start.index) == Some(start.term);
        if holds_start || term != self.raft.term {
            let probe = self.message(self.id, Body::Append { term, previous: start, commit: 0 }, Vec::new());
            return self.step_message(&Message { from, ..probe });
        }
        if self.leader() != Some(from) {
            return;
        }
        self.stir();
        let offer = Offer { from, term, start: Tip { index: start.index, term: start.term, offset } };
        self.transfer.offer = Some(offer);
        if self.machine_tip.index >= start.index && self.members.contains(self.id) && !self.repair.lacks_checkpoint() {
            self.accept_snapshot(offer, None);
        } else {
            self.fetch_checkpoint(from);
        }
    }

    fn accept_snapshot(&mut self, offer: Offer, checkpoint: Option<Checkpoint>) {
        let members = checkpoint.as_ref().map_or(&self.members, |checkpoint| &checkpoint.summary.members).clone();
        let mut snapshot = Snapshot::default();
        let metadata = snapshot.mut_metadata();
        (metadata.index, metadata.term) = (offer.start.index, offer.start.term);
        metadata.set_conf_state(members.conf_state());
        let (from, to) = (offer.from.raft_id(), self.id.raft_id());
        let mut message =
            RaftMessage { msg_type: MessageType::MsgSnapshot, from, to, term: offer.term, ..Default::default() };
        message.set_snapshot(snapshot);
        if self.raft.step(message).is_ok() && self.raft.snap().is_some() {
            self.members = members;
            self.transfer =
                Transfer { install: Some(Install { start: Some(offer.start), checkpoint }), ..Default::default() };
            self.durability.mark_queued();
            self.signals.writer.raise();
        }
        self.settle();
    }

    pub(super) fn fetch_checkpoint(&mut self, from: ReplicaId) {
        if self.transfer.download.is_none() {
            self.transfer.download = Some(Download { from, id: 0, bytes: BytesMut::new(), silent_ticks: 0 });
            self.ask_for_piece();
        }
    }

    fn ask_for_piece(&self) {
        if let Some(Download { from, id, bytes, .. }) = &self.transfer.download {
            self.tell([*from], Body::AskCheckpoint { id: *id, position: bytes.len() as u64 });
        }
    }

    pub(super) fn receive_piece(&mut self, from: ReplicaId, id: u64, position: u64, total: u64, piece: &[u8]) {
        let Some(download) = self.transfer.download.as_mut().filter(|download| download.from == from) else { return };
        if id != download.id && position == 0 {
            (download.id, download.bytes) = (id, BytesMut::new());
        }
        if id != download.id || position != download.bytes.len() as u64 || piece.is_empty() || total > CHECKPOINT_BYTES
        {
            return;
        }
        download.bytes.extend_from_slice(piece);
        download.silent_ticks = 0;
        if (download.bytes.len() as u64) < total {
            return self.ask_for_piece();
        }
        let encoded = std::mem::take(&mut download.bytes).freeze();
        self.transfer.download = None;
        match Checkpoint::decode(encoded) {
            Ok(checkpoint) if checkpoint.summary.members.is_valid() => self.use_checkpoint(checkpoint),
            Ok(_) => {}
            Err(cause) => tracing::warn!(group = %self.group, %from, %cause, "a peer's checkpoint is unusable"),
        }
    }

    fn use_checkpoint(&mut self, checkpoint: Checkpoint) {
        let index = checkpoint.summary.tip.index;
        let offer = self.transfer.offer.take();
        if let Some(offer) = offer.filter(|offer| offer.term == self.raft.term && self.leader() == Some(offer.from)) {
            if index >= offer.start.index {
                self.accept_snapshot(offer, Some(checkpoint));
            }
        } else if self.repair.is_needed() && index > self.machine_tip.index && index >= self.log.base().index {
            self.step_down();
            self.transfer.install = Some(Install { start: None, checkpoint: Some(checkpoint) });
            self.signals.writer.raise();
        }
    }

    pub fn pending_install(&self) -> Option<Install> {
        self.transfer.install.clone()
    }

    /// The log and the machine now are as the install asked.
    pub fn finish_install(&mut self, start: Option<Tip>, checkpoint: &Checkpoint) {
        if self.transfer.install.take().is_none() {
            return;
        }
        self.machine_tip = checkpoint.summary.tip;
        self.newest_ms = self.newest_ms.max(checkpoint.summary.timestamp_ms);
        if let Some(start) = start {
            self.hub.cache.borrow_mut().truncate(self.group, 0);
            self.raft.raft_log.stable_snap(start.index);
            self.raft.on_persist_snap(start.index);
            self.raft.commit_apply(start.index);
            self.applied = start;
            self.hub.counts.borrow_mut().snapshots_installed += 1;
        }
        self.repair.checkpoint_restored();
        self.adopt_members(checkpoint.summary.members.clone());
        self.signals.driver.raise();
    }

    pub(super) fn serve_checkpoint(&mut self, to: ReplicaId, asked_id: u64, position: u64) {
        let Some((id, encoded, idle_ticks)) = &mut self.transfer.served else {
            if self.members.contains(to) && !self.transfer.askers.contains(&to) {
                self.transfer.askers.push(to);
                self.signals.driver.raise();
            }
            return;
        };
        *idle_ticks = 0;
        let position = if asked_id == *id { position.min(encoded.len() as u64) } else { 0 };
        let mut data = encoded.slice(position as usize..);
        data.truncate(self.hub.settings.message_bytes);
        let body = Body::Checkpoint { id: *id, position, total: encoded.len() as u64 };
        self.post(Message { data, ..self.message(to, body, Vec::new()) });
    }

    pub fn is_checkpoint_asked_for(&self) -> bool {
        !self.transfer.askers.is_empty()
    }

    pub fn publish_checkpoint(&mut self, checkpoint: Option<Checkpoint>) {
        let askers = std::mem::take(&mut self.transfer.askers);
        let Some(checkpoint) = checkpoint else { return };
        self.transfer.served = Some((self.hub.runtime.random() | 1, checkpoint.encoded, 0));
        self.transfer.served_index = checkpoint.summary.tip.index;
        for to in askers {
            self.serve_checkpoint(to, 0, 0);
        }
    }

    pub(super) fn tick_transfer(&mut self) {
        let limit_ticks = self.hub.settings.election_ticks;
        let is_outdated = self.transfer.served_index < self.log.base().index;
        self.transfer.served.take_if(|(_, _, idle_ticks)| {
            *idle_ticks += 1;
            is_outdated || *idle_ticks > 2 * limit_ticks
        });
        let Some(download) = &mut self.transfer.download else { return };
        download.silent_ticks += 1;
        if download.silent_ticks > 2 * limit_ticks {
            self.transfer.download = None;
        } else if download.silent_ticks.is_multiple_of(limit_ticks / 2) {
            self.ask_for_piece();
        }
    }
}
