//! A partition's log in a backup, and the envelope of each part of a backup.
//!
//! A part is a mark (8 bytes), a CRC-32 of the rest (4, little-endian), a version (1), and a postcard encoding.

use std::ops::Range;

use bytes::Bytes;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use weirline_control::Partition;
use weirline_core::Problem;
use weirline_record::Offset;
use weirline_replica::GroupId;

/// Far beyond any real log, and short of where sums of offsets could overflow.
const MAX_OFFSET: u64 = 1 << 52;
const VERSION: u8 = 1;
pub const PIECE_MARK: &[u8; 8] = b"WEIRPIEC";

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum FormatError {
    #[error("it is not this part of a Weirline backup")]
    Foreign,
    #[error("it is damaged: its checksum does not match")]
    Damaged,
    #[error("it has backup format {0}, which this build does not read; upgrade weirline")]
    Version(u8),
    #[error("it is malformed")]
    Malformed,
}

impl From<FormatError> for Problem {
    fn from(error: FormatError) -> Problem {
        Problem::invalid(format!("the body cannot be read: {error}"))
    }
}

/// A stretch of one partition. Each piece begins where the one before ends.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Piece {
    pub group: GroupId,
    pub from: Offset,
    /// The events before the first span that retention had deleted.
    pub expired: u64,
    pub spans: Vec<Span>,
}

/// One entry of the log.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Span {
    pub events: u32,
    pub stored_ms: u64,
    /// Empty if the events were already lost.
    pub batch: Bytes,
}

impl Piece {
    pub fn end(&self) -> Offset {
        self.from + self.expired + self.spans.iter().map(|span| u64::from(span.events)).sum::<u64>()
    }

    pub fn encode(&self) -> Bytes {
        seal(PIECE_MARK, VERSION, self)
    }

    pub fn decode(bytes: &[u8]) -> Result<Piece, FormatError> {
        Piece::read(unseal(PIECE_MARK, VERSION, bytes)?.1)
    }

    /// From what is within the envelope.
    pub fn read(body: &[u8]) -> Result<Piece, FormatError> {
        let piece: Piece = read(body)?;
        if piece.from.0.saturating_add(piece.expired) > MAX_OFFSET { Err(FormatError::Malformed) } else { Ok(piece) }
    }
}

/// What compaction has made of a partition.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Rewrites {
    /// It has rewritten all below this.
    end: Offset,
    /// In their order, each with its random id.
    runs: Vec<(Range<Offset>, u64)>,
}

impl Rewrites {
    pub fn of(partition: &Partition) -> Rewrites {
        let runs = partition.compacted.runs.iter().map(|run| (run.offsets.clone(), run.id.random));
        Rewrites { end: partition.compacted.end, runs: runs.collect() }
    }

    /// A number that changes whenever any of `offsets` is rewritten. It is 0 if none has been.
    pub fn stamp(&self, offsets: &Range<Offset>) -> u64 {
        if self.end <= offsets.start {
            return 0;
        }
        let runs = &self.runs[self.runs.partition_point(|(run, _)| run.end <= offsets.start)..];
        let within = (self.end.min(offsets.end), &runs[..runs.partition_point(|(run, _)| run.start < offsets.end)]);
        xxhash_rust::xxh3::xxh3_64(&postcard::to_stdvec(&within).expect("numbers serialise without failing")).max(1)
    }
}

pub fn seal(mark: &[u8; 8], version: u8, value: &impl Serialize) -> Bytes {
    let head = [&mark[..], &[0; 4], &[version]].concat();
    let mut bytes = postcard::to_extend(value, head).expect("a backup's parts serialise without failing");
    let checksum = crc32fast::hash(&bytes[12..]);
    bytes[8..12].copy_from_slice(&checksum.to_le_bytes());
    bytes.into()
}

/// Gives the version, which is at most `newest`, and the body for [`read`].
pub fn unseal<'a>(mark: &[u8; 8], newest: u8, bytes: &'a [u8]) -> Result<(u8, &'a [u8]), FormatError> {
    let rest = bytes.strip_prefix(mark).ok_or(FormatError::Foreign)?;
    let checked = rest.split_first_chunk().filter(|(checksum, rest)| crc32fast::hash(rest).to_le_bytes() == **checksum);
    match checked.and_then(|(_, rest)| rest.split_first()) {
        None => Err(FormatError::Damaged),
        Some((&version, body)) if (1..=newest).contains(&version) => Ok((version, body)),
        Some((&version, _)) => Err(FormatError::Version(version)),
    }
}

pub fn read<T: DeserializeOwned>(body: &[u8]) -> Result<T, FormatError> {
    postcard::from_bytes(body).map_err(|_| FormatError::Malformed)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn piece() -> Piece {
        let spans = vec![Span { events: 2, stored_ms: 9, batch: Bytes::from_static(b"batch") }];
        Piece { group: GroupId::METADATA, from: Offset(5), expired: 3, spans }
    }

    #[test]
    fn every_flipped_bit_and_every_cut_of_a_piece_is_refused() {
        let bytes = piece().encode();
        assert_eq!(Piece::decode(&bytes).map(|piece| piece.end()), Ok(Offset(10)));
        for at in 0..bytes.len() {
            let mut flipped = bytes.to_vec();
            flipped[at] ^= 4;
            let expected = || Err(if at < 8 { FormatError::Foreign } else { FormatError::Damaged });
            assert_eq!((Piece::decode(&flipped), Piece::decode(&bytes[..at])), (expected(), expected()), "at {at}");
        }
    }

    #[test]
    fn newer_backup_format_and_impossible_offsets_are_refused() {
        let mut bytes = piece().encode().to_vec();
        bytes[12] = 2;
        let checksum = crc32fast::hash(&bytes[12..]);
        bytes[8..12].copy_from_slice(&checksum.to_le_bytes());
        assert_eq!(Piece::decode(&bytes), Err(FormatError::Version(2)));
        assert_eq!(Piece::decode(&Piece { expired: u64::MAX, ..piece() }.encode()), Err(FormatError::Malformed));
    }
}
