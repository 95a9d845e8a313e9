//! Subscription filters: the CloudEvents Subscriptions dialects and CloudEvents SQL 1.0.
//!
//! A filter is compiled once and then asked about many events. Everything that can be wrong with a filter is found
//! when it is compiled; matching reads attributes only, cannot fail, and takes bounded time and stack.

mod dialect;
mod error;
pub mod sql;

use weirline_record::EventRef;

use dialect::Node;
pub use error::{Cause, FilterError};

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

    pub fn matches(&self, event: EventRef<'_>) -> bool {
        let mut evaluator = sql::Evaluator::new(event);
        self.entries.iter().all(|entry| entry.matches(event, &mut evaluator))
    }

    /// Whether the list has no entry, so that a caller can skip looking at events.
    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }
}
