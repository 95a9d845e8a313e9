//! Allocations and payload copies for each batch, in a real node and in the SDK. Exits with 1 if a bound is broken.
//!
//! `cargo bench -p weirline-bench --bench allocations`. The node runs in this process, so that it can be counted.

mod counts;
#[path = "../support/mod.rs"]
mod support;

use std::process::ExitCode;

use futures_util::TryStreamExt;
use serde_json::json;
use weirline_client::{Client, ClientOptions, ConsumerOptions, ProducerOptions};
use weirline_e2e::{Http, Subnet, wait_until};
use weirline_node::{Flags, Listen};
use weirline_record::Batch;

#[global_allocator]
static HEAP: counts::Counting = counts::Counting;

const DATA_BYTES: usize = 1024;
/// As many as fit into one of the SDK's batches.
const BATCH_EVENTS: usize = 960;

/// What one side may cost for each batch. The copies are those that `docs/performance.md` names, and a little more.
struct Bound {
    allocations: f64,
    copies: f64,
}

const PUBLISH: [Bound; 2] = [Bound { allocations: 120.0, copies: 1.5 }, Bound { allocations: 100.0, copies: 2.3 }];
const CONSUME: [Bound; 2] = [Bound { allocations: 350.0, copies: 1.5 }, Bound { allocations: 80.0, copies: 1.4 }];

/// Prints what was counted since the last call, and tells whether it is within the bounds.
fn report(work: &str, batch: &Batch, batches: usize, bounds: [Bound; 2]) -> bool {
    let mut held = true;
    for ((side, counts), bound) in [("node", counts::NODE.take()), ("SDK", counts::SDK.take())].into_iter().zip(bounds)
    {
        let allocations = counts.0 / batches as f64;
        let copies = counts.1 / (batches * batch.bytes().len()) as f64;
        // Fewer than one copy would mean that they are not being counted.
        let holds = allocations <= bound.allocations && (0.9..=bound.copies).contains(&copies);
        let verdict = if holds { "" } else { "  BROKEN" };
        println!("  {work}, {side:>4}: {allocations:>6.1} allocations, {copies:.2} copies of the payload{verdict}");
        held &= holds;
    }
    held
}

async fn measure(url: String, batches: usize) -> anyhow::Result<bool> {
    let (client, batch) = (Client::connect(ClientOptions::new(url)).await?, support::batch((DATA_BYTES, BATCH_EVENTS)));
    let producer = client.producer("counted", ProducerOptions::default()).await?;
    let publish = async |batches| {
        for _ in 0..batches {
            for block in batch.blocks() {
                producer.send_all(block.open().expect("a plain block").iter()).await?;
            }
        }
        producer.flush().await
    };
    publish(batches / 4).await?;
    println!("For each batch of {BATCH_EVENTS} events of {DATA_BYTES} B:");
    let _ = (counts::NODE.take(), counts::SDK.take());
    publish(batches).await?;
    let published = report("publish", &batch, batches, PUBLISH);

    let options = ConsumerOptions { prefetch_events: 16_384, ..ConsumerOptions::default() };
    let mut consumer = client.consumer("counted", "reader", options).await?;
    let batches = batches + batches / 4;
    for _ in 0..batches * BATCH_EVENTS {
        let delivery = consumer.try_next().await?.expect("the stream has no end");
        consumer.ack(delivery.id());
    }
    consumer.flush().await?;
    Ok(report("consume", &batch, batches, CONSUME) && published)
}

fn main() -> anyhow::Result<ExitCode> {
    let (scratch, subnet) = (support::scratch(), Subnet::claim());
    let (http, quic) = (Some(Listen(subnet.http(1))), Some(Listen(subnet.quic(1))));
    let flags = Flags { data_dir: Some(scratch.path().join("data")), http, quic, cores: Some(1), ..Flags::default() };
    std::thread::spawn(move || weirline_node::serve(&flags).expect("the node runs"));
    let url = format!("http://{}", subnet.http(1));
    let node = Http::new(&url);
    wait_until("the node", || node.is_ready());
    node.put("/v1/topics/counted", json!({})).expect(201);
    node.put("/v1/topics/counted/subscriptions/reader", json!({})).expect(201);

    counts::this_thread_is_the_sdk();
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let held = runtime.block_on(measure(url, if support::is_measuring() { 500 } else { 8 }))?;
    Ok(if held || !support::is_measuring() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
