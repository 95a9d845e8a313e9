//! Round trips through the SDK to a real node on loopback: QUIC and TLS both ways, and a sync before each answer.

use std::time::Instant;

use criterion::{BenchmarkId, Criterion, Throughput, criterion_group, criterion_main};
use futures_util::TryStreamExt;
use serde_json::json;
use weirline_client::{Client, ClientOptions, ConsumerOptions, Producer, ProducerOptions};
use weirline_e2e::Node;
use weirline_record::{Data, Event, EventBuilder, Limits};

const DATA_BYTES: usize = 1024;
/// Keeps the node's disk use bounded however long the run is.
const RETENTION_BYTES: u64 = 512 << 20;

async fn publish(producer: &Producer, event: &Event, count: u64) {
    for _ in 0..count {
        producer.send_raw(event.view()).await.unwrap();
    }
    producer.flush().await.unwrap();
}

fn round_trips(criterion: &mut Criterion) {
    let node = Node::start();
    let topic = json!({ "partitions": 1, "retention_bytes": RETENTION_BYTES, "on_full": "drop_oldest" });
    node.put("/v1/topics/trips", topic).expect(201);
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let client = runtime.block_on(Client::connect(ClientOptions::new(node.url()))).unwrap();
    let event = EventBuilder::new("1", "/bench", "round.trip").data(Data::Binary(&[7; DATA_BYTES]));
    let event = event.build(&Limits::default()).unwrap();
    let producer = runtime
        .block_on(client.producer(
            "trips",
            ProducerOptions { compression: weirline_client::Compression::None, ..Default::default() },
        ))
        .unwrap();

    let mut group = criterion.benchmark_group("quic_round_trip");
    for count in [1, 16, 200] {
        group.throughput(Throughput::Bytes(count * DATA_BYTES as u64));
        group.bench_function(BenchmarkId::new("publish", count), |bencher| {
            bencher.iter(|| runtime.block_on(publish(&producer, &event, count)));
        });
    }

    node.put("/v1/topics/trips/subscriptions/reader", json!({ "start": "latest" })).expect(201);
    group.throughput(Throughput::Bytes(DATA_BYTES as u64));
    group.bench_function("publish_deliver_ack", |bencher| {
        bencher.iter_custom(|trips| {
            runtime.block_on(async {
                // Attached anew each time, because the runtime stands still while criterion does its sums.
                let mut consumer = client.consumer("trips", "reader", ConsumerOptions::default()).await.unwrap();
                let start = Instant::now();
                for _ in 0..trips {
                    producer.send_raw(event.view()).await.unwrap();
                    let delivery = consumer.try_next().await.unwrap().unwrap();
                    consumer.ack(delivery.id()).await.unwrap();
                }
                let elapsed = start.elapsed();
                consumer.close().await.unwrap();
                elapsed
            })
        });
    });
    group.finish();
}

criterion_group!(benches, round_trips);
criterion_main!(benches);
