//! The newest entries of every group of a core, under one byte budget.
//!
//! A group's tail is a run of entries that ends with its last one. Each passes through the [`Stage`]s in order, and
//! leaves memory only from the last: oldest first, whichever group it belongs to.

use std::collections::VecDeque;

use rustc_hash::FxHashMap;
use weirline_record::Offset;
use weirline_store::Entry;

use crate::entry::cost_bytes;
use crate::ids::GroupId;

/// A tail gives back its spare room once it has this many times the slots that it uses.
const SHRINK_FACTOR: usize = 4;

/// Why an entry is in memory.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    /// The disk cannot give it back.
    Unsynced,
    /// Its proposer waits, and has it in a budget of its own. So it is outside this one, up to twice as much.
    Unapplied,
    /// A follower that is in sync has not been sent it. These may take three quarters of the budget.
    Unsent,
    /// For readers.
    Spare,
}

const STAGES: [Stage; 4] = [Stage::Unsynced, Stage::Unapplied, Stage::Unsent, Stage::Spare];

/// The first entries that a leader has yet to apply and to send.
#[derive(Clone, Copy)]
pub(crate) struct Needs {
    pub to_apply: u64,
    pub to_send: u64,
}

#[derive(Default)]
struct Tail {
    entries: VecDeque<Entry>,
    /// For each stage, how many of the first entries have left it, and the bytes of those that are in it.
    past: [usize; STAGES.len()],
    bytes: [usize; STAGES.len()],
}

impl Tail {
    fn position(&self, index: u64) -> Option<usize> {
        index.checked_sub(self.entries.front()?.index).map(|position| position as usize)
    }

    fn stage_at(&self, position: usize) -> Stage {
        STAGES.into_iter().find(|&stage| position >= self.past[stage as usize]).expect("none has left the last stage")
    }
}

pub(crate) struct TailCache {
    tails: FxHashMap<GroupId, Tail>,
    /// Whose turn it is to lose an entry: one item for each spare entry, oldest first.
    order: VecDeque<GroupId>,
    bytes: [usize; STAGES.len()],
    budget_bytes: usize,
}

impl TailCache {
    pub fn new(budget_bytes: usize) -> TailCache {
        TailCache { tails: FxHashMap::default(), order: VecDeque::new(), bytes: Default::default(), budget_bytes }
    }

    /// What counts against the budget.
    pub fn synced_bytes(&self) -> usize {
        self.bytes[Stage::Unsent as usize] + self.bytes[Stage::Spare as usize]
    }

    pub fn unsynced_bytes(&self, group: GroupId) -> usize {
        self.tails.get(&group).map_or(0, |tail| tail.bytes[Stage::Unsynced as usize])
    }

    pub fn push(&mut self, group: GroupId, entry: Entry) {
        let tail = self.tails.entry(group).or_default();
        assert!(tail.entries.back().is_none_or(|last| last.index + 1 == entry.index), "a tail has no holes");
        tail.bytes[Stage::Unsynced as usize] += cost_bytes(&entry);
        self.bytes[Stage::Unsynced as usize] += cost_bytes(&entry);
        tail.entries.push_back(entry);
    }

    /// Forgets the entries from `index` on.
    pub fn truncate(&mut self, group: GroupId, index: u64) {
        let Some(tail) = self.tails.get_mut(&group) else { return };
        let mut surplus = 0;
        while let Some(entry) = tail.entries.pop_back_if(|entry| entry.index >= index) {
            let stage = tail.stage_at(tail.entries.len());
            tail.bytes[stage as usize] -= cost_bytes(&entry);
            self.bytes[stage as usize] -= cost_bytes(&entry);
            surplus += usize::from(stage == Stage::Spare);
        }
        tail.past = tail.past.map(|count| count.min(tail.entries.len()));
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

    /// The entries up to `index` are on disk. They stay until they are [released](TailCache::release).
    pub fn mark_synced(&mut self, group: GroupId, index: u64) {
        self.advance(group, Stage::Unsynced, index + 1);
    }

    /// Lets go of the synced entries that the group does not need, and brings the cache within its limits.
    pub fn release(&mut self, group: GroupId, needs: Option<Needs>) {
        let Needs { to_apply, to_send } = needs.unwrap_or(Needs { to_apply: u64::MAX, to_send: u64::MAX });
        self.advance(group, Stage::Unapplied, to_apply);
        self.advance(group, Stage::Unsent, to_send);
        let budget_bytes = self.budget_bytes;
        for (stage, limit_bytes) in
            [(Stage::Unapplied, budget_bytes.saturating_mul(2)), (Stage::Unsent, budget_bytes / 4 * 3)]
        {
            // The group that is furthest behind gives way as a whole, so that the others need not read the disk too.
            while self.bytes[stage as usize] > limit_bytes {
                let (&largest, _) =
                    (self.tails.iter().max_by_key(|&(group, tail)| (tail.bytes[stage as usize], group)))
                        .expect("the bytes belong to a tail");
                self.advance(largest, stage, u64::MAX);
            }
        }
        while self.synced_bytes() > budget_bytes {
            self.evict();
        }
    }

    /// Moves the entries of `stage` that are before `end_index` to the next.
    fn advance(&mut self, group: GroupId, stage: Stage, end_index: u64) {
        let (Some(tail), from) = (self.tails.get_mut(&group), stage as usize) else { return };
        let arrived = from.checked_sub(1).map_or(tail.entries.len(), |before| tail.past[before]);
        while tail.past[from] < arrived && tail.entries[tail.past[from]].index < end_index {
            let cost = cost_bytes(&tail.entries[tail.past[from]]);
            for bytes in [&mut tail.bytes, &mut self.bytes] {
                (bytes[from], bytes[from + 1]) = (bytes[from] - cost, bytes[from + 1] + cost);
            }
            tail.past[from] += 1;
            self.order.extend((stage == Stage::Unsent).then_some(group));
        }
    }

    fn evict(&mut self) {
        let owner = self.order.pop_front().expect("spare bytes belong to entries");
        let tail = self.tails.get_mut(&owner).expect("a turn belongs to a tail");
        let cost = cost_bytes(&tail.entries.pop_front().expect("a turn belongs to an entry"));
        tail.bytes[Stage::Spare as usize] -= cost;
        self.bytes[Stage::Spare as usize] -= cost;
        tail.past = tail.past.map(|count| count.saturating_sub(1));
        if tail.entries.capacity() > SHRINK_FACTOR * (tail.entries.len() + SHRINK_FACTOR) {
            tail.entries.shrink_to(2 * tail.entries.len());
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
