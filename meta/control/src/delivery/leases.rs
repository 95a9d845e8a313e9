//! Consumer sessions and leases. A cursor has at most one holder, and each change of holder starts a new epoch.

use weirline_record::{Epoch, NodeId, PartitionId};

use super::{Cluster, Lease, Outcome, Presence, Refusal, State, Subscriber, SubscriberKey};

impl State {
    /// Ends the consumer sessions and leases of a node whose session is over.
    pub fn end_session(&mut self, node: NodeId) {
        self.revision += 1;
        for subscriber in self.subscribers_mut() {
            let mut changed = subscriber.sessions.remove(&node).is_some();
            for cursor in subscriber.cursors.iter_mut().filter(|c| c.lease.is_some_and(|lease| lease.node == node)) {
                cursor.hand_to(None);
                cursor.lapsed = Some(node);
                changed = true;
            }
            subscriber.revision += u64::from(changed);
        }
    }

    /// Makes a backup's stores fit for another cluster, whose own are at `revision`: nobody is attached, and no delivery
    /// from before `epoch` is valid.
    pub(crate) fn start_anew(&mut self, epoch: Epoch, revision: u64) {
        self.revision = self.revision.max(revision) + 1;
        for subscriber in self.subscribers_mut() {
            subscriber.sessions.clear();
            for cursor in &mut subscriber.cursors {
                cursor.hand_to(None);
                cursor.epoch = cursor.epoch.max(epoch);
            }
        }
    }

    pub(super) fn attend(
        &mut self,
        key: SubscriberKey,
        lease: Lease,
        presence: Option<Presence>,
        cluster: &impl Cluster,
    ) -> Result<Outcome, Refusal> {
        check_session(lease, cluster)?;
        let (mode, subscriber) = self.revise(key)?;
        let Some(presence) = presence else {
            subscriber.sessions.remove(&lease.node);
            return Ok(Outcome::Done);
        };
        if let Some(&other) = subscriber.sessions.keys().find(|&&node| mode.is_sticky() && node != lease.node) {
            return Err(Refusal::LiveElsewhere(other));
        }
        subscriber.note_use();
        subscriber.sessions.insert(lease.node, presence);
        if presence == Presence::Live {
            for partition in 0..subscriber.cursors.len() {
                if subscriber.is_free_for(&subscriber.cursors[partition], lease.node) {
                    subscriber.cursors[partition].hand_to(Some(lease));
                }
            }
        }
        Ok(Outcome::Done)
    }

    pub(super) fn transfer(
        &mut self,
        key: SubscriberKey,
        cursors: &[(PartitionId, Epoch, NodeId)],
        cluster: &impl Cluster,
    ) -> Result<Outcome, Refusal> {
        let (_, Subscriber { cursors: all, sessions, .. }) = self.revise(key)?;
        for &(partition, epoch, to) in cursors {
            if let Some(cursor) = all.get_mut(partition.0 as usize).filter(|cursor| cursor.accepts(epoch)) {
                // If the heir has left meanwhile the cursor is free, and the next live node to look takes it.
                let heir = Some(to).filter(|node| sessions.get(node) == Some(&Presence::Live));
                cursor.hand_to(heir.and_then(|node| Some(Lease { node, session: cluster.session(node)? })));
            }
        }
        Ok(Outcome::Done)
    }

    pub(super) fn resume(&mut self, lease: Lease, cluster: &impl Cluster) -> Result<Outcome, Refusal> {
        check_session(lease, cluster)?;
        for subscriber in self.subscribers_mut() {
            for cursor in subscriber.cursors.iter_mut().filter(|cursor| cursor.lapsed == Some(lease.node)) {
                cursor.hand_to(Some(lease));
                subscriber.revision += 1;
            }
        }
        Ok(Outcome::Done)
    }

    fn subscribers_mut(&mut self) -> impl Iterator<Item = &mut Subscriber> {
        self.subscriptions.values_mut().flat_map(|subscription| subscription.subscribers.values_mut())
    }
}

fn check_session(lease: Lease, cluster: &impl Cluster) -> Result<(), Refusal> {
    if cluster.session(lease.node) == Some(lease.session) { Ok(()) } else { Err(Refusal::SessionOver) }
}
