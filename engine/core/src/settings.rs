//! The settings that every part of the engine shares.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use weirline_record::NodeId;
use weirline_replica::RaftSettings;

#[derive(Clone)]
pub struct Settings {
    pub node: NodeId,
    pub cores: u16,
    /// One for each device. The first also holds the node's identity and the control log.
    pub data_dirs: Vec<PathBuf>,
    /// The `host:port` at which other nodes reach the first core.
    pub peer: String,
    /// The peer address of each founding node; `None` for a node that stands alone.
    pub seeds: Option<BTreeMap<NodeId, String>>,
    /// A log's segment is sealed at this size, at the latest.
    pub segment_bytes: u64,
    pub timing: Timing,
    pub raft: RaftSettings,
}

/// The `[timing]` table of the node's file.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Timing {
    /// How often a node renews its session with the metadata leader.
    pub heartbeat_ms: u64,
    /// How long after sending a renewal that was granted a node goes on delivering.
    pub lease_ms: u64,
    /// How long a node may be silent before its leases go to others. Its excess over `lease_ms` absorbs clock drift.
    pub expiry_ms: u64,
    /// How long a request waits for a leader or a majority before it fails.
    pub request_timeout_ms: u64,
}

impl Default for Timing {
    fn default() -> Timing {
        Timing { heartbeat_ms: 250, lease_ms: 1_400, expiry_ms: 1_600, request_timeout_ms: 5_000 }
    }
}

impl Timing {
    pub fn heartbeat(&self) -> Duration {
        Duration::from_millis(self.heartbeat_ms)
    }

    pub fn lease(&self) -> Duration {
        Duration::from_millis(self.lease_ms)
    }

    pub fn expiry(&self) -> Duration {
        Duration::from_millis(self.expiry_ms)
    }

    pub fn request_timeout(&self) -> Duration {
        Duration::from_millis(self.request_timeout_ms)
    }
}
