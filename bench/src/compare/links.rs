//! A link that copies a backlog. The node that receives runs where a consumer would, and makes every event durable.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::io::{Read, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpStream, UdpSocket};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc;
use std::thread::Scope;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use serde_json::Value;

use super::node::{Node, TOPIC};
use super::results::{Figures, throughput};
use super::rig::Rig;
use super::{EVENT_BYTES, PARTITIONS};

/// What the relay adds to a round trip.
const DELAY: Duration = Duration::from_millis(50);
/// The most that a source has on its way to one core.
const WINDOW_BYTES: f64 = 8.0 * 1024.0 * 1024.0;
/// The source listens on the usual loopback address, and names this one.
const RELAY_HOST: Ipv4Addr = Ipv4Addr::new(127, 0, 0, 2);
const POLL: Duration = Duration::from_millis(10);
const DEADLINE: Duration = Duration::from_secs(90);

fn filled(rig: &Rig, seconds: Duration) -> anyhow::Result<Node<'_>> {
    let source = Node::start(rig, PARTITIONS)?;
    source.bench(&format!("--size {EVENT_BYTES}"), seconds)?;
    Ok(source)
}

/// The backlog is what a publisher stores in `share` of a trial's time.
pub(super) fn near(rig: &Rig, share: f64) -> anyhow::Result<Figures> {
    copy(&filled(rig, rig.duration.mul_f64(share))?, 0.0)
}

pub(super) fn far(rig: &Rig) -> anyhow::Result<Figures> {
    let source = filled(rig, rig.duration * 2)?;
    let quic: SocketAddr = source.run("cluster status")?["nodes"][0]["quic"].as_str().context("no address")?.parse()?;
    let mut settings = std::fs::File::options().append(true).open(source.scratch.path().join("node.toml"))?;
    writeln!(settings, "advertise = \"{RELAY_HOST}\"")?;
    let (source, front, is_over) =
        (source.restart()?, socket((RELAY_HOST, quic.port()).into())?, AtomicBool::new(false));
    let figures = std::thread::scope(|scope| {
        let relay = scope.spawn(|| relay(scope, &front, quic, &is_over, rig.server_cpu));
        // The first third goes to opening the congestion window.
        let figures = copy(&source, 1.0 / 3.0);
        is_over.store(true, Ordering::Relaxed);
        relay.join().expect("the relay does not panic").and(figures)
    });
    Ok([figures?, vec![("window_mb_per_s", WINDOW_BYTES / 1e6 / DELAY.as_secs_f64())]].concat())
}

/// Measures from the moment that the mirror has more than `skipped` of the events.
fn copy(source: &Node<'_>, skipped: f64) -> anyhow::Result<Figures> {
    let (events, mut rig) = (source.total("end_offset")?, source.rig.clone());
    rig.server_cpu = rig.client_cpu;
    let mirror = Node::start(&rig, 1)?;
    mirror.run(&format!("topic delete {TOPIC} --yes"))?;
    let link = format!(r#"{{"server": "http://{}", "topics": "{TOPIC}"}}"#, source.http);
    request(mirror.http, "PUT /v1/links/bench", &link)?;
    let give_up_at = Instant::now() + DEADLINE;
    let look_until = |least: f64| loop {
        let topic = request(mirror.http, &format!("GET /v1/topics/{TOPIC}"), "")?;
        let states = topic["partition_states"].as_array().into_iter().flatten();
        let copied: f64 = states.filter_map(|state| state["end_offset"].as_f64()).sum();
        if copied >= least {
            return anyhow::Ok((copied, Instant::now(), [source.process.cpu_time()?, mirror.process.cpu_time()?]));
        }
        ensure!(Instant::now() < give_up_at, "the link stalls: {}", request(mirror.http, "GET /v1/links/bench", "")?);
        std::thread::sleep(POLL);
    };
    let ((first, began, before), (_, ended, after)) = (look_until(events * skipped + 1.0)?, look_until(events)?);
    let (moved, mirror_cpu) = (events - first, after[1] - before[1]);
    ensure!(moved > events / 4.0, "the backlog of {events} events is too small to measure");
    let figures = throughput(moved, moved / (ended - began).as_secs_f64(), EVENT_BYTES, after[0] - before[0]);
    Ok([figures, vec![("mirror_cpu_us", mirror_cpu.as_secs_f64() * 1e6 / moved)]].concat())
}

/// Starting the command line for each look would take the mirror's CPU.
fn request(node: SocketAddr, line: &str, body: &str) -> anyhow::Result<Value> {
    let (mut stream, mut answer) = (TcpStream::connect(node)?, String::new());
    let headers = format!("host: {node}\r\nconnection: close\r\ncontent-type: application/json");
    stream.write_all(
        format!("{line} HTTP/1.1\r\n{headers}\r\ncontent-length: {}\r\n\r\n{body}", body.len()).as_bytes(),
    )?;
    stream.read_to_string(&mut answer)?;
    Ok(serde_json::from_str(answer.split_once("\r\n\r\n").context("the answer has no body")?.1)?)
}

fn socket(address: SocketAddr) -> anyhow::Result<UdpSocket> {
    let socket = weirline_io::bind_udp(address)?;
    socket.set_read_timeout(Some(POLL * 10))?;
    Ok(socket)
}

/// Passes datagrams to `to` at once, and its answers back after [`DELAY`].
fn relay<'scope>(
    scope: &'scope Scope<'scope, '_>,
    front: &'scope UdpSocket,
    to: SocketAddr,
    is_over: &'scope AtomicBool,
    cpu: usize,
) -> anyhow::Result<()> {
    weirline_io::pin_thread(&[cpu])?;
    // The source's windows bound it.
    let (delay, delayed) = mpsc::channel::<(Instant, SocketAddr, Vec<u8>)>();
    scope.spawn(move || {
        for (due, client, datagram) in delayed {
            std::thread::sleep(due.saturating_duration_since(Instant::now()));
            let _ = front.send_to(&datagram, client);
        }
    });
    let (mut backs, mut buffer) = (HashMap::new(), vec![0; 1 << 16]);
    while !is_over.load(Ordering::Relaxed) {
        let Ok((length, client)) = front.recv_from(&mut buffer) else { continue };
        if let Entry::Vacant(entry) = backs.entry(client) {
            let (back, delay) = (entry.insert(socket((Ipv4Addr::LOCALHOST, 0).into())?).try_clone()?, delay.clone());
            scope.spawn(move || {
                let mut buffer = vec![0; 1 << 16];
                while !is_over.load(Ordering::Relaxed) {
                    if let Ok(length) = back.recv(&mut buffer) {
                        let _ = delay.send((Instant::now() + DELAY, client, buffer[..length].to_vec()));
                    }
                }
            });
        }
        backs[&client].send_to(&buffer[..length], to)?;
    }
    Ok(())
}
