//! The unsettled events of each `partitionkey`, in order. Only the first of a key may be delivered.
//!
//! Keys are kept as hashes: two keys that collide wait for each other, which costs time and never order.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;

use rustc_hash::FxHashMap;

#[derive(Default)]
pub(super) struct Keys {
    by_position: BTreeMap<u64, u64>,
    queues: FxHashMap<u64, VecDeque<u64>>,
    /// The keys of events that were settled, for the cursor's other lane to hear of.
    pub released: Vec<u64>,
}

impl Keys {
    /// The number of events held.
    pub fn len(&self) -> usize {
        self.by_position.len()
    }

    /// Queues an event behind the others of its key. Positions must rise from call to call.
    pub fn push(&mut self, position: u64, key: &str) {
        let hash = xxhash_rust::xxh3::xxh3_64(key.as_bytes());
        self.by_position.insert(position, hash);
        self.queues.entry(hash).or_default().push_back(position);
    }

    /// Whether an earlier event of the same key is unsettled.
    pub fn is_blocked(&self, position: u64) -> bool {
        self.by_position.get(&position).is_some_and(|hash| self.queues[hash].front() != Some(&position))
    }

    pub fn key_at(&self, position: u64) -> Option<u64> {
        self.by_position.get(&position).copied()
    }

    /// The first unsettled event of a key.
    pub fn first_of(&self, key: u64) -> Option<u64> {
        self.queues.get(&key)?.front().copied()
    }

    /// Forgets settled events, and returns those that are now the first of their key.
    pub fn release(&mut self, range: Range<u64>) -> Vec<u64> {
        let mut freed = Vec::new();
        while let Some((&position, &hash)) = self.by_position.range(range.clone()).next() {
            self.by_position.remove(&position);
            self.released.push(hash);
            let queue = self.queues.get_mut(&hash).expect("every position is in its key's queue");
            let index = queue.binary_search(&position).expect("every position is in its key's queue");
            queue.remove(index);
            match queue.front() {
                None => drop(self.queues.remove(&hash)),
                Some(&first) if index == 0 && !range.contains(&first) => freed.push(first),
                Some(_) => {}
            }
        }
        freed
    }
}
