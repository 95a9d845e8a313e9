//! What a link asks of its source, and the answers.
//!
//! A message is a version (1 byte), then in postcard an id and an [`Ask`] or [`Answer`], then any batches. An answer
//! repeats its request's id. The source keeps nothing that a link depends on: each request says where the mirror stands.

use std::collections::BTreeMap;

use bytes::Bytes;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use weirline_broker::service::GroupId;
use weirline_broker::service::cursors::{Cursor, CursorId};
use weirline_broker::{Chunk, Problem};
use weirline_control::links::{History, SubscriptionCopy};
use weirline_control::{Growth, Schemas, TopicSettings};
use weirline_groups::GroupCommits;
use weirline_record::{Batch, Limits, Offset, PartitionId, SubscriberId, SubscriptionId, TopicId};
use xxhash_rust::xxh3::xxh3_64;

use crate::channel::Endpoint;

const VERSION: u8 = 1;
/// Far beyond any real log or clock, and short of where sums could overflow.
pub(crate) const MOST_OFFSET: Offset = Offset(1 << 52);

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Ask {
    /// The topics that match. In all others the subscription `hold` is deleted.
    Catalog {
        hold: String,
        topics: Option<String>,
    },
    Survey(SurveyAsk),
    /// A page of a topic's cursors, unless it still has the digest `known`.
    Cursors {
        history: History,
        topic: TopicId,
        /// The subscriptions over many topics whose cursors are wanted too.
        wildcards: Vec<SubscriptionId>,
        from: CursorPlace,
        known: Option<u64>,
    },
    /// The same for the consumer groups that live in one cursor group, and the topics that match.
    Commits {
        history: History,
        topics: String,
        home: PartitionId,
        known: Option<u64>,
    },
    /// Whether the source is sure that its log begins as the mirror's does.
    Compare(Position),
    /// Answered again and again, as the log grows.
    Follow(Follow),
    /// Ends the [`Ask::Follow`] with this id.
    Stop,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct SurveyAsk {
    pub history: History,
    pub topic: TopicId,
    /// The subscription that keeps the events from `ends` on, and whether to make it if it is missing.
    pub hold: Option<(String, bool)>,
    /// How far each partition is durable at the mirror.
    pub ends: Vec<Offset>,
    /// The digest of the outline that the mirror has.
    pub known: Option<u64>,
}

/// Where the copy of one of the source's logs ends.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Position {
    pub history: History,
    pub log: GroupId,
    pub end: Offset,
    /// The [`fingerprint`] of the event before, if the mirror has it.
    pub last: Option<u64>,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Follow {
    pub from: Position,
    /// How many growths the mirror has had. It is sent no event from after the next.
    pub growths: u32,
    /// It would rather go to the core that leads the log.
    pub may_move: bool,
}

/// A cursor group of the source, and the last of its cursors that was given.
pub(crate) type CursorPlace = (PartitionId, Option<CursorId>);

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Answer {
    Catalog(Catalog),
    Survey(Box<Survey>),
    Cursors(CursorPage),
    /// With their digest.
    Commits(u64, Option<Vec<GroupCommits>>),
    Same,
    Events(Events),
    Moved(Endpoint),
    /// The source lacks events that the mirror has, or has others in their place.
    Diverged(String),
    Failed(String),
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Catalog {
    pub history: History,
    pub topics: Vec<Listed>,
    pub wildcards: Vec<Many>,
    /// How many subscriptions read some of the topics, with a pattern that is wider than the link's or its token's.
    pub too_wide: u32,
    /// The cursor groups in which consumer groups live.
    pub homes: Vec<PartitionId>,
}

/// A subscription over many topics.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Many {
    pub pattern: String,
    pub copy: SubscriptionCopy,
    /// The ids of its subscribers, in their order.
    pub ids: Vec<SubscriberId>,
    /// Where its dead-letter log starts.
    pub letters_start: Offset,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Listed {
    pub name: String,
    pub id: TopicId,
    pub is_held: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Survey {
    /// With its digest.
    pub outline: Option<(u64, Outline)>,
    /// The start and end of each partition.
    pub partitions: Vec<(Offset, Offset)>,
    /// How long ago the oldest event that the mirror lacks was stored.
    pub waited_ms: u64,
    /// Where each dead-letter log starts.
    pub letter_logs: BTreeMap<TopicId, Offset>,
    /// The start and end of each log of scheduled events.
    pub schedule_logs: BTreeMap<TopicId, (Offset, Offset)>,
}

/// All of a topic that seldom changes.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Outline {
    pub settings: TopicSettings,
    pub partitions: u32,
    pub growths: Vec<Growth>,
    pub schemas: Schemas,
    /// The internal topic that holds each partition's scheduled events, if it has had one.
    pub schedule_logs: Vec<Option<TopicId>>,
    /// Each with the ids of its subscribers, in their order.
    pub subscriptions: Vec<(SubscriptionCopy, Vec<SubscriberId>)>,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct CursorPage {
    pub digest: u64,
    pub cursors: Option<Vec<(CursorId, Cursor)>>,
    pub next: Option<CursorPlace>,
}

/// The offsets `from..next`. Those below `start` are lost, and compaction has removed those that no batch has.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Events {
    pub from: Offset,
    pub start: Offset,
    pub next: Offset,
    /// The offset, the time and the length of each.
    pub batches: Vec<(Offset, u64, u32)>,
    /// For a log of scheduled events, which may say that some were released: the ends that the topic's partitions must
    /// have reached before these are stored.
    pub after: Vec<Offset>,
}

impl Events {
    /// Cuts `rest` into the batches, and checks them and their places.
    pub fn open(&self, mut rest: Bytes) -> Result<Vec<Batch>, Problem> {
        let malformed = || Problem::invalid("the source has sent events whose offsets or lengths do not add up");
        let (mut batches, mut end) = (Vec::new(), self.start);
        for &(offset, stored_ms, length) in &self.batches {
            if offset < end || offset > MOST_OFFSET || stored_ms > MOST_OFFSET.0 || length as usize > rest.len() {
                return Err(malformed());
            }
            let batch = Batch::validate(rest.split_to(length as usize), &Limits::FORMAT)?;
            end = offset + batch.count().into();
            batches.push(batch);
        }
        let is_sound = self.from <= self.start && end <= self.next && self.next <= MOST_OFFSET && rest.is_empty();
        if is_sound { Ok(batches) } else { Err(malformed()) }
    }
}

pub(crate) fn encode(id: u64, body: &impl Serialize) -> Bytes {
    postcard::to_extend(&(id, body), vec![VERSION]).expect("a link's messages serialise without failing").into()
}

/// The id, the body, and the bytes that follow.
pub(crate) fn decode<T: DeserializeOwned>(message: &Bytes) -> Result<(u64, T, Bytes), Problem> {
    match message.split_first() {
        Some((&VERSION, body)) => {
            let malformed = |error| Problem::invalid(format!("a message of the link is malformed: {error}"));
            let ((id, body), rest) = postcard::take_from_bytes(body).map_err(malformed)?;
            Ok((id, body, message.slice(message.len() - rest.len()..)))
        }
        other => Err(Problem::invalid(format!(
            "a message of the link has version {}, and the build that reads it knows {VERSION}; upgrade the older cluster",
            other.map_or(0, |(&version, _)| version)
        ))),
    }
}

/// Reads `message` as either side would, and says whether one takes it. For the fuzzer.
pub fn read_any(message: &Bytes) -> bool {
    let is_answer = decode(message).is_ok_and(|(_, answer, rest)| match answer {
        Answer::Events(events) => events.open(rest).is_ok(),
        Answer::Cursors(page) => page.cursors.iter().flatten().all(|(_, cursor)| {
            let (copy, _) = weirline_broker::service::cursors::copy_within(cursor, cursor.tenure, MOST_OFFSET);
            copy.letters.records().all(|records| records.start < records.end)
        }),
        _ => true,
    });
    is_answer || decode::<Ask>(message).is_ok()
}

pub(crate) fn digest(value: &impl Serialize) -> u64 {
    xxh3_64(&postcard::to_stdvec(value).expect("a link's messages serialise without failing"))
}

/// Tells the event at `offset` from any other that could be there, however its batch was cut since.
pub(crate) fn fingerprint(chunk: &Chunk, offset: Offset) -> Option<u64> {
    let stored = chunk.batches.first()?;
    let event = stored.batch.iter().nth(usize::try_from(offset.0.checked_sub(stored.offset.0)?).ok()?)?;
    Some(digest(&(stored.stored_ms, event.source(), event.id(), event.event_type(), event.data_bytes())))
}

#[cfg(test)]
mod tests {
    use weirline_record::{BatchBuilder, EventBuilder, ProducerId};

    use super::*;

    #[test]
    fn message_of_a_newer_build_is_refused_by_its_version() {
        let mut message = encode(7, &Ask::Stop).to_vec();
        assert!(matches!(decode(&message.clone().into()), Ok((7, Ask::Stop, _))));
        message[0] = 2;
        assert!(decode::<Ask>(&message.into()).unwrap_err().detail.contains("has version 2"));
    }

    #[test]
    fn events_that_overlap_overrun_or_are_damaged_are_refused() {
        let mut batch = BatchBuilder::new();
        batch.push(EventBuilder::new("1", "/shop", "sold").build(&Limits::FORMAT).unwrap().view());
        let one = batch.finish(ProducerId(0), 0).into_bytes();
        let (length, two) = (one.len() as u32, [&one[..], &one[..]].concat());
        let open = |second: u64, next: u64, bytes: &[u8]| {
            let batches = vec![(Offset(5), 0, length), (Offset(second), 0, length)];
            Events { from: Offset(2), start: Offset(4), next: Offset(next), batches, after: Vec::new() }
                .open(bytes.to_vec().into())
        };
        assert_eq!(open(8, 10, &two).unwrap().len(), 2);
        let mut damaged = two.clone();
        damaged[one.len() - 1] ^= 1;
        for refused in [open(5, 10, &two), open(8, 8, &two), open(8, u64::MAX, &two), open(8, 10, &one)] {
            assert!(refused.unwrap_err().detail.contains("do not add up"));
        }
        assert!(open(8, 10, &damaged).unwrap_err().detail.contains("checksum"));
    }
}
