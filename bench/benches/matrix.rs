//! Publishing, delivering and acking through real nodes, as one thing at a time departs from a common case: the size
//! of an event, the size of a batch, the partitions, the filter, the compression, the replicas and the load.

use std::time::{Duration, Instant};

use criterion::{BenchmarkId, Criterion, SamplingMode, Throughput, criterion_group, criterion_main};
use futures_util::TryStreamExt;
use futures_util::future::try_join;
use serde_json::json;
use weirline_client::{Client, ClientOptions, Compression, ConsumerOptions, ProducerOptions};
use weirline_e2e::{Cluster, Node};
use weirline_record::{Data, Event, EventBuilder, Limits};

/// The events of one iteration under full load. The clock runs until all of them are durably acked.
const EVENTS: usize = 4096;
/// Bounds the disk that a case takes, however long it runs.
const RETENTION_BYTES: u64 = 512 << 20;

#[derive(Clone, Copy)]
struct Case {
    data_bytes: usize,
    batch_bytes: usize,
    partitions: u32,
    /// A list of filters that every event passes, so that only their cost differs.
    filters: &'static str,
    replicas: u32,
    /// With one, the data is JSON that compresses about as real events do. Otherwise it is random.
    compression: Option<Compression>,
    /// Under light load a few, which then pay for whole commits and wake-ups.
    events: usize,
}

const COMMON: Case = Case {
    data_bytes: 1024,
    batch_bytes: 256 << 10,
    partitions: 8,
    filters: "[]",
    replicas: 1,
    compression: None,
    events: EVENTS,
};

const FILTERS: [(&str, &str); 4] = [
    ("none", "[]"),
    ("exact", r#"[{"exact": {"type": "bench.event"}}]"#),
    ("prefix", r#"[{"prefix": {"partitionkey": "key-"}}]"#),
    ("sql", r#"[{"sql": "type LIKE 'bench.%' AND source IN ('/other', '/bench') AND LENGTH(partitionkey) > 4"}]"#),
];

fn data(case: Case) -> Vec<u8> {
    if case.compression.is_none() {
        return std::iter::repeat_with(|| fastrand::u8(..)).take(case.data_bytes).collect();
    }
    let line = || json!({ "article": fastrand::u16(..), "count": fastrand::u8(1..9), "state": "reserved" }).to_string();
    std::iter::repeat_with(line).flat_map(String::into_bytes).take(case.data_bytes).collect()
}

fn events(case: Case) -> Vec<Event> {
    let event = |number| {
        let key = format!("key-{number}");
        let event = EventBuilder::new(&key, "/bench", "bench.event").attribute("partitionkey", &*key);
        event.data(Data::Binary(&data(case))).build(&Limits::default()).expect("a valid event")
    };
    (0..case.events).map(event).collect()
}

/// It connects anew each time, because the runtime stands still while criterion does its sums.
async fn flow(node: &Node, case: Case, events: &[Event], iterations: u64) -> anyhow::Result<Duration> {
    let client = Client::connect(ClientOptions::new(node.url())).await?;
    let (batch_bytes, compression) = (case.batch_bytes, case.compression.unwrap_or_default());
    let producer = client.producer("flow", ProducerOptions { batch_bytes, compression, ..Default::default() }).await?;
    let options = ConsumerOptions { prefetch_events: EVENTS as u32, ..ConsumerOptions::default() };
    let mut consumer = client.consumer("flow", "reader", options).await?;
    producer.warm_up().await;
    let started = Instant::now();
    for _ in 0..iterations {
        let publish = async {
            for event in events {
                producer.send_raw(event.view()).await?;
            }
            anyhow::Ok(producer.flush().await?)
        };
        let consume = async {
            for _ in events {
                let delivery = consumer.try_next().await?.expect("the stream has no end");
                consumer.ack(delivery.id());
            }
            anyhow::Ok(consumer.flush().await?)
        };
        try_join(publish, consume).await?;
    }
    let elapsed = started.elapsed();
    consumer.close().await?;
    Ok(elapsed)
}

fn start(case: Case) -> Cluster {
    let cluster = Cluster::start(case.replicas);
    let (retention_bytes, Case { partitions, replicas, .. }) = (RETENTION_BYTES, case);
    let topic = json!({ "partitions": partitions, "replicas": replicas, "retention_bytes": retention_bytes });
    cluster[1].put("/v1/topics/flow", topic).expect(201);
    let filters: serde_json::Value = serde_json::from_str(case.filters).expect("the filters are JSON");
    cluster[1].put("/v1/topics/flow/subscriptions/reader", json!({ "filters": filters })).expect(201);
    cluster
}

fn vary<T: std::fmt::Display>(criterion: &mut Criterion, name: &str, cases: impl IntoIterator<Item = (T, Case)>) {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().expect("a runtime");
    let mut group = criterion.benchmark_group(name);
    group.sampling_mode(SamplingMode::Flat).sample_size(10);
    for (value, case) in cases {
        group.throughput(Throughput::Elements(case.events as u64));
        // Started only if criterion's filter chooses the case.
        let mut started = None;
        group.bench_function(BenchmarkId::from_parameter(value), |bencher| {
            let (cluster, events) = started.get_or_insert_with(|| (start(case), events(case)));
            bencher.iter_custom(|iterations| runtime.block_on(flow(&cluster[1], case, events, iterations)).unwrap());
        });
    }
    group.finish();
}

fn matrix(criterion: &mut Criterion) {
    vary(criterion, "data_bytes", [128, 1024, 16 << 10].map(|data_bytes| (data_bytes, Case { data_bytes, ..COMMON })));
    let batches = [4 << 10, 32 << 10, 1 << 20];
    vary(criterion, "batch_bytes", batches.map(|batch_bytes| (batch_bytes, Case { batch_bytes, ..COMMON })));
    vary(criterion, "partitions", [1, 64, 256].map(|partitions| (partitions, Case { partitions, ..COMMON })));
    vary(criterion, "filters", FILTERS.map(|(name, filters)| (name, Case { filters, ..COMMON })));
    let codecs = [Compression::None, Compression::Lz4, Compression::Zstd];
    for (replicas, suffix) in [(1, ""), (3, "_with_3_replicas")] {
        let common = Case { replicas, ..COMMON };
        let compressed = codecs.map(|codec| (codec, Case { compression: Some(codec), ..common }));
        vary(criterion, &format!("compression{suffix}"), compressed);
        let light = [1, 16, 256].map(|events| (events, Case { events, data_bytes: 128, ..common }));
        vary(criterion, &format!("events_at_once{suffix}"), light);
    }
    vary(criterion, "replicas", [1, 3].map(|replicas| (replicas, Case { replicas, ..COMMON })));
}

criterion_group!(benches, matrix);
criterion_main!(benches);
