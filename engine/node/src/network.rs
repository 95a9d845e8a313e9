//! The engine's [`Network`]: a mailbox for each core of this node, and the peer transport for all others.

use std::rc::Rc;

use bytes::Bytes;
use weirline_broker::{Job, Lane, Network};
use weirline_io::Mailbox;
use weirline_record::CoreId;

use crate::peer::Peers;

pub(crate) struct RealNetwork {
    pub cores: Vec<Mailbox<Job>>,
    /// A node that stands alone has none.
    pub peers: Option<Rc<Peers>>,
}

impl Network for RealNetwork {
    fn send_local(&self, core: CoreId, job: Job) {
        // Another node may still believe in a core that a restart with fewer of them has taken away.
        if let Some(mailbox) = self.cores.get(usize::from(core.0)) {
            mailbox.send(job);
        }
    }

    fn send_remote(&self, peer: &str, lane: Lane, frame: Vec<Bytes>) {
        if !self.peers.as_ref().is_some_and(|peers| peers.send(peer, lane, frame)) {
            tracing::debug!(peer, ?lane, "dropped a frame for a peer that is not keeping up");
        }
    }
}
