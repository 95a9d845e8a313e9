//! A partition's dedup window: where each recent (`source`, `id`) was first stored, by its 128-bit hash.

use std::collections::VecDeque;

use rustc_hash::FxHashMap;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use weirline_record::{EventRef, Offset, identity_hash};
use xxhash_rust::xxh3::xxh3_64;

/// How many of the newest events with one identity are searched for a content. An older one is stored again.
const SEARCHED_VERSIONS: usize = 16;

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
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Key {
    identity: u128,
    content: Option<u64>,
}

impl Key {
    pub(super) fn of(event: EventRef<'_>, dedup: Dedup) -> Key {
        let content = (dedup == Dedup::Content).then(|| xxh3_64(event.encoded()));
        Key { identity: identity_hash(event.source(), event.id()), content }
    }

    pub(super) fn without_content(self) -> Key {
        Key { content: None, ..self }
    }
}

#[derive(Clone, Copy, Serialize, Deserialize)]
struct Seen {
    identity: u128,
    offset: Offset,
    time_ms: u64,
    content: u64,
    /// How many entries back the one before with this identity is; 0 if there is none.
    #[serde(skip)]
    back: u64,
}

#[derive(Default)]
pub(super) struct Window {
    /// The oldest first.
    seen: VecDeque<Seen>,
    /// The position of each identity's newest entry, counted from the first ever recorded.
    positions: FxHashMap<u128, u64>,
    forgotten: u64,
}

impl Window {
    /// Where the event was stored, if that was after `since_ms`.
    pub(super) fn find(&self, key: Key, since_ms: u64) -> Option<Offset> {
        let earlier = |&index: &u64| {
            Some(self.seen[index as usize].back).filter(|&back| back > 0).and_then(|back| index.checked_sub(back))
        };
        let newest_first = std::iter::successors(Some(self.positions.get(&key.identity)? - self.forgotten), earlier);
        let mut versions = newest_first.take(SEARCHED_VERSIONS).map(|index| self.seen[index as usize]);
        let seen = versions.find(|seen| key.content.is_none_or(|content| content == seen.content))?;
        (seen.time_ms > since_ms).then_some(seen.offset)
    }

    pub(super) fn record(&mut self, Key { identity, content }: Key, offset: Offset, time_ms: u64) {
        let position = self.forgotten + self.seen.len() as u64;
        let back = self.positions.insert(identity, position).map_or(0, |earlier| position - earlier);
        self.seen.push_back(Seen { identity, offset, time_ms, content: content.unwrap_or_default(), back });
    }

    /// From a checkpoint of version 1, which has no contents.
    pub(super) fn of_identities(seen: Vec<(u128, Offset, u64)>) -> Window {
        let mut window = Window::default();
        for (identity, offset, time_ms) in seen {
            window.record(Key { identity, content: None }, offset, time_ms);
        }
        window
    }

    /// Forgets what was stored up to `since_ms`, then the oldest down to `limit`. Gives how many went early.
    pub(super) fn trim(&mut self, since_ms: u64, limit: usize) -> u64 {
        let mut early = 0;
        while let Some(&oldest) = self.seen.front()
            && (oldest.time_ms <= since_ms || self.seen.len() > limit)
        {
            self.seen.pop_front();
            if self.positions.get(&oldest.identity) == Some(&self.forgotten) {
                self.positions.remove(&oldest.identity);
            }
            self.forgotten += 1;
            early += u64::from(oldest.time_ms > since_ms);
        }
        early
    }
}

impl Serialize for Window {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.seen.serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Window {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Window, D::Error> {
        let mut window = Window::default();
        for seen in Vec::<Seen>::deserialize(deserializer)? {
            window.record(Key { identity: seen.identity, content: Some(seen.content) }, seen.offset, seen.time_ms);
        }
        Ok(window)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn key(identity: u128) -> Key {
        Key { identity, content: None }
    }

    #[test]
    fn each_content_of_one_identity_is_found_after_a_checkpoint_until_it_is_forgotten() {
        let (mut window, version) = (Window::default(), |content| Key { content: Some(content), ..key(7) });
        for n in 1..=3 {
            window.record(version(n), Offset(n), 100);
            window.record(key(n.into()), Offset(9), 100);
        }
        let mut window: Window = postcard::from_bytes(&postcard::to_stdvec(&window).unwrap()).unwrap();
        window.trim(0, 5);
        let found = [version(1), version(2), version(3), version(4), key(7)].map(|key| window.find(key, 0));
        assert_eq!(found, [None, Some(Offset(2)), Some(Offset(3)), None, Some(Offset(3))]);
    }

    #[test]
    fn identity_stored_again_after_the_window_outlives_its_first_entry() {
        let mut window = Window::default();
        window.record(key(7), Offset(0), 100);
        assert_eq!((window.find(key(7), 99), window.find(key(7), 100)), (Some(Offset(0)), None));
        window.record(key(7), Offset(5), 200);
        assert_eq!(window.trim(100, 9), 0);
        assert_eq!(window.find(key(7), 100), Some(Offset(5)));
    }

    #[test]
    fn limit_forgets_the_oldest_and_counts_them() {
        let mut window = Window::default();
        (0..5).for_each(|n| window.record(key(n.into()), Offset(n), 100));
        assert_eq!(window.trim(0, 3), 2);
        let window: Window = postcard::from_bytes(&postcard::to_stdvec(&window).unwrap()).unwrap();
        assert_eq!((window.find(key(1), 0), window.find(key(2), 0)), (None, Some(Offset(2))));
    }
}
