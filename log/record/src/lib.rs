//! The event, the batch format and the CloudEvents codecs.
//!
//! A batch has one encoding, on the wire, on disk and between replicas; `docs/batch-format.md` gives its bytes.

#![forbid(unsafe_code)]

mod attributes;
mod batch;
mod batch_builder;
mod block;
mod block_header;
mod builder;
mod check;
mod compression;
mod error;
mod event;
mod events;
pub mod file;
mod hash;
pub mod http;
mod ids;
pub mod json;
mod kafka;
mod layout;
mod limits;
mod media;
mod sequence;
mod shape;
pub mod time;

pub use attributes::{Attributes, DELIVER_AFTER};
pub use batch::Batch;
pub use batch_builder::{BLOCK_EVENTS, BatchBuilder};
pub use block::{AttributesOf, Block};
pub use block_header::BLOCK_BYTES;
pub use builder::EventBuilder;
pub use compression::{Compression, Compressor};
pub use error::{BatchError, BlockError, EventError};
pub use event::{Data, Event, EventRef, Value};
pub use events::{EventRefs, Events, OwnedEvents, SharedEvent, SharedEvents};
pub use hash::{KeyDigest, KeyHash, KeyHasher, identity_hash, partition_for_identity, partition_for_key};
pub use ids::*;
pub use kafka::{Draft, KafkaBatchBuilder, KafkaFields};
pub use limits::Limits;
pub use sequence::{first_sequence, sequence_ms, suggest_start, suggested_start};
