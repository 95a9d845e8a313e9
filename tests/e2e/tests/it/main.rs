//! End-to-end tests on real processes.

mod cli;
mod cluster;
mod harness;
mod http;
mod quic;
mod serve;
mod startup;
