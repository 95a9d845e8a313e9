//! Folds the agents' topics into the task store. The core that leads a partition follows it.
//!
//! That choice only saves work. A follower keeps no state, and the store refuses a stretch of the log that does not begin
//! where it stands, so it does no harm if two follow at once or one dies at any point.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::pin::pin;
use std::rc::Rc;
use std::time::Duration;

use futures_util::future::select;
use weirline_broker::Problem;
use weirline_broker::service::{Chunk, GroupId};
use weirline_control::agents::Command;
use weirline_record::Offset;

use super::store::{ROUND, Store};
use super::{chores, events};

const READ_BYTES: usize = 256 << 10;
const EVENTS_PER_ENTRY: usize = 1024;
const RETRY_DELAY: Duration = Duration::from_millis(100);

pub(super) fn start(store: &Rc<Store>) {
    store.broker.runtime().spawn(supervise(store.clone()));
}

async fn supervise(store: Rc<Store>) {
    store.broker.ready().await;
    let running = Rc::new(RefCell::new(BTreeSet::new()));
    let (due, mut seen) = (store.broker.logs().watch_leaders(), None);
    while !store.broker.control().is_leaving() {
        let made = store.state().agents.made();
        if seen.replace(made) != Some(made) {
            due.add(partitions_of_agents(&store));
        }
        for group in due.take() {
            let is_agents = store.state().agents.get(group.topic).is_some();
            if is_agents && store.is_followed_here(group) && running.borrow_mut().insert(group) {
                let (store, running) = (store.clone(), running.clone());
                store.broker.runtime().clone().spawn(async move {
                    select(pin!(follow(&store, group)), pin!(chores::run(&store, group))).await;
                    running.borrow_mut().remove(&group);
                });
            }
        }
        select(pin!(due.wait()), pin!(store.changed.until(|| store.state().agents.made() != made))).await;
    }
}

fn partitions_of_agents(store: &Store) -> Vec<GroupId> {
    let state = store.state();
    state.agents.iter().filter_map(|(topic, _)| state.topics.get(topic)).flat_map(|topic| topic.groups()).collect()
}

async fn follow(store: &Store, group: GroupId) {
    while let Some(from) = store.followed(group).filter(|_| store.is_followed_here(group)) {
        if let Some(chunk) = store.broker.logs().follow(group, from).next(READ_BYTES, ROUND).await
            && let Err(problem) = advance(store, group, from, chunk).await
        {
            tracing::debug!(%problem, "the task store could not follow a partition");
            store.broker.runtime().sleep(RETRY_DELAY).await;
        }
    }
}

async fn advance(store: &Store, group: GroupId, from: Offset, chunk: Chunk) -> Result<(), Problem> {
    let (mut to, mut steps) = (from.max(chunk.start_offset), Vec::new());
    for (offset, event) in chunk.events_from(to).take(EVENTS_PER_ENTRY) {
        steps.extend(event.ok().and_then(|event| events::step(offset, event.view())));
        to = offset + 1;
    }
    let command =
        Command::Follow { partition: group.partition, from, to, time_ms: store.broker.runtime().wall_ms(), steps };
    store.keep_books(group.topic, command).await
}
