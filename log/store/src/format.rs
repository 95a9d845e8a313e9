//! The bytes of a segment: a first block, then writes. A write is a header, records, zeros and a trailer.
//!
//! Every header's checksum covers the segment's salt and the header's own position. So neither a file's earlier
//! content, nor a write that landed in the wrong place, nor a payload that imitates a header reads as valid.

use std::io;

use bytes::{Buf, BufMut, Bytes};
use weirline_record::Offset;

use crate::names::SegmentId;
use crate::{BLOCK_BYTES, Entry, HardState, LogPosition, files};

pub(crate) const VERSION: u32 = 1;
/// Of a record with a gap before its data. Whatever version 1 can hold is written as that.
const GAP_VERSION: u32 = 2;
pub(crate) const BLOCK: u64 = BLOCK_BYTES as u64;
pub(crate) const WRITE_HEADER_BYTES: usize = 112 + (TERMS_IN_HEADER + 1) * 24;
pub(crate) const RECORD_HEADER_BYTES: usize = 56;
pub(crate) const TRAILER_BYTES: usize = 32;
/// How many earlier terms a write repeats, so that the terms of damaged writes before it stay known.
pub(crate) const TERMS_IN_HEADER: usize = 7;

const WRITE_MARK: [u8; 3] = *b"\xF7WR";
const RECORD_MARK: [u8; 3] = *b"\xF7RE";
const TRAILER_MARK: [u8; 3] = *b"\xF7TR";

pub(crate) fn is_zero(bytes: &[u8]) -> bool {
    static ZEROS: [u8; BLOCK_BYTES] = [0; BLOCK_BYTES];
    bytes.chunks(BLOCK_BYTES).all(|chunk| chunk == &ZEROS[..chunk.len()])
}

/// Where in `bytes` a header might start. It may be wrong, but it passes over none.
pub(crate) fn find_mark(bytes: &[u8]) -> Option<usize> {
    memchr::memchr(RECORD_MARK[0], bytes)
}

/// The size on disk of a write whose header and records take `content_bytes`.
pub(crate) fn padded_bytes(content_bytes: u64) -> u64 {
    (content_bytes + TRAILER_BYTES as u64).next_multiple_of(BLOCK)
}

/// Where a header lies, for its checksum.
#[derive(Clone, Copy)]
pub(crate) struct Place {
    pub salt: u64,
    pub position: u64,
}

impl Place {
    pub fn checksum(self, header: &[u8]) -> u32 {
        let mut seed = [0; 20];
        seed[..8].copy_from_slice(&self.salt.to_le_bytes());
        seed[8..16].copy_from_slice(&self.position.to_le_bytes());
        seed[16..].copy_from_slice(&header[..4]);
        let mut hasher = crc32fast::Hasher::new();
        hasher.update(&seed);
        hasher.update(&header[8..]);
        hasher.finalize()
    }

    fn seal<const N: usize>(self, mark: [u8; 3], version: u32, fill: impl FnOnce(&mut &mut [u8])) -> [u8; N] {
        let mut header = [0; N];
        header[..3].copy_from_slice(&mark);
        header[3] = version as u8;
        fill(&mut &mut header[8..]);
        let checksum = self.checksum(&header);
        header[4..8].copy_from_slice(&checksum.to_le_bytes());
        header
    }

    /// The fields of the header at the start of `bytes`, if it is valid here.
    fn open(self, mark: [u8; 3], length: usize, bytes: &[u8]) -> io::Result<Option<&[u8]>> {
        match bytes.get(..length) {
            Some(header) if header[..3] == mark && header[4..8] == self.checksum(header).to_le_bytes() => {
                refuse_newer(header[3].into(), if mark == RECORD_MARK { GAP_VERSION } else { VERSION })?;
                Ok(Some(&header[8..]))
            }
            _ => Ok(None),
        }
    }
}

fn refuse_newer(version: u32, newest: u32) -> io::Result<()> {
    if version <= newest {
        return Ok(());
    }
    let text = format!("a segment has format version {version}, which needs a newer Weirline");
    Err(io::Error::new(io::ErrorKind::Unsupported, text))
}

/// A segment's first block.
pub(crate) fn first_block(id: SegmentId, salt: u64) -> Bytes {
    files::frame(VERSION, &[&id.number.to_le_bytes(), &id.revision.to_le_bytes(), &salt.to_le_bytes()])
}

/// The salt in the first block of the segment `id`, if the block is wholly as it was written.
pub(crate) fn salt_of(id: SegmentId, block: &Bytes) -> io::Result<Option<u64>> {
    let Some((version, content)) = files::unframe(block) else { return Ok(None) };
    refuse_newer(version, VERSION)?;
    let salt = content.get(12..20).map(|mut salt| salt.get_u64_le());
    Ok(salt.filter(|salt| first_block(id, *salt)[..] == block[..]))
}

/// The start of a write. It describes the log before the write, so recovery can go on from it past any damage.
#[derive(Clone, Debug)]
pub(crate) struct WriteHeader {
    /// The header and the records.
    pub content_bytes: u64,
    /// How far this segment was synced when the write began.
    pub synced_bytes: u64,
    /// How far the segment before this one was synced.
    pub previous_bytes: u64,
    /// The newest timestamp in this segment, with this write.
    pub newest_ms: u64,
    pub hard_state: HardState,
    pub segment_start: LogPosition,
    pub after: LogPosition,
    /// The ends of the latest terms before this write, oldest first. The last is the log's end.
    pub before: Vec<LogPosition>,
}

fn put_position(fields: &mut &mut [u8], position: LogPosition) {
    [position.index, position.term, position.offset.0].into_iter().for_each(|field| fields.put_u64_le(field));
}

fn get_position(fields: &mut &[u8]) -> LogPosition {
    LogPosition { index: fields.get_u64_le(), term: fields.get_u64_le(), offset: Offset(fields.get_u64_le()) }
}

impl WriteHeader {
    pub fn encode(&self, place: Place) -> [u8; WRITE_HEADER_BYTES] {
        place.seal(WRITE_MARK, VERSION, |fields| {
            fields.put_u32_le(self.content_bytes as u32);
            fields.put_u32_le(self.before.len() as u32);
            let HardState { term, vote, commit } = self.hard_state;
            for field in [self.synced_bytes, self.previous_bytes, self.newest_ms, term, vote, commit] {
                fields.put_u64_le(field);
            }
            put_position(fields, self.segment_start);
            put_position(fields, self.after);
            self.before.iter().for_each(|end| put_position(fields, *end));
        })
    }

    /// The header in `bytes` if it is valid for the place that it names itself, wherever it was found.
    pub fn decode_anywhere(salt: u64, bytes: &[u8]) -> io::Result<Option<WriteHeader>> {
        let Some(mut synced_bytes) = bytes.get(16..24) else { return Ok(None) };
        WriteHeader::decode(Place { salt, position: synced_bytes.get_u64_le() }, bytes)
    }

    pub fn decode(place: Place, bytes: &[u8]) -> io::Result<Option<WriteHeader>> {
        let Some(mut fields) = place.open(WRITE_MARK, WRITE_HEADER_BYTES, bytes)? else { return Ok(None) };
        let (content_bytes, terms) = (fields.get_u32_le() as usize, fields.get_u32_le() as usize);
        if content_bytes < WRITE_HEADER_BYTES || !(1..=TERMS_IN_HEADER + 1).contains(&terms) {
            return Ok(None);
        }
        Ok(Some(WriteHeader {
            content_bytes: content_bytes as u64,
            synced_bytes: fields.get_u64_le(),
            previous_bytes: fields.get_u64_le(),
            newest_ms: fields.get_u64_le(),
            hard_state: HardState { term: fields.get_u64_le(), vote: fields.get_u64_le(), commit: fields.get_u64_le() },
            segment_start: get_position(&mut fields),
            after: get_position(&mut fields),
            before: (0..terms).map(|_| get_position(&mut fields)).collect(),
        }))
    }
}

/// The header of one entry. One whose index is not past the log's end is also the record of a truncation.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Record {
    pub index: u64,
    pub term: u64,
    pub offset: Offset,
    pub timestamp_ms: u64,
    pub events: u32,
    pub data_bytes: u32,
    pub data_checksum: u32,
    pub kind: u8,
    pub ends_write: bool,
    /// The zeros between this header and the data.
    pub gap_bytes: u16,
}

impl Record {
    pub fn of(entry: &Entry) -> Record {
        let Entry { index, term, kind, offset, events, timestamp_ms, .. } = *entry;
        let data_bytes = entry.data.len() as u32;
        let data_checksum = entry.checksum();
        let (ends_write, gap_bytes) = (false, 0);
        Record { index, term, offset, timestamp_ms, events, data_bytes, data_checksum, kind, ends_write, gap_bytes }
    }

    /// From the start of the header to the data.
    pub fn data_distance(&self) -> u64 {
        RECORD_HEADER_BYTES as u64 + u64::from(self.gap_bytes)
    }

    /// From the start of the header to the end of the data.
    pub fn bytes(&self) -> u64 {
        self.data_distance() + u64::from(self.data_bytes)
    }

    pub fn with_data(self, data: Bytes) -> Entry {
        let Record { index, term, kind, offset, events, timestamp_ms, .. } = self;
        Entry { index, term, kind, offset, events, timestamp_ms, data, checksum: Some(self.data_checksum) }
    }

    pub fn end(&self) -> LogPosition {
        LogPosition { index: self.index, term: self.term, offset: self.offset + u64::from(self.events) }
    }

    /// The time that counts for seeking and retention: entries without events have none.
    pub fn event_time_ms(&self) -> u64 {
        if self.events > 0 { self.timestamp_ms } else { 0 }
    }

    pub fn encode(&self, place: Place) -> [u8; RECORD_HEADER_BYTES] {
        place.seal(RECORD_MARK, if self.gap_bytes > 0 { GAP_VERSION } else { VERSION }, |fields| {
            for field in [self.index, self.term, self.offset.0, self.timestamp_ms] {
                fields.put_u64_le(field);
            }
            for field in [self.events, self.data_bytes, self.data_checksum] {
                fields.put_u32_le(field);
            }
            fields.put_u8(self.kind);
            fields.put_u8(self.ends_write.into());
            fields.put_u16_le(self.gap_bytes);
        })
    }

    pub fn decode(place: Place, bytes: &[u8]) -> io::Result<Option<Record>> {
        Ok(place.open(RECORD_MARK, RECORD_HEADER_BYTES, bytes)?.map(|mut fields| Record {
            index: fields.get_u64_le(),
            term: fields.get_u64_le(),
            offset: Offset(fields.get_u64_le()),
            timestamp_ms: fields.get_u64_le(),
            events: fields.get_u32_le(),
            data_bytes: fields.get_u32_le(),
            data_checksum: fields.get_u32_le(),
            kind: fields.get_u8(),
            ends_write: fields.get_u8() != 0,
            gap_bytes: fields.get_u16_le(),
        }))
    }
}

/// The last bytes of a write: a second copy of what must survive the loss of its header.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Trailer {
    pub synced_bytes: u64,
    pub term: u64,
    pub vote: u64,
}

impl Trailer {
    pub fn encode(&self, place: Place) -> [u8; TRAILER_BYTES] {
        place.seal(TRAILER_MARK, VERSION, |fields| {
            [self.synced_bytes, self.term, self.vote].into_iter().for_each(|field| fields.put_u64_le(field));
        })
    }

    pub fn decode(place: Place, bytes: &[u8]) -> io::Result<Option<Trailer>> {
        Ok(place.open(TRAILER_MARK, TRAILER_BYTES, bytes)?.map(|mut fields| Trailer {
            synced_bytes: fields.get_u64_le(),
            term: fields.get_u64_le(),
            vote: fields.get_u64_le(),
        }))
    }
}
