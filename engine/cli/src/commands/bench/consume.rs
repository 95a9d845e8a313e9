//! The consuming side of a benchmark. Every delivery is acked, and the clock stops once the last ack is durable.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::task::Poll;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use futures_util::{FutureExt, StreamExt};
use tokio::runtime::Handle;
use tokio::sync::watch;
use tokio::task::JoinSet;
use weirline_client::{Confirmation, Consumer};

use super::measure::Measure;
use super::workload::read_stamp;
use crate::output;

const STALL_LIMIT: Duration = Duration::from_secs(60);

/// How far all consumers have come, together.
struct Progress {
    delivered: AtomicU64,
    goal: AtomicU64,
    reached: watch::Sender<bool>,
}

impl Progress {
    fn add(&self, deliveries: u64) {
        if self.delivered.fetch_add(deliveries, Ordering::SeqCst) + deliveries >= self.goal.load(Ordering::SeqCst) {
            self.reached.send_replace(true);
        }
    }
}

/// Consumers at work.
pub struct Reading {
    start: Instant,
    progress: Arc<Progress>,
    tasks: JoinSet<anyhow::Result<(Measure, Instant)>>,
}

impl Reading {
    pub fn new() -> Reading {
        let progress = Progress { delivered: 0.into(), goal: u64::MAX.into(), reached: watch::Sender::new(false) };
        Reading { start: Instant::now(), progress: Arc::new(progress), tasks: JoinSet::new() }
    }

    /// With `origin`, latency runs from each event's stamp to its delivery; else from an ack to its confirmation.
    pub fn add(&mut self, consumer: Consumer, origin: Option<Instant>, thread: &Handle) {
        self.tasks.spawn_on(read(consumer, self.progress.clone(), origin), thread);
    }

    pub fn restart_clock(&mut self) {
        self.start = Instant::now();
    }

    pub fn delivered(&self) -> u64 {
        self.progress.delivered.load(Ordering::SeqCst)
    }

    /// The consumers stop once they have had this many deliveries between them.
    pub fn stop_at(&self, deliveries: u64) {
        self.progress.goal.store(deliveries, Ordering::SeqCst);
        self.progress.add(0);
    }

    pub async fn finish(mut self) -> anyhow::Result<Measure> {
        let mut total = Measure::since(self.start);
        loop {
            let before = self.progress.delivered.load(Ordering::SeqCst);
            match tokio::time::timeout(STALL_LIMIT, self.tasks.join_next()).await {
                Ok(Some(ended)) => {
                    let (measure, end) = ended??;
                    total.add(&measure);
                    total.duration = total.duration.max(end.saturating_duration_since(self.start));
                }
                Ok(None) => return Ok(total),
                Err(_) => ensure!(
                    self.progress.delivered.load(Ordering::SeqCst) > before,
                    "nothing was delivered for {STALL_LIMIT:?}, after {before} of {} events",
                    self.progress.goal.load(Ordering::SeqCst)
                ),
            }
        }
    }
}

async fn read(
    mut consumer: Consumer,
    progress: Arc<Progress>,
    origin: Option<Instant>,
) -> anyhow::Result<(Measure, Instant)> {
    let (mut measure, mut dropped) = (Measure::new(), 0);
    let mut reached = progress.reached.subscribe();
    let mut reached = pin!(reached.wait_for(|reached| *reached).map(drop));
    // One ack at a time is timed, since thousands share each confirmation.
    let mut timed: Option<(Instant, Confirmation)> = None;
    poll_fn(|context| {
        let before = measure.events;
        while let Poll::Ready(delivery) = consumer.poll_next_unpin(context) {
            let delivery = delivery.context("the consumer has ended")??;
            let confirmation = consumer.ack(delivery.id());
            measure.events += 1;
            match origin.zip(read_stamp(delivery.raw())) {
                Some((origin, sent)) => measure.record(origin.elapsed().saturating_sub(sent)),
                None if timed.is_none() => timed = Some((Instant::now(), confirmation)),
                None => {}
            }
        }
        if let Some((acked, confirmation)) = &mut timed
            && confirmation.poll_unpin(context)?.is_ready()
        {
            measure.record(acked.elapsed());
            timed = None;
        }
        // What a `drop_oldest` topic has dropped will never come.
        let missed: u64 = consumer.take_gaps().iter().map(|gap| gap.to.0 - gap.from.0).sum();
        dropped += missed;
        progress.add(measure.events - before + missed);
        reached.poll_unpin(context).map(anyhow::Ok)
    })
    .await?;
    if let Some((acked, confirmation)) = timed {
        confirmation.await?;
        measure.record(acked.elapsed());
    }
    consumer.flush().await?;
    let end = Instant::now();
    consumer.close().await?;
    if dropped > 0 {
        output::note(&format!("warning: retention dropped {} unread", output::counted(dropped, "event")));
    }
    Ok((measure, end))
}
