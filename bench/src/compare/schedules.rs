//! Scheduled events: the node's work for each, its memory, and how late they come, with more or fewer of them.

use std::time::{Duration, SystemTime};

use anyhow::{Context, ensure};
use futures_util::TryStreamExt;
use serde_json::json;
use weirline_client::{Client, ClientOptions, ConsumerOptions, ProducerOptions};
use weirline_record::time::format_rfc3339;
use weirline_record::{DELIVER_AFTER, Data, EventBuilder, Limits};

use super::node::{Node, TOPIC};
use super::results::Figures;
use super::rig::Rig;
use super::{MTU, SMALL_EVENT_BYTES};

/// The events that fall due in a second. They are published at least as fast.
const RATE: u64 = if cfg!(debug_assertions) { 1_000 } else { 100_000 };
const YEAR_MS: u64 = 365 * 86_400_000;

fn now_ms() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |since| since.as_millis() as u64)
}

/// Publishes events whose times are spread at random over a range.
async fn schedule(client: &Client, name: &str, events: u64, times_ms: std::ops::Range<u64>) -> anyhow::Result<()> {
    let producer = client.producer(TOPIC, ProducerOptions::default()).await?;
    let data: Vec<u8> = std::iter::repeat_with(|| fastrand::u8(..)).take(SMALL_EVENT_BYTES as usize).collect();
    for id in (0..events).map(|number| number.to_string()) {
        let time = format_rfc3339(fastrand::u64(times_ms.clone()));
        let event = EventBuilder::new(&id, name, "bench").attribute(DELIVER_AFTER, &time).data(Data::Bytes(&data));
        producer.send_raw(event.build(&Limits::default())?.view()).await?;
    }
    Ok(producer.flush().await?)
}

/// Schedules the events of `seconds`, all before the first is due, and consumes them. `held` more wait for up to a year.
fn run(rig: &Rig, seconds: u64, held: u64) -> anyhow::Result<Figures> {
    let node = Node::start(rig, 1)?;
    let (url, process, events) = (format!("http://{}", node.http), &node.process, seconds * RATE);
    let measure = async move || {
        let client = Client::connect(ClientOptions { mtu: MTU, ..ClientOptions::new(url) }).await?;
        client.create_subscription(TOPIC, "due", &json!({})).await?;
        let mut consumer = client.consumer(TOPIC, "due", ConsumerOptions::default()).await?;
        let (started_ms, before) = (now_ms(), process.cpu_time()?);
        schedule(&client, "/held", held, started_ms + 3_600_000..started_ms + YEAR_MS).await?;
        let first_ms = now_ms() + 1_000 * (seconds + 1);
        schedule(&client, "/due", events, first_ms..first_ms + 1_000 * seconds).await?;
        let publishing = Duration::from_millis(now_ms() - started_ms);
        ensure!(now_ms() < first_ms, "publishing {events} events took until some were due");
        ensure!(client.scheduled(TOPIC, None).await?.count > held, "events that were scheduled do not wait");

        let mut latest_ms = 0;
        for _ in 0..events {
            let delivery = consumer.try_next().await?.context("the stream ended")?;
            let due_ms = delivery.raw().head().deliver_after_ms().context("an event has no time")?;
            latest_ms = latest_ms.max(now_ms().checked_sub(due_ms).context("an event came early")?);
            consumer.ack(delivery.id());
        }
        consumer.flush().await?;
        let all = (events + held) as f64;
        anyhow::Ok(vec![
            ("events", all),
            ("scheduled_per_s", all / publishing.as_secs_f64()),
            ("cpu_us", (process.cpu_time()? - before).as_secs_f64() * 1e6 / all),
            ("latest_ms", latest_ms as f64),
            ("memory_mib", process.peak_memory_mib()?),
        ])
    };
    rig.as_client(|| tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(measure()))
}

/// From the publish to the ack, of `times` as many events as fall due in a second.
pub(super) fn release(rig: &Rig, times: u64) -> anyhow::Result<Figures> {
    run(rig, times, 0)
}

/// A second's events, beside `times` as many that go on waiting.
pub(super) fn hold(rig: &Rig, times: u64) -> anyhow::Result<Figures> {
    run(rig, 1, times * RATE)
}
