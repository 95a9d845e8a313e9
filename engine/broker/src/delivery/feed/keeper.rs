//! The life of a core's feeds: starting, following the metadata, removing idle subscribers, and stopping.

use std::rc::Rc;
use std::time::Duration;

use weirline_control::delivery::{Command, Cursor, Lane, Lease, Outcome, Subscriber, SubscriberKey};

use super::Stage;
use crate::shard::{FIRST_CORE, Shard};

const RETRY_DELAY: Duration = Duration::from_millis(100);
const ROUND: Duration = Duration::from_secs(1);
/// Idle time is added up eight times within the shortest limit, and at least this often.
const LONGEST_SWEEP_PERIOD: Duration = Duration::from_secs(600);
/// How long a node that is leaving waits for its open deliveries.
const DRAIN_LIMIT: Duration = Duration::from_millis(1_500);
const DRAIN_POLL: Duration = Duration::from_millis(10);

/// Takes this node's leases back, at a new epoch, and starts every core's upkeep. Called on the first core.
pub(crate) async fn start(shard: &Rc<Shard>) {
    let node = shard.address.node;
    let lapsed = |subscriber: &Subscriber| subscriber.cursors.iter().any(|cursor| cursor.lapsed == Some(node));
    while !subscribers_where(shard, |_, subscriber| lapsed(subscriber)).is_empty() {
        if let Some(session) = shard.session()
            && let Ok(Outcome::Done) = shard.propose_delivery(Command::Resume(Lease { node, session })).await
        {
            break;
        }
        shard.runtime.sleep(RETRY_DELAY).await;
    }
    // Each core is sent this after the entries that this one has applied, so it sees the leases.
    shard
        .on_all_cores(|shard| async move {
            open_feeds(&shard, |subscriber| subscriber.cursors.iter().any(|cursor| awaits_burial(&shard, cursor)));
            shard.runtime.spawn(follow_metadata(shard.clone()));
            shard.runtime.spawn(make_rounds(shard.clone()));
        })
        .await;
}

/// Stops this core's deliveries, and waits a while for those that are open to be settled and written. The rest go out
/// again from the next holder, with no attempt counted.
pub(crate) async fn drain(shard: &Rc<Shard>) {
    let feeds = &shard.feeds;
    let enter = |stage| {
        feeds.stage.set(stage);
        feeds.open.borrow().values().for_each(|feed| feed.borrow().wake.notify());
    };
    let unfinished = || {
        feeds.writer.running.get()
            || feeds.open.borrow().values().map(|feed| feed.borrow()).any(|feed| {
                feed.dispatcher.needs_write() || (!feed.consumers.is_empty() && !feed.dispatcher.is_quiet())
            })
    };
    enter(Stage::Draining);
    let give_up_at = shard.runtime.now() + DRAIN_LIMIT;
    while unfinished() && shard.runtime.now() < give_up_at {
        shard.runtime.sleep(DRAIN_POLL).await;
    }
    enter(Stage::Stopped);
}

fn awaits_burial(shard: &Shard, cursor: &Cursor) -> bool {
    let mut failures = [Lane::Log, Lane::Replay].into_iter().flat_map(|lane| cursor.progress(lane).failures.iter());
    cursor.lease.is_some_and(|lease| lease.node == shard.address.node)
        && failures.any(|(_, failure)| failure.reason.is_some())
}

fn subscribers_where(shard: &Shard, wanted: impl Fn(SubscriberKey, &Subscriber) -> bool) -> Vec<SubscriberKey> {
    let state = shard.state();
    let all = state.delivery.subscriptions().flat_map(|subscription| {
        let key = |subscriber| SubscriberKey { subscription: subscription.id, subscriber };
        subscription.subscribers.iter().map(move |(&id, subscriber)| (key(id), subscriber))
    });
    all.filter(|&(key, subscriber)| wanted(key, subscriber)).map(|(key, _)| key).collect()
}

fn open_feeds(shard: &Rc<Shard>, wanted: impl Fn(&Subscriber) -> bool) {
    let closed = |key| shard.home_of(key) == shard.address.core && !shard.feeds.open.borrow().contains_key(&key);
    for key in subscribers_where(shard, |key, subscriber| wanted(subscriber) && closed(key)) {
        if let Err(problem) = shard.feed(key) {
            tracing::warn!("subscription {} cannot be served: {problem}", key.subscription);
        }
    }
}

/// Wakes each feed whose subscriber has changed.
async fn follow_metadata(shard: Rc<Shard>) {
    while shard.feeds.stage.get() != Stage::Stopped {
        let seen = shard.state().delivery.revision();
        for feed in shard.feeds.open.borrow().values().map(|feed| feed.borrow()) {
            if shard.state().delivery.subscriber(feed.key).is_none_or(|now| Some(now.revision) != feed.leases.revision)
            {
                feed.wake.notify();
            }
        }
        shard.core.view.applied.until(|| shard.state().delivery.revision() != seen).await;
    }
}

async fn make_rounds(shard: Rc<Shard>) {
    let (mut seen, mut sweeper) = (0, Sweeper::default());
    while shard.feeds.stage.get() == Stage::Serving {
        let revision = shard.state().delivery.revision();
        if std::mem::replace(&mut seen, revision) != revision {
            // A session whose proposal committed after its feed had given up would keep other nodes out for ever.
            open_feeds(&shard, |subscriber| subscriber.sessions.contains_key(&shard.address.node));
            sweeper.period = sweep_period(&shard);
        }
        // A consumer whose window is full of dropped events asks for nothing that would make its feed look.
        for feed in shard.feeds.open.borrow().values().map(|feed| feed.borrow()) {
            if !feed.waiters.is_empty() && feed.dispatcher.unsettled().next().is_some() {
                feed.wake.notify();
            }
        }
        if shard.address.core == FIRST_CORE {
            sweeper.sweep(&shard).await;
        }
        shard.runtime.sleep(ROUND).await;
    }
}

/// `None` while no subscriber is idle.
fn sweep_period(shard: &Shard) -> Option<Duration> {
    let is_idle = |subscriber: &Subscriber| subscriber.name.is_some() && subscriber.sessions.is_empty();
    let state = shard.state();
    let with_idle =
        state.delivery.subscriptions().filter(|subscription| subscription.subscribers.values().any(is_idle));
    let shortest_ms = with_idle.map(|subscription| subscription.config.subscriber_idle_ms).min()?;
    Some(Duration::from_millis(shortest_ms / 8).min(LONGEST_SWEEP_PERIOD))
}

#[derive(Default)]
struct Sweeper {
    period: Option<Duration>,
    /// A number of sweeps, and a time at which no later one had been applied.
    since: Option<(u64, Duration)>,
}

impl Sweeper {
    /// The node with the lowest id sweeps. Two that both think so do no harm, since a sweep names the one before it.
    async fn sweep(&mut self, shard: &Rc<Shard>) {
        let first = shard.state().live_nodes().first().copied();
        let Some(period) = self.period.filter(|_| first == Some(shard.address.node) && shard.session().is_some())
        else {
            self.since = None;
            return;
        };
        let (sweep, now) = (shard.state().delivery.sweeps(), shard.runtime.now());
        match self.since {
            Some((known, since)) if known == sweep && now < since + period => {}
            Some((known, since)) if known == sweep => {
                let elapsed_ms = (now - since).as_millis() as u64;
                let swept = shard.propose_delivery(Command::Sweep { sweep, elapsed_ms, sparing: true }).await;
                self.since = swept.ok().map(|_| (sweep + 1, shard.runtime.now()));
            }
            _ => self.since = Some((sweep, now)),
        }
    }
}
