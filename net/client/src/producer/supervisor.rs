//! A producer's housekeeping task: deadlines, the route, and a task for each link. It sleeps while the producer
//! is idle, and ends when the producer is closed and empty.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Instant;

use tokio::task::JoinSet;

use super::machine::Tick;
use super::{Shared, Wakeup, link};
use crate::{Error, Task, lock};

/// Fails whatever is left if the task is dropped with its runtime, so that no receipt waits for ever.
struct FailOnDrop(Arc<Shared>);

impl Drop for FailOnDrop {
    fn drop(&mut self) {
        let mut machine = lock(&self.0.machine);
        machine.close();
        machine.fail_all(&Error::Closed);
        self.0.room.notify_waiters();
    }
}

pub(super) fn spawn(shared: Arc<Shared>, wakeup: Arc<Wakeup>) {
    let guard = FailOnDrop(shared);
    tokio::spawn(async move {
        let guard = guard;
        run(&guard.0, &wakeup).await;
    });
}

async fn run(shared: &Arc<Shared>, wakeup: &Wakeup) {
    let mut links = BTreeMap::new();
    let mut lookups = JoinSet::new();
    loop {
        let Tick { lookup, again_at } = {
            let mut machine = lock(&shared.machine);
            let tick = machine.tick(Instant::now(), shared.cluster.size());
            if machine.is_finished() {
                return;
            }
            links.retain(|id, _| machine.links().any(|(kept, _)| kept == *id));
            for (id, target) in machine.links() {
                links.entry(id).or_insert_with(|| Task::spawn(link::run(shared.clone(), id, target.clone())));
            }
            tick
        };
        if let Some(suspects) = lookup {
            let shared = shared.clone();
            lookups.spawn(async move { shared.cluster.route(&shared.topic, false, &suspects).await });
        }
        shared.room.notify_waiters();
        tokio::select! {
            () = wakeup.wait(again_at) => {}
            Some(ended) = lookups.join_next() => {
                let found = ended.unwrap_or_else(|error| Err(Error::Unreachable(error.to_string())));
                lock(&shared.machine).route_found(found.map(|(route, _)| route), Instant::now());
            }
        }
    }
}
