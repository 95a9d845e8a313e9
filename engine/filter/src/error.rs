//! Why a filter was refused, and where; and why it could not judge an event.

use std::fmt;
use std::sync::Arc;

/// A refused filter.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct FilterError {
    /// The JSON path of the offending value, such as `filters[0].any[2].sql`.
    pub path: String,
    /// Within a SQL expression, the position in characters, from 1.
    pub column: Option<usize>,
    pub cause: Cause,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Cause {
    #[error("{bytes} bytes is over the filter size limit of {limit} bytes (limits.filter_bytes)")]
    TooLarge { bytes: usize, limit: usize },
    #[error("nested deeper than the filter depth limit of {limit} levels (limits.filter_depth)")]
    TooDeep { limit: usize },
    /// The JSON is not a filter.
    #[error("{0}")]
    Shape(String),
    /// The text is not a CloudEvents SQL expression.
    #[error("{0}")]
    Syntax(String),
    /// No function has this name and number of arguments.
    #[error("{0}")]
    MissingFunction(String),
    /// It compiles, but is of no use. The text says why, and what to write instead.
    #[error("no event can match: {0}")]
    NeverMatches(String),
}

impl fmt::Display for FilterError {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.column {
            Some(column) => write!(formatter, "{}, column {column}: {}", self.path, self.cause),
            None => write!(formatter, "{}: {}", self.path, self.cause),
        }
    }
}

impl std::error::Error for FilterError {}

/// Each is displayed as the end of a sentence about a value.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ErrorKind {
    #[error("leads to an overflow or a division by zero")]
    Math,
    #[error("is not a 32-bit integer")]
    CastToInteger,
    #[error("is not a boolean")]
    CastToBoolean,
    #[error("is absent")]
    MissingAttribute,
    #[error("is out of a function's range")]
    FunctionEvaluation,
}

/// The error that kept an event from matching. Making or cloning one allocates nothing, and it holds no event's values.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct EvaluationError {
    pub(crate) kind: ErrorKind,
    pub(crate) attribute: Option<Arc<str>>,
}

impl fmt::Display for EvaluationError {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Some(name) = &self.attribute else { return write!(formatter, "a value in the filter {}", self.kind) };
        let advice = if self.kind == ErrorKind::MissingAttribute { "; test for it first with EXISTS" } else { "" };
        write!(formatter, "the attribute {} {}{advice}", quoted(name), self.kind)
    }
}

impl std::error::Error for EvaluationError {}

/// A user's text as it appears in a message: quoted, escaped and short.
pub(crate) fn quoted(text: &str) -> String {
    match text.char_indices().nth(40) {
        Some((end, _)) => format!("{:?}...", &text[..end]),
        None => format!("{text:?}"),
    }
}
