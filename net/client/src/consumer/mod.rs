//! The consumer: a stream of deliveries, and the calls that settle them.

mod delivery;
mod gather;
mod link;
mod settle;
mod state;
mod supervisor;
#[cfg(test)]
mod tests;

use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use futures_util::Stream;
use tokio::sync::Notify;
use weirline_record::{BLOCK_EVENTS, Batch, SharedEvents};
use weirline_wire::{Attach, DeliveryRange, Gap, Reach, Reads, Settlement, TopicPartition};

use self::delivery::LinkId;
pub use self::delivery::{Delivery, DeliveryId};
pub use self::settle::{Confirmation, Flushed};
use self::state::State;
use crate::cluster::Cluster;
use crate::once::Once;
use crate::{Error, lock};

/// Who a [`Consumer`] is, and how far it reads ahead.
#[derive(Clone, Debug)]
pub struct ConsumerOptions {
    /// Needed by `broadcast` and `multicast`. A new name is created by its first use.
    pub subscriber: Option<String>,
    /// The stream ends after this many deliveries, and the server is never asked for more.
    pub max_events: Option<u64>,
    /// The most deliveries from each connection that wait for the application. Within it, the node sends what the
    /// application gets through in a few seconds. Below the default, there is one connection to a node.
    pub prefetch_events: u32,
    /// The same in bytes, which one event may overstep.
    pub prefetch_bytes: u32,
    /// If false, deliveries are asked for only while the application waits for one. With `prefetch_events` of 1, long
    /// jobs then go to whichever consumer is free.
    pub read_ahead: bool,
    /// How long a settlement is retried.
    pub settle_deadline: Duration,
    /// The stream fails once no node has been attached for this long. `None` tries for ever.
    pub reconnect_timeout: Option<Duration>,
}

impl Default for ConsumerOptions {
    fn default() -> Self {
        ConsumerOptions {
            subscriber: None,
            max_events: None,
            prefetch_events: 1024,
            prefetch_bytes: 8 * 1024 * 1024,
            read_ahead: true,
            settle_deadline: Duration::from_secs(30),
            reconnect_timeout: None,
        }
    }
}

impl ConsumerOptions {
    /// Each connection has the prefetch limits to itself, so whoever lowers them gets one connection to a node.
    fn reach(&self) -> Reach {
        let default = ConsumerOptions::default();
        let is_roomy = self.prefetch_events >= default.prefetch_events && self.prefetch_bytes >= default.prefetch_bytes;
        match self.max_events {
            Some(_) => Reach::OneNode,
            None if self.read_ahead && is_roomy => Reach::EveryCore,
            None => Reach::EveryNode,
        }
    }

    /// Credit is topped up once half of it is used, so a roomy consumer never leaves a node with a small rest for long.
    fn reads(&self) -> Reads {
        let least_credit = if self.reach() == Reach::EveryCore { BLOCK_EVENTS } else { 1 };
        Reads { batch_version: Batch::VERSION, least_credit }
    }
}

struct Shared {
    cluster: Arc<Cluster>,
    attach: Attach,
    state: Mutex<State>,
    supervisor: Notify,
    /// The first attach: whether the subscription is `load_balance`, or why there will be none.
    ready: Once<Result<bool, Error>>,
    stopped: Once<()>,
    /// The last transient error, for a timeout to name.
    obstacle: Mutex<String>,
}

impl Shared {
    fn attached(&self, id: LinkId, is_shared: bool) {
        if let Some(link) = lock(&self.state).links.get_mut(&id) {
            link.attached = true;
        }
        self.ready.resolve(Ok(is_shared));
        self.supervisor.notify_one();
    }

    fn fans_out(&self) -> bool {
        self.attach.reach != Reach::OneNode && self.ready.get() == Some(&Ok(true))
    }

    fn end(&self) {
        lock(&self.state).end(Error::Closed);
        self.supervisor.notify_one();
    }
}

/// Settles a consumer's deliveries, from any task. Each call is queued at once and sent with its neighbours; its
/// [`Confirmation`] may be awaited or dropped.
#[derive(Clone)]
pub struct Acker(Arc<Shared>);

impl Acker {
    /// The event has been handled.
    pub fn ack(&self, id: DeliveryId) -> Confirmation {
        self.settle(id, Settlement::Ack)
    }

    /// The attempt failed. The event comes again after `delay`, or else after the subscription's backoff. If this
    /// was the last attempt, it becomes a dead letter with this `reason`.
    pub fn nack(&self, id: DeliveryId, delay: Option<Duration>, reason: Option<&str>) -> Confirmation {
        self.settle(id, Settlement::Nack { delay_ms: delay.map(milliseconds), reason: reason.map(str::to_owned) })
    }

    /// Starts the delivery's ack timeout again.
    pub fn extend(&self, id: DeliveryId) -> Confirmation {
        self.settle(id, Settlement::Extend)
    }

    /// Hands the delivery back with no attempt counted. The event comes again after `delay`, or at once.
    pub fn release(&self, id: DeliveryId, delay: Option<Duration>) -> Confirmation {
        self.settle(id, Settlement::Release { delay_ms: delay.map(milliseconds) })
    }

    fn settle(&self, id: DeliveryId, settlement: Settlement) -> Confirmation {
        let mut state = lock(&self.0.state);
        if let Some(why) = &state.ended {
            return Confirmation::failed(why.clone());
        }
        if matches!(settlement, Settlement::Ack | Settlement::Nack { .. }) {
            state.vouch(Instant::now);
        }
        state.settle(id, settlement)
    }

    /// Waits until every settlement so far is durable. Fails with the first failure since the last flush, or with
    /// what ended the consumer, so confirmations need not be kept.
    pub async fn flush(&self) -> Result<Flushed, Error> {
        let outcomes = lock(&self.0.state).settlements.outcomes();
        outcomes.iter().for_each(|outcome| outcome.hurry());
        let mut failure = None;
        for outcome in outcomes {
            failure = failure.or(outcome.result.wait().await.as_ref().err().cloned());
        }
        let mut state = lock(&self.0.state);
        let flushed = state.settlements.take_summary()?;
        failure.or(state.ended.clone().filter(|why| *why != Error::Closed)).map_or(Ok(flushed), Err)
    }
}

fn milliseconds(delay: Duration) -> u64 {
    u64::try_from(delay.as_millis()).unwrap_or(u64::MAX)
}

/// A stream of deliveries from one subscription. It dereferences to an [`Acker`].
///
/// The stream rides out restarts and failovers; an error is final. Dropping the consumer sends the settlements
/// already made, for as long as the runtime lives, and hands its other deliveries on.
pub struct Consumer {
    acker: Acker,
    /// The rest of the run being read, and its range.
    current: Option<(DeliveryId, SharedEvents)>,
    /// Of that run.
    source: Option<Arc<TopicPartition>>,
    finished: bool,
}

impl Consumer {
    pub(crate) async fn start(
        cluster: Arc<Cluster>,
        topic: &str,
        subscription: &str,
        options: ConsumerOptions,
    ) -> Result<Consumer, Error> {
        if options.prefetch_events == 0 || options.prefetch_bytes == 0 {
            return Err(Error::Options("a consumer's prefetch limits must be at least 1".to_owned()));
        }
        let attach = Attach {
            topic: topic.to_owned(),
            subscription: subscription.to_owned(),
            subscriber: options.subscriber.clone(),
            reach: options.reach(),
            reads: options.reads(),
        };
        let shared = Arc::new(Shared {
            cluster,
            attach,
            state: Mutex::new(State::new(options)),
            supervisor: Notify::new(),
            ready: Once::default(),
            stopped: Once::default(),
            obstacle: Mutex::new("no server has answered over QUIC (UDP)".to_owned()),
        });
        let consumer = Consumer { acker: Acker(shared.clone()), current: None, source: None, finished: false };
        supervisor::spawn(shared.clone());
        match tokio::time::timeout(shared.cluster.patience, shared.ready.wait()).await {
            Ok(ready) => ready.clone().map(|_| consumer),
            Err(_) => Err(Error::Timeout(lock(&shared.obstacle).clone())),
        }
    }

    /// A handle that other tasks can settle with.
    pub fn acker(&self) -> Acker {
        self.acker.clone()
    }

    /// Starts the ack timeout again for each delivery that waits for the application.
    pub fn extend_prefetched(&self) {
        let waiting = lock(&self.acker.0.state).prefetched();
        self.unread().into_iter().chain(waiting).for_each(|id| drop(self.extend(id)));
    }

    /// The rest of the run that is being read.
    fn unread(&self) -> Option<DeliveryId> {
        self.current.as_ref().map(|(id, _)| *id).filter(|id| id.range.count > 0)
    }

    /// Whether any node is attached now.
    pub fn is_connected(&self) -> bool {
        lock(&self.acker.0.state).links.values().any(|link| link.attached)
    }

    /// The events that retention has dropped unsettled, since the last call. Only a `drop_oldest` topic has any.
    pub fn take_gaps(&self) -> Vec<Gap> {
        self.take_gaps_by_topic().into_iter().map(|(_, gap)| gap).collect()
    }

    /// The same, each with its topic if the subscription is over many.
    pub fn take_gaps_by_topic(&self) -> Vec<(Option<String>, Gap)> {
        std::mem::take(&mut lock(&self.acker.0.state).gaps)
    }

    /// Flushes, and then hands the unsettled deliveries on. Those that the application has taken become suspects, as
    /// after a crash, unless it has released them.
    pub async fn close(mut self) -> Result<Flushed, Error> {
        self.end();
        let shared = &self.acker.0;
        let flushed = self.acker.flush().await;
        shared.supervisor.notify_one();
        shared.stopped.wait().await;
        flushed
    }

    fn end(&mut self) {
        let unread = self.unread();
        self.current = None;
        lock(&self.acker.0.state).release_unread(unread);
        self.acker.0.end();
    }
}

impl std::ops::Deref for Consumer {
    type Target = Acker;

    fn deref(&self) -> &Acker {
        &self.acker
    }
}

impl Drop for Consumer {
    fn drop(&mut self) {
        self.end();
    }
}

impl Stream for Consumer {
    type Item = Result<Delivery, Error>;

    fn poll_next(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let this = self.get_mut();
        while !this.finished {
            if let Some((rest, events)) = &mut this.current {
                if let Some(event) = events.next() {
                    let id = DeliveryId { range: DeliveryRange { count: 1, ..rest.range }, ..*rest };
                    rest.range.offset.0 += 1;
                    rest.range.count = rest.range.count.saturating_sub(1);
                    return Poll::Ready(Some(Ok(Delivery { id, event, source: this.source.clone() })));
                }
                this.current = None;
            }
            let mut state = lock(&this.acker.0.state);
            if state.is_spent() {
                break;
            }
            if let Some(why) = &state.ended {
                this.finished = true;
                return Poll::Ready(Some(Err(why.clone())));
            }
            let Some((run, credit_due)) = state.take() else {
                state.starve();
                if state.reader.replace(context.waker().clone()).is_none() && !state.options.read_ahead {
                    state.wake_links();
                }
                return Poll::Pending;
            };
            let id = DeliveryId { link: run.link, range: run.range };
            drop(state);
            this.source = run.source;
            match run.events.open() {
                Ok(events) => this.current = Some((id, events.into_shared())),
                Err(cause) => lock(&this.acker.0.state).refuse(id, cause),
            }
            if credit_due {
                // The application may share its thread with the task that sends the credit and the acks.
                context.waker().wake_by_ref();
                return Poll::Pending;
            }
        }
        Poll::Ready(None)
    }
}
