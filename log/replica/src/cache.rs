//! The newest entries of every group of a core, under one byte budget.
//!
//! A group's tail is a run of entries that ends with its last one. An entry that is not yet synced is pinned,
//! since the disk cannot give it back; synced entries leave oldest first, whichever group they belong to.

use std::collections::VecDeque;

use rustc_hash::FxHashMap;
use weirline_record::Offset;
use weirline_store::Entry;

use crate::entry::cost_bytes;
use crate::ids::GroupId;

/// A tail gives back its spare room once it has this many times the slots that it uses.
const SHRINK_FACTOR: usize = 4;

#[derive(Default)]
struct Tail {
    entries: VecDeque<Entry>,
    /// How many of the first entries are synced.
    synced: usize,
    unsynced_bytes: usize,
}

impl Tail {
    fn position(&self, index: u64) -> Option<usize> {
        index.checked_sub(self.entries.front()?.index).map(|position| position as usize)
    }
}

pub(crate) struct TailCache {
    tails: FxHashMap<GroupId, Tail>,
    /// Whose turn it is to lose an entry: one item for each synced entry, oldest first.
    order: VecDeque<GroupId>,
    synced_bytes: usize,
    budget_bytes: usize,
}

impl TailCache {
    pub fn new(budget_bytes: usize) -> TailCache {
        TailCache { tails: FxHashMap::default(), order: VecDeque::new(), synced_bytes: 0, budget_bytes }
    }

    pub fn synced_bytes(&self) -> usize {
        self.synced_bytes
    }

    pub fn unsynced_bytes(&self, group: GroupId) -> usize {
        self.tails.get(&group).map_or(0, |tail| tail.unsynced_bytes)
    }

    pub fn push(&mut self, group: GroupId, entry: Entry) {
        let tail = self.tails.entry(group).or_default();
        assert!(tail.entries.back().is_none_or(|last| last.index + 1 == entry.index), "a tail has no holes");
        tail.unsynced_bytes += cost_bytes(&entry);
        tail.entries.push_back(entry);
    }

    /// Forgets the entries from `index` on.
    pub fn truncate(&mut self, group: GroupId, index: u64) {
        let Some(tail) = self.tails.get_mut(&group) else { return };
        while let Some(entry) = tail.entries.pop_back_if(|entry| entry.index >= index) {
            if tail.entries.len() < tail.synced {
                self.synced_bytes -= cost_bytes(&entry);
            } else {
                tail.unsynced_bytes -= cost_bytes(&entry);
            }
        }
        let mut surplus = tail.synced.saturating_sub(tail.entries.len());
        tail.synced -= surplus;
        if surplus > 0 {
            self.order.retain(|&owner| {
                let dropped = owner == group && surplus > 0;
                surplus -= usize::from(dropped);
                !dropped
            });
        }
        if tail.entries.is_empty() {
            self.tails.remove(&group);
        }
    }

    /// Unpins the entries up to `index`, and makes room for them.
    pub fn mark_synced(&mut self, group: GroupId, index: u64) {
        let Some(tail) = self.tails.get_mut(&group) else { return };
        while let Some(entry) = tail.entries.get(tail.synced).filter(|entry| entry.index <= index) {
            tail.unsynced_bytes -= cost_bytes(entry);
            self.synced_bytes += cost_bytes(entry);
            tail.synced += 1;
            self.order.push_back(group);
        }
        while self.synced_bytes > self.budget_bytes {
            let owner = self.order.pop_front().expect("synced bytes belong to entries");
            let tail = self.tails.get_mut(&owner).expect("a turn belongs to a tail");
            self.synced_bytes -= cost_bytes(&tail.entries.pop_front().expect("a turn belongs to an entry"));
            tail.synced -= 1;
            if tail.entries.capacity() > SHRINK_FACTOR * (tail.entries.len() + SHRINK_FACTOR) {
                tail.entries.shrink_to(2 * tail.entries.len());
            }
        }
    }

    pub fn get(&self, group: GroupId, index: u64) -> Option<&Entry> {
        self.starting_at(group, index).next()
    }

    /// The entries from `index` on; none unless that very entry is here.
    pub fn starting_at(&self, group: GroupId, index: u64) -> impl Iterator<Item = &Entry> {
        let found = self.tails.get(&group).and_then(|tail| Some((tail, tail.position(index)?)));
        found.into_iter().flat_map(|(tail, position)| tail.entries.range(position.min(tail.entries.len())..))
    }

    /// The index of the entry that holds `offset`, if it is here.
    pub fn index_of(&self, group: GroupId, offset: Offset) -> Option<u64> {
        let entries = &self.tails.get(&group)?.entries;
        let entry = entries.get(entries.partition_point(|entry| entry.end_offset() <= offset))?;
        (entry.offset <= offset).then_some(entry.index)
    }
}

/// The first of `entries`, and as many more as fit into `max_bytes`.
pub(crate) fn within<'a>(
    entries: impl Iterator<Item = &'a Entry>,
    max_bytes: usize,
) -> impl Iterator<Item = &'a Entry> {
    let mut total_bytes = 0;
    entries.take_while(move |entry| {
        let first = total_bytes == 0;
        total_bytes += cost_bytes(entry);
        first || total_bytes <= max_bytes
    })
}
