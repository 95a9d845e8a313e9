//! Subscription filters: the CloudEvents Subscriptions dialects and CloudEvents SQL 1.0.
//!
//! A filter is compiled once and then asked about many events. Matching reads attributes only, and takes bounded time
//! and stack.

mod check;
mod dialect;
mod error;
pub mod sql;

use weirline_record::Attributes;

use dialect::Node;
pub use error::{Cause, EvaluationError, FilterError};

/// No setting raises the depth above this, because compiling and matching recurse once for each level.
pub const DEPTH_CEILING: usize = 128;

/// How large a filter may be.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FilterLimits {
    /// The length of the JSON text.
    pub bytes: usize,
    /// Levels of nesting, of dialects and of SQL together. At most [`DEPTH_CEILING`] takes effect.
    pub depth: usize,
}

impl Default for FilterLimits {
    fn default() -> Self {
        Self { bytes: 16 * 1024, depth: 64 }
    }
}

/// A compiled list of filter expressions, all of which must match. The default matches every event.
#[derive(Clone, Debug, Default)]
pub struct Filter {
    entries: Vec<Node>,
}

impl Filter {
    /// Compiles a JSON list of filter expressions.
    pub fn compile(filters_json: &str, limits: &FilterLimits) -> Result<Self, FilterError> {
        dialect::compile(filters_json, limits).map(|entries| Self { entries })
    }

    /// Refuses a filter that it can prove no event to match. It is for new filters: a stored one need only compile.
    pub fn check_can_match(&self) -> Result<(), FilterError> {
        check::can_match(&self.entries)
    }

    /// Whether the event matches. `Err` is no match either, and means that an error alone stood in the way.
    pub fn evaluate<'a>(&self, event: impl Into<Attributes<'a>>) -> Result<bool, EvaluationError> {
        let event = event.into();
        dialect::until(false, &self.entries, event, &mut sql::Evaluator::new(event))
    }

    pub fn matches<'a>(&self, event: impl Into<Attributes<'a>>) -> bool {
        self.evaluate(event) == Ok(true)
    }

    /// Whether the list has no entry, so that a caller can skip looking at events.
    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }
}
