//! What a consumer and a server tell each other. Deliveries go out and come back as ranges, so that the cost follows
//! batches and not events.

use bytes::{BufMut, BytesMut};
use weirline_record::{Epoch, Offset, PartitionId, SubscriberId, SubscriptionId};

use crate::WireError;
use crate::fields::{Fields, PutFields, malformed};

/// The first frame of a consumer's stream.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Attach {
    /// With a `*` in it, the subscription is one over many topics.
    pub topic: String,
    pub subscription: String,
    pub subscriber: Option<String>,
    pub reach: Reach,
    pub reads: Reads,
}

/// What a consumer can read. The default is a client of version 1, whose attach ends before this.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Reads {
    /// The newest version of the batch. From 2 on, it is sent whole blocks.
    pub batch_version: u8,
    /// The server lets a smaller credit in events lie until more comes, so that it need not cut a block for it.
    pub least_credit: u32,
}

impl Default for Reads {
    fn default() -> Reads {
        Reads { batch_version: 1, least_credit: 1 }
    }
}

/// Where else a client attaches for the same consumer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reach {
    /// Nowhere, so it follows redirects.
    OneNode = 0,
    /// At every node that leads a partition, so it would rather wait for leases here than be redirected.
    EveryNode = 1,
    /// At every core that leads a partition, so this stream need carry only the partitions of its own core.
    EveryCore = 2,
}

impl Attach {
    pub(crate) fn write(&self, out: &mut BytesMut) {
        out.put_text(&self.topic);
        out.put_text(&self.subscription);
        out.put_text(self.subscriber.as_deref().unwrap_or_default());
        out.put_u8(self.reach as u8);
        if self.reads != Reads::default() {
            out.put_u8(self.reads.batch_version);
            out.put_u32_le(self.reads.least_credit);
        }
    }

    pub(crate) fn read(fields: &mut Fields) -> Result<Attach, WireError> {
        Ok(Attach {
            topic: fields.text()?,
            subscription: fields.text()?,
            subscriber: fields.optional_text()?,
            reach: match fields.u8()? {
                0 => Reach::OneNode,
                1 => Reach::EveryNode,
                2 => Reach::EveryCore,
                other => return Err(malformed(format!("a reach is {other}, not 0, 1 or 2"))),
            },
            reads: match fields.0.is_empty() {
                true => Reads::default(),
                false => Reads { batch_version: fields.u8()?, least_credit: fields.u32()? },
            },
        })
    }
}

/// One cursor under one lease.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Cursor {
    pub subscription: SubscriptionId,
    pub subscriber: SubscriberId,
    /// With many topics it only tells cursors apart, and the last [`TopicPartition`] gives the partition.
    pub partition: PartitionId,
    pub epoch: Epoch,
}

/// The deliveries of `count` consecutive events. Any part of a range can be settled by itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct DeliveryRange {
    pub cursor: Cursor,
    /// 0, or the generation of a replayed dead letter, which is always a range of one.
    pub replay: u64,
    pub attempt: u32,
    pub offset: Offset,
    pub count: u32,
}

impl DeliveryRange {
    /// Grows by `next` if that follows directly, and tells whether it did.
    #[inline]
    pub fn absorb(&mut self, next: &DeliveryRange) -> bool {
        let follows = self.offset.0.checked_add(self.count.into()) == Some(next.offset.0)
            && (self.cursor, self.attempt, self.replay, next.replay) == (next.cursor, next.attempt, 0, 0);
        let count = self.count.checked_add(next.count).filter(|_| follows);
        self.count = count.unwrap_or(self.count);
        count.is_some()
    }

    pub(crate) fn write(&self, out: &mut BytesMut) {
        let Cursor { subscription, subscriber, partition, epoch } = self.cursor;
        for number in [subscription.0, subscriber.0, epoch.0, self.replay] {
            out.put_u64_le(number);
        }
        out.put_u32_le(partition.0);
        out.put_u32_le(self.attempt);
        out.put_u64_le(self.offset.0);
        out.put_u32_le(self.count);
    }

    pub(crate) fn read(fields: &mut Fields) -> Result<DeliveryRange, WireError> {
        let (subscription, subscriber) = (SubscriptionId(fields.u64()?), SubscriberId(fields.u64()?));
        let (epoch, replay) = (Epoch(fields.u64()?), fields.u64()?);
        let cursor = Cursor { subscription, subscriber, epoch, partition: PartitionId(fields.u32()?) };
        let (attempt, offset, count) = (fields.u32()?, Offset(fields.u64()?), fields.u32()?);
        if count == 0 || offset.0.checked_add(count.into()).is_none() {
            return Err(malformed(format!("{count} deliveries from offset {offset} are no range")));
        }
        Ok(DeliveryRange { cursor, replay, attempt, offset, count })
    }
}

/// Events from `from` up to, but not including, `to`, which retention dropped before they were settled.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Gap {
    pub partition: PartitionId,
    pub from: Offset,
    pub to: Offset,
}

/// Where the events of a subscription over many topics come from.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TopicPartition {
    pub topic: String,
    pub partition: PartitionId,
}

/// What a consumer says about its deliveries.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Settlement {
    Ack,
    /// A failed attempt. `delay_ms` replaces the backoff; `reason` is kept if this was the last attempt.
    Nack {
        delay_ms: Option<u64>,
        reason: Option<String>,
    },
    /// Starts the ack timeout again.
    Extend,
    /// Hands the delivery back with no attempt counted. The event comes again after `delay_ms`, or at once.
    Release {
        delay_ms: Option<u64>,
    },
}

impl Settlement {
    pub(crate) fn write(&self, out: &mut BytesMut) {
        match self {
            Settlement::Ack => out.put_u8(0),
            Settlement::Nack { delay_ms, reason } => {
                out.put_u8(1);
                out.put_u8(delay_ms.is_some().into());
                out.put_u64_le(delay_ms.unwrap_or(0));
                out.put_text(reason.as_deref().unwrap_or_default());
            }
            Settlement::Extend => out.put_u8(2),
            Settlement::Release { delay_ms } => {
                out.put_u8(3);
                out.put_u8(delay_ms.is_some().into());
                out.put_u64_le(delay_ms.unwrap_or(0));
            }
        }
    }

    pub(crate) fn read(fields: &mut Fields) -> Result<Settlement, WireError> {
        match fields.u8()? {
            0 => Ok(Settlement::Ack),
            1 => {
                let delay_ms = fields.flag()?.then_some(fields.u64()?);
                Ok(Settlement::Nack { delay_ms, reason: fields.optional_text()? })
            }
            2 => Ok(Settlement::Extend),
            3 => Ok(Settlement::Release { delay_ms: fields.flag()?.then_some(fields.u64()?) }),
            other => Err(malformed(format!("action {other} is not ack (0), nack (1), extend (2) or release (3)"))),
        }
    }
}

/// What became of a settlement.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Status {
    /// It took effect, and is durable.
    Ok = 0,
    /// The cursor has a new owner or was moved by a seek. Nothing changed, so the event may come again.
    Stale = 1,
    /// It names no delivery of this subscription.
    Unknown = 2,
}

impl Status {
    pub(crate) fn read(fields: &mut Fields) -> Result<Status, WireError> {
        let number = fields.u8()?;
        let status = [Status::Ok, Status::Stale, Status::Unknown].get(usize::from(number)).copied();
        status.ok_or_else(|| malformed(format!("status {number} is unknown")))
    }
}
