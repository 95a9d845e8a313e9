//! What members ask of their coordinator, and what it answers.

use std::collections::BTreeSet;
use std::sync::Arc;

use bytes::Bytes;
use weirline_record::PartitionId;

use crate::Assignment;

/// The epoch in which a member joins a `consumer` or share group.
pub const JOINING: i32 = 0;
pub const LEAVING: i32 = -1;
/// A static member leaves for a while. It keeps its partitions until its session runs out.
pub const STEPPING_OUT: i32 = -2;

/// Who a member says that it is. `member` is empty for one that has no id.
#[derive(Clone, Debug, Default)]
pub struct Identity {
    pub member: String,
    pub instance: Option<String>,
}

/// For people who look at the group.
#[derive(Clone, Debug, Default)]
pub struct Client {
    pub id: String,
    pub host: String,
}

/// Joins a classic group, or its next generation.
#[derive(Clone, Debug, Default)]
pub struct Join {
    pub who: Identity,
    pub client: Client,
    pub session_timeout_ms: u32,
    pub rebalance_timeout_ms: u32,
    pub protocol_type: String,
    /// The assignors that it knows, the preferred first, each with what the leader is to be told.
    pub protocols: Vec<(String, Bytes)>,
    /// The topics that those bytes name, if they can be read.
    pub topics: BTreeSet<String>,
    /// It can be told its id first, so that a join which it gives up leaves no member behind.
    pub takes_id_first: bool,
    /// It understands [`Joined::skips_assignment`].
    pub can_skip_assignment: bool,
}

#[derive(Clone, Debug)]
pub struct Joined {
    pub member: String,
    pub generation: i32,
    pub protocol_type: String,
    pub protocol: String,
    pub leader: String,
    /// The leader is back, and the assignment stands.
    pub skips_assignment: bool,
    /// For the leader alone: each member, with its bytes for the chosen protocol.
    pub members: Vec<(Identity, Bytes)>,
}

/// Asks for the member's assignment. The leader brings everybody's.
#[derive(Clone, Debug, Default)]
pub struct Sync {
    pub who: Identity,
    pub generation: i32,
    pub protocol_type: Option<String>,
    pub protocol: Option<String>,
    pub assignments: Vec<(String, Bytes)>,
}

#[derive(Clone, Debug)]
pub struct Synced {
    pub protocol_type: String,
    pub protocol: String,
    pub assignment: Bytes,
}

/// The one request of a member of a `consumer` or share group. `None` stands for no change.
#[derive(Clone, Debug, Default)]
pub struct Heartbeat {
    pub who: Identity,
    pub client: Client,
    pub epoch: i32,
    pub rack: Option<String>,
    /// How long it may take to give a partition up.
    pub rebalance_timeout_ms: Option<u32>,
    pub topics: Option<BTreeSet<String>>,
    /// A regular expression for whole names. An empty one removes it.
    pub pattern: Option<String>,
    pub assignor: Option<String>,
    pub owned: Option<Assignment>,
}

#[derive(Clone, Debug)]
pub struct HeartbeatAnswer {
    pub member: String,
    pub epoch: i32,
    pub interval_ms: u32,
    /// All that it may use, unless it knows that already.
    pub assignment: Option<Assignment>,
}

/// A partition, by its topic's name.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Place {
    pub topic: Arc<str>,
    pub partition: PartitionId,
}
