//! The batch: a checksummed header and blocks of events, the same bytes on the wire, on disk and between replicas.
//!
//! It holds no offset and no time, so a broker stores it without changing a byte. Version 1 has events in place of blocks.

use std::fmt;

use bytes::Bytes;
use crc32fast::Hasher;

use crate::block::{self, AttributesOf};
use crate::block_header::{BlockHeader, SUMMED_FROM};
use crate::events::check_run;
use crate::shape::Cursor;
use crate::{Attributes, BatchError, Block, BlockError, Limits, ProducerId};

const CHECKSUM_AT: usize = 4;
/// The checksum covers everything from here on.
const LENGTH_AT: usize = 8;
const COUNT_AT: usize = 12;
const PRODUCER_AT: usize = 16;
const SEQUENCE_AT: usize = 24;

/// A batch whose header, at least, is sound.
#[derive(Clone, PartialEq, Eq)]
pub struct Batch(Bytes);

impl Batch {
    pub const HEADER_BYTES: usize = 32;
    /// The version that this build writes. It reads the earlier one too.
    pub const VERSION: u8 = 2;

    /// Checks the header, the checksums and every event's attributes, in place. It opens no block.
    pub fn validate(bytes: Bytes, limits: &Limits) -> Result<Batch, BatchError> {
        let batch = Batch::verify(bytes, limits)?;
        batch.check_events(limits, |_, _| Ok::<(), BatchError>(()))?;
        Ok(batch)
    }

    /// The first half of [`Batch::validate`]: the headers, the size and the checksums. Each byte is summed once.
    pub fn verify(bytes: Bytes, limits: &Limits) -> Result<Batch, BatchError> {
        let within = |size: usize| match size > limits.batch_bytes {
            true => Err(BatchError::TooLarge { size, limit: limits.batch_bytes }),
            false => Ok(()),
        };
        within(bytes.len())?;
        let batch = Batch::trusted(bytes)?;
        let (mut sum, mut rest, mut count) = (Hasher::new(), batch.body(), 0);
        sum.update(&batch.0[LENGTH_AT..Batch::HEADER_BYTES]);
        let mut fault = None;
        for (header, block) in batch.raw_blocks() {
            let computed = crc32fast::hash(&block[SUMMED_FROM..]);
            if computed != header.checksum {
                fault.get_or_insert("a block's checksum is wrong");
            }
            if header.max_timestamp_ms.is_some() != batch.is_kafka() {
                fault.get_or_insert("only some of its blocks hold Kafka records");
            }
            add_block(&mut sum, block, computed);
            (rest, count) = (&rest[block.len()..], count + u64::from(header.count));
        }
        sum.update(rest);
        let (stated, computed) = (u32::from_le_bytes(batch.field(CHECKSUM_AT)), sum.finalize());
        if stated != computed {
            return Err(BatchError::Checksum { stated, computed });
        }
        if batch.has_blocks() {
            let unread = BlockHeader::read(rest).err().filter(|_| !rest.is_empty());
            let miscounted = (count != u64::from(batch.count())).then_some("its blocks do not add up to its count");
            if let Some(cause) = fault.or(unread).or(miscounted) {
                return Err(BatchError::Malformed(cause.to_owned()));
            }
        }
        within(batch.size())?;
        Ok(batch)
    }

    /// The second half: checks each event and shows it to `visit` with its index, in one walk.
    #[inline]
    pub fn check_events<'a, E: From<BatchError>>(
        &'a self,
        limits: &Limits,
        mut visit: impl FnMut(Attributes<'a>, u32) -> Result<(), E>,
    ) -> Result<(), E> {
        if !self.has_blocks() {
            return check_run(self.body(), self.count(), limits, visit);
        }
        let mut index = 0;
        for (header, block) in self.raw_blocks() {
            header.check_events(block, index, limits, &mut visit)?;
            index += u32::from(header.count);
        }
        Ok(())
    }

    /// Checks the header alone: for bytes that were validated before and have been under a checksum since.
    pub fn trusted(bytes: Bytes) -> Result<Batch, BatchError> {
        let size = bytes.len();
        if let Some(&version) = bytes.first().filter(|version| !(1..=Batch::VERSION).contains(version)) {
            return Err(BatchError::Version(version));
        }
        if size < Batch::HEADER_BYTES {
            return Err(BatchError::Malformed(format!("{size} bytes are too few for its header")));
        }
        let batch = Batch(bytes);
        if batch.0[1..CHECKSUM_AT] != [0; 3] {
            return Err(BatchError::Malformed("its reserved bytes are not zero".to_owned()));
        }
        let length = u32::from_le_bytes(batch.field(LENGTH_AT));
        if length as usize != size {
            return Err(BatchError::Malformed(format!("its header says {length} bytes but it has {size}")));
        }
        Ok(batch)
    }

    /// Fills in the header that `bytes` has room for. `body` has summed what follows it.
    pub(crate) fn seal(
        mut bytes: Vec<u8>,
        (version, count): (u8, u32),
        (producer, sequence): (ProducerId, u64),
        body: &Hasher,
    ) -> Batch {
        let length = u32::try_from(bytes.len()).expect("a batch is smaller than 4 GiB");
        bytes[0] = version;
        bytes[LENGTH_AT..COUNT_AT].copy_from_slice(&length.to_le_bytes());
        bytes[COUNT_AT..PRODUCER_AT].copy_from_slice(&count.to_le_bytes());
        bytes[PRODUCER_AT..SEQUENCE_AT].copy_from_slice(&producer.0.to_le_bytes());
        bytes[SEQUENCE_AT..Batch::HEADER_BYTES].copy_from_slice(&sequence.to_le_bytes());
        let checksum = joined(&bytes[LENGTH_AT..Batch::HEADER_BYTES], body);
        bytes[CHECKSUM_AT..LENGTH_AT].copy_from_slice(&checksum.to_le_bytes());
        Batch(bytes.into())
    }

    pub fn bytes(&self) -> &Bytes {
        &self.0
    }

    pub fn into_bytes(self) -> Bytes {
        self.0
    }

    /// The number of events, which may be 0.
    pub fn count(&self) -> u32 {
        u32::from_le_bytes(self.field(COUNT_AT))
    }

    pub fn producer(&self) -> ProducerId {
        ProducerId(u64::from_le_bytes(self.field(PRODUCER_AT)))
    }

    pub fn sequence(&self) -> u64 {
        u64::from_le_bytes(self.field(SEQUENCE_AT))
    }

    /// The header and the [sizes](Attributes::size) of its events.
    pub fn size(&self) -> usize {
        match self.has_blocks() {
            true => Batch::HEADER_BYTES + self.raw_blocks().map(|(header, _)| header.size as usize).sum::<usize>(),
            false => self.0.len(),
        }
    }

    /// The CRC-32 that all of its bytes had at the producer. It is derived from the stated one, so a bit that has
    /// flipped since does not become valid under it.
    pub fn checksum(&self) -> u32 {
        let stated = u32::from_le_bytes(self.field(CHECKSUM_AT));
        joined(&self.0[..LENGTH_AT], &Hasher::new_with_initial_len(stated, (self.0.len() - LENGTH_AT) as u64))
    }

    /// Whether its events are Kafka records.
    pub fn is_kafka(&self) -> bool {
        self.raw_blocks().next().is_some_and(|(header, _)| header.max_timestamp_ms.is_some())
    }

    /// The latest timestamp of its Kafka records.
    pub fn max_timestamp_ms(&self) -> Option<i64> {
        self.raw_blocks().filter_map(|(header, _)| header.max_timestamp_ms).max()
    }

    /// If false, no event has this optional attribute. It looks at no event.
    pub fn may_have(&self, name: &str) -> bool {
        !self.has_blocks() || self.raw_blocks().any(|(header, bytes)| block::may_have(&header, bytes, name))
    }

    /// They share the batch's bytes, and none is empty.
    pub fn blocks(&self) -> impl Iterator<Item = Block> {
        let flat = self.flat_count().map(|count| Block::flat(self.0.slice(Batch::HEADER_BYTES..), count));
        flat.into_iter().chain(self.raw_blocks().map(|(header, bytes)| Block::new(&header, self.0.slice_ref(bytes))))
    }

    /// Borrows each event's attributes. For the data, [open](Block::open) the blocks.
    pub fn iter(&self) -> impl Iterator<Item = Attributes<'_>> {
        let flat = self.flat_count().map(|left| AttributesOf { bytes: self.body(), cursor: Cursor::default(), left });
        let of_block = |(header, bytes): (BlockHeader, _)| AttributesOf {
            bytes,
            cursor: header.start(),
            left: header.count.into(),
        };
        flat.into_iter().chain(self.raw_blocks().map(of_block)).flatten()
    }

    /// A copy of the same events under another producer and sequence. The events are not summed again.
    pub fn with_sequence(&self, producer: ProducerId, sequence: u64) -> Batch {
        // A checksum is linear, so the header's part in it can be taken out.
        let length = self.body().len() as u64;
        let of_header = joined(&self.0[LENGTH_AT..Batch::HEADER_BYTES], &Hasher::new_with_initial_len(0, length));
        let body = Hasher::new_with_initial_len(u32::from_le_bytes(self.field(CHECKSUM_AT)) ^ of_header, length);
        Batch::seal(self.0.to_vec(), (self.0[0], self.count()), (producer, sequence), &body)
    }

    /// The same events in version 1, which is never longer than [`Batch::size`].
    pub fn to_version_1(&self) -> Result<Batch, BlockError> {
        let mut bytes = vec![0; Batch::HEADER_BYTES];
        for block in self.blocks() {
            block.open()?.iter().for_each(|event| event.encode(&mut bytes));
        }
        let mut body = Hasher::new();
        body.update(&bytes[Batch::HEADER_BYTES..]);
        Ok(Batch::seal(bytes, (1, self.count()), (self.producer(), self.sequence()), &body))
    }

    fn has_blocks(&self) -> bool {
        self.0[0] > 1
    }

    fn flat_count(&self) -> Option<u32> {
        Some(self.count()).filter(|&count| count > 0 && !self.has_blocks())
    }

    fn body(&self) -> &[u8] {
        &self.0[Batch::HEADER_BYTES..]
    }

    /// Up to the first whose header is not sound.
    fn raw_blocks(&self) -> impl Iterator<Item = (BlockHeader, &[u8])> {
        let mut rest = if self.has_blocks() { self.body() } else { &[] };
        std::iter::from_fn(move || {
            let header = BlockHeader::read(rest).ok()?;
            Some((header, rest.split_off(..header.length as usize)?))
        })
    }

    fn field<const BYTES: usize>(&self, at: usize) -> [u8; BYTES] {
        *self.0[at..].first_chunk().expect("a batch has a whole header")
    }
}

/// Adds a block to a sum, given the checksum of all but its first bytes.
pub(crate) fn add_block(sum: &mut Hasher, block: &[u8], checksum: u32) {
    sum.update(&block[..SUMMED_FROM]);
    sum.combine(&Hasher::new_with_initial_len(checksum, (block.len() - SUMMED_FROM) as u64));
}

/// The checksum of `front` and then of what `rest` has summed.
fn joined(front: &[u8], rest: &Hasher) -> u32 {
    let mut sum = Hasher::new();
    sum.update(front);
    sum.combine(rest);
    sum.finalize()
}

impl fmt::Debug for Batch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Batch")
            .field("producer", &self.producer())
            .field("sequence", &self.sequence())
            .field("count", &self.count())
            .field("bytes", &self.0.len())
            .finish()
    }
}
