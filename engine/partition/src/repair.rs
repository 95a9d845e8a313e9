//! Brings back the replicas that are shut: those that did not open, and those that a failed write has fenced.
//!
//! Each is opened again, after a wait that doubles while it keeps failing. Opening recovers from what the disk really
//! holds, as after a crash, so nothing of a failed write is trusted. A replica that is beyond that is replaced by an
//! empty one, but only while its group has a leader elsewhere, and so a majority with every committed event.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use weirline_control::Command;
use weirline_core::{Core, Problem};
use weirline_record::Offset;
use weirline_replica::GroupId;

use crate::host::{Host, OPENED_AT_ONCE};
use crate::replicas::{Held, Replica, Replicas};
use crate::{Reader, growth};

pub(crate) const INTERVAL: Duration = Duration::from_secs(1);
/// The wait stops doubling after this many attempts, at 32 s.
const DOUBLINGS: u32 = 5;
/// A replica that has worked for this long starts with the shortest wait again.
const FORGIVEN_AFTER: Duration = Duration::from_secs(120);

struct Setback {
    attempts: u32,
    next_at: Duration,
}

#[derive(Default)]
pub(crate) struct Repairs(BTreeMap<GroupId, Setback>);

fn is_shut(held: &Held) -> bool {
    held.replica.as_ref().map_or(true, |replica| replica.group.has_failed_write())
}

impl Repairs {
    pub(crate) async fn take_turn(&mut self, host: &Host, replicas: &Replicas, reader: &Reader) {
        let now = replicas.core.runtime.now();
        self.0.retain(|_, setback| now < setback.next_at + FORGIVEN_AFTER);
        let mut due = Vec::new();
        for (&group, _) in replicas.held.borrow().iter().filter(|(_, held)| is_shut(held)) {
            let setback = self.0.entry(group).or_insert(Setback { attempts: 0, next_at: now + INTERVAL });
            if now >= setback.next_at {
                setback.attempts = DOUBLINGS.min(setback.attempts + 1);
                setback.next_at = now + INTERVAL * (1 << setback.attempts);
                due.push((group, setback.attempts == DOUBLINGS));
            }
        }
        let attempt = |(group, keeps_failing)| repair(host, replicas, reader, group, keeps_failing);
        stream::iter(due).for_each_concurrent(OPENED_AT_ONCE, attempt).await;
    }
}

/// A lone replica whose last write went bad, or whose tail a repair gave up, may end before its cursors. New events
/// at those offsets would count as settled and never be delivered, so the offsets are left out.
pub(crate) fn skip_used_offsets(core: &Core, replica: &Replica) -> Result<(), Problem> {
    let used = {
        let state = core.view.state();
        let floor = state.topics.partition(replica.id).map(|partition| partition.floor.max(partition.compacted.end));
        floor
            .into_iter()
            .chain(state.agents.ledger(replica.id).map(|it| it.followed))
            .chain(state.topics.get(replica.id.topic).map(|topic| growth::last_end(topic, replica.id.partition)))
            .fold(replica.needs.used(), Ord::max)
    };
    skip_to(core, replica, used)
}

/// Has the log go on at `used`, if it ends sooner.
pub(crate) fn skip_to(core: &Core, replica: &Replica, used: Offset) -> Result<(), Problem> {
    while let missing @ 1.. = used.0.saturating_sub(replica.group.next_offset().0) {
        let events = u32::try_from(missing).unwrap_or(u32::MAX);
        replica.group.propose(Bytes::new(), events).map_err(|error| core.leaders.refusal(replica.id, error))?;
        tracing::warn!(
            "{} has lost events before offset {used}, and goes on from there",
            core.leaders.name_of(replica.id)
        );
    }
    Ok(())
}

async fn repair(host: &Host, replicas: &Replicas, reader: &Reader, group: GroupId, keeps_failing: bool) {
    let core = &replicas.core;
    let (replica, directory, fenced) = {
        let mut held = replicas.held.borrow_mut();
        let Some(held) = held.get_mut(&group).filter(|_| !core.presence.is_leaving()) else { return };
        if core.view.state().topics.has_retired(group, held.id.incarnation) {
            return;
        }
        let fenced = held.replica.clone().ok();
        if let Some(fenced) = &fenced {
            held.replica = Err(fenced.group.fault().unwrap_or_else(|| "a write has failed".into()));
        }
        (held.id, held.directory.clone(), fenced)
    };
    if let Some(fenced) = fenced {
        tracing::warn!("opening {} again after a failed write", core.leaders.name_of(group));
        fenced.close().await;
    }
    // Meanwhile the metadata may have named a successor, which must not take the place of a replica still to be deleted.
    if core.view.state().topics.has_retired(group, replica.incarnation) {
        return;
    }
    host.open(group, Some(&BTreeSet::from([directory]))).await;

    // On a device that fails every attempt, one empty replica is as good as the next.
    let is_filled = core.view.state().topics.partition(group).is_some_and(|it| it.holders().all(|held| held.filled));
    let is_hopeless = |held: &Held| held.replica.is_err() && (held.is_lost || (keeps_failing && is_filled));
    let is_hopeless = replicas.held.borrow().get(&group).is_some_and(is_hopeless);
    if is_hopeless && reader.confirmed_end(group, INTERVAL).await.is_ok() {
        tracing::warn!("copying {} anew from its leader", core.leaders.name_of(group));
        let _ = core.control.propose(Command::ReplaceReplica { group, replica }).await;
    }
}
