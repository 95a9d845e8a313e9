//! What a replica remembers about the batches in its log: the partition's state machine.
//!
//! `Committed` and the dedup window are built from applied entries on every replica, and checkpointed, so they survive
//! restarts and changes of leader. A leader adds `Pending`, for what it has proposed in its own term and not yet applied.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::rc::{Rc, Weak};

use bytes::Bytes;
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};
use weirline_record::{Batch, Offset, ProducerId};
use weirline_replica::{GroupId, Machine};
use weirline_runtime::Signal;
use weirline_store::Entry;

use crate::Settings;
use crate::correlation::Index;
use crate::dedup::{Dedup, Key, Obstacle, Recent, Window};
use crate::producers::{Attempt, Placed, Producers};
use crate::queue::Queue;
use crate::replicas::Replicas;
use crate::schedule::{Holders, Marks, Outbox, Unread};
use crate::times::Times;

const CHECKPOINT_VERSION: u8 = 4;
/// A batch that is not idempotent.
pub(crate) const NO_PRODUCER: ProducerId = ProducerId(0);

pub(crate) struct PartitionMachine {
    replicas: Weak<Replicas>,
    settings: Settings,
    group: GroupId,
    pub(crate) committed: RefCell<Committed>,
    pub(crate) pending: RefCell<Pending>,
    pub(crate) window: Window,
    pub(crate) queue: Queue,
    /// The bytes applied since retention last looked.
    pub(crate) new_bytes: Cell<u64>,
    /// More events can be read, or the group changed.
    pub(crate) grew: Signal,
    pub(crate) index: Index,
    pub(crate) ids: Index,
    pub(crate) outbox: Outbox,
    pub(crate) holders: Holders,
    pub(crate) unread: Unread,
}

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Committed {
    pub(crate) producers: Producers,
    pub(crate) times: Times,
    pub(crate) marks: Marks,
    pub(crate) growth: crate::growth::Marks,
}

#[derive(Default)]
pub(crate) struct Pending {
    pub(crate) term: u64,
    /// With the log index of each.
    pub(crate) batches: FxHashMap<ProducerId, VecDeque<(Placed, u64)>>,
    pub(crate) identities: FxHashMap<Key, Offset>,
}

impl PartitionMachine {
    pub(crate) fn new(
        replicas: &Rc<Replicas>,
        settings: Settings,
        group: GroupId,
        window: Window,
        [index, ids]: [Index; 2],
    ) -> PartitionMachine {
        let ((committed, pending, queue, new_bytes, grew), replicas) = (Default::default(), Rc::downgrade(replicas));
        let (outbox, holders) = Default::default();
        PartitionMachine {
            outbox,
            holders,
            unread: Unread::default(),
            replicas,
            settings,
            group,
            committed,
            pending,
            window,
            queue,
            new_bytes,
            grew,
            index,
            ids,
        }
    }

    /// What keeps the leader of `term` from judging a batch by the events stored after `since_ms`.
    pub(crate) fn obstacle(&self, term: u64, since_ms: u64) -> Option<Obstacle> {
        let pending = self.pending.borrow();
        self.window.obstacle(since_ms, if pending.term == term { pending.identities.len() } else { 0 })
    }
}

impl Machine for PartitionMachine {
    fn apply(&self, entry: &Entry) -> Result<(), String> {
        self.grew.notify();
        let Some(replicas) = self.replicas.upgrade().filter(|_| !entry.data.is_empty()) else { return Ok(()) };
        let batch = Batch::trusted(entry.data.clone()).map_err(|error| error.to_string())?;
        let now = replicas.core.runtime.now();
        [&self.index, &self.ids].into_iter().for_each(|index| index.applied(entry, &batch, now));
        let (mut committed, mut pending) = (self.committed.borrow_mut(), self.pending.borrow_mut());

        committed.growth.applied(entry, &batch);
        let producer = batch.producer();
        if producer.is_scheduler() {
            committed.marks.record(&batch, entry.offset);
        } else if producer != NO_PRODUCER {
            let placed = Placed { sequence: batch.sequence(), offset: entry.offset, events: entry.events };
            let limit = self.settings.producers;
            committed.producers.record(Attempt::of(&batch), placed, entry.index, entry.timestamp_ms, limit);
            if let Some(batches) = pending.batches.get_mut(&producer) {
                batches.pop_front_if(|(_, index)| *index <= entry.index);
                if batches.is_empty() {
                    pending.batches.remove(&producer);
                }
            }
        }

        let state = replicas.core.view.state();
        let Some(topic) = state.topics.get(self.group.topic) else { return Ok(()) };
        let floor = state.topics.partition(self.group).map(|partition| partition.floor).unwrap_or_default();
        committed.times.record(entry, batch.max_timestamp_ms(), floor);
        let window_ms = topic.settings.dedup_window_ms;
        if window_ms > 0 {
            let keys = Key::all_of(&batch, Dedup::Content);
            self.window.record(&keys, entry.offset, entry.timestamp_ms, window_ms);
            if topic.payer() == weirline_control::SYSTEM_TENANT {
                self.window.keep_last(self.settings.internal_dedup_events);
            }
            for key in &keys {
                pending.identities.remove(key);
                pending.identities.remove(&key.without_content());
            }
        } else {
            self.window.keep_last(0);
            pending.identities.clear();
        }

        self.new_bytes.update(|bytes| bytes + entry.data.len() as u64);
        if topic.bytes_for(self.group.partition).is_some_and(|limit| self.new_bytes.get() > limit / 8) {
            replicas.grown.notify();
        }
        Ok(())
    }

    fn checkpoint(&self) -> Bytes {
        let bytes =
            postcard::to_extend(&(&*self.committed.borrow(), &*self.window.recent.borrow()), vec![CHECKPOINT_VERSION]);
        bytes.expect("a partition's state serialises without failing").into()
    }

    fn restore(&self, _index: u64, state: Bytes) -> Result<(), String> {
        let (committed, recent) = match state.split_first() {
            None => Default::default(),
            Some((&CHECKPOINT_VERSION, body)) => postcard::from_bytes(body).map_err(|error| error.to_string())?,
            Some((1, body)) => {
                let (producers, seen) = postcard::from_bytes(body).map_err(|error| error.to_string())?;
                (
                    Committed { producers: Producers::of_format_1(producers), ..Committed::default() },
                    Recent::of_identities(seen),
                )
            }
            Some((version, _)) => return Err(format!("checkpoint version {version} is not known to this build")),
        };
        self.committed.replace(committed);
        self.window.restore(recent);
        self.pending.take();
        Ok(())
    }

    fn changed(&self) {
        self.grew.notify();
        if let Some(replicas) = self.replicas.upgrade() {
            replicas.note_change(self.group);
        }
    }
}

/// A partition of the cursors' topic. Its entries are a cursor group's, and its leadership is a partition's.
pub(crate) struct CursorMachine {
    pub(crate) cursors: Rc<weirline_cursor_groups::Replica>,
    pub(crate) partition: Rc<PartitionMachine>,
}

impl Machine for CursorMachine {
    fn apply(&self, entry: &Entry) -> Result<(), String> {
        self.cursors.apply(entry)
    }

    fn checkpoint(&self) -> Bytes {
        self.cursors.checkpoint()
    }

    fn restore(&self, index: u64, state: Bytes) -> Result<(), String> {
        self.cursors.restore(index, state)
    }

    fn changed(&self) {
        self.partition.changed();
    }
}
