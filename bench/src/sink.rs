//! The ceiling for ingest: a QUIC server that reads and discards, and a sender that keeps it busy.
//!
//! The sink runs on a pinned core with a node's transport settings, and the sender on tokio, as the SDK does. What a
//! node loses against it is the cost of everything above the transport.

use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use bytes::{Buf, Bytes};
use rustls::pki_types::{CertificateDer, PrivatePkcs8KeyDer};
use weirline_io::{Mailbox, QuicSettings, bind_udp, crypto_provider, mailbox, spawn, spawn_core};
use weirline_transport::{Admission, Connection, Mtu, RecvStream, SendStream, StreamError};
use weirline_wire::Source;

const HOST: &str = "localhost";
const CHUNKS_PER_READ: usize = 64;
const WRITE_BYTES: usize = 256 << 10;
/// The first byte of a stream says what the sink does with the rest.
const DISCARD: u8 = 0;
const ECHO: u8 = 1;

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
    /// The processor time that the sink has used since it started.
    pub sink_cpu: Duration,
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
        let (server, socket) =
            (settings.server_config(tls)?, bind_udp((Ipv4Addr::LOCALHOST, 0).into()).map_err(io::Error::other)?);
        let (address, transport, (stop, mut stopped)) = (socket.local_addr()?, settings.clone(), mailbox());
        let core = spawn_core("sink".into(), cpu, move || async move {
            let endpoint = transport.endpoint(socket, Some(server))?;
            spawn(async move {
                loop {
                    endpoint.accept(|| Admission::Accept).await.into_iter().for_each(|client| spawn(serve(client)));
                }
            });
            stopped.receive().await;
            Ok(())
        })?;
        Ok(Sink { address, certificate, settings, stop, core: Some(core) })
    }

    /// Sends on one stream for `duration`, from a new thread that is pinned to `cpu`.
    pub fn send(&self, cpu: usize, duration: Duration) -> io::Result<Transfer> {
        on_cpu(cpu, async || self.send_here(duration).await)
    }

    /// The median time from sending `bytes` to having them back, one exchange after another for `duration`.
    pub fn round_trip(&self, cpu: usize, bytes: usize, duration: Duration) -> io::Result<Duration> {
        on_cpu(cpu, async || {
            let (mut send, mut receive) = self.connect().await?.open_stream().await?;
            let (message, mut times, started) = (Bytes::from(vec![ECHO; bytes]), Vec::new(), Instant::now());
            while times.is_empty() || started.elapsed() < duration {
                let sent = Instant::now();
                send.write(&mut [message.clone()]).await.map_err(io::Error::other)?;
                read(&mut receive, bytes).await?;
                times.push(sent.elapsed());
            }
            times.sort();
            Ok(times[times.len() / 2])
        })
    }

    async fn connect(&self) -> io::Result<Connection> {
        let mut roots = rustls::RootCertStore::empty();
        roots.add(self.certificate.clone()).map_err(io::Error::other)?;
        let tls = rustls::ClientConfig::builder_with_provider(crypto_provider()).with_safe_default_protocol_versions();
        let tls = tls.map_err(io::Error::other)?.with_root_certificates(roots).with_no_client_auth();
        let endpoint = weirline_client::bind_endpoint(self.address, Mtu(self.settings.mtu))?;
        let connection = endpoint.connect(self.settings.client_config(tls)?, self.address, HOST)?;
        connection.established().await?;
        Ok(connection)
    }

    async fn send_here(&self, duration: Duration) -> io::Result<Transfer> {
        let connection = self.connect().await?;
        let (mut send, mut receive) = connection.open_stream().await?;
        let (chunk, started) = (Bytes::from(vec![DISCARD; WRITE_BYTES]), Instant::now());
        let mut sent_bytes = 0;
        while sent_bytes == 0 || started.elapsed() < duration {
            send.write(&mut [chunk.clone()]).await.map_err(io::Error::other)?;
            sent_bytes += WRITE_BYTES as u64;
        }
        send.finish();
        let mut answer = &read(&mut receive, 16).await?[..];
        let (bytes, cpu_ns) = (answer.get_u64_le(), answer.get_u64_le());
        let (elapsed, path) = (started.elapsed(), connection.stats().path);
        if bytes != sent_bytes {
            return Err(io::Error::other(format!("sent {sent_bytes} bytes, but the sink counted {bytes}")));
        }
        Ok(Transfer {
            bytes,
            elapsed,
            mtu: path.current_mtu,
            lost_packets: path.lost_packets,
            sink_cpu: Duration::from_nanos(cpu_ns),
        })
    }
}

impl Drop for Sink {
    fn drop(&mut self) {
        self.stop.send(());
        self.core.take().map(JoinHandle::join);
    }
}

fn on_cpu<T: Send>(cpu: usize, work: impl AsyncFnOnce() -> io::Result<T> + Send) -> io::Result<T> {
    let pinned = || {
        weirline_io::pin_thread(&[cpu])?;
        tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(work())
    };
    std::thread::scope(|scope| scope.spawn(pinned).join().expect("the sender does not panic"))
}

/// At least `length` bytes.
async fn read(stream: &mut RecvStream, length: usize) -> io::Result<Vec<u8>> {
    let (mut chunk, mut whole) = ([Bytes::new()], Vec::new());
    while whole.len() < length {
        stream.read(&mut chunk).await.map_err(io::Error::other)?.ok_or(io::ErrorKind::UnexpectedEof)?;
        whole.extend_from_slice(&chunk[0]);
    }
    Ok(whole)
}

async fn serve(connection: Connection) {
    while let Ok((send, receive)) = connection.accept_stream().await {
        spawn(async { _ = answer(send, receive).await });
    }
}

/// At the stream's end, it answers with the length and the processor time used.
async fn answer(mut send: SendStream, mut receive: RecvStream) -> Result<(), StreamError> {
    let (mut chunks, mut total_bytes, mut kind) = ([const { Bytes::new() }; CHUNKS_PER_READ], 0, None);
    while let Some(count) = receive.read(&mut chunks).await? {
        total_bytes += chunks[..count].iter().map(|chunk| chunk.len() as u64).sum::<u64>();
        if *kind.get_or_insert(chunks[0][0]) == ECHO {
            send.write(&mut chunks[..count]).await?;
        }
        chunks[..count].fill(Bytes::new());
        weirline_io::yield_if_needed().await;
    }
    let figures = [total_bytes, crate::thread_cpu_time().as_nanos() as u64].map(u64::to_le_bytes);
    send.write(&mut [Bytes::copy_from_slice(figures.as_flattened())]).await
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
