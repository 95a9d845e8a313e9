//! A run: an index, and then the blocks that it lists.
//!
//! The index has every block's checksum, so its own checksum stands for the whole run.

use std::ops::Range;

use bytes::Bytes;
use weirline_record::Offset;

use crate::block::{self, BlockInfo, StoredBatch};
use crate::head::{self, CUT_SHORT, MALFORMED, Mark, RunError};

const MARK: &Mark = b"WEIR.RUN";
/// How much of a run to read first. It holds the whole index of a run with blocks of the usual size.
pub const HEAD_BYTES: usize = 16 << 10;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RunIndex {
    /// The run has all the events that are kept of these. Any of the offsets may have none.
    pub offsets: Range<Offset>,
    pub checksum: u32,
    /// In the order of their offsets.
    pub blocks: Vec<BlockInfo>,
    head_bytes: u64,
}

impl RunIndex {
    /// How many bytes [`RunIndex::decode`] needs, from the first of a run.
    pub fn length(head: &[u8]) -> Result<usize, RunError> {
        Ok(head::claims(MARK, head)?.1)
    }

    /// The index that `bytes` begin with.
    pub fn decode(bytes: &[u8]) -> Result<RunIndex, RunError> {
        let (offsets, blocks): (Range<Offset>, Vec<BlockInfo>) = head::decode(MARK, bytes)?;
        let (mut position, mut reached) = (0, offsets.start);
        for block in &blocks {
            let packed_bytes = block.bytes.end.checked_sub(position).filter(|_| block.bytes.start == position);
            if packed_bytes.is_none_or(|bytes| bytes == 0 || bytes > 2 * u64::from(block::MOST_BYTES))
                || block.plain_bytes > block::MOST_BYTES
                || block.start < reached
                || !(1..=block.end.0.saturating_sub(block.start.0)).contains(&block.events)
            {
                return Err(MALFORMED);
            }
            (position, reached) = (block.bytes.end, block.end);
        }
        if reached > offsets.end {
            return Err(MALFORMED);
        }
        Ok(RunIndex::behind(head::claims(MARK, bytes)?, offsets, blocks))
    }

    /// A head counts its blocks' positions from its own end.
    fn behind((checksum, length): (u32, usize), offsets: Range<Offset>, mut blocks: Vec<BlockInfo>) -> RunIndex {
        let head_bytes = length as u64;
        for block in &mut blocks {
            block.bytes = head_bytes + block.bytes.start..head_bytes + block.bytes.end;
        }
        RunIndex { offsets, checksum, blocks, head_bytes }
    }

    /// The length of the whole run.
    pub fn bytes(&self) -> u64 {
        self.blocks.last().map_or(self.head_bytes, |last| last.bytes.end)
    }

    /// The length of its blocks before compression.
    pub fn plain_bytes(&self) -> u64 {
        self.blocks.iter().map(|block| u64::from(block.plain_bytes)).sum()
    }

    pub fn events(&self) -> u64 {
        self.blocks.iter().map(|block| block.events).sum()
    }

    /// No event in the run was stored later. It is 0 if there is none.
    pub fn newest_ms(&self) -> u64 {
        self.blocks.iter().map(|block| block.newest_ms).max().unwrap_or(0)
    }

    /// The first block with an event at `offset` or beyond.
    pub fn block_at(&self, offset: Offset) -> Option<usize> {
        Some(self.blocks.partition_point(|block| block.end <= offset)).filter(|&at| at < self.blocks.len())
    }

    /// The first block with an event that was stored at `time_ms` or later.
    pub fn block_at_time(&self, time_ms: u64) -> Option<usize> {
        self.blocks.iter().position(|block| block.newest_ms >= time_ms)
    }
}

/// A whole run, in memory.
#[derive(Clone)]
pub struct Run {
    pub index: RunIndex,
    pub bytes: Bytes,
}

impl Run {
    pub(crate) fn assemble(offsets: Range<Offset>, blocks: Vec<BlockInfo>, body: &[u8]) -> Run {
        let (mut bytes, checksum) = head::encode(MARK, &(&offsets, &blocks));
        let index = RunIndex::behind((checksum, bytes.len()), offsets, blocks);
        bytes.extend_from_slice(body);
        Run { index, bytes: bytes.into() }
    }

    /// Checks the index and the length. Whatever follows the run, such as a file's padding, is cut off.
    pub fn decode(mut bytes: Bytes) -> Result<Run, RunError> {
        let index = RunIndex::decode(&bytes)?;
        if (bytes.len() as u64) < index.bytes() {
            return Err(CUT_SHORT);
        }
        bytes.truncate(index.bytes() as usize);
        Ok(Run { index, bytes })
    }

    /// The batches of each block, which is checked and decompressed when it is reached.
    pub fn blocks(&self) -> impl Iterator<Item = Result<Vec<StoredBatch>, RunError>> {
        self.index.blocks.iter().map(|block| {
            block.unpack(self.bytes.get(block.bytes.start as usize..block.bytes.end as usize).ok_or(CUT_SHORT)?)
        })
    }

    /// Reads all of it.
    pub fn verify(&self) -> Result<(), RunError> {
        self.blocks().try_for_each(|block| block.map(drop))
    }
}
