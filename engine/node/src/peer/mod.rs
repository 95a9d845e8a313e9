//! The transport between nodes: TLS over TCP from core to core, with a connection for each lane and direction.
//!
//! It is lossy, ordered within a lane, and bounded: sending never waits, and what a stuck peer cannot take is dropped.
//! A core dials from the IP address that it listens on, so all of a node's peer traffic carries its own peer address.

mod dial;
mod hello;
mod inbound;
mod link;
pub(crate) mod signpost;
#[cfg(test)]
mod tests;

use std::cell::RefCell;
use std::collections::HashMap;
use std::io;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use weirline_broker::Lane;
use weirline_core::Pieces;
use weirline_io::{Queue, Shutdown, TcpListener, sleep, spawn_in};

use self::dial::Dialler;
pub(crate) use self::dial::split_host_port;
use self::link::Link;

pub(crate) const ALPN: &[u8] = b"weirline-peer";
/// How long the last frames get to leave.
const CLOSE_WAIT: Duration = Duration::from_millis(20);

#[derive(Clone)]
pub(crate) struct PeerSettings {
    /// The silence after which a connection is given up, and how long frames wait for one.
    pub timeout: Duration,
    /// What may wait for one peer core in the bulk lane. The control lane gets a quarter of it.
    pub queue_bytes: usize,
    /// No other core has it, and this one has it again after a restart.
    pub identity: [u8; 32],
    pub server: Arc<rustls::ServerConfig>,
    pub client: Arc<rustls::ClientConfig>,
}

/// One core's end of the transport.
pub(crate) struct Peers {
    listener: TcpListener,
    settings: PeerSettings,
    /// By lane, and then by peer.
    links: [RefCell<HashMap<String, Rc<Link>>>; 2],
    closed: Shutdown,
}

impl Peers {
    pub(crate) fn new(socket: std::net::TcpListener, settings: PeerSettings) -> io::Result<Rc<Peers>> {
        let listener = TcpListener::new(socket)?;
        Ok(Rc::new(Peers { listener, settings, links: Default::default(), closed: Shutdown::new() }))
    }

    /// Starts handing the frames that arrive to `deliver`.
    pub(crate) fn listen(self: &Rc<Self>, deliver: impl Fn(Pieces) + 'static) {
        let peers = self.clone();
        spawn_in(Queue::Consensus, async move {
            let Peers { listener, settings, closed, .. } = &*peers;
            closed.until(inbound::accept(listener, settings, closed, Box::new(deliver))).await;
        });
    }

    /// Queues `frame` for the core at `peer` (`host:port`), and says whether there was room.
    pub(crate) fn send(self: &Rc<Self>, peer: &str, lane: Lane, frame: Vec<Bytes>) -> bool {
        let known = self.links[lane as usize].borrow().get(peer).cloned();
        known.unwrap_or_else(|| self.open_link(peer, lane)).push(frame)
    }

    fn open_link(self: &Rc<Self>, peer: &str, lane: Lane) -> Rc<Link> {
        let dialler = Dialler::new(self.listener.local_addr().ip(), peer, lane, &self.settings);
        let link = Rc::new(Link::new(dialler, &self.settings));
        self.links[lane as usize].borrow_mut().insert(peer.into(), link.clone());
        let (peers, peer, running) = (self.clone(), peer.to_owned(), link.clone());
        spawn_in(Queue::Consensus, async move {
            peers.closed.until(running.run()).await;
            peers.links[lane as usize].borrow_mut().remove(&peer);
        });
        link
    }

    /// Ends every connection, so that no peer waits for a timeout.
    pub(crate) async fn close(&self) {
        sleep(CLOSE_WAIT).await;
        self.closed.trigger();
    }
}
