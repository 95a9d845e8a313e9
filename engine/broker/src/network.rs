//! The way from one core to another, as the engine sees it.

use std::rc::Rc;

use bytes::Bytes;
use weirline_record::CoreId;

use crate::shard::Shard;

/// Traffic between two nodes is split so that a heartbeat never queues behind a batch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Lane {
    Control,
    Bulk,
}

type Work = dyn FnOnce(&Rc<Shard>) + Send;

/// Work for another core of this node. Hand it to that core's [`Engine::run_job`](crate::Engine::run_job).
pub struct Job(pub(crate) Box<Work>);

pub trait Network {
    /// Delivers every job, in order for each pair of cores, and never inside this call.
    fn send_local(&self, core: CoreId, job: Job);
    /// Sends the parts of `frame`, joined, to the [`Engine::receive_frame`](crate::Engine::receive_frame) of the core at
    /// `peer` (`host:port`). It may be lost.
    fn send_remote(&self, peer: &str, lane: Lane, frame: Vec<Bytes>);
}

/// The address of a core, given that of its node's core 0.
pub(crate) fn core_endpoint(first: &str, core: CoreId) -> Option<String> {
    let (host, port) = first.rsplit_once(':')?;
    Some(format!("{host}:{}", port.parse::<u16>().ok()?.checked_add(core.0)?))
}
