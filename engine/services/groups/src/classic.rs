//! The classic protocol: all members join a generation, and its leader brings their assignments.
//!
//! What an assignment means is the members' own affair, so eager and cooperative assignors look alike from here. A
//! generation takes one assignment, from its leader's first sync.

use std::collections::{BTreeMap, BTreeSet};
use std::mem::take;
use std::time::Duration;

use bytes::Bytes;
use futures_channel::oneshot;
use weirline_broker::service::cursors::ClassicMember;

use crate::checks::check_member;
use crate::limits::MEMBERS;
use crate::roster::{Roster, millis};
use crate::{GroupError, Identity, Join, Joined, Kind, Member, Phase, Sync, Synced};

pub(crate) type Later<T> = oneshot::Receiver<Result<T, GroupError>>;
type Waiter<T> = oneshot::Sender<Result<T, GroupError>>;

/// What a new coordinator need not know: its members ask again, and its timers start again.
#[derive(Default)]
pub(crate) struct Classic {
    initial_delay: Duration,
    /// Ids that were given out and have not been used yet, each with its end.
    promised: BTreeMap<String, Duration>,
    joining: BTreeMap<String, Waiter<Joined>>,
    syncing: BTreeMap<String, Waiter<Synced>>,
    /// The members that have yet to ask for this generation's assignment.
    unsynced: BTreeSet<String>,
    /// For the joins while the group prepares a rebalance, and else for those syncs.
    deadline: Option<Duration>,
    /// The first rebalance of an empty group waits until then, so that members which start together share it.
    gathers_until: Option<Duration>,
}

fn answer<T>(waiter: Waiter<T>, result: Result<T, GroupError>) {
    // A client that has hung up asks again, or its session runs out.
    let _ = waiter.send(result);
}

fn at_once<T>(value: T) -> Later<T> {
    let (waiter, later) = oneshot::channel();
    answer(waiter, Ok(value));
    later
}

fn wait<T>(waiters: &mut BTreeMap<String, Waiter<T>>, id: &str) -> Later<T> {
    let (waiter, later) = oneshot::channel();
    if let Some(earlier) = waiters.insert(id.to_owned(), waiter) {
        answer(earlier, Err(GroupError::RebalanceInProgress));
    }
    later
}

fn bytes_for<'a>(member: &'a Member, protocol: &str) -> Option<&'a Bytes> {
    member.classic.protocols.iter().find(|(name, _)| name == protocol).map(|(_, bytes)| bytes)
}

/// Of the protocols that all members know, the one that most prefer.
fn elect(roster: &Roster) -> Option<String> {
    let members = || roster.members().values();
    let known = members().next()?.classic.protocols.iter().map(|(name, _)| name);
    let common: Vec<_> = known.filter(|name| members().all(|member| bytes_for(member, name).is_some())).collect();
    let prefers = |member: &Member, name: &String| {
        member.classic.protocols.iter().map(|(name, _)| name).find(|name| common.contains(name)) == Some(name)
    };
    common
        .iter()
        .rev()
        .max_by_key(|name| members().filter(|member| prefers(member, name)).count())
        .map(|&it| it.clone())
}

fn patience(roster: &Roster) -> Duration {
    millis(roster.members().values().map(|member| member.rebalance_timeout_ms).max().unwrap_or(0))
}

fn joined(roster: &Roster, id: &str) -> Joined {
    let header = &roster.header;
    let (protocol, leader) = (header.assignor.clone().unwrap_or_default(), header.leader.clone().unwrap_or_default());
    let listed = |(id, member): (&String, &Member)| {
        let who = Identity { member: id.clone(), instance: member.instance.clone() };
        (who, bytes_for(member, &protocol).cloned().unwrap_or_default())
    };
    Joined {
        member: id.to_owned(),
        generation: header.generation,
        protocol_type: header.protocol_type.clone(),
        members: if leader == id { roster.members().iter().map(listed).collect() } else { Vec::new() },
        skips_assignment: false,
        protocol,
        leader,
    }
}

fn synced(roster: &Roster, id: &str) -> Synced {
    Synced {
        protocol_type: roster.header.protocol_type.clone(),
        protocol: roster.header.assignor.clone().unwrap_or_default(),
        assignment: roster.members()[id].classic.assignment.clone(),
    }
}

/// Refuses whoever is not a member of this generation, and renews the session of one that is.
pub(crate) fn hear(roster: &mut Roster, who: &Identity, generation: i32, now: Duration) -> Result<(), GroupError> {
    roster.identify(Kind::Classic, who)?;
    if generation != roster.header.generation {
        return Err(GroupError::IllegalGeneration);
    }
    roster.renew(&who.member, now);
    Ok(())
}

impl Classic {
    pub fn load(roster: &Roster, initial_delay: Duration, now: Duration) -> Classic {
        let mut classic = Classic { initial_delay, ..Classic::default() };
        if let Phase::PreparingRebalance | Phase::CompletingRebalance = roster.header.phase {
            classic.deadline = Some(now + patience(roster));
            classic.unsynced = roster.members().keys().cloned().collect();
        }
        classic
    }

    pub fn has_promises(&self) -> bool {
        !self.promised.is_empty()
    }

    /// `new_id` is for a member that has none.
    pub fn join(
        &mut self,
        roster: &mut Roster,
        join: Join,
        new_id: String,
        now: Duration,
    ) -> Result<Later<Joined>, GroupError> {
        let Join { who, client, protocol_type, protocols, .. } = join;
        let former_id = match &who.instance {
            Some(instance) if who.member.is_empty() => roster.id_of_instance(instance).cloned(),
            None if who.member.is_empty() || self.promised.contains_key(&who.member) => None,
            _ => roster.identify(Kind::Classic, &who).map(|_| Some(who.member.clone()))?,
        };
        let former = former_id.as_ref().map(|id| roster.members()[id].clone());
        let others = || roster.members().iter().filter(|(id, _)| Some(*id) != former_id.as_ref());
        let is_common = |name: &str| others().all(|(_, other)| bytes_for(other, name).is_some());
        if (!roster.is_empty() && protocol_type != roster.header.protocol_type)
            || !protocols.iter().any(|(name, _)| is_common(name))
        {
            return Err(GroupError::InconsistentProtocol);
        }
        let mut member = Member {
            client_id: client.id,
            host: client.host,
            instance: who.instance.or_else(|| former.as_ref()?.instance.clone()),
            session_timeout_ms: join.session_timeout_ms,
            rebalance_timeout_ms: join.rebalance_timeout_ms,
            topics: join.topics,
            classic: ClassicMember { protocols, assignment: Bytes::new() },
            assigned: Default::default(),
        };
        check_member(&member)?;
        member.classic.assignment = former.as_ref().map(|it| it.classic.assignment.clone()).unwrap_or_default();
        roster.check_room_for(&member, former.as_ref())?;
        if who.member.is_empty() && member.instance.is_none() && join.takes_id_first {
            if self.promised.len() >= MEMBERS {
                return Err(GroupError::TooManyMembers);
            }
            self.promised.insert(new_id.clone(), now + millis(member.session_timeout_ms));
            return Err(GroupError::MemberIdRequired(new_id));
        }

        let id = if who.member.is_empty() { new_id } else { who.member };
        self.promised.remove(&id);
        (roster.header.kind, roster.header.protocol_type) = (Kind::Classic, protocol_type);
        let (phase, leader) = (roster.header.phase, roster.header.leader.clone().unwrap_or_default());
        let is_same = former.as_ref().is_some_and(|it| it.classic.protocols == member.classic.protocols);
        let has_same_topics = former.as_ref().is_some_and(|it| it.topics == member.topics);
        let replaced = former_id.filter(|former| *former != id);
        if let Some(replaced) = &replaced {
            self.dismiss(roster, replaced, GroupError::FencedInstance);
            if *replaced == leader {
                roster.header.leader = Some(id.clone());
            }
        }
        roster.enter(&id, member, now);
        match (phase, replaced) {
            // A static member has restarted, which the others need not notice.
            (Phase::Stable, Some(_)) if has_same_topics && elect(roster) == roster.header.assignor => {
                let answer = joined(roster, &id);
                Ok(at_once(match join.can_skip_assignment {
                    true => Joined { skips_assignment: answer.leader == id, ..answer },
                    // If it knew that it leads, it would assign the partitions anew.
                    false => Joined { leader, members: Vec::new(), ..answer },
                }))
            }
            // It has missed its answer. A leader that joins a stable group has seen the topics change.
            (Phase::CompletingRebalance, None) if is_same => Ok(at_once(joined(roster, &id))),
            (Phase::Stable, None) if is_same && id != leader => Ok(at_once(joined(roster, &id))),
            _ => {
                if phase == Phase::Empty || (former.is_none() && self.gathers_until.is_some()) {
                    self.gathers_until = Some(now + self.initial_delay);
                }
                roster.header.leader.get_or_insert_with(|| id.clone());
                let later = wait(&mut self.joining, &id);
                self.rebalance(roster, now);
                Ok(later)
            }
        }
    }

    pub fn sync(&mut self, roster: &mut Roster, sync: Sync, now: Duration) -> Result<Later<Synced>, GroupError> {
        hear(roster, &sync.who, sync.generation, now)?;
        let (id, header) = (&sync.who.member, &roster.header);
        if sync.protocol_type.is_some_and(|it| it != header.protocol_type)
            || (sync.protocol.is_some() && sync.protocol != header.assignor)
        {
            return Err(GroupError::InconsistentProtocol);
        }
        match header.phase {
            Phase::CompletingRebalance if header.leader.as_ref() == Some(id) => {
                self.assign(roster, sync.assignments.into_iter().collect(), now)?;
            }
            Phase::CompletingRebalance | Phase::Stable => {}
            _ => return Err(GroupError::RebalanceInProgress),
        }
        self.unsynced.remove(id);
        Ok(if roster.header.phase == Phase::Stable { at_once(synced(roster, id)) } else { wait(&mut self.syncing, id) })
    }

    fn assign(&mut self, roster: &mut Roster, given: BTreeMap<String, Bytes>, now: Duration) -> Result<(), GroupError> {
        let ids: Vec<String> = roster.members().keys().cloned().collect();
        let replaced = roster.members().values().map(|member| member.classic.assignment.len()).sum();
        roster.check_growth(ids.iter().filter_map(|id| given.get(id)).map(Bytes::len).sum(), replaced)?;
        for id in &ids {
            // A copy, which does not keep the whole request in memory.
            let assignment = given.get(id).map(|bytes| Bytes::copy_from_slice(bytes)).unwrap_or_default();
            roster.edit(id, |member| member.classic.assignment = assignment);
        }
        roster.header.phase = Phase::Stable;
        for (id, waiter) in take(&mut self.syncing) {
            roster.renew(&id, now);
            answer(waiter, Ok(synced(roster, &id)));
        }
        Ok(())
    }

    /// An operator names a static member by its instance alone.
    pub fn leave(&mut self, roster: &mut Roster, mut who: Identity, now: Duration) -> Result<(), GroupError> {
        if self.promised.remove(&who.member).is_some() {
            return Ok(());
        }
        if let Some(instance) = who.instance.as_ref().filter(|_| who.member.is_empty()) {
            who.member = roster.id_of_instance(instance).ok_or(GroupError::UnknownMember)?.clone();
        }
        roster.identify(Kind::Classic, &who)?;
        self.dismiss(roster, &who.member, GroupError::UnknownMember);
        self.rebalance(roster, now);
        Ok(())
    }

    /// Does what is due, and says when there is more.
    pub fn tick(&mut self, roster: &mut Roster, now: Duration) -> Option<Duration> {
        self.promised.retain(|_, end| now < *end);
        if roster.header.kind != Kind::Classic {
            return None;
        }
        // One that waits for an answer sends no heartbeats.
        self.joining.keys().chain(self.syncing.keys()).for_each(|id| roster.renew(id, now));
        let mut gone = roster.silent(now);
        if roster.header.phase != Phase::PreparingRebalance && self.deadline.take_if(|at| *at <= now).is_some() {
            gone.extend(take(&mut self.unsynced));
        }
        gone.iter().for_each(|id| self.dismiss(roster, id, GroupError::UnknownMember));
        if !gone.is_empty() || roster.header.phase == Phase::PreparingRebalance {
            self.rebalance(roster, now);
        }
        [self.deadline, self.gathers_until].into_iter().flatten().min()
    }

    fn dismiss(&mut self, roster: &mut Roster, id: &str, error: GroupError) {
        roster.remove(id);
        self.unsynced.remove(id);
        self.joining.remove(id).into_iter().for_each(|waiter| answer(waiter, Err(error.clone())));
        self.syncing.remove(id).into_iter().for_each(|waiter| answer(waiter, Err(error.clone())));
    }

    /// Begins a rebalance unless one is under way, and starts the next generation if all are there or time is up.
    fn rebalance(&mut self, roster: &mut Roster, now: Duration) {
        if roster.header.phase != Phase::PreparingRebalance {
            (roster.header.phase, self.deadline) = (Phase::PreparingRebalance, Some(now + patience(roster)));
            for (id, waiter) in take(&mut self.syncing) {
                roster.renew(&id, now);
                answer(waiter, Err(GroupError::RebalanceInProgress));
            }
        }
        let is_overdue = self.deadline.is_some_and(|at| at <= now);
        self.gathers_until.take_if(|until| *until <= now || is_overdue || roster.is_empty());
        if self.gathers_until.is_some() || (self.joining.len() < roster.members().len() && !is_overdue) {
            return;
        }
        // A static member goes only with its session.
        let late = roster.members().iter().filter(|(id, it)| it.instance.is_none() && !self.joining.contains_key(*id));
        for id in Vec::from_iter(late.map(|(id, _)| id.clone())) {
            roster.remove(&id);
        }
        self.deadline = (!roster.is_empty()).then(|| now + patience(roster));
        if self.joining.is_empty() && !roster.is_empty() {
            return;
        }
        let leader = roster.header.leader.take().filter(|leader| self.joining.contains_key(leader));
        roster.header.leader = leader.or_else(|| self.joining.keys().next().cloned());
        roster.header.assignor = elect(roster);
        roster.advance(Phase::CompletingRebalance);
        self.unsynced = roster.members().keys().cloned().collect();
        for (id, waiter) in take(&mut self.joining) {
            roster.renew(&id, now);
            answer(waiter, Ok(joined(roster, &id)));
        }
    }
}
