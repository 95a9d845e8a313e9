//! Idle groups sleep: no ticks and no messages.
//!
//! A leader with nothing to do says so in its heartbeats. A follower that holds everything sleeps and says so, and
//! the leader sleeps when all that are present have. Each such pair is entered in the hub's links at both ends,
//! which wake it if the other core fails or disagrees.

use std::collections::BTreeMap;

use weirline_record::{Address, CoreId};

use super::Replica;
use crate::ids::ReplicaId;
use crate::links::Sleepers;
use crate::message::Body;

#[derive(Default)]
pub(super) struct Sleep {
    asleep: bool,
    offered: bool,
    idle_ticks: u32,
    /// A follower's leader, or a leader's sleeping followers.
    partners: BTreeMap<ReplicaId, (Address, Sleepers)>,
    gets_ticks: bool,
}

impl Sleep {
    pub fn is_asleep(&self) -> bool {
        self.asleep
    }

    pub fn is_offered(&self) -> bool {
        self.offered
    }
}

impl Replica {
    /// There is work: wakes up, and starts counting idle time anew.
    pub(super) fn stir(&mut self) {
        (self.sleep.idle_ticks, self.sleep.offered) = (0, false);
        while let Some((_, (address, sleepers))) = self.sleep.partners.pop_first() {
            self.hub.links.borrow_mut().remove(address, sleepers);
        }
        if !std::mem::take(&mut self.sleep.asleep) {
            return;
        }
        self.hub.calling.borrow_mut().remove(&self.group);
        if self.office.is_some() {
            // What the followers said before the sleep must not count towards the next check of the majority.
            self.raft.election_elapsed = 0;
            let own_id = self.raft.id;
            self.raft.mut_prs().quorum_recently_active(own_id);
        }
    }

    pub(super) fn enrol_for_ticks(&mut self) {
        let has_chores = || self.repair.is_needed() || self.is_disk_full() || self.transfer.is_active();
        let needs_ticks = !self.is_stopped() && (!self.sleep.asleep || has_chores());
        if std::mem::replace(&mut self.sleep.gets_ticks, needs_ticks) != needs_ticks {
            let mut awake = self.hub.awake.borrow_mut();
            let mut dozing = self.hub.dozing.borrow_mut();
            if needs_ticks {
                awake.insert(self.group);
                dozing.remove(&self.group);
            } else {
                awake.remove(&self.group);
                dozing.insert(self.group, self.hub.runtime.now());
            }
        }
    }

    fn pair_with(&mut self, partner: ReplicaId, core: CoreId, follower: ReplicaId) {
        let address = Address { node: partner.node, core };
        let sleepers = Sleepers { group: self.group, term: self.raft.term, follower };
        let mut links = self.hub.links.borrow_mut();
        match self.sleep.partners.insert(partner, (address, sleepers)) {
            Some(earlier) if earlier == (address, sleepers) => return,
            Some((address, sleepers)) => links.remove(address, sleepers),
            None => {}
        }
        links.add(address, sleepers);
    }

    pub(super) fn accept_sleep(&mut self, leader: ReplicaId, core: CoreId) {
        let has_all = self.is_synced() && self.raft.raft_log.committed == self.log.last_index();
        if self.office.is_none() && has_all && !self.is_disk_full() && !self.is_recovering() {
            self.pair_with(leader, core, self.id);
            self.sleep.asleep = true;
        } else {
            self.stir();
        }
    }

    pub(super) fn follower_answered(&mut self, from: ReplicaId, core: CoreId, asleep: bool) {
        if asleep && self.sleep.offered {
            self.pair_with(from, core, from);
        } else if self.sleep.asleep || self.sleep.partners.contains_key(&from) {
            self.stir();
        }
    }

    /// A leader's part of each tick.
    pub(super) fn consider_sleep(&mut self) {
        self.sleep.idle_ticks = self.sleep.idle_ticks.saturating_add(1);
        if self.sleep.idle_ticks < self.hub.settings.idle_ticks {
            return;
        }
        let last_index = self.log.last_index();
        let (present, absent): (Vec<_>, Vec<_>) = self.others().into_iter().partition(|&id| self.is_present(id));
        let has_all = |id: &ReplicaId| self.raft.prs().get(id.raft_id()).is_some_and(|it| it.matched == last_index);
        let is_idle = self.raft.state == raft::StateRole::Leader
            && self.office.as_ref().is_some_and(|office| !office.has_readers())
            && self.applied.index == last_index
            && self.raft.lead_transferee.is_none()
            && !self.is_disk_full()
            && present.iter().all(has_all);
        if !is_idle {
            return self.stir();
        }
        self.sleep.offered = true;
        let sleeps = |id| id == self.id || self.sleep.partners.contains_key(&id);
        if present.into_iter().all(sleeps) && self.members.has_majority(sleeps) {
            self.sleep.asleep = true;
            self.raft.msgs.clear();
            if !absent.is_empty() {
                self.hub.calling.borrow_mut().insert(self.group);
            }
        }
    }

    /// An answer wakes the group. An empty replica has no other way to be found.
    pub fn call_absent_followers(&mut self) {
        // A call is a heartbeat, and would keep the followers from replacing a leader that has stepped down.
        if self.office.is_none() {
            return;
        }
        let absent = self.others().into_iter().filter(|id| !self.sleep.partners.contains_key(id));
        self.tell(absent, Body::Heartbeat { term: self.raft.term, commit: 0, read: 0, sleep: false });
    }

    /// The core at `address` has not confirmed the sleep for a while. That time counts as the partner's silence.
    pub fn link_failed(&mut self, address: Address) {
        let silent_ticks = self.hub.settings.link_ticks();
        for (id, _) in self.sleep.partners.iter().filter(|(_, (at, _))| *at == address) {
            self.peers.entry(*id).and_modify(|peer| peer.silent_ticks = silent_ticks);
        }
        if self.sleep.asleep && self.office.is_none() {
            self.raft.election_elapsed = silent_ticks as usize - 1;
        }
        self.stir();
    }

    pub(super) fn receive_wake(&mut self, from: ReplicaId) {
        if self.office.is_some() && self.members.contains(from) {
            self.stir();
        }
    }
}
