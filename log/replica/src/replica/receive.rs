//! Gives each incoming message to the part of the replica that it concerns, and keeps from Raft those that it would
//! answer with a panic or a broken promise. This has no state of its own, and nothing in the replica calls it.

use raft::StateRole;
use weirline_record::{CoreId, NodeId};
use weirline_store::LogPosition;

use super::peers::Health;
use super::snapshot::Offer;
use super::{Replica, follow, torn_tail};
use crate::checkpoint::Checkpoint;
use crate::ids::EntryId;
use crate::message::{Body, Message};

/// Takes a well-formed message, and tells whether it was for this replica.
pub(crate) fn receive(replica: &mut Replica, core: CoreId, message: Message) -> bool {
    if message.to != replica.context.id || replica.closed {
        torn_tail::answer_for_predecessor(&replica.context, core, &message);
        return false;
    }
    let from = message.from;
    replica.peers.hear(from, core, &replica.members);
    match message.body {
        // A fenced replica still helps its peers to recover.
        Body::AskLast { nonce } => {
            let last = torn_tail::last_for_peer(&replica.context, replica.fence.is_some());
            replica.peers.tell([from], Body::Last { nonce, last });
        }
        Body::AskEntries { first_index, last_index } => replica.repair.serve(from, first_index, last_index),
        _ if replica.is_idle() => {}
        Body::Append { term, previous, .. } => {
            if term < replica.raft.term()
                || follow::can_take(&replica.context, &mut replica.disk, previous, &message.entries)
            {
                replica.step(&message);
            }
        }
        Body::Heartbeat { .. } => receive_heartbeat(replica, core, message),
        Body::Snapshot { term, start: EntryId { term: start_term, index }, offset } => {
            receive_snapshot(replica, Offer { from, term, start: LogPosition { index, term: start_term, offset } });
        }
        Body::Appended { .. } | Body::Refused { .. } | Body::HeartbeatReply { .. } => {
            receive_from_follower(replica, core, &message);
        }
        Body::VoteRequest { term, last, .. } => receive_vote_request(replica, term, last, &message),
        // Raft asserts that a new leader's log is synced. A true vote never comes earlier.
        Body::VoteReply { .. } if replica.raft.role() == StateRole::Candidate && !replica.raft.is_synced() => {}
        Body::VoteReply { granted: true, .. } if !replica.may_lead() => {}
        Body::TakeOver { .. }
            if !replica.may_lead() || (replica.members.is_sole_voter() && !replica.raft.is_synced()) => {}
        Body::VoteReply { .. } | Body::TakeOver { .. } => replica.step(&message),
        Body::Wake if replica.leader.is_some() && replica.members.contains(from) => replica.wake(),
        Body::Wake => {}
        Body::Resign { term } => {
            replica.election.note_leader_gone(from, term, &mut replica.raft);
            replica.handle_ready();
        }
        Body::Rewind { term, nonce, last_index, settling } => {
            if replica.leads_in(term) && replica.replication.rewind(from, last_index, settling, &mut replica.raft) {
                replica.handle_ready();
                replica.wake();
                replica.peers.tell([from], Body::Rewound { term, nonce, last_index: replica.context.log.last_index() });
            }
        }
        Body::Rewound { term, nonce, last_index } => replica.torn_tail.receive_rewound(term, nonce, last_index),
        Body::Last { nonce, last } => replica.torn_tail.receive_last(from, nonce, last, &replica.members),
        Body::Entries { .. } => replica.with_repair(|repair, around| repair.receive(message, around)),
        Body::AskCheckpoint { id, position } => {
            replica.server.serve(from, id, position, &replica.members, &replica.peers)
        }
        Body::Checkpoint { .. } => {
            if let Some(checkpoint) = replica.fetcher.receive_piece(&message, &replica.peers) {
                use_checkpoint(replica, checkpoint);
            }
        }
    }
    true
}

/// The followers on `node` have given back credit, and it is this group's turn for it.
pub(crate) fn take_credit(replica: &mut Replica, node: NodeId) {
    for id in replica.members.others().filter(|id| id.node == node) {
        replica.replication.feed(id, true, &mut replica.raft, &replica.peers);
    }
    replica.handle_ready();
    replica.read_for_lagging_followers(false);
}

fn receive_heartbeat(replica: &mut Replica, core: CoreId, mut message: Message) {
    let Body::Heartbeat { term, commit, sleep, .. } = &mut message.body else { return };
    let (term, last_index) = (*term, replica.context.log.last_index());
    // The commit index rests on what this replica acknowledged, and it may no longer hold that.
    let forgot = replica.torn_tail.is_unsettled() || *commit > last_index;
    let is_invited = *sleep && *commit == last_index && replica.raft.leader() == Some(message.from);
    let has_all = replica.raft.is_synced() && replica.raft.commit_index() == last_index;
    if forgot {
        *commit = 0;
    }
    if term == replica.raft.term() && is_invited && has_all && !replica.disk.is_full() && !replica.is_recovering() {
        replica.sleep.accept(message.from, core, term);
    } else if term >= replica.raft.term() {
        replica.wake();
    }
    replica.step(&message);
    if forgot && term == replica.raft.term() {
        replica.peers.tell([message.from], replica.torn_tail.rewind_request(term));
    }
}

fn receive_from_follower(replica: &mut Replica, core: CoreId, message: &Message) {
    let (from, was_refused) = (message.from, matches!(message.body, Body::Refused { .. }));
    match message.body {
        _ if !replica.members.contains(from) => return,
        Body::Appended { term, index, .. } if replica.leads_in(term) && index > replica.context.log.last_index() => {
            return;
        }
        Body::Refused { term, hint, .. } if replica.leads_in(term) => {
            if let Some(index) = replica.replication.spoilt_after(hint.index) {
                return replica.fence(format!("entry {index} has changed in memory since its producer summed it"));
            }
        }
        Body::HeartbeatReply { term, asleep, disk_full, recovering, .. } if replica.leads_in(term) => {
            replica.peers.set_health(from, Health { disk_full, recovering });
            replica.sleep.note_answer(from, core, asleep, &mut replica.raft);
        }
        _ => {}
    }
    replica.step(message);
    replica.replication.note_answer(from, message.body, &mut replica.raft, &replica.peers);
    replica.handle_ready();
    replica.release_cached();
    if was_refused {
        replica.offer_snapshot(from);
    }
    replica.read_for_lagging_followers(false);
}

fn receive_vote_request(replica: &mut Replica, term: u64, last: EntryId, message: &Message) {
    if term > replica.raft.term() {
        replica.election.note_leader_gone(message.from, replica.raft.term(), &mut replica.raft);
        replica.handle_ready();
    }
    if replica.members.contains(message.from) && replica.sleep.is_asleep() {
        replica.wake();
    }
    if replica.torn_tail.allows(last, &replica.members) {
        replica.election.give_way(message.from, term, last, &mut replica.raft);
        replica.step(message);
    }
}

fn receive_snapshot(replica: &mut Replica, offer @ Offer { from, term, start }: Offer) {
    let holds_start =
        start.index <= replica.raft.commit_index() || replica.context.log.term(start.index) == Some(start.term);
    if holds_start || term != replica.raft.term() {
        let probe = Body::Append { term, previous: EntryId { term: start.term, index: start.index }, commit: 0 };
        replica.step(&Message { from, ..replica.context.message(replica.context.id, probe) });
    } else if replica.raft.leader() == Some(from) {
        replica.wake();
        replica.snapshots.note_offer(offer);
        let has_state = replica.applier.machine().index >= start.index && !replica.repair.lacks_checkpoint();
        if has_state && replica.members.contains(replica.context.id) {
            accept_snapshot(replica, offer, None);
        } else {
            replica.fetcher.fetch(from, &replica.peers);
        }
    }
}

fn accept_snapshot(replica: &mut Replica, offer: Offer, checkpoint: Option<Checkpoint>) {
    if replica.snapshots.accept(offer, checkpoint, &mut replica.raft, &mut replica.members) {
        replica.end_transfers();
        replica.durability.mark_queued();
        replica.wake();
    }
    replica.handle_ready();
}

fn use_checkpoint(replica: &mut Replica, checkpoint: Checkpoint) {
    let index = checkpoint.summary.position.index;
    if let Some(offer) = replica.snapshots.take_offer(&replica.raft) {
        if index >= offer.start.index {
            accept_snapshot(replica, offer, Some(checkpoint));
        }
    } else if replica.repair.is_needed()
        && index > replica.applier.machine().index
        && index >= replica.context.log.base().index
    {
        replica.step_down();
        replica.snapshots.restore(checkpoint);
        replica.context.signals.writer.raise();
    }
}
