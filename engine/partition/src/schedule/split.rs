//! A publish with `deliverafter`, at its partition's leader.
//!
//! The events that need not wait go to the partition under the producer's sequence, even if there are none. Only once
//! that has committed do the others go to the schedule log, under the same sequence. So a refusal stores nothing, and a
//! retry can read off the partition which events had to wait, whatever the time is by then.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::rc::Rc;

use futures_channel::oneshot;
use weirline_control::{SYSTEM_TENANT, Topic};
use weirline_core::{Code, Core, Problem};
use weirline_record::{Attributes, Batch, BatchBuilder, DELIVER_AFTER, Offset, ProducerId, first_sequence};

use super::marks::CHECKPOINT;
use super::{Record, store};
use crate::machine::NO_PRODUCER;
use crate::notes::Origin;
use crate::producers::{ACTIVE_MS, Placed};
use crate::replicas::Replica;
use crate::serve::{self, Read};
use crate::{Append, Appended, Appender, Dedup, Notes};

/// No further batch joins a request to the schedule log beyond this.
const SENT_BYTES: usize = 2 << 20;
const SENT_BATCHES: usize = 1024;

pub(crate) type Answer = oneshot::Receiver<Result<Appended, Problem>>;

/// A publish whose first step has its place in the partition.
struct Publish {
    append: Append,
    batch: Batch,
    /// For each event.
    waits: Vec<bool>,
    dedup: Dedup,
    answer: oneshot::Sender<Result<Appended, Problem>>,
}

/// They reach the schedule log in this order. Each holds its share of a core's publish memory, which bounds them.
#[derive(Default)]
pub(crate) struct Outbox {
    waiting: RefCell<VecDeque<Publish>>,
    is_served: Cell<bool>,
}

/// A schedule log must not forget a producer before its partition does, or while a request to it is sent again.
pub(crate) fn remembered_producers(by_partition: usize) -> usize {
    by_partition.saturating_mul(4).max(2 * SENT_BATCHES)
}

pub(crate) fn may_wait(core: &Core, replica: &Replica, batch: &Batch, notes: &Notes) -> bool {
    let is_tenants = |topic: &Rc<Topic>| topic.tenant != SYSTEM_TENANT;
    notes.origin == Origin::Publish
        && batch.may_have(DELIVER_AFTER)
        && !batch.is_kafka()
        && batch.iter().any(|event| event.deliver_after_ms().is_some())
        && core.view.state().topics.get(replica.id.topic).is_some_and(is_tenants)
}

pub(crate) fn append_apart(
    appender: &Rc<Appender>,
    replica: &Rc<Replica>,
    batch: Batch,
    dedup: Dedup,
    notes: Notes,
) -> Result<Append, Problem> {
    let now_ms = appender.core.runtime.wall_ms();
    let waits = Vec::from_iter(batch.iter().map(|event| event.deliver_after_ms().is_some_and(|due| due > now_ms)));
    let append = if waits.contains(&true) {
        if replica.id.partition >= CHECKPOINT {
            return Err(Problem::invalid(format!("only a topic's first {CHECKPOINT} partitions can schedule events")));
        }
        // Later it would be too late to refuse it.
        batch.blocks().try_for_each(|block| block.open().map(drop))?;
        let others = BatchBuilder::retain(&batch, |index| !waits[index as usize])?;
        appender.append_whole(replica, others, dedup, notes.for_other_events())?
    } else {
        appender.append_whole(replica, batch.clone(), dedup, notes)?
    };
    let ((answer, answered), outbox) = (oneshot::channel(), &replica.machine.outbox);
    outbox.waiting.borrow_mut().push_back(Publish { append, batch, waits, dedup, answer });
    if !outbox.is_served.replace(true) {
        appender.core.runtime.spawn(serve_outbox(appender.clone(), replica.clone()));
    }
    Ok(Append::Apart(answered))
}

async fn serve_outbox(appender: Rc<Appender>, replica: Rc<Replica>) {
    let (core, outbox) = (&appender.core, &replica.machine.outbox);
    while !outbox.waiting.borrow().is_empty() {
        let (mut left, mut bytes) = (outbox.waiting.borrow().len().min(SENT_BATCHES), 0);
        let (mut batches, mut answers) = (Vec::new(), Vec::new());
        while left > 0 && bytes < SENT_BYTES {
            let Some(Publish { append, batch, waits, dedup, answer }) = outbox.waiting.borrow_mut().pop_front() else {
                break;
            };
            left -= 1;
            match first_step(&appender, &replica, append, &batch, waits).await {
                Ok((appended, Some(records))) => {
                    bytes += records.bytes().len();
                    batches.push((dedup, records));
                    answers.push((appended, answer));
                }
                ended => drop(answer.send(ended.map(|(appended, _)| appended))),
            }
        }
        if !batches.is_empty() {
            let used = replica.machine.committed.borrow().marks.released(replica.id.partition).end();
            let stored = store::send(core, replica.id, used, batches).await.map_err(unfinished);
            for (at, (appended, answer)) in answers.into_iter().enumerate() {
                let duplicates = stored.as_ref().map(|all| all.get(at).map_or(&[][..], Vec::as_slice));
                let _ = answer.send(duplicates.map(|it| with_duplicates(appended, it)).map_err(Problem::clone));
            }
        }
        core.runtime.yield_now().await;
    }
    outbox.is_served.set(false);
}

/// The sequence is used up, so the producer must send the same again.
fn unfinished(problem: Problem) -> Problem {
    let code = if problem.code == Code::NotLeader { Code::Unavailable } else { problem.code };
    Problem::new(code, format!("its scheduled events may not be stored: {}", problem.detail)).with_unknown_outcome()
}

fn with_duplicates(mut appended: Appended, duplicates: &[bool]) -> Appended {
    let waiting = appended.positions.iter_mut().flatten().zip(&appended.scheduled).filter(|(_, waits)| **waits);
    waiting.zip(duplicates).for_each(|((position, _), &duplicate)| position.1 = duplicate);
    appended
}

/// Waits for the partition. Gives the answer so far, and what the schedule log must have.
async fn first_step(
    appender: &Appender,
    replica: &Replica,
    append: Append,
    batch: &Batch,
    mut waits: Vec<bool>,
) -> Result<(Appended, Option<Batch>), Problem> {
    let accepted = append.accepted().await?;
    let (repeated, core) = (accepted.repeats, &appender.core);
    let appended = accepted.committed().await?;
    let sent = Vec::from_iter((0..).zip(&waits).filter(|(_, waits)| !**waits).map(|(index, _)| index));
    let elsewhere = appended.elsewhere.iter().filter_map(|&(at, partition)| Some((*sent.get(at as usize)?, partition)));
    let (elsewhere, grown_to) = (elsewhere.collect(), appended.grown_to);
    let mut others = (0..).map(|index| appended.position(index));
    let mut positions = Vec::from_iter(waits.iter().map(|&waits| (!waits).then(|| others.next()).flatten()));
    if let Some(placed) = repeated {
        let (stored, stored_ms) = stored_before(appender, replica, placed).await.map_err(unfinished)?;
        let mut stored = stored.iter().flat_map(Batch::iter).zip(0..).peekable();
        for ((event, waits), position) in batch.iter().zip(&mut waits).zip(&mut positions) {
            let found = stored.next_if(|(other, _)| is_same(event, *other)).map(|(_, at)| (placed.offset + at, false));
            // One that the dedup window had dropped is dropped again at its release.
            *waits = found.is_none() && event.deliver_after_ms().is_some();
            *position = found.or(position.map(|(offset, _)| (offset, true)));
        }
        // By then the schedule log may have forgotten a producer that has gone on without it.
        if waits.contains(&true) && stored_ms.is_some_and(|stored_ms| stored_ms + ACTIVE_MS < core.runtime.wall_ms()) {
            return Err(unfinished(Problem::new(Code::OutOfSequence, "the first attempt was over an hour ago")));
        }
    }
    let position =
        |(position, &waits): (Option<(Offset, bool)>, &bool)| position.filter(|_| !waits).unwrap_or_default();
    let positions = Some(positions.into_iter().zip(&waits).map(position).collect());
    let is_sent = waits.contains(&true);
    #[cfg(feature = "planted-faults")]
    let is_sent = is_sent && !(repeated.is_some() && super::planted::TRUST_FIRST_ATTEMPT.get());
    let records = is_sent.then(|| records_of(core, batch, &waits)).transpose().map_err(unfinished)?;
    Ok((Appended { offset: appended.offset, positions, scheduled: waits, elsewhere, grown_to }, records))
}

fn is_same(one: Attributes<'_>, other: Attributes<'_>) -> bool {
    (one.id(), one.source(), one.text(DELIVER_AFTER)) == (other.id(), other.source(), other.text(DELIVER_AFTER))
}

/// The events that an earlier attempt has put in the partition, and the time of the first entry at or after them.
async fn stored_before(
    appender: &Appender,
    replica: &Replica,
    placed: Placed,
) -> Result<(Option<Batch>, Option<u64>), Problem> {
    let read = Read { group: replica.id, from: placed.offset, max_bytes: 1, leader_only: false };
    let chunk = serve::read(&appender.replicas, read).await?;
    let first = chunk.offsets.into_iter().zip(chunk.batches).next();
    let stored_ms = first.as_ref().map(|((_, stored_ms), _)| *stored_ms);
    if placed.events == 0 {
        return Ok((None, stored_ms));
    }
    let stored = first.filter(|((offset, _), _)| *offset == placed.offset).map(|(_, bytes)| Batch::trusted(bytes));
    match stored.transpose()?.filter(|stored| stored.count() == placed.events) {
        Some(stored) => Ok((Some(stored), stored_ms)),
        None => Err(Problem::new(Code::OutOfSequence, "the events of the first attempt are no longer kept")),
    }
}

fn records_of(core: &Core, batch: &Batch, waits: &[bool]) -> Result<Batch, Problem> {
    let (mut records, mut waits) = (BatchBuilder::new(), waits.iter());
    for block in batch.blocks() {
        for (event, _) in block.open()?.iter().zip(waits.by_ref()).filter(|(_, waits)| **waits) {
            // At least 1, so that a step can end before it.
            let due_ms = event.head().deliver_after_ms().unwrap_or_default().max(1);
            records.push(Record::Published { due_ms, event: event.to_event() }.encode().view());
        }
    }
    // Our own retries must store it once too.
    let fresh = || (ProducerId((core.runtime.random() >> 1).max(1)), first_sequence(core.runtime.wall_ms()));
    let (producer, sequence) =
        if batch.producer() == NO_PRODUCER { fresh() } else { (batch.producer(), batch.sequence()) };
    Ok(records.finish(producer, sequence))
}
