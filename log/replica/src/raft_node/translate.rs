//! Between our entries, messages and members and those of the `raft` crate. No input ever meets its protobuf parser.

use bytes::{Buf, BufMut, Bytes};
use raft::CAMPAIGN_TRANSFER;
use raft::eraftpb::{
    self, ConfChangeSingle, ConfChangeType, ConfChangeV2, ConfState, EntryType, Message as RaftMessage, MessageType,
};
use weirline_record::Offset;
use weirline_store::Entry;

use crate::entry;
use crate::ids::{EntryId, ReplicaId};
use crate::members::Members;
use crate::message::{Ballot, Body, Message};

const STAMP_BYTES: usize = 26;

/// The fields that Raft has no place for. They ride in its `context`.
pub(super) fn stamp(kind: u8, offset: Offset, events: u32, timestamp_ms: u64, checksum: Option<u32>) -> Bytes {
    let mut stamp = [0; STAMP_BYTES];
    let mut rest = &mut stamp[..];
    rest.put_u8(kind);
    rest.put_u64_le(offset.0);
    rest.put_u32_le(events);
    rest.put_u64_le(timestamp_ms);
    rest.put_u8(checksum.is_some().into());
    rest.put_u32_le(checksum.unwrap_or(0));
    // One allocation, where a `Vec` would take a second when Raft clones the entry.
    Bytes::from_owner(stamp)
}

pub(super) fn entry_to_raft(entry: &Entry) -> eraftpb::Entry {
    eraftpb::Entry {
        entry_type: if entry.kind == entry::MEMBERS { EntryType::EntryConfChangeV2 } else { EntryType::EntryNormal },
        index: entry.index,
        term: entry.term,
        data: entry.data.clone(),
        context: stamp(entry.kind, entry.offset, entry.events, entry.timestamp_ms, entry.checksum),
        ..Default::default()
    }
}

pub(super) fn entry_from_raft(entry: &eraftpb::Entry) -> Entry {
    let mut stamp = &entry.context[..];
    assert_eq!(stamp.len(), STAMP_BYTES, "an entry is stamped before it leaves Raft");
    let (kind, offset, events, timestamp_ms) =
        (stamp.get_u8(), Offset(stamp.get_u64_le()), stamp.get_u32_le(), stamp.get_u64_le());
    let checksum = (stamp.get_u8() != 0).then(|| stamp.get_u32_le());
    Entry {
        index: entry.index,
        term: entry.term,
        kind,
        offset,
        events,
        timestamp_ms,
        data: entry.data.clone(),
        checksum,
    }
}

pub(super) fn conf_state(members: &Members) -> ConfState {
    ConfState::from((members.voters.iter().map(|id| id.raft_id()), members.learners.iter().map(|id| id.raft_id())))
}

/// Single changes that lead from `current` to `next`. New voters come first, so that there is always one.
pub(super) fn changes(current: &Members, next: &Members) -> Vec<ConfChangeV2> {
    let voters = next.voters.difference(&current.voters).map(|&id| (ConfChangeType::AddNode, id));
    let learners = next.learners.difference(&current.learners).map(|&id| (ConfChangeType::AddLearnerNode, id));
    let removed = current.all().filter(|&id| !next.contains(id)).map(|id| (ConfChangeType::RemoveNode, id));
    let change = |(change_type, id): (ConfChangeType, ReplicaId)| {
        let single = ConfChangeSingle { change_type, node_id: id.raft_id(), ..Default::default() };
        ConfChangeV2 { changes: vec![single].into(), ..Default::default() }
    };
    voters.chain(learners).chain(removed).map(change).collect()
}

/// A read round's number as Raft carries it; nothing for round 0.
fn read_context(round: u64) -> Bytes {
    if round == 0 { Bytes::new() } else { Bytes::copy_from_slice(&round.to_le_bytes()) }
}

pub(super) fn read_round(context: &[u8]) -> u64 {
    context.try_into().map_or(0, u64::from_le_bytes)
}

/// `None` for the kinds that never leave a replica here, such as a forwarded proposal.
pub(super) fn from_raft(message: &RaftMessage) -> Option<(Body, Vec<Entry>)> {
    let &RaftMessage { term, index, commit, .. } = message;
    let at = EntryId { term: message.log_term, index };
    let committed = EntryId { term: message.commit_term, index: commit };
    let read = read_round(&message.context);
    let request = |ballot| Body::VoteRequest { term, ballot, last: at, commit: committed };
    let reply = |trial| Body::VoteReply { term, trial, granted: !message.reject, commit: committed };
    let body = match message.msg_type {
        MessageType::MsgAppend => Body::Append { term, previous: at, commit },
        MessageType::MsgAppendResponse if message.reject => {
            Body::Refused { term, index, hint: EntryId { term: message.log_term, index: message.reject_hint }, commit }
        }
        MessageType::MsgAppendResponse => Body::Appended { term, index, commit },
        MessageType::MsgHeartbeat => Body::Heartbeat { term, commit, read, sleep: false },
        MessageType::MsgHeartbeatResponse => {
            Body::HeartbeatReply { term, commit, read, asleep: false, disk_full: false, recovering: false }
        }
        MessageType::MsgRequestPreVote => request(Ballot::Trial),
        MessageType::MsgRequestVote if message.context == CAMPAIGN_TRANSFER => request(Ballot::HandOver),
        MessageType::MsgRequestVote => request(Ballot::Election),
        MessageType::MsgRequestPreVoteResponse => reply(true),
        MessageType::MsgRequestVoteResponse => reply(false),
        MessageType::MsgTimeoutNow => Body::TakeOver { term },
        _ => return None,
    };
    Some((body, message.entries.iter().map(entry_from_raft).collect()))
}

/// `None` for the messages that are ours alone.
pub(super) fn to_raft(message: &Message) -> Option<RaftMessage> {
    let (from, to) = (message.from.raft_id(), message.to.raft_id());
    let of = |msg_type, term, commit| RaftMessage { msg_type, from, to, term, commit, ..Default::default() };
    Some(match message.body {
        Body::Append { term, previous, commit } => RaftMessage {
            index: previous.index,
            log_term: previous.term,
            entries: message.entries.iter().map(entry_to_raft).collect(),
            ..of(MessageType::MsgAppend, term, commit)
        },
        Body::Appended { term, index, commit } => {
            RaftMessage { index, ..of(MessageType::MsgAppendResponse, term, commit) }
        }
        Body::Refused { term, index, hint, commit } => RaftMessage {
            index,
            reject: true,
            reject_hint: hint.index,
            log_term: hint.term,
            ..of(MessageType::MsgAppendResponse, term, commit)
        },
        Body::Heartbeat { term, commit, read, .. } => {
            RaftMessage { context: read_context(read), ..of(MessageType::MsgHeartbeat, term, commit) }
        }
        Body::HeartbeatReply { term, commit, read, .. } => {
            RaftMessage { context: read_context(read), ..of(MessageType::MsgHeartbeatResponse, term, commit) }
        }
        Body::VoteRequest { term, ballot, last, commit } => {
            let (msg_type, context) = match ballot {
                Ballot::Trial => (MessageType::MsgRequestPreVote, Bytes::new()),
                Ballot::Election => (MessageType::MsgRequestVote, Bytes::new()),
                Ballot::HandOver => (MessageType::MsgRequestVote, Bytes::from_static(CAMPAIGN_TRANSFER)),
            };
            let request = of(msg_type, term, commit.index);
            RaftMessage { index: last.index, log_term: last.term, commit_term: commit.term, context, ..request }
        }
        Body::VoteReply { term, trial, granted, commit } => {
            let msg_type =
                if trial { MessageType::MsgRequestPreVoteResponse } else { MessageType::MsgRequestVoteResponse };
            RaftMessage { reject: !granted, commit_term: commit.term, ..of(msg_type, term, commit.index) }
        }
        Body::TakeOver { term } => of(MessageType::MsgTimeoutNow, term, 0),
        _ => return None,
    })
}
