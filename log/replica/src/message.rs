//! What replicas say to each other.
//!
//! The order of variants and fields is the wire format: add at the end, or raise the packet version.

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use weirline_record::Offset;
use weirline_store::{Entry, MAX_ENTRY_BYTES};

use crate::entry;
use crate::ids::{EntryId, GroupId, ReplicaId};
use crate::members::Members;

/// No real term, index or offset comes near this, and sums of numbers below it cannot overflow.
const NUMBER_LIMIT: u64 = 1 << 62;

#[derive(Clone, Debug)]
pub(crate) struct Message {
    pub group: GroupId,
    pub from: ReplicaId,
    pub to: ReplicaId,
    pub body: Body,
    /// Of `Append` and `Entries`.
    pub entries: Vec<Entry>,
    /// Of `Checkpoint`.
    pub data: Bytes,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Ballot {
    /// A pre-vote: it binds nobody and changes no term.
    Trial,
    Election,
    /// An election that the leader asked for.
    HandOver,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Body {
    Append {
        term: u64,
        previous: EntryId,
        commit: u64,
    },
    Appended {
        term: u64,
        index: u64,
        commit: u64,
    },
    Refused {
        term: u64,
        index: u64,
        hint: EntryId,
        commit: u64,
    },
    /// `read` names the read round that an answer confirms, or is 0. `sleep` invites the follower to sleep.
    Heartbeat {
        term: u64,
        commit: u64,
        read: u64,
        sleep: bool,
    },
    HeartbeatReply {
        term: u64,
        commit: u64,
        read: u64,
        asleep: bool,
        disk_full: bool,
        recovering: bool,
    },
    VoteRequest {
        term: u64,
        ballot: Ballot,
        last: EntryId,
        commit: EntryId,
    },
    VoteReply {
        term: u64,
        trial: bool,
        granted: bool,
        commit: EntryId,
    },
    TakeOver {
        term: u64,
    },
    /// The leader's log begins after `start`; a follower that lacks it needs a checkpoint to go on from there.
    Snapshot {
        term: u64,
        start: EntryId,
        offset: Offset,
    },
    /// Asks a leader that may be asleep for a heartbeat.
    Wake,
    /// The leader of `term` has stopped, so there is no need to wait for its silence.
    Resign {
        term: u64,
    },
    /// The follower may have lost entries that it acknowledged. Unless it is `settling` already, none of them count.
    Rewind {
        term: u64,
        nonce: u64,
        last_index: u64,
        settling: bool,
    },
    Rewound {
        term: u64,
        nonce: u64,
        last_index: u64,
    },
    AskLast {
        nonce: u64,
    },
    Last {
        nonce: u64,
        last: EntryId,
    },
    AskEntries {
        first_index: u64,
        last_index: u64,
    },
    /// The answer to `AskEntries`, empty if the sender has no good copy of the first. Its log starts at `start_index`.
    Entries {
        first_index: u64,
        start_index: u64,
    },
    /// Asks for the piece at `position` of checkpoint `id`. With another id, the answer starts a checkpoint anew.
    AskCheckpoint {
        id: u64,
        position: u64,
    },
    Checkpoint {
        id: u64,
        position: u64,
        total: u64,
    },
}

impl Message {
    /// Whether this travels behind the group's entries. An `Append` does even when it is empty, or it would
    /// overtake the entries that it follows and be refused.
    pub fn is_bulk(&self) -> bool {
        matches!(self.body, Body::Append { .. } | Body::Entries { .. } | Body::Checkpoint { .. })
    }

    /// Whether a correct replica could have sent this, as far as the message alone can tell.
    pub fn is_well_formed(&self) -> bool {
        let small = |numbers: &[u64]| numbers.iter().all(|&number| number < NUMBER_LIMIT);
        let in_term = |term: u64, positions: &[EntryId]| {
            (1..NUMBER_LIMIT).contains(&term)
                && positions.iter().all(|at| at.term <= term && small(&[at.index]) && (at.term == 0) == (at.index == 0))
        };
        let body = match self.body {
            Body::Append { term, previous, commit } => {
                in_term(term, &[previous])
                    && small(&[commit])
                    && self.entries_follow(previous.index + 1, previous.term)
                    && self.entries.last().is_none_or(|last| last.term <= term)
            }
            Body::Appended { term, index, commit } => in_term(term, &[]) && small(&[index, commit]),
            Body::Refused { term, index, hint, commit } => in_term(term, &[]) && small(&[index, hint.index, commit]),
            Body::Heartbeat { term, commit, .. } | Body::HeartbeatReply { term, commit, .. } => {
                in_term(term, &[]) && small(&[commit])
            }
            Body::VoteRequest { term, last, commit, .. } => in_term(term, &[last, commit]),
            Body::VoteReply { term, commit, .. } => in_term(term, &[commit]),
            Body::Snapshot { term, start, offset } => in_term(term, &[start]) && start.index > 0 && small(&[offset.0]),
            Body::TakeOver { term } | Body::Resign { term } => in_term(term, &[]),
            Body::Rewind { last_index, .. } | Body::Rewound { last_index, .. } => small(&[last_index]),
            Body::AskEntries { first_index, last_index } => {
                (1..=last_index).contains(&first_index) && small(&[last_index])
            }
            Body::Entries { first_index, .. } => small(&[first_index]) && self.entries_follow(first_index, 1),
            Body::Checkpoint { position, total, .. } => {
                small(&[position, total]) && position + self.data.len() as u64 <= total
            }
            Body::Wake | Body::AskLast { .. } | Body::Last { .. } | Body::AskCheckpoint { .. } => true,
        };
        body && self.from.is_valid() && self.from != self.to
    }

    fn entries_follow(&self, first_index: u64, lowest_term: u64) -> bool {
        let sound = |entry: &Entry| match entry.kind {
            entry::PROPOSED | Entry::LOST => entry.data.len() <= MAX_ENTRY_BYTES,
            entry::ELECTED => entry.events == 0,
            entry::MEMBERS => entry.events == 0 && Members::decode(&entry.data).is_ok(),
            _ => false,
        };
        let follows = |pair: &[Entry]| {
            pair[1].index == pair[0].index + 1 && pair[1].term >= pair[0].term && pair[1].offset == pair[0].end_offset()
        };
        self.entries.first().is_none_or(|first| first.index == first_index && first.term >= lowest_term.max(1))
            && self.entries.iter().all(|entry| entry.offset.0 < NUMBER_LIMIT && sound(entry) && entry::is_intact(entry))
            && self.entries.windows(2).all(follows)
    }
}
