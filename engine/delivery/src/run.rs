//! Deliveries in bulk: runs go out and ranges come back, so that cost follows batches and not events.
//!
//! A [`DeliveryRange`] names its cursor, epoch, attempt and round, so no two deliveries ever share a name.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use base64::Engine as _;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use serde::{Deserialize, Serialize};
use weirline_cursors::{CursorId, Lane, SubscriberKey};
use weirline_record::{Block, BlockError, Epoch, EventRef, Events, Offset, PartitionId, SubscriberId, SubscriptionId};

const ID_VERSION: u8 = 1;
/// More than the longest encoding of a version, a range and a checksum.
const ID_BYTES: usize = 96;

/// One cursor under one lease.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct CursorRef {
    pub subscription: SubscriptionId,
    pub subscriber: SubscriberId,
    /// In a subscription over many topics it is only a number, which [`Deliveries::place`] explains.
    pub partition: PartitionId,
    pub epoch: Epoch,
}

impl CursorRef {
    pub(crate) fn key(&self) -> SubscriberKey {
        SubscriberKey { subscription: self.subscription, subscriber: self.subscriber }
    }

    pub(crate) fn id(&self) -> CursorId {
        CursorId { key: self.key(), partition: self.partition }
    }
}

/// The deliveries of `count` consecutive events. Any part of a run's range can be settled by itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct DeliveryRange {
    pub cursor: CursorRef,
    /// 0, or the generation of a replayed event, which is always a range of one.
    pub replay: u64,
    pub offset: Offset,
    pub count: u32,
    /// From 1.
    pub attempt: u32,
    /// How many deliveries of this attempt came before, and ended without being counted.
    #[serde(skip)]
    pub round: u32,
}

impl DeliveryRange {
    /// The delivery of this range's event at `index`.
    pub fn at(self, index: u32) -> DeliveryRange {
        DeliveryRange { offset: self.offset + u64::from(index), count: 1, ..self }
    }

    /// The lane and positions that it names, unless it is empty or malformed.
    pub(crate) fn positions(&self) -> Option<(Lane, Range<u64>)> {
        let (lane, first) = match (self.replay, self.count) {
            (0, 1..) => (Lane::Log, self.offset.0),
            (generation, 1) => (Lane::Replay, generation),
            _ => return None,
        };
        Some((lane, first..first.checked_add(self.count.into())?))
    }

    /// Grows by `next` if that follows directly, and says whether it did.
    pub fn absorb(&mut self, next: DeliveryRange) -> bool {
        let follows = (self.cursor, self.attempt, self.round) == (next.cursor, next.attempt, next.round)
            && (self.replay, next.replay) == (0, 0)
            && self.offset.0.checked_add(u64::from(self.count)) == Some(next.offset.0);
        match self.count.checked_add(next.count) {
            Some(count) if follows => {
                self.count = count;
                true
            }
            _ => false,
        }
    }

    /// The opaque `delivery_id` of the first event. Its characters need no escape in JSON or a URL.
    pub fn delivery_id(&self) -> String {
        let mut buffer = [0; ID_BYTES];
        let mut length =
            postcard::to_slice(&(ID_VERSION, self.at(0)), &mut buffer).expect("an id fits its buffer").len();
        // Nearly every delivery is of round 0, which is left out.
        if self.round > 0 {
            length += postcard::to_slice(&self.round, &mut buffer[length..]).expect("an id fits its buffer").len();
        }
        let checksum = crc32fast::hash(&buffer[..length]).to_le_bytes();
        buffer[length..length + 4].copy_from_slice(&checksum);
        URL_SAFE_NO_PAD.encode(&buffer[..length + 4])
    }

    /// The delivery that `id` names. The checksum keeps a mangled id from naming its neighbour.
    pub fn from_delivery_id(id: &str) -> Option<DeliveryRange> {
        let mut buffer = [0; ID_BYTES];
        let length = URL_SAFE_NO_PAD.decode_slice(id, &mut buffer).ok()?;
        let (body, checksum) = buffer[..length].split_last_chunk::<4>()?;
        let ((version, mut range), rest) = postcard::take_from_bytes::<(u8, DeliveryRange)>(body).ok()?;
        if !rest.is_empty() {
            range.round = postcard::from_bytes(rest).ok()?;
        }
        (crc32fast::hash(body).to_le_bytes() == *checksum && version == ID_VERSION && range.count == 1).then_some(range)
    }
}

/// Consecutive events of one partition, sharing the log's bytes. `range.count` is `events.count()`.
#[derive(Clone, Debug)]
pub struct Run<E = Events> {
    pub range: DeliveryRange,
    /// As a [`Block`], they may still be compressed.
    pub events: E,
    /// When they were appended. A replay has no such time.
    pub stored_ms: Option<u64>,
}

impl Run {
    /// Each event, with its own range of one.
    pub fn iter(&self) -> impl Iterator<Item = (DeliveryRange, EventRef<'_>)> {
        self.events.iter().zip(0..).map(|(event, index)| (self.range.at(index), event))
    }
}

/// Events from `from` up to, but not including, `to`, which retention dropped before they were settled.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Gap {
    pub partition: PartitionId,
    pub from: Offset,
    /// The first offset after the gap.
    pub to: Offset,
}

/// Events from `from` up to, but not including, `to`, which retention dropped before they were settled.
#[derive(Clone, Copy, Debug, Serialize, schemars::JsonSchema)]
#[schemars(rename = "Gap")]
pub struct GapView<'a> {
    /// In a subscription over many topics.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub topic: Option<&'a str>,
    pub partition: PartitionId,
    pub from: Offset,
    /// The first offset after the gap.
    pub to: Offset,
}

/// The partition that a cursor of a subscription over many topics reads.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Source {
    pub topic: Arc<str>,
    pub partition: PartitionId,
}

/// By the cursors' numbers.
pub(crate) type Sources = BTreeMap<PartitionId, Source>;

/// What a consumer is handed at once.
#[derive(Clone, Debug, Default)]
pub struct Deliveries<E = Events> {
    pub runs: Vec<Run<E>>,
    pub gaps: Vec<Gap>,
    /// Of every run and gap, in a subscription over many topics.
    pub(crate) sources: Option<Arc<Sources>>,
}

impl Deliveries<Block> {
    /// For an order that takes no blocks, the dispatcher has done the work, and has met any failure.
    pub fn open(self) -> Result<Deliveries, BlockError> {
        self.try_map(|_, block| block.open())
    }
}

impl<E> Deliveries<E> {
    /// The same with each run's events in another form.
    pub fn try_map<T, Failure>(
        self,
        change: impl Fn(DeliveryRange, E) -> Result<T, Failure>,
    ) -> Result<Deliveries<T>, Failure> {
        let change = |Run { range, events, stored_ms }| Ok(Run { range, events: change(range, events)?, stored_ms });
        let runs = self.runs.into_iter().map(change).collect::<Result<_, _>>()?;
        Ok(Deliveries { runs, gaps: self.gaps, sources: self.sources })
    }

    /// What the cursor of this number reads. `None` unless the subscription is over many topics.
    pub fn source(&self, number: PartitionId) -> Option<&Source> {
        self.sources.as_ref()?.get(&number)
    }

    /// The partition of a run's or a gap's cursor, and its topic if the subscription has many.
    pub fn place(&self, number: PartitionId) -> (Option<&str>, PartitionId) {
        self.source(number).map_or((None, number), |source| (Some(&*source.topic), source.partition))
    }

    pub fn gap_views(&self) -> impl Iterator<Item = GapView<'_>> {
        self.gaps.iter().map(|gap| {
            let (topic, partition) = self.place(gap.partition);
            GapView { topic, partition, from: gap.from, to: gap.to }
        })
    }

    /// Names the topics, and drops what came from one that has been deleted meanwhile.
    pub(crate) fn name_sources(&mut self, sources: &Arc<Sources>) {
        self.runs.retain(|run| sources.contains_key(&run.range.cursor.partition));
        self.gaps.retain(|gap| sources.contains_key(&gap.partition));
        self.sources = Some(sources.clone());
    }

    pub fn is_empty(&self) -> bool {
        self.runs.is_empty() && self.gaps.is_empty()
    }

    /// The number of events.
    pub fn count(&self) -> usize {
        self.runs.iter().map(|run| run.range.count as usize).sum()
    }
}

/// What a consumer says about its deliveries.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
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
    /// A failed attempt that is the last: the event becomes a dead letter at once.
    Reject,
}
