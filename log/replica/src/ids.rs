//! The names of Raft groups and of their replicas.

use std::fmt;

use serde::{Deserialize, Serialize};
use weirline_record::{NodeId, PartitionId, TopicId};

/// A Raft group: one partition, or the metadata log.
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
        write!(f, "{}/{}", self.topic, self.partition)
    }
}

/// A Raft id. A replica that has lost its data comes back under a new incarnation.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct ReplicaId {
    pub node: NodeId,
    pub incarnation: u32,
}
