//! The requests that change a cursor group, as its leader serves them.

use std::rc::Rc;

use serde::{Deserialize, Serialize};
use weirline_core::{Problem, Request};
use weirline_cursors::{Command, Cursor, CursorId, CursorWrite, Outcome, Refusal, SubscriberKey, Tenure};
use weirline_record::{Epoch, SubscriptionId};
use weirline_replica::GroupId;

use crate::Host;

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

pub(crate) fn serve(host: &Rc<Host>) {
    host.core.peers.handle(host, commit);
    host.core.peers.handle(host, open);
    host.core.peers.handle(host, align);
}

/// Whether the control group is known to have ended an epoch that the cursor group may not have left yet.
fn is_over(host: &Host, cursor: CursorId, epoch: Epoch) -> bool {
    #[cfg(feature = "planted-faults")]
    if weirline_cursors::planted::SKIP_EPOCH_CHECK.get() {
        return false;
    }
    host.core.view.state().delivery.assignment(cursor).is_some_and(|assignment| assignment.tenure.epoch > epoch)
}

async fn commit(host: Rc<Host>, Commit { group, command }: Commit) -> Result<Outcome, Problem> {
    let replica = host.replica(group)?;
    match command {
        Command::DeadLetter(it) if is_over(&host, it.cursor, it.epoch) => Ok(Outcome::Refused(Refusal::OldEpoch)),
        Command::Write(writes) if writes.iter().any(|write| is_over(&host, write.cursor, write.epoch)) => {
            let are_current: Vec<bool> =
                writes.iter().map(|write| !is_over(&host, write.cursor, write.epoch)).collect();
            let current: Vec<CursorWrite> =
                writes.into_iter().zip(&are_current).filter_map(|(write, is)| is.then_some(write)).collect();
            let Outcome::Written(records) = replica.commit(&Command::Write(current)).await? else {
                unreachable!("writes are answered with their records");
            };
            let mut records = records.into_iter();
            Ok(Outcome::Written(are_current.into_iter().map(|is| is.then(|| records.next()?)?).collect()))
        }
        command => replica.commit(&command).await,
    }
}

async fn open(host: Rc<Host>, Open { group, tenures }: Open) -> Result<Vec<Option<Cursor>>, Problem> {
    let replica = host.replica(group)?;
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

async fn align(host: Rc<Host>, Align { group, subscription, index }: Align) -> Result<(), Problem> {
    let replica = host.replica(group)?;
    replica.confirm().await?;
    host.reach(index).await?;
    let ahead: Vec<(CursorId, Tenure)> = {
        let (control, state) = (host.core.view.state(), replica.state());
        let cursors = state.subscriptions.get(&subscription).into_iter().flat_map(|found| &found.cursors);
        let ahead = cursors.filter_map(|(&(subscriber, partition), cursor)| {
            let id = CursorId { key: SubscriberKey { subscription, subscriber }, partition };
            Some((id, control.delivery.assignment(id)?.tenure)).filter(|(_, it)| it.epoch > cursor.tenure.epoch)
        });
        ahead.collect()
    };
    for tenures in ahead.chunks(ADVANCED_AT_ONCE) {
        replica.commit(&Command::Advance(tenures.to_vec())).await?;
    }
    Ok(())
}
