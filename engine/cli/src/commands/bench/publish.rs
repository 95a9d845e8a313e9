//! The publishing side of a benchmark. An event counts once it is acknowledged.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::task::JoinSet;
use weirline_client::{Producer, Receipt};

use super::pace::Pace;
use super::report::Measure;
use super::workload::{Workload, stamp};

#[derive(Clone, Copy)]
pub struct Load {
    pub duration: Duration,
    pub rate: Option<u64>,
    pub in_flight: Option<u32>,
}

/// Publishes for the load's duration, and waits for every answer.
pub async fn run(producers: &[Producer], workload: &Arc<Workload>, load: Load) -> anyhow::Result<Measure> {
    let start = Instant::now();
    let pace = load.rate.map(|rate| Pace::start(start, rate, producers.len())).transpose()?;
    let mut tasks = JoinSet::new();
    for (index, producer) in producers.iter().enumerate() {
        let sender = Sender {
            producer: producer.clone(),
            workload: workload.clone(),
            pace: pace.clone(),
            in_flight: load.in_flight.map_or(usize::MAX, |limit| limit as usize),
            waiting: VecDeque::new(),
            measure: Measure::new(),
        };
        tasks.spawn(sender.run(index as u64, producers.len() as u64, start + load.duration));
    }
    let mut total = Measure::new();
    while let Some(measure) = tasks.join_next().await {
        total.add(&measure??);
    }
    total.duration = start.elapsed().max(load.duration);
    Ok(total)
}

struct Sender {
    producer: Producer,
    workload: Arc<Workload>,
    pace: Option<Arc<Pace>>,
    in_flight: usize,
    /// Receipts are read oldest first, so one that overtakes another is timed a little late, never early.
    waiting: VecDeque<(Instant, Receipt)>,
    measure: Measure,
}

impl Sender {
    /// Sends the events numbered `first`, `first + step` and so on.
    async fn run(mut self, first: u64, step: u64, end: Instant) -> anyhow::Result<Measure> {
        let mut sent = 0;
        loop {
            let (now, number) = (Instant::now(), first + sent * step);
            self.collect(now)?;
            let intended = self.pace.as_ref().map_or(now, |pace| pace.time_of(number));
            if now.max(intended) >= end {
                break;
            } else if self.waiting.len() >= self.in_flight {
                oldest(&mut self.waiting).await;
            } else if let Some(pace) = self.pace.as_ref().filter(|_| intended > now) {
                tokio::select! {
                    () = pace.alarm(number).notified() => {}
                    () = oldest(&mut self.waiting) => {}
                }
            } else {
                let event = self.workload.event(first + sent);
                let receipt = match self.workload.origin {
                    Some(origin) => self.producer.send_raw(stamp(event, intended - origin)?.view()).await,
                    None => self.producer.send_raw(event.view()).await,
                };
                self.waiting.push_back((intended, receipt?));
                sent += 1;
            }
        }
        while !self.waiting.is_empty() {
            oldest(&mut self.waiting).await;
            self.collect(Instant::now())?;
        }
        Ok(self.measure)
    }

    fn collect(&mut self, now: Instant) -> anyhow::Result<()> {
        while let Some((intended, receipt)) = self.waiting.front() {
            let Some(result) = receipt.try_result() else { break };
            result?;
            self.measure.events += 1;
            self.measure.record(now.saturating_duration_since(*intended));
            self.waiting.pop_front();
        }
        Ok(())
    }
}

/// Ends when the oldest receipt has its result; never, if there is none.
async fn oldest(waiting: &mut VecDeque<(Instant, Receipt)>) {
    match waiting.front_mut() {
        Some((_, receipt)) => drop(receipt.await),
        None => std::future::pending().await,
    }
}
