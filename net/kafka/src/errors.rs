//! The engine's problems as Kafka's error codes, and the reasons for closing a connection.

use std::io;

use kafka_protocol::ResponseError;
use kafka_protocol::protocol::StrBytes;
use weirline_broker::{Code, Problem};

/// A message may repeat a client's text, and must fit a string of the protocol.
const MESSAGE_BYTES: usize = 1000;

/// Why a connection ends. The protocol has no way to tell its client.
#[derive(Debug)]
pub(crate) enum Close {
    /// The client has left or is idle, or the node is stopping.
    Quietly,
    /// For the node's log.
    Because(String),
}

impl From<io::Error> for Close {
    fn from(_: io::Error) -> Close {
        Close::Quietly
    }
}

impl From<Problem> for Close {
    fn from(problem: Problem) -> Close {
        Close::Because(problem.detail)
    }
}

/// The error for one topic or partition of a request.
#[derive(Clone, Debug)]
pub(crate) struct Refusal {
    pub error: ResponseError,
    pub detail: String,
}

impl Refusal {
    pub fn new(error: ResponseError, detail: impl Into<String>) -> Refusal {
        Refusal { error, detail: detail.into() }
    }

    /// The code and the message that tell of `result`.
    pub fn told<T>(result: &Result<T, Refusal>) -> (i16, Option<StrBytes>) {
        result.as_ref().err().map_or((0, None), |refusal| (refusal.error.code(), Some(text(&*refusal.detail))))
    }
}

impl From<Problem> for Refusal {
    fn from(problem: Problem) -> Refusal {
        Refusal { error: of_topic(&problem), detail: problem.detail }
    }
}

/// Whatever may pass by itself gets a code that clients retry, and nothing else does.
pub(crate) fn of_topic(problem: &Problem) -> ResponseError {
    match problem.code {
        Code::NotFound => ResponseError::UnknownTopicOrPartition,
        Code::Unauthenticated | Code::Forbidden => ResponseError::TopicAuthorizationFailed,
        Code::Invalid => ResponseError::InvalidTopicException,
        Code::InvalidEvent | Code::MediaType => ResponseError::InvalidRecord,
        Code::TooLarge => ResponseError::MessageTooLarge,
        // Clients take the next code to mean that nothing was stored.
        Code::Unavailable | Code::Timeout if problem.outcome_unknown() => ResponseError::NotEnoughReplicasAfterAppend,
        Code::NotLeader | Code::Unavailable | Code::Timeout | Code::Redirect => ResponseError::NotLeaderOrFollower,
        Code::Fenced | Code::DiskFull | Code::Archive => ResponseError::KafkaStorageError,
        Code::OutOfSequence => ResponseError::OutOfOrderSequenceNumber,
        // A partition says so only of a Kafka producer's earlier epoch.
        Code::UnknownProducer => ResponseError::InvalidProducerEpoch,
        _ => ResponseError::PolicyViolation,
    }
}

pub(crate) fn message(problem: &Problem) -> Option<StrBytes> {
    Some(text(&*problem.detail))
}

pub(crate) fn text(text: impl Into<String>) -> StrBytes {
    let mut text = text.into();
    text.truncate(text.floor_char_boundary(MESSAGE_BYTES));
    text.into()
}
