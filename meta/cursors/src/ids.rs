//! What names a cursor or a consumer group. The ids are never reused.

use serde::{Deserialize, Serialize};
use weirline_record::{PartitionId, SubscriberId, SubscriptionId};

/// One subscriber of one subscription: a cursor for each partition.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct SubscriberKey {
    pub subscription: SubscriptionId,
    pub subscriber: SubscriberId,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct CursorId {
    pub key: SubscriberKey,
    /// In a subscription over many topics, the number that it has given to a partition of one.
    pub partition: PartitionId,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct ConsumerGroupId(pub u64);
