//! The bytes of a journal: a ring of blocks, each of which says where it belongs and which write it is part of.
//!
//! A write's content is a summary of each commit, and then their entries. The summaries come first, so that a torn
//! write usually still tells whose commits it held.

use std::io;
use std::ops::Range;

use bytes::{Buf, BufMut, Bytes};
use serde::{Deserialize, Serialize};

use crate::format::Place;
use crate::{BLOCK_BYTES, Buffer, Entry, LogPosition};

const MARK: [u8; 3] = *b"\xF7JB";
const VERSION: u8 = 1;
const HEADER_BYTES: usize = 32;
pub(super) const PAYLOAD_BYTES: usize = BLOCK_BYTES - HEADER_BYTES;

/// What a log's manifest says while some of its entries may be in a journal alone.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Link {
    /// The random id of the journal's file, and its size.
    pub file: u64,
    pub blocks: u64,
    /// Marks this log's commits. It is never given out again, so no other log, or later life of this one, has them.
    pub key: u64,
    /// No block before this position has any.
    pub from: u64,
}

/// Entries that are added to the end of a log. It never replaces any, and never changes the term or the vote.
pub(crate) struct Commit {
    pub before: LogPosition,
    pub commit_index: u64,
    pub entries: Vec<Entry>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) struct Summary {
    pub key: u64,
    pub before: LogPosition,
    pub after: LogPosition,
    pub commit_index: u64,
}

/// Its index and offset follow from the entry before.
#[derive(Serialize, Deserialize)]
struct StoredEntry {
    term: u64,
    kind: u8,
    events: u32,
    timestamp_ms: u64,
    checksum: Option<u32>,
    data: Bytes,
}

fn put(out: &mut Vec<u8>, value: &impl Serialize) {
    postcard::to_io(value, out).expect("a Vec takes any length");
}

fn take<'a, T: Deserialize<'a>>(bytes: &mut &'a [u8]) -> Option<T> {
    let value;
    (value, *bytes) = postcard::take_from_bytes(bytes).ok()?;
    Some(value)
}

/// The content of a write while it fills.
#[derive(Default)]
pub(super) struct Content {
    summaries: Vec<u8>,
    entries: Vec<u8>,
}

impl Content {
    pub fn bytes(&self) -> usize {
        size_of::<u32>() + self.summaries.len() + self.entries.len()
    }

    /// It grows by less than the commit would take in a segment.
    pub fn push(&mut self, key: u64, Commit { before, commit_index, entries }: Commit) {
        let after = entries.last().map_or(before, Entry::end);
        put(&mut self.summaries, &Summary { key, before, after, commit_index });
        for Entry { term, kind, events, timestamp_ms, checksum, data, .. } in entries {
            put(&mut self.entries, &StoredEntry { term, kind, events, timestamp_ms, checksum, data });
        }
    }

    /// The blocks at `positions`, and then `zeros` empty ones.
    pub fn encode(&self, file: u64, positions: Range<u64>, tail: u64, zeros: u64) -> Bytes {
        let length = (self.summaries.len() as u32).to_le_bytes();
        let mut content = Buf::chain(&length[..], &self.summaries[..]).chain(&self.entries[..]);
        let count = positions.end - positions.start;
        let mut buffer = Buffer::with_capacity((count + zeros) as usize * BLOCK_BYTES);
        for position in positions.clone() {
            let used = content.remaining().min(PAYLOAD_BYTES);
            let block = &mut buffer.spare_mut()[..HEADER_BYTES + used];
            let mut fields = &mut block[..];
            fields.put_slice(&MARK);
            fields.put_u8(VERSION);
            fields.put_u32_le(0);
            fields.put_u64_le(position);
            fields.put_u64_le(tail);
            for field in [position - positions.start, count, used as u64, 0] {
                fields.put_u16_le(field as u16);
            }
            content.copy_to_slice(fields);
            let checksum = checksum(file, block);
            block[4..8].copy_from_slice(&checksum);
            buffer.advance(HEADER_BYTES + used);
            buffer.pad();
        }
        assert!(!content.has_remaining(), "a write has blocks for all of its content");
        buffer.extend_with_zeros(buffer.room());
        buffer.freeze()
    }
}

/// It leaves out the block's place in the file, so a write that landed elsewhere is still found.
fn checksum(file: u64, block: &[u8]) -> [u8; 4] {
    Place { salt: file, position: 0 }.checksum(block).to_le_bytes()
}

pub(super) struct Block {
    /// Counts the blocks written before it. Its place in the file is this modulo the file's blocks.
    pub position: u64,
    /// The positions of its write.
    pub write: Range<u64>,
    /// When it was written, the segments had all that came before this position.
    pub tail: u64,
    pub payload: Bytes,
}

impl Block {
    /// `None` unless `bytes` is a sound block of this file.
    pub fn decode(file: u64, bytes: Bytes) -> io::Result<Option<Block>> {
        let Some(mut fields) = bytes.get(8..HEADER_BYTES).filter(|_| bytes[..3] == MARK) else { return Ok(None) };
        let (position, tail) = (fields.get_u64_le(), fields.get_u64_le());
        let [number, count, used] = [(); 3].map(|()| u64::from(fields.get_u16_le()));
        let end = HEADER_BYTES + used as usize;
        if bytes.get(..end).is_none_or(|block| block[4..8] != checksum(file, block)) {
            return Ok(None);
        }
        if bytes[3] > VERSION {
            let text = format!("a journal has format version {}, which needs a newer Weirline", bytes[3]);
            return Err(io::Error::new(io::ErrorKind::Unsupported, text));
        }
        let start = position.checked_sub(number).filter(|start| number < count && tail <= *start);
        let write = start.and_then(|start| Some(start..start.checked_add(count)?));
        Ok(write.map(|write| Block { position, write, tail, payload: bytes.slice(HEADER_BYTES..end) }))
    }
}

/// The commits of a write, from as much of its content as is left. Those that are cut off have no entries.
/// `None` if not even the summaries are whole.
pub(super) fn decode_content(mut content: &[u8]) -> Option<Vec<(Summary, Option<Vec<Entry>>)>> {
    let length = content.try_get_u32_le().ok()?;
    let (mut summaries, mut rest) = content.split_at_checked(length as usize)?;
    let mut commits = Vec::new();
    while !summaries.is_empty() {
        let summary = take(&mut summaries)?;
        let entries = decode_entries(&summary, &mut rest);
        if entries.is_none() {
            rest = &[];
        }
        commits.push((summary, entries));
    }
    Some(commits)
}

fn decode_entries(summary: &Summary, bytes: &mut &[u8]) -> Option<Vec<Entry>> {
    let (mut entries, mut end) = (Vec::new(), summary.before);
    while end.index < summary.after.index {
        let StoredEntry { term, kind, events, timestamp_ms, checksum, data } = take(bytes)?;
        end.offset.0.checked_add(events.into()).filter(|_| term >= end.term)?;
        let entry =
            Entry { index: end.index + 1, term, kind, offset: end.offset, events, timestamp_ms, data, checksum };
        end = entry.end();
        entries.push(entry);
    }
    (end == summary.after).then_some(entries)
}
