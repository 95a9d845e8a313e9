//! Kafka's record batches, and how a record and an event stand for each other. `docs/kafka.md` gives the rules.
//!
//! A record is stored as an event whose data is its value, with its key, timestamp and headers beside the attributes.

mod codecs;
#[cfg(any(test, feature = "fuzzing"))]
pub(crate) mod fuzz;
mod mapping;
mod read;
mod remainder;
#[cfg(test)]
mod tests;
mod varint;
mod write;

pub(crate) use read::{Destination, Sequences, Transcoder};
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

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Record<'a> {
    timestamp_ms: i64,
    key: Option<&'a [u8]>,
    value: Option<&'a [u8]>,
    headers: Headers<'a>,
}

/// A record's headers as Kafka encodes them: their count, then each name and value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Headers<'a>(&'a [u8]);

impl<'a> Headers<'a> {
    const NONE: Headers<'static> = Headers(&[0]);

    #[inline]
    fn checked(bytes: &'a [u8]) -> Option<Headers<'a>> {
        let mut rest = bytes;
        for _ in 0..u32::try_from(varint::take(&mut rest)?).ok()? {
            varint::take_field(&mut rest)??;
            varint::take_field(&mut rest)?;
        }
        rest.is_empty().then_some(Headers(bytes))
    }

    fn iter(self) -> impl Iterator<Item = (&'a [u8], Option<&'a [u8]>)> {
        let mut rest = self.0;
        varint::take(&mut rest);
        std::iter::from_fn(move || Some((varint::take_field(&mut rest)??, varint::take_field(&mut rest)?)))
    }
}

/// CRC-32C.
fn checksum(bytes: &[u8]) -> u32 {
    crc_fast::crc32_iscsi(bytes)
}
