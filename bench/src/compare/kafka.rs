//! The Kafka adapter's trials, over TLS. The client is librdkafka, driven from Python.

use std::process::Command;

use serde_json::Value;

use super::clients::installed;
use super::node::{Node, TOPIC, number};
use super::process::Process;
use super::results::{Figures, throughput};
use super::rig::{Rig, free_address};
use super::{EVENT_BYTES, PARTITIONS};

const CLIENT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/clients/librdkafka.py");

/// `scenario` is `produce`, `fetch` or `connections`.
pub(super) fn run(rig: &Rig, scenario: &str) -> anyhow::Result<Figures> {
    let address = free_address()?;
    let node = Node::start_with_kafka(rig, address)?;
    let mut command = Command::new(installed(rig)?.join("python/bin/python"));
    command.args([CLIENT, scenario, &address.to_string()]).args(&node.certificate).arg(TOPIC);
    command.args([PARTITIONS.to_string(), EVENT_BYTES.to_string(), rig.duration.as_secs_f64().to_string()]);
    let mut client = Process::start(&mut command, rig.client_cpu)?;
    client.wait_until("it measured", |client| client.has_said("measuring"))?;
    let before = node.process.cpu_time()?;
    let report: Value = serde_json::from_str(&client.finish()?)?;
    let (events, cpu) = (number(&report, "events")?, node.process.cpu_time()? - before);
    let mut figures = throughput(events, events / number(&report, "seconds")?, EVENT_BYTES, cpu);
    figures.push(("memory_mib", node.process.peak_memory_mib()?));
    Ok(figures)
}
