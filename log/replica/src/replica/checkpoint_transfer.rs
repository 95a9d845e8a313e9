//! Moves a checkpoint between replicas. The receiver asks for one piece at a time, so that any size fits any link.

use std::rc::Rc;

use bytes::{Bytes, BytesMut};

use super::context::Context;
use super::membership::Membership;
use super::peers::Peers;
use crate::checkpoint::Checkpoint;
use crate::ids::ReplicaId;
use crate::message::{Body, Message};

/// The largest checkpoint that a replica accepts.
const CHECKPOINT_BYTES: u64 = 1 << 30;

pub(super) struct CheckpointServer {
    context: Rc<Context>,
    served: Option<Served>,
    /// Members that wait for the machine to give one.
    askers: Vec<ReplicaId>,
}

/// The checkpoint that peers are fetching.
struct Served {
    id: u64,
    encoded: Bytes,
    /// The last entry that it includes. Once the log starts later, it is of no use.
    index: u64,
    idle_ticks: u32,
}

impl CheckpointServer {
    pub fn new(context: Rc<Context>) -> CheckpointServer {
        CheckpointServer { context, served: None, askers: Vec::new() }
    }

    pub fn is_active(&self) -> bool {
        self.served.is_some()
    }

    pub fn is_asked(&self) -> bool {
        !self.askers.is_empty()
    }

    /// A follower can use only a checkpoint that counts it as a member.
    pub fn withdraw(&mut self) {
        self.served = None;
    }

    pub fn serve(&mut self, to: ReplicaId, asked_id: u64, position: u64, members: &Membership, peers: &Peers) {
        let Some(Served { id, encoded, idle_ticks, .. }) = &mut self.served else {
            if members.contains(to) && !self.askers.contains(&to) {
                self.askers.push(to);
                self.context.signals.driver.raise();
            }
            return;
        };
        *idle_ticks = 0;
        let position = if asked_id == *id { position.min(encoded.len() as u64) } else { 0 };
        let mut data = encoded.slice(position as usize..);
        data.truncate(self.context.settings().message_bytes);
        let body = Body::Checkpoint { id: *id, position, total: encoded.len() as u64 };
        peers.post(Message { data, ..self.context.message(to, body) });
    }

    pub fn publish(&mut self, checkpoint: Option<Checkpoint>, members: &Membership, peers: &Peers) {
        let askers = std::mem::take(&mut self.askers);
        let Some(Checkpoint { summary, encoded, .. }) = checkpoint else { return };
        let id = self.context.manager.runtime.random() | 1;
        self.served = Some(Served { id, encoded, index: summary.position.index, idle_ticks: 0 });
        for to in askers {
            self.serve(to, 0, 0, members, peers);
        }
    }

    pub fn tick(&mut self) {
        self.served.take_if(|served| {
            served.idle_ticks += 1;
            served.index < self.context.log.base().index
                || served.idle_ticks > 2 * self.context.settings().election_ticks
        });
    }
}

pub(super) struct CheckpointFetcher {
    context: Rc<Context>,
    download: Option<Download>,
}

struct Download {
    from: ReplicaId,
    id: u64,
    bytes: BytesMut,
    silent_ticks: u32,
}

impl Download {
    fn ask_for_piece(&self, peers: &Peers) {
        peers.tell([self.from], Body::AskCheckpoint { id: self.id, position: self.bytes.len() as u64 });
    }
}

impl CheckpointFetcher {
    pub fn new(context: Rc<Context>) -> CheckpointFetcher {
        CheckpointFetcher { context, download: None }
    }

    pub fn is_active(&self) -> bool {
        self.download.is_some()
    }

    /// Does nothing while another fetch goes on.
    pub fn fetch(&mut self, from: ReplicaId, peers: &Peers) {
        if self.download.is_none() {
            self.download
                .insert(Download { from, id: 0, bytes: BytesMut::new(), silent_ticks: 0 })
                .ask_for_piece(peers);
        }
    }

    /// The checkpoint, if `message` holds its last piece.
    pub fn receive_piece(&mut self, message: &Message, peers: &Peers) -> Option<Checkpoint> {
        let Message { from, body: Body::Checkpoint { id, position, total }, ref data, .. } = *message else {
            return None;
        };
        let download = self.download.as_mut().filter(|download| download.from == from)?;
        if id != download.id && position == 0 {
            (download.id, download.bytes) = (id, BytesMut::new());
        }
        if id != download.id || position != download.bytes.len() as u64 || data.is_empty() || total > CHECKPOINT_BYTES {
            return None;
        }
        download.bytes.extend_from_slice(data);
        download.silent_ticks = 0;
        if (download.bytes.len() as u64) < total {
            download.ask_for_piece(peers);
            return None;
        }
        Checkpoint::decode(self.download.take()?.bytes.freeze())
            .inspect_err(
                |cause| tracing::warn!(group = %self.context.group, %from, %cause, "a peer's checkpoint is unusable"),
            )
            .ok()
            .filter(|checkpoint| checkpoint.summary.members.is_valid())
    }

    pub fn tick(&mut self, peers: &Peers) {
        let limit_ticks = self.context.settings().election_ticks;
        let Some(download) = &mut self.download else { return };
        download.silent_ticks += 1;
        if download.silent_ticks > 2 * limit_ticks {
            self.download = None;
        } else if download.silent_ticks.is_multiple_of(limit_ticks / 2) {
            download.ask_for_piece(peers);
        }
    }
}
