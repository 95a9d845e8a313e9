//! Idle groups sleep: no ticks and no messages.
//!
//! A leader with nothing to do says so in its heartbeats. A follower that holds everything sleeps and says so, and
//! the leader sleeps when all that are present have. Each such pair is entered in the group manager's links at
//! both ends, which wake it if the other core fails or disagrees.

use std::collections::BTreeMap;
use std::rc::Rc;

use weirline_record::{Address, CoreId};

use super::context::Context;
use super::membership::Membership;
use super::peers::Peers;
use crate::ids::ReplicaId;
use crate::links::Sleepers;
use crate::message::Body;
use crate::raft_node::RaftNode;

pub(super) struct Sleep {
    context: Rc<Context>,
    asleep: bool,
    offered: bool,
    idle_ticks: u32,
    /// A follower's leader, or a leader's sleeping followers.
    partners: BTreeMap<ReplicaId, (Address, Sleepers)>,
    gets_ticks: bool,
}

impl Sleep {
    pub fn new(context: Rc<Context>) -> Sleep {
        Sleep { context, asleep: false, offered: false, idle_ticks: 0, partners: BTreeMap::new(), gets_ticks: false }
    }

    pub fn is_asleep(&self) -> bool {
        self.asleep
    }

    pub fn is_offered(&self) -> bool {
        self.offered
    }

    /// There is work: wakes up, and starts counting idle time anew.
    pub fn wake(&mut self, raft: &mut RaftNode) {
        let Context { group, manager, .. } = &*self.context;
        (self.idle_ticks, self.offered) = (0, false);
        while let Some((_, (address, sleepers))) = self.partners.pop_first() {
            manager.links.borrow_mut().remove(address, sleepers);
        }
        if std::mem::take(&mut self.asleep) {
            manager.calling.borrow_mut().remove(group);
            if raft.is_leader() {
                raft.bypass().restart_quorum_check();
            }
        }
    }

    pub fn enrol_for_ticks(&mut self, needs_ticks: bool) {
        let Context { group, manager, .. } = &*self.context;
        if std::mem::replace(&mut self.gets_ticks, needs_ticks) != needs_ticks {
            let (mut awake, mut dozing) = (manager.awake.borrow_mut(), manager.dozing.borrow_mut());
            if needs_ticks {
                awake.insert(*group);
                dozing.remove(group);
            } else {
                awake.remove(group);
                dozing.insert(*group, manager.runtime.now());
            }
        }
    }

    fn pair_with(&mut self, partner: ReplicaId, core: CoreId, term: u64, follower: ReplicaId) {
        let address = Address { node: partner.node, core };
        let sleepers = Sleepers { group: self.context.group, term, follower };
        let mut links = self.context.manager.links.borrow_mut();
        match self.partners.insert(partner, (address, sleepers)) {
            Some(earlier) if earlier == (address, sleepers) => return,
            Some((address, sleepers)) => links.remove(address, sleepers),
            None => {}
        }
        links.add(address, sleepers);
    }

    /// A follower takes up its leader's offer.
    pub fn accept(&mut self, leader: ReplicaId, core: CoreId, term: u64) {
        self.pair_with(leader, core, term, self.context.id);
        self.asleep = true;
    }

    pub fn note_answer(&mut self, follower: ReplicaId, core: CoreId, asleep: bool, raft: &mut RaftNode) {
        if asleep && self.offered {
            self.pair_with(follower, core, raft.term(), follower);
        } else if self.asleep || self.partners.contains_key(&follower) {
            self.wake(raft);
        }
    }

    /// A leader's part of each tick. `has_work` leaves out what the followers may lack.
    pub fn tick_leader(&mut self, has_work: bool, raft: &mut RaftNode, members: &Membership, peers: &Peers) {
        self.idle_ticks = self.idle_ticks.saturating_add(1);
        if self.idle_ticks < self.context.settings().idle_ticks {
            return;
        }
        let last_index = self.context.log.last_index();
        let present = || members.others().filter(|&id| peers.is_present(id));
        let has_all = |id| raft.progress(id).is_some_and(|it| it.matched == last_index);
        if has_work || !raft.is_leader() || raft.is_handing_over() || !present().all(has_all) {
            return self.wake(raft);
        }
        self.offered = true;
        let sleeps = |id| id == self.context.id || self.partners.contains_key(&id);
        if present().all(sleeps) && members.current.has_majority(sleeps) {
            self.asleep = true;
            if members.others().any(|id| !peers.is_present(id)) {
                self.context.manager.calling.borrow_mut().insert(self.context.group);
            }
        }
    }

    /// An answer wakes the group. An empty replica has no other way to be found.
    pub fn call_absent_followers(&self, raft: &RaftNode, members: &Membership, peers: &Peers) {
        // A call is a heartbeat, and would keep the followers from replacing a leader that has stepped down.
        if raft.is_leader() {
            let absent = members.others().filter(|id| !self.partners.contains_key(id));
            peers.tell(absent, Body::Heartbeat { term: raft.term(), commit: 0, read: 0, sleep: false });
        }
    }

    /// The core at `address` has not confirmed the sleep for a while. That time counts as the partner's silence.
    pub fn link_failed(&mut self, address: Address, raft: &mut RaftNode, peers: &mut Peers) {
        let silent_ticks = self.context.settings().link_ticks();
        for (id, _) in self.partners.iter().filter(|(_, (at, _))| *at == address) {
            peers.set_silence(*id, silent_ticks);
        }
        if self.asleep && !raft.is_leader() {
            raft.bypass().set_silence(silent_ticks - 1);
        }
        self.wake(raft);
    }
}
