//! quinn on a core, and the transport settings that clients' ports, peers' ports and the bare sink all share.

use std::future::Future;
use std::io;
use std::net::UdpSocket;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use quinn::crypto::rustls::{QuicClientConfig, QuicServerConfig};
use quinn::{AsyncTimer, AsyncUdpSocket, Endpoint, EndpointConfig, MtuDiscoveryConfig, TransportConfig, VarInt};
use weirline_runtime::Queue;
use weirline_wire::Mtu;

use super::udp::CoreUdpSocket;
use crate::{Sleep, spawn_in};

/// What shapes a QUIC connection's speed and memory.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct QuicSettings {
    /// The largest UDP payload to send, within [`QuicSettings::MTU_RANGE`]. Path discovery works up to it.
    pub mtu: u16,
    /// What the other side may send on one stream before we have read it.
    pub stream_window_bytes: u32,
    /// The same over all of a connection's streams, and also what we keep unacknowledged.
    pub connection_window_bytes: u32,
    /// How many streams of each kind the other side may have open.
    pub streams: u32,
    /// The silence after which a connection is given up.
    pub idle_timeout: Duration,
    /// Where a stateless reset's key comes from. If it is kept across restarts, the other side learns from its
    /// first packet to the new process that its connection is gone.
    pub reset_secret: Option<[u8; 32]>,
}

impl Default for QuicSettings {
    fn default() -> QuicSettings {
        QuicSettings {
            mtu: Mtu::DEFAULT,
            stream_window_bytes: 8 << 20,
            connection_window_bytes: 16 << 20,
            streams: 1024,
            idle_timeout: Duration::from_secs(10),
            reset_secret: None,
        }
    }
}

impl QuicSettings {
    pub const MTU_RANGE: std::ops::RangeInclusive<u16> = Mtu::RANGE;

    pub fn transport(&self) -> TransportConfig {
        let mut discovery = MtuDiscoveryConfig::default();
        // A burst of loss under load looks like a path that has shrunk, so look again soon.
        discovery.upper_bound(self.mtu).minimum_change(4).black_hole_cooldown(Duration::from_secs(1));
        let mut transport = TransportConfig::default();
        transport
            .mtu_discovery_config(Some(discovery))
            .initial_rtt(Duration::from_millis(20))
            .stream_receive_window(self.stream_window_bytes.into())
            .receive_window(self.connection_window_bytes.into())
            .send_window(self.connection_window_bytes.into())
            .max_concurrent_bidi_streams(self.streams.into())
            .max_concurrent_uni_streams(self.streams.into())
            .max_idle_timeout(Some(VarInt::from_u32(self.idle_timeout.as_millis() as u32).into()))
            .keep_alive_interval(Some(self.idle_timeout / 4))
            .datagram_receive_buffer_size(None);
        transport
    }

    /// These settings around `tls`, which must allow TLS 1.3.
    pub fn server_config(&self, tls: rustls::ServerConfig) -> io::Result<quinn::ServerConfig> {
        let crypto = QuicServerConfig::try_from(tls).map_err(io::Error::other)?;
        let mut config = quinn::ServerConfig::with_crypto(Arc::new(crypto));
        config.transport_config(Arc::new(self.transport()));
        Ok(config)
    }

    /// These settings around `tls`, which must allow TLS 1.3.
    pub fn client_config(&self, tls: rustls::ClientConfig) -> io::Result<quinn::ClientConfig> {
        let crypto = QuicClientConfig::try_from(tls).map_err(io::Error::other)?;
        let mut config = quinn::ClientConfig::new(Arc::new(crypto));
        config.transport_config(Arc::new(self.transport()));
        Ok(config)
    }

    /// An endpoint on this core, over a socket from [`crate::bind_udp`]. Its drivers run in `queue`.
    pub fn endpoint(
        &self,
        socket: UdpSocket,
        server: Option<quinn::ServerConfig>,
        queue: Queue,
    ) -> io::Result<Endpoint> {
        let mtu = Mtu(self.mtu);
        let mut config = EndpointConfig::default();
        config.max_udp_payload_size(mtu.accepted_bytes()).map_err(io::Error::other)?;
        if let Some(secret) = self.reset_secret {
            // The endpoint answers only connection ids that it could have issued, so that key must last too.
            let key = |purpose: &[u8]| aws_lc_rs::hmac::sign(&hmac_key(&secret), purpose);
            let id_key =
                u64::from_le_bytes(*key(b"connection ids").as_ref().first_chunk().expect("a tag has 32 bytes"));
            config.reset_key(Arc::new(hmac_key(key(b"resets").as_ref())));
            config.cid_generator(move || Box::new(quinn_proto::HashedConnectionIdGenerator::from_key(id_key)));
        }
        Endpoint::new(config, server, socket, Arc::new(QuinnRuntime { queue, mtu }))
    }
}

fn hmac_key(bytes: &[u8]) -> aws_lc_rs::hmac::Key {
    aws_lc_rs::hmac::Key::new(aws_lc_rs::hmac::HMAC_SHA256, bytes)
}

#[derive(Debug)]
struct QuinnRuntime {
    queue: Queue,
    mtu: Mtu,
}

impl quinn::Runtime for QuinnRuntime {
    fn new_timer(&self, deadline: Instant) -> Pin<Box<dyn AsyncTimer>> {
        Box::pin(Sleep::until(deadline))
    }

    fn spawn(&self, future: Pin<Box<dyn Future<Output = ()> + Send>>) {
        spawn_in(self.queue, future);
    }

    fn wrap_udp_socket(&self, socket: UdpSocket) -> io::Result<Arc<dyn AsyncUdpSocket>> {
        Ok(CoreUdpSocket::new(socket, self.mtu, self.queue)?)
    }
}

impl AsyncTimer for Sleep {
    fn reset(self: Pin<&mut Self>, deadline: Instant) {
        Sleep::reset(self.get_mut(), deadline);
    }

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<()> {
        Future::poll(self, context)
    }
}
