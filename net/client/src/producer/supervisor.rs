//! A producer's housekeeping task: deadlines, the route, and a task for each link. It sleeps while the producer
//! is idle, and ends when the producer is closed and empty.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::task::JoinSet;
use weirline_wire::{Code, Failure, Route};

use super::{Shared, link};
use crate::{Error, Task, lock};

const TICK: Duration = Duration::from_millis(50);

/// Fails whatever is left if the task is dropped with its runtime, so that no receipt waits for ever.
struct FailOnDrop(Arc<Shared>);

impl Drop for FailOnDrop {
    fn drop(&mut self) {
        let mut state = lock(&self.0.state);
        state.closed.get_or_insert(Error::Closed);
        state.fail_all(&Error::Closed);
        self.0.room.notify_waiters();
    }
}

pub(super) fn spawn(shared: Arc<Shared>) {
    let guard = FailOnDrop(shared);
    tokio::spawn(async move {
        let guard = guard;
        run(&guard.0).await;
    });
}

async fn run(shared: &Arc<Shared>) {
    let mut links = BTreeMap::new();
    let mut lookup = JoinSet::new();
    let mut next_lookup = Instant::now();
    loop {
        let now = Instant::now();
        let idle = {
            let mut state = lock(&shared.state);
            let suspects = state.tick(now);
            let idle = state.ledger.buffered_bytes == 0;
            if idle && state.closed.is_some() {
                return;
            }
            links.retain(|id, _| state.links.contains_key(id));
            for (id, link) in &state.links {
                let run = || link::run(shared.clone(), *id, link.target.clone(), link.wake.clone());
                links.entry(*id).or_insert_with(|| Task::spawn(run()));
            }
            // On a lone node, silence cannot mean that the leader has moved.
            let doubted = state.ledger.route_stale || (!suspects.is_empty() && shared.cluster.size() > 1);
            if doubted && lookup.is_empty() && now >= next_lookup {
                state.ledger.route_stale = false;
                let shared = shared.clone();
                lookup.spawn(async move { shared.cluster.route(&shared.topic, false, &suspects).await });
            }
            state.supervisor_asleep = idle;
            idle
        };
        shared.room.notify_waiters();
        tokio::select! {
            () = shared.supervisor.notified() => {}
            () = tokio::time::sleep(TICK), if !idle => {}
            Some(Ok(found)) = lookup.join_next() => {
                next_lookup = Instant::now() + TICK / 2;
                follow(shared, found);
            }
        }
    }
}

fn follow(shared: &Shared, found: Result<(Route, weirline_wire::Welcome), Error>) {
    let mut state = lock(&shared.state);
    match found {
        Ok((route, _)) if route.topic == state.topic => state.follow(&route, Instant::now()),
        Ok(_) => {
            let detail = format!("topic {:?} was deleted and made again; it needs a new producer", shared.topic);
            let error = Error::Server(Failure::new(Code::NotFound, detail));
            state.fail_all(&error);
            state.closed = Some(error);
        }
        Err(error) if error.is_transient() => tracing::debug!(%error, "no node gave a route"),
        Err(error) => state.fail_all(&error),
    }
}
