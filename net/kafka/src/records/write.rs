//! Writing events as record batches, with one copy of their data.

use std::io::Write;

use bytes::{BufMut, Bytes};
use weirline_record::{Batch, Data, EventRef, Offset, Value};

use super::remainder::{self, Parts};
use super::{
    ATTRIBUTE_PREFIX, CHECKSUM, CONTENT_TYPE, DATA_CONTENT_TYPE, HEADER_BYTES, MAGIC, UNCOUNTED_BYTES, checksum, varint,
};

/// A batch ends at this size, so that it is summed while it is in the processor's cache.
const BATCH_BYTES: usize = 256 << 10;
/// About what the binding's headers add to an event.
const BINDING_BYTES: usize = 64;

pub(crate) struct RecordWriter {
    out: Vec<u8>,
    open: Option<OpenBatch>,
    /// Where an event's headers are put together.
    headers: Vec<u8>,
}

struct OpenBatch {
    at: usize,
    first: Offset,
    count: u32,
    epoch: i32,
    first_timestamp: i64,
    highest_timestamp: i64,
}

impl RecordWriter {
    pub fn with_capacity(bytes: usize) -> RecordWriter {
        RecordWriter { out: Vec::with_capacity(bytes), open: None, headers: Vec::new() }
    }

    /// Makes room for the records of `batches`, up to about `limit`.
    pub fn reserve_for<'a>(&mut self, batches: impl Iterator<Item = &'a Batch>, limit: usize) {
        let bytes: usize = batches.map(|batch| batch.size() + batch.count() as usize * BINDING_BYTES).sum();
        self.out.reserve_exact(bytes.min(limit) + 4 * HEADER_BYTES);
    }

    pub fn len(&self) -> usize {
        self.out.len()
    }

    pub fn is_empty(&self) -> bool {
        self.out.is_empty()
    }

    /// A gap in the offsets, or another epoch, starts a new batch.
    pub fn push(&mut self, offset: Offset, stored_ms: u64, epoch: i32, event: EventRef<'_>) {
        if let Some(kafka) = event.kafka() {
            let data = Some(event.data()).filter(|data| !matches!(data, Data::Absent)).map(Data::bytes);
            let (value, headers) = remainder::read(kafka.headers, data);
            return self.record((offset, epoch), kafka.timestamp_ms, kafka.key, value, headers.0);
        }
        let mut headers = std::mem::take(&mut self.headers);
        write_binding(&mut headers, event);
        let content = (event.data() != Data::Absent).then(|| event.content());
        let (key, value) = (event.partition_key().map(str::as_bytes), content.as_deref().map(|data| [data, &[], &[]]));
        self.record((offset, epoch), stored_ms as i64, key, value, &headers);
        self.headers = headers;
    }

    /// Adds a batch without records, as Kafka's compaction leaves them, which takes a client's position to `next`.
    pub fn skip_to(&mut self, next: Offset, epoch: i32) {
        self.close_batch();
        let (at, first) = (self.out.len(), Offset(next.0 - 1));
        self.out.resize(at + HEADER_BYTES, 0);
        self.open = Some(OpenBatch { at, first, count: 0, epoch, first_timestamp: -1, highest_timestamp: -1 });
        self.close_batch();
    }

    pub fn finish(mut self) -> Bytes {
        self.close_batch();
        self.out.into()
    }

    /// `headers` are encoded, with their count.
    fn record(
        &mut self,
        (offset, epoch): (Offset, i32),
        timestamp: i64,
        key: Option<&[u8]>,
        value: Parts<'_>,
        headers: &[u8],
    ) {
        let goes_on = |open: &OpenBatch| {
            (open.first + open.count.into(), open.epoch) == (offset, epoch)
                && self.out.len() - open.at < BATCH_BYTES
                && timestamp.checked_sub(open.first_timestamp).is_some()
        };
        if !self.open.as_ref().is_some_and(goes_on) {
            self.close_batch();
        }
        let out = &mut self.out;
        let open = self.open.get_or_insert_with(|| {
            let at = out.len();
            out.resize(at + HEADER_BYTES, 0);
            OpenBatch { at, first: offset, count: 0, epoch, first_timestamp: timestamp, highest_timestamp: timestamp }
        });
        let (time_step, offset_step) = (timestamp - open.first_timestamp, i64::from(open.count));
        (open.count, open.highest_timestamp) = (open.count + 1, open.highest_timestamp.max(timestamp));

        let value_bytes = value.map(|parts| parts.iter().map(|part| part.len()).sum());
        let fields = varint::field_size(key.map(<[u8]>::len)) + varint::field_size(value_bytes) + headers.len();
        varint::put(out, (1 + varint::size(time_step) + varint::size(offset_step) + fields) as i64);
        out.push(0);
        varint::put(out, time_step);
        varint::put(out, offset_step);
        varint::put_field(out, key);
        varint::put(out, value_bytes.map_or(-1, |bytes| bytes as i64));
        for part in value.into_iter().flatten().filter(|part| !part.is_empty()) {
            out.extend_from_slice(part);
        }
        out.extend_from_slice(headers);
    }

    fn close_batch(&mut self) {
        let Some(open) = self.open.take() else { return };
        let batch = &mut self.out[open.at..];
        let length = batch.len() - UNCOUNTED_BYTES;
        let mut header = &mut batch[..HEADER_BYTES];
        header.put_u64(open.first.0);
        header.put_u32(length as u32);
        header.put_i32(open.epoch);
        header.put_u8(MAGIC);
        // The checksum; no codec, and timestamps of the producer's.
        header.put_bytes(0, 4 + 2);
        header.put_u32(open.count.saturating_sub(1));
        header.put_i64(open.first_timestamp);
        header.put_i64(open.highest_timestamp);
        // No producer id, epoch or sequence.
        header.put_bytes(0xff, 8 + 2 + 4);
        header.put_u32(open.count);
        let sum = checksum(&batch[CHECKSUM.end..]);
        batch[CHECKSUM].copy_from_slice(&sum.to_be_bytes());
    }
}

/// Replaces `out` with the headers of the CloudEvents binding's binary mode.
fn write_binding(out: &mut Vec<u8>, event: EventRef<'_>) {
    out.clear();
    let (mut count, mut has_type) = (0, false);
    let mut put = |prefix: &str, name: &str, value: &[u8]| {
        varint::put(out, (prefix.len() + name.len()) as i64);
        out.extend_from_slice(prefix.as_bytes());
        out.extend_from_slice(name.as_bytes());
        varint::put_field(out, Some(value));
        count += 1;
    };
    for (name, value) in event.attributes() {
        let mut digits = std::io::Cursor::new([0; 11]);
        let text = match value {
            Value::String(text) => text.as_bytes(),
            other => {
                write!(digits, "{other}").expect("an integer of 32 bits has at most 11 characters");
                &digits.get_ref()[..digits.position() as usize]
            }
        };
        has_type |= name == DATA_CONTENT_TYPE;
        if name == DATA_CONTENT_TYPE { put("", CONTENT_TYPE, text) } else { put(ATTRIBUTE_PREFIX, name, text) }
    }
    if !has_type && matches!(event.data(), Data::Json(_)) {
        put("", CONTENT_TYPE, b"application/json");
    }
    varint::put(out, count);
    out.rotate_right(varint::size(count));
}
