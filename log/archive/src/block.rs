//! One block of a run: whole batches with their offsets and times, compressed as one zstd frame.
//!
//! A batch is kept byte for byte and is never opened, so its producer's checksums hold for whoever reads it.

use std::cell::RefCell;
use std::ops::Range;

use bytes::{Buf, BufMut, Bytes};
use serde::{Deserialize, Serialize};
use weirline_record::{Batch, Offset};
use zstd::zstd_safe::CParameter;

use crate::head::{CUT_SHORT, MALFORMED, MISMATCH, RunError};

/// Higher levels take a tenth off, for half as much time again.
const ZSTD_LEVEL: i32 = 1;
/// Before each batch: the offsets left out, the time since the one before, and its length.
const PREFIX_BYTES: usize = 20;
/// More than the largest batch and the block that it ends.
pub(crate) const MOST_BYTES: u32 = 128 << 20;

thread_local! {
    // Too large to make for each block.
    static COMPRESSOR: RefCell<zstd::bulk::Compressor<'static>> = RefCell::default();
    static DECOMPRESSOR: RefCell<zstd::bulk::Decompressor<'static>> = RefCell::default();
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct StoredBatch {
    pub offset: Offset,
    /// When its leader appended it.
    pub stored_ms: u64,
    pub batch: Batch,
}

impl StoredBatch {
    /// The offset after its last event.
    pub fn end(&self) -> Offset {
        self.offset + self.batch.count().into()
    }
}

/// What a run's index says of one block.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct BlockInfo {
    /// Where it lies in the run.
    pub bytes: Range<u64>,
    /// The offset of its first event.
    pub start: Offset,
    /// The offset after its last event.
    pub end: Offset,
    pub events: u64,
    pub newest_ms: u64,
    pub plain_bytes: u32,
    /// Of the compressed bytes.
    pub checksum: u32,
}

impl BlockInfo {
    /// The batches in `packed`, which are the run's bytes at [`BlockInfo::bytes`]. They share one buffer.
    pub fn unpack(&self, packed: &[u8]) -> Result<Vec<StoredBatch>, RunError> {
        if (packed.len() as u64) < self.bytes.end - self.bytes.start {
            return Err(CUT_SHORT);
        }
        if crc32fast::hash(packed) != self.checksum {
            return Err(MISMATCH);
        }
        let mut plain = Vec::with_capacity(self.plain_bytes as usize);
        let opened = DECOMPRESSOR.with_borrow_mut(|zstd| zstd.decompress_to_buffer(packed, &mut plain));
        if opened.ok() != Some(self.plain_bytes as usize) {
            return Err(RunError::Damaged("a block does not decompress"));
        }
        let (mut plain, mut batches) = (Bytes::from(plain), Vec::new());
        let (mut end, mut stored_ms, mut events) = (self.start.0, 0u64, 0);
        while plain.len() >= PREFIX_BYTES {
            let (left_out, later_ms, length) = (plain.get_u64_le(), plain.get_u64_le(), plain.get_u32_le() as usize);
            if length > plain.len() {
                return Err(MALFORMED);
            }
            let batch = Batch::trusted(plain.split_to(length)).map_err(|_| MALFORMED)?;
            let (offset, count) = (end.checked_add(left_out).ok_or(MALFORMED)?, u64::from(batch.count()));
            end = offset.checked_add(count).filter(|_| count > 0).ok_or(MALFORMED)?;
            (stored_ms, events) = (stored_ms.wrapping_add(later_ms), events + count);
            batches.push(StoredBatch { offset: Offset(offset), stored_ms, batch });
        }
        if plain.is_empty() && (end, events) == (self.end.0, self.events) { Ok(batches) } else { Err(MALFORMED) }
    }
}

/// The block that a writer is filling.
#[derive(Default)]
pub(crate) struct OpenBlock {
    plain: Vec<u8>,
    info: BlockInfo,
    last_ms: u64,
}

impl OpenBlock {
    pub fn plain_bytes(&self) -> usize {
        self.plain.len()
    }

    pub fn push(&mut self, stored: &StoredBatch) {
        if self.plain.is_empty() {
            (self.info.start, self.info.end) = (stored.offset, stored.offset);
        }
        self.plain.put_u64_le(stored.offset.0 - self.info.end.0);
        self.plain.put_u64_le(stored.stored_ms.wrapping_sub(self.last_ms));
        self.plain.put_u32_le(stored.batch.bytes().len() as u32);
        self.plain.put_slice(stored.batch.bytes());
        (self.info.end, self.last_ms) = (stored.end(), stored.stored_ms);
        self.info.events += u64::from(stored.batch.count());
        self.info.newest_ms = self.info.newest_ms.max(stored.stored_ms);
    }

    /// Moves what it holds to the end of `body`. `None` if that is nothing.
    pub fn pack(&mut self, body: &mut Vec<u8>) -> Option<BlockInfo> {
        if self.plain.is_empty() {
            return None;
        }
        let packed = COMPRESSOR.with_borrow_mut(|zstd| {
            zstd.set_parameter(CParameter::CompressionLevel(ZSTD_LEVEL))?;
            // The index's checksum is of what came out. This one is of what went in.
            zstd.set_parameter(CParameter::ChecksumFlag(true))?;
            zstd.compress(&self.plain)
        });
        let packed = packed.expect("zstd fails only for want of memory");
        let info = BlockInfo {
            bytes: body.len() as u64..(body.len() + packed.len()) as u64,
            plain_bytes: self.plain.len() as u32,
            checksum: crc32fast::hash(&packed),
            ..std::mem::take(&mut self.info)
        };
        body.extend_from_slice(&packed);
        self.plain.clear();
        self.last_ms = 0;
        Some(info)
    }
}
