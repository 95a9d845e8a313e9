//! A group's membership, and the next safe step from it towards a goal.
//!
//! A step changes one replica, so any two successive majorities overlap. No step leaves the group without a
//! majority that is in sync.

use std::collections::BTreeSet;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::ids::ReplicaId;

const VERSION: u8 = 1;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Members {
    pub voters: BTreeSet<ReplicaId>,
    pub learners: BTreeSet<ReplicaId>,
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Step {
    Change(Members),
    /// The leader is next to go, and only another can remove it.
    HandOver(ReplicaId),
}

impl Members {
    pub fn new(voters: Vec<ReplicaId>, learners: Vec<ReplicaId>) -> Members {
        let voters: BTreeSet<_> = voters.into_iter().collect();
        let learners = learners.into_iter().filter(|id| !voters.contains(id)).collect();
        Members { voters, learners }
    }

    pub fn is_valid(&self) -> bool {
        !self.voters.is_empty() && self.voters.is_disjoint(&self.learners) && self.all().all(ReplicaId::is_valid)
    }

    pub fn all(&self) -> impl Iterator<Item = ReplicaId> + '_ {
        self.voters.iter().chain(&self.learners).copied()
    }

    pub fn contains(&self, id: ReplicaId) -> bool {
        self.voters.contains(&id) || self.learners.contains(&id)
    }

    pub fn has_majority(&self, counts: impl Fn(ReplicaId) -> bool) -> bool {
        self.voters.iter().filter(|&&id| counts(id)).count() * 2 > self.voters.len()
    }

    pub fn encode(&self) -> Bytes {
        postcard::to_extend(self, vec![VERSION]).expect("a Vec takes any length").into()
    }

    pub fn decode(bytes: &[u8]) -> Result<Members, String> {
        match bytes.split_first() {
            Some((&VERSION, body)) => {
                postcard::from_bytes(body).ok().filter(Members::is_valid).ok_or("malformed list of members".into())
            }
            Some((version, _)) => Err(format!("list of members has version {version}; this build reads {VERSION}")),
            None => Err("empty list of members".into()),
        }
    }

    /// What `leader` should do next to reach `goal`; `None` if it is there or must wait.
    pub fn step_towards(
        &self,
        goal: &Members,
        leader: ReplicaId,
        in_sync: impl Fn(ReplicaId) -> bool,
        is_present: impl Fn(ReplicaId) -> bool,
    ) -> Option<Step> {
        if let Some(id) = goal.all().find(|&id| !self.contains(id)) {
            return Some(Step::Change(self.with(id, Role::Learner)));
        }
        if let Some(&id) = self.learners.iter().find(|&&id| !goal.contains(id)) {
            return Some(Step::Change(self.with(id, Role::None)));
        }
        let safe = |next: Members| next.has_majority(&in_sync).then_some(Step::Change(next));
        let retire = |id| safe(self.with(id, if goal.contains(id) { Role::Learner } else { Role::None }));
        let leaving = || self.voters.difference(&goal.voters).copied().filter(|&id| id != leader);
        let joining = || goal.voters.difference(&self.voters).copied();

        // A silent voter goes before its successor comes: with both, a majority would need every live replica. One that
        // only lags stays until then, since it could still help to elect a leader.
        let is_silent = |id: ReplicaId| !is_present(id) || joining().any(|successor| successor.node == id.node);
        let successor_is_ready = joining().any(&in_sync);
        if successor_is_ready && let Some(step) = leaving().filter(|&id| !in_sync(id) && is_silent(id)).find_map(retire)
        {
            return Some(step);
        }
        if let Some(step) = joining().filter(|&id| in_sync(id)).find_map(|id| safe(self.with(id, Role::Voter))) {
            return Some(step);
        }
        // A voter stays for as long as it stands in for one that has not caught up.
        if self.voters.len() <= goal.voters.len() {
            return None;
        }
        let silent_first = leaving().filter(|&id| !in_sync(id)).chain(leaving());
        if let Some(step) = silent_first.into_iter().find_map(retire) {
            return Some(step);
        }
        if goal.voters.contains(&leader) {
            return None;
        }
        goal.voters.intersection(&self.voters).copied().find(|&id| in_sync(id)).map(Step::HandOver)
    }

    fn with(&self, id: ReplicaId, role: Role) -> Members {
        let mut next = self.clone();
        next.voters.remove(&id);
        next.learners.remove(&id);
        match role {
            Role::Voter => next.voters.insert(id),
            Role::Learner => next.learners.insert(id),
            Role::None => false,
        };
        next
    }
}

enum Role {
    Voter,
    Learner,
    None,
}

#[cfg(test)]
mod tests {
    use weirline_record::NodeId;

    use super::*;

    #[test]
    fn voter_that_lags_stays_until_its_successor_votes_and_a_silent_one_goes_first() {
        let [lagging, leader, other, successor] =
            [1, 2, 3, 4].map(|node| ReplicaId { node: NodeId(node), incarnation: node });
        let current = Members::new(vec![lagging, leader, other], vec![successor]);
        let goal = Members::new(vec![leader, other, successor], Vec::new());
        let step = |is_present: bool| {
            current.step_towards(&goal, leader, |id| id != lagging, |id| is_present || id != lagging)
        };
        assert_eq!(step(true), Some(Step::Change(current.with(successor, Role::Voter))));
        assert_eq!(step(false), Some(Step::Change(current.with(lagging, Role::None))));
    }
}
