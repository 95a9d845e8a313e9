//! NATS JetStream, with a file store that it does not sync, over plain TCP.
//!
//! The client speaks the text protocol directly and pipelines deeply. Each trial reports how busy it was, which shows
//! that it is not the limit.

use std::io::{BufRead, BufReader, BufWriter, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, bail, ensure};
use serde_json::{Value, json};

use super::EVENT_BYTES;
use super::process::Process;
use super::results::{Figures, throughput};
use super::rig::{Rig, free_address};

/// Publishes without an answer, and deliveries asked for and not yet received.
const WINDOW: u64 = 4096;
const STEP: u64 = 512;
const BUFFER_BYTES: usize = 256 << 10;
const SILENCE: Duration = Duration::from_secs(30);

/// Publishes, then reads it all back twice: with an ack for each message, and with one ack for all up to each step.
pub(super) fn run(rig: &Rig) -> anyhow::Result<Figures> {
    let (scratch, address) = (rig.scratch()?, free_address()?);
    let mut command = Command::new(rig.nats.as_ref().context("no nats-server was given")?);
    command.args(["--jetstream", "--addr", "127.0.0.1", "--port", &address.port().to_string(), "--store_dir"]);
    let mut server = Process::start(command.arg(scratch.path()), rig.server_cpu)?;
    server.wait_until("it was ready", |server| server.has_said("Server is ready"))?;
    rig.as_client(|| {
        let mut client = Client::connect(address)?;
        client.call("STREAM.CREATE.bench", &json!({ "name": "bench", "subjects": ["bench"], "storage": "file" }))?;
        let (started, own_cpu, server_cpu) = (Instant::now(), crate::thread_cpu_time(), server.cpu_time()?);
        let events = client.publish(rig.duration)?;
        let rate = events as f64 / started.elapsed().as_secs_f64();
        let mut figures = throughput(events as f64, rate, EVENT_BYTES, server.cpu_time()? - server_cpu);
        for (name, policy) in [("consume_mb_per_s", "explicit"), ("cumulative_consume_mb_per_s", "all")] {
            let took = client.consume(policy, events)?;
            figures.push((name, events as f64 * f64::from(EVENT_BYTES) / 1e6 / took.as_secs_f64()));
        }
        figures.push(("client_busy", (crate::thread_cpu_time() - own_cpu).div_duration_f64(started.elapsed())));
        Ok(figures)
    })
}

struct Client {
    reader: BufReader<TcpStream>,
    writer: BufWriter<TcpStream>,
    line: String,
    payload: Vec<u8>,
}

impl Client {
    fn connect(address: SocketAddr) -> anyhow::Result<Client> {
        let socket = TcpStream::connect(address)?;
        socket.set_nodelay(true)?;
        socket.set_read_timeout(Some(SILENCE))?;
        let mut writer = BufWriter::with_capacity(BUFFER_BYTES, socket.try_clone()?);
        writer.write_all(b"CONNECT {\"verbose\":false,\"pedantic\":false}\r\nSUB inbox 1\r\n")?;
        let reader = BufReader::with_capacity(BUFFER_BYTES, socket);
        Ok(Client { reader, writer, line: String::new(), payload: Vec::new() })
    }

    fn request(&mut self, subject: &str, payload: &[u8]) -> std::io::Result<()> {
        write!(self.writer, "PUB {subject} inbox {}\r\n", payload.len())?;
        self.writer.write_all(payload)?;
        self.writer.write_all(b"\r\n")
    }

    /// Reads the next message into `line` and `payload`. What was written goes out before any wait.
    fn receive(&mut self) -> anyhow::Result<()> {
        loop {
            if self.reader.buffer().len() < 2 * EVENT_BYTES as usize {
                self.writer.flush()?;
            }
            self.line.clear();
            ensure!(self.reader.read_line(&mut self.line)? > 0, "the server closed the connection");
            match self.line.trim_end().split_once(' ').unwrap_or((self.line.trim_end(), "")) {
                ("MSG", fields) => {
                    let length: usize = fields.rsplit(' ').next().unwrap_or_default().parse()?;
                    self.payload.resize(length + 2, 0);
                    return Ok(self.reader.read_exact(&mut self.payload)?);
                }
                ("PING", _) => self.writer.write_all(b"PONG\r\n")?,
                ("INFO", _) => {}
                _ => bail!("the server said {}", self.line),
            }
        }
    }

    fn call(&mut self, subject: &str, body: &Value) -> anyhow::Result<()> {
        self.request(&format!("$JS.API.{subject}"), body.to_string().as_bytes())?;
        self.receive()?;
        let answer: Value = serde_json::from_slice(&self.payload)?;
        ensure!(answer["error"].is_null(), "{subject} failed: {answer}");
        Ok(())
    }

    /// Gives how many messages were acknowledged.
    fn publish(&mut self, duration: Duration) -> anyhow::Result<u64> {
        let mut data = vec![0; EVENT_BYTES as usize];
        fastrand::fill(&mut data);
        let (started, mut sent, mut answered) = (Instant::now(), 0, 0);
        loop {
            while sent - answered < WINDOW && started.elapsed() < duration {
                (0..STEP).try_for_each(|_| self.request("bench", &data))?;
                sent += STEP;
            }
            if sent == answered {
                return Ok(answered);
            }
            for _ in 0..STEP {
                self.receive()?;
                ensure!(self.payload.starts_with(b"{\"stream\""), "{}", String::from_utf8_lossy(&self.payload));
            }
            answered += STEP;
        }
    }

    /// The time until the last ack is confirmed. `events` is a whole number of steps.
    fn consume(&mut self, policy: &str, events: u64) -> anyhow::Result<Duration> {
        let config = json!({ "durable_name": policy, "ack_policy": policy, "max_ack_pending": 65_536 });
        self.call(
            &format!("CONSUMER.DURABLE.CREATE.bench.{policy}"),
            &json!({ "stream_name": "bench", "config": config }),
        )?;
        let (next, step) = (format!("$JS.API.CONSUMER.MSG.NEXT.bench.{policy}"), STEP.to_string());
        let (started, mut asked) = (Instant::now(), 0);
        for received in 1..=events {
            while asked < events && asked + STEP < received + WINDOW {
                self.request(&next, step.as_bytes())?;
                asked += STEP;
            }
            self.receive()?;
            let reply = self.line.split(' ').nth(3).filter(|reply| reply.starts_with("$JS.ACK"));
            let reply = reply.with_context(|| format!("this is no delivery: {}", self.line))?;
            if received == events {
                write!(self.writer, "PUB {reply} inbox 0\r\n\r\n")?;
            } else if policy == "explicit" || received.is_multiple_of(STEP) {
                write!(self.writer, "PUB {reply} 0\r\n\r\n")?;
            }
        }
        self.receive()?;
        Ok(started.elapsed())
    }
}
