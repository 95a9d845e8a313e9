//! The unsettled events of each `partitionkey`, in order. Only the first of a key may be delivered.
//!
//! Keys are kept as hashes: two keys that collide wait for each other, which costs time and never order.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;

use rustc_hash::FxHashMap;
use weirline_record::KeyHash;

/// The most events that wait in memory behind the first of one key.
const MOST_FOLLOWERS: usize = 256;
/// A key may take this part of the room that the others have left, so that the first to get stuck do not take it all.
const SHARES: usize = 16;

#[derive(Default)]
pub(super) struct Keys {
    by_position: BTreeMap<u64, KeyHash>,
    queues: FxHashMap<KeyHash, VecDeque<u64>>,
    /// The keys of events that were settled, for the cursor's other lane to hear of.
    pub released: Vec<KeyHash>,
}

impl Keys {
    /// The number of events held.
    pub fn len(&self) -> usize {
        self.by_position.len()
    }

    /// Queues an event behind the others of its key. The positions of one key must rise from call to call.
    pub fn push(&mut self, position: u64, key: KeyHash) {
        self.by_position.insert(position, key);
        self.queues.entry(key).or_default().push_back(position);
    }

    /// Whether the key's queue can take another event. An empty one always can.
    pub fn has_room(&self, key: KeyHash, backlog_limit: usize) -> bool {
        self.queued(key) <= self.allowance(backlog_limit)
    }

    /// Whether the key's queue is at most half full.
    pub fn is_low(&self, key: KeyHash, backlog_limit: usize) -> bool {
        self.queued(key) <= self.allowance(backlog_limit) / 2
    }

    fn queued(&self, key: KeyHash) -> usize {
        self.queues.get(&key).map_or(0, VecDeque::len)
    }

    /// Events that wait get half of the backlog. The other half is for the first of each key.
    fn allowance(&self, backlog_limit: usize) -> usize {
        let followers = self.by_position.len() - self.queues.len();
        ((backlog_limit / 2).saturating_sub(followers) / SHARES).min(MOST_FOLLOWERS)
    }

    /// Whether an earlier event of the same key is unsettled.
    pub fn is_blocked(&self, position: u64) -> bool {
        self.by_position.get(&position).is_some_and(|hash| self.queues[hash].front() != Some(&position))
    }

    pub fn key_at(&self, position: u64) -> Option<KeyHash> {
        self.by_position.get(&position).copied()
    }

    /// The first unsettled event of a key.
    pub fn first_of(&self, key: KeyHash) -> Option<u64> {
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
