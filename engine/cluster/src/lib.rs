//! A node's life in its cluster: joining, keeping its session, steering the cluster as the control leader, and leaving.
//!
//! Nothing here asks who a caller is: the broker has done that.

#![forbid(unsafe_code)]

mod cluster;
mod controller;
mod health;
mod identity;
mod join;
mod liveness;
mod session;
mod settings;
mod status;
mod survey;

pub use self::cluster::Cluster;
pub use self::health::{ClusterHealth, NodeHealth};
pub use self::identity::Identity;
pub use self::settings::{ClusterSettings, Settings};
pub use self::status::{ClusterStatus, NodeStatus};
pub use self::survey::NodeState;
