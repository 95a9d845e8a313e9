//! Kafka's record batches, and how a record and an event stand for each other. `docs/kafka.md` gives the rules.

mod varint;
mod write;

pub(crate) use write::RecordWriter;

/// The bytes before a batch's first record.
const HEADER_BYTES: usize = 61;
/// Where a batch's checksum lies. It covers all that follows it.
const CHECKSUM: std::ops::Range<usize> = 17..21;
/// A batch's length does not count its first offset and that length itself.
const UNCOUNTED_BYTES: usize = 12;
const MAGIC: u8 = 2;

/// Begins the header of a CloudEvents attribute.
const ATTRIBUTE_PREFIX: &str = "ce_";
const CONTENT_TYPE: &str = "content-type";
const DATA_CONTENT_TYPE: &str = "datacontenttype";

/// CRC-32C.
fn checksum(bytes: &[u8]) -> u32 {
    crc_fast::crc32_iscsi(bytes)
}
