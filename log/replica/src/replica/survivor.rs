//! Lets one of two voters go on when the other's disk is lost for good.
//!
//! Two voters have no majority without both. For the same reason each holds every committed entry, and the first
//! change away from the pair. So a survivor whose log has no such change may count as the only voter. The next
//! change of members records that; after a crash before then, the survivor finds the same pair and decides again.
//!
//! If the log does hold a third voter's promotion, the survivor acts on that though it never heard it commit. That is
//! a single change, so every majority after it overlaps every one before.

use super::{Replica, Shared};
use crate::entry;
use crate::ids::{Position, ReplicaId};
use crate::members::Members;

impl Shared {
    /// True if this replica has stopped counting on a majority that includes `lost`.
    pub async fn outlive(&self, lost: ReplicaId) -> bool {
        let (id, mut next, last, mut has_learners) = {
            let replica = self.replica();
            (replica.id, replica.applied.index + 1, replica.last(), !replica.members.learners.is_empty())
        };
        if !self.replica().is_left_alone_by(lost, last) {
            return false;
        }
        let mut promotion = None;
        while next <= last.index && promotion.is_none() {
            let Ok(entries) = self.read_entries(next..last.index + 1).await else { return false };
            for change in entries.iter().filter(|it| it.kind == entry::MEMBERS) {
                let Ok(Members { voters, learners }) = Members::decode(&change.data) else { return false };
                let has_third = voters.iter().any(|&voter| voter != id && voter != lost);
                if !voters.contains(&id) || (has_third && !voters.contains(&lost)) {
                    return false;
                } else if has_third {
                    promotion = Some(Members { voters, learners });
                    break;
                }
                has_learners |= !learners.is_empty();
            }
            let Some(read) = entries.last() else { return false };
            next = read.index + 1;
        }
        self.with(|replica| {
            let may_hide_promotion = promotion.is_none() && has_learners && replica.doubt.is_some();
            let is_safe = replica.is_left_alone_by(lost, last) && !may_hide_promotion;
            if is_safe {
                tracing::warn!(group = %replica.group, %lost, "the other of two voters is lost; going on without it");
                let alone = Members { voters: [id].into(), learners: replica.members.learners.clone() };
                replica.adopt_members(promotion.unwrap_or(alone));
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
