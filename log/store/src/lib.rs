//! The segmented log: segments, index, recovery and retention.

mod buffer;
mod disk;
mod entry;

pub use buffer::Buffer;
pub use disk::*;
pub use entry::*;
