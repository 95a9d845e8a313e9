//! The publishing side of a benchmark. An event counts once it is acknowledged.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::task::JoinSet;
use weirline_client::{Producer, Receipts};

use super::measure::Measure;
use super::pace::Pace;
use super::workers::Workers;
use super::workload::{Scratch, Workload};

/// Flat out, events are handed to the producer about this much at a time.
const SENT_TOGETHER_BYTES: usize = 64 << 10;

#[derive(Clone, Copy)]
pub struct Load {
    pub duration: Duration,
    pub rate: Option<u64>,
    pub in_flight: Option<u32>,
}

/// Publishes for the load's duration, and waits for every answer.
pub async fn run(
    workers: &Workers,
    producers: &[Producer],
    workload: &Arc<Workload>,
    load: Load,
) -> anyhow::Result<Measure> {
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
            unanswered: 0,
            measure: Measure::new(),
        };
        tasks.spawn_on(sender.run(index as u64, producers.len() as u64, start + load.duration), workers.handle(index));
    }
    let mut total = Measure::since(start);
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
    waiting: VecDeque<(Instant, Receipts)>,
    unanswered: usize,
    measure: Measure,
}

impl Sender {
    /// Sends the events numbered `first`, `first + step` and so on.
    async fn run(mut self, first: u64, step: u64, end: Instant) -> anyhow::Result<Measure> {
        let (mut sent, mut scratch) = (0, Scratch::default());
        let together = if self.pace.is_some() { 1 } else { SENT_TOGETHER_BYTES.div_ceil(self.workload.event_bytes()) };
        loop {
            let (now, number) = (Instant::now(), first + sent * step);
            self.collect(now).await?;
            let intended = self.pace.as_ref().map_or(now, |pace| pace.time_of(number));
            if now.max(intended) >= end {
                break;
            } else if self.unanswered >= self.in_flight {
                oldest(&self.waiting).await;
            } else if let Some(pace) = self.pace.as_ref().filter(|_| intended > now) {
                tokio::select! {
                    () = pace.alarm(number).notified() => {}
                    () = oldest(&self.waiting) => {}
                }
            } else {
                let count = together.min(self.in_flight - self.unanswered);
                let events = self.workload.events(first + sent..first + sent + count as u64, intended, &mut scratch)?;
                self.waiting.push_back((intended, self.producer.send_all(events).await?));
                (self.unanswered, sent) = (self.unanswered + count, sent + count as u64);
            }
        }
        while !self.waiting.is_empty() {
            oldest(&self.waiting).await;
            self.collect(Instant::now()).await?;
        }
        Ok(self.measure)
    }

    async fn collect(&mut self, now: Instant) -> anyhow::Result<()> {
        while let Some((intended, receipts)) = self.waiting.pop_front_if(|(_, receipts)| receipts.is_done()) {
            receipts.wait().await?;
            self.unanswered -= receipts.len();
            self.measure.events += receipts.len() as u64;
            self.measure.record_times(now.saturating_duration_since(intended), receipts.len() as u64);
        }
        Ok(())
    }
}

/// Ends when the oldest receipts have their results; never, if there are none.
async fn oldest(waiting: &VecDeque<(Instant, Receipts)>) {
    match waiting.front() {
        Some((_, receipts)) => drop(receipts.wait().await),
        None => std::future::pending().await,
    }
}
