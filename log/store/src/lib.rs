//! The segmented log: segments, index, recovery and retention.
