//! A handle to a connection. When it, its clones and its streams are all gone, the connection closes with code 0.

use std::net::SocketAddr;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use bytes::Bytes;
use quinn_proto::{ConnectionError, ConnectionStats, Dir, StreamId};
use rustls::pki_types::CertificateDer;

use crate::link::{Link, watch};
use crate::{RecvStream, SendStream, lock};

#[derive(Clone)]
pub struct Connection(Arc<Owner>);

struct Owner(Arc<Mutex<Link>>);

impl Drop for Owner {
    fn drop(&mut self) {
        lock(&self.0).close(0u8.into(), Bytes::new());
    }
}

impl Connection {
    pub(crate) fn new(link: Arc<Mutex<Link>>) -> Connection {
        Connection(Arc::new(Owner(link)))
    }

    pub(crate) fn link(&self) -> MutexGuard<'_, Link> {
        lock(&self.0.0)
    }

    /// Ends when the handshake has.
    pub async fn established(&self) -> Result<(), ConnectionError> {
        self.until(|link| if link.is_established { Some(Ok(())) } else { link.error.clone().map(Err) }).await
    }

    /// Waits until the other end allows one more stream. It learns of the stream with its first bytes.
    pub async fn open_stream(&self) -> Result<(SendStream, RecvStream), ConnectionError> {
        let opened = self.until(|link| link.check().map(|()| link.quic.streams().open(Dir::Bi)).transpose());
        Ok(self.halves(opened.await?))
    }

    /// The next stream that the other end has opened, also if the connection has ended since.
    pub async fn accept_stream(&self) -> Result<(SendStream, RecvStream), ConnectionError> {
        let accepted = self.until(|link| link.quic.streams().accept(Dir::Bi).map(Ok).or(link.error.clone().map(Err)));
        Ok(self.halves(accepted.await?))
    }

    pub async fn closed(&self) -> ConnectionError {
        self.until(|link| link.error.clone()).await
    }

    pub fn close_reason(&self) -> Option<ConnectionError> {
        self.link().error.clone()
    }

    /// Ends it at once. What has not arrived by then is lost.
    pub fn close(&self, code: u32, reason: &[u8]) {
        self.link().close(code.into(), Bytes::copy_from_slice(reason));
    }

    pub fn remote_address(&self) -> SocketAddr {
        self.link().quic.remote_address()
    }

    /// The chain that the other end presented, its own certificate first.
    pub fn peer_certificates(&self) -> Option<Vec<CertificateDer<'static>>> {
        Some(*self.link().quic.crypto_session().peer_identity()?.downcast().ok()?)
    }

    pub fn stats(&self) -> ConnectionStats {
        self.link().quic.stats()
    }

    /// The shortest round trip so far, which is the path's own, with no queue in it.
    pub fn least_round_trip(&self) -> Duration {
        self.link().quic.min_rtt()
    }

    /// How many streams the other end may have open.
    pub fn set_stream_limit(&self, streams: u32) {
        self.change(|quic| quic.set_max_concurrent_streams(Dir::Bi, streams.into()));
    }

    /// What the other end may send before we have read it. What was granted shrinks only as it is used.
    pub fn set_receive_window(&self, bytes: u32) {
        self.change(|quic| quic.set_receive_window(bytes.into()));
    }

    /// Lets `extra_bytes` more come than the `window_bytes` that are set, and takes them back as they are read.
    pub fn widen_receive_window_once(&self, window_bytes: u32, extra_bytes: u32) {
        self.change(|quic| {
            quic.set_receive_window(window_bytes.saturating_add(extra_bytes).into());
            quic.set_receive_window(window_bytes.into());
        });
    }

    /// What we keep unacknowledged before a write waits.
    pub fn set_send_window(&self, bytes: u32) {
        self.change(|quic| quic.set_send_window(bytes.into()));
    }

    fn change(&self, action: impl FnOnce(&mut quinn_proto::Connection)) {
        let mut link = self.link();
        action(&mut link.quic);
        link.queue();
    }

    fn halves(&self, id: StreamId) -> (SendStream, RecvStream) {
        (SendStream::new(self.clone(), id), RecvStream::new(self.clone(), id))
    }

    async fn until<T>(&self, look: impl FnMut(&mut Link) -> Option<T>) -> T {
        watch(&self.0.0, |it| &mut it.watchers, look).await
    }
}
