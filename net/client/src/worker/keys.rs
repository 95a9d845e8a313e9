//! Keeps the work of each key in a queue, of which only the first runs. No I/O.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, VecDeque};

/// A key has a queue, perhaps an empty one, for as long as something of it runs.
pub(super) struct KeyQueues<T>(HashMap<String, VecDeque<T>>);

impl<T> Default for KeyQueues<T> {
    fn default() -> KeyQueues<T> {
        KeyQueues(HashMap::new())
    }
}

impl<T> KeyQueues<T> {
    /// Gives `work` back if it may run now.
    pub fn admit(&mut self, key: Option<String>, work: T) -> Option<T> {
        match key.map(|key| self.0.entry(key)) {
            Some(Entry::Occupied(mut queue)) => {
                queue.get_mut().push_back(work);
                return None;
            }
            Some(Entry::Vacant(place)) => drop(place.insert(VecDeque::new())),
            None => {}
        }
        Some(work)
    }

    /// Notes that the key's work has ended, and gives its next.
    pub fn finish(&mut self, key: Option<&str>) -> Option<T> {
        let next = self.0.get_mut(key?)?.pop_front();
        if next.is_none() {
            self.0.remove(key?);
        }
        next
    }
}
