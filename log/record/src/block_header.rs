//! The fixed start of a block, and the check of a block's events against it.
//!
//! A block is its header, the data, the shapes and the rows. The data comes first so that it is copied only once.

use crate::shape::{Cursor, KAFKA};
use crate::{Attributes, BatchError, Compression, EventError, Limits, check, compression};

const BYTES: usize = 28;
/// The checksum covers everything from here on.
pub(crate) const SUMMED_FROM: usize = 4;
/// The most that a block of several events may open to.
pub const BLOCK_BYTES: usize = 1 << 20;

#[derive(Clone, Copy)]
pub(crate) struct BlockHeader {
    pub checksum: u32,
    pub length: u32,
    pub count: u16,
    pub compression: Compression,
    /// The sum of its events' sizes.
    pub size: u32,
    /// Of the data, uncompressed.
    pub plain_bytes: u32,
    pub shapes_at: u32,
    pub rows_at: u32,
    /// Only a block of Kafka records has one.
    pub max_timestamp_ms: Option<i64>,
}

impl BlockHeader {
    pub fn bytes(is_kafka: bool) -> usize {
        BYTES + if is_kafka { size_of::<i64>() } else { 0 }
    }

    pub fn data_at(&self) -> usize {
        BlockHeader::bytes(self.max_timestamp_ms.is_some())
    }

    /// Of the block that `bytes` starts with. Its parts are then known to lie within `bytes`, and its size to be allowed.
    pub fn read(bytes: &[u8]) -> Result<BlockHeader, &'static str> {
        const CUT_SHORT: &str = "a block is cut short, or its lengths are wrong";
        let (b, rest) = bytes.split_first_chunk::<BYTES>().ok_or(CUT_SHORT)?;
        let word = |at: usize| u32::from_le_bytes([b[at], b[at + 1], b[at + 2], b[at + 3]]);
        let header = BlockHeader {
            checksum: word(0),
            length: word(4),
            count: u16::from_le_bytes([b[8], b[9]]),
            compression: *Compression::ALL.get(usize::from(b[10])).ok_or("a block's compression is not 0, 1 or 2")?,
            size: word(12),
            plain_bytes: word(16),
            shapes_at: word(20),
            rows_at: word(24),
            max_timestamp_ms: match b[11] {
                0 => None,
                KAFKA => Some(i64::from_le_bytes(*rest.first_chunk().ok_or(CUT_SHORT)?)),
                _ => return Err("a block has flags that this build does not know"),
            },
        };
        let BlockHeader { length, count, size, plain_bytes, shapes_at, rows_at, .. } = header;
        let is_plain = header.compression == Compression::None;
        if ![header.data_at(), shapes_at as usize, rows_at as usize, length as usize, bytes.len()].is_sorted()
            || (is_plain && shapes_at as usize - header.data_at() != plain_bytes as usize)
            || plain_bytes > size
        {
            return Err(CUT_SHORT);
        }
        match count {
            0 => Err("a block has no events"),
            1 if !is_plain && plain_bytes as usize > compression::MOST_BYTES => Err("a block opens to over 64 MiB"),
            2.. if size as usize > BLOCK_BYTES => Err("a block of several events opens to over 1 MiB"),
            _ => Ok(header),
        }
    }

    /// Fills in the start of `block`, with the checksum that it then has, and gives that.
    pub fn seal(&self, block: &mut [u8]) -> u32 {
        let words =
            [(4, self.length), (12, self.size), (16, self.plain_bytes), (20, self.shapes_at), (24, self.rows_at)];
        for (at, word) in words {
            block[at..at + 4].copy_from_slice(&word.to_le_bytes());
        }
        block[8..10].copy_from_slice(&self.count.to_le_bytes());
        block[10] = self.compression as u8;
        if let Some(timestamp_ms) = self.max_timestamp_ms {
            block[11] = KAFKA;
            block[BYTES..self.data_at()].copy_from_slice(&timestamp_ms.to_le_bytes());
        }
        let checksum = crc32fast::hash(&block[SUMMED_FROM..]);
        block[..SUMMED_FROM].copy_from_slice(&checksum.to_le_bytes());
        checksum
    }

    /// Before its first event. The data's places are in the block if it is plain, and otherwise in the opened data.
    pub fn start(&self) -> Cursor {
        let data_at = if self.compression == Compression::None { self.data_at() } else { 0 };
        Cursor::of_block(self.shapes_at, self.rows_at as usize, data_at)
    }

    /// Checks each event of `block` and shows it to `visit`. What events share is checked at the first of them.
    #[inline]
    pub fn check_events<'a, E: From<BatchError>>(
        &self,
        block: &'a [u8],
        first_index: u32,
        limits: &Limits,
        visit: &mut impl FnMut(Attributes<'a>, u32) -> Result<(), E>,
    ) -> Result<(), E> {
        let (mut cursor, mut size_left) = (self.start(), self.size as usize);
        for index in first_index..first_index + u32::from(self.count) {
            let is_first_of_shape = cursor.left == 0;
            let checked = cursor
                .next(block)
                .filter(|(event, _)| event.size() <= size_left)
                .filter(|_| cursor.shape.is_kafka == self.max_timestamp_ms.is_some())
                .ok_or_else(|| EventError::malformed("its shape or its row does not fit its block"))
                .and_then(|(event, _)| check::row(event, is_first_of_shape, cursor.shape.own, limits).map(|()| event));
            let event = checked.map_err(|cause| BatchError::Event { index, cause })?;
            size_left -= event.size();
            visit(event, index)?;
        }
        let ends = (cursor.left, size_left, cursor.shape.end, cursor.row_at, cursor.data_at - self.start().data_at);
        if ends != (0, 0, self.rows_at, block.len(), self.plain_bytes as usize) {
            return Err(BatchError::Malformed("a block's events do not add up to its header".to_owned()).into());
        }
        Ok(())
    }
}
