//! A worker of an A2A agent: a consumer of its messages and a producer of its reports. `docs/a2a.md` is the manual.

mod turn;

use std::fmt::Display;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use serde::Deserialize;
use tokio::task::JoinSet;

use self::turn::Reporter;
pub use self::turn::{Ending, Turn, text_part};
use crate::cluster::Cluster;
use crate::{Acker, Consumer, ConsumerOptions, Delivery, Error, Producer, ProducerOptions};

/// How much an [`Agent`] takes on.
#[derive(Clone, Debug)]
pub struct AgentOptions {
    /// The most turns that run at once.
    pub concurrency: usize,
    /// How often a turn's delivery is extended, and its task looked at to see whether the turn is still wanted. It must
    /// be well below the subscription's `ack_timeout_ms`.
    pub check_interval: Duration,
}

impl Default for AgentOptions {
    fn default() -> AgentOptions {
        AgentOptions { concurrency: 16, check_interval: Duration::from_secs(1) }
    }
}

/// One worker of an agent. Any number of them share its tasks.
pub struct Agent {
    consumer: Consumer,
    shared: Arc<Shared>,
}

struct Shared {
    cluster: Arc<Cluster>,
    name: String,
    producer: Producer,
    options: AgentOptions,
}

#[derive(Deserialize)]
struct Described {
    name: String,
    topic: String,
    subscription: String,
}

impl Agent {
    pub(crate) async fn start(cluster: Arc<Cluster>, name: &str, options: AgentOptions) -> Result<Agent, Error> {
        if options.concurrency == 0 || options.check_interval.is_zero() {
            return Err(Error::Options("an agent's concurrency and check interval must be more than zero".to_owned()));
        }
        let path = format!("/v1/agents/{}", turn::path_segment(name));
        let Described { name, topic, subscription } = cluster.patiently(|| cluster.get(&path)).await?;
        let producer = Producer::start(cluster.clone(), &topic, ProducerOptions::default()).await?;
        // What waits here cannot go to a worker that is free.
        let prefetch = ConsumerOptions { prefetch_events: 1, ..ConsumerOptions::default() };
        let consumer = Consumer::start(cluster.clone(), &topic, &subscription, prefetch).await?;
        Ok(Agent { consumer, shared: Arc::new(Shared { cluster, name, producer, options }) })
    }

    /// Calls `handler` for each message, in a task of its own, and ends only with an error such as a deleted agent.
    ///
    /// A message is acked once its [`Ending`] is durable. If the handler fails or panics, the message is retried, and
    /// its task fails with the last attempt. The handler is dropped if the task is canceled, gets a later message, or is
    /// finished by another worker. Dropping this future drops them all, and hands their messages on.
    pub async fn serve<H, F, E>(mut self, handler: H) -> Error
    where
        H: Fn(Turn) -> F + Send + Sync + 'static,
        F: Future<Output = Result<Ending, E>> + Send + 'static,
        E: Display,
    {
        let (handler, mut running) = (Arc::new(handler), JoinSet::new());
        let mut ticks = tokio::time::interval(self.shared.options.check_interval);
        ticks.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
        loop {
            tokio::select! {
                Some(_) = running.join_next() => {}
                // Waiting for a free place must not use up a message's attempts.
                _ = ticks.tick() => self.consumer.extend_prefetched(),
                next = self.consumer.next(), if running.len() < self.shared.options.concurrency => match next {
                    Some(Ok(delivery)) => {
                        let handler = handler.clone();
                        let work = move |turn| {
                            let work = handler(turn);
                            async move { work.await.map_err(|error| error.to_string()) }
                        };
                        running.spawn(settle(self.shared.clone(), self.consumer.acker(), delivery, work));
                    }
                    Some(Err(error)) => return error,
                    None => return Error::Closed,
                },
            }
        }
    }
}

async fn settle<F>(shared: Arc<Shared>, acker: Acker, delivery: Delivery, work: impl FnOnce(Turn) -> F + Send + 'static)
where
    F: Future<Output = Result<Ending, String>> + Send + 'static,
{
    let (id, interval) = (delivery.id(), shared.options.check_interval);
    let mut attempt = JoinSet::new();
    attempt.spawn(run(shared, delivery, work));
    let outcome = loop {
        match tokio::time::timeout(interval, attempt.join_next()).await {
            Ok(Some(Ok(outcome))) => break outcome,
            Ok(_) => break Err("the worker panicked".to_owned()),
            Err(_) => drop(acker.extend(id)),
        }
    };
    match outcome {
        Ok(()) => acker.ack(id),
        Err(reason) => acker.nack(id, None, Some(&reason)),
    };
}

/// Fails if the message should come again.
async fn run<F>(shared: Arc<Shared>, delivery: Delivery, work: impl FnOnce(Turn) -> F) -> Result<(), String>
where
    F: Future<Output = Result<Ending, String>>,
{
    let interval = shared.options.check_interval;
    let reporter = Arc::new(Reporter::new(shared, delivery));
    if !reporter.is_wanted().await.map_err(|error| error.to_string())? {
        return Ok(());
    }
    let unwanted = async {
        loop {
            tokio::time::sleep(interval).await;
            if reporter.is_wanted().await == Ok(false) {
                return;
            }
        }
    };
    let work = pin!(work(Turn::new(reporter.clone())?));
    tokio::select! {
        ending = work => reporter.end(ending?).await.map_err(|error| error.to_string()),
        () = unwanted => Ok(()),
    }
}
