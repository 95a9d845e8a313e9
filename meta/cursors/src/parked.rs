//! The events that wait behind a stuck key of an ordered subscription, at the cost of one entry for each key.
//!
//! A parked event is marked as settled, so that it leaves no hole between the acks of other keys, and its key's entry
//! says that it is not. Before it is delivered, a write *reopens* it: takes it out of both. Such a write undoes what an
//! earlier one said, so the changes are numbered, and a write from before the last of them settles nothing.

use std::collections::BTreeMap;
use std::ops::Range;

use serde::{Deserialize, Serialize};
use weirline_record::KeyHash;

/// Each event of one key in `from..to` is unsettled.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ParkedKey {
    pub from: u64,
    pub to: u64,
    pub events: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Parked {
    /// The number of the last change.
    pub version: u64,
    pub keys: BTreeMap<KeyHash, ParkedKey>,
}

/// What a write changes of [`Parked`].
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ParkedChange {
    /// The number of this change or, if it is empty, of the last one.
    pub version: u64,
    /// `None` for a key that has no parked events any more.
    pub keys: Vec<(KeyHash, Option<ParkedKey>)>,
    pub reopened: Vec<Range<u64>>,
}

impl Parked {
    /// No event below it is parked.
    pub fn floor(&self) -> Option<u64> {
        self.keys.values().map(|key| key.from).min()
    }

    pub fn holds(&self, key: &str, position: u64) -> bool {
        self.keys.get(&KeyHash::of(key)).is_some_and(|key| (key.from..key.to).contains(&position))
    }

    /// The number of parked events, without those of keys that have none from `start` on.
    pub fn events_from(&self, start: u64) -> u64 {
        self.keys.values().map(|key| key.events.min(key.to.saturating_sub(start))).sum()
    }

    /// By how many events `change` shortens the keys' queues.
    pub(crate) fn released_by(&self, change: &ParkedChange) -> u64 {
        let events = |key: Option<&ParkedKey>| key.map_or(0, |key| key.events);
        let keys = change.keys.iter().filter(|_| change.version > self.version);
        keys.map(|(key, new)| events(self.keys.get(key)).saturating_sub(events(new.as_ref()))).sum()
    }

    /// Says whether the change was new.
    pub(crate) fn apply(&mut self, change: &ParkedChange) -> bool {
        if change.version <= self.version {
            return false;
        }
        self.version = change.version;
        for &(key, parked) in &change.keys {
            match parked {
                Some(parked) => self.keys.insert(key, parked),
                None => self.keys.remove(&key),
            };
        }
        true
    }
}
