//! What a server tells a producer: its limits, where partitions are led, and where a batch was stored.

use std::fmt;

use bytes::{BufMut, BytesMut};
use weirline_record::{KeyHasher, Limits, NodeId, Offset, PartitionId, TopicId};

use crate::WireError;
use crate::fields::{Fields, PutFields, malformed};

/// A core's QUIC port.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Target {
    pub node: NodeId,
    /// `host:port`.
    pub address: String,
}

impl Target {
    fn write(target: Option<&Target>, out: &mut BytesMut) {
        out.put_u32_le(target.map_or(0, |target| target.node.0));
        out.put_text(target.map_or("", |target| &target.address));
    }

    fn read(fields: &mut Fields) -> Result<Option<Target>, WireError> {
        let node = NodeId(fields.u32()?);
        Ok(fields.optional_text()?.map(|address| Target { node, address }))
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "node {} at {}", self.node, self.address)
    }
}

/// A connection's publish credit. A batch takes its share when it is sent, and its answer gives that back.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Window {
    pub batches: usize,
    pub bytes: usize,
}

impl Window {
    /// Whether a batch of `next_bytes` may join those unanswered. Any batch may go alone.
    pub fn admits(self, batches: usize, bytes: usize, next_bytes: usize) -> bool {
        batches == 0 || (batches < self.batches && bytes + next_bytes <= self.bytes)
    }
}

/// The answer to a hello.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Welcome {
    pub limits: Limits,
    pub window: Window,
}

impl Welcome {
    pub(crate) fn write(&self, out: &mut BytesMut) {
        let Limits { event_bytes, batch_bytes, attributes, attribute_value_bytes } = self.limits;
        let Window { batches, bytes } = self.window;
        for size in [event_bytes, batch_bytes, attributes, attribute_value_bytes, batches, bytes] {
            out.put_size(size);
        }
    }

    pub(crate) fn read(fields: &mut Fields) -> Result<Welcome, WireError> {
        let limits = Limits {
            event_bytes: fields.size()?,
            batch_bytes: fields.size()?,
            attributes: fields.size()?,
            attribute_value_bytes: fields.size()?,
        };
        Ok(Welcome { limits, window: Window { batches: fields.size()?, bytes: fields.size()? } })
    }
}

/// Where a topic's partitions are led.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Route {
    pub topic: TopicId,
    /// Keyless events go by the hash of their `source` and `id`, because the topic has a dedup window.
    pub by_identity: bool,
    pub key_hash: KeyHasher,
    /// One for each partition, and at least one. `None` while the answering node knows no leader.
    pub leaders: Vec<Option<Target>>,
}

impl Route {
    pub(crate) fn write(&self, out: &mut BytesMut) {
        out.put_u64_le(self.topic.0);
        out.put_u8((self.key_hash as u8) << 1 | u8::from(self.by_identity));
        out.put_list(&self.leaders, |out, leader| Target::write(leader.as_ref(), out));
    }

    pub(crate) fn read(fields: &mut Fields) -> Result<Route, WireError> {
        let (topic, routing) = (TopicId(fields.u64()?), fields.u8()?);
        let unknown = || malformed(format!("the topic's key hash {} is not known to this client", routing >> 1));
        let key_hash = *KeyHasher::ALL.get(usize::from(routing >> 1)).ok_or_else(unknown)?;
        let route = Route { topic, by_identity: routing & 1 == 1, key_hash, leaders: fields.list(Target::read)? };
        if route.leaders.is_empty() { Err(malformed("a route has no partitions")) } else { Ok(route) }
    }
}

/// Where a batch's events are stored.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Placement {
    /// The first event's offset, which the others follow, if `positions` is empty.
    pub offset: Offset,
    /// Each event's offset, and whether it was a duplicate. Empty unless one was.
    pub positions: Vec<(Offset, bool)>,
    /// The indexes in `positions`, in order, of the events that wait for their `deliverafter` and have no offset.
    pub scheduled: Vec<u32>,
    /// Only for a client that has sent a batch of version 2.
    pub grown: Option<Grown>,
}

/// What a placement adds if its topic has ever been given more partitions.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Grown {
    /// How many it has now.
    pub partitions: u32,
    /// The duplicates whose first offset is in another partition, by their rising indexes in the batch.
    pub elsewhere: Vec<(u32, PartitionId)>,
}

impl Grown {
    fn read(fields: &mut Fields) -> Result<Grown, WireError> {
        let partitions = fields.u32()?;
        Ok(Grown { partitions, elsewhere: fields.list(|fields| Ok((fields.u32()?, PartitionId(fields.u32()?))))? })
    }
}

impl Placement {
    /// The partition that the offset of the event at `index` is in, unless it is the batch's own.
    pub fn other_partition(&self, index: u32) -> Option<PartitionId> {
        let elsewhere = &self.grown.as_ref()?.elsewhere;
        Some(elsewhere[elsewhere.binary_search_by_key(&index, |&(index, _)| index).ok()?].1)
    }

    /// Whether this places exactly `count` events.
    pub fn covers(&self, count: u32) -> bool {
        self.positions.len() == count as usize
            || (self.positions.is_empty() && self.offset.0.checked_add(count.into()).is_some())
    }

    /// The offset of the event at `index`, and whether it was a duplicate.
    pub fn of(&self, index: u32) -> (Offset, bool) {
        self.positions.get(index as usize).copied().unwrap_or_else(|| (self.offset + u64::from(index), false))
    }

    pub fn is_scheduled(&self, index: u32) -> bool {
        self.scheduled.binary_search(&index).is_ok()
    }

    pub(crate) fn write(&self, out: &mut BytesMut) {
        out.put_u64_le(self.offset.0);
        out.put_size(self.positions.len());
        for (&(offset, duplicate), index) in self.positions.iter().zip(0..) {
            out.put_u64_le(offset.0);
            out.put_u8(u8::from(self.is_scheduled(index)) << 1 | u8::from(duplicate));
        }
        if let Some(grown) = &self.grown {
            out.put_u32_le(grown.partitions);
            out.put_list(&grown.elsewhere, |out, (index, partition)| {
                out.put_u32_le(*index);
                out.put_u32_le(partition.0);
            });
        }
    }

    pub(crate) fn read(fields: &mut Fields) -> Result<Placement, WireError> {
        let offset = Offset(fields.u64()?);
        let listed = fields.list(|fields| match (Offset(fields.u64()?), fields.u8()?) {
            (offset, flags @ 0..=3) => Ok((offset, flags)),
            (_, flags) => Err(malformed(format!("the flags {flags} of a position are not known"))),
        })?;
        let positions = listed.iter().map(|&(offset, flags)| (offset, flags & 1 != 0)).collect();
        let scheduled = listed.iter().zip(0..).filter(|((_, flags), _)| flags & 2 != 0).map(|(_, index)| index);
        let grown = if fields.0.is_empty() { None } else { Some(Grown::read(fields)?) };
        Ok(Placement { offset, positions, scheduled: scheduled.collect(), grown })
    }
}
