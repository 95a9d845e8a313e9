//! End-to-end tests on real processes.

mod cluster;
mod harness;
mod http;
mod serve;
mod startup;
