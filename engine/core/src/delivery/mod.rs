//! Subscriptions, and the delivery of their events.

mod api;
mod run;

pub use api::*;
pub use run::{CursorRef, Deliveries, DeliveryRange, Gap, Run, Settlement};
