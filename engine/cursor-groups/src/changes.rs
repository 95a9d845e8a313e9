//! The requests that change a cursor group, as its leader serves them.

use std::rc::Rc;

use serde::{Deserialize, Serialize};
use weirline_core::{Problem, Request};
use weirline_cursors::{Command, Cursor, CursorId, Outcome, SubscriberKey, Tenure};
use weirline_record::SubscriptionId;
use weirline_replica::GroupId;

use crate::Replica;
use crate::replicas::Replicas;

/// The most cursors in one entry that starts their epochs.
const ADVANCED_AT_ONCE: usize = 1 << 16;

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Commit {
    pub group: GroupId,
    pub command: Command,
}

impl Request for Commit {
    const NAME: &'static str = "cursors.commit";
    type Response = Outcome;
}

/// Takes up these tenures, and gives each cursor as no earlier holder can change it any more.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Open {
    pub group: GroupId,
    pub tenures: Vec<(CursorId, Tenure)>,
}

impl Request for Open {
    const NAME: &'static str = "cursors.open";
    type Response = Vec<Option<Cursor>>;
}

/// Takes up all that the control group had decided for a subscription's cursors by this index of its log.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Align {
    pub group: GroupId,
    pub subscription: SubscriptionId,
    pub index: u64,
}

impl Request for Align {
    const NAME: &'static str = "cursors.align";
    type Response = ();
}

pub(crate) fn serve(replicas: &Rc<Replicas>) {
    replicas.core.peers.handle(replicas, commit);
    replicas.core.peers.handle(replicas, open);
    replicas.core.peers.handle(replicas, align);
}

/// Those of these cursors that the control group has given a later tenure than their group has taken up.
fn overdue(replicas: &Replicas, replica: &Replica, ids: impl Iterator<Item = CursorId>) -> Vec<(CursorId, Tenure)> {
    let (control, state) = (replicas.core.view.state(), replica.state());
    let later = |id| {
        let tenure = control.delivery.assignment(id)?.tenure;
        (tenure.epoch > state.cursor(id)?.tenure.epoch).then_some((id, tenure))
    };
    ids.filter_map(later).collect()
}

async fn advance(replica: &Replica, tenures: Vec<(CursorId, Tenure)>) -> Result<(), Problem> {
    for tenures in tenures.chunks(ADVANCED_AT_ONCE) {
        replica.commit(&Command::Advance(tenures.to_vec())).await?;
    }
    Ok(())
}

/// An epoch that this core knows to be over is first ended in the group, and only the group refuses a write. So a refusal
/// is final: a later leader may know less of the control group, and the holder may send it the same acks again.
async fn commit(replicas: Rc<Replicas>, Commit { group, command }: Commit) -> Result<Outcome, Problem> {
    let replica = replicas.get(group)?;
    let tenures = match &command {
        Command::Write(writes) => overdue(&replicas, &replica, writes.iter().map(|write| write.cursor)),
        Command::DeadLetter(lettering) => overdue(&replicas, &replica, [lettering.cursor].into_iter()),
        _ => Vec::new(),
    };
    advance(&replica, tenures).await?;
    replica.commit(&command).await
}

async fn open(replicas: Rc<Replicas>, Open { group, tenures }: Open) -> Result<Vec<Option<Cursor>>, Problem> {
    let replica = replicas.get(group)?;
    let is_ahead = |&(id, tenure): &(CursorId, Tenure)| {
        replica.state().cursor(id).is_none_or(|cursor| cursor.tenure.epoch < tenure.epoch)
    };
    let ahead: Vec<_> = tenures.iter().copied().filter(is_ahead).collect();
    if ahead.is_empty() {
        replica.confirm().await?;
    } else {
        replica.commit(&Command::Advance(ahead)).await?;
    }
    let state = replica.state();
    let held =
        |(id, tenure): (CursorId, Tenure)| state.cursor(id).filter(|it| it.tenure.epoch == tenure.epoch).cloned();
    Ok(tenures.into_iter().map(held).collect())
}

async fn align(replicas: Rc<Replicas>, Align { group, subscription, index }: Align) -> Result<(), Problem> {
    let replica = replicas.get(group)?;
    replica.confirm().await?;
    replicas.reach(index).await?;
    let tenures = {
        let state = replica.state();
        let places = state.subscriptions.get(&subscription).into_iter().flat_map(|found| found.cursors.keys());
        let id = |&(subscriber, partition)| CursorId { key: SubscriberKey { subscription, subscriber }, partition };
        overdue(&replicas, &replica, places.map(id))
    };
    advance(&replica, tenures).await
}
