//! What a service may use beside the operations that adapters have: the control state and the logs.
//!
//! These pass no admission. A service checks its caller first, and no adapter may use them.

mod control;
mod logs;

pub use weirline_core::{GroupWatch, Request, Retry, core_endpoint, tenant_name, unexpected};
pub use weirline_partition::{Chunk, Follower, Found, Intake, LogState, Place, piece, schedule};
pub use weirline_replica::GroupId;

pub use self::control::Control;
pub use self::logs::Logs;
pub use crate::publish::REPLY_TO;
pub use weirline_access::check_name;
pub use weirline_delivery::event_as_json;

/// The cursor groups, for a service that copies them or keeps its own state there.
pub mod cursors {
    pub use weirline_cursor_groups::{CursorGroups, Leadership, Query, Reading, export, seed};
    pub use weirline_cursors::{
        AssignedMember, Assignment, ClassicMember, Command, Committed, ConsumerGroup, ConsumerGroupId, GroupCommand,
        GroupWrite, Header, Kind, Member, Membership, Outcome, Phase, State, TopicSizes,
    };
    pub use weirline_cursors::{Copies, Cursor, CursorId, CursorWrite, Lane, SubscriberKey, copy_within, reach_of};
}
