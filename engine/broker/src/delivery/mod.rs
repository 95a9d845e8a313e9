//! Subscriptions, and the delivery of their events.
//!
//! The [`dispatcher`] decides, the feeds run it against the logs and the metadata, and the rest is the public face.

mod api;
mod consumer;
mod dead_letters;
pub mod dispatcher;
mod feed;
mod manage;
mod requests;
mod run;
mod settings;
mod sinks;
mod views;
mod webhooks;

pub use api::*;
pub use consumer::{Consumer, PULL_BYTES, Pulled};
pub(crate) use feed::{Feeds, drain, start};
pub(crate) use manage::check_topology;
pub use run::{CursorRef, Deliveries, DeliveryRange, Gap, Run, Settlement};
pub use settings::Settings;
pub use sinks::{is_private_address, signing_keys, sink_origin};
pub use webhooks::Webhook;
pub(crate) use webhooks::report_sinks;
