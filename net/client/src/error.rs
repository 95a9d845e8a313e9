//! What can go wrong, and for a publish, whether the event may have been stored all the same.

use weirline_wire::{Code, Failure, WireError};

/// Why an operation failed.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The server refused. [`Failure::code`] is stable.
    #[error("{0}")]
    Server(Failure),
    /// No server could be reached, or the connection broke.
    #[error("{0}")]
    Unreachable(String),
    /// The deadline passed. The text gives the last obstacle.
    #[error("timed out: {0}")]
    Timeout(String),
    /// The server's answer makes no sense to this SDK.
    #[error("unexpected answer from the server: {0}")]
    Protocol(String),
    /// An option cannot be used.
    #[error("{0}")]
    Options(String),
    /// The event is not a valid CloudEvent, or is over a limit.
    #[error("invalid event: {0}")]
    InvalidEvent(String),
    /// The producer or consumer has been closed.
    #[error("already closed")]
    Closed,
}

impl Error {
    /// The server's error code, if the server refused.
    pub fn code(&self) -> Option<Code> {
        match self {
            Error::Server(failure) => Some(failure.code),
            _ => None,
        }
    }

    /// Whether the same request may succeed later or elsewhere.
    pub fn is_transient(&self) -> bool {
        match self {
            Error::Server(failure) => failure.code.is_transient(),
            Error::Unreachable(_) | Error::Timeout(_) => true,
            _ => false,
        }
    }
}

impl From<WireError> for Error {
    fn from(error: WireError) -> Error {
        Error::Protocol(error.to_string())
    }
}

/// Why an event has no position.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum PublishError {
    /// The event is not stored and never will be. Sending it again makes no duplicate.
    #[error("rejected: {0}")]
    Rejected(Error),
    /// The event may be stored. Sending it again may make a duplicate, unless the topic has a dedup window.
    #[error("outcome unknown: {0}")]
    Unknown(Error),
}

impl PublishError {
    /// What stood in the way.
    pub fn cause(&self) -> &Error {
        match self {
            PublishError::Rejected(cause) | PublishError::Unknown(cause) => cause,
        }
    }
}
