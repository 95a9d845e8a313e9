//! Between our messages and those of the `raft` crate. No input ever meets its protobuf parser.

use bytes::Bytes;
use raft::CAMPAIGN_TRANSFER;
use raft::eraftpb::{Message as RaftMessage, MessageType};
use weirline_store::Entry;

use crate::entry;
use crate::ids::Position;
use crate::message::{Ballot, Body, Message};

/// A read round's number as Raft carries it; nothing for round 0.
pub(crate) fn read_context(round: u64) -> Bytes {
    if round == 0 { Bytes::new() } else { Bytes::copy_from_slice(&round.to_le_bytes()) }
}

pub(crate) fn read_round(context: &[u8]) -> u64 {
    context.try_into().map_or(0, u64::from_le_bytes)
}

/// `None` for the kinds that never leave a replica here, such as a forwarded proposal.
pub(crate) fn from_raft(message: &RaftMessage) -> Option<(Body, Vec<Entry>)> {
    let &RaftMessage { term, index, commit, .. } = message;
    let at = Position { term: message.log_term, index };
    let committed = Position { term: message.commit_term, index: commit };
    let read = read_round(&message.context);
    let request = |ballot| Body::VoteRequest { term, ballot, last: at, commit: committed };
    let reply = |trial| Body::VoteReply { term, trial, granted: !message.reject, commit: committed };
    let body = match message.msg_type {
        MessageType::MsgAppend => Body::Append { term, previous: at, commit },
        MessageType::MsgAppendResponse if message.reject => {
            Body::Refused { term, index, hint: Position { term: message.log_term, index: message.reject_hint }, commit }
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
    Some((body, message.entries.iter().map(entry::from_raft).collect()))
}

/// `None` for the messages that are ours alone.
pub(crate) fn to_raft(message: &Message) -> Option<RaftMessage> {
    let (from, to) = (message.from.raft_id(), message.to.raft_id());
    let of = |msg_type, term, commit| RaftMessage { msg_type, from, to, term, commit, ..Default::default() };
    Some(match message.body {
        Body::Append { term, previous, commit } => RaftMessage {
            index: previous.index,
            log_term: previous.term,
            entries: message.entries.iter().map(entry::to_raft).collect(),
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
