//! The batches that wait at a partition's leader for its dedup window, mostly for a read of the disk, for word
//! from its cursors, or for its topic to grow.
//!
//! While one waits, all later ones wait behind it, so the order of calls is still the order in the log.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::rc::Rc;
use std::time::Duration;

use futures_channel::oneshot;
use weirline_core::{Core, Problem};
use weirline_record::Batch;
use weirline_replica::ProposeError;

use crate::append::{Accepted, Appender, accept};
use crate::dedup::{Dedup, Key, Lookup, Obstacle};
use crate::growth::{self, Questions};
use crate::replicas::Replica;
use crate::{Notes, room};

const MOST_BATCHES: usize = 4096;
/// Batches are looked up together, up to about this many events.
const KEYS_AT_ONCE: usize = 8192;
/// How often a wait for the window checks that this replica still leads.
const RECHECK: Duration = Duration::from_millis(100);

pub(crate) type Turn = oneshot::Receiver<Result<Accepted, Problem>>;

struct Waiting {
    batch: Batch,
    dedup: Dedup,
    notes: Notes,
    /// It is refused if the window is not ready by then, while its caller still listens.
    deadline: Duration,
    answer: oneshot::Sender<Result<Accepted, Problem>>,
}

#[derive(Default)]
pub(crate) struct Queue {
    waiting: RefCell<VecDeque<Waiting>>,
    is_served: Cell<bool>,
}

impl Queue {
    pub(crate) fn is_idle(&self) -> bool {
        !self.is_served.get()
    }
}

pub(crate) fn join(
    appender: &Rc<Appender>,
    replica: &Rc<Replica>,
    batch: Batch,
    dedup: Dedup,
    notes: Notes,
) -> Result<Turn, Problem> {
    let (core, queue) = (&*appender.core, &replica.machine.queue);
    if queue.waiting.borrow().len() >= MOST_BATCHES {
        return Err(refusal(core, replica, Obstacle::Backlog));
    }
    let (answer, turn) = oneshot::channel();
    let deadline = core.runtime.now() + core.settings.timing.request_timeout() / 3;
    queue.waiting.borrow_mut().push_back(Waiting { batch, dedup, notes, deadline, answer });
    if !queue.is_served.replace(true) {
        core.runtime.spawn(serve(appender.clone(), replica.clone()));
    }
    Ok(turn)
}

fn refusal(core: &Core, replica: &Replica, obstacle: Obstacle) -> Problem {
    let name = core.leaders.name_of(replica.id);
    match obstacle {
        Obstacle::Hole => Problem::unavailable(format!("{name} is rebuilding its dedup index")),
        Obstacle::Backlog => Problem::unavailable(format!("{name} has too many events waiting to be written")),
        Obstacle::DiskFull => core.leaders.refusal(replica.id, ProposeError::DiskFull),
    }
}

async fn serve(appender: Rc<Appender>, replica: Rc<Replica>) {
    let queue = &replica.machine.queue;
    loop {
        let Some(deadline) = queue.waiting.borrow().front().map(|first| first.deadline) else { break };
        growth::wait_out_pause(&appender.core, &replica, deadline).await;
        let (mut keys, mut ends, mut questions) = (Vec::new(), Vec::new(), Questions::new(&appender.core, &replica));
        for waiting in queue.waiting.borrow_mut().iter_mut() {
            let own = waiting.notes.keys(&waiting.batch, waiting.dedup);
            questions.add(&waiting.batch, &own);
            keys.extend(own);
            ends.push(keys.len());
            if keys.len() >= KEYS_AT_ONCE {
                break;
            }
        }
        // No `await` may come between the look-up's end and the last of its batches.
        let asked_and_looked_up = async {
            ask_cursors(&appender.core, &replica).await?;
            let elsewhere = questions.ask(&appender.core, deadline).await?;
            let mut lookup = look_up(&appender, &replica, &keys, deadline).await?;
            lookup.elsewhere = elsewhere;
            Ok::<_, Problem>(lookup)
        };
        let (lookup, mut start) = (asked_and_looked_up.await, 0);
        for end in ends {
            let Some(Waiting { batch, dedup, notes, answer, .. }) = queue.waiting.borrow_mut().pop_front() else {
                break;
            };
            let accepted = lookup.as_ref().map_err(Problem::clone);
            let accepted =
                accepted.and_then(|lookup| accept(&appender, &replica, batch, dedup, notes, &keys[start..end], lookup));
            let _ = answer.send(accepted);
            start = end;
        }
        if queue.waiting.borrow().is_empty() {
            break;
        }
        appender.core.runtime.yield_now().await;
    }
    queue.is_served.set(false);
}

/// Whether a batch could be refused, or be given offsets that are in use, for want of news of the cursors.
pub(crate) fn must_ask_cursors(core: &Core, replica: &Replica) -> bool {
    replica.needs.is_awaited() || room::held_by(&core.view.state(), replica).is_some()
}

async fn ask_cursors(core: &Rc<Core>, replica: &Replica) -> Result<(), Problem> {
    if must_ask_cursors(core, replica)
        && let Err(problem) = replica.needs.refresh(core).await
    {
        // A log with other replicas has lost its tail only if all of them were repaired by hand.
        if replica.needs.is_awaited() && replica.group.status().voters.len() == 1 {
            let name = core.leaders.name_of(replica.id);
            return Err(Problem::unavailable(format!(
                "{name} cannot tell yet where its cursors are: {}",
                problem.detail
            )));
        }
        replica.needs.stop_waiting();
    }
    Ok(())
}

/// Ends at a moment when the window is whole and every run of it has been searched for `keys`.
pub(crate) async fn look_up(
    appender: &Appender,
    replica: &Rc<Replica>,
    keys: &[Key],
    deadline: Duration,
) -> Result<Lookup, Problem> {
    let (core, window, mut lookup) = (&*appender.core, &replica.machine.window, Lookup::default());
    loop {
        if !Rc::ptr_eq(&appender.replicas.led(replica.id)?, replica) {
            return Err(core.leaders.not_leader(replica.id));
        }
        let since_ms = replica.dedup_since_ms(core);
        match replica.machine.obstacle(replica.group.term(), since_ms) {
            _ if since_ms == u64::MAX => return Ok(lookup),
            None if window.is_answered(keys, &lookup) => return Ok(lookup),
            None => window.search(keys, &mut lookup).await.map_err(|error| {
                Problem::unavailable(format!(
                    "{} cannot read its dedup index: {error}",
                    core.leaders.name_of(replica.id)
                ))
            })?,
            Some(obstacle) if obstacle == Obstacle::DiskFull || core.runtime.now() >= deadline => {
                return Err(refusal(core, replica, obstacle));
            }
            Some(_) => drop(core.runtime.timeout(RECHECK, window.progress.listen()).await),
        }
    }
}
