//! Raft groups kept in the segmented log.
//!
//! A [`GroupManager`] hosts every [`Group`] of one core. `docs/replication.md` gives the protocol and its limits.

#![forbid(unsafe_code)]

mod cache;
mod checkpoint;
mod credit;
mod entry;
mod error;
mod group;
mod ids;
mod latencies;
mod links;
mod manager;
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
pub use ids::{GroupId, ReplicaId};
pub use latencies::Latencies;
pub use manager::{GroupManager, RaftStats, Router};
pub use packet::{Packet, PacketError};
#[cfg(feature = "planted-faults")]
pub use settings::Planted;
pub use settings::RaftSettings;
pub use weirline_store::{Entry, SegmentInfo};
