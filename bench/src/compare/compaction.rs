//! What compaction writes for each byte that is published, with N keys and with ten times as many.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use weirline_client::{Client, ClientOptions, ProducerOptions};
use weirline_record::{Data, EventBuilder, Limits};

use super::node::{Node, TOPIC};
use super::results::Figures;
use super::rig::Rig;

const KEYS: u32 = 10_000;
const DATA_BYTES: usize = 256;
/// After the first event of each key, so many times as many go to keys at random.
const ROUNDS: u32 = 6;
/// Compaction is given time after each such part of a round, so that it does all that it would at any lower rate.
const SLICES: u32 = 3;
/// Longer than a node takes to see that a pass is due.
const PAUSE: Duration = Duration::from_millis(300);
const READS: usize = 200;

fn metric(node: &Node, name: &str) -> anyhow::Result<f64> {
    let (mut socket, mut text) = (TcpStream::connect(node.http)?, String::new());
    write!(socket, "GET /metrics HTTP/1.1\r\nHost: {}\r\nConnection: close\r\n\r\n", node.http)?;
    socket.read_to_string(&mut text)?;
    let value = text.lines().find_map(|line| line.strip_prefix(&format!("weirline_{name} "))?.parse().ok());
    value.with_context(|| format!("the node has no metric {name}"))
}

/// Gives their size. The data is random, so the figures owe little to compression.
async fn publish(client: &Client, keys: impl Iterator<Item = u32>) -> anyhow::Result<f64> {
    let (producer, mut bytes) = (client.producer(TOPIC, ProducerOptions::default()).await?, 0);
    for key in keys {
        let (id, key, mut data) = (fastrand::u64(..).to_string(), format!("key-{key}"), [0; DATA_BYTES]);
        fastrand::fill(&mut data);
        let event =
            EventBuilder::new(&id, "/weirline/bench", "dev.weirline.bench").attribute("partitionkey", key.as_str());
        let event = event.data(Data::Binary(&data)).build(&Limits::default())?;
        drop(producer.send_raw(event.view()).await?);
        bytes += event.view().size();
    }
    producer.close().await?;
    Ok(bytes as f64)
}

fn await_passes(node: &Node) -> anyhow::Result<()> {
    std::thread::sleep(PAUSE);
    while metric(node, "compaction_running_passes")? > 0.0 {
        std::thread::sleep(PAUSE / 10);
    }
    Ok(())
}

pub(super) fn overwrite(rig: &Rig, times: u32) -> anyhow::Result<Figures> {
    let (node, keys) = (Node::start(rig, 1)?, times * KEYS);
    node.run(&format!("topic update {TOPIC} --compact --compact-after 0s"))?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let _entered = runtime.enter();
    let client = runtime.block_on(Client::connect(ClientOptions::new(format!("http://{}", node.http))))?;
    runtime.block_on(publish(&client, 0..keys))?;
    await_passes(&node)?;
    let counts = || {
        let [runs, index, passes] = ["compaction_written_bytes", "key_index_written_bytes", "compaction_passes"];
        let total = |name: &str| metric(&node, &format!("{name}_total"));
        anyhow::Ok([total(runs)?, total(index)?, total(passes)?, node.process.cpu_time()?.as_secs_f64()])
    };
    let (before, mut published) = (counts()?, 0.0);
    for _ in 0..ROUNDS * SLICES {
        published += runtime.block_on(publish(&client, (0..keys / SLICES).map(|_| fastrand::u32(..keys))))?;
        await_passes(&node)?;
    }
    let after = counts()?;
    let [runs, index, passes, cpu_seconds] = std::array::from_fn(|at| after[at] - before[at]);
    ensure!(passes >= 2.0, "there were {passes} passes");
    let mut times = Vec::new();
    for _ in 0..READS {
        let (key, began) = (format!("key-{}", fastrand::u32(..keys)), Instant::now());
        runtime.block_on(client.get_raw(TOPIC, &key))?.with_context(|| format!("{key} is missing"))?;
        times.push(began.elapsed());
    }
    times.sort_unstable();
    Ok(vec![
        ("rewritten", (runs + index) / published),
        ("rewritten_runs", runs / published),
        ("passes", passes),
        ("cpu_us", cpu_seconds * 1e6 / f64::from(ROUNDS * keys)),
        ("get_p50_ms", times[READS / 2].as_secs_f64() * 1e3),
        ("memory_mib", node.process.peak_memory_mib()?),
    ])
}
