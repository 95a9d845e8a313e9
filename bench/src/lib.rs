//! Benchmarks and comparisons.

pub mod sink;
