//! The batch: a checksummed header and a run of events, the same bytes on the wire, on disk and between replicas.
//!
//! It holds no offset and no time, so a broker stores it without changing a byte.

use std::fmt;

use bytes::Bytes;

use crate::events::check_run;
use crate::{BatchError, EventRef, EventRefs, Events, Limits, ProducerId};

const VERSION: u8 = 1;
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

    /// Checks the header, the checksum and every event, in place.
    pub fn validate(bytes: Bytes, limits: &Limits) -> Result<Batch, BatchError> {
        if bytes.len() > limits.batch_bytes {
            return Err(BatchError::TooLarge { size: bytes.len(), limit: limits.batch_bytes });
        }
        let batch = Batch::trusted(bytes)?;
        let stated = u32::from_le_bytes(batch.field(CHECKSUM_AT));
        let computed = crc32fast::hash(&batch.0[LENGTH_AT..]);
        if stated != computed {
            return Err(BatchError::Checksum { stated, computed });
        }
        check_run(&batch.0[Batch::HEADER_BYTES..], batch.count(), limits)?;
        Ok(batch)
    }

    /// Checks the header alone: for bytes that were validated before and have been under a checksum since.
    pub fn trusted(bytes: Bytes) -> Result<Batch, BatchError> {
        let size = bytes.len();
        if let Some(&version) = bytes.first().filter(|&&version| version != VERSION) {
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

    pub fn events(&self) -> Events {
        Events::trusted(self.0.slice(Batch::HEADER_BYTES..), self.count())
    }

    /// Borrows each event.
    pub fn iter(&self) -> EventRefs<'_> {
        EventRefs(&self.0[Batch::HEADER_BYTES..])
    }

    /// A copy of the same events under another producer and sequence.
    pub fn with_sequence(&self, producer: ProducerId, sequence: u64) -> Batch {
        BatchBuilder { bytes: self.0.to_vec(), count: self.count() }.finish(producer, sequence)
    }

    fn field<const BYTES: usize>(&self, at: usize) -> [u8; BYTES] {
        *self.0[at..].first_chunk().expect("a batch has a whole header")
    }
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

/// Gathers events into a batch. The caller watches [`len`](Self::len) to stay within its limit.
pub struct BatchBuilder {
    bytes: Vec<u8>,
    count: u32,
}

impl BatchBuilder {
    pub fn new() -> BatchBuilder {
        BatchBuilder::with_capacity(0)
    }

    /// With room for `event_bytes` of encoded events.
    pub fn with_capacity(event_bytes: usize) -> BatchBuilder {
        let mut bytes = Vec::with_capacity(Batch::HEADER_BYTES + event_bytes);
        bytes.resize(Batch::HEADER_BYTES, 0);
        BatchBuilder { bytes, count: 0 }
    }

    #[inline]
    pub fn push(&mut self, event: EventRef<'_>) {
        self.bytes.extend_from_slice(event.encoded());
        self.count += 1;
    }

    pub fn count(&self) -> u32 {
        self.count
    }

    /// The size in bytes that the batch would have now, header included.
    pub fn len(&self) -> usize {
        self.bytes.len()
    }

    /// Whether no event has been pushed.
    pub fn is_empty(&self) -> bool {
        self.count == 0
    }

    /// # Panics
    /// If the batch has reached 4 GiB, which no limit allows.
    pub fn finish(self, producer: ProducerId, sequence: u64) -> Batch {
        let BatchBuilder { mut bytes, count } = self;
        let length = u32::try_from(bytes.len()).expect("a batch is smaller than 4 GiB");
        bytes[0] = VERSION;
        bytes[LENGTH_AT..COUNT_AT].copy_from_slice(&length.to_le_bytes());
        bytes[COUNT_AT..PRODUCER_AT].copy_from_slice(&count.to_le_bytes());
        bytes[PRODUCER_AT..SEQUENCE_AT].copy_from_slice(&producer.0.to_le_bytes());
        bytes[SEQUENCE_AT..Batch::HEADER_BYTES].copy_from_slice(&sequence.to_le_bytes());
        let checksum = crc32fast::hash(&bytes[LENGTH_AT..]);
        bytes[CHECKSUM_AT..LENGTH_AT].copy_from_slice(&checksum.to_le_bytes());
        Batch(bytes.into())
    }
}

impl Default for BatchBuilder {
    fn default() -> BatchBuilder {
        BatchBuilder::new()
    }
}
