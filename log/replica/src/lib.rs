//! Raft groups kept in the segmented log.

mod runtime;

pub use runtime::{Queue, Runtime};
