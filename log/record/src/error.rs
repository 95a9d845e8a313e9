//! Why an event or a batch is refused. Each message is written for the producer's author to read.

use thiserror::Error;

use crate::Compression;

/// Why one event is refused.
#[derive(Clone, Debug, PartialEq, Eq, Error)]
pub enum EventError {
    #[error("the required attribute \"{0}\" is missing")]
    Missing(&'static str),
    #[error("attribute {name:?} {rule}")]
    Attribute { name: String, rule: &'static str },
    #[error("{what} is {size}, over the limit of {limit} (limits.{setting})")]
    TooLarge { what: String, size: usize, limit: usize, setting: &'static str },
    /// Lines and columns count from 1, within the text that was parsed.
    #[error("not a JSON event: {cause} at line {line}, column {column}")]
    Json { cause: String, line: usize, column: usize },
    #[error("{0}")]
    Malformed(String),
}

impl EventError {
    /// Whether a limit refused the event, which HTTP answers with 413 rather than 400.
    pub fn is_too_large(&self) -> bool {
        matches!(self, EventError::TooLarge { .. })
    }

    #[cold]
    pub(crate) fn attribute(name: impl AsRef<[u8]>, rule: &'static str) -> EventError {
        EventError::Attribute { name: excerpt(name.as_ref()), rule }
    }

    #[cold]
    pub(crate) fn malformed(cause: &str) -> EventError {
        EventError::Malformed(cause.to_owned())
    }

    #[cold]
    pub(crate) fn too_large(what: &str, size: usize, limit: usize, setting: &'static str) -> EventError {
        EventError::TooLarge { what: what.to_owned(), size, limit, setting }
    }
}

/// Why a batch, or a run of events, is refused.
#[derive(Clone, Debug, PartialEq, Eq, Error)]
pub enum BatchError {
    #[error("batch format version {0} is not supported; this build reads versions 1 and 2")]
    Version(u8),
    #[error("the batch is {size} bytes, over the limit of {limit} (limits.batch_bytes)")]
    TooLarge { size: usize, limit: usize },
    #[error("the batch is damaged: its checksum is {stated:#010x} but its bytes give {computed:#010x}")]
    Checksum { stated: u32, computed: u32 },
    #[error("the batch is malformed: {0}")]
    Malformed(String),
    #[error("event {index}: {cause}")]
    Event { index: u32, cause: EventError },
}

impl BatchError {
    /// Whether a limit refused the batch, which HTTP answers with 413 rather than 400.
    pub fn is_too_large(&self) -> bool {
        match self {
            BatchError::TooLarge { .. } => true,
            BatchError::Event { cause, .. } => cause.is_too_large(),
            _ => false,
        }
    }

    /// The position of the refused event, from 0, when one event is at fault.
    pub fn index(&self) -> Option<u32> {
        match self {
            BatchError::Event { index, .. } => Some(*index),
            _ => None,
        }
    }
}

/// Why the data of a block's events cannot be read.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Error)]
pub enum BlockError {
    #[error("its block cannot be opened: the bytes do not have their producer's checksum")]
    Checksum,
    #[error("its block cannot be opened: the data is not {bytes} bytes compressed with {compression}")]
    Data { compression: Compression, bytes: u32 },
}

/// The start of a producer's text, so that an error stays short whatever was sent.
pub(crate) fn excerpt(text: &[u8]) -> String {
    const SHOWN_BYTES: usize = 80;
    match text.get(..SHOWN_BYTES) {
        Some(start) if text.len() > SHOWN_BYTES => format!("{}...", String::from_utf8_lossy(start)),
        _ => String::from_utf8_lossy(text).into_owned(),
    }
}
