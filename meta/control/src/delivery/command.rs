//! The changes that the delivery stores take, and their results.

use std::ops::Range;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use weirline_record::{Epoch, NodeId, Offset, PartitionId, SubscriberId, SubscriptionId, TopicId};

use super::{ConfigChange, Failure, Lane, Lease, Mode, ParkedChange, Presence, SinkHealth};
use crate::codec::since_2;

/// One subscriber of one subscription: a cursor for each partition.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct SubscriberKey {
    pub subscription: SubscriptionId,
    pub subscriber: SubscriberId,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct CursorId {
    pub key: SubscriberKey,
    pub partition: PartitionId,
}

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
    /// How many of the newly settled events had expired, and how many retention had dropped.
    pub expired: u64,
    pub dropped: u64,
    /// Whether a consumer acked any of the newly settled events.
    #[serde(deserialize_with = "since_2")]
    pub succeeded: bool,
    /// How many suspects have run out of attempts.
    #[serde(deserialize_with = "since_2")]
    pub given_up: u32,
    /// Offsets that were acked after their delivery had ended. Their dead letters are withdrawn.
    #[serde(deserialize_with = "since_2")]
    pub acked_late: Vec<Range<u64>>,
    /// Of the newly settled events.
    #[serde(deserialize_with = "since_2")]
    pub filter_errors: FilterErrors,
    #[serde(deserialize_with = "since_2")]
    pub parked: ParkedChange,
}

/// Events that were passed over because a filter raised an error on them.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct FilterErrors {
    pub count: u64,
    pub last: Option<Arc<str>>,
}

/// An event that has used up its attempts.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Letter {
    pub position: u64,
    pub attempts: u32,
    pub reason: Arc<str>,
}

/// The dead letters that match every field given.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Selection {
    pub subscriber: Option<SubscriberId>,
    pub partition: Option<PartitionId>,
    pub offsets: Option<Vec<Offset>>,
}

/// Where a command has `start`, it gives each partition's first offset for new cursors. One that is missing or below
/// the retention floor means the floor. `not_before_ms` is the cursors' own.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Command {
    PutSubscription {
        topic: TopicId,
        name: String,
        change: ConfigChange,
        start: Vec<Offset>,
        #[serde(deserialize_with = "since_2")]
        not_before_ms: u64,
    },
    DeleteSubscription(SubscriptionId),
    PutSubscriber {
        subscription: SubscriptionId,
        name: String,
        filters: Option<String>,
        start: Vec<Offset>,
        #[serde(deserialize_with = "since_2")]
        not_before_ms: u64,
    },
    DeleteSubscriber(SubscriberKey),
    /// Moves the cursors of one subscriber, or of all, and starts a new epoch. An offset below the retention floor is
    /// refused if `exact`, and else means the floor.
    Seek {
        subscription: SubscriptionId,
        subscriber: Option<SubscriberId>,
        offsets: Vec<(PartitionId, Offset)>,
        exact: bool,
        #[serde(deserialize_with = "since_2")]
        not_before_ms: u64,
    },
    /// Opens, changes or (with `None`) closes a node's consumer session. A live one takes every free cursor.
    Attend {
        key: SubscriberKey,
        lease: Lease,
        presence: Option<Presence>,
    },
    /// Hands cursors to nodes with live consumers, each unless its epoch has changed.
    Transfer {
        key: SubscriberKey,
        cursors: Vec<(PartitionId, Epoch, NodeId)>,
    },
    /// Gives a node the cursors that it had when its last session ended, unless another has taken them.
    Resume(Lease),
    Write(Vec<CursorWrite>),
    /// Records dead letters whose events lie one after another from `stored_at`, and settles them in the same step.
    Bury {
        cursor: CursorId,
        epoch: Epoch,
        lane: Lane,
        letters: Vec<Letter>,
        stored_at: Offset,
        time_ms: u64,
    },
    Replay(SubscriptionId, Selection),
    Purge(SubscriptionId, Selection),
    /// Adds to the idle time of unused subscribers and removes those past their limit. `sweep` is the number of sweeps
    /// so far, so that no time is counted twice.
    Sweep {
        sweep: u64,
        elapsed_ms: u64,
        /// Those with filters or dead letters become dormant instead. False only in entries of format 1.
        #[serde(deserialize_with = "since_2")]
        sparing: bool,
    },
    /// Suspends the subscription's sink, if it still has this URL.
    SuspendSink {
        subscription: SubscriptionId,
        url: String,
    },
    /// Records how the subscription's sink is doing, if it still has this URL.
    ReportSink {
        subscription: SubscriptionId,
        url: String,
        health: SinkHealth,
    },
}

impl Command {
    /// Whether it may remove subscribers for being idle, which is logged and audited.
    pub fn removes_idle(&self) -> bool {
        matches!(self, Command::Sweep { .. })
    }

    /// Whether a second copy does no harm however late it commits, because an epoch, a session or a count fences it.
    pub fn can_repeat(&self) -> bool {
        use Command::{Attend, Bury, Resume, Sweep, Transfer, Write};
        matches!(self, Attend { .. } | Transfer { .. } | Resume(_) | Write(_) | Bury { .. } | Sweep { .. })
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Outcome {
    Done,
    Refused(Refusal),
    Subscription {
        id: SubscriptionId,
        created: bool,
    },
    Subscriber {
        id: SubscriberId,
        created: bool,
    },
    /// For each write, whether it was taken.
    Written(Vec<bool>),
    /// The number of dead letters recorded, replayed or purged.
    Count(u64),
}

/// Why a command changed nothing.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
pub enum Refusal {
    #[error("there is no such topic")]
    NoSuchTopic,
    #[error("there is no such subscription")]
    NoSuchSubscription,
    #[error("there is no such subscriber")]
    NoSuchSubscriber,
    #[error("the topic has no partition {0}")]
    NoSuchPartition(PartitionId),
    #[error("the subscription's mode is {}, and that cannot change", .0.name())]
    ModeFixed(Mode),
    #[error("a load_balance subscription has no subscribers; use the mode broadcast or multicast")]
    NoSubscribers,
    #[error("only the subscribers of a multicast subscription have filters of their own")]
    FiltersNeedMulticast,
    #[error("a topic can have at most {} subscriptions", super::SUBSCRIPTIONS_PER_TOPIC)]
    TooManySubscriptions,
    #[error("a subscription can have at most {} subscribers", super::SUBSCRIBERS_PER_SUBSCRIPTION)]
    TooManySubscribers,
    #[error("a cursor can have at most {} dead letters; replay or purge some", super::DEAD_LETTERS_PER_CURSOR)]
    TooManyDeadLetters,
    #[error("partition {partition} no longer keeps the events below offset {floor}")]
    BelowFloor { partition: PartitionId, floor: Offset },
    #[error("the subscriber is attached to node {0}")]
    LiveElsewhere(NodeId),
    #[error("the node's session has ended")]
    SessionOver,
    #[error("the cursor is in another epoch")]
    OldEpoch,
}
