//! One journal file while it is written: where the next write goes, and which logs still need what is before it.
//!
//! The *tail* is the oldest block with a commit that is in no segment yet. Each write records it, and ends early enough
//! that the next write, even a torn one, touches nothing from that tail on.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::path::{Path, PathBuf};
use std::rc::{Rc, Weak};

use futures_util::future::LocalBoxFuture;

use super::format::{Commit, Content, Link, PAYLOAD_BYTES};
use crate::format::BLOCK;
use crate::{DiskFile, WriteError};

/// A larger commit costs less in a write of its own than in being written twice.
pub(crate) const MAX_COMMIT_BYTES: usize = 16 << 10;
/// A commit of this size is taken however many logs share the journal.
const TINY_COMMIT_BYTES: usize = 1 << 10;
/// The journal pays only if a log's share of it holds several of its commits.
const COMMITS_IN_A_SHARE: usize = 4;
pub(super) const MIN_BLOCKS: u64 = 64;
/// A write never wraps, so one that would leave too little for a commit is padded to the end of the file.
const MAX_PADDING_BLOCKS: u64 = (MAX_COMMIT_BYTES / PAYLOAD_BYTES) as u64;
/// On the first lap, writes carry zeros for the next ones, whose syncs then change no metadata of the file system.
const FILL_BLOCKS: u64 = 256;

/// A log, as its journal sees it.
pub(crate) trait Member {
    /// The size of what waits for a flush, if the journal may have it.
    fn commit_bytes(&self) -> Option<usize>;
    fn start_commit(&self) -> Commit;
    fn finish_commit(&self, is_synced: bool);
    /// Writes to the segment what only the journal has, and leaves the journal if that is retired.
    fn write_out(self: Rc<Self>) -> LocalBoxFuture<'static, Result<(), WriteError>>;
}

pub(super) struct Ring {
    pub id: u64,
    pub path: PathBuf,
    blocks: u64,
    file: Rc<dyn DiskFile>,
    /// It takes no more writes, and is deleted once its last log has left.
    pub is_retired: Cell<bool>,
    state: RefCell<State>,
}

#[derive(Default)]
struct State {
    /// The position of the next write.
    head: u64,
    /// How many of the file's first blocks have been written.
    filled: u64,
    last_key: u64,
    members: BTreeMap<u64, Held>,
    /// The position of each log's first commit that is in no segment, and its key.
    needed: BTreeSet<(u64, u64)>,
    /// The size of all those commits, which the logs keep in memory.
    needed_bytes: usize,
}

struct Held {
    member: Weak<dyn Member>,
    directory: PathBuf,
    first: Option<u64>,
    bytes: usize,
}

impl State {
    fn tail(&self) -> u64 {
        self.needed.first().map_or(self.head, |(position, _)| *position)
    }
}

impl Ring {
    pub fn new(id: u64, path: PathBuf, blocks: u64, file: Rc<dyn DiskFile>) -> Ring {
        Ring { id, path, blocks, file, is_retired: Cell::new(false), state: RefCell::default() }
    }

    pub fn join(self: &Rc<Self>, member: Weak<dyn Member>, directory: &Path) -> Membership {
        let state = &mut *self.state.borrow_mut();
        state.last_key += 1;
        state.members.insert(state.last_key, Held { member, directory: directory.to_owned(), first: None, bytes: 0 });
        let link = Link { file: self.id, blocks: self.blocks, key: state.last_key, from: state.head };
        Membership { ring: self.clone(), link }
    }

    /// The most content that the next write may have.
    pub fn room_bytes(&self) -> usize {
        let (state, most) = (self.state.borrow(), (self.blocks / 8).clamp(2 * MAX_PADDING_BLOCKS + 1, 256));
        let free = (state.tail() + self.blocks - most).saturating_sub(state.head);
        let blocks = free.min(most).saturating_sub(MAX_PADDING_BLOCKS).min(self.blocks - state.head % self.blocks);
        blocks as usize * PAYLOAD_BYTES
    }

    /// Whether a write of its own could have this commit.
    pub fn takes(&self, key: u64, bytes: usize) -> bool {
        let (state, capacity) = (self.state.borrow(), (self.blocks * BLOCK) as usize);
        let share_bytes = capacity / COMMITS_IN_A_SHARE / (state.needed.len() + 1);
        !self.is_retired.get()
            && bytes <= share_bytes.max(TINY_COMMIT_BYTES)
            && Content::default().bytes() + bytes <= self.room_bytes()
            && state.needed_bytes + bytes <= capacity
            && state.members.get(&key).is_some_and(|held| held.first.is_none_or(|it| !self.is_old(&state, it)))
    }

    /// A busy log writes such a commit out with its next one, which costs it no further sync.
    fn is_old(&self, state: &State, position: u64) -> bool {
        state.head - position >= self.blocks / 2
    }

    /// Whether the logs with old commits must be made to write them out.
    pub fn is_crowded(&self) -> bool {
        let state = self.state.borrow();
        state.head - state.tail() >= self.blocks / 8 * 5
    }

    pub fn members_with_old_commits(&self) -> Vec<Weak<dyn Member>> {
        let state = self.state.borrow();
        let old = state.needed.iter().take_while(|(position, _)| self.is_old(&state, *position));
        old.map(|(_, key)| state.members[key].member.clone()).collect()
    }

    pub fn members(&self) -> Vec<(u64, Weak<dyn Member>, PathBuf)> {
        let state = self.state.borrow();
        state.members.iter().map(|(key, held)| (*key, held.member.clone(), held.directory.clone())).collect()
    }

    pub fn has_members(&self) -> bool {
        !self.state.borrow().members.is_empty()
    }

    /// The next write has a commit of this log.
    pub fn hold(&self, key: u64, bytes: usize) {
        let state = &mut *self.state.borrow_mut();
        let held = state.members.get_mut(&key).expect("only a member's commit is taken");
        state.needed.insert((*held.first.get_or_insert(state.head), key));
        held.bytes += bytes;
        state.needed_bytes += bytes;
    }

    fn release(&self, key: u64) {
        let state = &mut *self.state.borrow_mut();
        if let Some(held) = state.members.get_mut(&key)
            && let Some(first) = held.first.take()
        {
            state.needed.remove(&(first, key));
            state.needed_bytes -= std::mem::take(&mut held.bytes);
        }
    }

    pub fn remove(&self, key: u64) {
        self.release(key);
        self.state.borrow_mut().members.remove(&key);
    }

    /// One synced write. `content` must fit [`Ring::room_bytes`].
    pub async fn write(&self, content: &Content) -> io::Result<()> {
        let (slot, bytes) = {
            let state = &mut *self.state.borrow_mut();
            let (start, slot, tail) = (state.head, state.head % self.blocks, state.tail());
            #[cfg(feature = "planted-faults")]
            let tail = if crate::planted::FORGET_JOURNALED_COMMITS.get() { start } else { tail };
            let mut end = slot + content.bytes().div_ceil(PAYLOAD_BYTES) as u64;
            if self.blocks - end <= MAX_PADDING_BLOCKS {
                end = self.blocks;
            }
            let zeros = if end > state.filled { FILL_BLOCKS.min(self.blocks - end) } else { 0 };
            (state.head, state.filled) = (start + end - slot, state.filled.max(end + zeros));
            (slot, content.encode(self.id, start..state.head, tail, zeros))
        };
        self.file.write_synced(slot * BLOCK, vec![bytes]).await
    }
}

/// A log's place in a journal file. Dropping it frees nothing, since the log's manifest may still name the file.
#[derive(Clone)]
pub(crate) struct Membership {
    pub(super) ring: Rc<Ring>,
    pub link: Link,
}

impl Membership {
    pub fn is_retired(&self) -> bool {
        self.ring.is_retired.get()
    }

    /// The segment now has all of the log's commits.
    pub fn note_written_out(&self) {
        self.ring.release(self.link.key);
    }

    /// Recovery will no longer look for the log's commits here.
    pub fn leave(self) {
        self.ring.remove(self.link.key);
    }
}
