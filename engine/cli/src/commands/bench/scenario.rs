//! What each scenario does, in which order, and which part of it is measured.

use std::cell::Cell;
use std::sync::Arc;
use std::time::Instant;

use futures_util::{StreamExt, TryStreamExt, stream};
use serde_json::json;
use weirline_client::{Client, ConsumerOptions, Producer, ProducerOptions};
use weirline_record::Event;

use super::Arguments;
use super::consume::Reading;
use super::publish::{self, Load};
use super::report::Report;
use super::workload::Workload;
use crate::admin::Admin;
use crate::output;

/// The memory for unanswered events, divided among the producers, and for prefetch, divided among the consumers.
const BUFFER_BYTES: usize = 32 << 20;
const SMALLEST_BUFFER_BYTES: usize = 64 << 10;
const PREFETCH_EVENTS: u32 = 16_384;
const CONNECTING_AT_ONCE: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum, serde::Serialize)]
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
    pub(super) fn consumer_count(&self) -> u32 {
        match self.scenario {
            Scenario::Publish => 0,
            Scenario::FanOut => self.consumers.unwrap_or(8),
            _ => self.consumers.unwrap_or(1),
        }
    }
}

impl<'a> Bench<'a> {
    pub fn new(arguments: &'a Arguments, admin: &'a Admin, partitions: u32) -> Bench<'a> {
        let subscription = format!("bench-{:012x}", fastrand::u64(..1 << 48));
        Bench { arguments, admin, partitions, subscription, subscribed: Cell::new(false) }
    }

    pub async fn run(&self, events: Option<Vec<Event>>) -> anyhow::Result<Report> {
        let Arguments { scenario, size, keyed, seconds, rate, in_flight, warmup, .. } = *self.arguments;
        let client = self.arguments.connection.connect().await?;
        let producers = self.producers(&client).await?;
        let stamped = matches!(scenario, Scenario::EndToEnd | Scenario::FanOut);
        let workload = match events {
            Some(events) => Workload::of_events(events, stamped),
            None => Workload::new(size, keyed.then_some(self.partitions), stamped, &producers[0].limits())?,
        };
        let workload = Arc::new(if self.arguments.correlated { workload.correlated()? } else { workload });
        let load = Load { duration: seconds, rate, in_flight };
        let publish = async |what: &str, load: Load| {
            output::note(&format!("{what} for {:?}", load.duration));
            publish::run(&producers, &workload, load).await
        };
        if let Some(duration) = warmup {
            publish("warming up", Load { duration, ..load }).await?;
        }
        if scenario != Scenario::Publish {
            self.subscribe()?;
        }
        let (published, reading) = match scenario {
            Scenario::Publish => return Ok(Report { publish: publish("publishing", load).await?, consume: None }),
            Scenario::Consume => {
                let backlog = publish("publishing a backlog", load).await?;
                output::note(&format!("consuming {}", output::counted(backlog.events, "event")));
                let reading = self.consumers(&client, None).await?;
                reading.stop_at(backlog.events);
                (backlog, reading)
            }
            Scenario::CatchUp => {
                let backlog = publish("publishing a backlog", Load { rate: None, in_flight: None, ..load }).await?;
                let reading = self.consumers(&client, None).await?;
                reading.stop_at(backlog.events);
                let published = publish("publishing beside the reader", load).await?;
                reading.stop_at(0);
                (published, reading)
            }
            Scenario::EndToEnd | Scenario::FanOut => {
                let mut reading = self.consumers(&client, workload.origin).await?;
                reading.restart_clock();
                let published = publish("publishing and consuming", load).await?;
                let copies = if scenario == Scenario::FanOut { self.arguments.consumer_count() } else { 1 };
                reading.stop_at(published.events * u64::from(copies));
                (published, reading)
            }
        };
        Ok(Report { publish: published, consume: Some(reading.finish().await?) })
    }

    async fn producers(&self, client: &Client) -> anyhow::Result<Vec<Producer>> {
        let count = self.arguments.producers as usize;
        let buffer_bytes = (BUFFER_BYTES / count).max(SMALLEST_BUFFER_BYTES);
        let producer = async |_| {
            let Arguments { batch_bytes, compression, .. } = *self.arguments;
            let options = ProducerOptions { buffer_bytes, batch_bytes, compression, ..ProducerOptions::default() };
            let producer = client.producer(&self.arguments.topic, options).await?;
            producer.warm_up().await;
            anyhow::Ok(producer)
        };
        stream::iter(0..count).map(producer).buffered(CONNECTING_AT_ONCE).try_collect().await
    }

    async fn consumers(&self, client: &Client, origin: Option<Instant>) -> anyhow::Result<Reading> {
        let count = self.arguments.consumer_count();
        let consumer = |index| {
            let options = ConsumerOptions {
                subscriber: (self.arguments.scenario == Scenario::FanOut).then(|| format!("subscriber-{index}")),
                prefetch_events: PREFETCH_EVENTS,
                prefetch_bytes: (BUFFER_BYTES / 4 / count as usize).max(SMALLEST_BUFFER_BYTES) as u32,
                ..ConsumerOptions::default()
            };
            client.consumer(&self.arguments.topic, &self.subscription, options)
        };
        let mut reading = Reading::new();
        let mut attached = stream::iter(0..count).map(consumer).buffer_unordered(CONNECTING_AT_ONCE);
        while let Some(consumer) = attached.try_next().await? {
            reading.add(consumer, origin);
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
