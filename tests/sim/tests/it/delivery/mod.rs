//! Delivery through the whole engine: on one node, through crashes, and among three.

pub mod client;
pub mod cores;
mod crashes;
mod defaults;
mod failover;
mod leases;
mod letters;
mod memory;
mod outcomes;
pub mod replays;
mod scale;
mod subscriptions;
mod wildcards;
