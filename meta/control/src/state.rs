//! The whole replicated state, and the one function that changes it.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use weirline_record::{Address, NodeId, Offset, PartitionId, TenantId, TopicId};
use weirline_replica::GroupId;

use crate::agents::{self, Agents};
use crate::codec::{self, DecodeError};
use crate::{
    Cluster, Command, DescriptorShortage, Entry, LogStart, Member, Outcome, Quota, Restore, SYSTEM_TENANT, Standing,
    Tenants, TokenId, Topic, Topics, audit, cursor_groups, delivery, descriptors, format1, links, members, quotas,
    restore, tenants, topics, versions,
};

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
    pub hold: Option<crate::Hold>,
    pub(crate) staged: restore::Staged,
    /// By the id of the topic that each has made.
    pub topic_restores: BTreeMap<TopicId, crate::TopicRestore>,
    pub backups: crate::Backups,
    pub(crate) last_incarnation: u32,
    pub(crate) last_session: u64,
    /// The metadata identities of removed and replaced nodes, which may not come back.
    pub(crate) retired_disks: BTreeSet<u64>,
    pub audit: crate::audit::Backlog,
    pub(crate) format1: Option<format1::Remains>,
    pub consumer_groups: crate::ConsumerGroups,
    pub links: links::Links,
    pub archive_claims: crate::ArchiveClaims,
}

impl State {
    /// Applies the command that the log holds at `index`.
    pub fn apply(&mut self, index: u64, mut command: Command) -> Outcome {
        self.applied_index = index;
        if !matches!(command, Command::Format1(_)) {
            format1::mark(self);
        }
        let owner = command.sink_owner();
        let outcome = links::check(self, &mut command).map_or_else(Outcome::Refused, |()| self.carry_out(command));
        links::note_outcome(self, &outcome);
        self.join_wildcards(&outcome);
        // A sink may commit after the revocation of the token that gave it.
        if let Some(owner) = owner.filter(|&owner| self.tenants.token(owner).is_none()) {
            self.delivery.suspend_sinks_of(owner);
        }
        for log in std::mem::take(&mut self.delivery.orphaned_logs) {
            let _ = topics::delete(self, log);
        }
        outcome
    }

    pub(crate) fn carry_out(&mut self, command: Command) -> Outcome {
        match command {
            Command::Found { cluster, node, disk, profile } => {
                self.cluster.get_or_insert(cluster);
                return members::join(self, node, disk, profile, None).into();
            }
            Command::Form => cursor_groups::open(self),
            Command::OpenScheduleLog(group) => return crate::schedules::open_log(self, group).into(),
            Command::OpenLetterLog(subscription) => return cursor_groups::open_letter_log(self, subscription).into(),
            Command::Join { node, disk, profile, seen } => {
                return members::join(self, node, disk, profile, seen).into();
            }
            Command::Register { node, disk, boot, profile } => {
                return members::register(self, node, disk, boot, profile).into();
            }
            Command::EndSession { node, session } => members::end_session(self, node, session),
            Command::SetStanding { node, standing } => return members::set_standing(self, node, standing).into(),
            Command::AgreeVersion(version) => return versions::agree(self, version).into(),
            Command::Forget { node } => return members::forget(self, node).into(),
            Command::PutTopic { tenant, name, change, placement } => {
                return topics::put(self, tenant, name, change, &placement).into();
            }
            Command::DeleteTopic { topic } => return topics::delete(self, topic).into(),
            Command::PurgeTopic { topic, ends } => return topics::purge(self, topic, &ends).into(),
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
            Command::ChangeRuns { group, founder, splice } => {
                let partition = self.topics.partition_mut(group).filter(|partition| partition.founder() == founder);
                if !partition.is_some_and(|partition| partition.archive.apply(splice)) {
                    return Outcome::Refused(crate::Refusal::Outdated);
                }
            }
            Command::RaiseLogStarts(starts) => starts.into_iter().for_each(|start| self.raise_log_start(start)),
            Command::Tenants(command) => return tenants::apply(self, command).into(),
            Command::SetCertificate { node, sha256 } => {
                self.members.entry(node).and_modify(|member| member.profile.certificate_sha256 = sha256);
            }
            Command::ClaimArchive { node, site, claim } => {
                return crate::archive_claims::apply(self, node, site, claim).into();
            }
            Command::AskForPass(group) => return crate::compaction::ask_for_pass(self, group).into(),
            Command::Compaction(change) => return crate::compaction::apply(self, change).into(),
            Command::EndOrderByKey(topic) => return topics::end_order_by_key(self, topic).into(),
            Command::Format1(command) => format1::apply(self, command),
            Command::FinishMigration => format1::finish(self),
            Command::ConsumerGroup(command) => return crate::consumer_groups::apply(self, command).into(),
            Command::Grow { topic, mark, step } => return crate::growth::apply(self, topic, mark, step),
            Command::Schema(change) => return crate::schemas::apply(self, change).into(),
            Command::SetFreeSpace { node, bytes } => {
                self.members.entry(node).and_modify(|member| member.free_bytes = Some(bytes));
            }
            Command::Link(command) => return links::apply(self, command).into(),
            Command::AuditOnly => {}
            Command::AuditWritten(end) => self.audit.mark_written(end),
            Command::Restore(step) => return restore::apply(self, step).into(),
            Command::RestoreTopic(step) => return crate::topic_restore::apply(self, step).into(),
            Command::Backup(step) => return self.backups.apply(step).into(),
            Command::Delivery(delivery::Command::PutSubscription { topic, .. }) if self.restores_alone(topic) => {
                return Outcome::Refused(crate::Refusal::RestoringTopic);
            }
            Command::ResumeRestore { backup } => restore::resume(self, backup),
            // A cursor that somebody opened before its group was seeded would never get its progress.
            Command::Delivery(_) if self.is_migrating() => return Outcome::Refused(crate::Refusal::Outdated),
            // A subscriber whose token is held cannot help being idle.
            Command::Delivery(delivery::Command::Sweep { .. } | delivery::Command::RemoveIdle { .. })
                if self.holds_cluster() =>
            {
                return Outcome::Delivery(delivery::Outcome::Done);
            }
            Command::Delivery(command) => {
                if let delivery::Command::PutSubscription { topic, name, .. } = &command
                    && let Err(refusal) = quotas::check_subscription(self, *topic, name)
                {
                    return Outcome::Refused(refusal);
                }
                if let delivery::Command::PutWildcard(put) = &command
                    && let Err(refusal) = quotas::check_wildcard(self, put.tenant, &put.name)
                {
                    return Outcome::Refused(refusal);
                }
                if let delivery::Command::PutSubscriber { subscription, name, .. }
                | delivery::Command::PutWildcardSubscriber { subscription, name, .. } = &command
                    && let Err(refusal) = quotas::check_subscriber(self, *subscription, name)
                {
                    return Outcome::Refused(refusal);
                }

                let cluster = Surroundings { members: &self.members, topics: &self.topics };
                return Outcome::Delivery(self.delivery.apply(command, &cluster));
            }
            Command::Agent(topic, command) => {
                if let agents::Command::PutPush(push) = &command
                    && let Err(refusal) = quotas::check_subscription(self, push.topic, &push.subscription)
                {
                    return Outcome::Refused(refusal);
                }
                return Outcome::Agent(agents::apply(self, topic, command, |all, command, cluster| {
                    all.apply(command, cluster)
                }));
            }
        }
        Outcome::Done
    }

    /// Whether the cluster takes requests: all of its seeds have joined.
    pub fn is_formed(&self) -> bool {
        self.topics.last_id() > TopicId(0)
    }

    /// Whether the cursor groups and dead-letter logs may still lack what format 1 held. Until they have it, no cursor
    /// may be served and no event deleted.
    pub fn is_migrating(&self) -> bool {
        self.format1.is_some()
    }

    /// Whether a restore or a migration is still filling the logs. Nothing is known yet of what the cursors need.
    pub fn awaits_cursors(&self) -> bool {
        self.is_restoring() || self.is_migrating()
    }

    /// The core of `node` that owns its replica of `group`, if it has one.
    pub fn address_of(&self, group: GroupId, node: NodeId) -> Option<Address> {
        let replica = self.topics.partition(group)?.replica_on(node)?;
        Some(self.members.get(&node)?.address_of(replica.slot))
    }

    /// Applies the entry that the log holds at `index`.
    pub fn apply_entry(&mut self, index: u64, entry: Entry) -> Outcome {
        audit::apply_entry(self, index, entry)
    }

    /// Whether `node` is a member that has a session.
    pub fn is_live(&self, node: NodeId) -> bool {
        self.members.get(&node).is_some_and(|member| member.session.is_some())
    }

    /// The members that have a session, in the order of their ids.
    pub fn live_nodes(&self) -> Vec<NodeId> {
        self.members.values().filter(|member| member.session.is_some()).map(|member| member.id).collect()
    }

    /// The incarnation of the member that was admitted last.
    pub fn last_incarnation(&self) -> u32 {
        self.last_incarnation
    }

    /// Whether a node is being removed and no partition needs it any more.
    pub fn can_forget(&self, node: NodeId) -> bool {
        self.members.get(&node).is_some_and(|member| member.standing == Standing::Removing)
            && self.topics.census().stored.of(node) == 0
    }

    pub fn is_restoring(&self) -> bool {
        matches!(self.restore, Some(Restore::UnderWay(_)))
    }

    /// Whether the restore of one topic is still writing this one, which may be an internal one that goes with it.
    pub fn restores_alone(&self, topic: TopicId) -> bool {
        self.topic_restores.values().any(|restore| restore.logs.values().any(|&log| log == topic))
    }

    /// Whether any restore or migration is still writing the logs of this topic.
    pub fn is_filling(&self, topic: TopicId) -> bool {
        self.awaits_cursors() || self.restores_alone(topic)
    }

    /// Whether its logs take events with given offsets and times.
    pub fn takes_copies(&self, topic: TopicId) -> bool {
        self.is_filling(topic) || self.links.is_mirror(topic)
    }

    /// The first offset of a partition that a running backup has yet to copy.
    pub fn backup_needs(&self, group: GroupId) -> Option<Offset> {
        self.backups.needs(group)
    }

    /// Whether the restore of a whole backup waits to be resumed.
    pub fn holds_cluster(&self) -> bool {
        self.hold.as_ref().is_some_and(crate::Hold::is_of_cluster)
    }

    pub fn holds_retention(&self, topic: TopicId) -> bool {
        self.hold.as_ref().is_some_and(|hold| topic <= hold.last_topic || hold.topics.contains(&topic))
    }

    pub fn holds_token(&self, token: TokenId) -> bool {
        self.hold.as_ref().is_some_and(|hold| hold.tokens.contains(&token))
    }

    /// How much of a quota a tenant uses, for the quotas that the metadata can count.
    pub fn counted(&self, tenant: TenantId, quota: Quota) -> Option<u64> {
        quotas::counted(self, tenant, quota)
    }

    /// The nodes that have too few descriptors for their replicas, with one more each time that `added` names them.
    pub fn descriptor_shortages(&self, added: impl IntoIterator<Item = NodeId>) -> Vec<DescriptorShortage> {
        descriptors::shortages(self, added)
    }

    /// A version above the agreed one that every member handles, those that are down included.
    pub fn version_to_agree(&self) -> Option<u8> {
        let agreed = self.cluster.as_ref()?.format_version;
        let common = self.members.values().map(|member| member.profile.format_versions.newest).min()?;
        // Before that, a seed with an older build may be yet to join.
        (self.is_formed() && common > agreed).then_some(common)
    }

    pub fn encode(&self) -> Bytes {
        format1::encode_state(self).unwrap_or_else(|| codec::encode(self))
    }

    pub fn decode(bytes: &[u8]) -> Result<State, DecodeError> {
        if bytes.first() == Some(&format1::VERSION) { format1::decode_state(bytes) } else { codec::decode(bytes) }
    }

    /// Gives the subscriptions over many topics a cursor in each partition that the last command has made them match.
    fn join_wildcards(&mut self, outcome: &Outcome) {
        if let Outcome::Delivery(delivery::Outcome::Subscription { id, .. }) = *outcome {
            delivery::wildcards::complete(&mut self.delivery, id, &self.topics, &self.links);
        }
        for id in std::mem::take(&mut self.topics.widened) {
            // A whole restore brings the topics without their names, and then its own subscriptions.
            let is_named =
                |topic: &&Rc<Topic>| self.topics.named(topic.tenant, &topic.name).is_some_and(|it| it.id == id);
            if let Some(topic) = self.topics.get(id).filter(is_named).filter(|_| !self.restores_alone(id)) {
                delivery::wildcards::admit(&mut self.delivery, topic, &self.links);
            }
        }
    }

    fn reassign(&mut self, group: GroupId, version: u32, nodes: &[NodeId]) {
        if topics::can_hold(self, nodes)
            && let Some(partition) = self.topics.partition_mut(group).filter(|partition| partition.version == version)
        {
            partition.reassign(nodes, &mut self.members);
        }
    }

    fn raise_log_start(&mut self, LogStart { group, offset, seen }: LogStart) {
        if self.is_filling(group.topic) {
            return;
        }
        // A leader may have asked just before the topic became a compacted one.
        if self.topics.get(group.topic).is_some_and(|topic| topic.settings.keeps_keys()) {
            return;
        }
        // A leader may have asked just before it saw the hold begin.
        if self.holds_retention(group.topic)
            && self.topics.get(group.topic).is_some_and(|it| it.tenant != SYSTEM_TENANT)
        {
            return;
        }
        let needs = seen.into_iter().flat_map(|seen| {
            let for_tasks = self.agents.ledger(group).map(agents::Ledger::first_needed);
            self.delivery.needed_since(group.topic, group.partition, seen).into_iter().chain(for_tasks)
        });
        let floor = needs.chain(self.backup_needs(group)).fold(offset, Offset::min);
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
