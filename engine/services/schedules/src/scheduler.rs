//! One schedule log's scheduler, for one term of its leader. It does one thing at a time, and any error but a failed
//! release ends it: its successor starts from the log.

use std::collections::{BTreeMap, BTreeSet};
use std::pin::pin;
use std::time::Duration;

use futures_util::future::{join_all, select};
use weirline_broker::service::GroupId;
use weirline_broker::service::schedule::{Cancellation, Item, Key, Record, ScheduleLog, Step};
use weirline_broker::{Broker, Problem};
use weirline_control::Routing;
use weirline_record::{Event, Offset};

use crate::inbox::{Ask, Cancel, Inbox, List, Snapshot};
use crate::pending::Pending;
use crate::releaser::Releaser;

/// The wall clock may step, so it is read at least this often while an event waits.
const CLOCK_INTERVAL: Duration = Duration::from_millis(400);
const IDLE: Duration = Duration::from_secs(10);
/// Events that fall due within this time share a release.
const RELEASE_INTERVAL: Duration = Duration::from_millis(10);
const RETRY_DELAY: Duration = Duration::from_millis(200);
const CHECKPOINT_DELAY: Duration = Duration::from_secs(2);
const ASKS_A_TURN: usize = 64;
/// Of failed releases.
const WARNING_INTERVAL: Duration = Duration::from_secs(60);

pub(crate) struct Scheduler<'a> {
    broker: &'a Broker,
    inbox: &'a Inbox,
    log: ScheduleLog,
    /// The partition that its events were published to.
    origin: GroupId,
    pending: Pending,
    releaser: Releaser,
    release_at: Duration,
    save_at: Option<Duration>,
    /// By then the log's open segment has been sealed.
    move_at: Option<Duration>,
    warn_at: Option<Duration>,
}

impl<'a> Scheduler<'a> {
    pub fn new(broker: &'a Broker, inbox: &'a Inbox, log: ScheduleLog, origin: GroupId, pending: Pending) -> Self {
        let releaser = Releaser::new(log.clone(), origin.partition);
        Scheduler {
            broker,
            inbox,
            log,
            origin,
            pending,
            releaser,
            release_at: Duration::ZERO,
            save_at: None,
            move_at: None,
            warn_at: None,
        }
    }

    /// Does what is due, and waits until more may be.
    pub async fn take_turn(&mut self, memory_bytes: usize) -> Result<(), Problem> {
        let (runtime, grown, asked) = (self.broker.runtime(), self.log.changed(), self.inbox.asked.listen());
        self.log.check()?;
        self.pending.memory_bytes = memory_bytes;
        self.catch_up().await?;
        if runtime.now() >= self.release_at {
            self.release().await?;
        }
        self.answer().await?;
        self.tidy().await?;

        let (now, now_ms, due_ms) = (runtime.now(), runtime.wall_ms(), self.pending.next_due_ms());
        self.inbox.events.set(self.pending.events());
        self.inbox.overdue_since_ms.set(due_ms.filter(|&due_ms| due_ms < now_ms));
        let until_due = due_ms.map(|due_ms| Duration::from_millis(due_ms.saturating_sub(now_ms)).min(CLOCK_INTERVAL));
        let wait = until_due.map_or(IDLE, |wait| wait.max(self.release_at.saturating_sub(now)));
        let wait =
            self.save_at.into_iter().chain(self.move_at).map(|at| at.saturating_sub(now)).fold(wait, Duration::min);
        runtime.yield_now().await;
        if !wait.is_zero() && !self.pending.is_merging() && self.inbox.is_empty() {
            runtime.timeout(wait, select(pin!(grown), pin!(asked))).await;
        }
        Ok(())
    }

    /// Takes a step towards a log that holds little more than what waits.
    async fn tidy(&mut self) -> Result<(), Problem> {
        let runtime = self.broker.runtime();
        if self.pending.is_merging() {
            self.pending.merge_on(&**runtime).await?;
        }
        let now = runtime.now();
        self.save_at = self.pending.has_changed.then(|| self.save_at.unwrap_or(now + CHECKPOINT_DELAY));
        if self.move_at.take_if(|at| *at <= now).is_some() {
            self.pending.move_on(&**runtime).await?;
        } else if self.save_at.take_if(|at| *at <= now).is_some() {
            self.pending.save(&**runtime).await?;
        }
        // Only whole segments are deleted, and the last checkpoint would keep its own for good.
        if self.move_at.is_none() && self.pending.keeps_waste() {
            self.log.seal();
            self.move_at = Some(now + CHECKPOINT_DELAY);
        }
        Ok(())
    }

    /// Reads what the log has now. Until then an event that is due may have a cancellation ahead.
    async fn catch_up(&mut self) -> Result<(), Problem> {
        let (runtime, end) = (self.broker.runtime(), self.log.begin_reading());
        loop {
            if self.pending.is_full() {
                self.pending.sort(&**runtime).await?;
            }
            if self.pending.read_end() >= end {
                return Ok(());
            }
            self.pending.read_on().await?;
            runtime.yield_now().await;
        }
    }

    /// How the topic's events choose their partitions now.
    fn routing(&self) -> Result<Routing, Problem> {
        let routing = self.broker.control().state().topics.get(self.origin.topic).map(|topic| topic.routing());
        routing.ok_or_else(|| Problem::unavailable("the topic has been deleted"))
    }

    async fn release(&mut self) -> Result<(), Problem> {
        let (runtime, routing) = (self.broker.runtime(), self.routing()?);
        let (now_ms, due_ms) = (runtime.wall_ms(), self.pending.next_due_ms());
        let mut until_ms = now_ms;
        if let Some(due_ms) = due_ms
            && self.pending.progress().routing != Some(routing)
        {
            // No event is left before the next one, whoever released them.
            let step = Step { due_ms: due_ms.saturating_sub(1).min(now_ms), end: self.pending.read_end() };
            self.pending.progress().released.add(step);
            match self.releaser.unfinished_ms(self.pending.progress(), routing).await {
                Ok(None) => {
                    self.pending.progress().routing = Some(routing);
                    self.pending.save(&**runtime).await?;
                }
                // Only what was begun goes where its keys were.
                Ok(Some(unfinished_ms)) => until_ms = unfinished_ms.max(due_ms).min(now_ms),
                Err(problem) => return self.try_later(&problem),
            }
        }
        if due_ms.is_none_or(|due_ms| due_ms > now_ms) {
            return Ok(());
        }
        let (mut round, mut released) = (self.pending.begin_round(until_ms).await?, Ok(0));
        for step in std::mem::take(&mut round.steps) {
            released = self.releaser.release(self.pending.progress(), step, routing).await;
            let Ok(&events) = released.as_ref() else { break };
            self.inbox.released.update(|count| count + events);
        }
        self.release_at = runtime.now() + if round.is_cut { Duration::ZERO } else { RELEASE_INTERVAL };
        self.pending.end_round(round, released.is_ok());
        match released {
            Ok(_) => self.warn_at = None,
            Err(problem) => self.try_later(&problem)?,
        }
        Ok(())
    }

    fn try_later(&mut self, problem: &Problem) -> Result<(), Problem> {
        let now = self.broker.runtime().now();
        self.release_at = now + RETRY_DELAY;
        // An election is no reason for a warning.
        if *self.warn_at.get_or_insert(now + WARNING_INTERVAL / 6) <= now {
            self.warn_at = Some(now + WARNING_INTERVAL);
            let name = self.broker.logs().name_of(self.origin);
            tracing::warn!("the scheduled events of {name} are due, and cannot be released yet: {problem}");
        }
        self.log.check()
    }

    async fn answer(&mut self) -> Result<(), Problem> {
        let asks = self.inbox.take(ASKS_A_TURN);
        if asks.is_empty() {
            return Ok(());
        }
        self.log.confirm().await?;
        self.catch_up().await?;
        let look_up = async |ask: &Ask| match ask {
            Ask::Cancel(Cancel { identity, .. }, _) | Ask::List(List { identity: Some(identity), .. }, _) => {
                self.log.find(*identity).await
            }
            Ask::List(..) => Ok(Vec::new()),
        };
        let found = join_all(asks.iter().map(look_up)).await;
        let (mut records, mut chosen, mut replies, mut failure) = (Vec::new(), BTreeMap::new(), Vec::new(), None);
        for (ask, found) in asks.into_iter().zip(found) {
            match (ask, found) {
                (Ask::List(list, reply), found) => drop(reply.send(found.map(|it| snapshot(&self.pending, &list, it)))),
                (Ask::Cancel(_, reply), Err(problem)) => drop(reply.send(Err(problem))),
                (Ask::Cancel(Cancel { identity, request, .. }, reply), Ok(found)) => {
                    let mut own = BTreeSet::from_iter(found.iter().filter_map(|(_, it)| cancelled_by(it, request)));
                    let waiting = match self.not_released(self.pending.among(found), &mut failure).await {
                        Ok(waiting) => waiting,
                        Err(problem) => {
                            let _ = reply.send(Err(problem));
                            continue;
                        }
                    };
                    for (key, event) in waiting {
                        if !chosen.contains_key(&key) {
                            let undo = Cancellation { identity, event_bytes: event.bytes().len() as u32, request };
                            records.extend([Record::Cancelled(key, undo), Record::Freed(identity)]);
                        }
                        own.extend((*chosen.entry(key).or_insert(request) == request).then_some(key));
                    }
                    replies.push((reply, own.len() as u64));
                }
            }
        }
        if !records.is_empty() {
            self.log.append([ScheduleLog::batch_of(records)])?.await?;
            self.inbox.cancelled.update(|count| count + chosen.len() as u64);
            self.catch_up().await?;
        }
        replies.into_iter().for_each(|(reply, count)| drop(reply.send(Ok(count))));
        Ok(())
    }

    /// After one `failure`, no partition is waited for again in this turn.
    async fn not_released(
        &mut self,
        events: BTreeMap<Key, Event>,
        failure: &mut Option<Problem>,
    ) -> Result<Vec<(Key, Event)>, Problem> {
        let mut waiting = Vec::new();
        for (key, event) in events {
            failure.clone().map_or(Ok(()), Err)?;
            let destination = self.releaser.destination(self.pending.progress(), key, &event).await;
            waiting.extend(destination.inspect_err(|it| *failure = Some(it.clone()))?.map(|_| (key, event)));
        }
        Ok(waiting)
    }
}

fn cancelled_by(record: &Record, request: u64) -> Option<Key> {
    match record {
        Record::Cancelled(key, undo) | Record::Sorted(key, Item::Cancellation(undo)) if undo.request == request => {
            Some(*key)
        }
        _ => None,
    }
}

/// `found` are the log's records about the identity, if `list` names one.
pub(crate) fn snapshot(pending: &Pending, list: &List, found: Vec<(Offset, Record)>) -> Snapshot {
    if list.identity.is_some() {
        let unsorted = BTreeMap::from_iter(pending.among(found).into_iter().map(|(key, it)| (key, Item::Event(it))));
        return Snapshot { runs: Vec::new(), count: unsorted.len() as u64, unsorted };
    }
    let (runs, unsorted) = pending.copy(list.after, list.most + 1);
    Snapshot { runs, unsorted, count: pending.events() }
}
