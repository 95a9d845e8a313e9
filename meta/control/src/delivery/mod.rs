//! The subscription, cursor, lease, consumer-session and dead-letter stores.
//!
//! Every write to a cursor names the epoch that it was made in and is refused in any other, so safety needs no clock.
//! Within an epoch writes only add to what is settled, or else are numbered, so they may repeat and arrive in any
//! order.

mod command;
mod config;
mod cursor;
mod leases;
mod letters;
mod parked;
#[cfg(feature = "planted-faults")]
pub mod planted;
mod ranges;
mod sinks;
mod state;
mod subscription;

pub use command::{
    Attempts, Command, CursorId, CursorWrite, FilterErrors, Letter, Outcome, Refusal, Selection, SubscriberKey,
};
pub use config::{Config, ConfigChange, Mode, NO_FILTERS, SINK_SUBSCRIBER, Sink, SinkMode, Start};
pub use cursor::{Cursor, DeadLetter, Failure, Lane, Lease, Progress, Replay, Suspicion};
pub use letters::DEAD_LETTERS_PER_CURSOR;
pub use parked::{Parked, ParkedChange, ParkedKey};
pub use ranges::{RangeMap, RangeSet};
pub use sinks::{SinkError, SinkHealth, SinkState};
pub use state::{Cluster, SUBSCRIBERS_PER_SUBSCRIPTION, SUBSCRIPTIONS_PER_TOPIC, State};
pub use subscription::{Presence, SHARED, Subscriber, Subscription};
