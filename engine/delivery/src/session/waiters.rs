//! The consumers of a session, and their requests. They are served in the order that they asked, so they take turns.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::rc::Rc;
use std::time::Duration;

use futures_channel::oneshot;
use futures_util::future::{join, join_all};
use weirline_core::{Code, Problem};
use weirline_cursors::SubscriberKey;
use weirline_record::{Address, Block, PartitionId};
use weirline_replica::GroupId;

use super::layout::Layout;
use super::roster::Roster;
use super::waitlist::Waitlist;
use super::{Sessions, SharedSession, Stage, out_of_touch, shutting_down};
use crate::dispatcher::{ConsumerId, Dispatcher, Now, Order, Pace, Puller};
use crate::parts::redirect_to_holder;
use crate::{Deliveries, Reach};

/// How long read events are kept for a consumer that has stopped asking.
const REST_AFTER: Duration = Duration::from_secs(3);
/// How long a pull that has some events waits for reads that would give it more.
const GATHER_LIMIT: Duration = Duration::from_millis(100);
/// How long a pull outstays its `wait_ms` for leases and reads, rather than say that there is nothing.
const GRACE: Duration = Duration::from_secs(2);
/// How long a consumer waits at a node without a session before it is told to try again.
const SESSION_PATIENCE: Duration = Duration::from_secs(2);
/// A pull that waits less than this asks the leaders before it says that there is nothing. One that waits longer has
/// heard by then of all that was published before it.
const PROBE_BELOW: Duration = Duration::from_millis(500);
const PROBE_LIMIT: Duration = Duration::from_secs(1);
/// How long a client that pulls at each leading core in turn may take to come round again.
const LED_LINGER: Duration = Duration::from_secs(10);

/// What a consumer asks of a session.
#[derive(Clone, Copy)]
pub(crate) enum Fetch {
    /// To be attached, with no events yet.
    Attach { reach: Reach, pace: Pace, address: Option<SocketAddr> },
    /// An attached consumer's next events.
    Next { reach: Reach, max_events: u32, max_bytes: usize, takes_blocks: bool },
    Pull {
        max_events: u32,
        max_bytes: usize,
        wait: Duration,
        puller: Puller,
        /// Its client pulls at each core that leads a partition, and only for those partitions.
        led_only: bool,
        address: Option<SocketAddr>,
    },
}

impl Fetch {
    pub fn reach(self) -> Reach {
        match self {
            Fetch::Attach { reach, .. } | Fetch::Next { reach, .. } => reach,
            Fetch::Pull { led_only: true, .. } => Reach::EveryCore,
            Fetch::Pull { .. } => Reach::OneNode,
        }
    }
}

type Answer = oneshot::Sender<Result<Deliveries<Block>, Problem>>;

struct Waiter {
    fetch: Fetch,
    order: Order,
    asked_at: Duration,
    /// When its order got its first delivery.
    started_at: Option<Duration>,
    /// Since when the node has had no session, as far as this waiter has seen.
    stranded_at: Option<Duration>,
    /// The first probe that starts after it asked.
    probe: u64,
    answer: Answer,
}

/// What the rest of the session can offer its waiters.
pub(super) struct Prospects<'a> {
    pub closed: Option<&'a Problem>,
    pub elsewhere: Option<Address>,
    pub is_sticky: bool,
    /// It holds no cursor, and some are due to it.
    pub is_unserved: bool,
    pub has_more_soon: bool,
}

/// What the replies to all waiters depend on.
#[derive(Default, PartialEq, Eq)]
struct Conditions {
    is_closed: bool,
    stage: Stage,
    has_session: bool,
    elsewhere: Option<Address>,
}

#[derive(Default)]
struct Probes {
    started: u64,
    finished: u64,
    is_wanted: bool,
}

enum Reply {
    Now,
    Refuse(Problem),
    /// Not before an input, or this time.
    Wait(Option<Duration>),
}

impl Waiter {
    /// Whether its reply depends on reads, probes or leases that are under way, so that each step must look at it.
    fn is_restless(&self, now: Duration) -> bool {
        match self.fetch {
            Fetch::Attach { .. } => true,
            Fetch::Next { .. } => false,
            Fetch::Pull { wait, .. } => self.started_at.is_some() || now >= self.asked_at + wait,
        }
    }

    fn reply(&mut self, sessions: &Sessions, prospects: &Prospects, probes: &mut Probes, now: Duration) -> Reply {
        let core = &sessions.parts.core;
        let wait_until = |at: Duration, then: Reply| if now < at { Reply::Wait(Some(at)) } else { then };
        if let Some(problem) = prospects.closed {
            return Reply::Refuse(problem.clone());
        }
        if let Some(started_at) = self.started_at {
            let gathers = matches!(self.fetch, Fetch::Pull { .. }) && prospects.has_more_soon && !self.order.is_full();
            return if gathers { wait_until(started_at + GATHER_LIMIT, Reply::Now) } else { Reply::Now };
        }
        if sessions.stage.get() != Stage::Serving {
            // A stream stays until the drain is over, to carry the acks of what it has open.
            let stays = matches!(self.fetch, Fetch::Next { .. });
            return if stays { Reply::Wait(None) } else { Reply::Refuse(shutting_down()) };
        }
        if core.presence.session().is_none() {
            let stranded_at = *self.stranded_at.get_or_insert(now);
            return wait_until(stranded_at + SESSION_PATIENCE, Reply::Refuse(out_of_touch()));
        }
        self.stranded_at = None;
        match (prospects.elsewhere, self.fetch.reach()) {
            (None, _) | (_, Reach::EveryCore) => {}
            (Some(holder), _) if holder.node == core.address.node => {
                // A first request is taken there by its caller. A stream ends, and its client attaches again.
                let code = if matches!(self.fetch, Fetch::Next { .. }) { Code::Unavailable } else { Code::NotLeader };
                return Reply::Refuse(Problem::new(code, "the cursors have moved to another core of this node"));
            }
            (Some(_), Reach::EveryNode) if !prospects.is_sticky => {}
            (Some(holder), _) => return Reply::Refuse(redirect_to_holder(&core.view.state(), holder.node)),
        }
        let no_lease = || Reply::Refuse(Problem::unavailable("the lease could not be taken in time"));
        match self.fetch {
            Fetch::Attach { .. } if prospects.is_unserved => {
                wait_until(self.asked_at + core.settings.timing.request_timeout(), no_lease())
            }
            Fetch::Attach { .. } => Reply::Now,
            Fetch::Next { .. } => Reply::Wait(self.order.retry_at.filter(|&at| now < at)),
            Fetch::Pull { wait, .. } => {
                let (due, last) = (self.asked_at + wait, self.asked_at + wait + GRACE);
                if now < due {
                    Reply::Wait(Some(due))
                } else if prospects.has_more_soon || prospects.is_unserved {
                    wait_until(last, if prospects.is_unserved { no_lease() } else { Reply::Now })
                } else if wait < PROBE_BELOW && probes.finished < self.probe {
                    probes.is_wanted = true;
                    wait_until(last, Reply::Now)
                } else {
                    Reply::Now
                }
            }
        }
    }
}

#[derive(Default)]
pub(super) struct Waiters {
    /// The attached streams and the pulls under way, but for the next.
    node_consumers: BTreeSet<ConsumerId>,
    /// The streams of clients that attach to every core.
    core_consumers: BTreeSet<ConsumerId>,
    /// The pulls under way that want only what this core leads, and until when the last one counts.
    led_pulls: BTreeSet<ConsumerId>,
    led_linger_until: Duration,
    list: Waitlist<Waiter>,
    pub roster: Roster,
    /// As they were when the waiters were last looked at.
    conditions: Conditions,
    probes: Probes,
    /// The session counts as live until then, for the sake of the last pull.
    linger_until: Duration,
    rest_at: Option<Duration>,
}

impl Waiters {
    pub fn is_empty(&self) -> bool {
        self.list.is_empty()
    }

    pub fn has_consumers(&self) -> bool {
        !self.node_consumers.is_empty() || !self.core_consumers.is_empty() || !self.led_pulls.is_empty()
    }

    /// Whether any waits that has room for more.
    pub fn has_taker(&self) -> bool {
        self.list.after(None).is_some()
    }

    pub fn is_live(&self, now: Duration) -> bool {
        self.has_consumers() || now < self.linger_until.max(self.led_linger_until)
    }

    /// Whether it is live only for pulls that want what this core leads.
    pub fn wants_led_only(&self, now: Duration) -> bool {
        self.is_live(now) && !self.wants_whole_node(now) && self.core_consumers.is_empty()
    }

    pub fn wants_whole_node(&self, now: Duration) -> bool {
        !self.node_consumers.is_empty() || now < self.linger_until
    }

    /// When the session stops being live, or rests, if nothing else happens.
    pub fn next_change(&self, now: Duration) -> Option<Duration> {
        [self.linger_until, self.led_linger_until].into_iter().filter(|&until| now < until).chain(self.rest_at).min()
    }

    pub fn add(
        &mut self,
        dispatcher: &mut Dispatcher,
        (consumer, fetch): (ConsumerId, Fetch),
        answer: Answer,
        now: Duration,
    ) {
        let mut order = match fetch {
            Fetch::Attach { pace, .. } => {
                dispatcher.attach(consumer, pace);
                Order::new(consumer, 0, 0)
            }
            Fetch::Next { max_events, max_bytes, .. } | Fetch::Pull { max_events, max_bytes, .. } => {
                Order::new(consumer, max_events.max(1), max_bytes)
            }
        };
        order.takes_blocks = matches!(fetch, Fetch::Next { takes_blocks: true, .. });
        if let Fetch::Pull { puller, .. } = fetch {
            order.puller = puller;
        }
        let consumers = match (fetch, fetch.reach()) {
            (Fetch::Pull { led_only: true, .. }, _) => &mut self.led_pulls,
            (_, Reach::EveryCore) => &mut self.core_consumers,
            _ => &mut self.node_consumers,
        };
        consumers.insert(consumer);
        self.roster.enter(consumer, fetch, now);
        let probe = self.probes.started + 1;
        let waiter = Waiter { fetch, order, asked_at: now, started_at: None, stranded_at: None, probe, answer };
        self.list.add(consumer, waiter, dispatcher.has_lapsed(consumer));
    }

    pub fn remove(&mut self, consumer: ConsumerId, now: Duration) {
        self.node_consumers.remove(&consumer);
        self.core_consumers.remove(&consumer);
        // Also one that was called off because another topic had events: its client is about to ask again.
        if self.led_pulls.remove(&consumer) {
            self.led_linger_until = now + LED_LINGER;
        }
        self.list.remove(consumer);
        self.roster.leave(consumer, now);
        self.rest_at = Some(now + REST_AFTER);
    }

    /// Whether the events that were read ahead should be dropped now.
    pub fn take_rest(&mut self, now: Duration) -> bool {
        let is_waiting = !self.list.is_empty();
        self.rest_at.take_if(|at| is_waiting || *at <= now).is_some() && !is_waiting
    }

    /// Whether to start a [`probe`] now.
    pub fn take_probe(&mut self) -> bool {
        let starts = std::mem::take(&mut self.probes.is_wanted) && self.probes.started == self.probes.finished;
        self.probes.started += u64::from(starts);
        starts
    }

    pub fn fill(&mut self, dispatcher: &mut Dispatcher, may_deliver: bool, now: Now) {
        let mut roused = dispatcher.take_changed();
        roused.extend(self.list.alarmed(now.monotonic));
        for consumer in roused {
            self.list.rouse(consumer, dispatcher.has_lapsed(consumer));
        }
        let (mut last, mut has_asked) = (None, false);
        // One order is always tried, which tells the dispatcher that events are wanted.
        while let Some((place, consumer)) =
            self.list.after(last).filter(|_| may_deliver && (!has_asked || dispatcher.has_supply()))
        {
            last = Some(place);
            let waiter = self.list.get_mut(consumer);
            if !waiter.order.is_full() {
                dispatcher.fill(&mut waiter.order, now);
                has_asked = true;
            }
            if !waiter.order.deliveries.is_empty() {
                waiter.started_at.get_or_insert(now.monotonic);
            }
            if waiter.order.is_full() || waiter.order.is_stalled {
                self.list.park(place);
            }
            self.list.mark(consumer);
        }
    }

    /// Answers those that can be answered, and says when the next of the others runs out of time.
    pub fn answer(
        &mut self,
        sessions: &Sessions,
        (layout, key): (&Layout, SubscriberKey),
        prospects: &Prospects,
        now: Duration,
    ) -> Option<Duration> {
        let conditions = Conditions {
            is_closed: prospects.closed.is_some(),
            stage: sessions.stage.get(),
            has_session: sessions.parts.core.presence.session().is_some(),
            elsewhere: prospects.elsewhere,
        };
        if conditions != self.conditions {
            self.conditions = conditions;
            self.list.mark_all();
        }
        for consumer in self.list.take_marked() {
            let result = match self.list.get_mut(consumer).reply(sessions, prospects, &mut self.probes, now) {
                Reply::Now => Ok(()),
                Reply::Refuse(problem) => Err(problem),
                Reply::Wait(until) => {
                    self.list.set_alarm(consumer, until);
                    if self.list.get_mut(consumer).is_restless(now) {
                        self.list.mark(consumer);
                    }
                    continue;
                }
            };
            let Waiter { fetch, mut order, answer, .. } = self.list.remove(consumer).expect("it was just looked at");
            if let Some(sources) = &layout.sources {
                order.deliveries.name_sources(sources);
            }
            let is_pull = matches!(fetch, Fetch::Pull { .. });
            self.rest_at = Some(now + REST_AFTER);
            if is_pull || result.is_err() {
                self.remove(consumer, now);
            }
            if is_pull && result.is_ok() && fetch.reach() == Reach::OneNode {
                self.linger_until = now + Duration::from_millis(sessions.parts.settings.pull_linger_ms);
            }
            sessions.count(|totals| {
                for range in order.deliveries.runs.iter().map(|run| run.range) {
                    totals.delivered += u64::from(range.count);
                    totals.redelivered += if (range.attempt, range.round) > (1, 0) { range.count.into() } else { 0 };
                }
            });
            sessions.observer.delivered(key.subscription, &order.deliveries.runs);
            // A consumer that is no longer listening is about to leave, which hands these deliveries on.
            let _ = answer.send(result.map(|()| order.deliveries));
        }
        self.list.next_alarm()
    }
}

/// Learns of every publish, seek and replay that has been answered so far, on any node.
pub(super) async fn probe(sessions: Rc<Sessions>, session: SharedSession, logs: Vec<(PartitionId, GroupId)>) {
    let parts = &sessions.parts;
    let ends = logs.into_iter().map(async |(number, log)| {
        if let Ok((_, end)) = parts.partitions.reader.bounds(log).await {
            session.borrow_mut().dispatcher.grown(number, end);
        }
    });
    parts.core.runtime.timeout(PROBE_LIMIT, join(parts.core.control.catch_up(), join_all(ends))).await;
    let mut session = session.borrow_mut();
    session.waiters.probes.finished += 1;
    session.wake.notify();
}
