//! The ceiling for ingest: a QUIC server that reads and discards, and a sender that keeps it busy.
//!
//! The sink runs on a pinned core with a node's transport settings, and the sender on tokio, as the SDK does. What a
//! node loses against it is the cost of everything above the transport.

use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use bytes::Bytes;
use quinn::{Endpoint, EndpointConfig, Incoming, RecvStream, SendStream, TokioRuntime};
use rustls::pki_types::{CertificateDer, PrivatePkcs8KeyDer};
use weirline_io::{Mailbox, Queue, QuicSettings, bind_udp, crypto_provider, mailbox, spawn, spawn_core};

const HOST: &str = "localhost";
const CHUNKS_PER_READ: usize = 64;
const WRITE_BYTES: usize = 256 << 10;

/// A running sink on a free loopback port. Dropping it stops it.
pub struct Sink {
    pub address: SocketAddr,
    certificate: CertificateDer<'static>,
    settings: QuicSettings,
    stop: Mailbox<()>,
    core: Option<JoinHandle<io::Result<()>>>,
}

/// What one run of the sender achieved.
#[derive(Clone, Copy, Debug)]
pub struct Transfer {
    /// As counted by the sink.
    pub bytes: u64,
    /// From the first write until the sink's count came back.
    pub elapsed: Duration,
    /// The path's MTU at the end.
    pub mtu: u16,
    pub lost_packets: u64,
}

impl Transfer {
    /// In millions of bytes a second.
    pub fn mb_per_s(&self) -> f64 {
        self.bytes as f64 / 1e6 / self.elapsed.as_secs_f64()
    }
}

impl Sink {
    pub fn start(cpu: usize, settings: QuicSettings) -> io::Result<Sink> {
        let made = rcgen::generate_simple_self_signed([HOST.to_owned()]).map_err(io::Error::other)?;
        let (certificate, key) = (made.cert.der().clone(), PrivatePkcs8KeyDer::from(made.signing_key.serialize_der()));
        let tls = rustls::ServerConfig::builder_with_provider(crypto_provider())
            .with_safe_default_protocol_versions()
            .and_then(|builder| builder.with_no_client_auth().with_single_cert(vec![certificate.clone()], key.into()))
            .map_err(io::Error::other)?;
        let (server, socket) = (settings.server_config(tls)?, loopback_socket()?);
        let (address, transport, (stop, mut stopped)) = (socket.local_addr()?, settings.clone(), mailbox());
        let core = spawn_core("sink".into(), cpu, move || async move {
            let endpoint = transport.endpoint(socket, Some(server), Queue::Data)?;
            spawn(async move {
                while let Some(incoming) = endpoint.accept().await {
                    spawn(async { _ = serve(incoming).await });
                }
            });
            stopped.receive().await;
            Ok(())
        })?;
        Ok(Sink { address, certificate, settings, stop, core: Some(core) })
    }

    /// Sends on one stream for `duration`, from a new thread that is pinned to `cpu`.
    pub fn send(&self, cpu: usize, duration: Duration) -> io::Result<Transfer> {
        let sender = || {
            weirline_io::pin_thread(&[cpu])?;
            tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(self.send_here(duration))
        };
        std::thread::scope(|scope| scope.spawn(sender).join().expect("the sender does not panic"))
    }

    async fn send_here(&self, duration: Duration) -> io::Result<Transfer> {
        let mut roots = rustls::RootCertStore::empty();
        roots.add(self.certificate.clone()).map_err(io::Error::other)?;
        let tls = rustls::ClientConfig::builder_with_provider(crypto_provider()).with_safe_default_protocol_versions();
        let tls = tls.map_err(io::Error::other)?.with_root_certificates(roots).with_no_client_auth();
        let endpoint = Endpoint::new(EndpointConfig::default(), None, loopback_socket()?, Arc::new(TokioRuntime))?;
        let connecting = endpoint.connect_with(self.settings.client_config(tls)?, self.address, HOST);
        let connection = connecting.map_err(io::Error::other)?.await?;
        let (mut send, mut receive) = connection.open_bi().await?;

        let (chunk, started) = (Bytes::from(vec![0x5a; WRITE_BYTES]), Instant::now());
        let mut sent_bytes = 0;
        while sent_bytes == 0 || started.elapsed() < duration {
            send.write_chunk(chunk.clone()).await?;
            sent_bytes += WRITE_BYTES as u64;
        }
        send.finish()?;
        let mut count = [0; 8];
        receive.read_exact(&mut count).await.map_err(io::Error::other)?;
        let (bytes, elapsed, path) = (u64::from_le_bytes(count), started.elapsed(), connection.stats().path);
        if bytes != sent_bytes {
            return Err(io::Error::other(format!("sent {sent_bytes} bytes, but the sink counted {bytes}")));
        }
        Ok(Transfer { bytes, elapsed, mtu: path.current_mtu, lost_packets: path.lost_packets })
    }
}

impl Drop for Sink {
    fn drop(&mut self) {
        self.stop.send(());
        self.core.take().map(JoinHandle::join);
    }
}

fn loopback_socket() -> io::Result<std::net::UdpSocket> {
    bind_udp((Ipv4Addr::LOCALHOST, 0).into()).map_err(io::Error::other)
}

async fn serve(incoming: Incoming) -> io::Result<()> {
    let connection = incoming.await?;
    loop {
        let (send, receive) = connection.accept_bi().await?;
        spawn(async { _ = discard(send, receive).await });
    }
}

/// Reads a stream to its end, and answers with its length.
async fn discard(mut send: SendStream, mut receive: RecvStream) -> io::Result<()> {
    let (mut chunks, mut total_bytes) = ([const { Bytes::new() }; CHUNKS_PER_READ], 0);
    while let Some(count) = receive.read_chunks(&mut chunks).await? {
        total_bytes += chunks[..count].iter_mut().map(|chunk| std::mem::take(chunk).len() as u64).sum::<u64>();
        weirline_io::yield_if_needed().await;
    }
    send.write_all(&total_bytes.to_le_bytes()).await?;
    Ok(send.finish()?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_sink_counts_what_was_sent() {
        let cpu = weirline_io::allowed_cpus().unwrap()[0];
        let transfer = Sink::start(cpu, QuicSettings::default()).unwrap().send(cpu, Duration::ZERO).unwrap();
        assert_eq!(transfer.bytes, WRITE_BYTES as u64);
    }
}
