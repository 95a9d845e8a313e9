//! JSON-RPC's errors and A2A's.

use serde_json::{Value, json};
use weirline_agents::TaskError;
use weirline_broker::{Code, Problem};

/// A message may quote a request, but stays short whatever was sent.
const MESSAGE_CHARACTERS: usize = 1024;

#[derive(Clone, Copy, Debug)]
pub(crate) enum Kind {
    Parse,
    InvalidRequest,
    MethodNotFound,
    InvalidParams,
    Internal,
    TaskNotFound,
    TaskNotCancelable,
    PushNotSupported,
    UnsupportedOperation,
    ContentTypeNotSupported,
    ExtendedCardNotConfigured,
    ExtensionRequired,
    VersionNotSupported,
}

impl Kind {
    fn code_and_reason(self) -> (i32, &'static str) {
        match self {
            Kind::Parse => (-32700, "JSON_PARSE"),
            Kind::InvalidRequest => (-32600, "INVALID_REQUEST"),
            Kind::MethodNotFound => (-32601, "METHOD_NOT_FOUND"),
            Kind::InvalidParams => (-32602, "INVALID_PARAMS"),
            Kind::Internal => (-32603, "INTERNAL_ERROR"),
            Kind::TaskNotFound => (-32001, "TASK_NOT_FOUND"),
            Kind::TaskNotCancelable => (-32002, "TASK_NOT_CANCELABLE"),
            Kind::PushNotSupported => (-32003, "PUSH_NOTIFICATION_NOT_SUPPORTED"),
            Kind::UnsupportedOperation => (-32004, "UNSUPPORTED_OPERATION"),
            Kind::ContentTypeNotSupported => (-32005, "CONTENT_TYPE_NOT_SUPPORTED"),
            Kind::ExtendedCardNotConfigured => (-32007, "EXTENDED_AGENT_CARD_NOT_CONFIGURED"),
            Kind::ExtensionRequired => (-32008, "EXTENSION_SUPPORT_REQUIRED"),
            Kind::VersionNotSupported => (-32009, "VERSION_NOT_SUPPORTED"),
        }
    }

    pub(crate) fn because(self, message: impl Into<String>) -> Error {
        Error::Protocol(self, message.into())
    }
}

#[derive(Debug)]
pub(crate) enum Error {
    Protocol(Kind, String),
    /// It gets an HTTP status, unless the answer has begun.
    Broker(Problem),
}

impl Error {
    /// The `error` member of a response.
    pub(crate) fn to_json(&self) -> Value {
        let (kind, message) = match self {
            Error::Protocol(kind, message) => (*kind, message.clone()),
            Error::Broker(problem) => (Kind::Internal, problem.to_string()),
        };
        let (code, reason) = kind.code_and_reason();
        let info = json!({"@type": "type.googleapis.com/google.rpc.ErrorInfo", "reason": reason, "domain": "a2a-protocol.org"});
        json!({"code": code, "message": message.chars().take(MESSAGE_CHARACTERS).collect::<String>(), "data": [info]})
    }
}

impl From<Problem> for Error {
    fn from(problem: Problem) -> Error {
        match problem.code {
            Code::Invalid | Code::InvalidEvent | Code::TooLarge | Code::Conflict => {
                Kind::InvalidParams.because(problem.detail)
            }
            _ => Error::Broker(problem),
        }
    }
}

impl From<TaskError> for Error {
    fn from(error: TaskError) -> Error {
        match error {
            TaskError::NoSuchTask | TaskError::NoSuchPush => Kind::TaskNotFound.because(error.to_string()),
            TaskError::Finished => Kind::UnsupportedOperation.because(error.to_string()),
            TaskError::Problem(problem) => problem.into(),
        }
    }
}
