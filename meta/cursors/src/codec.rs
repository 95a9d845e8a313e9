//! The bytes of a cursor group's entries and snapshots: a format version, then postcard.

use bytes::Bytes;
use serde::Serialize;
use serde::de::DeserializeOwned;

/// Format 1 had no cursor groups.
const VERSION: u8 = 2;

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum DecodeError {
    #[error("cursor format {0} is newer than this build's {VERSION}; upgrade weirline")]
    Newer(u8),
    #[error("malformed cursors: {0}")]
    Malformed(String),
}

pub(crate) fn encode(value: &impl Serialize) -> Bytes {
    postcard::to_extend(value, vec![VERSION]).expect("cursor types serialise without failing").into()
}

pub(crate) fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, DecodeError> {
    match bytes.split_first() {
        Some((&VERSION, body)) => postcard::from_bytes(body).map_err(|error| DecodeError::Malformed(error.to_string())),
        Some((&version, _)) if version > VERSION => Err(DecodeError::Newer(version)),
        _ => Err(DecodeError::Malformed("no format version".into())),
    }
}
