//! Agents and their tasks, on the engine's own topics, subscriptions and webhooks.
//!
//! A task is the events of one `partitionkey` in its agent's topic. Clients and workers only publish; the `follower`
//! folds the log into the task store; and a reader joins the store's positions with the events that they point to.

mod access;
mod card;
mod chores;
mod content;
mod events;
mod follower;
mod manage;
mod metrics;
mod model;
pub mod protojson;
mod pushes;
mod queries;
mod requests;
mod watch;

pub use access::grant_name;
pub use card::Card;
pub use content::Detail;
pub(crate) use follower::start;
pub use manage::AgentView;
pub(crate) use manage::name_of;
pub(crate) use metrics::report;
pub use model::*;
pub use pushes::{Authentication, PushConfig};
pub use queries::{TaskPage, TaskQuery, TaskRecord};
pub use requests::TaskError;
pub use watch::TaskWatch;
pub use weirline_control::agents::{TaskId, TaskState};
