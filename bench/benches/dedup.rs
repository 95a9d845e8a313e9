//! What a dedup window costs, on the real binary with one core and one partition: ingest with and without one as the
//! window fills, then a kill, and repeats from all over the window. `WEIRLINE_DEDUP_EVENTS` (30 million) sets its size.

#[allow(dead_code)]
#[path = "storage/probe.rs"]
mod probe;
mod support;

use std::time::Instant;

use serde_json::json;
use tokio::runtime::Runtime;
use weirline_client::{Client, ClientOptions, Producer, ProducerOptions};
use weirline_e2e::Node;
use weirline_record::{Data, Event, EventBuilder, Limits};

use self::probe::MIB;

const STAGES: u64 = 3;
const DATA_BYTES: usize = 100;
const MOST_REPEATS: u64 = 100_000;

struct Rig {
    node: Node,
    runtime: Runtime,
}

fn event(number: u64) -> Event {
    let id = number.to_string();
    let event = EventBuilder::new(&id, "/bench", "bench.event").data(Data::Binary(&[7; DATA_BYTES]));
    event.build(&Limits::default()).expect("a valid event")
}

impl Rig {
    /// The log keeps a gigabyte, so the index has to answer for events that are gone.
    fn start(window_ms: u64, events: u64) -> Rig {
        let node = Node::builder().settings(&format!("[storage]\ndedup_events = {}", (events / 20).min(100_000)));
        let node = node.start();
        let topic = json!({"partitions": 1, "dedup_window_ms": window_ms, "retention_bytes": 1 << 30});
        node.put("/v1/topics/bench", topic).expect(201);
        Rig {
            node,
            runtime: tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap(),
        }
    }

    /// The seconds that `work` takes with a new producer.
    fn time(&self, work: impl AsyncFnOnce(&Producer)) -> f64 {
        self.runtime.block_on(async {
            let client = Client::connect(ClientOptions::new(self.node.url())).await.unwrap();
            let producer = client
                .producer(
                    "bench",
                    ProducerOptions { compression: weirline_client::Compression::None, ..Default::default() },
                )
                .await
                .unwrap();
            producer.warm_up().await;
            let started = Instant::now();
            work(&producer).await;
            producer.flush().await.unwrap();
            started.elapsed().as_secs_f64()
        })
    }

    fn metric(&self, name: &str) -> f64 {
        let (text, prefix) = (self.node.get("/metrics").text(), format!("weirline_{name} "));
        text.lines().find_map(|line| line.strip_prefix(&prefix)?.parse().ok()).expect("a metric")
    }

    /// The nanoseconds that the node's threads have run.
    fn processor_ns(&mut self) -> f64 {
        let process = self.node.process().id();
        let threads = std::fs::read_dir(format!("/proc/{process}/task")).expect("a running process").flatten();
        let times = threads.filter_map(|thread| std::fs::read_to_string(thread.path().join("schedstat")).ok());
        times.filter_map(|text| text.split(' ').next()?.parse::<f64>().ok()).sum()
    }

    fn fill(&mut self, name: &str, events: u64) {
        let count = events / STAGES;
        for end in (1..=STAGES).map(|stage| stage * count) {
            let (processor_ns, reads) = (self.processor_ns(), self.metric("dedup_page_reads_total"));
            let seconds = self.time(async |producer| {
                for number in end - count..end {
                    producer.send_raw(event(number).view()).await.unwrap();
                }
            });
            println!(
                "{name}\t{end}\t{:.0}\t{:.0}\t{:.1}\t{:.0}\t{:.0}\t{:.0}",
                count as f64 / seconds,
                (self.processor_ns() - processor_ns) / count as f64,
                (self.metric("dedup_page_reads_total") - reads) * 1e3 / count as f64,
                self.metric("dedup_index_file_bytes") / MIB,
                self.metric("dedup_memory_bytes") / MIB,
                probe::resident_mib(self.node.process().id()),
            );
        }
        assert_eq!(self.metric("duplicate_events_total"), 0.0);
    }

    /// Sends `count` of the first `events` again, evenly spread, and checks every answer.
    fn repeat(&self, events: u64, count: u64) -> f64 {
        self.time(async |producer| {
            let mut receipts = Vec::new();
            for number in (0..count).map(|at| at * (events / count)) {
                receipts.push((number, producer.send_raw(event(number).view()).await.unwrap()));
            }
            for (number, receipt) in receipts {
                let position = receipt.await.unwrap();
                assert_eq!((position.offset.0, position.duplicate), (number, true));
            }
        })
    }
}

fn main() {
    let wanted = std::env::var("WEIRLINE_DEDUP_EVENTS").ok().map(|events| events.parse().expect("a number"));
    let events: u64 = wanted.unwrap_or(if support::is_measuring() { 30_000_000 } else { 3_000 }) / STAGES * STAGES;
    println!("window\tevents\tevents/s\tCPU (ns)\treads/1000\tfiles (MiB)\tindex memory (MiB)\tresident (MiB)");
    Rig::start(0, events).fill("none", events);
    let mut rig = Rig::start(86_400_000, events);
    rig.fill("a day", events);

    rig.node.kill();
    let started = Instant::now();
    rig.node.restart();
    rig.repeat(events, 1);
    println!("from a start after a kill to the first repeat's answer: {:.0} ms", started.elapsed().as_secs_f64() * 1e3);
    let count = MOST_REPEATS.min(events / 10);
    println!("{count} repeats, all known: {:.0} a second", count as f64 / rig.repeat(events, count));
}
