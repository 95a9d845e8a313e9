//! One delivery, as the application sees it.

use std::sync::Arc;

use weirline_record::{Epoch, Event, EventRef, NodeId, Offset, PartitionId, SharedEvent};
use weirline_wire::{DeliveryRange, TopicPartition};

use crate::{Error, convert};

/// One connection of a consumer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct LinkId {
    pub node: NodeId,
    /// Tells the cores of a node apart, for a consumer that attaches to each. Otherwise it is 0.
    pub port: u16,
}

/// Names one attempt to deliver one event. It is never reused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct DeliveryId {
    /// The connection that brought the delivery, and so the one to settle it over.
    pub(super) link: LinkId,
    pub(super) range: DeliveryRange,
}

/// An event, and the broker's facts about it. It shares the buffer of the run that it came in.
#[derive(Clone, Debug)]
pub struct Delivery {
    pub(super) id: DeliveryId,
    pub(super) event: SharedEvent,
    pub(super) source: Option<Arc<TopicPartition>>,
}

impl Delivery {
    pub fn id(&self) -> DeliveryId {
        self.id
    }

    /// The topic that it came from, if the subscription is over many.
    pub fn topic(&self) -> Option<&str> {
        self.source.as_ref().map(|source| source.topic.as_str())
    }

    pub fn partition(&self) -> PartitionId {
        self.source.as_ref().map_or(self.id.range.cursor.partition, |source| source.partition)
    }

    pub fn offset(&self) -> Offset {
        self.id.range.offset
    }

    /// From 1.
    pub fn attempt(&self) -> u32 {
        self.id.range.attempt
    }

    /// The node that made the delivery.
    pub fn node(&self) -> NodeId {
        self.id.link.node
    }

    /// The epoch of the cursor's lease. It rises with each change of holder and each seek.
    pub fn epoch(&self) -> Epoch {
        self.id.range.cursor.epoch
    }

    /// The event, decoded for cloudevents-sdk.
    pub fn event(&self) -> Result<cloudevents::Event, Error> {
        convert::from_raw(self.raw())
    }

    /// The event as it was published, without decoding or copying.
    pub fn raw(&self) -> EventRef<'_> {
        self.event.view()
    }

    /// A copy, which keeps no run alive.
    pub fn into_raw(self) -> Event {
        self.raw().to_event()
    }
}
