//! What one core can ask of another. Each part declares its own requests, and serves them.

use bytes::Bytes;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use weirline_runtime::Queue;

/// A request to a core of this node or of another. Within a node it is handed over as it is, and never serialised.
pub trait Request: Clone + Serialize + DeserializeOwned + Send + 'static {
    /// Stands for it on the wire, so it never changes: the part, a dot, and a verb.
    const NAME: &'static str;
    /// Whether it may come from a node that has not joined.
    const OPEN_TO_STRANGERS: bool = false;
    /// Where it is served when it comes from another node.
    const QUEUE: Queue = Queue::Data;

    type Response: Serialize + DeserializeOwned + Send + 'static;

    /// A field that serde skips, and that travels beside the head without being copied.
    fn payload(&mut self) -> Option<&mut Vec<Bytes>> {
        None
    }

    /// As [`Request::payload`].
    fn response_payload(_response: &mut Self::Response) -> Option<&mut Vec<Bytes>> {
        None
    }
}

/// To a seed: has it joined a cluster?
#[derive(Clone, Serialize, Deserialize)]
pub struct Probe;

#[derive(Serialize, Deserialize)]
pub struct Probed {
    pub joined: bool,
    pub last_incarnation: u32,
}

impl Request for Probe {
    const NAME: &'static str = "core.probe";
    const OPEN_TO_STRANGERS: bool = true;
    type Response = Probed;
}
