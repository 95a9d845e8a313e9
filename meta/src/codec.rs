//! The bytes of metadata entries and snapshots: a format version, then postcard.
//!
//! Postcard names nothing, so a released type may only gain enum variants at its end. Any other change needs a new
//! [`FORMAT_VERSION`] and a migration.

use bytes::Bytes;
use serde::Serialize;
use serde::de::DeserializeOwned;

/// The newest format of metadata entries and snapshots that this build reads, and the one it writes.
pub const FORMAT_VERSION: u8 = 1;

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
        Some((&FORMAT_VERSION, body)) => postcard::from_bytes(body).map_err(|e| DecodeError::Malformed(e.to_string())),
        Some((&version, _)) if version > FORMAT_VERSION => Err(DecodeError::Newer(version)),
        _ => Err(DecodeError::Malformed("no format version".into())),
    }
}
