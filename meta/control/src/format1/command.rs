//! The entries of format 1. The order of fields and variants is their encoding.

use std::ops::Range;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use weirline_cursors::{CursorId, Lane, Selection, SubscriberKey};
use weirline_record::{Epoch, NodeId, Offset, PartitionId, SubscriberId, SubscriptionId, TopicId};
use weirline_replica::GroupId;

use super::cursor::{Failure, Lease};
use super::stores::Presence;
use crate::delivery::ConfigChange;

/// An entry that release 0.1.0 wrote. Only decoding makes one.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Command(pub(super) Box<Kind>);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) enum Kind {
    /// With the nodes of the shared dead-letter log.
    Form(Vec<NodeId>),
    /// `(group, floor, force)`. Without `force` the floor stops at the first event that is needed.
    RaiseFloors(Vec<(GroupId, Offset, bool)>),
    Delivery(Delivery),
    /// One that has kept its shape.
    Kept(crate::Command),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) enum Delivery {
    PutSubscription {
        topic: TopicId,
        name: String,
        change: ConfigChange,
        start: Vec<Offset>,
    },
    DeleteSubscription(SubscriptionId),
    PutSubscriber {
        subscription: SubscriptionId,
        name: String,
        filters: Option<String>,
        start: Vec<Offset>,
    },
    DeleteSubscriber(SubscriberKey),
    Seek {
        subscription: SubscriptionId,
        subscriber: Option<SubscriberId>,
        offsets: Vec<(PartitionId, Offset)>,
        exact: bool,
    },
    Attend {
        key: SubscriberKey,
        lease: Lease,
        presence: Option<Presence>,
    },
    Transfer {
        key: SubscriberKey,
        cursors: Vec<(PartitionId, Epoch, NodeId)>,
    },
    Resume(Lease),
    Write(Vec<CursorWrite>),
    Bury(Burial),
    Replay(SubscriptionId, Selection),
    Purge(SubscriptionId, Selection),
    Sweep {
        sweep: u64,
        elapsed_ms: u64,
    },
    SuspendSink {
        subscription: SubscriptionId,
        url: String,
    },
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct CursorWrite {
    pub cursor: CursorId,
    pub epoch: Epoch,
    pub lane: Lane,
    pub settled: Vec<Range<u64>>,
    pub failed: Vec<(Range<u64>, Failure)>,
    pub expired: u64,
    pub dropped: u64,
}

/// Dead letters whose events lie one after another in the shared log, from `stored_at`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Burial {
    pub cursor: CursorId,
    pub epoch: Epoch,
    pub lane: Lane,
    /// `(position, attempts, reason)`
    pub letters: Vec<(u64, u32, Arc<str>)>,
    pub stored_at: Offset,
    pub time_ms: u64,
}
