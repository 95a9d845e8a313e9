//! The consumers that wait at a feed. They are served in the order that they asked, so they take turns.

use std::future::Future;
use std::rc::Rc;
use std::time::Duration;

use futures_channel::oneshot;
use futures_util::future::{join, join_all};
use weirline_control::delivery::SubscriberKey;
use weirline_record::NodeId;

use super::{Feed, REST_AFTER, SharedFeed, Stage, out_of_touch, shutting_down};
use crate::Problem;
use crate::delivery::Deliveries;
use crate::delivery::dispatcher::{ConsumerId, Now, Order, Pace, Puller};
use crate::shard::Shard;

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

/// What a consumer asks of a feed.
#[derive(Clone, Copy)]
pub enum Wish {
    /// To be attached, with no events yet.
    Attach {
        every_leader: bool,
        pace: Pace,
    },
    /// An attached consumer's next events.
    Next {
        every_leader: bool,
        max_events: u32,
        max_bytes: usize,
    },
    Pull {
        max_events: u32,
        max_bytes: usize,
        wait: Duration,
        puller: Puller,
    },
}

pub(super) struct Waiter {
    wish: Wish,
    order: Order,
    asked_at: Duration,
    /// When its order got its first delivery.
    started_at: Option<Duration>,
    /// Since when the node has had no session, as far as this waiter has seen.
    stranded_at: Option<Duration>,
    /// The first probe that starts after it asked.
    probe: u64,
    answer: oneshot::Sender<Result<Deliveries, Problem>>,
}

impl Waiter {
    /// Whether its reply depends on reads, probes or leases that are under way, so that each step must look at it.
    fn is_restless(&self, now: Duration) -> bool {
        match self.wish {
            Wish::Attach { .. } => true,
            Wish::Next { .. } => false,
            Wish::Pull { wait, .. } => self.started_at.is_some() || now >= self.asked_at + wait,
        }
    }
}

#[derive(Default)]
pub(super) struct Probes {
    started: u64,
    finished: u64,
}

/// What the replies to all waiters depend on.
#[derive(Default, PartialEq, Eq)]
pub(super) struct Conditions {
    is_closed: bool,
    stage: Stage,
    has_session: bool,
    elsewhere: Option<NodeId>,
}

enum Reply {
    Now,
    Refuse(Problem),
    /// Not before an input, or this time.
    Wait(Option<Duration>),
}

/// Makes `consumer` wait at the subscriber's feed, from this call on. The caller must [`leave`] in the end, unless it
/// is a pull and has been answered.
pub fn ask(
    shard: &Rc<Shard>,
    key: SubscriberKey,
    consumer: ConsumerId,
    wish: Wish,
) -> impl Future<Output = Result<Deliveries, Problem>> + use<> {
    let (answer, answered) = oneshot::channel();
    let queued = shard.feed(key).map(|feed| {
        let mut feed = feed.borrow_mut();
        let mut order = match wish {
            Wish::Attach { pace, .. } => {
                feed.dispatcher.attach(consumer, pace);
                Order::new(consumer, 0, 0)
            }
            Wish::Next { max_events, max_bytes, .. } | Wish::Pull { max_events, max_bytes, .. } => {
                Order::new(consumer, max_events.max(1), max_bytes)
            }
        };
        if let Wish::Pull { puller, .. } = wish {
            order.puller = puller;
        }
        let (asked_at, probe) = (shard.runtime.now(), feed.probes.started + 1);
        feed.consumers.insert(consumer);
        let waiter = Waiter { wish, order, asked_at, started_at: None, stranded_at: None, probe, answer };
        let has_lapsed = feed.dispatcher.has_lapsed(consumer);
        feed.waiters.add(consumer, waiter, has_lapsed);
    });
    async move {
        queued?;
        answered.await.unwrap_or_else(|_| Err(shutting_down()))
    }
}

/// Widens the window of a stream that has taken up all that it was sent.
pub fn hunger(shard: &Shard, key: SubscriberKey, consumer: ConsumerId) {
    if let Some(mut feed) = shard.feeds.open.borrow().get(&key).map(|feed| feed.borrow_mut()) {
        feed.dispatcher.hunger(consumer);
        feed.wake.notify();
    }
}

/// Detaches `consumer`, and hands its open deliveries on. If it was `dismissed`, nothing is held against them.
pub fn leave(shard: &Shard, key: SubscriberKey, consumer: ConsumerId, dismissed: bool) {
    let Some(feed) = shard.feeds.open.borrow().get(&key).cloned() else { return };
    let (mut feed, now) = (feed.borrow_mut(), shard.clocks());
    feed.consumers.remove(&consumer);
    feed.waiters.remove(consumer);
    feed.rest_at = Some(now.monotonic + REST_AFTER);
    feed.refresh(shard);
    feed.survey_at = Duration::ZERO;
    feed.survey(shard, now);
    feed.dispatcher.disconnect(consumer, dismissed || shard.feeds.stage.get() != Stage::Serving, now);
    // The next consumer must find these suspects in their turn.
    feed.survey_at = Duration::ZERO;
    feed.wake.notify();
}

impl Feed {
    pub(super) fn fill_orders(&mut self, shard: &Shard, now: Now) {
        let mut roused = self.dispatcher.take_changed();
        roused.extend(self.waiters.alarmed(now.monotonic));
        for consumer in roused {
            self.waiters.rouse(consumer, self.dispatcher.has_lapsed(consumer));
        }
        if shard.session().is_none() || shard.feeds.stage.get() != Stage::Serving {
            return;
        }
        let (mut last, mut has_asked) = (None, false);
        // One order is always tried, which tells the dispatcher that events are wanted.
        while let Some((place, consumer)) =
            self.waiters.after(last).filter(|_| !has_asked || self.dispatcher.has_supply())
        {
            last = Some(place);
            let waiter = self.waiters.get_mut(consumer);
            if !waiter.order.is_full() {
                self.dispatcher.fill(&mut waiter.order, now);
                has_asked = true;
            }
            if !waiter.order.deliveries.is_empty() {
                waiter.started_at.get_or_insert(now.monotonic);
            }
            if waiter.order.is_full() || waiter.order.is_stalled {
                self.waiters.park(place);
            }
            self.waiters.mark(consumer);
        }
    }

    /// Answers those that can be answered, and says when the next of the others runs out of time.
    pub(super) fn answer_waiters(&mut self, shard: &Rc<Shard>, this: &SharedFeed, now: Duration) -> Option<Duration> {
        let conditions = Conditions {
            is_closed: self.closed.is_some(),
            stage: shard.feeds.stage.get(),
            has_session: shard.session().is_some(),
            elsewhere: self.leases.elsewhere,
        };
        if conditions != self.conditions {
            self.conditions = conditions;
            self.waiters.mark_all();
        }
        // A reply needs the rest of the feed too.
        let mut waiters = std::mem::take(&mut self.waiters);
        for consumer in waiters.take_marked() {
            let result = match self.reply(shard, this, waiters.get_mut(consumer), now) {
                Reply::Now => Ok(()),
                Reply::Refuse(problem) => Err(problem),
                Reply::Wait(until) => {
                    waiters.set_alarm(consumer, until);
                    if waiters.get_mut(consumer).is_restless(now) {
                        waiters.mark(consumer);
                    }
                    continue;
                }
            };
            self.answer(shard, waiters.remove(consumer).expect("it was just looked at"), result, now);
        }
        self.waiters = waiters;
        self.waiters.next_alarm()
    }

    fn reply(&mut self, shard: &Rc<Shard>, this: &SharedFeed, waiter: &mut Waiter, now: Duration) -> Reply {
        let wait_until = |at: Duration, then: Reply| if now < at { Reply::Wait(Some(at)) } else { then };
        if let Some(problem) = &self.closed {
            return Reply::Refuse(problem.clone());
        }
        let more_soon = self.leases.claimable || self.dispatcher.reading_bytes() > 0;
        if let Some(started_at) = waiter.started_at {
            let gathers = matches!(waiter.wish, Wish::Pull { .. }) && more_soon && !waiter.order.is_full();
            return if gathers { wait_until(started_at + GATHER_LIMIT, Reply::Now) } else { Reply::Now };
        }
        if shard.feeds.stage.get() != Stage::Serving {
            // A stream stays until the drain is over, to carry the acks of what it has open.
            let stays = matches!(waiter.wish, Wish::Next { .. });
            return if stays { Reply::Wait(None) } else { Reply::Refuse(shutting_down()) };
        }
        if shard.session().is_none() {
            let stranded_at = *waiter.stranded_at.get_or_insert(now);
            return wait_until(stranded_at + SESSION_PATIENCE, Reply::Refuse(out_of_touch()));
        }
        waiter.stranded_at = None;
        let shares =
            matches!(waiter.wish, Wish::Attach { every_leader: true, .. } | Wish::Next { every_leader: true, .. });
        if let Some(holder) = self.leases.elsewhere.filter(|_| !shares || self.config.mode.is_sticky()) {
            return Reply::Refuse(shard.redirect_to_holder(holder));
        }
        let unclaimed = self.leases.claimable && self.dispatcher.held().next().is_none();
        let no_lease = || Reply::Refuse(Problem::unavailable("the lease could not be taken in time"));
        match waiter.wish {
            Wish::Attach { .. } if unclaimed => {
                wait_until(waiter.asked_at + shard.settings.timing.request_timeout(), no_lease())
            }
            Wish::Attach { .. } => Reply::Now,
            Wish::Next { .. } => Reply::Wait(waiter.order.retry_at.filter(|&at| now < at)),
            Wish::Pull { wait, .. } => {
                let (due, last) = (waiter.asked_at + wait, waiter.asked_at + wait + GRACE);
                if now < due {
                    Reply::Wait(Some(due))
                } else if more_soon {
                    wait_until(last, if unclaimed { no_lease() } else { Reply::Now })
                } else if wait < PROBE_BELOW && self.probes.finished < waiter.probe {
                    self.start_probe(shard, this);
                    wait_until(last, Reply::Now)
                } else {
                    Reply::Now
                }
            }
        }
    }

    fn answer(&mut self, shard: &Shard, waiter: Waiter, result: Result<(), Problem>, now: Duration) {
        let is_pull = matches!(waiter.wish, Wish::Pull { .. });
        if is_pull || result.is_err() {
            self.consumers.remove(&waiter.order.consumer);
        }
        if is_pull && result.is_ok() {
            self.linger_until = now + Duration::from_millis(shard.settings.delivery.pull_linger_ms);
        }
        self.rest_at = Some(now + REST_AFTER);
        shard.feeds.count(|totals| {
            for run in &waiter.order.deliveries.runs {
                totals.delivered += u64::from(run.range.count);
                totals.redelivered +=
                    if (run.range.attempt, run.range.round) > (1, 0) { run.range.count.into() } else { 0 };
            }
        });
        shard.observe_deliveries(self.topic, self.key.subscription, &waiter.order.deliveries.runs);
        // A consumer that is no longer listening is about to leave, which hands these deliveries on.
        let _ = waiter.answer.send(result.map(|()| waiter.order.deliveries));
    }

    /// Learns of every publish, seek and replay that has been answered so far, on any node.
    fn start_probe(&mut self, shard: &Rc<Shard>, this: &SharedFeed) {
        if self.probes.started > self.probes.finished {
            return;
        }
        self.probes.started += 1;
        let groups: Vec<_> = self.dispatcher.held().map(|partition| self.group(partition)).collect();
        let (shard, feed) = (shard.clone(), this.clone());
        shard.runtime.clone().spawn(async move {
            let ends = groups.into_iter().map(async |group| {
                if let Ok((_, end)) = shard.bounds(group).await {
                    feed.borrow_mut().dispatcher.grown(group.partition, end);
                }
            });
            shard.runtime.timeout(PROBE_LIMIT, join(shard.catch_up(), join_all(ends))).await;
            let mut feed = feed.borrow_mut();
            feed.probes.finished += 1;
            feed.wake.notify();
        });
    }
}
