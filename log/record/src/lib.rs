//! The event, the batch format and the CloudEvents codecs.

mod ids;

pub use ids::*;
