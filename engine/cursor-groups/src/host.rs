//! The replicas of cursor groups that one core has. The partitions' host opens and closes them.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::time::Duration;

use weirline_core::Core;
use weirline_cursors::{Command, CursorId, State, SubscriberKey};
use weirline_replica::GroupId;
use weirline_runtime::Signal;

use crate::replicas::Replicas;
use crate::{Query, Replica, changes, needs, query};

const TIDY_INTERVAL: Duration = Duration::from_secs(2);
/// The most ids in one entry that forgets them.
const FORGOTTEN_AT_ONCE: usize = 1 << 16;

pub struct Host {
    pub(crate) replicas: Rc<Replicas>,
    /// After each command or snapshot that any of them has applied.
    pub applied: Signal,
}

impl Host {
    pub fn new(core: &Rc<Core>) -> Rc<Host> {
        let host = Rc::new(Host { replicas: Replicas::new(core), applied: Signal::default() });
        changes::serve(&host.replicas);
        needs::serve(&host.replicas);
        host.answer::<crate::copy::Export>();
        core.runtime.spawn(tidy(host.clone()));
        host
    }

    /// Has this core answer a kind of query. Every core must do the same.
    pub fn answer<Q: Query>(&self) {
        query::serve::<Q>(&self.replicas);
    }

    /// The machine for a replica of `group` that is about to open. It takes the place of any earlier one.
    pub fn machine(&self, group: GroupId) -> Rc<Replica> {
        let replica = Rc::new(Replica::new(self.replicas.core.clone(), group, self.applied.clone()));
        self.replicas.insert(&replica);
        replica
    }

    pub fn replicas(&self) -> Vec<Rc<Replica>> {
        self.replicas.all()
    }
}

/// Has the groups that this core leads forget the subscribers that have been deleted.
async fn tidy(host: Rc<Host>) {
    let (core, mut tidied) = (&host.replicas.core, BTreeMap::new());
    while !core.presence.is_leaving() {
        core.runtime.sleep(TIDY_INTERVAL).await;
        for replica in host.replicas() {
            let Ok(term) = replica.led().map(|group| group.term()) else { continue };
            let stamp = (term, core.view.state().delivery.revision());
            if tidied.get(&replica.id) == Some(&stamp) {
                continue;
            }
            let command = deleted(&core.view.state(), &replica.state());
            match command {
                // If it fails, the next round finds them again.
                Some(command) => drop(replica.commit(&command).await),
                None => drop(tidied.insert(replica.id, stamp)),
            }
        }
    }
}

/// What this view has not heard of is never deleted, so a view that lags forgets nothing that is needed.
fn deleted(control: &weirline_control::State, cursors: &State) -> Option<Command> {
    // The cursors of a backup arrive before their subscriptions.
    let known = Some(&control.delivery).filter(|_| !control.is_restoring())?;
    let is_awaited = |id| control.topic_restores.values().any(|it| it.subscriptions.values().any(|&new| new == id));
    let ids = cursors.subscriptions.keys().copied().filter(|&id| !is_awaited(id));
    let subscriptions: Vec<_> =
        ids.filter(|&id| id.0 <= known.last_id() && known.subscription(id).is_none()).take(FORGOTTEN_AT_ONCE).collect();
    let is_deleted = |key: &SubscriberKey| {
        let subscription = known.subscription(key.subscription).filter(|_| key.subscriber.0 <= known.last_id());
        subscription.is_some_and(|found| !found.subscribers.contains_key(&key.subscriber))
    };
    let subscribers: BTreeSet<_> = cursors.cursors().map(|(id, _)| id.key).filter(is_deleted).collect();
    let subscribers: Vec<_> = subscribers.into_iter().take(FORGOTTEN_AT_ONCE).collect();
    if !subscriptions.is_empty() || !subscribers.is_empty() {
        return Some(Command::Forget { subscriptions, subscribers });
    }
    let has_left = |id: &CursorId| {
        let wildcard = known.subscription(id.key.subscription).and_then(|found| found.wildcard.as_ref());
        wildcard.is_some_and(|wildcard| wildcard.has_left(id.partition))
    };
    let left: Vec<_> = cursors.cursors().map(|(id, _)| id).filter(has_left).take(FORGOTTEN_AT_ONCE).collect();
    (!left.is_empty()).then_some(Command::ForgetCursors(left))
}
