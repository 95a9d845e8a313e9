//! End-to-end tests on real processes.

mod cluster;
mod harness;
mod serve;
mod startup;
