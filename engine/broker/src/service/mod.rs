//! What a service may use beside the operations that adapters have: the control state, the logs, and grants.
//!
//! These pass no admission. A service checks its caller first, and no adapter may use them.

mod control;
mod grants;
mod logs;

pub use weirline_core::{Retry, tenant_name, unexpected};
pub use weirline_partition::{Chunk, Follower, Found, Place, piece};
pub use weirline_replica::GroupId;

pub use self::control::Control;
pub use self::grants::Grants;
pub use self::logs::Logs;
use crate::Engine;
pub use crate::admission::check_name;
pub use crate::delivery::event_as_json;
pub use crate::publish::REPLY_TO;

impl Engine {
    pub fn control(&self) -> Control<'_> {
        Control(&self.shard)
    }

    pub fn logs(&self) -> Logs<'_> {
        Logs(&self.shard)
    }

    pub fn grants(&self) -> Grants<'_> {
        Grants(&self.shard)
    }
}
