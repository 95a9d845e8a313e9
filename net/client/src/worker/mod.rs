//! A worker: a consumer that runs a handler for each delivery, and settles the delivery by what the handler returns.

pub(crate) mod cause;
mod keys;

use std::collections::HashMap;
use std::fmt::Display;
use std::panic::AssertUnwindSafe;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures_util::{FutureExt, StreamExt};
use tokio::task::JoinSet;
use tokio::time::{Interval, MissedTickBehavior};

use self::keys::KeyQueues;
use crate::cluster::Cluster;
use crate::{Acker, Consumer, ConsumerOptions, Delivery, DeliveryId, Error};

/// A delivery is first extended after one to two of these, so any ack timeout from a second up is safe.
const EXTEND_PERIOD: Duration = Duration::from_millis(250);
/// How many deliveries may wait behind their keys, for each handler that may run.
const WAITING_PER_HANDLER: usize = 8;
const MOST_CONCURRENCY: u32 = 65_536;

/// How much a [`Worker`] takes on.
#[derive(Clone, Debug)]
pub struct WorkerOptions {
    /// The most handlers that run at once.
    pub concurrency: u32,
    /// Needed by `broadcast` and `multicast`.
    pub subscriber: Option<String>,
    /// How long a worker that stops waits for the handlers that are running.
    pub grace: Duration,
}

impl Default for WorkerOptions {
    fn default() -> WorkerOptions {
        WorkerOptions { concurrency: 16, subscriber: None, grace: Duration::from_secs(30) }
    }
}

/// Handles the events of one subscription. Any number of workers may share it.
pub struct Worker {
    consumer: Consumer,
    options: WorkerOptions,
    running: JoinSet<(Delivery, Result<(), String>)>,
    queues: KeyQueues<Delivery>,
    /// The deliveries that run or wait, and whether each was there at the last tick.
    open: HashMap<DeliveryId, bool>,
    ticks: Interval,
}

impl Worker {
    pub(crate) async fn start(
        cluster: Arc<Cluster>,
        topic: &str,
        subscription: &str,
        options: WorkerOptions,
    ) -> Result<Worker, Error> {
        if !(1..=MOST_CONCURRENCY).contains(&options.concurrency) {
            return Err(Error::Options(format!("a worker's concurrency must be from 1 to {MOST_CONCURRENCY}")));
        }
        // What waits here cannot go to a worker that is free.
        let sparing = ConsumerOptions {
            subscriber: options.subscriber.clone(),
            prefetch_events: options.concurrency,
            read_ahead: false,
            ..ConsumerOptions::default()
        };
        let consumer = Consumer::start(cluster, topic, subscription, sparing).await?;
        let mut ticks = tokio::time::interval(EXTEND_PERIOD);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let (running, queues, open) = (JoinSet::new(), KeyQueues::default(), HashMap::new());
        Ok(Worker { consumer, options, running, queues, open, ticks })
    }

    /// Calls `handler` for each delivery, in a task of its own, until `stop` ends or the subscription fails for good.
    ///
    /// `Ok` acks the delivery. An error or a panic nacks it, with its text as the reason. Deliveries with one
    /// `partitionkey` are handled one after another. At the end the running handlers finish, their acks are made
    /// durable, and the other deliveries are handed back with no attempt counted.
    pub async fn run<H, F, E>(mut self, stop: impl Future, handler: H) -> Result<(), Error>
    where
        H: Fn(Delivery) -> F + Send + Sync + 'static,
        F: Future<Output = Result<(), E>> + Send + 'static,
        E: Display + 'static,
    {
        let (handler, concurrency) = (Arc::new(handler), self.options.concurrency as usize);
        let (mut stop, mut reports) = (pin!(stop), pin!(report_failures(self.consumer.acker())));
        let served = loop {
            let has_room =
                self.running.len() < concurrency && self.open.len() < concurrency * (1 + WAITING_PER_HANDLER);
            let ready = tokio::select! {
                biased;
                _ = &mut stop => break Ok(()),
                () = &mut reports => None,
                _ = self.ticks.tick() => {
                    self.extend();
                    None
                }
                Some(Ok((delivery, outcome))) = self.running.join_next() => {
                    self.settle(&delivery, outcome);
                    self.queues.finish(delivery.raw().partition_key())
                }
                next = self.consumer.next(), if has_room => match next.unwrap_or(Err(Error::Closed)) {
                    Ok(delivery) => {
                        self.open.insert(delivery.id(), false);
                        self.queues.admit(delivery.raw().partition_key().map(str::to_owned), delivery)
                    }
                    Err(error) => break Err(error),
                },
            };
            if let Some(delivery) = ready {
                self.running.spawn(attempt(handler.clone(), delivery));
            }
        };
        let stopped = self.shut_down().await;
        served.and(stopped)
    }

    fn extend(&mut self) {
        for (id, is_old) in &mut self.open {
            if std::mem::replace(is_old, true) {
                self.consumer.extend(*id);
            }
        }
        self.consumer.extend_prefetched();
    }

    fn settle(&mut self, delivery: &Delivery, outcome: Result<(), String>) {
        self.open.remove(&delivery.id());
        match outcome {
            Ok(()) => self.consumer.ack(delivery.id()),
            Err(reason) => {
                let (topic, partition, offset) = (delivery.topic(), delivery.partition(), delivery.offset());
                tracing::warn!(topic, %partition, %offset, ?reason, "a handler failed");
                self.consumer.nack(delivery.id(), None, Some(&reason))
            }
        };
    }

    /// Those that wait are handed back last, so that no other worker starts on a key that is still running here.
    async fn shut_down(mut self) -> Result<(), Error> {
        let mut grace = pin!(tokio::time::sleep(self.options.grace));
        while !self.running.is_empty() {
            tokio::select! {
                biased;
                Some(Ok((delivery, outcome))) = self.running.join_next() => self.settle(&delivery, outcome),
                () = &mut grace => break,
                _ = self.ticks.tick() => self.extend(),
            }
        }
        let (unfinished, grace) = (self.running.len(), self.options.grace);
        self.running.abort_all();
        self.open.keys().for_each(|id| drop(self.consumer.release(*id, None)));
        self.consumer.close().await?;
        match unfinished {
            0 => Ok(()),
            _ => {
                Err(Error::Timeout(format!("{unfinished} handlers ran on for {grace:?}; their events will come again")))
            }
        }
    }
}

async fn attempt<H, F, E>(handler: Arc<H>, delivery: Delivery) -> (Delivery, Result<(), String>)
where
    H: Fn(Delivery) -> F,
    F: Future<Output = Result<(), E>>,
    E: Display,
{
    let handled = async { handler(delivery.clone()).await.map_err(|error| format!("{error:#}")) };
    let outcome = AssertUnwindSafe(cause::within(delivery.clone(), handled)).catch_unwind().await;
    let outcome = outcome.unwrap_or_else(|panic| {
        let text = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
        Err(format!("the handler panicked: {}", text.unwrap_or("it gave no text")))
    });
    (delivery, outcome)
}

/// An ack that was lost in an outage only makes its event come again, so it must not fail a shutdown days later.
async fn report_failures(acker: Acker) {
    loop {
        tokio::time::sleep(Duration::from_secs(1)).await;
        if let Err(error) = acker.flush().await {
            tracing::warn!(%error, "a settlement failed, so its event will come again");
        }
    }
}

/// Ends at the first SIGINT or SIGTERM after the call. Give it to [`Worker::run`].
#[cfg(unix)]
pub fn termination() -> std::io::Result<impl Future<Output = ()>> {
    use tokio::signal::unix::{SignalKind, signal};
    let (mut interrupt, mut terminate) = (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    Ok(async move {
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
    })
}
