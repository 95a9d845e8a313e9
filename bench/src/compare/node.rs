//! A `weirline serve` process with default settings, and the `weirline` commands that are aimed at it.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use anyhow::Context;
use serde_json::Value;
use tempfile::TempDir;

use super::PARTITIONS;
use super::process::Process;
use super::rig::{Rig, certificate, free_address};

pub(super) const TOPIC: &str = "bench";

pub(super) struct Node<'a> {
    /// Declared before its directory, so that it ends first.
    pub process: Process,
    pub http: SocketAddr,
    /// Given if HTTP has TLS too. QUIC always has.
    pub certificate: Option<PathBuf>,
    pub scratch: TempDir,
    pub rig: &'a Rig,
    cpus: Vec<usize>,
}

impl<'a> Node<'a> {
    /// A lone node that is ready, with [`TOPIC`].
    pub fn start(rig: &'a Rig, partitions: u32) -> anyhow::Result<Node<'a>> {
        Node::launch(rig, 1, "", false)?.prepare(partitions, 1)
    }

    /// With further tables in its settings.
    pub fn start_with(rig: &'a Rig, tables: &str) -> anyhow::Result<Node<'a>> {
        Node::launch(rig, 1, tables, false)?.prepare(PARTITIONS, 1)
    }

    pub fn start_with_https(rig: &'a Rig, partitions: u32) -> anyhow::Result<Node<'a>> {
        Node::launch(rig, 1, "", true)?.prepare(partitions, 1)
    }

    /// With TLS, and the Kafka protocol at this address.
    pub fn start_with_kafka(rig: &'a Rig, kafka: SocketAddr) -> anyhow::Result<Node<'a>> {
        Node::launch(rig, 1, &format!("kafka = \"{kafka}\""), true)?.prepare(PARTITIONS, 1)
    }

    /// Its second core shares the client's CPU.
    pub fn start_with_two_cores(rig: &'a Rig, partitions: u32) -> anyhow::Result<Node<'a>> {
        Node::launch(rig, 2, "", false)?.prepare(partitions, 1)
    }

    /// Three nodes, in the order of their ids, and a [`TOPIC`] with one partition on all of them.
    pub fn start_three(rig: &'a Rig) -> anyhow::Result<[Node<'a>; 3]> {
        let peers = [free_address()?, free_address()?, free_address()?];
        let seeds = format!("{{ 1 = \"{}\", 2 = \"{}\", 3 = \"{}\" }}", peers[0], peers[1], peers[2]);
        let member = |id: usize| {
            let cluster = format!("[cluster]\nname = \"bench\"\ntopology = \"both\"\nseeds = {seeds}");
            Node::launch(rig, 1, &format!("id = {id}\npeer = \"{}\"\n{cluster}", peers[id - 1]), false)
        };
        let [first, mut second, mut third] = [member(1)?, member(2)?, member(3)?];
        second.wait_ready().and(third.wait_ready())?;
        Ok([first.prepare(1, 3)?, second, third])
    }

    fn launch(rig: &'a Rig, cores: usize, settings: &str, https: bool) -> anyhow::Result<Node<'a>> {
        let (scratch, http, quic) = (rig.scratch()?, free_address()?, free_address()?);
        let mut file =
            format!("[node]\ndata_dir = \"data\"\ncores = {cores}\nhttp = \"{http}\"\nquic = \"{quic}\"\n{settings}\n");
        let files = https.then(|| certificate(scratch.path())).transpose()?;
        if let Some((certificate, key)) = &files {
            file += &format!("[tls]\ncertificate_file = {certificate:?}\nkey_file = {key:?}\n");
        }
        std::fs::write(scratch.path().join("node.toml"), file)?;
        let cpus = [rig.server_cpu, rig.client_cpu][..cores].to_vec();
        let process = serve(rig, &scratch, &cpus)?;
        Ok(Node { process, http, certificate: files.map(|(certificate, _)| certificate), scratch, rig, cpus })
    }

    /// After a clean stop.
    pub fn restart(self) -> anyhow::Result<Node<'a>> {
        self.process.stop()?;
        let mut node = Node { process: serve(self.rig, &self.scratch, &self.cpus)?, ..self };
        node.wait_ready()?;
        Process::start(&mut node.command("cluster wait"), node.rig.client_cpu)?.finish()?;
        Ok(node)
    }

    fn wait_ready(&mut self) -> anyhow::Result<()> {
        self.process.wait_until("it was ready", |process| process.has_said("curl "))
    }

    fn prepare(mut self, partitions: u32, replicas: u32) -> anyhow::Result<Node<'a>> {
        self.wait_ready()?;
        self.run(&format!("topic create {TOPIC} --partitions {partitions} --replicas {replicas}"))?;
        Ok(self)
    }

    /// `weirline` with these words, and `--json`.
    pub fn command(&self, words: &str) -> Command {
        let scheme = if self.certificate.is_some() { "https" } else { "http" };
        let mut command = Command::new(&self.rig.weirline);
        command.args(words.split_whitespace()).args(["--json", "--server", &format!("{scheme}://{}", self.http)]);
        command.env_remove("WEIRLINE_TOKEN").current_dir(self.scratch.path());
        command.args(self.rig.mtu.map(|mtu| format!("--mtu={mtu}")));
        if let Some(certificate) = &self.certificate {
            command.arg("--ca").arg(certificate);
        }
        command
    }

    pub fn run(&self, words: &str) -> anyhow::Result<Value> {
        Ok(serde_json::from_str(&Process::start(&mut self.command(words), self.rig.client_cpu)?.finish()?)?)
    }

    pub fn start_bench(&self, flags: &str, duration: Duration) -> anyhow::Result<Process> {
        let words = format!("bench --topic {TOPIC} --seconds {} {flags}", duration.as_secs_f64());
        Process::start(&mut self.command(&words), self.rig.client_cpu)
    }

    pub fn bench(&self, flags: &str, duration: Duration) -> anyhow::Result<Value> {
        Ok(serde_json::from_str(&self.start_bench(flags, duration)?.finish()?)?)
    }

    /// Lets the logs open their files and the process touch its memory.
    pub fn warm_up(&self, flags: &str) -> anyhow::Result<()> {
        self.bench(flags, self.rig.duration / 4).map(drop)
    }

    /// The sum of a field over the topic's partitions.
    pub fn total(&self, field: &str) -> anyhow::Result<f64> {
        let topic = self.run(&format!("topic show {TOPIC}"))?;
        let states = topic["partition_states"].as_array().context("the topic has no partition states")?;
        states.iter().map(|state| number(state, field)).sum()
    }
}

fn serve(rig: &Rig, scratch: &TempDir, cpus: &[usize]) -> anyhow::Result<Process> {
    let mut command = Command::new(&rig.weirline);
    Process::start_on(command.current_dir(scratch.path()).args(["serve", "--config", "node.toml"]), cpus.to_vec())
}

pub(super) fn number(object: &Value, name: &str) -> anyhow::Result<f64> {
    object[name].as_f64().with_context(|| format!("there is no number {name:?} in {object}"))
}
