//! Records of any bytes, in a batch whose header and checksum are right.

use bytes::BufMut;
use weirline_record::{Batch, Limits, Offset};

use super::codecs::Codecs;
use super::read::take_record;
use super::{CHECKSUM, Destination, HEADER_BYTES, MAGIC, Record, RecordWriter, Transcoder, UNCOUNTED_BYTES, checksum};

/// Small, so that short inputs reach each limit.
const LIMITS: Limits = Limits { event_bytes: 2048, batch_bytes: 8000, attributes: 16, attribute_value_bytes: 256 };

/// A batch with no producer, whose first timestamp is 0.
pub(super) fn wrap(attributes: u16, count: u32, records: &[u8]) -> Vec<u8> {
    let mut batch = vec![0; 8];
    batch.put_u32((HEADER_BYTES + records.len() - UNCOUNTED_BYTES) as u32);
    batch.put_i32(-1);
    batch.put_u8(MAGIC);
    batch.put_u32(0);
    batch.put_u16(attributes);
    batch.put_u32(count.wrapping_sub(1));
    batch.put_bytes(0, 16);
    batch.put_bytes(0xff, 14);
    batch.put_u32(count);
    batch.extend_from_slice(records);
    let sum = checksum(&batch[CHECKSUM.end..]);
    batch[CHECKSUM].copy_from_slice(&sum.to_be_bytes());
    batch
}

/// What a consumer is sent of `batch`.
pub(super) fn fetched(batch: &Batch) -> bytes::Bytes {
    let (mut writer, mut offset) = (RecordWriter::with_capacity(0), Offset(0));
    for block in batch.blocks() {
        for event in block.open().expect("the block is sound").iter() {
            writer.push(offset, 0, 0, event);
            offset = offset + 1;
        }
    }
    writer.finish()
}

/// Of uncompressed batches that follow one another.
pub(super) fn records_in(mut batches: &[u8]) -> Vec<Record<'_>> {
    let mut records = Vec::new();
    while !batches.is_empty() {
        let number = |at: usize| i64::from_be_bytes(*batches[at..].first_chunk().expect("a header is longer"));
        let (length, first_timestamp_ms) = ((number(8) >> 32) as usize + UNCOUNTED_BYTES, number(27));
        let mut rest = &batches.split_off(..length).expect("the batch is whole")[HEADER_BYTES..];
        while !rest.is_empty() {
            records.push(take_record(&mut rest, first_timestamp_ms).expect("the record is sound"));
        }
    }
    records
}

pub(crate) fn round_trip(codec: u8, count: u32, records: &[u8]) {
    let destination = Destination { topic: "t", is_stray: &|_| false, limits: &LIMITS, random: 1 };
    let Ok(stored) = Transcoder::default().transcode(&wrap(codec.into(), count, records), &destination) else { return };
    Batch::validate(stored.batch.bytes().clone(), &Limits::FORMAT).expect("what is built is valid");
    let mut codecs = Codecs::default();
    let sent = wrap(0, count, codecs.open(codec.into(), records, LIMITS.batch_bytes).expect("it was opened before"));
    assert_eq!(records_in(&fetched(&stored.batch)), records_in(&sent));
}
