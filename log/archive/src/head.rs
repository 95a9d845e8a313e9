//! What a run or a page begins with: a mark, a checksum, a length, a version, and a postcard encoding.
//!
//! All before the encoding is the same in every version, which is how a newer object is told from a damaged one.

use bytes::Buf;
use serde::Serialize;
use serde::de::DeserializeOwned;

const VERSION: u8 = 1;
const MARK_BYTES: usize = 8;
/// The checksum covers the head from here on.
const LENGTH_AT: usize = 12;
const VERSION_AT: usize = 16;
const MOST_BYTES: usize = 64 << 20;

pub(crate) type Mark = [u8; MARK_BYTES];

/// Why bytes were not read as a run or a page.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum RunError {
    #[error("it is damaged: {0}")]
    Damaged(&'static str),
    #[error("it has archive format {0}, which this build does not read; upgrade weirline")]
    Version(u8),
}

pub(crate) const CUT_SHORT: RunError = RunError::Damaged("it is cut short");
pub(crate) const MALFORMED: RunError = RunError::Damaged("its parts do not fit together");
pub(crate) const MISMATCH: RunError = RunError::Damaged("a checksum does not match");

/// The head, and its checksum.
pub(crate) fn encode(mark: &Mark, value: &impl Serialize) -> (Vec<u8>, u32) {
    let start = [&mark[..], &[0; VERSION_AT - MARK_BYTES], &[VERSION]].concat();
    let mut bytes = postcard::to_extend(value, start).expect("a Vec takes any length");
    let length = bytes.len() as u32;
    bytes[LENGTH_AT..VERSION_AT].copy_from_slice(&length.to_le_bytes());
    let checksum = crc32fast::hash(&bytes[LENGTH_AT..]);
    bytes[MARK_BYTES..LENGTH_AT].copy_from_slice(&checksum.to_le_bytes());
    (bytes, checksum)
}

/// The checksum and the length that the head at the start of `bytes` claims.
pub(crate) fn claims(mark: &Mark, bytes: &[u8]) -> Result<(u32, usize), RunError> {
    let fixed = bytes.get(..VERSION_AT).ok_or(CUT_SHORT)?;
    let mut fields = fixed.strip_prefix(mark).ok_or(RunError::Damaged("it does not begin as it should"))?;
    let (checksum, length) = (fields.get_u32_le(), fields.get_u32_le() as usize);
    if (VERSION_AT + 1..=MOST_BYTES).contains(&length) { Ok((checksum, length)) } else { Err(MALFORMED) }
}

pub(crate) fn decode<T: DeserializeOwned>(mark: &Mark, bytes: &[u8]) -> Result<T, RunError> {
    let (checksum, length) = claims(mark, bytes)?;
    let head = bytes.get(..length).ok_or(CUT_SHORT)?;
    if crc32fast::hash(&head[LENGTH_AT..]) != checksum {
        return Err(MISMATCH);
    }
    match head[VERSION_AT] {
        VERSION => postcard::from_bytes(&head[VERSION_AT + 1..]).map_err(|_| MALFORMED),
        other => Err(RunError::Version(other)),
    }
}
