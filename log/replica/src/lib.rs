//! Raft groups kept in the segmented log.

mod ids;
mod runtime;

pub use ids::{GroupId, ReplicaId};
pub use runtime::{Queue, Runtime};
