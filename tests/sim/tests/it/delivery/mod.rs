//! Delivery through the whole engine: on one node, through crashes, and among three.

mod client;
mod crashes;
mod leases;
mod subscriptions;
