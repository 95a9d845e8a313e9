//! The first part of a backup, as it travels and as it lies in the file.

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use weirline_broker::service::GroupId;
use weirline_broker::service::piece::{FormatError, read, seal, unseal};
use weirline_record::{Offset, PartitionId, TopicId};

use crate::cursors::Cursors;

/// In version 1 the cursors were part of `state`.
const VERSION: u8 = 2;
const SNAPSHOT_MARK: &[u8; 8] = b"WEIRSNAP";

/// The metadata at one moment, and how much of each partition goes with it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Snapshot {
    /// Random. It tells a restore that is run again from one of another backup.
    pub id: u64,
    pub cluster: String,
    pub taken_ms: u64,
    pub subscriptions: u64,
    /// Those whose logs are copied in pieces, which the cursor groups' are not.
    pub topics: Vec<TopicCopy>,
    pub(super) state: Bytes,
    /// They follow the rest.
    #[serde(skip)]
    pub(super) cursors: Cursors,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TopicCopy {
    pub id: TopicId,
    pub name: String,
    pub is_internal: bool,
    pub partitions: Vec<PartitionCopy>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct PartitionCopy {
    /// No cursor of the snapshot is beyond it.
    pub end: Offset,
    /// The first event that a cursor of the snapshot is owed, unless the topic may drop those.
    pub owed_from: Option<Offset>,
}

impl Snapshot {
    /// Every partition, with its topic.
    pub fn partitions(&self) -> impl Iterator<Item = (GroupId, &TopicCopy, PartitionCopy)> {
        self.topics.iter().flat_map(|topic| {
            let group = |at| GroupId { topic: topic.id, partition: PartitionId(at) };
            topic.partitions.iter().zip(0..).map(move |(&partition, at)| (group(at), topic, partition))
        })
    }

    pub fn encode(&self) -> Bytes {
        seal(SNAPSHOT_MARK, VERSION, &(self, &self.cursors))
    }

    pub fn decode(bytes: &[u8]) -> Result<Snapshot, FormatError> {
        match unseal(SNAPSHOT_MARK, VERSION, bytes)? {
            (1, body) => read(body),
            (_, body) => read(body).map(|(snapshot, cursors)| Snapshot { cursors, ..snapshot }),
        }
    }
}
