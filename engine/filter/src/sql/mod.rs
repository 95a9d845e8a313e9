//! CloudEvents SQL 1.0.
//!
//! Evaluation is in the specification's fail-fast mode: it stops at the first error. That changes no filter's answer,
//! since an expression with any error does not match.

pub(crate) mod evaluate;
pub(crate) mod function;
mod lexer;
pub(crate) mod like;
mod parser;
pub(crate) mod tree;
mod value;

use weirline_record::Attributes;

pub use evaluate::BUILT_TEXT_LIMIT_BYTES;
pub(crate) use evaluate::Evaluator;
pub use value::{ErrorKind, Failure, Value};

use crate::{Cause, DEPTH_CEILING, FilterLimits};

/// A compiled expression.
#[derive(Clone, Debug)]
pub struct Expression {
    pub(crate) root: tree::Term,
}

/// A refused expression.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("column {column}: {cause}")]
pub struct CompileError {
    /// The position in characters, from 1.
    pub column: usize,
    pub cause: Cause,
}

impl CompileError {
    fn at(text: &str, start_bytes: usize, cause: Cause) -> Self {
        Self { column: text[..start_bytes].chars().count() + 1, cause }
    }
}

impl Expression {
    pub fn compile(text: &str, limits: &FilterLimits) -> Result<Self, CompileError> {
        if text.len() > limits.bytes {
            return Err(CompileError::at(text, 0, Cause::TooLarge { bytes: text.len(), limit: limits.bytes }));
        }
        Self::compile_nested(text, 1, limits.depth.min(DEPTH_CEILING))
    }

    /// Compiles an expression that itself stands at level `depth` of a filter.
    pub(crate) fn compile_nested(text: &str, depth: usize, depth_limit: usize) -> Result<Self, CompileError> {
        parser::parse(text, depth, depth_limit).map(|root| Self { root })
    }

    pub fn evaluate<'a>(&'a self, event: impl Into<Attributes<'a>>) -> Result<Value<'a>, Failure<'a>> {
        Evaluator::new(event.into()).evaluate(&self.root)
    }
}
