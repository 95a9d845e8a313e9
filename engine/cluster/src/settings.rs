//! Which cluster a node wants to be in, and what it tells the others of itself.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use weirline_control::{Profile, Topology};
use weirline_record::NodeId;

pub struct Settings {
    /// A node that stands alone is its own only seed.
    pub cluster: ClusterSettings,
    pub profile: Profile,
}

/// The `[cluster]` table of a node's file.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ClusterSettings {
    pub name: String,
    /// The peer address of each founding node.
    pub seeds: BTreeMap<NodeId, String>,
    pub topology: Topology,
}
