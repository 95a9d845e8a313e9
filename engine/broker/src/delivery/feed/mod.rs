//! Runs dispatchers against the logs and the metadata.
//!
//! A [`Feed`] is one subscriber on one node: its dispatcher, its consumers there, and its leases. It lives on the
//! subscriber's home core, and only while it has something to do. Requests change it and wake its task, which starts
//! whatever the dispatcher asks for. Each step looks at the metadata first, so nothing goes out in an epoch that this
//! core knows to be over.

mod keeper;
mod leases;
mod reads;
mod survey;
mod waiters;
mod waitlist;
mod writer;

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::time::Duration;

pub(crate) use keeper::{drain, start};
pub(super) use reads::read_letters;
pub(super) use waiters::{Wish, ask, hunger, leave};
use weirline_control::delivery::{self as stored, Config, SubscriberKey};
use weirline_filter::{DEPTH_CEILING, Filter, FilterLimits};
use weirline_record::{CoreId, PartitionId, TopicId};
use weirline_replica::GroupId;
use weirline_runtime::Signal;
pub(super) use writer::settle;

use super::dispatcher::{ConsumerId, Dispatcher, Now, Policy};
use crate::shard::Shard;
use crate::{Code, Problem};

/// How long read events are kept for a consumer that has stopped asking.
const REST_AFTER: Duration = Duration::from_secs(3);

type SharedFeed = Rc<RefCell<Feed>>;

/// A core's feeds, and what they share.
#[derive(Default)]
pub(crate) struct Feeds {
    open: RefCell<BTreeMap<SubscriberKey, SharedFeed>>,
    reads: reads::Reads,
    writer: writer::Writer,
    /// Payload held or on its way, over all feeds.
    pub(crate) memory_bytes: Cell<usize>,
    consumers_made: Cell<u64>,
    stage: Cell<Stage>,
    pub(crate) totals: Cell<Totals>,
}

/// What a core has done since it started, in events.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Totals {
    pub(crate) delivered: u64,
    pub(crate) redelivered: u64,
    pub(crate) acked: u64,
    pub(crate) nacked: u64,
    pub(crate) dead_lettered: u64,
    pub(crate) expired: u64,
    pub(crate) dropped: u64,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Stage {
    #[default]
    Serving,
    /// Nothing new goes out; what is open may still be settled.
    Draining,
    Stopped,
}

impl Feeds {
    /// The number of open deliveries.
    pub(crate) fn in_flight(&self) -> u64 {
        self.open.borrow().values().map(|feed| feed.borrow().dispatcher.in_flight()).sum()
    }

    fn count(&self, change: impl FnOnce(&mut Totals)) {
        let mut totals = self.totals.get();
        change(&mut totals);
        self.totals.set(totals);
    }
}

struct Feed {
    key: SubscriberKey,
    topic: TopicId,
    /// What the dispatcher's policy was made from.
    config: Config,
    filters: String,
    dispatcher: Dispatcher,
    wake: Signal,
    /// After each burial.
    buried: Signal,
    /// Whether the last burial failed, so that a run of failures is logged once.
    burial_failed: bool,
    /// Why it can serve nobody any more.
    closed: Option<Problem>,
    /// The attached streams, and the pulls under way.
    consumers: BTreeSet<ConsumerId>,
    waiters: waitlist::Waitlist<waiters::Waiter>,
    /// As they were when the waiters were last looked at.
    conditions: waiters::Conditions,
    probes: waiters::Probes,
    /// It counts as live until then, for the sake of the last pull.
    linger_until: Duration,
    rest_at: Option<Duration>,
    survey_at: Duration,
    /// Whether its suspects wait for one that another node holds.
    defers: bool,
    leases: leases::Leases,
    confirmations: Vec<writer::Confirmation>,
    /// Whether it is in the writer's queue.
    enlisted: bool,
    /// Its part of [`Feeds::memory_bytes`].
    memory_bytes: usize,
}

impl Shard {
    /// The core of this node that serves a subscriber.
    pub(super) fn home_of(&self, key: SubscriberKey) -> CoreId {
        let ids = [key.subscription.0.to_le_bytes(), key.subscriber.0.to_le_bytes()];
        CoreId((xxhash_rust::xxh3::xxh3_64(ids.as_flattened()) % u64::from(self.settings.cores)) as u16)
    }

    /// An id that no other consumer of this process has.
    pub(super) fn new_consumer(&self) -> ConsumerId {
        self.feeds.consumers_made.update(|made| made + 1);
        ConsumerId(u64::from(self.address.core.0) << 48 | self.feeds.consumers_made.get())
    }

    fn clocks(&self) -> Now {
        Now { monotonic: self.runtime.now(), wall_ms: self.runtime.wall_ms() }
    }

    /// The subscriber's feed, up to date with this core's metadata, and about to take a step.
    fn feed(self: &Rc<Self>, key: SubscriberKey) -> Result<SharedFeed, Problem> {
        let known = self.feeds.open.borrow().get(&key).cloned();
        let feed = match known {
            Some(feed) => feed,
            None => {
                let feed = Rc::new(RefCell::new(Feed::new(self, key)?));
                self.feeds.open.borrow_mut().insert(key, feed.clone());
                self.runtime.spawn(run(self.clone(), feed.clone()));
                feed
            }
        };
        feed.borrow_mut().refresh(self);
        feed.borrow().wake.notify();
        let closed = feed.borrow().closed.clone();
        closed.map_or(Ok(feed), Err)
    }
}

async fn run(shard: Rc<Shard>, feed: SharedFeed) {
    loop {
        let woken = feed.borrow().wake.listen();
        let deadline = feed.borrow_mut().step(&shard, &feed);
        if feed.borrow().is_finished(&shard) {
            break;
        }
        match deadline {
            Some(at) => drop(shard.runtime.timeout(at.saturating_sub(shard.runtime.now()), woken).await),
            None => woken.await,
        }
    }
    let mut feed = feed.borrow_mut();
    shard.feeds.open.borrow_mut().remove(&feed.key);
    shard.feeds.memory_bytes.update(|bytes| bytes - feed.memory_bytes);
    feed.release_all();
}

impl Feed {
    fn new(shard: &Shard, key: SubscriberKey) -> Result<Feed, Problem> {
        let state = shard.state();
        let (subscription, subscriber) = find(&state.delivery, key)?;
        let policy = policy(&subscription.config, &subscriber.filters)?;
        Ok(Feed {
            key,
            topic: subscription.topic,
            config: subscription.config.clone(),
            filters: subscriber.filters.clone(),
            dispatcher: Dispatcher::new(key, subscriber.cursors.len() as u32, policy, shard.runtime.random()),
            wake: Signal::default(),
            buried: Signal::default(),
            burial_failed: false,
            closed: None,
            consumers: BTreeSet::new(),
            waiters: waitlist::Waitlist::default(),
            conditions: waiters::Conditions::default(),
            probes: waiters::Probes::default(),
            linger_until: Duration::ZERO,
            rest_at: None,
            survey_at: Duration::ZERO,
            defers: false,
            leases: leases::Leases::default(),
            confirmations: Vec::new(),
            enlisted: false,
            memory_bytes: 0,
        })
    }

    fn group(&self, partition: PartitionId) -> GroupId {
        GroupId { topic: self.topic, partition }
    }

    /// Does all that can be done now, and says when there will be more without a new input.
    fn step(&mut self, shard: &Rc<Shard>, this: &SharedFeed) -> Option<Duration> {
        let now = shard.clocks();
        self.refresh(shard);
        let survey = self.survey(shard, now);
        self.dispatcher.tick(now);
        self.fill_orders(shard, now);
        let short_of_memory = shard.feeds.memory_bytes.get() > shard.settings.delivery.read_ahead_bytes;
        while !(short_of_memory && self.dispatcher.reading_bytes() > 0)
            && let Some(read) = self.dispatcher.poll_read()
        {
            shard.runtime.spawn(reads::serve(shard.clone(), this.clone(), read));
        }
        let waiters = self.answer_waiters(shard, this, now.monotonic);
        if !self.waiters.is_empty() {
            self.rest_at = None;
        } else if self.rest_at.take_if(|at| short_of_memory || *at <= now.monotonic).is_some() {
            self.dispatcher.rest();
        }
        if let Some(burial) = self.dispatcher.poll_burial() {
            shard.runtime.spawn(writer::bury(shard.clone(), this.clone(), burial));
        }
        if !self.enlisted && (self.dispatcher.needs_write() || !self.confirmations.is_empty()) {
            self.enlisted = true;
            writer::enlist(shard, this);
        }
        let leases = self.tend_leases(shard, this, now.monotonic);
        let memory_bytes = self.dispatcher.buffered_bytes() + self.dispatcher.reading_bytes();
        shard.feeds.memory_bytes.update(|bytes| bytes - self.memory_bytes + memory_bytes);
        self.memory_bytes = memory_bytes;
        [self.dispatcher.deadline(), self.rest_at, waiters, leases, survey].into_iter().flatten().min()
    }

    /// It stays while events wait for a retry, since it knows whose turn is next.
    fn is_finished(&self, shard: &Shard) -> bool {
        let idle = !self.is_live(shard.runtime.now()) && self.dispatcher.is_quiet() && self.leases.is_absent();
        self.closed.is_some() || (idle && self.confirmations.is_empty() && self.dispatcher.unsettled().next().is_none())
    }

    fn is_live(&self, now: Duration) -> bool {
        !self.consumers.is_empty() || now < self.linger_until
    }

    /// Takes in what has changed in the metadata.
    fn refresh(&mut self, shard: &Shard) {
        if self.closed.is_none()
            && let Err(problem) = self.try_refresh(shard)
        {
            self.closed = Some(problem);
            self.release_all();
        }
    }

    fn try_refresh(&mut self, shard: &Shard) -> Result<(), Problem> {
        if shard.feeds.stage.get() == Stage::Stopped {
            return Err(shutting_down());
        }
        let session = shard.session();
        let state = shard.state();
        let (subscription, subscriber) = find(&state.delivery, self.key)?;
        self.dispatcher.set_record(subscriber);
        if self.leases.is_current(subscriber, session) {
            return Ok(());
        }
        if subscription.config != self.config || subscriber.filters != self.filters {
            self.dispatcher.set_policy(policy(&subscription.config, &subscriber.filters)?);
            (self.config, self.filters) = (subscription.config.clone(), subscriber.filters.clone());
        }
        self.follow_leases(shard, subscriber, session);
        Ok(())
    }

    fn release_all(&mut self) {
        for partition in self.dispatcher.held().collect::<Vec<_>>() {
            self.dispatcher.release(partition);
        }
    }
}

fn find(state: &stored::State, key: SubscriberKey) -> Result<(&stored::Subscription, &stored::Subscriber), Problem> {
    let deleted = |what: &str| Problem::new(Code::NotFound, format!("the {what} has been deleted"));
    let subscription = state.subscription(key.subscription).ok_or_else(|| deleted("subscription"))?;
    Ok((subscription, subscription.subscribers.get(&key.subscriber).ok_or_else(|| deleted("subscriber"))?))
}

/// The filters were accepted under the limits of the node that took them, so this node's do not apply.
fn policy(config: &Config, subscriber_filters: &str) -> Result<Policy, Problem> {
    let compile = |filters: &str| {
        Filter::compile(filters, &FilterLimits { bytes: filters.len(), depth: DEPTH_CEILING })
            .map_err(|error| Problem::unavailable(format!("this node cannot run the stored filters: {error}")))
    };
    Ok(Policy::new(config, [compile(&config.filters)?, compile(subscriber_filters)?]))
}

fn shutting_down() -> Problem {
    Problem::unavailable("this node is shutting down")
}

fn out_of_touch() -> Problem {
    Problem::unavailable("this node has lost touch with the metadata leader, so its leases have run out")
}
