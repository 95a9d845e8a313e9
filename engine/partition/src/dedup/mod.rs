//! The dedup window: where each (`source`, `id`) of a partition was stored, by its 128-bit hash, for a given time.
//!
//! The newest ids are in [`Recent`], which is part of the replica's checkpoint. Older ones are in immutable files, each
//! a `Run` behind a filter. Both hold only applied events, so no truncation reaches them, and both know which offsets
//! they cover. Offsets that nothing covers are a *hole*: a leader takes no batch until it is filled from the log or
//! from another replica. So a file may be lost at any moment without a wrong answer.
//!
//! Only `keeper` and `rebuild` know the rest of the core.

mod filter;
mod keeper;
mod rebuild;
mod recent;
mod run;
#[cfg(test)]
mod tests;
mod window;
mod writer;

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::rc::{Rc, Weak};

use bytes::{Buf, BufMut};
use serde::{Deserialize, Serialize};
use weirline_core::Counter;
use weirline_record::{Attributes, Batch, Offset, identity_hash};
use weirline_runtime::Signal;
use weirline_store::Disk;
use xxhash_rust::xxh3::xxh3_64;

pub(crate) use self::keeper::{report, start};
pub(crate) use self::rebuild::register;
pub(super) use self::recent::Recent;
pub(super) use self::run::remove_all;
use self::run::{ID_BYTES, Run};
pub(super) use self::window::{Lookup, Obstacle, Window};

/// How many of the newest events with one identity are sure to be searched for a content.
const SEARCHED_VERSIONS: usize = 16;
/// About what an id costs while it is in memory.
const RECENT_ID_BYTES: usize = 130;

/// What makes an event a repeat of one in the window.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Dedup {
    /// Its `source` and `id`.
    #[default]
    Identity,
    /// Every attribute and the data, for a producer that cannot promise never to use an id again.
    Content,
}

/// What is looked for.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(super) struct Key {
    identity: u128,
    content: Option<u64>,
}

impl Key {
    pub(super) fn identity_of(event: Attributes<'_>) -> Key {
        Key { identity: identity_hash(event.source(), event.id()), content: None }
    }

    /// A content needs the data. The events of a block that cannot be opened have none, and still their identities.
    pub(super) fn all_of(batch: &Batch, dedup: Dedup) -> Vec<Key> {
        let (mut keys, mut encoded) = (Vec::with_capacity(batch.count() as usize), Vec::new());
        for block in batch.blocks() {
            match (dedup == Dedup::Content).then(|| block.open()) {
                Some(Ok(events)) => keys.extend(events.iter().map(|event| {
                    encoded.clear();
                    event.encode(&mut encoded);
                    Key { content: Some(xxh3_64(&encoded)), ..Key::identity_of(event.head()) }
                })),
                _ => keys.extend(block.iter().map(Key::identity_of)),
            }
        }
        keys
    }

    pub(super) fn without_content(self) -> Key {
        Key { content: None, ..self }
    }

    fn matches(self, seen: &Seen) -> bool {
        self.identity == seen.identity && self.content.is_none_or(|content| content == seen.content)
    }

    fn stored(self, offset: Offset, time_ms: u64) -> Seen {
        Seen { identity: self.identity, content: self.content.unwrap_or_default(), offset, time_ms }
    }
}

/// One stored event.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct Seen {
    identity: u128,
    content: u64,
    offset: Offset,
    time_ms: u64,
}

impl Seen {
    /// The order in a file: by identity, and the newest first.
    fn rank(&self) -> (u128, u64) {
        (self.identity, !self.offset.0)
    }

    fn encode(&self, out: &mut Vec<u8>) {
        out.put_u128_le(self.identity);
        out.put_u64_le(self.content);
        out.put_u64_le(self.offset.0);
        out.put_u64_le(self.time_ms);
    }

    fn decode_all(bytes: &[u8]) -> impl DoubleEndedIterator<Item = Seen> {
        bytes.chunks_exact(ID_BYTES).map(|mut fields| Seen {
            identity: fields.get_u128_le(),
            content: fields.get_u64_le(),
            offset: Offset(fields.get_u64_le()),
            time_ms: fields.get_u64_le(),
        })
    }
}

#[derive(Clone, Copy)]
pub(crate) struct WindowLimits {
    /// The ids that a partition gathers in memory before it writes a file.
    pub(crate) recent_ids: usize,
    /// For the whole core: a quarter for those ids, and the rest for filters.
    pub(crate) memory_bytes: usize,
    /// The free space that no file takes.
    pub(crate) reserve_bytes: u64,
}

/// What the windows of one core share.
pub(crate) struct Windows {
    disk: Rc<dyn Disk>,
    limits: WindowLimits,
    filter_bytes: Rc<Cell<usize>>,
    /// The runs whose file is open, the first opened first.
    opened: RefCell<VecDeque<Weak<Run>>>,
    /// The keeper has work.
    wake: Signal,
    page_reads: Counter,
    rebuilt_events: Counter,
    discarded_files: Counter,
    forgotten_events: Counter,
}

impl Windows {
    pub(crate) fn new(disk: Rc<dyn Disk>, limits: WindowLimits) -> Rc<Windows> {
        let (filter_bytes, opened, wake, page_reads, rebuilt_events, discarded_files, forgotten_events) =
            Default::default();
        Rc::new(Windows {
            disk,
            limits,
            filter_bytes,
            opened,
            wake,
            page_reads,
            rebuilt_events,
            discarded_files,
            forgotten_events,
        })
    }

    /// Memory for a filter, if the core has that much left.
    fn reserve(&self, bytes: usize) -> Option<Reserved> {
        (self.filter_bytes.get() + bytes <= self.limits.memory_bytes / 4 * 3).then(|| {
            self.filter_bytes.update(|used| used + bytes);
            Reserved { used: self.filter_bytes.clone(), bytes }
        })
    }
}

struct Reserved {
    used: Rc<Cell<usize>>,
    bytes: usize,
}

impl Drop for Reserved {
    fn drop(&mut self) {
        self.used.update(|used| used - self.bytes);
    }
}
