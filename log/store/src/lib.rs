//! The segmented log: segments, index, recovery and retention.
//!
//! [`Log`] is the way in. It reaches the outside only through [`Disk`], and starts no task of its own.
//! `docs/disk-format.md` describes the files.

mod buffer;
mod catalog;
pub mod conformance;
mod disk;
mod entry;
mod error;
pub mod files;
mod format;
mod history;
mod index;
mod inspect;
mod journal;
mod log;
mod manifest;
mod names;
pub mod offline;
mod pending;
#[cfg(feature = "planted-faults")]
pub mod planted;
mod pool;
mod scan;
#[cfg(feature = "simulated-disk")]
pub mod sim;
mod survey;
mod tail;

pub use buffer::Buffer;
pub use disk::*;
pub use entry::*;
pub use error::*;
pub use journal::{Journal, JournalCounts, JournalOptions, OldJournals, Replays};
pub use log::{Log, Options, Recovery, Scrubbed, SegmentInfo};
pub use pool::Pool;
