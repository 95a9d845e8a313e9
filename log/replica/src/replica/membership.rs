//! The members as this replica has applied them, and those that it works towards when it leads.

use crate::ids::ReplicaId;
use crate::members::Members;

pub(super) struct Membership {
    own_id: ReplicaId,
    pub current: Members,
    /// Whether the last entry that named the members changed them.
    pub is_new: bool,
    pub goal: Option<Members>,
}

impl Membership {
    pub fn new(own_id: ReplicaId, current: Members) -> Membership {
        Membership { own_id, current, is_new: false, goal: None }
    }

    pub fn contains(&self, id: ReplicaId) -> bool {
        self.current.contains(id)
    }

    pub fn others(&self) -> impl Iterator<Item = ReplicaId> {
        self.current.all().filter(|&id| id != self.own_id)
    }

    pub fn other_voters(&self) -> impl Iterator<Item = ReplicaId> {
        self.current.voters.iter().copied().filter(|&id| id != self.own_id)
    }

    pub fn is_sole_voter(&self) -> bool {
        self.current.voters.len() == 1 && self.current.voters.contains(&self.own_id)
    }

    pub fn adopt(&mut self, members: Members) {
        self.is_new = members != self.current;
        self.current = members;
    }

    /// Tells whether that gives a leader new work. A goal without voters is ignored.
    pub fn set_goal(&mut self, goal: Members) -> bool {
        if !goal.is_valid() || self.goal.as_ref() == Some(&goal) {
            return false;
        }
        *self.goal.insert(goal) != self.current
    }
}
