//! The caller's side: takes a backup from a [`Cluster`] and keeps it, or sends one back.
//!
//! The cluster, the store, the clock and chance come from outside, so the simulator runs what the command does.

mod folder;
mod layout;
mod lock;
mod manifest;
mod repository;
mod restore;
mod take;
mod upload;

use std::ops::Range;
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::LocalBoxFuture;
use weirline_record::{Offset, TopicId};

pub use self::manifest::{Chunk, Chunks, Manifest};
pub use self::repository::{Keep, Pruned, Repository};
pub use self::restore::{Backup, Source, check, restore, restore_topic};
pub use self::take::{Target, take};
use crate::GroupId;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The cluster no longer has what was asked for.
    #[error("{0}")]
    Gone(String),
    #[error("{0}")]
    Failed(String),
}

impl Error {
    fn within(self, doing: impl std::fmt::Display) -> Error {
        match self {
            Error::Gone(cause) => Error::Gone(format!("{doing}: {cause}")),
            Error::Failed(cause) => Error::Failed(format!("{doing}: {cause}")),
        }
    }
}

/// One step, as the methods of [`Backups`](crate::Backups) and [`Restores`](crate::Restores) describe them.
#[derive(Clone, Debug)]
pub enum Call {
    Snapshot(u64),
    Export { group: GroupId, offsets: Range<Offset>, rewrites: u64 },
    Report(Bytes),
    Begin(Bytes),
    BeginTopic { snapshot: Bytes, topic: String, name: String },
    Import(Bytes),
    Finish(Bytes),
    FinishTopic { snapshot: Bytes, topic: TopicId },
}

pub trait Cluster {
    /// Every call may be repeated, and is for a while if the cluster is unavailable.
    fn call(&self, call: Call) -> impl Future<Output = Result<Bytes, Error>>;
}

/// The process that runs the copier.
pub trait Host {
    fn wall_ms(&self) -> u64;
    fn random(&self) -> u64;
    fn sleep(&self, duration: Duration) -> LocalBoxFuture<'static, ()>;
    /// Letters, digits, dots and hyphens.
    fn name(&self) -> String;
    /// Whether the process of this name is known to be over.
    fn has_ended(&self, name: &str) -> bool;
    /// For the user, who waits.
    fn note(&self, text: &str);
}

/// Something that is done every so often.
struct Every {
    interval_ms: u64,
    last_ms: u64,
}

impl Every {
    fn new(interval_ms: u64, host: &dyn Host) -> Every {
        Every { interval_ms, last_ms: host.wall_ms() }
    }

    fn is_due(&mut self, host: &dyn Host) -> bool {
        let now_ms = host.wall_ms();
        let is_due = now_ms.abs_diff(self.last_ms) >= self.interval_ms;
        if is_due {
            self.last_ms = now_ms;
        }
        is_due
    }
}
