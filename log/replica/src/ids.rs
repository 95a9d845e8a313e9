//! What names a group, a replica and a place in a log.

use std::fmt;

use serde::{Deserialize, Serialize};
use weirline_record::{NodeId, PartitionId, TopicId};

/// A replicated log: one partition of a topic, or the metadata.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct GroupId {
    pub topic: TopicId,
    pub partition: PartitionId,
}

impl GroupId {
    pub const METADATA: GroupId = GroupId { topic: TopicId(0), partition: PartitionId(0) };
}

impl fmt::Display for GroupId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            GroupId::METADATA => f.write_str("metadata"),
            GroupId { topic, partition } => write!(f, "{topic}/{partition}"),
        }
    }
}

/// A member of a group. A node that lost its disk returns with a higher incarnation, and so as a stranger:
/// its old promises are not held against it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct ReplicaId {
    pub node: NodeId,
    pub incarnation: u32,
}

impl ReplicaId {
    pub(crate) fn raft_id(self) -> u64 {
        u64::from(self.node.0) << 32 | u64::from(self.incarnation)
    }

    pub(crate) fn from_raft_id(id: u64) -> ReplicaId {
        ReplicaId { node: NodeId((id >> 32) as u32), incarnation: id as u32 }
    }

    /// Nodes count from 1, which keeps Raft's id 0 free to mean "nobody".
    pub(crate) fn is_valid(self) -> bool {
        self.node.0 != 0
    }
}

impl fmt::Display for ReplicaId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.node, self.incarnation)
    }
}

/// An entry's identity. The order is Raft's "more up to date".
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct EntryId {
    pub term: u64,
    pub index: u64,
}
