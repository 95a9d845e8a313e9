//! The deliveries that a share session has been given, by their offsets, which are all that a client knows of them.

use std::collections::BTreeMap;
use std::ops::Range;

use weirline_broker::delivery::DeliveryRange;
use weirline_record::Offset;

use super::Key;

/// Past this many runs the older half is forgotten, and left to the ack timeout.
const MOST_RUNS: usize = 16_384;

#[derive(Default)]
pub(super) struct Acquired {
    /// By their first offsets, each with the number of its addition. None overlap.
    runs: BTreeMap<(Key, u64), (DeliveryRange, u64)>,
    additions: u64,
}

pub(super) fn offsets(range: &DeliveryRange) -> Range<u64> {
    range.offset.0..range.offset.0 + u64::from(range.count)
}

fn part(range: DeliveryRange, offsets: Range<u64>) -> Option<DeliveryRange> {
    (!offsets.is_empty()).then(|| DeliveryRange {
        offset: Offset(offsets.start),
        count: (offsets.end - offsets.start) as u32,
        ..range
    })
}

impl Acquired {
    /// It takes the place of earlier deliveries of the same events.
    pub fn add(&mut self, key: Key, range: DeliveryRange) {
        self.take(key, offsets(&range));
        self.additions += 1;
        self.runs.insert((key, range.offset.0), (range, self.additions));
        self.keep_bound();
    }

    /// Those that lie within `wanted`.
    pub fn take(&mut self, key: Key, wanted: Range<u64>) -> Vec<DeliveryRange> {
        let before = self.runs.range((key, 0)..(key, wanted.end)).rev().map(|(_, &run)| run);
        let touched: Vec<_> = before.take_while(|(range, _)| offsets(range).end > wanted.start).collect();
        let mut taken = Vec::new();
        for (range, addition) in touched.into_iter().rev() {
            let Range { start, end } = offsets(&range);
            self.runs.remove(&(key, start));
            let rests = [start..wanted.start, wanted.end..end].into_iter().filter_map(|rest| part(range, rest));
            self.runs.extend(rests.map(|rest| ((key, rest.offset.0), (rest, addition))));
            taken.extend(part(range, start.max(wanted.start)..end.min(wanted.end)));
        }
        self.keep_bound();
        taken
    }

    pub fn keys(&self) -> Vec<Key> {
        let mut keys: Vec<_> = self.runs.keys().map(|&(key, _)| key).collect();
        keys.dedup();
        keys
    }

    fn keep_bound(&mut self) {
        if self.runs.len() > MOST_RUNS {
            let mut by_age: Vec<_> = self.runs.iter().map(|(&start, &(_, addition))| (addition, start)).collect();
            by_age.sort_unstable();
            for (_, start) in &by_age[..MOST_RUNS / 2] {
                self.runs.remove(start);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use uuid::Uuid;
    use weirline_broker::delivery::CursorRef;

    use super::*;

    const KEY: Key = (Uuid::nil(), 0);

    fn run(offsets: Range<u64>, attempt: u32) -> DeliveryRange {
        let (subscription, subscriber, partition, epoch) = Default::default();
        let cursor = CursorRef { subscription, subscriber, partition, epoch };
        part(DeliveryRange { cursor, replay: 0, offset: Offset(0), count: 0, attempt, round: 0 }, offsets).unwrap()
    }

    #[test]
    fn each_offset_is_taken_once_and_as_its_latest_delivery() {
        let mut acquired = Acquired::default();
        acquired.add(KEY, run(10..20, 1));
        acquired.add(KEY, run(12..14, 2));
        assert_eq!(acquired.take((Uuid::nil(), 1), 0..u64::MAX), []);
        assert_eq!(acquired.take(KEY, 11..15), [run(11..12, 1), run(12..14, 2), run(14..15, 1)]);
        assert_eq!(acquired.take(KEY, 0..u64::MAX), [run(10..11, 1), run(15..20, 1)]);
        assert_eq!(acquired.keys(), []);
    }

    #[test]
    fn session_that_acknowledges_nothing_forgets_its_oldest_deliveries() {
        let (mut acquired, count) = (Acquired::default(), MOST_RUNS as u64 + 1);
        (0..count).rev().for_each(|offset| acquired.add(KEY, run(offset..offset + 1, 1)));
        let kept = acquired.take(KEY, 0..u64::MAX);
        assert_eq!((kept.len(), kept[0]), (MOST_RUNS / 2 + 1, run(0..1, 1)));
    }
}
