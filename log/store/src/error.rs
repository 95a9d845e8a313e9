//! What can go wrong with a log, and what the caller can do about it.

use std::ops::Range;
use std::path::PathBuf;
use std::{fmt, io};

use weirline_record::Offset;

use crate::LogPosition;
use crate::files::FileError;

/// Why a log did not open. Nothing has been cut or deleted.
#[derive(Debug, thiserror::Error)]
pub enum OpenError {
    /// The log's own state cannot be known. Replace the replica, or repair it offline.
    #[error("{0}")]
    Damaged(Damage),
    #[error("{} has format version {version}, which needs a newer Weirline", file.display())]
    Newer { file: PathBuf, version: u32 },
    #[error("{0}")]
    Io(#[from] io::Error),
}

/// Why something was not stored.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum WriteError {
    /// The disk has no space, or the process no descriptor. Nothing is lost: call again later.
    #[error("the disk is full")]
    Full,
    /// A write or a sync failed. The log takes no more writes until it is opened again.
    #[error("{0}")]
    Failed(String),
    /// The call was refused, and changed nothing.
    #[error("{0}")]
    Invalid(String),
    #[error("the log is closed")]
    Closed,
}

/// Why something was not read.
#[derive(Debug, thiserror::Error)]
pub enum ReadError {
    /// It has been dropped. The log now starts after this place.
    #[error("the log now starts at offset {}, entry {}", .0.offset, .0.index + 1)]
    BelowStart(LogPosition),
    #[error("{0}")]
    Damaged(Damage),
    #[error("{0}")]
    Io(#[from] io::Error),
}

/// Bytes that were synced and are no longer as they were written.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Damage {
    pub file: PathBuf,
    /// The first bad byte's record, from the start of the file.
    pub position: u64,
    /// The entries that cannot be read. Empty if the damage cost none, or if the cause hides which.
    pub entries: Range<u64>,
    /// The events of those entries.
    pub offsets: Range<Offset>,
    pub cause: Cause,
}

/// The kind of a [`Damage`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cause {
    /// Part of a segment fails its checksum, or is not there.
    Checksum,
    /// A segment's file is gone.
    Missing,
    /// A segment's file is shorter than what was synced.
    Truncated,
    /// The end of the log is damaged, so what it held is unknown.
    Tail,
    /// A journal has lost commits that it had synced, and some may have been this log's last.
    Journal,
    Manifest,
    Checkpoint,
    /// One of a file's two copies is bad. The other serves.
    Copy,
    Index,
}

impl Damage {
    pub(crate) fn at(file: PathBuf, position: u64, cause: Cause) -> Damage {
        Damage { file, position, entries: 0..0, offsets: Offset(0)..Offset(0), cause }
    }
}

impl fmt::Display for Damage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let cause = match self.cause {
            Cause::Checksum => "a record is bad or absent",
            Cause::Missing => "the file is missing",
            Cause::Truncated => "the file is cut short",
            Cause::Tail => "the end of the log is lost, and what it held is unknown",
            Cause::Journal => "synced writes are lost, which may have held the last entries of this log",
            Cause::Manifest => "no good copy of the manifest is left",
            Cause::Checkpoint => "no good copy of the checkpoint is left",
            Cause::Copy => "one of two copies is bad",
            Cause::Index => "the index is bad, and can be rebuilt",
        };
        write!(f, "{} is damaged at byte {}: {cause}", self.file.display(), self.position)?;
        if !self.entries.is_empty() {
            write!(f, "; entries {} to {}", self.entries.start, self.entries.end - 1)?;
            if !self.offsets.is_empty() {
                write!(f, " (offsets {} to {})", self.offsets.start, self.offsets.end.0 - 1)?;
            }
            write!(f, " cannot be read")?;
        }
        Ok(())
    }
}

/// The last write before a crash was incomplete, and has been cut. Almost always it was torn and never acknowledged,
/// but damage to an acknowledged last write looks the same.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TornTail {
    pub file: PathBuf,
    pub position: u64,
    /// The last entry that survived the cut.
    pub after_index: u64,
    /// Where the log would have ended with the cut write, if its header could be read.
    pub last: Option<LogPosition>,
    /// Where the cut bytes are. `None` if the disk had no room for them, or the log was only examined.
    pub kept_in: Option<PathBuf>,
    /// It was no torn write: a journal has lost what it had synced. Only peers, or an offline repair, may settle that.
    pub is_damage: bool,
}

impl TornTail {
    pub fn damage(&self) -> Option<Damage> {
        self.is_damage.then(|| Damage::at(self.file.clone(), self.position, Cause::Journal))
    }
}

impl fmt::Display for TornTail {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let TornTail { file, position, after_index, .. } = self;
        write!(f, "{} has an incomplete last write at byte {position}, after entry {after_index}", file.display())?;
        match &self.kept_in {
            Some(kept) => write!(f, "; the cut bytes are in {}", kept.display()),
            None => Ok(()),
        }
    }
}

/// Whether the error passes by itself once space or descriptors are freed.
pub(crate) fn is_shortage(error: &io::Error) -> bool {
    const ENFILE: i32 = 23;
    const EMFILE: i32 = 24;
    matches!(error.kind(), io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded)
        || matches!(error.raw_os_error(), Some(ENFILE | EMFILE))
}

/// Turns "no such file" into `None`.
pub(crate) fn optional<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        other => other.map(Some),
    }
}

impl From<FileError> for OpenError {
    fn from(error: FileError) -> OpenError {
        match error {
            FileError::Damaged { file } => OpenError::Damaged(Damage::at(file, 0, Cause::Checksum)),
            FileError::Newer { file, version } => OpenError::Newer { file, version },
            FileError::Io(error) => OpenError::Io(error),
        }
    }
}
