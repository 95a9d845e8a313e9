//! Numbers that must not be mixed up, each as a type of its own.

use serde::{Deserialize, Serialize};

macro_rules! id {
    ($(#[$doc:meta])* $name:ident($inner:ty)) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        #[cfg_attr(feature = "schema", derive(schemars::JsonSchema), schemars(inline, description = ""))]
        #[serde(transparent)]
        pub struct $name(pub $inner);

        impl std::fmt::Display for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                self.0.fmt(f)
            }
        }
    };
}

id! {
    /// An event's position in its partition. Offsets count events from 0, without holes.
    Offset(u64)
}
id! {
    /// A partition of a topic, from 0.
    PartitionId(u32)
}
id! {
    /// A node, as its operator numbered it, from 1.
    NodeId(u32)
}
id! {
    /// A core of a node, from 0.
    CoreId(u16)
}
id! {
    /// A generation of a cursor's lease. It only rises.
    Epoch(u64)
}
id! {
    /// A tenant. Never reused.
    TenantId(u64)
}
id! {
    /// A topic. Never reused, so a name that is made again shares nothing with the old one.
    TopicId(u64)
}
id! {
    /// A subscription. Never reused.
    SubscriptionId(u64)
}
id! {
    /// A subscriber of a subscription. Never reused; 0 stands for the whole of a `load_balance` subscription.
    SubscriberId(u64)
}
id! {
    /// A producer's random identity on one partition. 0 means that the batch is not idempotent.
    ProducerId(u64)
}

impl From<CoreId> for u16 {
    fn from(core: CoreId) -> u16 {
        core.0
    }
}

impl std::ops::Add<u64> for Offset {
    type Output = Offset;

    fn add(self, events: u64) -> Offset {
        Offset(self.0 + events)
    }
}

/// One core of one node: what a message is sent to.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Address {
    pub node: NodeId,
    pub core: CoreId,
}

impl ProducerId {
    /// The ids from this one on are no producer's. They mark the batches of the scheduler.
    pub const FIRST_SCHEDULER: ProducerId = ProducerId(0xff_ffff << 40);

    /// If so, a copy of the batch must keep its producer id and sequence.
    pub fn is_scheduler(self) -> bool {
        self >= ProducerId::FIRST_SCHEDULER
    }
}
