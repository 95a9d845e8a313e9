//! What the adapters over TCP need from a core: a connection, with or without TLS, and for hyper a timer.

use std::io::{self, BufRead, IoSlice};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use futures_rustls::{TlsAcceptor, TlsConnector, TlsStream};
use futures_util::{AsyncRead, AsyncWrite};
use rustls::pki_types::{CertificateDer, ServerName};

use super::TcpStream;
use super::read_ahead::ReadAhead;
use crate::{Sleep, sleep};

/// What one read for hyper takes from TLS. Its buffer grows to twice that.
const TLS_READ_BYTES: usize = 64 << 10;

/// A connection. Handshakes have no deadline of their own: the caller sets one.
pub struct Stream(Transport);

enum Transport {
    Plain(TcpStream),
    Tls(Box<TlsStream<ReadAhead>>),
}

impl Stream {
    pub fn plain(tcp: TcpStream) -> Stream {
        Stream(Transport::Plain(tcp))
    }

    /// The server's side of a connection, after the TLS handshake if there is a configuration.
    pub async fn accept(tcp: TcpStream, tls: Option<Arc<rustls::ServerConfig>>) -> io::Result<Stream> {
        let Some(config) = tls else { return Ok(Stream::plain(tcp)) };
        Ok(Stream(Transport::Tls(Box::new(TlsAcceptor::from(config).accept(ReadAhead::new(tcp)).await?.into()))))
    }

    /// The client's side of a TLS connection to `host`.
    pub async fn connect_tls(tcp: TcpStream, config: Arc<rustls::ClientConfig>, host: &str) -> io::Result<Stream> {
        let name = ServerName::try_from(host.trim_start_matches('[').trim_end_matches(']').to_owned())
            .map_err(|error| io::Error::new(io::ErrorKind::InvalidInput, error))?;
        Ok(Stream(Transport::Tls(Box::new(
            TlsConnector::from(config).connect(name, ReadAhead::new(tcp)).await?.into(),
        ))))
    }

    /// The chain that the other side presented, its own certificate first.
    pub fn peer_certificates(&self) -> Option<&[CertificateDer<'static>]> {
        match &self.0 {
            Transport::Plain(_) => None,
            Transport::Tls(tls) => tls.get_ref().1.peer_certificates(),
        }
    }

    /// Appends up to `most` bytes to `buffer`, and says how many: none at the end of the input.
    pub fn poll_append(
        &mut self,
        context: &mut Context<'_>,
        buffer: &mut Vec<u8>,
        most: usize,
    ) -> Poll<io::Result<usize>> {
        match &mut self.0 {
            Transport::Plain(tcp) => tcp.poll_append(context, buffer, most),
            Transport::Tls(tls) => poll_record(tls, context, most, |bytes| buffer.extend_from_slice(bytes)),
        }
    }

    pub fn poll_write_parts(&mut self, context: &mut Context<'_>, parts: &[IoSlice<'_>]) -> Poll<io::Result<usize>> {
        Pin::new(self).writer().poll_write_vectored(context, parts)
    }

    /// Ready once the socket has all that was written.
    pub fn poll_sent(&mut self, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(self).writer().poll_flush(context)
    }

    fn writer(self: Pin<&mut Self>) -> Pin<&mut (dyn AsyncWrite + Unpin)> {
        match &mut self.get_mut().0 {
            Transport::Plain(tcp) => Pin::new(tcp),
            Transport::Tls(tls) => Pin::new(tls),
        }
    }
}

/// Hands up to `most` bytes of one record to `put`, and says how many.
fn poll_record(
    tls: &mut TlsStream<ReadAhead>,
    context: &mut Context<'_>,
    most: usize,
    mut put: impl FnMut(&[u8]),
) -> Poll<io::Result<usize>> {
    // One byte has a record opened. The rest is then taken from where it lies, into memory that was not zeroed.
    let mut first = [0];
    tls.get_mut().0.wanted_bytes = most;
    if most == 0 || ready!(Pin::new(&mut *tls).poll_read(context, &mut first))? == 0 {
        return Poll::Ready(Ok(0));
    }
    put(&first);
    let mut opened = match tls {
        TlsStream::Client(tls) => tls.get_mut().1.reader(),
        TlsStream::Server(tls) => tls.get_mut().1.reader(),
    };
    let rest = opened.fill_buf().unwrap_or_default();
    let count = rest.len().min(most - 1);
    put(&rest[..count]);
    opened.consume(count);
    Poll::Ready(Ok(1 + count))
}

impl hyper::rt::Read for Stream {
    fn poll_read(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        mut cursor: hyper::rt::ReadBufCursor<'_>,
    ) -> Poll<io::Result<()>> {
        match &mut self.get_mut().0 {
            Transport::Plain(tcp) => {
                // SAFETY: only initialised bytes are written to this memory.
                let filled = ready!(tcp.poll_read_uninit(context, unsafe { cursor.as_mut() }))?;
                // SAFETY: the read initialised the first `filled` bytes.
                unsafe { cursor.advance(filled) };
            }
            Transport::Tls(tls) => {
                let mut left = cursor.remaining().min(TLS_READ_BYTES);
                left -= ready!(poll_record(tls, context, left, |bytes| cursor.put_slice(bytes)))?;
                // What has been read ahead needs no system call. After a fault in it, TLS takes nothing more.
                while tls.get_ref().0.has_bytes()
                    && let Poll::Ready(Ok(count @ 1..)) =
                        poll_record(tls, context, left, |bytes| cursor.put_slice(bytes))
                {
                    left -= count;
                }
            }
        }
        Poll::Ready(Ok(()))
    }
}

impl hyper::rt::Write for Stream {
    fn poll_write(self: Pin<&mut Self>, context: &mut Context<'_>, buffer: &[u8]) -> Poll<io::Result<usize>> {
        self.writer().poll_write(context, buffer)
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffers: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        self.writer().poll_write_vectored(context, buffers)
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.writer().poll_flush(context)
    }

    fn poll_shutdown(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.writer().poll_close(context)
    }
}

/// This core's timers, for hyper's deadlines.
#[derive(Clone, Copy, Debug, Default)]
pub struct HyperTimer;

impl hyper::rt::Sleep for Sleep {}

impl hyper::rt::Timer for HyperTimer {
    fn sleep(&self, duration: Duration) -> Pin<Box<dyn hyper::rt::Sleep>> {
        Box::pin(sleep(duration))
    }

    fn sleep_until(&self, deadline: Instant) -> Pin<Box<dyn hyper::rt::Sleep>> {
        Box::pin(Sleep::until(deadline))
    }
}
