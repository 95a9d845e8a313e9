//! The way from one core to another, as the engine sees it.

use bytes::Bytes;
use weirline_control::Profile;
use weirline_record::CoreId;
use weirline_runtime::Job;

/// Traffic between two nodes is split so that a heartbeat never queues behind a batch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Lane {
    Control,
    Bulk,
}

pub trait Network {
    /// Delivers every job, in order for each pair of cores, and never inside this call.
    fn send_local(&self, core: CoreId, job: Job);
    /// Sends the parts of `frame`, joined, to the [`Peers::receive`](crate::Peers::receive) of the core at
    /// `peer` (`host:port`). It may be lost.
    fn send_remote(&self, peer: &str, lane: Lane, frame: Vec<Bytes>);
}

/// The address of a core, given that of its node's core 0.
pub fn core_endpoint(first: &str, core: CoreId) -> Option<String> {
    let (host, port) = first.rsplit_once(':')?;
    Some(format!("{host}:{}", port.parse::<u16>().ok()?.checked_add(core.0)?))
}

/// A node's HTTP base URL, without a trailing slash.
pub fn base_url(profile: &Profile) -> String {
    format!("{}://{}", if profile.https { "https" } else { "http" }, profile.http)
}
