//! What a backup is made of, as it travels and as it is stored. Each part is in the envelope of [`seal`].
//!
//! A packed part has version 2, and its body is a zstd frame.

use std::collections::BTreeMap;
use std::io::Read;
use std::ops::Range;

use bytes::Bytes;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use weirline_broker::service::GroupId;
use weirline_broker::service::piece::{FormatError, PIECE_MARK, Piece, Rewrites, read, seal, unseal};
use weirline_control::Uncopied;
use weirline_record::{Offset, PartitionId, TopicId};

/// A piece ends with the batch that takes it past a few MiB, and a batch takes at most 48.
pub const MAX_PIECE_BYTES: usize = 64 << 20;
/// Packed. That is more than a cluster holds: a group's metadata must fit in a checkpoint of 1 GiB, unpacked.
pub const MAX_SNAPSHOT_BYTES: usize = 2 << 30;
const MAX_UNPACKED_BYTES: usize = 16 << 30;

const PLAIN: u8 = 1;
const PACKED: u8 = 2;
const LEVEL: i32 = 3;
const SNAPSHOT_MARK: &[u8; 8] = b"WEIRSNAP";
pub(crate) const MANIFEST_MARK: &[u8; 8] = b"WEIRLIST";
const PROGRESS_MARK: &[u8; 8] = b"WEIRLEFT";
const RENUMBERING_MARK: &[u8; 8] = b"WEIRNUMB";

/// The state of each cursor group, by its partition of the cursors' topic.
pub(crate) type Cursors = BTreeMap<PartitionId, weirline_broker::service::cursors::State>;

pub(crate) fn pack(mark: &[u8; 8], value: &impl Serialize) -> Bytes {
    let plain = postcard::to_stdvec(value).expect("a backup's parts serialise without failing");
    let packed = zstd::bulk::compress(&plain, LEVEL).expect("zstd takes any bytes");
    seal(mark, PACKED, &Bytes::from(packed))
}

fn open(body: &[u8], most_bytes: usize) -> Result<Vec<u8>, FormatError> {
    let (frame, mut plain): (&[u8], _) = (postcard::from_bytes(body).map_err(|_| FormatError::Malformed)?, Vec::new());
    let decoder = zstd::Decoder::with_buffer(frame).map_err(|_| FormatError::Malformed)?;
    match decoder.take(most_bytes as u64 + 1).read_to_end(&mut plain) {
        Ok(bytes) if bytes <= most_bytes => Ok(plain),
        _ => Err(FormatError::Malformed),
    }
}

pub(crate) fn unpack<T: DeserializeOwned>(mark: &[u8; 8], bytes: &[u8]) -> Result<T, FormatError> {
    read(&open(unseal(mark, PACKED, bytes)?.1, MAX_UNPACKED_BYTES)?)
}

/// Whether it is a stored part with the right checksum.
pub(crate) fn is_intact(bytes: &[u8]) -> bool {
    [PIECE_MARK, SNAPSHOT_MARK, MANIFEST_MARK].into_iter().any(|mark| unseal(mark, u8::MAX, bytes).is_ok())
}

pub fn pack_piece(piece: &Piece) -> Bytes {
    pack(PIECE_MARK, piece)
}

/// Packed or plain.
pub fn decode_piece(bytes: &[u8]) -> Result<Piece, FormatError> {
    match unseal(PIECE_MARK, PACKED, bytes)? {
        (PLAIN, body) => Piece::read(body),
        (_, body) => Piece::read(&open(body, MAX_PIECE_BYTES)?),
    }
}

/// The metadata at one moment, and how much of each partition goes with it.
#[derive(Clone, Debug)]
pub struct Snapshot {
    pub outline: Outline,
    pub(crate) state: Bytes,
    pub(crate) cursors: Cursors,
}

/// The part of a [`Snapshot`] that stays small.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Outline {
    /// Random. It tells a restore that is run again from one of another backup.
    pub id: u64,
    pub cluster: String,
    pub cluster_id: u64,
    /// The backup that the cluster began with, if it did.
    pub restored_from: Option<u64>,
    pub taken_ms: u64,
    pub subscriptions: u64,
    /// Those whose logs are copied in pieces, which the cursor groups' are not.
    pub topics: Vec<TopicCopy>,
    /// The names of the tenant and the topic, for those that were not being restored themselves.
    pub restorable: Vec<(String, String)>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TopicCopy<P = PartitionCopy> {
    pub id: TopicId,
    pub name: String,
    pub is_internal: bool,
    pub partitions: Vec<P>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PartitionCopy {
    /// No cursor of the snapshot is beyond its end.
    pub offsets: Range<Offset>,
    pub rewrites: Rewrites,
}

/// A snapshot of release 0.1.0. Its cursors are part of `state`, and each partition has its end and an unused offset.
#[derive(Deserialize)]
struct Unpacked {
    id: u64,
    cluster: String,
    taken_ms: u64,
    subscriptions: u64,
    topics: Vec<TopicCopy<(Offset, Option<Offset>)>>,
    state: Bytes,
}

impl From<Unpacked> for Snapshot {
    fn from(Unpacked { id, cluster, taken_ms, subscriptions, topics, state }: Unpacked) -> Snapshot {
        let partition = |(end, _)| PartitionCopy { offsets: Offset(0)..end, rewrites: Rewrites::default() };
        let topics = topics.into_iter().map(|TopicCopy { id, name, is_internal, partitions }| TopicCopy {
            id,
            name,
            is_internal,
            partitions: partitions.into_iter().map(partition).collect(),
        });
        let (topics, cluster_id, restored_from) = (topics.collect(), 0, None);
        let outline =
            Outline { id, cluster, cluster_id, restored_from, taken_ms, subscriptions, topics, restorable: Vec::new() };
        Snapshot { outline, state, cursors: Cursors::new() }
    }
}

impl Snapshot {
    pub fn encode(&self) -> Bytes {
        pack(SNAPSHOT_MARK, &(&self.outline, &self.state, &self.cursors))
    }

    pub fn decode(bytes: &[u8]) -> Result<Snapshot, FormatError> {
        match unseal(SNAPSHOT_MARK, PACKED, bytes)? {
            (PLAIN, body) => read::<Unpacked>(body).map(Snapshot::from),
            (_, body) => {
                let (outline, state, cursors) = read(&open(body, MAX_UNPACKED_BYTES)?)?;
                Ok(Snapshot { outline, state, cursors })
            }
        }
    }
}

impl Outline {
    /// Every partition, with its topic.
    pub fn partitions(&self) -> impl Iterator<Item = (GroupId, &TopicCopy, &PartitionCopy)> {
        self.topics.iter().flat_map(|topic| {
            let group = |at| GroupId { topic: topic.id, partition: PartitionId(at) };
            topic.partitions.iter().zip(0..).map(move |(partition, at)| (group(at), topic, partition))
        })
    }
}

/// How far a running backup has got.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Progress {
    pub backup: u64,
    pub uncopied: Uncopied,
    /// It is whole, and in its place.
    pub is_stored: bool,
}

impl Progress {
    pub fn encode(&self) -> Bytes {
        seal(PROGRESS_MARK, PLAIN, self)
    }

    pub fn decode(bytes: &[u8]) -> Result<Progress, FormatError> {
        read(unseal(PROGRESS_MARK, PLAIN, bytes)?.1)
    }
}

/// Where the logs of one topic of a backup go in the cluster that it is restored into.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Renumbering {
    /// In the backup.
    pub source: TopicId,
    /// In the cluster.
    pub topic: TopicId,
    pub logs: BTreeMap<TopicId, TopicId>,
    pub subscriptions: u64,
}

impl Renumbering {
    pub fn encode(&self) -> Bytes {
        seal(RENUMBERING_MARK, PLAIN, self)
    }

    pub fn decode(bytes: &[u8]) -> Result<Renumbering, FormatError> {
        read(unseal(RENUMBERING_MARK, PLAIN, bytes)?.1)
    }
}

#[cfg(test)]
mod tests {
    use weirline_broker::service::piece::Span;

    use super::*;

    fn piece(bytes: usize) -> Piece {
        let spans = vec![Span { events: 2, stored_ms: 9, batch: vec![7; bytes].into() }];
        Piece { group: GroupId::METADATA, from: Offset(5), expired: 0, spans }
    }

    #[test]
    fn packed_piece_is_small_and_every_flipped_bit_and_every_cut_of_it_is_refused() {
        let bytes = pack_piece(&piece(100_000));
        assert!(bytes.len() < 200);
        assert_eq!((decode_piece(&bytes), decode_piece(&piece(9).encode())), (Ok(piece(100_000)), Ok(piece(9))));
        for at in 0..bytes.len() {
            let mut flipped = bytes.to_vec();
            flipped[at] ^= 4;
            assert!(decode_piece(&flipped).is_err() && decode_piece(&bytes[..at]).is_err(), "at {at}");
        }
    }

    #[test]
    fn piece_that_unpacks_to_too_much_or_is_newer_is_refused() {
        let packed = pack_piece(&piece(1_000));
        assert_eq!(open(unseal(PIECE_MARK, PACKED, &packed).unwrap().1, 1_000), Err(FormatError::Malformed));
        assert_eq!(decode_piece(&seal(PIECE_MARK, 3, &piece(1))), Err(FormatError::Version(3)));
    }
}
