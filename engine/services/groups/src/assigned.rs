//! The `consumer` protocol and share groups, in which the coordinator assigns the partitions.
//!
//! Each change of members or topics starts an epoch with a new target. A member moves to it by itself: it first gives
//! up what it loses, and is given a partition only once nobody else holds it. A share group's members all get all.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use weirline_broker::service::cursors::{AssignedMember, TopicSizes};
use weirline_record::TopicId;

use crate::assignors::{self, Assignor};
use crate::checks::check_member;
use crate::roster::{Roster, millis};
use crate::{Assignment, GroupError, Heartbeat, HeartbeatAnswer, JOINING, Kind, LEAVING, Member, Phase, STEPPING_OUT};

const INTERVAL_MS: u32 = 2_000;
/// For a member that waits for partitions which others have yet to give up.
const WAITING_INTERVAL_MS: u32 = 250;

/// The topics, as the member that is heard from may see them.
pub(crate) trait Catalog {
    /// What some names and a pattern stand for.
    fn resolve(&self, names: &BTreeSet<String>, pattern: Option<&str>) -> Result<TopicSizes, GroupError>;
    fn is_deleted(&self, topic: TopicId) -> bool;
}

pub(crate) struct Assigned {
    session_timeout_ms: u32,
    /// By when each member must have given up what it was told to.
    revocations: BTreeMap<String, Duration>,
}

/// All that a member may use.
fn assignment_of(kind: Kind, member: &AssignedMember) -> Assignment {
    if kind == Kind::Share { assignors::partitions_of(&member.subscribed).collect() } else { member.owned.clone() }
}

/// The member that a heartbeat comes from or takes the place of, if there is one.
fn former_id(roster: &Roster, kind: Kind, beat: &Heartbeat) -> Result<Option<String>, GroupError> {
    let Heartbeat { who, epoch, owned, .. } = beat;
    if *epoch == JOINING {
        return match who.instance.as_ref().and_then(|instance| roster.id_of_instance(instance)) {
            Some(id) if *id == who.member => Ok(Some(id.clone())),
            Some(id) if roster.members()[id].assigned.epoch != STEPPING_OUT => Err(GroupError::UnreleasedInstance),
            Some(_) if roster.members().contains_key(&who.member) => Err(GroupError::FencedInstance),
            Some(id) => Ok(Some(id.clone())),
            None => Ok(roster.members().contains_key(&who.member).then(|| who.member.clone())),
        };
    }
    let known = &roster.identify(kind, who)?.assigned;
    // The answer that told it of its epoch may have been lost.
    let has_missed_answer = *epoch == known.previous_epoch
        && known.epoch != STEPPING_OUT
        && (kind == Kind::Share
            || owned.as_ref().is_some_and(|owned| (owned - &known.owned).is_subset(&known.revoking)));
    let stands = *epoch < JOINING || *epoch == known.epoch || has_missed_answer;
    if stands { Ok(Some(who.member.clone())) } else { Err(GroupError::FencedEpoch) }
}

/// Starts an epoch, with a new target for each member.
fn retarget(roster: &mut Roster) {
    roster.advance(Phase::Stable);
    if roster.header.kind == Kind::Share || roster.is_empty() {
        return;
    }
    let assignor = Assignor::chosen_by(roster.members().values());
    roster.header.assignor = Some(assignor.name().to_owned());
    let mut members: Vec<_> = roster.members().iter().collect();
    // Static members keep their order through restarts.
    members.sort_by_key(|(id, member)| member.instance.as_ref().unwrap_or(id));
    let targets = assignor.assign(&Vec::from_iter(members.iter().map(|(_, member)| &member.assigned)));
    let changed = members.into_iter().zip(targets).filter(|((_, member), target)| member.assigned.target != *target);
    for (id, target) in Vec::from_iter(changed.map(|((id, _), target)| (id.clone(), target))) {
        roster.edit(&id, |member| member.assigned.target = target);
    }
}

impl Assigned {
    pub fn load(roster: &Roster, session_timeout_ms: u32, now: Duration) -> Assigned {
        let revoking = roster.members().iter().filter(|(_, member)| !member.assigned.revoking.is_empty());
        let revocations = revoking.map(|(id, member)| (id.clone(), now + millis(member.rebalance_timeout_ms)));
        Assigned { session_timeout_ms, revocations: revocations.collect() }
    }

    pub fn heartbeat(
        &mut self,
        roster: &mut Roster,
        (kind, beat): (Kind, Heartbeat),
        catalog: &dyn Catalog,
        now: Duration,
    ) -> Result<HeartbeatAnswer, GroupError> {
        let (former_id, id, epoch) = (former_id(roster, kind, &beat)?, beat.who.member.clone(), beat.epoch);
        if epoch < JOINING {
            self.leave(roster, &id, epoch, now);
            return Ok(HeartbeatAnswer { member: id, epoch, interval_ms: 0, assignment: None });
        }
        let former = former_id.as_ref().map(|id| roster.members()[id].clone());
        // It sends all again after an error, which may have been a lost answer.
        let is_full = epoch == JOINING || beat.topics.is_some() || beat.pattern.is_some();
        let owned = beat.owned.clone();
        let member = self.updated(former.clone().unwrap_or_default(), beat, catalog)?;
        roster.check_room_for(&member, former.as_ref())?;

        roster.header.kind = kind;
        roster.header.protocol_type = kind.name().to_owned();
        if let Some(replaced) = former_id.filter(|former| *former != id) {
            roster.remove(&replaced);
        }
        let wishes = |member: &Member| (member.assigned.subscribed.clone(), member.assigned.assignor.clone());
        let has_changed = former.as_ref().map(wishes) != Some(wishes(&member));
        if has_changed {
            spread_topics(roster, &member, catalog);
        }
        if kind == Kind::Share {
            roster.header.shared_topics.extend(member.assigned.subscribed.keys());
        }
        roster.enter(&id, member, now);
        if has_changed {
            retarget(roster);
        }
        self.reconcile(roster, &id, (epoch, owned.as_ref()), now);

        let member = &roster.members()[&id].assigned;
        let assignment = assignment_of(kind, member);
        let is_news = is_full
            || epoch != member.epoch
            || former.is_none_or(|former| assignment_of(kind, &former.assigned) != assignment)
            || owned.is_some_and(|owned| owned != assignment);
        let interval_ms = if member.target.is_subset(&member.owned) { INTERVAL_MS } else { WAITING_INTERVAL_MS };
        Ok(HeartbeatAnswer {
            epoch: member.epoch,
            interval_ms: interval_ms.min(self.session_timeout_ms / 4),
            assignment: is_news.then_some(assignment),
            member: id,
        })
    }

    fn updated(&self, mut member: Member, beat: Heartbeat, catalog: &dyn Catalog) -> Result<Member, GroupError> {
        if beat.epoch == JOINING {
            // Whoever joins has nothing. What it owned is still its own, and it is told so again.
            let AssignedMember { target, owned, .. } = member.assigned;
            let assigned = AssignedMember { owned: &owned & &target, target, ..AssignedMember::default() };
            member = Member { instance: beat.who.instance, assigned, ..Member::default() };
        }
        (member.client_id, member.host) = (beat.client.id, beat.client.host);
        member.session_timeout_ms = self.session_timeout_ms;
        member.rebalance_timeout_ms = beat.rebalance_timeout_ms.unwrap_or(member.rebalance_timeout_ms);
        member.topics = beat.topics.unwrap_or(member.topics);
        let assigned = &mut member.assigned;
        assigned.rack = beat.rack.or(assigned.rack.take());
        assigned.assignor = beat.assignor.or(assigned.assignor.take());
        assigned.pattern = beat.pattern.or(assigned.pattern.take()).filter(|pattern| !pattern.is_empty());
        check_member(&Member { topics: member.topics.clone(), ..Member::default() })?;
        assigned.subscribed = catalog.resolve(&member.topics, assigned.pattern.as_deref())?;
        Ok(member)
    }

    /// Takes the member as far towards its target as is safe, by the epoch and the partitions that it says it has.
    fn reconcile(
        &mut self,
        roster: &mut Roster,
        id: &str,
        (known_epoch, reported): (i32, Option<&Assignment>),
        now: Duration,
    ) {
        let (member, epoch) = (&roster.members()[id], roster.header.generation);
        let mut next = member.assigned.clone();
        if !next.revoking.is_empty() && !reported.is_some_and(|owned| owned.is_disjoint(&next.revoking)) {
            return;
        }
        next.revoking = &next.owned - &next.target;
        next.owned = &next.owned & &next.target;
        if !next.revoking.is_empty() && next.epoch != JOINING {
            self.revocations.insert(id.to_owned(), now + millis(member.rebalance_timeout_ms));
        } else {
            self.revocations.remove(id);
            next.revoking.clear();
            let is_free = |partition: &&_| !roster.is_held(partition) || member.assigned.revoking.contains(partition);
            next.owned.extend(next.target.iter().filter(is_free));
            if next.epoch != epoch {
                (next.previous_epoch, next.epoch) = (known_epoch, epoch);
            }
        }
        roster.edit(id, |member| member.assigned = next);
    }

    fn leave(&mut self, roster: &mut Roster, id: &str, epoch: i32, now: Duration) {
        self.revocations.remove(id);
        if epoch == LEAVING || roster.members()[id].instance.is_none() {
            roster.remove(id);
            return retarget(roster);
        }
        roster.edit(id, |Member { assigned, .. }| (assigned.epoch, assigned.revoking) = (epoch, Assignment::new()));
        roster.renew(id, now);
    }

    /// Removes a member at an operator's word.
    pub fn remove_instance(&mut self, roster: &mut Roster, instance: &str, now: Duration) -> Result<(), GroupError> {
        let id = roster.id_of_instance(instance).ok_or(GroupError::UnknownMember)?.clone();
        self.leave(roster, &id, LEAVING, now);
        Ok(())
    }

    /// Does what is due, and says when there is more.
    pub fn tick(&mut self, roster: &mut Roster, now: Duration) -> Option<Duration> {
        if roster.header.kind == Kind::Classic {
            return None;
        }
        let mut gone = roster.silent(now);
        gone.extend(self.revocations.iter().filter(|(_, at)| **at <= now).map(|(id, _)| id.clone()));
        for id in &gone {
            self.revocations.remove(id);
            roster.remove(id);
        }
        if !gone.is_empty() {
            retarget(roster);
        }
        self.revocations.values().min().copied()
    }
}

/// Tells the others of the topics that `member` has found to be new, grown or deleted, so that each such change is assigned once.
/// One whose grants do not reach a new topic drops it at its next heartbeat, before it is told of it.
fn spread_topics(roster: &mut Roster, member: &Member, catalog: &dyn Catalog) {
    let known: BTreeSet<_> = roster.members().values().flat_map(|it| it.assigned.subscribed.keys().copied()).collect();
    let deleted: BTreeSet<_> = known.iter().copied().filter(|&topic| catalog.is_deleted(topic)).collect();
    let mut new = member.assigned.subscribed.clone();
    new.retain(|topic, _| !known.contains(topic));
    let size = |topic: &TopicId| member.assigned.subscribed.get(topic).copied().unwrap_or(0);
    let mut sizes = roster.members().values().flat_map(|it| &it.assigned.subscribed);
    if new.is_empty() && deleted.is_empty() && sizes.all(|(topic, &known)| known >= size(topic)) {
        return;
    }
    for id in Vec::from_iter(roster.members().keys().cloned()) {
        roster.edit(&id, |other| {
            other.assigned.subscribed.retain(|topic, _| !deleted.contains(topic));
            other.assigned.subscribed.iter_mut().for_each(|(topic, known)| *known = size(topic).max(*known));
            if other.topics == member.topics && other.assigned.pattern == member.assigned.pattern {
                other.assigned.subscribed.extend(&new);
            }
        });
    }
}
