//! The three types, the casts between them, and what a failed evaluation gives.

use std::borrow::Cow;

pub use crate::error::ErrorKind;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Value<'a> {
    String(Cow<'a, str>),
    Integer(i32),
    Boolean(bool),
}

/// An evaluation error. The language is total, so a failed expression still has a value.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Failure<'a> {
    pub kind: ErrorKind,
    pub value: Value<'a>,
}

pub(crate) type Outcome<'a> = Result<Value<'a>, Failure<'a>>;

#[derive(Clone, Copy, Debug)]
pub(crate) enum Type {
    String,
    Integer,
    Boolean,
}

impl Type {
    /// A failure whose value is this type's zero.
    pub(crate) fn failure(self, kind: ErrorKind) -> Failure<'static> {
        let value = match self {
            Self::String => Value::String(Cow::Borrowed("")),
            Self::Integer => Value::Integer(0),
            Self::Boolean => Value::Boolean(false),
        };
        Failure { kind, value }
    }
}

impl<'a> Value<'a> {
    pub(crate) fn into_text(self) -> Cow<'a, str> {
        match self {
            Self::String(text) => text,
            Self::Integer(number) => Cow::Owned(number.to_string()),
            Self::Boolean(truth) => Cow::Borrowed(if truth { "true" } else { "false" }),
        }
    }

    pub(crate) fn to_integer(&self) -> Result<i32, ErrorKind> {
        match self {
            Self::String(text) => text.parse().map_err(|_| ErrorKind::CastToInteger),
            Self::Integer(number) => Ok(*number),
            Self::Boolean(truth) => Ok(i32::from(*truth)),
        }
    }

    pub(crate) fn to_boolean(&self) -> Result<bool, ErrorKind> {
        match self {
            Self::String(text) if text.eq_ignore_ascii_case("true") => Ok(true),
            Self::String(text) if text.eq_ignore_ascii_case("false") => Ok(false),
            Self::String(_) => Err(ErrorKind::CastToBoolean),
            Self::Integer(number) => Ok(*number != 0),
            Self::Boolean(truth) => Ok(*truth),
        }
    }

    /// Whether this value, cast to the type of `target`, equals it.
    pub(crate) fn equals(&self, target: &Value<'_>) -> Result<bool, ErrorKind> {
        Ok(match target {
            Value::String(text) => match self {
                Self::String(own) => own == text,
                other => other.clone().into_text() == *text,
            },
            Value::Integer(number) => self.to_integer()? == *number,
            Value::Boolean(truth) => self.to_boolean()? == *truth,
        })
    }
}

impl<'a> From<weirline_record::Value<'a>> for Value<'a> {
    fn from(value: weirline_record::Value<'a>) -> Self {
        match value {
            weirline_record::Value::String(text) => Self::String(Cow::Borrowed(text)),
            weirline_record::Value::Integer(number) => Self::Integer(number),
            weirline_record::Value::Boolean(truth) => Self::Boolean(truth),
        }
    }
}
