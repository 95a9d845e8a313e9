//! A partition's dedup window: where each recent (`source`, `id`) was first stored, by its 128-bit hash.

use std::collections::VecDeque;

use rustc_hash::FxHashMap;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use weirline_record::Offset;

#[derive(Clone, Copy, Serialize, Deserialize)]
struct Seen {
    identity: u128,
    offset: Offset,
    time_ms: u64,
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
    pub(super) fn find(&self, identity: u128, since_ms: u64) -> Option<Offset> {
        let seen = self.seen[(self.positions.get(&identity)? - self.forgotten) as usize];
        (seen.time_ms > since_ms).then_some(seen.offset)
    }

    pub(super) fn record(&mut self, identity: u128, offset: Offset, time_ms: u64) {
        self.positions.insert(identity, self.forgotten + self.seen.len() as u64);
        self.seen.push_back(Seen { identity, offset, time_ms });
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
            window.record(seen.identity, seen.offset, seen.time_ms);
        }
        Ok(window)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn identity_stored_again_after_the_window_outlives_its_first_entry() {
        let mut window = Window::default();
        window.record(7, Offset(0), 100);
        assert_eq!((window.find(7, 99), window.find(7, 100)), (Some(Offset(0)), None));
        window.record(7, Offset(5), 200);
        assert_eq!(window.trim(100, 9), 0);
        assert_eq!(window.find(7, 100), Some(Offset(5)));
    }

    #[test]
    fn limit_forgets_the_oldest_and_counts_them() {
        let mut window = Window::default();
        (0..5).for_each(|n| window.record(n.into(), Offset(n), 100));
        assert_eq!(window.trim(0, 3), 2);
        let window: Window = postcard::from_bytes(&postcard::to_stdvec(&window).unwrap()).unwrap();
        assert_eq!((window.find(1, 0), window.find(2, 0)), (None, Some(Offset(2))));
    }
}
