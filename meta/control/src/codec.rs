//! The bytes of metadata entries and snapshots: a format version, then postcard.
//!
//! Postcard names nothing, so an enum of a released format may only gain variants at its end, and a struct only fields
//! that are read through [`since_2`]. An entry of a released format must apply exactly as it did in that release: one
//! replica may have it in a snapshot while another still has it in its log.

use std::cell::Cell;

use bytes::Bytes;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer, Serialize};

/// The newest format of metadata entries and snapshots that this build reads, and the one it writes.
pub const FORMAT_VERSION: u8 = 2;
/// The oldest format whose stored data this build opens.
pub(crate) const OLDEST_STORED_VERSION: u8 = 1;

thread_local! {
    /// The format of the bytes that this thread is decoding. Serde's derives have no other way to be told.
    static DECODING: Cell<u8> = const { Cell::new(FORMAT_VERSION) };
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum DecodeError {
    #[error("metadata format {0} is newer than this build's {FORMAT_VERSION}; upgrade weirline")]
    Newer(u8),
    #[error("malformed metadata: {0}")]
    Malformed(String),
}

pub(crate) fn encode(value: &impl Serialize) -> Bytes {
    postcard::to_extend(value, vec![FORMAT_VERSION]).expect("metadata types serialise without failing").into()
}

pub(crate) fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, DecodeError> {
    match bytes.split_first() {
        Some((&version @ OLDEST_STORED_VERSION..=FORMAT_VERSION, body)) => {
            DECODING.set(version);
            let value = postcard::from_bytes(body);
            DECODING.set(FORMAT_VERSION);
            value.map_err(|error| DecodeError::Malformed(error.to_string()))
        }
        Some((&version, _)) if version > FORMAT_VERSION => Err(DecodeError::Newer(version)),
        _ => Err(DecodeError::Malformed("no format version".into())),
    }
}

/// Reads a field that format 2 added, which in older data has its default: `#[serde(deserialize_with = "since_2")]`.
pub(crate) fn since_2<'de, D: Deserializer<'de>, T: Deserialize<'de> + Default>(bytes: D) -> Result<T, D::Error> {
    if DECODING.get() < 2 { Ok(T::default()) } else { T::deserialize(bytes) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    struct Grown {
        first: u8,
        #[serde(deserialize_with = "since_2")]
        added: Option<u8>,
        last: u8,
    }

    #[test]
    fn field_of_format_2_has_its_default_in_format_1() {
        assert_eq!(decode(&[1, 7, 9]), Ok(Grown { first: 7, added: None, last: 9 }));
        let grown = Grown { first: 7, added: Some(8), last: 9 };
        assert_eq!(decode(&encode(&grown)), Ok(grown));
    }
}
