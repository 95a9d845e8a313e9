//! The changes that subscriptions take, and their results.

use serde::{Deserialize, Serialize};
use weirline_cursors::RangeSet;
use weirline_record::{Address, Epoch, NodeId, Offset, PartitionId, SubscriberId, SubscriptionId, TopicId};

use super::{
    ConfigChange, Lease, Mode, Presence, PutWildcard, ReplayPlan, ReplayStage, Selection, SinkHealth, SubscriberKey,
};
use crate::audit::Record;

/// Where a command has `start`, it gives each partition's first offset for new cursors. One that is missing or below
/// the retention floor means the floor. `not_before_ms` is the cursors' own.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Command {
    PutSubscription {
        topic: TopicId,
        name: String,
        change: ConfigChange,
        start: Vec<Offset>,
        not_before_ms: u64,
    },
    DeleteSubscription(SubscriptionId),
    PutSubscriber {
        subscription: SubscriptionId,
        name: String,
        filters: Option<String>,
        start: Vec<Offset>,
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
        not_before_ms: u64,
    },
    /// Opens, changes or (with `None`) closes a core's consumer session. It takes those of `claims` that are free.
    Attend {
        key: SubscriberKey,
        lease: Lease,
        presence: Option<Presence>,
        claims: Vec<PartitionId>,
    },
    /// Hands cursors to cores with live consumers, each unless its epoch has changed.
    Transfer {
        key: SubscriberKey,
        cursors: Vec<(PartitionId, Epoch, Address)>,
    },
    /// Gives a node the cursors that it had when its last session ended, unless another has taken them.
    Resume {
        node: NodeId,
        session: u64,
        cores: u16,
    },
    /// Queues a replay or a purge of dead letters for the cursor groups.
    BeginStep {
        subscription: SubscriptionId,
        selection: Selection,
        records: Option<RangeSet>,
        replay: bool,
        record: Option<Box<Record>>,
    },
    /// All cursor groups have carried out the step of this number, which took `count` letters.
    FinishStep {
        subscription: SubscriptionId,
        number: u64,
        count: u64,
    },
    /// Adds to the idle time of unused subscribers, and makes those past their limit dormant. `sweep` is the number of
    /// sweeps so far, so that no time is counted twice.
    Sweep {
        sweep: u64,
        elapsed_ms: u64,
    },
    /// Removes subscribers that had no dead letters at the revision `seen`, if they have been dormant since and have no
    /// filters.
    RemoveIdle {
        subscribers: Vec<SubscriberKey>,
        seen: u64,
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
    PutWildcard(PutWildcard),
    /// As `PutSubscriber`, with each start beside its cursor's number.
    PutWildcardSubscriber {
        subscription: SubscriptionId,
        name: String,
        filters: Option<String>,
        start: Vec<(PartitionId, Offset)>,
        not_before_ms: u64,
    },
    BeginReplay(SubscriptionId, ReplayPlan),
    /// `unsettled` is what its proposer found to be left of it.
    CancelReplay {
        subscription: SubscriptionId,
        id: u64,
        unsettled: u64,
    },
    /// All cursor groups have done what a replay's `stage` asks of them.
    AdvanceReplay {
        subscription: SubscriptionId,
        id: u64,
        stage: ReplayStage,
    },
}

impl Command {
    /// Whether it may remove subscribers for being idle, which is logged and audited.
    pub fn removes_idle(&self) -> bool {
        matches!(self, Command::RemoveIdle { .. })
    }

    /// Whether a second copy does no harm however late it commits, because an epoch, a session or a count fences it.
    pub fn can_repeat(&self) -> bool {
        use Command::{Attend, FinishStep, RemoveIdle, Resume, Sweep, Transfer};
        matches!(
            self,
            Attend { .. } | Transfer { .. } | Resume { .. } | FinishStep { .. } | Sweep { .. } | RemoveIdle { .. }
        ) || matches!(self, Command::AdvanceReplay { .. })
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
    /// The number that a step or a replay was given.
    Step(u64),
    /// The number of dead letters replayed or purged.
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
    #[error("a subscription can have at most {} replays and purges under way", super::STEPS_PER_SUBSCRIPTION)]
    TooManySteps,
    #[error("that replay or purge is not the next")]
    NoSuchStep,
    #[error("partition {partition} no longer keeps the events below offset {floor}")]
    BelowFloor { partition: PartitionId, floor: Offset },
    #[error("the subscriber is attached to node {0}")]
    LiveElsewhere(NodeId),
    #[error("the node's session has ended")]
    SessionOver,
    #[error("the subscription has other topics, and they cannot change; delete it, or choose another name")]
    TopicsFixed,
    #[error("a tenant can have at most {} subscriptions over many topics", super::WILDCARDS_PER_TENANT)]
    TooManyWildcards,
    #[error("there is no such replay")]
    NoSuchReplay,
    #[error(
        "a subscription can have at most {} replays under way; cancel one, or wait",
        super::REPLAYS_PER_SUBSCRIPTION
    )]
    TooManyReplays,
    #[error("a replay can go to at most {} cursors; name a subscriber", super::CURSORS_PER_REPLAY)]
    ReplayTooWide,
}
