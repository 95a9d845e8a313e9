//! Consecutive events of one block, whose data may be compressed. Cutting them copies nothing and opens nothing.

use std::fmt;

use bytes::Bytes;

use crate::block_header::{BlockHeader, SUMMED_FROM};
use crate::shape::{Cursor, Outline, Shape, name_bit};
use crate::{Attributes, BatchError, BlockError, Compression, Events};

/// Some or all of a block's events. The events of a batch of version 1 count as one block.
#[derive(Clone, Default)]
pub struct Block {
    /// All of the block, wherever this part of it begins and ends.
    pub(crate) bytes: Bytes,
    pub(crate) start: Cursor,
    pub(crate) count: u32,
    pub(crate) size: usize,
    /// The data of a compressed block, once it is opened.
    pub(crate) plain: Option<Bytes>,
    is_opened: bool,
}

impl Block {
    /// Checks the header alone, for a block that a broker has validated. [`Block::open`] verifies the checksum.
    pub fn trusted(bytes: Bytes) -> Result<Block, BatchError> {
        let malformed = |cause: &str| BatchError::Malformed(cause.to_owned());
        let header = BlockHeader::read(&bytes).map_err(malformed)?;
        if header.length as usize != bytes.len() {
            return Err(malformed("more bytes follow a block"));
        }
        Ok(Block::new(&header, bytes))
    }

    pub(crate) fn new(header: &BlockHeader, bytes: Bytes) -> Block {
        let (count, size) = (header.count.into(), header.size as usize);
        Block { bytes, start: header.start(), count, size, plain: None, is_opened: false }
    }

    pub(crate) fn flat(bytes: Bytes, count: u32) -> Block {
        Block { size: bytes.len(), bytes, count, ..Block::default() }
    }

    pub fn count(&self) -> u32 {
        self.count
    }

    pub fn is_empty(&self) -> bool {
        self.count == 0
    }

    /// The sum of its events' [sizes](Attributes::size).
    pub fn size(&self) -> usize {
        self.size
    }

    /// The stored bytes that it stands for.
    pub fn held_bytes(&self) -> usize {
        if self.start.has_shapes { self.bytes.len() } else { self.size }
    }

    pub fn compression(&self) -> Compression {
        self.header().map_or(Compression::None, |header| header.compression)
    }

    /// The latest timestamp in all of the block, if it holds Kafka records.
    pub fn max_timestamp_ms(&self) -> Option<i64> {
        self.header()?.max_timestamp_ms
    }

    /// The block as its producer made it, if this is all of one.
    pub fn whole(&self) -> Option<&Bytes> {
        self.header().filter(|header| u32::from(header.count) == self.count).map(|_| &self.bytes)
    }

    /// If false, no event has this optional attribute. It looks at no event.
    pub fn may_have(&self, name: &str) -> bool {
        self.header().is_none_or(|header| may_have(&header, &self.bytes, name))
    }

    #[inline]
    pub fn iter(&self) -> AttributesOf<'_> {
        AttributesOf { bytes: &self.bytes, cursor: self.start, left: self.count }
    }

    /// Removes and returns the first `count` events, or all if there are fewer.
    pub fn split_to(&mut self, count: u32) -> Block {
        if count >= self.count {
            return std::mem::take(self);
        }
        let mut walk = self.iter();
        let size = walk.by_ref().take(count as usize).map(Attributes::size).sum::<usize>().min(self.size);
        let (rest, front) = (walk.cursor, Block { count, size, ..self.clone() });
        (self.start, self.count, self.size) = (rest, self.count - count, self.size - size);
        front
    }

    /// Verifies the producer's checksum, and gives the events with their data. Only compressed data is copied, and it
    /// takes at most [`BLOCK_BYTES`](crate::BLOCK_BYTES), or the size of the block's one event.
    pub fn open(&self) -> Result<Events, BlockError> {
        if self.is_opened || !self.start.has_shapes {
            return Ok(Events(self.clone()));
        }
        let is_sound = |header: &BlockHeader| crc32fast::hash(&self.bytes[SUMMED_FROM..]) == header.checksum;
        let header = self.header().filter(is_sound).ok_or(BlockError::Checksum)?;
        let plain = match header.compression {
            Compression::None => None,
            compression => {
                let stored = &self.bytes[header.data_at()..header.shapes_at as usize];
                let plain = compression.open(stored, header.plain_bytes as usize);
                Some(plain.ok_or(BlockError::Data { compression, bytes: header.plain_bytes })?.into())
            }
        };
        Ok(Events(Block { plain, is_opened: true, ..self.clone() }))
    }

    /// As [`Block::open`], but for nothing if `opened` are events of the same block.
    pub fn open_beside(&self, opened: &Events) -> Result<Events, BlockError> {
        match std::ptr::eq(&self.bytes[..], &opened.0.bytes[..]) {
            true => Ok(Events(Block { plain: opened.0.plain.clone(), is_opened: true, ..self.clone() })),
            false => self.open(),
        }
    }

    fn header(&self) -> Option<BlockHeader> {
        self.start.has_shapes.then(|| BlockHeader::read(&self.bytes).ok()).flatten()
    }
}

pub(crate) fn may_have(header: &BlockHeader, block: &[u8], name: &str) -> bool {
    let mut at = header.shapes_at;
    while at < header.rows_at {
        // Names can share a bit.
        let names_it = |shape: Shape<'_>| shape.entries().any(|entry| entry.name == name.as_bytes());
        let lacks_it = |outline: &Outline| {
            outline.names & name_bit(name.as_bytes()) == 0 || !Shape::of(&block[at as usize..]).is_some_and(names_it)
        };
        match Outline::at(block, at).filter(lacks_it) {
            Some(shape) => at = shape.end,
            None => return true,
        }
    }
    false
}

impl From<Events> for Block {
    fn from(events: Events) -> Block {
        events.0
    }
}

impl fmt::Debug for Block {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Block { count, size, .. } = self;
        f.debug_struct("Block").field("count", count).field("size", size).field("as", &self.compression()).finish()
    }
}

/// Borrows the attributes of each event of a block. It gives as many as the block counts, whatever its bytes are.
#[derive(Clone)]
pub struct AttributesOf<'a> {
    pub(crate) bytes: &'a [u8],
    pub(crate) cursor: Cursor,
    pub(crate) left: u32,
}

impl<'a> Iterator for AttributesOf<'a> {
    type Item = Attributes<'a>;

    #[inline]
    fn next(&mut self) -> Option<Attributes<'a>> {
        self.left = self.left.checked_sub(1)?;
        Some(self.cursor.next(self.bytes).unwrap_or_default().0)
    }
}
