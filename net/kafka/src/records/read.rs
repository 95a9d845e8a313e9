//! Reading a producer's record batch into a batch of events, with one copy of each value.

use bytes::Buf;
use kafka_protocol::ResponseError;
use weirline_broker::{Problem, kafka_sequence};
use weirline_record::{Batch, Limits, ProducerId};

use super::codecs::Codecs;
use super::mapping::Mapper;
use super::{CHECKSUM, HEADER_BYTES, Headers, MAGIC, Record, UNCOUNTED_BYTES, checksum, varint};
use crate::errors::Refusal;
use crate::transactions;

const CODEC: u16 = 0b111;
const TRANSACTIONAL_OR_CONTROL: u16 = 0b11_0000;
/// No record is shorter.
const LEAST_RECORD_BYTES: usize = 7;
/// About what an event takes beyond its record.
const ADDED_BYTES: usize = 64;
/// The last fields of the header: the producer, its epoch, the first sequence and the count.
const SEQUENCES_BYTES: usize = 18;

/// Where a batch is going.
pub(crate) struct Destination<'a> {
    pub topic: &'a str,
    /// Whether a key belongs to another partition.
    pub is_stray: &'a dyn Fn(&[u8]) -> bool,
    pub limits: &'a Limits,
    /// Makes the ids of records that have none.
    pub random: u64,
}

pub(crate) struct Transcoded {
    pub batch: Batch,
    pub has_stray_key: bool,
}

#[derive(Default)]
pub(crate) struct Transcoder {
    codecs: Codecs,
}

struct Header {
    codec: u16,
    first_timestamp_ms: i64,
    producer: ProducerId,
    sequence: u64,
    count: usize,
}

/// The records of a batch, as an idempotent producer counts them. They are read without a check of the batch.
#[derive(Clone, Copy)]
pub(crate) struct Sequences {
    /// With its epoch.
    producer: (i64, i16),
    first: i32,
    count: i32,
}

impl Sequences {
    pub fn of(bytes: &[u8]) -> Option<Sequences> {
        let mut fields = bytes.get(HEADER_BYTES - SEQUENCES_BYTES..HEADER_BYTES)?;
        let (producer, first, count) = ((fields.get_i64(), fields.get_i16()), fields.get_i32(), fields.get_i32());
        (producer.0 > 0).then_some(Sequences { producer, first, count })
    }

    pub fn follow(self, before: Sequences) -> bool {
        self.producer == before.producer && self.first == before.first.wrapping_add(before.count) & i32::MAX
    }
}

fn invalid(detail: &str) -> Refusal {
    Refusal::new(ResponseError::InvalidRecord, detail)
}

impl Transcoder {
    pub fn transcode(&mut self, bytes: &[u8], destination: &Destination<'_>) -> Result<Transcoded, Refusal> {
        let header = Header::read(bytes)?;
        let mut rest = self.codecs.open(header.codec, &bytes[HEADER_BYTES..], destination.limits.batch_bytes)?;
        let miscounted = || invalid("the batch does not have as many records as it says");
        if header.count > rest.len() / LEAST_RECORD_BYTES {
            return Err(miscounted());
        }
        let room = (rest.len() + header.count * ADDED_BYTES).min(destination.limits.batch_bytes);
        let mut mapper = Mapper::new(destination, room);
        for index in 0..header.count {
            let record = take_record(&mut rest, header.first_timestamp_ms);
            mapper
                .push(record.ok_or_else(|| invalid(&format!("record {index} is malformed")))?)
                .map_err(Problem::from)?;
        }
        if rest.is_empty() { Ok(mapper.finish(header.producer, header.sequence)) } else { Err(miscounted()) }
    }
}

impl Header {
    fn read(bytes: &[u8]) -> Result<Header, Refusal> {
        if bytes.get(CHECKSUM.start - 1).is_some_and(|&magic| magic != MAGIC) {
            let detail = "only record batches of version 2, as since Kafka 0.11, are taken";
            return Err(Refusal::new(ResponseError::UnsupportedForMessageFormat, detail));
        }
        if bytes.len() < HEADER_BYTES || (&bytes[8..]).get_u32() as usize != bytes.len() - UNCOUNTED_BYTES {
            return Err(invalid("a partition's records must be exactly one batch"));
        }
        let mut fields = &bytes[CHECKSUM.start..];
        if fields.get_u32() != checksum(fields) {
            return Err(Refusal::new(ResponseError::CorruptMessage, "the batch's checksum does not match"));
        }
        let (attributes, last_step, first_timestamp_ms) = (fields.get_u16(), fields.get_i32(), fields.get_i64());
        // Its highest timestamp, which is found again from the records.
        fields.advance(8);
        let (producer, epoch, sequence, count) =
            (fields.get_i64(), fields.get_i16(), fields.get_i32(), fields.get_i32());
        if attributes & TRANSACTIONAL_OR_CONTROL != 0 {
            return Err(invalid(transactions::REFUSAL));
        }
        if count < 1 || last_step != count - 1 {
            return Err(invalid("a batch must have records, with offsets that follow one another"));
        }
        // Some clients that are not idempotent send a producer of 0, which is never given out.
        let (producer, sequence) = match (producer, u16::try_from(epoch), u32::try_from(sequence)) {
            (..=0, ..) => (0, 0),
            (_, Ok(epoch), Ok(sequence)) => (producer as u64, kafka_sequence(epoch, sequence)),
            _ => return Err(invalid("a batch with a producer id must have an epoch and a sequence")),
        };
        let (codec, producer, count) = (attributes & CODEC, ProducerId(producer), count as usize);
        Ok(Header { codec, first_timestamp_ms, producer, sequence, count })
    }
}

#[inline]
pub(super) fn take_record<'a>(rest: &mut &'a [u8], first_timestamp_ms: i64) -> Option<Record<'a>> {
    // Its first byte is for attributes, of which there are none.
    let mut fields = varint::take_field(rest)??.get(1..)?;
    let timestamp_ms = first_timestamp_ms.wrapping_add(varint::take(&mut fields)?);
    // Its offset, which is the broker's to give.
    varint::take(&mut fields)?;
    let (key, value) = (varint::take_field(&mut fields)?, varint::take_field(&mut fields)?);
    Some(Record { timestamp_ms, key, value, headers: Headers::checked(fields)? })
}
