//! The batches that wait at a partition's leader for its dedup window, mostly for a read of the disk.
//!
//! While one waits, all later ones wait behind it, so the order of calls is still the order in the log.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::rc::Rc;
use std::time::Duration;

use futures_channel::oneshot;
use weirline_record::Batch;
use weirline_replica::ProposeError;

use super::Replica;
use super::append::{Accepted, accept};
use super::dedup::{Dedup, Key, Lookup, Obstacle};
use crate::Problem;
use crate::shard::Shard;

const MOST_BATCHES: usize = 4096;
/// Batches are looked up together, up to about this many events.
const KEYS_AT_ONCE: usize = 8192;
/// How often a wait for the window checks that this replica still leads.
const RECHECK: Duration = Duration::from_millis(100);

pub(super) type Turn = oneshot::Receiver<Result<Accepted, Problem>>;

struct Waiting {
    batch: Batch,
    dedup: Dedup,
    /// It is refused if the window is not ready by then, while its caller still listens.
    deadline: Duration,
    answer: oneshot::Sender<Result<Accepted, Problem>>,
}

#[derive(Default)]
pub(super) struct Queue {
    waiting: RefCell<VecDeque<Waiting>>,
    is_served: Cell<bool>,
}

impl Queue {
    pub(super) fn is_idle(&self) -> bool {
        !self.is_served.get()
    }
}

pub(super) fn join(shard: &Rc<Shard>, replica: &Rc<Replica>, batch: Batch, dedup: Dedup) -> Result<Turn, Problem> {
    let queue = &replica.ledger.queue;
    if queue.waiting.borrow().len() >= MOST_BATCHES {
        return Err(refusal(shard, replica, Obstacle::Backlog));
    }
    let (answer, turn) = oneshot::channel();
    let deadline = shard.runtime.now() + shard.settings.timing.request_timeout() / 3;
    queue.waiting.borrow_mut().push_back(Waiting { batch, dedup, deadline, answer });
    if !queue.is_served.replace(true) {
        shard.runtime.spawn(serve(shard.clone(), replica.clone()));
    }
    Ok(turn)
}

fn refusal(shard: &Shard, replica: &Replica, obstacle: Obstacle) -> Problem {
    let name = shard.name_of(replica.id);
    match obstacle {
        Obstacle::Hole => Problem::unavailable(format!("{name} is rebuilding its dedup index")),
        Obstacle::Backlog => Problem::unavailable(format!("{name} has too many events waiting to be written")),
        Obstacle::DiskFull => shard.leaders.refusal(replica.id, ProposeError::DiskFull),
    }
}

async fn serve(shard: Rc<Shard>, replica: Rc<Replica>) {
    let queue = &replica.ledger.queue;
    loop {
        let Some(deadline) = queue.waiting.borrow().front().map(|first| first.deadline) else { break };
        let (mut keys, mut ends) = (Vec::new(), Vec::new());
        for waiting in queue.waiting.borrow().iter() {
            keys.extend(Key::all_of(&waiting.batch, waiting.dedup));
            ends.push(keys.len());
            if keys.len() >= KEYS_AT_ONCE {
                break;
            }
        }
        // No `await` may come between the look-up's end and the last of its batches.
        let (lookup, mut start) = (look_up(&shard, &replica, &keys, deadline).await, 0);
        for end in ends {
            let Some(Waiting { batch, dedup, answer, .. }) = queue.waiting.borrow_mut().pop_front() else { break };
            let accepted = lookup.as_ref().map_err(Problem::clone);
            let accepted =
                accepted.and_then(|lookup| accept(&shard, &replica, batch, dedup, &keys[start..end], lookup));
            let _ = answer.send(accepted);
            start = end;
        }
        if queue.waiting.borrow().is_empty() {
            break;
        }
        shard.runtime.yield_now().await;
    }
    queue.is_served.set(false);
}

/// Ends at a moment when the window is whole and every run of it has been searched for `keys`.
async fn look_up(shard: &Shard, replica: &Rc<Replica>, keys: &[Key], deadline: Duration) -> Result<Lookup, Problem> {
    let (window, mut lookup) = (&replica.ledger.window, Lookup::default());
    loop {
        if !Rc::ptr_eq(&shard.led_replica(replica.id)?, replica) {
            return Err(shard.leaders.not_leader(replica.id));
        }
        let since_ms = replica.dedup_since_ms(shard);
        match replica.ledger.obstacle(replica.group.term(), since_ms) {
            _ if since_ms == u64::MAX => return Ok(lookup),
            None if window.is_answered(keys, &lookup) => return Ok(lookup),
            None => window.search(keys, &mut lookup).await.map_err(|error| {
                Problem::unavailable(format!("{} cannot read its dedup index: {error}", shard.name_of(replica.id)))
            })?,
            Some(obstacle) if obstacle == Obstacle::DiskFull || shard.runtime.now() >= deadline => {
                return Err(refusal(shard, replica, obstacle));
            }
            Some(_) => drop(shard.runtime.timeout(RECHECK, window.progress.listen()).await),
        }
    }
}
