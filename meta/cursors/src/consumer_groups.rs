//! The consumer groups that live in one cursor group: their members and their commits.
//!
//! A group's coordinator judges each request by one revision of the group, and its write applies to that revision alone.
//! So a commit that passed in one generation never lands in another, whichever core takes itself for the coordinator.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use weirline_record::{PartitionId, TenantId, TopicId};

use crate::{ConsumerGroupId, Header, Member, Membership, Outcome, Phase, Refusal};

/// Where a group stands in one partition.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Committed {
    /// Of the next event to read.
    pub offset: i64,
    pub leader_epoch: Option<i32>,
    pub metadata: String,
    /// A link has brought it from another cluster, and may replace it. All the rest is the client's to choose.
    pub is_copy: bool,
}

impl Committed {
    /// About the memory that it takes, and more than its encoding does.
    pub fn bytes(&self) -> usize {
        64 + self.metadata.len()
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ConsumerGroup {
    pub tenant: TenantId,
    /// How many writes it has had.
    pub revision: u64,
    pub membership: Membership,
    pub commits: BTreeMap<(TopicId, PartitionId), Committed>,
    /// How long the cluster has run since its last write, if it has no members.
    pub idle_ms: u64,
}

impl ConsumerGroup {
    pub fn commits_in(&self, topic: TopicId) -> impl Iterator<Item = (PartitionId, &Committed)> {
        let own = self.commits.range((topic, PartitionId(0))..=(topic, PartitionId(u32::MAX)));
        own.map(|(&(_, partition), committed)| (partition, committed))
    }

    fn bytes(&self) -> usize {
        self.membership.members.values().map(Member::bytes).chain(self.commits.values().map(Committed::bytes)).sum()
    }
}

/// All that has changed in a group since `revision`. `None` removes a member or a commit.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct GroupWrite {
    pub id: ConsumerGroupId,
    pub tenant: TenantId,
    pub revision: u64,
    pub header: Header,
    pub members: Vec<(String, Option<Member>)>,
    pub commits: BTreeMap<(TopicId, PartitionId), Option<Committed>>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum GroupCommand {
    Write(Box<GroupWrite>),
    /// Time has passed for those of these groups that have no members. It must not be repeated.
    Age {
        groups: Vec<(ConsumerGroupId, TenantId)>,
        by_ms: u64,
    },
    /// Drops what the control group has deleted.
    Forget {
        groups: Vec<ConsumerGroupId>,
        topics: Vec<TopicId>,
    },
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ConsumerGroups {
    by_id: BTreeMap<ConsumerGroupId, ConsumerGroup>,
    /// Of each tenant's members and commits.
    bytes: BTreeMap<TenantId, usize>,
}

impl ConsumerGroups {
    pub fn get(&self, id: ConsumerGroupId) -> Option<&ConsumerGroup> {
        self.by_id.get(&id)
    }

    pub fn all(&self) -> impl Iterator<Item = (ConsumerGroupId, &ConsumerGroup)> {
        self.by_id.iter().map(|(&id, group)| (id, group))
    }

    pub fn bytes_of(&self, tenant: TenantId) -> usize {
        self.bytes.get(&tenant).copied().unwrap_or(0)
    }

    /// What a backup keeps. The members are another cluster's, and so are the leader epochs: a client that knew one
    /// would take the restored partition's leaders for outdated.
    pub fn for_backup(&self) -> ConsumerGroups {
        let mut copy = ConsumerGroups::default();
        for (id, group) in self.all() {
            let Header { phase, .. } = group.membership.header;
            let phase = if phase == Phase::Dead { phase } else { Phase::Empty };
            let header = Header { phase, assignor: None, leader: None, ..group.membership.header.clone() };
            let mut commits = group.commits.clone();
            commits.values_mut().for_each(|committed| committed.leader_epoch = None);
            let membership = Membership { header, members: BTreeMap::new() };
            copy.add(id, ConsumerGroup { membership, commits, ..*group });
        }
        copy
    }

    /// Cuts it into parts that each hold at most `bytes`, or else one group.
    pub(crate) fn into_parts(self, bytes: usize) -> Vec<ConsumerGroups> {
        let (mut parts, mut filled) = (Vec::<ConsumerGroups>::new(), 0);
        for (id, group) in self.by_id {
            let more = 1024 + group.bytes();
            if parts.is_empty() || filled + more > bytes {
                parts.push(ConsumerGroups::default());
                filled = 0;
            }
            filled += more;
            parts.last_mut().expect("there is a part").add(id, group);
        }
        parts
    }

    pub(crate) fn seed(&mut self, seed: ConsumerGroups) {
        seed.by_id.into_iter().for_each(|(id, group)| self.add(id, group));
    }

    pub(crate) fn apply(&mut self, command: GroupCommand) -> Outcome {
        match command {
            GroupCommand::Write(write) => return self.write(*write),
            GroupCommand::Age { groups, by_ms } => {
                for (id, tenant) in groups {
                    let group = self.by_id.entry(id).or_insert_with(|| ConsumerGroup { tenant, ..Default::default() });
                    group.idle_ms += if group.membership.members.is_empty() { by_ms } else { 0 };
                }
            }
            GroupCommand::Forget { groups, topics } => {
                groups.iter().for_each(|id| drop(self.by_id.remove(id)));
                self.bytes.clear();
                for (id, mut group) in std::mem::take(&mut self.by_id) {
                    group.commits.retain(|(topic, _), _| !topics.contains(topic));
                    self.add(id, group);
                }
            }
        }
        Outcome::Done
    }

    /// Unless it has that group already.
    fn add(&mut self, id: ConsumerGroupId, group: ConsumerGroup) {
        if !self.by_id.contains_key(&id) {
            *self.bytes.entry(group.tenant).or_default() += group.bytes();
            self.by_id.insert(id, group);
        }
    }

    fn write(&mut self, GroupWrite { id, tenant, revision, header, members, commits }: GroupWrite) -> Outcome {
        if self.get(id).map_or(0, |group| group.revision) != revision {
            return Outcome::Refused(Refusal::OldRevision);
        }
        let group = self.by_id.entry(id).or_insert_with(|| ConsumerGroup { tenant, ..Default::default() });
        let total = self.bytes.entry(tenant).or_default();
        (group.revision, group.idle_ms, group.membership.header) = (revision + 1, 0, header);
        change(&mut group.membership.members, members, total, Member::bytes);
        change(&mut group.commits, commits, total, Committed::bytes);
        Outcome::Done
    }
}

fn change<K: Ord, V>(
    map: &mut BTreeMap<K, V>,
    changes: impl IntoIterator<Item = (K, Option<V>)>,
    total: &mut usize,
    bytes: impl Fn(&V) -> usize,
) {
    for (key, value) in changes {
        *total += value.as_ref().map_or(0, &bytes);
        let old = match value {
            Some(value) => map.insert(key, value),
            None => map.remove(&key),
        };
        *total -= old.as_ref().map_or(0, &bytes);
    }
}
