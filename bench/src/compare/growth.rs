//! Changes to a topic, as its producers feel them: the wait while it gets more partitions, and the cost of a schema.

use std::cell::Cell;
use std::time::{Duration, Instant};

use futures_util::future::{try_join, try_join_all};
use serde_json::json;
use weirline_client::{Client, ClientOptions, ProducerOptions};
use weirline_record::{Data, Event, EventBuilder, Limits};

use super::MTU;
use super::node::{Node, TOPIC};
use super::results::{Figures, throughput};
use super::rig::Rig;

const PUBLISHERS: u64 = 16;
/// Of steady publishing, before the growth and after it.
const MARGIN: Duration = Duration::from_millis(500);
const ORDER: &str = r#"{"order":"o-2026-000123","customer":{"id":4711,"email":"ada@example.com"},"currency":"EUR","total":129.5,
"lines":[{"sku":"A-100","count":2,"price":39.75},{"sku":"B-200","count":1,"price":50}],"note":"leave it at the door"}"#;

fn order(number: u64) -> anyhow::Result<Event> {
    let id = number.to_string();
    let builder = EventBuilder::new(&id, "/bench", "order.0").attribute("partitionkey", id.as_str());
    Ok(builder.data(Data::Json(ORDER.as_bytes())).build(&Limits::default())?)
}

fn with_client(
    node: &Node<'_>,
    work: impl AsyncFnOnce(Client) -> anyhow::Result<Figures> + Send,
) -> anyhow::Result<Figures> {
    let options = ClientOptions { mtu: MTU, ..ClientOptions::new(format!("http://{}", node.http)) };
    node.rig.as_client(|| {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        runtime.block_on(async { work(Client::connect(options).await?).await })
    })
}

/// Doubles the partitions, while publishers each wait for one keyed event at a time.
pub(super) fn grow(rig: &Rig, partitions: u32) -> anyhow::Result<Figures> {
    with_client(&Node::start(rig, partitions)?, async move |client| {
        let producer = client.producer(TOPIC, ProducerOptions::default()).await?;
        let (slowest, is_over) = (Cell::new(Duration::ZERO), Cell::new(false));
        let publish = async |first: u64| {
            for number in (first..).step_by(PUBLISHERS as usize).take_while(|_| !is_over.get()) {
                let began = Instant::now();
                producer.send_raw(order(number)?.view()).await?.await?;
                slowest.set(slowest.get().max(began.elapsed()));
            }
            anyhow::Ok(())
        };
        let double = async {
            tokio::time::sleep(MARGIN).await;
            slowest.set(Duration::ZERO);
            let began = Instant::now();
            client.create_topic(TOPIC, &json!({"partitions": 2 * partitions})).await?;
            let taken = began.elapsed();
            tokio::time::sleep(MARGIN).await;
            is_over.set(true);
            anyhow::Ok(taken)
        };
        let (taken, _) = try_join(double, try_join_all((0..PUBLISHERS).map(&publish))).await?;
        Ok(vec![("put_ms", taken.as_secs_f64() * 1e3), ("slowest_ms", slowest.get().as_secs_f64() * 1e3)])
    })
}

/// Publishes orders to a topic that has `schemas` schemas, the first of them theirs.
pub(super) fn check(rig: &Rig, schemas: u32) -> anyhow::Result<Figures> {
    let line = json!({"type": "object", "required": ["sku", "count"], "properties": {
        "sku": {"type": "string", "pattern": "^[A-Z]-[0-9]+$"},
        "count": {"type": "integer", "minimum": 1},
        "price": {"type": "number"},
    }});
    let schema = json!({"type": "object", "required": ["order", "total", "lines"], "properties": {
        "order": {"type": "string", "maxLength": 40},
        "customer": {"type": "object", "properties": {"id": {"type": "integer"}, "email": {"type": "string"}}},
        "currency": {"enum": ["EUR", "USD"]},
        "total": {"type": "number", "minimum": 0},
        "lines": {"type": "array", "items": line},
    }});
    let (node, duration) = (Node::start(rig, 1)?, rig.duration);
    let process = &node.process;
    with_client(&node, async move |client| {
        for number in 0..schemas {
            client.set_schema(TOPIC, &format!("order.{number}"), &schema, false).await?;
        }
        let producer = client.producer(TOPIC, ProducerOptions::default()).await?;
        let (began, before, mut events) = (Instant::now(), process.cpu_time()?, 0);
        while began.elapsed() < duration {
            producer.send_raw(order(events)?.view()).await?;
            events += 1;
        }
        producer.flush().await?;
        let (events, cpu) = (events as f64, process.cpu_time()? - before);
        Ok(throughput(events, events / began.elapsed().as_secs_f64(), ORDER.len() as u32, cpu))
    })
}
