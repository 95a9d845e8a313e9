//! Subscriptions, their subscribers, and which core holds each cursor.
//!
//! Nothing here changes with an ack. A change that spans cursors, such as a seek, is decided here, and the cursor groups
//! take it up.

mod assignment;
mod command;
mod config;
mod idle;
mod leases;
mod past_filters;
mod replays;
mod sinks;
mod state;
mod steps;
mod subscription;
pub(crate) mod wildcards;

pub use assignment::{Assignment, Lease};
pub use command::{Command, Outcome, Refusal};
pub use config::{Config, ConfigChange, Mode, NO_FILTERS, SINK_SUBSCRIBER, Sink, SinkMode, Start};
pub use past_filters::PastFilters;
pub use replays::{CURSORS_PER_REPLAY, REPLAYS_PER_SUBSCRIPTION, Replay, ReplayPlan, ReplayStage, Replays};
pub use sinks::{SinkError, SinkHealth, SinkState};
pub use state::{Cluster, SUBSCRIBERS_PER_SUBSCRIPTION, SUBSCRIPTIONS_PER_TOPIC, State};
pub use steps::{PendingStep, STEPS_PER_SUBSCRIPTION, Steps};
pub use subscription::{Demand, Presence, Role, SHARED, Subscriber, Subscription};
pub use weirline_cursors::{CursorId, Selection, SubscriberKey};
pub use wildcards::{MANY_TOPICS, PutWildcard, WILDCARDS_PER_TENANT, Wildcard, is_pattern, matching};
