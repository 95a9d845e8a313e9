//! The bytes of metadata entries and snapshots: a format version, then postcard.
//!
//! Postcard names nothing, so an enum of a released format may only gain variants at its end, and a struct only fields
//! that go through [`since_2`]. An entry of a released format must apply exactly as it did in that release: one replica
//! may have it in a snapshot while another still has it in its log.

use std::cell::Cell;

use bytes::Bytes;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::format1;

/// The newest format of metadata entries and snapshots that this build reads, and the one it writes.
pub const FORMAT_VERSION: u8 = 2;

thread_local! {
    /// The format of the bytes that this thread is decoding or encoding. Serde's derives have no other way to be told.
    static FORMAT: Cell<u8> = const { Cell::new(FORMAT_VERSION) };
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum DecodeError {
    #[error("metadata format {0} is newer than this build's {FORMAT_VERSION}; upgrade weirline")]
    Newer(u8),
    #[error("malformed metadata: {0}")]
    Malformed(String),
}

fn in_format<T>(version: u8, work: impl FnOnce() -> T) -> T {
    FORMAT.set(version);
    let done = work();
    FORMAT.set(FORMAT_VERSION);
    done
}

pub(crate) fn encode(value: &impl Serialize) -> Bytes {
    encode_as(FORMAT_VERSION, value)
}

pub(crate) fn encode_as(version: u8, value: &impl Serialize) -> Bytes {
    let bytes = in_format(version, || postcard::to_extend(value, vec![version]));
    bytes.expect("metadata types serialise without failing").into()
}

pub(crate) fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, DecodeError> {
    match bytes.split_first() {
        Some((&version @ format1::VERSION..=FORMAT_VERSION, body)) => {
            in_format(version, || postcard::from_bytes(body)).map_err(|error| DecodeError::Malformed(error.to_string()))
        }
        Some((&version, _)) if version > FORMAT_VERSION => Err(DecodeError::Newer(version)),
        _ => Err(DecodeError::Malformed("no format version".into())),
    }
}

/// A field that format 2 added. Older data lacks it, and it then has its default: `#[serde(with = "since_2")]`.
pub(crate) mod since_2 {
    use serde::{Deserialize, Deserializer, Serialize, Serializer};

    use super::FORMAT;

    pub(crate) fn serialize<S: Serializer, T: Serialize>(value: &T, bytes: S) -> Result<S::Ok, S::Error> {
        if FORMAT.get() < 2 { bytes.serialize_unit() } else { value.serialize(bytes) }
    }

    pub(crate) fn deserialize<'de, D: Deserializer<'de>, T: Deserialize<'de> + Default>(
        bytes: D,
    ) -> Result<T, D::Error> {
        if FORMAT.get() < 2 { Ok(T::default()) } else { T::deserialize(bytes) }
    }
}

#[cfg(test)]
mod tests {
    use serde::Deserialize;

    use super::*;

    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    struct Grown {
        first: u8,
        #[serde(with = "since_2")]
        added: Option<u8>,
        last: u8,
    }

    #[test]
    fn field_of_format_2_has_its_default_in_format_1() {
        assert_eq!(decode(&[1, 7, 9]), Ok(Grown { first: 7, added: None, last: 9 }));
        let grown = Grown { first: 7, added: Some(8), last: 9 };
        assert_eq!(encode_as(1, &grown)[..], [1, 7, 9]);
        assert_eq!(decode(&encode(&grown)), Ok(grown));
    }
}
