//! Raft groups kept in the segmented log.
//!
//! A [`Hub`] hosts every [`Group`] of one core. `docs/replication.md` gives the protocol and its limits.

#![forbid(unsafe_code)]

mod cache;
mod checkpoint;
mod entry;
mod error;
mod group;
mod hub;
mod ids;
mod latencies;
mod links;
mod members;
mod message;
mod outbox;
mod packet;
mod raft_node;
mod replica;
mod settings;
mod signal;
mod tasks;

pub use error::{LeadershipLost, OpenError, ProposeError, ReadError};
pub use group::{Group, GroupSpec, Machine, Proposal, Status};
pub use hub::{Hub, HubStats, Router};
pub use ids::{GroupId, ReplicaId};
pub use latencies::Latencies;
pub use packet::{Packet, PacketError};
pub use settings::HubSettings;
#[cfg(feature = "planted-faults")]
pub use settings::Planted;
pub use weirline_store::{Entry, SegmentInfo};
