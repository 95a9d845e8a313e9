//! A core's replicas of cursor groups, and the requests that reach any of them.
//!
//! A cursor group is a partition of an internal topic, so it is placed, moved and repaired like any other. Only its
//! machine differs. A holder needs no replica: it opens a cursor at the group's leader, and sends its writes there.

mod changes;
mod client;
mod copy;
mod host;
mod leadership;
mod needs;
mod query;
mod replica;
mod replicas;

pub use client::CursorGroups;
pub use copy::{export, seed};
pub use host::Host;
pub use leadership::Leadership;
pub use needs::{Needs, needs_of, release_letters};
pub use query::{Query, Reading};
pub use replica::Replica;
