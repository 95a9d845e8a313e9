//! The whole replicated state, and the one function that changes it.

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use weirline_record::{Address, NodeId, Offset, PartitionId, TopicId};
use weirline_replica::GroupId;

use crate::agents::{self, Agents};
use crate::codec::{self, DecodeError};
use crate::{
    Cluster, Command, DEAD_LETTERS, Member, Outcome, Refusal, SYSTEM_TENANT, Tenants, TopicChange, Topics, delivery,
};

/// A dead letter's event is written before its pointer, so it is kept this long even if nothing points to it.
const DEAD_LETTER_GRACE_MS: u64 = 10 * 60 * 1000;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct State {
    /// The log index of the last command applied.
    pub applied_index: u64,
    pub cluster: Option<Cluster>,
    pub members: BTreeMap<NodeId, Member>,
    pub topics: Topics,
    pub tenants: Tenants,
    pub agents: Agents,
    pub delivery: delivery::State,
    pub restore: Option<crate::Restore>,
    #[serde(deserialize_with = "crate::codec::since_2")]
    pub hold: Option<crate::Hold>,
    pub(crate) last_incarnation: u32,
    pub(crate) last_session: u64,
    /// The metadata identities of removed and replaced nodes, which may not come back.
    pub(crate) retired_disks: BTreeSet<u64>,
    #[serde(deserialize_with = "codec::since_2")]
    pub audit: crate::audit::Backlog,
}

impl State {
    /// Applies the command that the log holds at `index`.
    pub fn apply(&mut self, index: u64, command: Command) -> Outcome {
        self.applied_index = index;
        let owner = command.sink_owner();
        let outcome = self.carry_out(command);
        // A sink may commit after the revocation of the token that gave it.
        if let Some(owner) = owner.filter(|&owner| self.tenants.token(owner).is_none()) {
            self.delivery.suspend_sinks_of(owner);
        }
        outcome
    }

    fn carry_out(&mut self, command: Command) -> Outcome {
        match command {
            Command::Found { cluster, node, disk, profile } => {
                self.cluster.get_or_insert(cluster);
                return self.join(node, disk, profile, None).into();
            }
            Command::Form { dead_letter_nodes } => return self.form(dead_letter_nodes).into(),
            Command::Join { node, disk, profile, seen } => return self.join(node, disk, profile, seen).into(),
            Command::Register { node, disk, boot, profile } => return self.register(node, disk, boot, profile).into(),
            Command::EndSession { node, session } => self.end_session(node, session),
            Command::SetStanding { node, standing } => return self.set_standing(node, standing).into(),
            Command::AgreeVersion(version) => return self.agree_version(version).into(),
            Command::Forget { node } => return self.forget(node).into(),
            Command::PutTopic { tenant, name, change, placement } => {
                return self.put_topic(tenant, name, change, &placement).into();
            }
            Command::DeleteTopic { topic } => return self.delete_topic(topic).into(),
            Command::Reassign(moves) => {
                moves.into_iter().for_each(|(group, version, nodes)| self.reassign(group, version, &nodes));
            }
            Command::ReplaceReplica { group, replica } => {
                let partition = self.topics.partition_mut(group);
                if let Some(partition) = partition.filter(|partition| partition.holders().any(|r| r.id == replica)) {
                    partition.replace_replica(replica.node);
                }
            }
            Command::Settled(groups) => {
                for (group, version) in groups {
                    if let Some(partition) = self.topics.partition_mut(group).filter(|p| p.version == version) {
                        partition.settle();
                    }
                }
            }
            Command::Begun(replicas) => {
                for (group, replica) in replicas {
                    if let Some(partition) = self.topics.partition_mut(group) {
                        partition.note_begun(replica);
                    }
                }
            }
            Command::Leaders(leaders) => {
                for (group, node, term) in leaders {
                    let partition = self.topics.partition_mut(group);
                    if let Some(partition) = partition.filter(|p| p.leader.is_none_or(|(_, known)| known < term)) {
                        partition.leader = Some((node, term));
                    }
                }
            }
            Command::RaiseFloors(floors) => {
                floors.into_iter().for_each(|(group, floor, force)| self.raise_floor(group, floor, force));
            }
            Command::Tenants(command) => return self.apply_to_tenants(command).into(),
            Command::SetCertificate { node, sha256 } => {
                self.members.entry(node).and_modify(|member| member.profile.certificate_sha256 = sha256);
            }
            Command::AuditOnly => {}
            Command::AuditWritten(end) => self.audit.mark_written(end),
            Command::Restore(step) => return self.restore(step).into(),
            Command::ResumeRestore { backup } => self.resume_restore(backup),
            // A subscriber whose token is held cannot help being idle.
            Command::Delivery(delivery::Command::Sweep { .. }) if self.hold.is_some() => {
                return Outcome::Delivery(delivery::Outcome::Done);
            }
            Command::Delivery(command) => {
                if let delivery::Command::PutSubscription { topic, name, .. } = &command
                    && let Err(refusal) = self.check_subscription(*topic, name)
                {
                    return Outcome::Refused(refusal);
                }
                if let delivery::Command::PutSubscriber { subscription, name, .. } = &command
                    && let Err(refusal) = self.check_subscriber(*subscription, name)
                {
                    return Outcome::Refused(refusal);
                }
                let burial = self.burial_in(&command);
                let cluster = Surroundings { members: &self.members, topics: &self.topics };
                let outcome = self.delivery.apply(command, &cluster);
                self.note_burial(burial);
                return Outcome::Delivery(outcome);
            }
            Command::Agent(topic, command) => {
                if let agents::Command::PutPush(push) = &command
                    && let Err(refusal) = self.check_subscription(push.topic, &push.subscription)
                {
                    return Outcome::Refused(refusal);
                }
                return Outcome::Agent(self.apply_to_agent(topic, command));
            }
        }
        Outcome::Done
    }

    /// Whether the cluster takes requests: all of its seeds have joined.
    pub fn is_formed(&self) -> bool {
        self.topics.get(DEAD_LETTERS).is_some()
    }

    /// The core of `node` that owns its replica of `group`, if it has one.
    pub fn address_of(&self, group: GroupId, node: NodeId) -> Option<Address> {
        let replica = self.topics.partition(group)?.replica_on(node)?;
        Some(self.members.get(&node)?.address_of(replica.slot))
    }

    /// The first offset of a partition that somebody still needs, if anybody needs any.
    pub fn first_needed(&self, group: GroupId) -> Option<Offset> {
        if group.topic == DEAD_LETTERS {
            return self.delivery.lowest_dead_letter();
        }
        let for_tasks = self.agents.ledger(group).map(agents::Ledger::first_needed);
        self.delivery.lowest_floor(group.topic, group.partition).into_iter().chain(for_tasks).min()
    }

    /// The offset after the last event of a partition that anything here refers to.
    pub fn used_offsets(&self, group: GroupId) -> Offset {
        let floor = self.topics.partition(group).map_or(Offset(0), |partition| partition.floor);
        if group.topic == DEAD_LETTERS {
            return self.delivery.dead_letter_pointers().map(|stored_at| stored_at + 1).fold(floor, Offset::max);
        }
        let subscribers = self.delivery.of_topic(group.topic).flat_map(|it| it.subscribers.values());
        let logs = subscribers.filter_map(|it| Some(&it.cursors.get(group.partition.0 as usize)?.log));
        let last =
            logs.flat_map(|log| [log.settled.ranges().next_back(), log.failures.iter().next_back().map(|it| it.0)]);
        let followed = self.agents.ledger(group).map(|ledger| ledger.followed);
        last.flatten().map(|range| Offset(range.end)).chain(followed).fold(floor, Offset::max)
    }

    pub fn encode(&self) -> Bytes {
        codec::encode(self)
    }

    pub fn decode(bytes: &[u8]) -> Result<State, DecodeError> {
        codec::decode(bytes)
    }

    fn form(&mut self, nodes: Vec<NodeId>) -> Result<Outcome, Refusal> {
        // The replicas are a wish: the topic grows to three as nodes are added.
        let change =
            TopicChange { replicas: Some(3), retention_ms: Some(Some(DEAD_LETTER_GRACE_MS)), ..Default::default() };
        self.put_topic(SYSTEM_TENANT, "dead-letters".into(), change, &[nodes])?;
        assert!(self.is_formed(), "no topic is made before the cluster has formed");
        Ok(Outcome::Done)
    }

    fn reassign(&mut self, group: GroupId, version: u32, nodes: &[NodeId]) {
        if self.can_hold(nodes)
            && let Some(partition) = self.topics.partition_mut(group).filter(|partition| partition.version == version)
        {
            partition.reassign(nodes, &mut self.members);
        }
    }

    fn raise_floor(&mut self, group: GroupId, floor: Offset, force: bool) {
        // The cursors that hold events back arrive last.
        if self.is_restoring() {
            return;
        }
        // A leader may have asked just before it saw the hold begin.
        if self.holds_retention(group.topic)
            && self.topics.get(group.topic).is_some_and(|it| it.tenant != crate::SYSTEM_TENANT)
        {
            return;
        }
        let floor = self.first_needed(group).filter(|_| !force).map_or(floor, |needed| needed.min(floor));
        if let Some(partition) = self.topics.partition_mut(group) {
            partition.floor = partition.floor.max(floor);
        }
    }
}

/// The rest of the state, as the delivery stores see it.
pub(crate) struct Surroundings<'a> {
    pub members: &'a BTreeMap<NodeId, Member>,
    pub topics: &'a Topics,
}

impl delivery::Cluster for Surroundings<'_> {
    fn partitions(&self, topic: TopicId) -> Option<u32> {
        self.topics.get(topic).map(|topic| topic.partition_count())
    }

    fn floor(&self, topic: TopicId, partition: PartitionId) -> Offset {
        self.topics.partition(GroupId { topic, partition }).map_or(Offset(0), |partition| partition.floor)
    }

    fn session(&self, node: NodeId) -> Option<u64> {
        self.members.get(&node)?.session
    }
}
