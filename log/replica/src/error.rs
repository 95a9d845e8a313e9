//! What a caller of a group can be told.

use weirline_record::Offset;

use crate::ids::GroupId;

/// Why a replica could not be opened.
#[derive(Debug, thiserror::Error)]
pub enum OpenError {
    #[error("group {0} is already open on this core")]
    AlreadyOpen(GroupId),
    #[error("{0}")]
    Invalid(&'static str),
    #[error(transparent)]
    Store(#[from] weirline_store::OpenError),
    #[error(transparent)]
    Write(#[from] weirline_store::WriteError),
    #[error(transparent)]
    Read(ReadError),
    #[error("the checkpoint cannot be restored: {0}")]
    Checkpoint(String),
}

/// Why a proposal was refused. It is not in the log, and never will be.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ProposeError {
    /// Also while the leader is handing over.
    #[error("this replica does not lead its group")]
    NotLeader,
    /// The leader's disk, or so many followers' that no majority has room. It clears by itself.
    #[error("the disk is full")]
    DiskFull,
    #[error("the replica is fenced: {0}")]
    Fenced(String),
    #[error("an entry holds at most {} bytes", weirline_store::MAX_ENTRY_BYTES)]
    TooLarge,
}

/// The replica stopped leading first, or found no room to write the proposal. It may still be committed later.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("this replica no longer leads its group")]
pub struct LeadershipLost;

/// Why entries could not be read.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ReadError {
    #[error("the log now starts at offset {0}")]
    BelowStart(Offset),
    /// A repair from the peers has begun; another replica may serve the read meanwhile.
    #[error("{0}")]
    Damaged(String),
    #[error("{0}")]
    Io(String),
}

impl From<weirline_store::ReadError> for ReadError {
    fn from(error: weirline_store::ReadError) -> ReadError {
        match error {
            weirline_store::ReadError::BelowStart(base) => ReadError::BelowStart(base.offset),
            weirline_store::ReadError::Damaged(damage) => ReadError::Damaged(damage.to_string()),
            other => ReadError::Io(other.to_string()),
        }
    }
}
