//! The Kafka adapter: it turns Kafka's requests into calls on a core's engine, and the answers back.
//!
//! Each core is a Kafka broker of its own. The adapter stores nothing, and holds no state beyond its connections.

#![deny(unsafe_code)]

mod admin;
mod answer;
mod answers;
mod apis;
mod brokers;
mod call;
mod connection;
mod errors;
mod fetch;
#[cfg(any(test, feature = "fuzzing"))]
pub mod fuzz;
mod groups;
mod login;
mod metadata;
mod offsets;
mod pipelines;
mod produce;
mod records;
mod request;
mod server;
mod settings;
mod socket;
mod transactions;

pub use brokers::check_numbering;
pub use server::serve;
pub use settings::Settings;
