//! A node's life in its cluster: joining, keeping its session, stewarding as the metadata leader, and leaving.

mod health;
mod identity;
mod join;
mod lifecycle;
mod presence;
mod session;
mod status;
mod steward;
mod survey;

pub use self::health::{ClusterHealth, NodeHealth};
pub(crate) use self::join::{Applicant, JoinAnswer};
pub use self::lifecycle::StartError;
pub(crate) use self::lifecycle::{run, shut_down};
pub(crate) use self::presence::Presence;
pub(crate) use self::session::Renewal;
pub use self::status::{ClusterStatus, NodeStatus};
pub(crate) use self::survey::NodeReport;
pub use self::survey::NodeState;
