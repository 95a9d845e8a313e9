//! Sets and maps over ranges of positions, whose size follows the number of ranges and not their length.

use std::collections::BTreeMap;
use std::ops::Range;

use serde::{Deserialize, Serialize};

/// Disjoint, non-empty ranges with a value each. Neighbours with equal values are one range.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RangeMap<V>(BTreeMap<u64, (u64, V)>);

impl<V> Default for RangeMap<V> {
    fn default() -> Self {
        RangeMap(BTreeMap::new())
    }
}

impl<V: Clone + PartialEq> RangeMap<V> {
    /// The number of ranges.
    pub fn len(&self) -> usize {
        self.0.len()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn iter(&self) -> impl DoubleEndedIterator<Item = (Range<u64>, &V)> {
        self.0.iter().map(|(&start, (end, value))| (start..*end, value))
    }

    /// The range that holds `position`.
    pub fn get(&self, position: u64) -> Option<(Range<u64>, &V)> {
        let (&start, (end, value)) = self.0.range(..=position).next_back()?;
        (position < *end).then_some((start..*end, value))
    }

    /// The whole of each range that has a position in `range`.
    pub fn overlapping(&self, range: Range<u64>) -> impl Iterator<Item = (Range<u64>, &V)> {
        let first = self.get(range.start).map_or(range.start, |(found, _)| found.start);
        let starts = if range.is_empty() { first..first } else { first..range.end };
        self.0.range(starts).map(|(&start, (end, value))| (start..*end, value))
    }

    /// The parts of the map that lie within `range`.
    pub fn within(&self, range: Range<u64>) -> impl Iterator<Item = (Range<u64>, &V)> {
        let Range { start, end } = range;
        self.overlapping(range).map(move |(found, value)| (found.start.max(start)..found.end.min(end), value))
    }

    /// The parts of `range` that the map does not hold.
    pub fn missing(&self, range: Range<u64>) -> Vec<Range<u64>> {
        let mut missing = Vec::new();
        let mut next = range.start;
        for (part, _) in self.within(range.clone()) {
            if next < part.start {
                missing.push(next..part.start);
            }
            next = part.end;
        }
        if next < range.end {
            missing.push(next..range.end);
        }
        missing
    }

    pub fn remove(&mut self, range: Range<u64>) {
        if range.is_empty() {
            return;
        }
        while let Some((&start, &(end, _))) = self.0.range(..range.end).next_back()
            && end > range.start
        {
            let (_, value) = self.0.remove(&start).expect("it was just found");
            if end > range.end {
                self.0.insert(range.end, (end, value.clone()));
            }
            if start < range.start {
                self.0.insert(start, (range.start, value));
            }
        }
    }

    /// Gives all of `range` this value.
    pub fn set(&mut self, mut range: Range<u64>, value: V) {
        if range.is_empty() {
            return;
        }
        self.remove(range.clone());
        if let Some((before, _)) = range.start.checked_sub(1).and_then(|at| self.get(at)).filter(|(_, v)| **v == value)
        {
            range.start = before.start;
        }
        if let Some(&(end, _)) = self.0.get(&range.end).filter(|(_, after)| *after == value) {
            self.0.remove(&range.end);
            range.end = end;
        }
        self.0.insert(range.start, (range.end, value));
    }
}

/// A set of positions.
pub type RangeSet = RangeMap<()>;

impl RangeSet {
    pub fn insert(&mut self, range: Range<u64>) {
        self.set(range, ());
    }

    pub fn ranges(&self) -> impl DoubleEndedIterator<Item = Range<u64>> {
        self.iter().map(|(range, ())| range)
    }

    pub fn contains(&self, position: u64) -> bool {
        self.get(position).is_some()
    }

    /// Whether the set holds all of `range`.
    pub fn covers(&self, range: &Range<u64>) -> bool {
        self.first_absent(range.start) >= range.end
    }

    /// The first position from `from` on that the set does not hold.
    pub fn first_absent(&self, from: u64) -> u64 {
        self.get(from).map_or(from, |(range, ())| range.end)
    }

    /// How many positions of `range` the set does not hold.
    pub fn count_missing(&self, range: Range<u64>) -> u64 {
        let held: u64 = self.within(range.clone()).map(|(part, ())| part.end - part.start).sum();
        range.end.saturating_sub(range.start) - held
    }
}
