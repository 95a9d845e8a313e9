//! What each scenario does, in which order, and which part of it is measured.

use std::cell::Cell;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, ensure};
use futures_util::{StreamExt, TryStreamExt, stream};
use serde_json::{Value, json};
use weirline_client::{ConsumerOptions, Producer, ProducerOptions};
use weirline_record::Event;

use super::Arguments;
use super::consume::Reading;
use super::publish::{self, Load};
use super::report::Outcome;
use super::workers::{Threads, Workers};
use super::workload::Workload;
use crate::admin::Admin;
use crate::output;

/// The memory for unanswered events, divided among the producers, and for prefetch, divided among the consumers.
const BUFFER_BYTES: usize = 32 << 20;
const SMALLEST_BUFFER_BYTES: usize = 64 << 10;
const PREFETCH_EVENTS: u32 = 16_384;
const CONNECTING_AT_ONCE: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Scenario {
    /// Publish; latency runs to the acknowledgement
    Publish,
    /// Publish a backlog, then measure reading it; latency runs from an ack to its confirmation
    Consume,
    /// Publish and consume together; latency runs from the send to the delivery
    #[value(alias = "e2e")]
    EndToEnd,
    /// Publish a backlog, then measure publishing while a consumer reads that backlog
    CatchUp,
    /// As end-to-end, with each subscriber of a broadcast subscription getting every event
    FanOut,
}

pub struct Bench<'a> {
    arguments: &'a Arguments,
    admin: &'a Admin,
    partitions: u32,
    subscription: String,
    subscribed: Cell<bool>,
}

impl Arguments {
    pub(super) fn producer_count(&self) -> u32 {
        self.producers.unwrap_or(self.threads.into())
    }

    pub(super) fn consumer_count(&self) -> u32 {
        match self.scenario {
            Scenario::Publish => 0,
            Scenario::FanOut => self.consumers.unwrap_or(8),
            _ => self.consumers.unwrap_or(self.threads.into()),
        }
    }
}

impl<'a> Bench<'a> {
    pub fn new(arguments: &'a Arguments, admin: &'a Admin, partitions: u32) -> Bench<'a> {
        let subscription = format!("bench-{:012x}", fastrand::u64(..1 << 48));
        Bench { arguments, admin, partitions, subscription, subscribed: Cell::new(false) }
    }

    pub async fn run(&self, threads: &Threads, events: Option<Vec<Event>>) -> anyhow::Result<Outcome> {
        let Arguments { scenario, size, keyed, seconds, rate, in_flight, warmup, .. } = *self.arguments;
        let workers = threads.connect(&self.arguments.connection).await?;
        let producers = self.producers(&workers).await?;
        let stamped = matches!(scenario, Scenario::EndToEnd | Scenario::FanOut);
        let workload = match events {
            Some(events) => Workload::of_events(events, stamped),
            None => Workload::new(size, keyed.then_some(self.partitions), stamped, &producers[0].limits())?,
        };
        let workload = Arc::new(if self.arguments.correlated { workload.correlated()? } else { workload });
        let load = Load { duration: seconds, rate, in_flight };
        let own_events = Cell::new(0);
        let publish = async |what: &str, load: Load| {
            output::note(&format!("{what} for {:?}", load.duration));
            let published = publish::run(&workers, &producers, &workload, load).await?;
            own_events.update(|events| events + published.events);
            anyhow::Ok(published)
        };
        if let Some(start) = self.arguments.start_at {
            wait_for(start, warmup.unwrap_or_default()).await?;
        }
        if let Some(duration) = warmup {
            publish("warming up", Load { duration, ..load }).await?;
        }
        if scenario == Scenario::Publish {
            return Ok(Outcome {
                publish: publish("publishing", load).await?,
                consume: None,
                delivered_meanwhile: None,
            });
        }
        self.subscribe()?;
        let (others_before, mut delivered_meanwhile) =
            (self.stored_events()?.map(|all| all - own_events.get().min(all)), None);
        let (published, reading) = match scenario {
            Scenario::Publish | Scenario::Consume => {
                let backlog = publish("publishing a backlog", load).await?;
                output::note(&format!("consuming {}", output::counted(backlog.events, "event")));
                let reading = self.consumers(&workers, None).await?;
                reading.stop_at(backlog.events);
                (backlog, reading)
            }
            Scenario::CatchUp => {
                let backlog = publish("publishing a backlog", Load { rate: None, in_flight: None, ..load }).await?;
                let reading = self.consumers(&workers, None).await?;
                reading.stop_at(backlog.events);
                let published = publish("publishing beside the reader", load).await?;
                reading.stop_at(0);
                (published, reading)
            }
            Scenario::EndToEnd | Scenario::FanOut => {
                let mut reading = self.consumers(&workers, workload.origin).await?;
                reading.restart_clock();
                let published = publish("publishing and consuming", load).await?;
                delivered_meanwhile = Some(reading.delivered());
                let copies = if scenario == Scenario::FanOut { self.arguments.consumer_count() } else { 1 };
                reading.stop_at(published.events * u64::from(copies));
                (published, reading)
            }
        };
        let consume = Some(reading.finish().await?);
        // Their events would be counted as ours, and timed by another clock.
        ensure!(
            others_before.zip(self.stored_events()?).is_none_or(|(others, all)| all <= others + own_events.get()),
            "others published to topic {} meanwhile; a run that consumes needs a --topic of its own",
            self.arguments.topic
        );
        Ok(Outcome { publish: published, consume, delivered_meanwhile })
    }

    /// All that the topic has ever had, unless a partition's leader does not answer.
    fn stored_events(&self) -> anyhow::Result<Option<u64>> {
        let topic: Value = self.admin.get(&format!("/v1/topics/{}", self.arguments.topic))?.json()?;
        Ok(output::items(&topic["partition_states"]).iter().map(|state| state["end_offset"].as_u64()).sum())
    }

    /// Each thread has the whole budget for its producers, or more threads would have no more in flight.
    async fn producers(&self, workers: &Workers) -> anyhow::Result<Vec<Producer>> {
        let Arguments { batch_bytes, compression, threads, .. } = *self.arguments;
        let count = self.arguments.producer_count() as usize;
        let buffer_bytes = (BUFFER_BYTES / count.div_ceil(threads.into())).max(SMALLEST_BUFFER_BYTES);
        let producer = |number| {
            let options = ProducerOptions { buffer_bytes, batch_bytes, compression, ..ProducerOptions::default() };
            let topic = self.arguments.topic.clone();
            workers.make(number, move |client| async move {
                let producer = client.producer(&topic, options).await?;
                producer.warm_up().await;
                Ok(producer)
            })
        };
        stream::iter(0..count).map(producer).buffered(CONNECTING_AT_ONCE).try_collect().await
    }

    async fn consumers(&self, workers: &Workers, origin: Option<Instant>) -> anyhow::Result<Reading> {
        let count = self.arguments.consumer_count() as usize;
        let prefetch_bytes =
            (BUFFER_BYTES / 4 / count.div_ceil(self.arguments.threads.into())).max(SMALLEST_BUFFER_BYTES);
        let consumer = |number| {
            let options = ConsumerOptions {
                subscriber: (self.arguments.scenario == Scenario::FanOut).then(|| format!("subscriber-{number}")),
                prefetch_events: PREFETCH_EVENTS,
                prefetch_bytes: prefetch_bytes as u32,
                ..ConsumerOptions::default()
            };
            let (topic, subscription) = (self.arguments.topic.clone(), self.subscription.clone());
            workers.make(number, move |client| async move {
                Ok((number, client.consumer(&topic, &subscription, options).await?))
            })
        };
        let mut reading = Reading::new();
        let mut attached = stream::iter(0..count).map(consumer).buffer_unordered(CONNECTING_AT_ONCE);
        while let Some((number, consumer)) = attached.try_next().await? {
            reading.add(consumer, origin, workers.handle(number));
        }
        Ok(reading)
    }

    fn subscription_path(&self) -> String {
        format!("/v1/topics/{}/subscriptions/{}", self.arguments.topic, self.subscription)
    }

    fn subscribe(&self) -> anyhow::Result<()> {
        let mode = if self.arguments.scenario == Scenario::FanOut { "broadcast" } else { "load_balance" };
        self.admin.put(&self.subscription_path(), &json!({ "mode": mode, "start": "latest" }))?;
        self.subscribed.set(true);
        Ok(())
    }

    pub fn remove_subscription(&self) -> anyhow::Result<()> {
        if self.subscribed.get() {
            self.admin.delete(&self.subscription_path())?;
        }
        Ok(())
    }
}

/// Until it is time to warm up.
async fn wait_for(start: SystemTime, warmup: Duration) -> anyhow::Result<()> {
    let wait = start.duration_since(SystemTime::now()).ok().and_then(|left| left.checked_sub(warmup));
    let wait = wait.context("--start-at leaves no time to connect and to warm up; give a later one")?;
    output::note(&format!("waiting {wait:.1?} for the start"));
    tokio::time::sleep(wait).await;
    Ok(())
}
