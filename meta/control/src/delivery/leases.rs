//! Consumer sessions and leases. A cursor has at most one holder, and each change of holder starts a new epoch.

use weirline_record::{Address, CoreId, Epoch, NodeId, PartitionId};

use super::{Cluster, Lease, Mode, Presence, Refusal, Subscriber};

pub(super) fn check_session(node: NodeId, session: u64, cluster: &impl Cluster) -> Result<(), Refusal> {
    if cluster.session(node) == Some(session) { Ok(()) } else { Err(Refusal::SessionOver) }
}

/// Ends the consumer sessions and leases of a node whose session is over.
pub(super) fn end_session(subscriber: &mut Subscriber, node: NodeId) {
    let mut changed = subscriber.sessions.extract_if(.., |core, _| core.node == node).count() > 0;
    for assignment in &mut subscriber.assignments {
        if let Some(holder) = assignment.holder().filter(|holder| holder.node == node) {
            assignment.hand_to(None);
            assignment.lapsed = Some(holder);
            changed = true;
        }
    }
    subscriber.revision += u64::from(changed);
}

/// Opens or changes a core's consumer session, and gives it those of `claims` that are free.
pub(super) fn attend(
    (mode, subscriber): (Mode, &mut Subscriber),
    (lease, presence): (Lease, Presence),
    claims: &[PartitionId],
    revision: u64,
) -> Result<(), Refusal> {
    if let Some(other) = subscriber.sessions.keys().find(|&&core| mode.is_sticky() && core != lease.holder) {
        return Err(Refusal::LiveElsewhere(other.node));
    }
    subscriber.note_use(revision);
    subscriber.sessions.insert(lease.holder, presence);
    for &number in claims {
        if let Some(at) = subscriber.place_of(number)
            && subscriber.is_free_for(&subscriber.assignments[at], lease.holder)
        {
            subscriber.assignments[at].hand_to(Some(lease));
        }
    }
    Ok(())
}

pub(super) fn transfer(subscriber: &mut Subscriber, cursors: &[(PartitionId, Epoch, Address)], cluster: &impl Cluster) {
    for &(partition, epoch, heir) in cursors {
        // If the heir has left meanwhile the cursor is free, and the next live core to look takes it.
        let session = cluster.session(heir.node).filter(|_| subscriber.demand_at(heir).is_some());
        let assignment = subscriber.place_of(partition).map(|at| &mut subscriber.assignments[at]);
        if let Some(assignment) = assignment.filter(|it| it.tenure.epoch == epoch && it.lease.is_some()) {
            assignment.hand_to(session.map(|session| Lease { holder: heir, session }));
        }
    }
}

/// The node may have fewer `cores` than when its leases lapsed.
pub(super) fn resume(subscriber: &mut Subscriber, node: NodeId, session: u64, cores: u16) {
    for assignment in &mut subscriber.assignments {
        if let Some(lapsed) = assignment.lapsed.filter(|lapsed| lapsed.node == node) {
            let holder = Address { node, core: CoreId(lapsed.core.0 % cores.max(1)) };
            assignment.hand_to(Some(Lease { holder, session }));
            subscriber.revision += 1;
        }
    }
}

/// Leaves nobody attached, and no delivery from before `epoch` valid. What was known of its cursors before `revision`
/// says nothing of them.
pub(super) fn start_anew(subscriber: &mut Subscriber, epoch: Epoch, revision: u64) {
    subscriber.sessions.clear();
    subscriber.woken = revision;
    for assignment in &mut subscriber.assignments {
        assignment.hand_to(None);
        assignment.tenure.epoch = assignment.tenure.epoch.max(epoch);
    }
}
