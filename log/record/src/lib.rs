//! The event, the batch format and the CloudEvents codecs.
//!
//! An event has one encoding, on the wire, on disk and between replicas; `docs/batch-format.md` gives its bytes.

#![forbid(unsafe_code)]

mod batch;
mod builder;
mod check;
mod error;
mod event;
mod events;
pub mod file;
mod hash;
pub mod http;
mod ids;
pub mod json;
mod layout;
mod limits;
mod media;
mod sequence;
pub mod time;

pub use batch::{Batch, BatchBuilder};
pub use builder::EventBuilder;
pub use error::{BatchError, EventError};
pub use event::{Data, Event, EventRef, Value};
pub use events::{EventRefs, Events, OwnedEvents};
pub use hash::{KeyHash, identity_hash, partition_for_identity, partition_for_key};
pub use ids::*;
pub use limits::Limits;
pub use sequence::{first_sequence, sequence_ms, suggest_start, suggested_start};
