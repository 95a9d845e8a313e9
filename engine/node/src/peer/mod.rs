//! The transport between nodes: QUIC from core to core, with one stream for each lane.
//!
//! It is lossy, ordered within a lane, and bounded: sending never waits, and what a stuck peer cannot take is dropped.
//! A core dials from the socket that it listens on, so all of a node's peer traffic carries its own peer address.

mod frame;
mod inbound;
mod link;
#[cfg(test)]
mod tests;

use std::cell::RefCell;
use std::collections::HashMap;
use std::io;
use std::net::UdpSocket;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use quinn::Endpoint;
use weirline_broker::Lane;
use weirline_io::{Queue, QuicSettings, Shutdown, sleep, spawn_in, timeout};

use self::link::Link;
pub(crate) use self::link::split_host_port;

pub(crate) const ALPN: &[u8] = b"weirline-peer";
/// How long the last frames, and then the word that we are gone, get to leave.
const CLOSE_WAIT: Duration = Duration::from_millis(20);
/// What may wait for the handshakes that have not been looked at.
const EARLY_BYTES: u64 = 4 << 20;

#[derive(Clone)]
pub(crate) struct PeerSettings {
    pub quic: QuicSettings,
    /// What may wait for one peer core in the bulk lane. The control lane gets a quarter of it.
    pub queue_bytes: usize,
    pub server: rustls::ServerConfig,
    pub client: rustls::ClientConfig,
}

/// One core's end of the transport.
pub(crate) struct Peers {
    endpoint: Endpoint,
    settings: PeerSettings,
    links: RefCell<HashMap<String, Rc<Link>>>,
    closed: Shutdown,
}

impl Peers {
    pub(crate) fn new(socket: UdpSocket, settings: PeerSettings) -> io::Result<Rc<Peers>> {
        // The bulk stream's window is below the connection's, so the control stream always finds room.
        assert!(settings.quic.stream_window_bytes < settings.quic.connection_window_bytes);
        let mut transport = settings.quic.transport();
        transport.max_concurrent_bidi_streams(0u32.into()).max_concurrent_uni_streams(2u32.into());
        let mut server = settings.quic.server_config(settings.server.clone())?;
        server.transport_config(Arc::new(transport)).migration(false);
        server.max_incoming(inbound::MAX_HANDSHAKES).incoming_buffer_size_total(EARLY_BYTES);
        let mut endpoint = settings.quic.endpoint(socket, Some(server), Queue::Consensus)?;
        let dialling = QuicSettings { streams: 0, ..settings.quic.clone() };
        endpoint.set_default_client_config(dialling.client_config(settings.client.clone())?);
        Ok(Rc::new(Peers { endpoint, settings, links: RefCell::default(), closed: Shutdown::new() }))
    }

    /// Starts handing the frames that arrive to `deliver`.
    pub(crate) fn listen(&self, deliver: impl Fn(Bytes) + 'static) {
        let handshake_limit = self.settings.quic.idle_timeout * 5;
        spawn_in(Queue::Consensus, inbound::accept(self.endpoint.clone(), handshake_limit, Box::new(deliver)));
    }

    /// Queues `frame` for the core at `peer` (`host:port`), and says whether there was room.
    pub(crate) fn send(self: &Rc<Self>, peer: &str, lane: Lane, frame: Vec<Bytes>) -> bool {
        let known = self.links.borrow().get(peer).cloned();
        known.unwrap_or_else(|| self.open_link(peer)).push(lane, frame)
    }

    fn open_link(self: &Rc<Self>, peer: &str) -> Rc<Link> {
        let link = Link::new(peer, &self.settings);
        self.links.borrow_mut().insert(peer.into(), link.clone());
        let (peers, peer, running) = (self.clone(), peer.to_owned(), link.clone());
        spawn_in(Queue::Consensus, async move {
            peers.closed.until(running.run(&peers.endpoint)).await;
            peers.links.borrow_mut().remove(&peer);
        });
        link
    }

    /// Tells every peer that this core is gone, so that none waits for a timeout.
    pub(crate) async fn close(&self) {
        sleep(CLOSE_WAIT).await;
        self.closed.trigger();
        self.endpoint.close(0u32.into(), b"the node is stopping");
        timeout(CLOSE_WAIT, self.endpoint.wait_idle()).await;
    }
}
