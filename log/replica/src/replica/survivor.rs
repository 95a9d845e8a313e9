//! Lets one of two voters go on when the other's disk is lost for good.
//!
//! Two voters have no majority without both. For the same reason each holds every committed entry, and the first
//! change away from the pair. So a survivor whose log has no such change may count as the only voter. The next
//! change of members records that; after a crash before then, the survivor finds the same pair and decides again.

use super::{Replica, Shared};
use crate::entry;
use crate::ids::{Position, ReplicaId};
use crate::members::Members;

impl Shared {
    /// True if this replica has become the only voter.
    pub async fn outlive(&self, lost: ReplicaId) -> bool {
        let (id, mut next, last, mut has_learners) = {
            let replica = self.replica();
            (replica.id, replica.applied.index + 1, replica.last(), !replica.members.learners.is_empty())
        };
        if !self.replica().is_left_alone_by(lost, last) {
            return false;
        }
        while next <= last.index {
            let Ok(entries) = self.read_entries(next..last.index + 1).await else { return false };
            for change in entries.iter().filter(|it| it.kind == entry::MEMBERS) {
                let Ok(Members { voters, learners }) = Members::decode(&change.data) else { return false };
                if !voters.contains(&id) || voters.iter().any(|&voter| voter != id && voter != lost) {
                    return false;
                }
                has_learners |= !learners.is_empty();
            }
            let Some(read) = entries.last() else { return false };
            next = read.index + 1;
        }
        self.with(|replica| {
            // A doubtful tail may have held a learner's promotion.
            let is_safe = replica.is_left_alone_by(lost, last) && !(has_learners && replica.doubt.is_some());
            if is_safe {
                tracing::warn!(group = %replica.group, %lost, "the other of two voters is lost; going on alone");
                replica.adopt_members(Members { voters: [id].into(), learners: replica.members.learners.clone() });
                replica.signals.driver.raise();
            }
            is_safe
        })
    }
}

impl Replica {
    fn is_left_alone_by(&self, lost: ReplicaId, last: Position) -> bool {
        lost != self.id
            && self.members.voters == [self.id, lost].into()
            && !self.is_idle()
            && self.leader().is_none()
            && self.last() == last
            && self.applied == self.machine_tip
    }
}
