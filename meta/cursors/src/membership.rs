//! Who is in a consumer group, and what each has been given. It is kept so that a new coordinator disturbs nobody.

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use weirline_record::{PartitionId, TopicId};

/// Partitions of any topics.
pub type Assignment = BTreeSet<(TopicId, PartitionId)>;
/// Topics, each with its number of partitions.
pub type TopicSizes = BTreeMap<TopicId, u32>;

/// The protocol that a group's members speak.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(rename_all = "snake_case")]
#[schemars(rename = "GroupProtocol")]
pub enum Kind {
    /// One of the members assigns the partitions.
    #[default]
    Classic,
    /// The coordinator assigns them.
    Consumer,
    /// All members take events from all partitions, through `load_balance` subscriptions.
    Share,
}

impl Kind {
    pub fn name(self) -> &'static str {
        match self {
            Kind::Classic => "classic",
            Kind::Consumer => "consumer",
            Kind::Share => "share",
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(rename_all = "snake_case")]
#[schemars(rename = "GroupState")]
pub enum Phase {
    #[default]
    Empty,
    /// A classic group waits for its members to join again.
    PreparingRebalance,
    /// It waits for its leader's assignment.
    CompletingRebalance,
    /// Some members of a `consumer` group do not have their targets yet. This one is only shown, never stored.
    Reconciling,
    Stable,
    /// It has been deleted, and the control group is about to forget it.
    Dead,
}

/// What is said of a group as a whole.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Header {
    pub kind: Kind,
    pub phase: Phase,
    /// The generation of a classic group, and the epoch of another.
    pub generation: i32,
    /// What a classic group's members are, such as `consumer` or `connect`.
    pub protocol_type: String,
    pub assignor: Option<String>,
    pub leader: Option<String>,
    /// The topics in which a share group has its subscription.
    pub shared_topics: BTreeSet<TopicId>,
    /// How many partitions each topic had when the group began to consume it. It starts any others at their first event.
    pub first_sizes: TopicSizes,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Member {
    pub client_id: String,
    pub host: String,
    /// The name of a static member, which outlives its process.
    pub instance: Option<String>,
    pub session_timeout_ms: u32,
    pub rebalance_timeout_ms: u32,
    /// The topics that it subscribes to by name.
    pub topics: BTreeSet<String>,
    pub classic: ClassicMember,
    pub assigned: AssignedMember,
}

/// The bytes are the clients' own.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ClassicMember {
    /// The assignors that it knows, the preferred first, each with what the leader is to be told.
    pub protocols: Vec<(String, Bytes)>,
    pub assignment: Bytes,
}

/// A member whose partitions the coordinator chooses.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct AssignedMember {
    pub epoch: i32,
    pub previous_epoch: i32,
    pub rack: Option<String>,
    pub pattern: Option<String>,
    pub assignor: Option<String>,
    /// What its names and its pattern stand for.
    pub subscribed: TopicSizes,
    pub target: Assignment,
    pub owned: Assignment,
    /// It has been told to give these up, and has not said that it has.
    pub revoking: Assignment,
}

impl Member {
    /// About the memory that it takes, and more than its encoding does.
    pub fn bytes(&self) -> usize {
        let (Member { classic, assigned, .. }, each) = (self, 32);
        let optional = [&self.instance, &assigned.rack, &assigned.pattern].into_iter().flatten();
        let texts = [&self.client_id, &self.host].into_iter().chain(optional).chain(&self.topics);
        let protocols = classic.protocols.iter().map(|(name, metadata)| each + name.len() + metadata.len());
        let places = assigned.subscribed.len() + assigned.target.len() + assigned.owned.len() + assigned.revoking.len();
        let listed: usize = texts.map(|text| each + text.len()).chain(protocols).sum();
        1024 + listed + classic.assignment.len() + 16 * places
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Membership {
    pub header: Header,
    /// By their ids.
    pub members: BTreeMap<String, Member>,
}

impl Membership {
    /// As it is shown.
    pub fn phase(&self) -> Phase {
        let has_target = |member: &Member| {
            let AssignedMember { epoch, target, owned, .. } = &member.assigned;
            *epoch == self.header.generation && owned == target
        };
        match (self.header.kind, self.header.phase) {
            (Kind::Consumer, Phase::Stable) if !self.members.values().all(has_target) => Phase::Reconciling,
            (_, phase) => phase,
        }
    }
}
