//! A QUIC endpoint on a core, with the transport settings that clients' ports and the bare sink share.

use std::io;
use std::net::UdpSocket;
use std::os::fd::AsRawFd;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use socket2::SockRef;
use weirline_transport::{
    ClientConfig, Endpoint, HashedConnectionIdGenerator, Host, Mtu, QuicClientConfig, QuicServerConfig, ServerConfig,
    TransportConfig, VarInt,
};

use crate::readiness::{Interest, Readiness};
use crate::{Sleep, spawn};

/// The most that a connection may have on its way in each direction.
const WINDOW_BYTES: u32 = 8 << 20;

/// What shapes an endpoint's connections.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct QuicSettings {
    /// The largest UDP payload to send, within [`QuicSettings::MTU_RANGE`]. Path discovery works up to it.
    pub mtu: u16,
    /// The silence after which a connection is given up.
    pub idle_timeout: Duration,
    /// Where a stateless reset's key comes from. If it is kept across restarts, the other side learns from its
    /// first packet to the new process that its connection is gone.
    pub reset_secret: Option<[u8; 32]>,
}

impl Default for QuicSettings {
    fn default() -> QuicSettings {
        QuicSettings { mtu: Mtu::DEFAULT, idle_timeout: Duration::from_secs(10), reset_secret: None }
    }
}

impl QuicSettings {
    pub const MTU_RANGE: std::ops::RangeInclusive<u16> = Mtu::RANGE;

    pub fn transport(&self) -> TransportConfig {
        let mut transport = Mtu(self.mtu).transport_config();
        transport
            .stream_receive_window(WINDOW_BYTES.into())
            .receive_window(WINDOW_BYTES.into())
            .send_window(WINDOW_BYTES.into())
            .max_idle_timeout(Some(VarInt::from_u32(self.idle_timeout.as_millis() as u32).into()))
            .keep_alive_interval(Some(self.idle_timeout / 4));
        transport
    }

    /// These settings around `tls`, which must allow TLS 1.3.
    pub fn server_config(&self, tls: rustls::ServerConfig) -> io::Result<ServerConfig> {
        let crypto = QuicServerConfig::try_from(tls).map_err(io::Error::other)?;
        let mut config = ServerConfig::with_crypto(Arc::new(crypto));
        config.transport_config(Arc::new(self.transport()));
        Ok(config)
    }

    /// These settings around `tls`, which must allow TLS 1.3.
    pub fn client_config(&self, tls: rustls::ClientConfig) -> io::Result<ClientConfig> {
        let crypto = QuicClientConfig::try_from(tls).map_err(io::Error::other)?;
        let mut config = ClientConfig::new(Arc::new(crypto));
        config.transport_config(Arc::new(self.transport()));
        Ok(config)
    }

    /// An endpoint on this core, over a socket from [`crate::bind_udp`].
    pub fn endpoint(&self, socket: UdpSocket, server: Option<ServerConfig>) -> io::Result<Endpoint> {
        let mut config = Mtu(self.mtu).endpoint_config();
        if let Some(secret) = self.reset_secret {
            // The endpoint answers only connection ids that it could have issued, so that key must last too.
            let key = |purpose: &[u8]| aws_lc_rs::hmac::sign(&hmac_key(&secret), purpose);
            let id_key =
                u64::from_le_bytes(*key(b"connection ids").as_ref().first_chunk().expect("a tag has 32 bytes"));
            config.reset_key(Arc::new(hmac_key(key(b"resets").as_ref())));
            config.cid_generator(move || Box::new(HashedConnectionIdGenerator::from_key(id_key)));
        }
        let readable = Readiness::new(socket.as_raw_fd(), Interest::Read)?;
        let writable = Readiness::new(socket.as_raw_fd(), Interest::Write)?;
        let (endpoint, driver) = Endpoint::new(CoreHost { readable, writable, timer: None, socket }, config, server)?;
        spawn(driver.run());
        Ok(endpoint)
    }
}

fn hmac_key(bytes: &[u8]) -> aws_lc_rs::hmac::Key {
    aws_lc_rs::hmac::Key::new(aws_lc_rs::hmac::HMAC_SHA256, bytes)
}

/// The waits are dropped before their socket.
struct CoreHost {
    readable: Readiness,
    writable: Readiness,
    timer: Option<(Instant, Sleep)>,
    socket: UdpSocket,
}

impl Host for CoreHost {
    fn socket(&self) -> SockRef<'_> {
        SockRef::from(&self.socket)
    }

    fn poll_read(
        &mut self,
        context: &mut Context<'_>,
        mut attempt: impl FnMut(SockRef<'_>) -> io::Result<()>,
    ) -> Poll<()> {
        // Under a flood this is the core's inner loop, and a finished write should not wait for it to end.
        crate::disk::collect_completions();
        self.readable.poll_io(context, || attempt(SockRef::from(&self.socket))).map(drop)
    }

    fn poll_write(
        &mut self,
        context: &mut Context<'_>,
        mut attempt: impl FnMut(SockRef<'_>) -> io::Result<()>,
    ) -> Poll<()> {
        self.writable.poll_io(context, || attempt(SockRef::from(&self.socket))).map(drop)
    }

    fn poll_timer(&mut self, context: &mut Context<'_>, deadline: Instant) -> Poll<()> {
        self.timer.take_if(|(set, _)| *set != deadline);
        Pin::new(&mut self.timer.get_or_insert_with(|| (deadline, Sleep::until(deadline))).1).poll(context)
    }

    fn yield_now() -> impl Future<Output = ()> + Send {
        futures_lite::future::yield_now()
    }
}
