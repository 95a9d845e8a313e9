//! Backup and restore of a running cluster, through any one node.
//!
//! A backup is a [`Snapshot`] and the [`Piece`]s of each partition up to the end that the snapshot names. The cursors are
//! taken first, then the control state, then the ends. So no cursor is ahead of its lease, or of its log.
//!
//! A node answers single steps, and never sees where a backup is kept. The [`copier`] drives them, in the `weirline`
//! command and in the simulator.

#![forbid(unsafe_code)]

pub mod copier;
mod hold;
mod node;
mod parts;
#[cfg(feature = "planted-faults")]
pub mod planted;

pub use weirline_broker::service::GroupId;
pub use weirline_broker::service::piece::{FormatError, Piece, Span};

pub use self::hold::{HeldLink, HeldRetention, HeldSink, HeldToken, HoldView};
pub use self::node::{Backups, Restores};
pub use self::parts::{
    MAX_PIECE_BYTES, MAX_SNAPSHOT_BYTES, Outline, PartitionCopy, Progress, Renumbering, Snapshot, TopicCopy,
    decode_piece, pack_piece,
};
