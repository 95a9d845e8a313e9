//! Packs batches into a run, in memory. It compresses inside its calls, so a core moves it to another thread for them.

use weirline_record::Offset;

use crate::block::{BlockInfo, OpenBlock, StoredBatch};
use crate::run::Run;

/// The usual size of a block before compression.
pub const BLOCK_BYTES: usize = 1 << 20;
/// The usual size of a full run.
pub const RUN_BYTES: usize = 32 << 20;
/// A run that shrinks well is full at this size before compression.
const MOST_PLAIN_BYTES: usize = 256 << 20;
const LARGEST_BLOCK_BYTES: usize = 8 << 20;

pub struct RunWriter {
    start: Offset,
    reached: Offset,
    block_bytes: usize,
    plain_bytes: usize,
    open: OpenBlock,
    blocks: Vec<BlockInfo>,
    body: Vec<u8>,
}

impl RunWriter {
    /// A block ends with the batch that takes it to `block_bytes`, and any read costs a whole block.
    pub fn new(start: Offset, block_bytes: usize) -> RunWriter {
        let (block_bytes, (open, blocks, body)) = (block_bytes.min(LARGEST_BLOCK_BYTES), Default::default());
        RunWriter { start, reached: start, block_bytes, plain_bytes: 0, open, blocks, body }
    }

    /// Adds a batch, unless it has no events.
    ///
    /// # Panics
    /// If it begins before the run does, or before the end of the last batch.
    pub fn push(&mut self, stored: &StoredBatch) {
        assert!(stored.offset >= self.reached, "a batch at {} follows offset {}", stored.offset, self.reached);
        if stored.batch.count() == 0 {
            return;
        }
        self.open.push(stored);
        self.reached = stored.end();
        self.plain_bytes += stored.batch.bytes().len();
        if self.open.plain_bytes() >= self.block_bytes {
            self.blocks.extend(self.open.pack(&mut self.body));
        }
    }

    /// The size so far, with the open block as it is before compression.
    pub fn packed_bytes(&self) -> usize {
        self.body.len() + self.open.plain_bytes()
    }

    /// Whether it is time to finish. It still takes more.
    pub fn is_full(&self) -> bool {
        self.packed_bytes() >= RUN_BYTES || self.plain_bytes >= MOST_PLAIN_BYTES
    }

    /// The run of the offsets up to `end`, or up to the end of the last batch if that is later.
    pub fn finish(mut self, end: Offset) -> Run {
        self.blocks.extend(self.open.pack(&mut self.body));
        Run::assemble(self.start..end.max(self.reached), self.blocks, &self.body)
    }
}
