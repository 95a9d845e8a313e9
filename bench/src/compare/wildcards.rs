//! One subscription over many topics: the node's work for each event of the same backlog, spread over more or fewer.

use std::time::Instant;

use anyhow::Context;
use futures_util::TryStreamExt;
use futures_util::future::try_join_all;
use serde_json::json;
use weirline_client::{Client, ClientOptions, ConsumerOptions, ProducerOptions};
use weirline_record::{Data, EventBuilder, Limits};

use super::node::Node;
use super::results::{Figures, throughput};
use super::rig::Rig;
use super::{EVENT_BYTES, MTU};

/// For each second that a trial is asked to take.
const BACKLOG_EVENTS: u64 = if cfg!(debug_assertions) { 10_000 } else { 400_000 };
const FILLED_AT_ONCE: usize = 4;
const PATTERN: &str = "many.*";

async fn fill(client: &Client, topic: &str, events: u64) -> anyhow::Result<()> {
    let producer = client.producer(topic, ProducerOptions::default()).await?;
    let data: Vec<u8> = std::iter::repeat_with(|| fastrand::u8(..)).take(EVENT_BYTES as usize).collect();
    for id in (0..events).map(|number| number.to_string()) {
        let event = EventBuilder::new(&id, "/bench", "bench").data(Data::Bytes(&data)).build(&Limits::default())?;
        producer.send_raw(event.view()).await?;
    }
    Ok(producer.flush().await?)
}

/// The topics are made after the subscription, with one partition each. The time runs from the attach, so it includes
/// taking their leases, until the last ack is durable.
pub(super) fn consume(rig: &Rig, topics: u64) -> anyhow::Result<Figures> {
    let node = Node::start(rig, 1)?;
    let (each, url, process) =
        (BACKLOG_EVENTS * rig.duration.as_secs() / topics, format!("http://{}", node.http), &node.process);
    let measure = async move || {
        let client = Client::connect(ClientOptions { mtu: MTU, ..ClientOptions::new(url) }).await?;
        client.create_subscription(PATTERN, "all", &json!({})).await?;
        let (names, settings) =
            (Vec::from_iter((0..topics).map(|number| format!("many.{number}"))), json!({"partitions": 1}));
        for some in names.chunks(FILLED_AT_ONCE) {
            try_join_all(some.iter().map(|name| client.create_topic(name, &settings))).await?;
            try_join_all(some.iter().map(|name| fill(&client, name, each))).await?;
        }

        let (started, before) = (Instant::now(), process.cpu_time()?);
        let mut consumer = client.consumer(PATTERN, "all", ConsumerOptions::default()).await?;
        for _ in 0..each * topics {
            let delivery = consumer.try_next().await?.context("the stream ended")?;
            consumer.ack(delivery.id());
        }
        consumer.flush().await?;
        let events = (each * topics) as f64;
        anyhow::Ok(throughput(
            events,
            events / started.elapsed().as_secs_f64(),
            EVENT_BYTES,
            process.cpu_time()? - before,
        ))
    };
    rig.as_client(|| tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(measure()))
}
