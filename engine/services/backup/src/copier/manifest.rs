//! Which stored pieces make up a backup, and which of them a later one can use again.

use std::collections::BTreeMap;
use std::ops::Range;

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use weirline_record::{Batch, Offset, ProducerId};

use crate::parts::{MANIFEST_MARK, pack, unpack};
use crate::{FormatError, GroupId, Outline, PartitionCopy, Piece, Span};

/// A stored piece.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Chunk {
    pub offsets: Range<Offset>,
    /// Tells its target where it is.
    pub id: u64,
    pub bytes: u64,
    pub events: u64,
    /// The stamp of what compaction had made of these offsets, or 0.
    pub(super) rewrites: u64,
    /// The offsets and the fingerprint of its last batch. A log that has that batch has the earlier ones too.
    pub(super) last: Option<(Range<Offset>, u64)>,
}

impl Chunk {
    pub fn of(piece: &Piece, id: u64, bytes: u64) -> Chunk {
        let (mut at, mut events, mut last) = (piece.from + piece.expired, 0, None);
        for span in &piece.spans {
            let count = Batch::trusted(span.batch.clone()).map_or(0, |batch| u64::from(batch.count().min(span.events)));
            if count > 0 {
                (events, last) = (events + count, Some((at..at + count, span)));
            }
            at = at + u64::from(span.events);
        }
        let last = last.map(|(offsets, span)| (offsets, fingerprint(span)));
        Chunk { offsets: piece.from..piece.end(), id, bytes, events, rewrites: 0, last }
    }
}

/// It leaves out the producer, which a restore drops.
pub(super) fn fingerprint(span: &Span) -> u64 {
    let batch = Batch::trusted(span.batch.clone()).map(|batch| batch.with_sequence(ProducerId(0), 0).into_bytes());
    xxhash_rust::xxh3::xxh3_64_with_seed(&batch.unwrap_or_default(), span.stored_ms)
}

/// Each partition's, in the order of their offsets.
pub type Chunks = BTreeMap<GroupId, Vec<Chunk>>;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Manifest {
    /// From 1, among the backups in one place. A file's has 0.
    pub number: u64,
    pub outline: Outline,
    pub chunks: Chunks,
    pub snapshot_bytes: u64,
    /// Of the chunks that were stored for this backup, and not for an earlier one.
    pub added_bytes: u64,
}

impl Manifest {
    pub fn chunks_of(&self, group: GroupId) -> &[Chunk] {
        self.chunks.get(&group).map_or(&[], Vec::as_slice)
    }

    pub fn all_chunks(&self) -> impl Iterator<Item = (GroupId, &Chunk)> {
        self.chunks.iter().flat_map(|(&group, chunks)| chunks.iter().map(move |chunk| (group, chunk)))
    }

    /// How many a partition has. The first chunk may begin with some that retention has since deleted.
    pub fn events_in(&self, group: GroupId, copy: &PartitionCopy) -> u64 {
        let kept = |chunk: &Chunk| chunk.events.min(chunk.offsets.end.0.saturating_sub(copy.offsets.start.0));
        self.chunks_of(group).iter().map(kept).fold(0, u64::saturating_add)
    }

    /// Says what is missing, unless the chunks follow one another through all that the snapshot names.
    pub fn check_whole(&self) -> Result<(), String> {
        for (group, topic, copy) in self.outline.partitions() {
            let chunks = self.chunks_of(group);
            let mut end =
                chunks.first().map_or(copy.offsets.start, |first| first.offsets.start.min(copy.offsets.start));
            for chunk in chunks {
                if chunk.offsets.start != end {
                    break;
                }
                end = chunk.offsets.end;
            }
            if end < copy.offsets.end {
                let (partition, name) = (group.partition, &topic.name);
                return Err(format!("lacks events of partition {partition} of topic {name:?}, from offset {end}"));
            }
        }
        Ok(())
    }

    pub fn encode(&self) -> Bytes {
        pack(MANIFEST_MARK, self)
    }

    pub fn decode(bytes: &[u8]) -> Result<Manifest, FormatError> {
        unpack(MANIFEST_MARK, bytes)
    }
}
