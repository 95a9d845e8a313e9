//! The CloudEvents JSON format and JSON batch format.
//!
//! `data` is never turned into a tree: its text is checked and copied, so key order and long numbers survive.

mod parse;
#[cfg(feature = "schema")]
mod schema;
mod write;

pub use parse::{parse_batch, parse_event};
pub use write::{write_event, write_event_verbatim};
