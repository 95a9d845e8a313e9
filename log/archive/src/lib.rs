//! Immutable, compressed runs of old events, and the object store that keeps them.
//!
//! A [`RunWriter`] packs batches into a [`Run`], and a [`RunIndex`] says which of its bytes hold an offset or a time.
//! Neither does any I/O, so they work on any thread. `docs/disk-format.md` gives the bytes.

#![forbid(unsafe_code)]

mod block;
mod head;
mod list;
mod run;
#[cfg(feature = "simulated-store")]
pub mod sim;
mod store;
#[cfg(test)]
mod tests;
mod writer;

pub use block::{BlockInfo, StoredBatch};
pub use head::RunError;
pub use list::{ObjectName, RunList, RunRef, Splice};
pub use run::{HEAD_BYTES, Run, RunIndex};
pub use store::{Listing, ObjectStore, StoreFuture};
pub use writer::{BLOCK_BYTES, RUN_BYTES, RunWriter};
