//! The Rust SDK for Weirline, on tokio. `docs/sdk.md` is its manual.
//!
//! [`Client::connect`] finds the cluster. A [`Producer`] publishes to a topic and a [`Consumer`] reads a subscription;
//! both follow leaders through restarts and failovers by themselves. A [`Worker`] is a consumer that runs a handler.

#![forbid(unsafe_code)]

mod admin;
pub mod agent;
mod client;
mod cluster;
mod consumer;
pub mod convert;
mod discovery;
mod error;
mod events;
mod hedge;
mod identity;
mod keys;
mod once;
mod pool;
mod producer;
mod reach;
mod request;
mod session;
mod socket;
mod support;
mod token;
mod transport;
mod worker;

pub use cloudevents;
/// The raw path: encoded events and batches, whose bytes are kept as they are.
pub use weirline_record as record;
pub use weirline_record::Compression;
pub use weirline_wire::{Code, Failure, Gap, Status};

pub use self::client::{Client, ClientOptions};
pub use self::consumer::{Acker, Confirmation, Consumer, ConsumerOptions, Delivery, DeliveryId, Flushed};
pub use self::discovery::{Member, default_scheme};
pub use self::error::{Error, PublishError};
pub use self::events::{FoundEvent, FoundEvents, ScheduledEvent, ScheduledPage};
pub use self::identity::Identity;
pub use self::keys::KeyEvent;
#[doc(hidden)]
pub use self::producer::machine as producer_machine;
pub use self::producer::{Position, Producer, ProducerOptions, Receipt, Receipts};
pub use self::request::RequestError;
#[doc(hidden)]
pub use self::socket::bind_endpoint;
use self::support::{Backoff, Task, lock};
pub use self::token::read_token_file;
pub use self::worker::cause::caused_by;
#[cfg(unix)]
pub use self::worker::termination;
pub use self::worker::{Worker, WorkerOptions};
