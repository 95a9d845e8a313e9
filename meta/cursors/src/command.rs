//! What a cursor group's log records, and what applying it gives.

use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use weirline_record::{Epoch, Offset, PartitionId, SubscriberId, SubscriptionId};

use crate::codec::{self, DecodeError};
use crate::{
    CursorId, Failure, GroupCommand, Lane, Marks, ParkedChange, RangeSet, Reasons, Record, State, SubscriberKey, Tenure,
};

/// Positions that have failed alike.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Attempts {
    pub range: Range<u64>,
    pub failure: Failure,
}

/// What a lease holder has learnt about one lane of a cursor.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CursorWrite {
    pub cursor: CursorId,
    pub epoch: Epoch,
    pub lane: Lane,
    pub settled: Vec<Range<u64>>,
    pub failed: Vec<Attempts>,
    pub reasons: Reasons,
    /// How many of the newly settled events had expired, and how many retention had dropped.
    pub expired: u64,
    pub dropped: u64,
    /// Whether a consumer acked any of the newly settled events.
    pub succeeded: bool,
    /// How many suspects have run out of attempts.
    pub given_up: u32,
    /// The successes of all the subscriber's cursors, as far as the holder knows them.
    pub successes: u64,
    /// Offsets that were acked after their delivery had ended. Their dead letters are withdrawn.
    pub acked_late: Vec<Range<u64>>,
    /// Of the newly settled events.
    pub filter_errors: FilterErrors,
    pub parked: ParkedChange,
    pub marks: Marks,
}

impl CursorWrite {
    /// One that changes nothing.
    pub fn new(cursor: CursorId, epoch: Epoch, lane: Lane) -> CursorWrite {
        let (settled, failed, expired, dropped, succeeded, given_up, successes, acked_late, filter_errors, parked) =
            Default::default();
        CursorWrite {
            cursor,
            epoch,
            lane,
            settled,
            failed,
            expired,
            dropped,
            succeeded,
            given_up,
            successes,
            acked_late,
            filter_errors,
            parked,
            marks: Marks::default(),
            reasons: Reasons::default(),
        }
    }
}

/// Events that were passed over because a filter raised an error on them.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct FilterErrors {
    pub count: u64,
    pub last: Option<Arc<str>>,
}

/// Positions whose records lie one after another in the subscription's dead-letter log, from `stored_at`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct DeadLettering {
    pub cursor: CursorId,
    pub epoch: Epoch,
    pub lane: Lane,
    pub positions: Vec<Range<u64>>,
    pub stored_at: Offset,
}

/// The dead letters that match every field given.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Selection {
    pub subscriber: Option<SubscriberId>,
    pub partition: Option<PartitionId>,
    pub offsets: Option<Vec<Offset>>,
}

/// A replay or a purge, which each group carries out once.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LetterStep {
    pub subscription: SubscriptionId,
    /// Rises with each step of the subscription. The next is sent only when all groups have carried this one out.
    pub number: u64,
    pub selection: Selection,
    /// Narrows the selection to the letters with these records in the dead-letter log.
    pub records: Option<RangeSet>,
    /// The letters are delivered again, rather than dropped.
    pub replay: bool,
}

/// The part of a replay of a range that is for some cursors. Each takes it once, and none after a later one.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RangeStep {
    /// Rises with each such replay of the subscription.
    pub id: u64,
    /// Each with its offsets. One that the group lacks is made, under this tenure.
    pub cursors: Vec<(CursorId, Tenure, Range<u64>)>,
    /// What is left of it is settled.
    pub is_cancelled: bool,
}

/// Each may be repeated, at any later time, unless it says otherwise.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Command {
    /// Starts each cursor's epoch, unless it is in that one or a later one already.
    Advance(Vec<(CursorId, Tenure)>),
    Write(Vec<CursorWrite>),
    /// Records dead letters and settles them in the same step, so there is never one without the other.
    DeadLetter(DeadLettering),
    TakeLetters(LetterStep),
    /// Gives up the records of a dead-letter log below this offset, as far as no cursor points to them.
    ReleaseLetters(SubscriptionId, Offset),
    /// Drops what the control group has deleted.
    Forget {
        subscriptions: Vec<SubscriptionId>,
        subscribers: Vec<SubscriberKey>,
    },
    /// Adds the cursors that the group lacks, from a backup or an older format.
    Seed(State),
    Groups(GroupCommand),
    /// Takes a link's copies of another cluster's cursors, but for those that it has in a later epoch.
    Follow(crate::Copies),
    ReplayRange(RangeStep),
    /// Drops the cursors whose topics have left their subscriptions.
    ForgetCursors(Vec<CursorId>),
}

impl Command {
    pub fn encode(&self) -> Bytes {
        codec::encode(self)
    }

    pub fn decode(bytes: &[u8]) -> Result<Command, DecodeError> {
        codec::decode(bytes)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Outcome {
    Done,
    Refused(Refusal),
    /// For each write, its cursor's record afterwards. `None` for one that was refused.
    Written(Vec<Option<Record>>),
    /// The number of dead letters recorded, replayed or purged.
    Count(u64),
    /// No cursor of the group points below this offset, or ever will.
    Released(Offset),
}

/// Why a command changed nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
pub enum Refusal {
    #[error("the cursor is in another epoch")]
    OldEpoch,
    #[error("a cursor can have at most {} runs of dead letters; replay or purge some", crate::LETTER_RUNS_PER_CURSOR)]
    TooManyDeadLetters,
    #[error("the dead-letter log no longer keeps those records")]
    Released,
    #[error("the consumer group has changed since")]
    OldRevision,
}
