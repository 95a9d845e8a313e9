//! A cluster of real processes.
//!
//! `operations` is what an operator does, on loopback. `faults` needs root for its network namespaces, so its tests
//! are ignored here and run by the system suite `cluster`.

mod clients;
mod faults;
mod network;
mod operations;
mod stage;
