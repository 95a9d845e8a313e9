//! One Raft group's log.
//!
//! The catalog is what is durable. Entries that are appended but not yet synced lie over it, and hide whatever they
//! replace. Two locks order the slow work: `writing` covers the end of the open segment, `keeping` covers the manifest
//! and the set of files. Whoever needs both takes `writing` first.

mod append;
mod lifecycle;
mod mend;
mod open;
mod read;
mod scrub;
mod space;
mod upkeep;

use std::cell::RefCell;
use std::collections::VecDeque;
use std::io;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use futures_util::lock::Mutex;
use weirline_record::Offset;

use crate::catalog::Catalog;
use crate::error::is_shortage;
use crate::history::History;
use crate::names::Name;
use crate::pending::PendingWrite;
use crate::{Checkpoint, Damage, Disk, DiskFile, Doubt, Entry, HardState, Pool, Tip, WriteError};

pub use scrub::Scrubbed;

/// How a log is run. None of it is stored, so all of it may change between openings.
#[derive(Clone)]
pub struct Options {
    /// A segment is sealed when the next write would take it past this size.
    pub segment_bytes: u64,
    /// Free space that this log leaves to others. Entries that it has already accepted may use half of it, and a write
    /// of one block nearly all, so that a full disk does not prevent an election.
    pub reserve_bytes: u64,
    /// Space that the log tries for even if the disk reports less: a file system may keep some back for privileged users.
    pub hoped_free_bytes: u64,
    /// Random bits for the salts of new segments.
    pub seed: u64,
    pub pool: Pool,
}

impl Default for Options {
    fn default() -> Options {
        Options { segment_bytes: 128 << 20, reserve_bytes: 0, hoped_free_bytes: 0, seed: 0, pool: Pool::default() }
    }
}

/// What opening found. See also [`Log::doubt`] and [`Log::damage`].
#[derive(Debug)]
pub struct Recovery {
    /// The directory held no log.
    pub created: bool,
    /// A damaged checkpoint is replaced by [`Log::checkpoint`] or [`Log::reset`].
    pub checkpoint: Result<Option<Checkpoint>, Damage>,
}

/// The synced part of one segment.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SegmentInfo {
    pub start_offset: Offset,
    pub end_offset: Offset,
    pub last_index: u64,
    pub bytes: u64,
    /// No event in it is newer; 0 if it has none.
    pub newest_ms: u64,
    pub sealed: bool,
}

/// A handle to a log. Clones share it, and any of its methods may run beside any other.
///
/// The caller drives it: [`Log::flush`] after appending, and [`Log::upkeep`] in another task when
/// [`Log::needs_upkeep`]. A read may be dropped at any time; dropping anything else midway can fail the log.
#[derive(Clone)]
pub struct Log(Rc<Inner>);

struct Inner {
    disk: Rc<dyn Disk>,
    directory: PathBuf,
    options: Options,
    /// This log's key in the pool.
    key: u64,
    state: RefCell<State>,
    writing: Mutex<()>,
    keeping: Mutex<()>,
    /// One pass over a whole segment at a time. Taken before the other locks.
    surveying: Mutex<()>,
}

struct State {
    catalog: Catalog,
    /// The terms and the hard state, with what is not yet synced.
    history: History,
    hard_state: HardState,
    /// The log's last entries, each with the mark that makes it durable.
    unsynced: VecDeque<(u64, Entry)>,
    /// The writes that have not started, each with the last mark in it.
    pending: VecDeque<(u64, PendingWrite)>,
    queued_mark: u64,
    synced_mark: u64,
    /// Present unless the log is resting.
    open_file: Option<SegmentFile>,
    spare_file: Option<SegmentFile>,
    /// The size of the write in progress. Left over only if its future was dropped.
    in_flight_bytes: Option<u64>,
    /// The manifest to overwrite first.
    first_manifest: usize,
    /// Bytes written since the log last rested: the measure for allocating ahead.
    recent_bytes: u64,
    /// The disk's free space when it was last asked.
    free_bytes: u64,
    /// Upkeep found the disk full, and does not ask to run until something has changed.
    upkeep_waits: bool,
    next_checkpoint: Option<Checkpoint>,
    checkpoint_damage: Option<Damage>,
    scrub: scrub::Progress,
    random: fastrand::Rng,
    /// Why no more is written.
    stopped: Option<WriteError>,
}

struct SegmentFile {
    file: Rc<dyn DiskFile>,
    /// Allocated, and synced as such.
    allocated_bytes: u64,
}

impl Drop for Inner {
    fn drop(&mut self) {
        self.options.pool.forget(self.key, |_| true);
    }
}

impl State {
    fn check(&self) -> Result<(), WriteError> {
        self.stopped.clone().map_or(Ok(()), Err)
    }

    fn synced_index(&self) -> u64 {
        self.unsynced.front().map_or(self.history.tip().index, |(_, first)| first.index - 1)
    }

    fn term(&self, index: u64) -> Option<u64> {
        if index < self.catalog.base().index { None } else { self.history.term(index) }
    }
}

impl Log {
    fn state(&self) -> std::cell::Ref<'_, State> {
        self.0.state.borrow()
    }

    fn state_mut(&self) -> std::cell::RefMut<'_, State> {
        self.0.state.borrow_mut()
    }

    fn disk(&self) -> &dyn Disk {
        &*self.0.disk
    }

    fn path(&self, name: Name) -> PathBuf {
        name.within(&self.0.directory)
    }

    /// Stops all writing: after a failed write or sync, nothing says what the disk holds.
    fn poison(&self, cause: impl std::fmt::Display) -> WriteError {
        let error = WriteError::Failed(format!("the log in {} has failed: {cause}", self.0.directory.display()));
        self.state_mut().stopped.get_or_insert(error).clone()
    }

    /// The outcome of taking space or a descriptor, which may be tried again if there was none.
    fn acquired<T>(&self, result: io::Result<T>) -> Result<T, WriteError> {
        result.map_err(|error| {
            if !is_shortage(&error) {
                return self.poison(error);
            }
            self.state_mut().free_bytes = 0;
            WriteError::Full
        })
    }

    /// The outcome of a write or a sync, which is never tried again.
    fn synced<T>(&self, result: io::Result<T>) -> Result<T, WriteError> {
        result.map_err(|error| self.poison(error))
    }

    pub fn directory(&self) -> &Path {
        &self.0.directory
    }

    /// The place just before the first entry.
    pub fn base(&self) -> Tip {
        self.state().catalog.base()
    }

    /// The place just after the last entry, synced or not.
    pub fn tip(&self) -> Tip {
        self.state().history.tip()
    }

    pub fn first_index(&self) -> u64 {
        self.base().index + 1
    }

    pub fn last_index(&self) -> u64 {
        self.tip().index
    }

    /// Every entry up to this one is durable.
    pub fn synced_index(&self) -> u64 {
        self.state().synced_index()
    }

    /// Counts the changes so far. They are all durable once [`Log::synced_mark`] reaches it.
    pub fn queued_mark(&self) -> u64 {
        self.state().queued_mark
    }

    pub fn synced_mark(&self) -> u64 {
        self.state().synced_mark
    }

    /// The term of any entry from the base to the tip, even a damaged one.
    pub fn term(&self, index: u64) -> Option<u64> {
        self.state().term(index)
    }

    pub fn hard_state(&self) -> HardState {
        self.state().hard_state
    }

    /// No retained event is newer than this.
    pub fn newest_ms(&self) -> u64 {
        let state = self.state();
        let unsynced = state.unsynced.iter().map(|(_, entry)| entry.timestamp_ms);
        state.catalog.segments.iter().map(|segment| segment.newest_ms).chain(unsynced).max().unwrap_or(0)
    }

    /// The bytes written to the retained segments.
    pub fn stored_bytes(&self) -> u64 {
        self.state().catalog.segments.iter().map(|segment| segment.bytes).sum()
    }

    /// The segments, oldest first. The last is the open one.
    pub fn segments(&self) -> Vec<SegmentInfo> {
        let catalog = &self.state().catalog;
        let describe = |(at, segment): (usize, &crate::catalog::Segment)| SegmentInfo {
            start_offset: segment.start.offset,
            end_offset: catalog.end_of(at).offset,
            last_index: catalog.end_of(at).index,
            bytes: segment.bytes,
            newest_ms: segment.newest_ms,
            sealed: at < catalog.sealed().len(),
        };
        catalog.segments.iter().enumerate().map(describe).collect()
    }

    /// Why the log takes no more writes, if a write or a sync has failed.
    pub fn fault(&self) -> Option<String> {
        match &self.state().stopped {
            Some(WriteError::Failed(cause)) => Some(cause.clone()),
            _ => None,
        }
    }

    /// The write that recovery cut. It is reported at every opening until [`Log::settle_doubt`].
    pub fn doubt(&self) -> Option<Doubt> {
        self.state().catalog.doubt.map(|doubt| doubt.describe(&self.0.directory))
    }

    /// The damage found so far by opening, reading and scrubbing, in the log's order. The rest of the log works.
    pub fn damage(&self) -> Vec<Damage> {
        let state = self.state();
        let in_segments = state.catalog.segments.iter().flat_map(|segment| &segment.damage);
        in_segments.chain(&state.checkpoint_damage).cloned().collect()
    }
}
