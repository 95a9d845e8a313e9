//! The cluster's identity, its members and their sessions.
//!
//! A session number is never reused, and leases belong to a session: when it ends they are free.

use std::collections::BTreeSet;
use std::fmt;

use serde::{Deserialize, Serialize};
use weirline_record::{Address, CoreId, NodeId};
use weirline_replica::ReplicaId;

use crate::{Outcome, Refusal, State, Versions, versions};

/// Which ways of owning a cursor a deployment has wired in.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Topology {
    StickyLocalPull,
    PartitionOwnedPull,
    Both,
}

impl Topology {
    /// Whether a subscription of topology `other` can run in a deployment of this one.
    pub fn includes(self, other: Topology) -> bool {
        self == Topology::Both || self == other
    }
}

impl fmt::Display for Topology {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Topology::StickyLocalPull => "sticky_local_pull",
            Topology::PartitionOwnedPull => "partition_owned_pull",
            Topology::Both => "both",
        })
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Cluster {
    /// Random, chosen once. Peers drop whatever carries another.
    pub id: u64,
    pub name: String,
    pub topology: Topology,
    /// The nodes that must all have joined before the cluster takes requests.
    pub seeds: BTreeSet<NodeId>,
    /// The newest format that nodes may send and store.
    pub format_version: u8,
}

/// The random identity of a node's stored data. A node that comes back with another has lost what it had promised to
/// keep, so it must not vote under its old Raft ids.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Disk {
    pub partitions: u64,
    pub metadata: u64,
}

/// What a node says about itself at each start.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Profile {
    /// `host:port` of the HTTP listener.
    pub http: String,
    pub https: bool,
    /// `host:port` of core 0 for clients; core k is at port + k.
    pub quic: String,
    /// `host:port` of core 0 for other nodes; core k is at port + k.
    pub peer: String,
    pub cores: u16,
    /// The pin of the QUIC certificate, in hex.
    pub certificate_sha256: String,
    pub version: String,
    pub format_versions: Versions,
    /// How many files and sockets its process may have open, if there is a limit.
    #[serde(with = "crate::codec::since_2")]
    pub descriptors: Option<u64>,
    /// `host:port` of core 0 for Kafka's clients, if it serves them; core k is at port + k.
    #[serde(with = "crate::codec::since_2")]
    pub kafka: Option<String>,
}

/// What the operator wants of a node.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Standing {
    Active,
    /// It gives up its leadership, and each replica that another node can take.
    Draining,
    /// It gives up everything, and is then forgotten.
    Removing,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Member {
    pub id: NodeId,
    pub disk: Disk,
    /// Of its replica of the metadata log.
    pub incarnation: u32,
    pub profile: Profile,
    /// How many times it has started on this disk.
    pub boot: u64,
    /// `None` while it is down or silent.
    pub session: Option<u64>,
    pub standing: Standing,
    /// The next slots for a replica that it is meant to lead, and for one that it follows. They are counted apart so
    /// that each kind spreads evenly over its cores.
    pub(crate) next_slots: [u32; 2],
    /// What its data directories had left above their reserves, when it last said so.
    #[serde(with = "crate::codec::since_2")]
    pub free_bytes: Option<u64>,
}

impl Member {
    pub fn metadata_replica(&self) -> ReplicaId {
        ReplicaId { node: self.id, incarnation: self.incarnation }
    }

    /// The core that owns a replica with this slot.
    pub fn address_of(&self, slot: u32) -> Address {
        Address { node: self.id, core: CoreId((slot % u32::from(self.profile.cores.max(1))) as u16) }
    }

    /// Whether it is up and may be given work.
    pub fn is_serving(&self) -> bool {
        self.session.is_some() && self.standing == Standing::Active
    }
}

pub(crate) fn join(
    state: &mut State,
    node: NodeId,
    disk: Disk,
    profile: Profile,
    seen: Option<u32>,
) -> Result<Outcome, Refusal> {
    versions::check(state, node, profile.format_versions)?;
    if state.retired_disks.contains(&disk.metadata) {
        return Err(Refusal::NodeGone(node));
    }
    let (mut standing, mut boot, mut next_slots) = (Standing::Active, 0, [0; 2]);
    let mut lost_partitions = false;
    if let Some(known) = state.members.get(&node) {
        if known.disk == disk {
            return Ok(Outcome::Joined { incarnation: known.incarnation });
        }
        if known.session.is_some() {
            return Err(Refusal::NodeInUse(node));
        }
        if seen.is_some_and(|seen| seen < known.incarnation) {
            return Err(Refusal::Outdated);
        }
        lost_partitions = known.disk.partitions != disk.partitions;
        (standing, next_slots) = (known.standing, known.next_slots);
        boot = if lost_partitions { 0 } else { known.boot };
        state.retired_disks.insert(known.disk.metadata);
    }
    state.last_incarnation += 1;
    let incarnation = state.last_incarnation;
    let (session, free_bytes) = (None, None);
    let member = Member { id: node, disk, incarnation, profile, boot, session, standing, next_slots, free_bytes };
    state.members.insert(node, member);
    if lost_partitions {
        state.topics.replace_replicas_of(node);
    }
    state.topics.grow_defaults(state.members.len());
    Ok(Outcome::Joined { incarnation })
}

pub(crate) fn register(
    state: &mut State,
    node: NodeId,
    disk: Disk,
    boot: u64,
    profile: Profile,
) -> Result<Outcome, Refusal> {
    let member = state.members.get(&node).filter(|member| member.disk == disk).ok_or(Refusal::NodeGone(node))?;
    versions::check(state, node, profile.format_versions)?;
    if boot < member.boot {
        return Err(Refusal::EarlierBoot(node));
    }
    if let Some(session) = member.session {
        if boot == member.boot {
            return Ok(Outcome::Registered { session });
        }
        end_session(state, node, session);
    }
    state.last_session += 1;
    let member = state.members.get_mut(&node).expect("found above");
    (member.boot, member.profile, member.session) = (boot, profile, Some(state.last_session));
    Ok(Outcome::Registered { session: state.last_session })
}

pub(crate) fn end_session(state: &mut State, node: NodeId, session: u64) {
    if let Some(member) = state.members.get_mut(&node).filter(|member| member.session == Some(session)) {
        member.session = None;
        state.delivery.end_session(node);
    }
}

pub(crate) fn set_standing(state: &mut State, node: NodeId, standing: Standing) -> Result<Outcome, Refusal> {
    let others_active = state.members.values().any(|other| other.id != node && other.standing == Standing::Active);
    let member = state.members.get_mut(&node).ok_or(Refusal::NoSuchNode(node))?;
    if standing != Standing::Active && !others_active {
        return Err(Refusal::LastNode(node));
    }
    member.standing = standing;
    Ok(Outcome::Done)
}

pub(crate) fn forget(state: &mut State, node: NodeId) -> Result<Outcome, Refusal> {
    if !state.can_forget(node) {
        return Err(Refusal::Outdated);
    }
    if let Some(session) = state.members[&node].session {
        end_session(state, node, session);
    }
    let member = state.members.remove(&node).expect("checked by can_forget");
    state.retired_disks.insert(member.disk.metadata);
    Ok(Outcome::Done)
}
