//! Decoding a request within bounds. A count of three bytes on the wire can stand for a hundred in memory.

use bytes::{Buf, Bytes};
use kafka_protocol::messages::{ApiKey, RequestHeader};
use kafka_protocol::protocol::Decodable;
use kafka_protocol::protocol::buf::{ByteBuf, NotEnoughBytesError};

use crate::errors::Close;

/// The most that a request's numbers and counts may take, apart from its strings and records. It allows a fetch of
/// 15,000 partitions from one core.
const STRUCTURE_BYTES: usize = 512 << 10;
/// About what one number on the wire takes once it is decoded, with its share of the structure around it.
const FIELD_BYTES: usize = 32;

/// A request whose header has been read.
#[derive(Clone)]
pub(crate) struct Request {
    pub key: ApiKey,
    pub header: RequestHeader,
    body: Bounded,
}

impl Request {
    pub fn parse(frame: Bytes) -> Result<Request, Close> {
        let Some(&[key_high, key_low, high, low]) = frame.first_chunk() else {
            return Err(Close::Because("its request is shorter than a header".into()));
        };
        let (number, version) = (i16::from_be_bytes([key_high, key_low]), i16::from_be_bytes([high, low]));
        let key = ApiKey::try_from(number).map_err(|_| Close::Because(format!("{number} is not a Kafka API key")))?;
        let mut body = Bounded { bytes: frame, structure_bytes: STRUCTURE_BYTES, fields: 0 };
        let header = RequestHeader::decode(&mut body, key.request_header_version(version))
            .map_err(|error| Close::Because(format!("the header of its {key:?} request is malformed: {error}")))?;
        Ok(Request { key, header, body })
    }

    pub fn version(&self) -> i16 {
        self.header.request_api_version
    }

    pub fn decode<R: Decodable>(&mut self) -> Result<R, Close> {
        let (key, version) = (self.key, self.version());
        R::decode(&mut self.body, version).map_err(|error| {
            Close::Because(format!("its {key:?} request of version {version} is malformed or lists too much: {error}"))
        })
    }

    /// The memory that what has been decoded takes beside the frame.
    pub fn decoded_bytes(&self) -> usize {
        self.body.fields * FIELD_BYTES
    }
}

/// The decoder takes strings and records as slices of the frame, and reads all else through [`Buf`], which ends early.
#[derive(Clone)]
struct Bounded {
    bytes: Bytes,
    structure_bytes: usize,
    fields: usize,
}

impl Buf for Bounded {
    fn remaining(&self) -> usize {
        self.bytes.len().min(self.structure_bytes)
    }

    fn chunk(&self) -> &[u8] {
        &self.bytes[..self.remaining()]
    }

    fn advance(&mut self, count: usize) {
        self.bytes.advance(count);
        self.structure_bytes -= count;
        self.fields += 1;
    }
}

impl ByteBuf for Bounded {
    fn peek_bytes(&mut self, range: std::ops::Range<usize>) -> Bytes {
        self.bytes.slice(range)
    }

    fn get_bytes(&mut self, size: usize) -> Bytes {
        self.bytes.split_to(size)
    }

    fn try_get_bytes(&mut self, size: usize) -> Result<Bytes, NotEnoughBytesError> {
        self.bytes.try_get_bytes(size)
    }
}
