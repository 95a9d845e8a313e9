//! Where one partition's replicas are, and where they should be.
//!
//! A replica's incarnation is never reused within its partition, and a node has at most one replica of it. A replica
//! that has to go stays in `leaving`, with its data, until the group's leader reports that the move is complete.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use weirline_archive::RunList;
use weirline_record::{NodeId, Offset, PartitionId, TopicId};
use weirline_replica::ReplicaId;

use crate::Member;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Replica {
    pub id: ReplicaId,
    /// Picks the core on its node: see [`Member::address_of`].
    pub slot: u32,
    /// False while it is still being filled from the leader.
    pub filled: bool,
    /// Whether a leader has seen it take part. Until then a missing log is one that its node has yet to make.
    pub begun: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Partition {
    /// Events below it may be deleted at any moment.
    pub floor: Offset,
    /// The voters that the group should have, the preferred leader first.
    pub replicas: Vec<Replica>,
    pub leaving: Vec<Replica>,
    /// The voters that the group began with.
    pub founders: Vec<ReplicaId>,
    /// Rises with each change of `replicas`.
    pub version: u32,
    /// Whether the group's voters have yet to become `replicas`.
    pub moving: bool,
    /// The last leader that reported itself, with its term.
    pub leader: Option<(NodeId, u64)>,
    pub(crate) last_incarnation: u32,
    /// The partition of the cursors' topic that has all cursors of this one. Only a log of events has it.
    #[serde(with = "crate::codec::since_2")]
    pub cursor_group: Option<PartitionId>,
    /// Its runs in the object store. A replica's log may start anywhere below their end.
    #[serde(with = "crate::codec::since_2")]
    pub archive: RunList,
    /// The internal topic that holds its scheduled events, once it has had one.
    #[serde(with = "crate::codec::since_2")]
    pub schedule_log: Option<TopicId>,
    #[serde(with = "crate::codec::since_2")]
    pub compacted: Arc<crate::Compacted>,
}

impl Partition {
    /// A new partition on `nodes`, which are all members. Its replicas' incarnations follow `last_incarnation`.
    pub(crate) fn new(nodes: &[NodeId], last_incarnation: u32, members: &mut BTreeMap<NodeId, Member>) -> Partition {
        let mut partition = Partition {
            floor: Offset(0),
            replicas: Vec::new(),
            leaving: Vec::new(),
            founders: Vec::new(),
            version: 0,
            moving: false,
            leader: None,
            last_incarnation,
            cursor_group: None,
            archive: RunList::default(),
            schedule_log: None,
            compacted: Arc::default(),
        };
        partition.reassign(nodes, members);
        partition.settle();
        partition.founders = partition.replicas.iter().map(|replica| replica.id).collect();
        partition
    }

    /// The same, for a restore of this one: it keeps what describes the events, and nothing of where they were.
    pub(crate) fn placed_anew(
        &self,
        nodes: &[NodeId],
        last_incarnation: u32,
        members: &mut BTreeMap<NodeId, Member>,
    ) -> Partition {
        let Partition { floor, cursor_group, schedule_log, .. } = *self;
        Partition { floor, cursor_group, schedule_log, ..Partition::new(nodes, last_incarnation, members) }
    }

    /// The incarnation of its first replica. It tells it from a partition of the same id before a restore.
    pub fn founder(&self) -> u32 {
        self.founders.first().map_or(0, |replica| replica.incarnation)
    }

    /// Every replica that may hold data: wanted or leaving.
    pub fn holders(&self) -> impl Iterator<Item = &Replica> {
        self.replicas.iter().chain(&self.leaving)
    }

    pub fn replica_on(&self, node: NodeId) -> Option<&Replica> {
        self.holders().find(|replica| replica.id.node == node)
    }

    /// The nodes that should hold it, the preferred leader first.
    pub fn nodes(&self) -> Vec<NodeId> {
        self.replicas.iter().map(|replica| replica.id.node).collect()
    }

    /// Whether a replica with this incarnation once existed and is no longer needed. One that this copy of the state has
    /// not heard of yet is not retired.
    pub fn has_retired(&self, incarnation: u32) -> bool {
        incarnation <= self.last_incarnation && self.holders().all(|replica| replica.id.incarnation != incarnation)
    }

    pub(crate) fn reassign(&mut self, nodes: &[NodeId], members: &mut BTreeMap<NodeId, Member>) {
        let only_reordered =
            nodes.len() == self.replicas.len() && self.replicas.iter().all(|replica| nodes.contains(&replica.id.node));
        let mut unwanted: Vec<Replica> = self.holders().copied().collect();
        self.replicas.clear();
        for (rank, &node) in nodes.iter().enumerate() {
            let replica = match unwanted.iter().position(|replica| replica.id.node == node) {
                Some(at) => unwanted.remove(at),
                None => {
                    let member = members.get_mut(&node).expect("the caller checked the nodes");
                    let next_slot = &mut member.next_slots[usize::from(rank > 0)];
                    let slot = std::mem::replace(next_slot, next_slot.wrapping_add(1));
                    self.last_incarnation += 1;
                    Replica {
                        id: ReplicaId { node, incarnation: self.last_incarnation },
                        slot,
                        filled: false,
                        begun: false,
                    }
                }
            };
            self.replicas.push(replica);
        }
        self.leaving = unwanted;
        self.version += 1;
        self.moving |= !only_reordered;
    }

    /// Gives `node` an empty replica in place of the one whose data it lost.
    pub(crate) fn replace_replica(&mut self, node: NodeId) {
        self.leaving.retain(|replica| replica.id.node != node);
        if let Some(replica) = self.replicas.iter_mut().find(|replica| replica.id.node == node) {
            self.last_incarnation += 1;
            (replica.id.incarnation, replica.filled, replica.begun) = (self.last_incarnation, false, false);
        }
        self.version += 1;
        self.moving = true;
    }

    pub(crate) fn note_begun(&mut self, id: ReplicaId) {
        self.replicas.iter_mut().chain(&mut self.leaving).for_each(|replica| replica.begun |= replica.id == id);
    }

    pub(crate) fn settle(&mut self) {
        self.leaving.clear();
        self.replicas.iter_mut().for_each(|replica| replica.filled = true);
        self.moving = false;
    }
}
