//! One Python or Node.js process against a node with TLS: with our SDK, and with the usual Kafka client of its language.

use std::process::Command;

use anyhow::{Context, ensure};

use super::node::{Node, TOPIC, number};
use super::process::Process;
use super::results::Figures;
use super::rig::{Rig, free_address};

pub(super) const SDK: &str = "weirline";

pub(super) fn python(rig: &Rig, client: &str) -> anyhow::Result<Figures> {
    let mut command = Command::new(installed(rig)?.join("python/bin/python"));
    run(rig, command.arg(concat!(env!("CARGO_MANIFEST_DIR"), "/clients/load.py")), client)
}

pub(super) fn node_js(rig: &Rig, client: &str) -> anyhow::Result<Figures> {
    let mut command = Command::new("node");
    command.env("NODE_PATH", installed(rig)?.join("node_modules")).env("KAFKAJS_NO_PARTITIONER_WARNING", "1");
    run(rig, command.arg(concat!(env!("CARGO_MANIFEST_DIR"), "/clients/load.js")), client)
}

pub(super) fn installed(rig: &Rig) -> anyhow::Result<&std::path::Path> {
    rig.clients.as_deref().context("--clients is not given")
}

fn run(rig: &Rig, command: &mut Command, client: &str) -> anyhow::Result<Figures> {
    let kafka = free_address()?;
    let node = Node::start_with_kafka(rig, kafka)?;
    let address = if client == SDK { format!("https://{}", node.http) } else { kafka.to_string() };
    command.args([client, &address]).arg(node.certificate.as_ref().context("the node has no certificate")?);
    command.args([TOPIC, &rig.duration.as_secs_f64().to_string()]).env_remove("WEIRLINE_TOKEN");
    let printed = serde_json::from_str(&Process::start(command, rig.client_cpu)?.finish()?)?;
    // One more opened the connections.
    let (sent, stored) = (number(&printed, "events")? + 1.0, node.total("end_offset")?);
    ensure!(sent == stored, "{client} sent {sent} events, and {stored} are stored");
    ["events_per_s", "consume_events_per_s"].into_iter().map(|name| Ok((name, number(&printed, name)?))).collect()
}
