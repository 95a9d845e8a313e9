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
use crate::ids::{EntryId, ReplicaId};
use crate::members::Members;

/// True if this replica has stopped counting on a majority that includes `lost`.
pub(crate) async fn outlive(shared: &Shared, lost: ReplicaId) -> bool {
    let (id, mut next, last, mut has_learners) = {
        let replica = shared.replica();
        let Replica { context, applier, members, .. } = &*replica;
        (context.id, applier.applied().index + 1, context.last(), !members.current.learners.is_empty())
    };
    if !is_left_alone_by(&shared.replica(), lost, last) {
        return false;
    }
    let mut promotion = None;
    while next <= last.index && promotion.is_none() {
        let Ok(entries) = shared.read_entries(next..last.index + 1).await else { return false };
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
    shared.with(|replica| {
        let may_hide_promotion = promotion.is_none() && has_learners && replica.torn_tail.is_unsettled();
        let is_safe = is_left_alone_by(replica, lost, last) && !may_hide_promotion;
        if is_safe {
            tracing::warn!(group = %shared.id, %lost, "the other of two voters is lost; going on without it");
            let alone = Members { voters: [id].into(), learners: replica.members.current.learners.clone() };
            replica.adopt_members(promotion.unwrap_or(alone));
            shared.signals.driver.raise();
        }
        is_safe
    })
}

fn is_left_alone_by(replica: &Replica, lost: ReplicaId, last: EntryId) -> bool {
    let id = replica.context.id;
    lost != id
        && replica.members.current.voters == [id, lost].into()
        && !replica.is_idle()
        && replica.raft.leader().is_none()
        && replica.context.last() == last
        && replica.applier.is_level()
}
