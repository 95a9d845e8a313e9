//! Subscriptions, and the delivery of their events.

mod api;
pub mod dispatcher;
mod run;

pub use api::*;
pub use run::{CursorRef, Deliveries, DeliveryRange, Gap, Run, Settlement};
