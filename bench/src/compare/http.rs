//! JSON batches over HTTPS. The request is made once and its answers are not parsed, so the client is not the limit.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, ensure};
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use serde_json::json;

use super::node::{Node, TOPIC};
use super::results::{Figures, throughput};
use super::rig::Rig;
use super::{EVENT_BYTES, PARTITIONS};

const CONNECTIONS: usize = 32;
const BATCH_EVENTS: usize = 256;

pub(super) fn publish(rig: &Rig) -> anyhow::Result<Figures> {
    let node = Node::start_with_https(rig, PARTITIONS)?;
    node.warm_up("")?;
    let mut roots = rustls::RootCertStore::empty();
    roots.add(CertificateDer::from_pem_file(node.certificate.as_ref().context("the node has no certificate")?)?)?;
    let tls = rustls::ClientConfig::builder_with_provider(weirline_io::crypto_provider());
    let tls = Arc::new(tls.with_safe_default_protocol_versions()?.with_root_certificates(roots).with_no_client_auth());
    let (address, request) = (node.http, request(&node));

    let (stored, before, started) = (node.total("end_offset")?, node.process.cpu_time()?, Instant::now());
    let connection = || {
        let socket = TcpStream::connect(address)?;
        socket.set_nodelay(true)?;
        let session = rustls::ClientConnection::new(tls.clone(), address.ip().into())?;
        let mut stream = BufReader::new(rustls::StreamOwned::new(session, socket));
        while started.elapsed() < rig.duration {
            stream.get_mut().write_all(&request)?;
            stream.get_mut().flush()?;
            read_answer(&mut stream)?;
        }
        anyhow::Ok(())
    };
    rig.as_client(|| {
        std::thread::scope(|scope| {
            let threads: Vec<_> = (0..CONNECTIONS).map(|_| scope.spawn(connection)).collect();
            threads.into_iter().try_for_each(|thread| thread.join().expect("a connection does not panic"))
        })
    })?;
    let (elapsed, cpu) = (started.elapsed(), node.process.cpu_time()? - before);
    let events = node.total("end_offset")? - stored;
    Ok(throughput(events, events / elapsed.as_secs_f64(), EVENT_BYTES, cpu))
}

fn request(node: &Node) -> Vec<u8> {
    let event = |number: usize| {
        // The quotes count as data.
        let data: String = std::iter::repeat_with(fastrand::alphanumeric).take(EVENT_BYTES as usize - 2).collect();
        let id = format!("{number:016x}");
        json!({ "specversion": "1.0", "id": id, "source": "/weirline/bench", "type": "dev.weirline.bench", "data": data })
    };
    let body = json!(Vec::from_iter((0..BATCH_EVENTS).map(event))).to_string();
    let head =
        format!("POST /v1/topics/{TOPIC}/events HTTP/1.1\r\nhost: {}\r\ncontent-length: {}", node.http, body.len());
    format!("{head}\r\ncontent-type: application/cloudevents-batch+json\r\n\r\n{body}").into_bytes()
}

fn read_answer(stream: &mut impl BufRead) -> anyhow::Result<()> {
    let mut head = String::new();
    while !head.ends_with("\r\n\r\n") {
        ensure!(stream.read_line(&mut head)? > 0, "the node closed the connection");
    }
    ensure!(head.starts_with("HTTP/1.1 200"), "the node answered {head}");
    let length =
        head.lines().find_map(|line| line.strip_prefix("content-length: ")).context("an answer has no length")?;
    std::io::copy(&mut stream.take(length.parse()?), &mut std::io::sink())?;
    Ok(())
}
