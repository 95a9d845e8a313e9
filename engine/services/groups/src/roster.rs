//! A group's members as its coordinator has them, with their sessions and with what has yet to be written.

use std::collections::{BTreeMap, BTreeSet};
use std::mem::take;
use std::time::Duration;

use weirline_broker::service::cursors::{ConsumerGroup, ConsumerGroupId, GroupWrite};
use weirline_control::Topics;
use weirline_record::{PartitionId, TenantId, TopicId};

use crate::limits::MEMBERS;
use crate::{Assignment, Committed, GroupError, Header, Identity, Kind, Member, Membership, Phase};

pub(crate) fn millis(ms: u32) -> Duration {
    Duration::from_millis(ms.into())
}

#[derive(Default)]
pub(crate) struct Roster {
    pub header: Header,
    /// How many more bytes the tenant may store here. The coordinator sets it before each request.
    pub room: usize,
    members: BTreeMap<String, Member>,
    /// The id of each static member.
    instances: BTreeMap<String, String>,
    /// The partitions that some member owns, or has yet to give up.
    held: Assignment,
    sessions: BTreeMap<String, Duration>,

    written: Header,
    changed: BTreeSet<String>,
    commits: BTreeMap<(TopicId, PartitionId), Option<Committed>>,
    /// By how many bytes those changes add to what is stored, at most.
    growth: usize,
}

impl Roster {
    /// Every session starts afresh, since the members have had to find this coordinator.
    pub fn load(Membership { header, members }: Membership, now: Duration) -> Roster {
        let mut roster = Roster { written: header.clone(), header, ..Roster::default() };
        members.into_iter().for_each(|(id, member)| roster.enter(&id, member, now));
        Roster { changed: BTreeSet::new(), growth: 0, ..roster }
    }

    pub fn members(&self) -> &BTreeMap<String, Member> {
        &self.members
    }

    pub fn is_empty(&self) -> bool {
        self.members.is_empty()
    }

    pub fn id_of_instance(&self, instance: &str) -> Option<&String> {
        self.instances.get(instance)
    }

    pub fn is_held(&self, partition: &(TopicId, PartitionId)) -> bool {
        self.held.contains(partition)
    }

    /// The member that a request comes from, in a group of this kind.
    pub fn identify(&self, kind: Kind, who: &Identity) -> Result<&Member, GroupError> {
        match who.instance.as_ref().map(|instance| self.instances.get(instance)) {
            _ if self.header.kind != kind => Err(GroupError::UnknownMember),
            Some(Some(id)) if *id != who.member => Err(GroupError::FencedInstance),
            Some(None) => Err(GroupError::UnknownMember),
            _ => self.members.get(&who.member).ok_or(GroupError::UnknownMember),
        }
    }

    /// Refuses `member` in the place of `former`, or as one more, if that would pass a limit.
    pub fn check_room_for(&self, member: &Member, former: Option<&Member>) -> Result<(), GroupError> {
        if former.is_none() && self.members.len() >= MEMBERS {
            return Err(GroupError::TooManyMembers);
        }
        self.check_growth(member.bytes(), former.map_or(0, Member::bytes))
    }

    pub fn check_growth(&self, bytes: usize, replaced: usize) -> Result<(), GroupError> {
        if bytes.saturating_sub(replaced) <= self.room { Ok(()) } else { Err(GroupError::NoRoom) }
    }

    /// Adds or replaces a member that has just been heard from.
    pub fn enter(&mut self, id: &str, member: Member, now: Duration) {
        self.put(id, member);
        self.renew(id, now);
    }

    pub fn edit(&mut self, id: &str, change: impl FnOnce(&mut Member)) {
        if let Some(mut member) = self.members.get(id).cloned() {
            change(&mut member);
            self.put(id, member);
        }
    }

    pub fn remove(&mut self, id: &str) -> Option<Member> {
        self.sessions.remove(id);
        let member = self.members.remove(id)?;
        self.changed.insert(id.to_owned());
        if let Some(instance) = &member.instance {
            self.instances.remove(instance);
        }
        for partition in member.assigned.owned.iter().chain(&member.assigned.revoking) {
            self.held.remove(partition);
        }
        Some(member)
    }

    fn put(&mut self, id: &str, member: Member) {
        if self.members.get(id) == Some(&member) {
            return;
        }
        let session = self.sessions.remove_entry(id);
        let replaced = self.remove(id).as_ref().map_or(0, Member::bytes);
        self.growth += member.bytes().saturating_sub(replaced);
        self.sessions.extend(session);
        self.instances.extend(member.instance.clone().map(|instance| (instance, id.to_owned())));
        self.held.extend(member.assigned.owned.iter().chain(&member.assigned.revoking));
        self.changed.insert(id.to_owned());
        self.members.insert(id.to_owned(), member);
    }

    pub fn renew(&mut self, id: &str, now: Duration) {
        if let Some(member) = self.members.get(id) {
            self.sessions.insert(id.to_owned(), now + millis(member.session_timeout_ms));
        }
    }

    /// The members whose sessions have run out.
    pub fn silent(&self, now: Duration) -> Vec<String> {
        self.sessions.iter().filter(|(_, end)| **end <= now).map(|(id, _)| id.clone()).collect()
    }

    pub fn next_session_end(&self) -> Option<Duration> {
        self.sessions.values().min().copied()
    }

    /// Starts the next generation, in `phase` unless nobody is left.
    pub fn advance(&mut self, phase: Phase) {
        self.header.generation = self.header.generation.saturating_add(1);
        self.header.phase = phase;
        if self.is_empty() {
            (self.header.phase, self.header.assignor, self.header.leader) = (Phase::Empty, None, None);
        }
    }

    /// `None` deletes the commit. `replaced` is the size of the one that is stored.
    pub fn commit(&mut self, place: (TopicId, PartitionId), committed: Option<Committed>, replaced: usize) {
        self.growth += committed.as_ref().map_or(0, Committed::bytes).saturating_sub(replaced);
        self.commits.insert(place, committed);
    }

    pub fn growth(&self) -> usize {
        self.growth
    }

    pub fn has_changes(&self) -> bool {
        !self.changed.is_empty() || !self.commits.is_empty() || self.header != self.written
    }

    /// Notes the sizes of the topics that the changes bring, and forgets those that the group has done with.
    pub fn note_topics(&mut self, topics: &Topics, tenant: TenantId, stored: Option<&ConsumerGroup>) {
        let changed = || self.changed.iter().filter_map(|id| self.members.get(id));
        let named = changed().flat_map(|it| &it.topics).filter_map(|name| topics.named(tenant, name)).map(|it| it.id);
        let assigned = changed().flat_map(|it| it.assigned.subscribed.keys().copied());
        let committed = self.commits.iter().filter(|(_, commit)| commit.is_some()).map(|(place, _)| place.0);
        let sizes = &mut self.header.first_sizes;
        for topic in named.chain(assigned).chain(committed).filter_map(|id| topics.get(id)) {
            sizes.entry(topic.id).or_insert(topic.partition_count());
        }
        let has_commit = |topic: TopicId| {
            let is_kept = |partition| !self.commits.contains_key(&(topic, partition));
            self.commits.iter().any(|(place, commit)| place.0 == topic && commit.is_some())
                || stored.is_some_and(|stored| stored.commits_in(topic).any(|(partition, _)| is_kept(partition)))
        };
        let is_deleted = |topic: TopicId| topic <= topics.last_id() && topics.get(topic).is_none();
        sizes.retain(|&topic, _| !is_deleted(topic) && (!self.members.is_empty() || has_commit(topic)));
    }

    pub fn take_changes(&mut self, id: ConsumerGroupId, tenant: TenantId, revision: u64) -> GroupWrite {
        (self.written, self.growth) = (self.header.clone(), 0);
        let members = take(&mut self.changed).into_iter().map(|id| (id.clone(), self.members.get(&id).cloned()));
        let members = members.collect();
        GroupWrite { id, tenant, revision, header: self.header.clone(), members, commits: take(&mut self.commits) }
    }
}
