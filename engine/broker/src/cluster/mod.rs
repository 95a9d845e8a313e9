//! A node's life in its cluster: joining, keeping its session, stewarding as the metadata leader, and leaving.

mod health;
mod identity;
mod join;
mod lifecycle;
mod session;
mod status;
mod steward;
mod survey;

use std::cell::{Cell, RefCell};

pub use self::health::{ClusterHealth, NodeHealth};
pub(crate) use self::lifecycle::{run, shut_down};
pub(crate) use self::session::Renewal;
pub use self::status::{ClusterStatus, NodeStatus};
pub(crate) use self::survey::NodeReport;
pub use self::survey::NodeState;

#[derive(Default)]
pub(crate) struct Standing {
    /// Set once the node has given up its session for good.
    resigned: Cell<bool>,
    /// Used by the metadata leader alone.
    watch: RefCell<session::Watch>,
    survey: survey::SharedSurvey,
}
