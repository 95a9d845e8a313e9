//! Admission, shards and the dispatcher.

pub mod delivery;
