//! Runs a scheduler for each schedule log that this core leads, and takes the requests for them.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use weirline_broker::service::schedule::ScheduleLog;
use weirline_broker::service::{GroupId, tenant_name};
use weirline_broker::{Broker, Code, Problem, Report};
use weirline_control::{State, TopicKind};

use crate::inbox::{Ask, Cancel, Inbox, List, Listed};
use crate::listing;
use crate::pending::Pending;
use crate::scheduler::{Scheduler, snapshot};

/// A scheduler's share of memory, twice over. The upper bound is what its successor must read before it can release.
const LEAST_MEMORY_BYTES: usize = 2 << 10;
const MOST_MEMORY_BYTES: usize = 8 << 20;
const FIRST_PAUSE: Duration = Duration::from_millis(20);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);

pub(crate) struct Supervisor {
    pub broker: Broker,
    /// Each with the partition that its events were published to.
    led: RefCell<BTreeMap<GroupId, (GroupId, Rc<Inbox>)>>,
    /// The events released and cancelled by schedulers that have ended.
    totals: RefCell<(u64, u64)>,
}

fn origin_of(state: &State, log: GroupId) -> Option<GroupId> {
    match state.topics.get(log.topic)?.kind {
        TopicKind::Scheduled { topic, partition, .. } => Some(GroupId { topic, partition }),
        _ => None,
    }
}

/// Whether another cluster's scheduler, or a backup, is what writes the log.
fn is_copy(state: &State, origin: GroupId) -> bool {
    state.is_filling(origin.topic) || state.links.is_mirror(origin.topic)
}

impl Supervisor {
    pub fn start(broker: &Broker) -> Rc<Supervisor> {
        let supervisor =
            Rc::new(Supervisor { broker: broker.clone(), led: RefCell::default(), totals: RefCell::default() });
        broker.logs().answer(&supervisor, |supervisor, list: List| async move { supervisor.list(list).await });
        broker.logs().answer(&supervisor, |supervisor, cancel: Cancel| async move { supervisor.cancel(cancel).await });
        // Weakly, since it holds the broker.
        let reported = Rc::downgrade(&supervisor);
        broker.metrics().add(move |out| reported.upgrade().iter().for_each(|supervisor| supervisor.report(out)));
        broker.runtime().spawn(supervisor.clone().supervise());
        supervisor
    }

    async fn supervise(self: Rc<Self>) {
        self.broker.ready().await;
        let due = self.broker.logs().watch_leaders();
        due.add(self.broker.control().state().topics.all().flat_map(|topic| topic.groups().take(1)));
        while !self.broker.control().is_leaving() {
            for log in due.take() {
                if let Some(origin) = self.origin_if_led(log)
                    && !self.led.borrow().contains_key(&log)
                {
                    let inbox = Rc::<Inbox>::default();
                    self.led.borrow_mut().insert(log, (origin, inbox.clone()));
                    self.broker.runtime().spawn(self.clone().lead(log, origin, inbox));
                }
            }
            due.wait().await;
        }
    }

    fn origin_if_led(&self, log: GroupId) -> Option<GroupId> {
        let origin = origin_of(&self.broker.control().state(), log)?;
        (self.broker.logs().is_led_here(log) && !self.broker.control().is_leaving()).then_some(origin)
    }

    async fn lead(self: Rc<Self>, log: GroupId, mut origin: GroupId, inbox: Rc<Inbox>) {
        let (runtime, control, mut pause) = (self.broker.runtime(), self.broker.control(), FIRST_PAUSE);
        // A restore may give the id to another schedule log.
        while let Some(now) = self.origin_if_led(log) {
            if std::mem::replace(&mut origin, now) != now {
                self.led.borrow_mut().insert(log, (origin, inbox.clone()));
            }
            if is_copy(&control.state(), origin) {
                drop(inbox.take(usize::MAX));
                runtime.timeout(LONGEST_PAUSE, control.until(|state| !is_copy(state, origin))).await;
                continue;
            }
            let began = runtime.now();
            let Err(problem) = self.schedule(log, origin, &inbox).await;
            drop(inbox.take(usize::MAX));
            let next = if runtime.now() > began + LONGEST_PAUSE { FIRST_PAUSE } else { LONGEST_PAUSE.min(pause * 2) };
            if next == LONGEST_PAUSE && pause < next && problem.code != Code::NotLeader {
                let name = self.broker.logs().name_of(origin);
                tracing::warn!("the scheduler of {name} keeps failing: {problem}");
            }
            pause = next;
            runtime.sleep(if problem.code == Code::NotLeader { pause.min(FIRST_PAUSE * 5) } else { pause }).await;
        }
        drop(inbox.take(usize::MAX));
        self.led.borrow_mut().remove(&log);
        let mut totals = self.totals.borrow_mut();
        *totals = (totals.0 + inbox.released.get(), totals.1 + inbox.cancelled.get());
    }

    async fn schedule(&self, id: GroupId, origin: GroupId, inbox: &Inbox) -> Result<std::convert::Infallible, Problem> {
        let log = self.broker.logs().schedule_log(id, origin)?;
        log.resume()?;
        let pending = Pending::load(log.clone(), self.memory_bytes()).await?;
        let mut scheduler = Scheduler::new(&self.broker, inbox, log, origin, pending);
        while !is_copy(&self.broker.control().state(), origin) {
            scheduler.take_turn(self.memory_bytes()).await?;
        }
        Err(Problem::unavailable("a restore has begun"))
    }

    fn memory_bytes(&self) -> usize {
        let share = self.broker.control().schedule_memory_bytes() / 2 / self.led.borrow().len().max(1);
        share.clamp(LEAST_MEMORY_BYTES, MOST_MEMORY_BYTES)
    }

    /// A log that this core leads, and its scheduler's inbox unless it is a copy.
    fn open(&self, id: GroupId) -> Result<(ScheduleLog, Option<Rc<Inbox>>), Problem> {
        let not_yet = || Problem::unavailable("the scheduler has not started");
        let origin = origin_of(&self.broker.control().state(), id).ok_or_else(not_yet)?;
        let log = self.broker.logs().schedule_log(id, origin)?;
        let inbox = || self.led.borrow().get(&id).map(|(_, inbox)| inbox.clone()).ok_or_else(not_yet);
        let is_copy = is_copy(&self.broker.control().state(), origin);
        Ok((log, (!is_copy).then(inbox).transpose()?))
    }

    async fn list(&self, list: List) -> Result<Listed, Problem> {
        if list.identity.is_some() {
            self.open(list.log)?.0.await_index().await;
        }
        let (log, inbox) = self.open(list.log)?;
        let snapshot = match inbox {
            Some(inbox) => inbox.ask(|reply| Ask::List(list.clone(), reply)).await?,
            None => {
                let (end, mut pending) = (log.end(), Pending::load(log.clone(), MOST_MEMORY_BYTES).await?);
                while pending.read_end() < end {
                    pending.read_on().await?;
                    self.broker.runtime().yield_now().await;
                }
                let found = match list.identity {
                    Some(identity) => log.find(identity).await?,
                    None => Vec::new(),
                };
                snapshot(&pending, &list, found)
            }
        };
        listing::read(&**self.broker.runtime(), &log, snapshot, list).await
    }

    async fn cancel(&self, cancel: Cancel) -> Result<u64, Problem> {
        // Not in the scheduler, where it would hold releases up.
        self.open(cancel.log)?.0.await_index().await;
        let inbox = self.open(cancel.log)?.1;
        let inbox = inbox.ok_or_else(|| Problem::new(Code::Conflict, "the topic is being restored or mirrored"))?;
        inbox.ask(|reply| Ask::Cancel(cancel, reply)).await
    }

    fn report(&self, out: &mut Report) {
        let (state, now_ms) = (self.broker.control().state(), self.broker.runtime().wall_ms());
        let (mut released, mut cancelled) = *self.totals.borrow();
        let mut topics = BTreeMap::new();
        for (origin, inbox) in self.led.borrow().values() {
            (released, cancelled) = (released + inbox.released.get(), cancelled + inbox.cancelled.get());
            let overdue_ms = inbox.overdue_since_ms.get().map_or(0, |since_ms| now_ms.saturating_sub(since_ms));
            let (events, seconds) = topics.entry(origin.topic).or_insert((0, 0));
            (*events, *seconds) = (*events + inbox.events.get(), u64::max(*seconds, overdue_ms / 1000));
        }
        out.counter("scheduled_released", "Scheduled events that have entered their topics").add(released);
        out.counter("scheduled_cancelled", "Scheduled events that were cancelled").add(cancelled);
        let mut gauge = |name, help, value: fn(&(u64, u64)) -> u64| {
            let family = out.gauge(name, help);
            for (topic, values) in topics.iter().filter_map(|(id, values)| Some((state.topics.get(*id)?, values))) {
                family.with(&[("tenant", &tenant_name(&state, topic.tenant)), ("topic", &topic.name)], value(values));
            }
        };
        gauge("scheduled_events", "Events that wait for their deliverafter", |values| values.0);
        gauge("scheduled_overdue_seconds", "How long a scheduled event has been due, summed over the cores", |it| it.1);
    }
}
