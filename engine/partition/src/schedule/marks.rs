//! What the headers of a scheduler's batches say, in the place of a producer id and a sequence.
//!
//! Copies of a log keep those headers, so a restored or mirrored partition knows what it has been given.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use weirline_record::{Batch, Offset, PartitionId, ProducerId};

use super::Key;

const FIELD_BITS: u32 = 44;
/// Stands for no partition, in the header of a checkpoint.
pub(super) const CHECKPOINT: PartitionId = PartitionId(0xffff);

/// Every event that is due by `due_ms`, and that was published to its schedule log below the offset `end`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Step {
    pub due_ms: u64,
    pub end: Offset,
}

impl Step {
    fn includes(self, other: Step) -> bool {
        self.due_ms >= other.due_ms && self.end >= other.end
    }

    /// `origin` is the partition whose schedule log it is about.
    pub(super) fn header(self, origin: PartitionId) -> (ProducerId, u64) {
        // Rounding down claims too little, which is safe.
        let field = |value: u64| u128::from(value.min((1 << FIELD_BITS) - 1));
        let bits = (u128::from(origin.0) << FIELD_BITS | field(self.end.0)) << FIELD_BITS | field(self.due_ms);
        (ProducerId(ProducerId::FIRST_SCHEDULER.0 | (bits >> 64) as u64), bits as u64)
    }

    fn of_header(producer: ProducerId, sequence: u64) -> (PartitionId, Step) {
        let bits = u128::from(producer.0 ^ ProducerId::FIRST_SCHEDULER.0) << 64 | u128::from(sequence);
        let field = |at: u32| (bits >> (at * FIELD_BITS)) as u64 & ((1 << FIELD_BITS) - 1);
        (PartitionId(field(2) as u32), Step { due_ms: field(0), end: Offset(field(1)) })
    }
}

/// The events that have been released. It has more than one step only while the clock is behind an earlier reading.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Released(Vec<Step>);

impl Released {
    pub fn covers(&self, key: Key) -> bool {
        self.has(Step { due_ms: key.due_ms, end: key.published + 1 })
    }

    /// The latest time of what it has and `other` has not.
    pub fn beyond(&self, other: &Released) -> Option<u64> {
        self.0.iter().filter(|&&step| !other.has(step)).map(|step| step.due_ms).max()
    }

    pub fn add(&mut self, step: Step) {
        if !self.has(step) {
            self.0.retain(|&earlier| !step.includes(earlier));
            self.0.push(step);
        }
    }

    /// The offset of the schedule log after the last that it speaks of.
    pub(super) fn end(&self) -> Offset {
        self.0.iter().map(|step| step.end).max().unwrap_or_default()
    }

    fn has(&self, step: Step) -> bool {
        self.0.iter().any(|known| known.includes(step))
    }
}

/// The first offset of its log that a scheduler's checkpoint needs. `None` for any other batch.
pub fn needed_by_checkpoint(batch: &Batch) -> Option<Offset> {
    let (origin, step) = Step::of_header(batch.producer(), batch.sequence());
    (batch.producer().is_scheduler() && origin == CHECKPOINT).then_some(step.end)
}

/// Part of a replica's checkpoint.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Marks {
    /// In a partition: what it has been given of each partition's schedule log.
    released: BTreeMap<PartitionId, Released>,
    /// In a schedule log: where the scheduler's last checkpoint is, and the first offset that it needs.
    pub(super) checkpoint: Option<(Offset, Offset)>,
}

impl Marks {
    /// Takes a scheduler's batch.
    pub(crate) fn record(&mut self, batch: &Batch, offset: Offset) {
        match Step::of_header(batch.producer(), batch.sequence()) {
            (CHECKPOINT, step) => self.checkpoint = Some((offset, step.end)),
            (origin, step) => self.released.entry(origin).or_default().add(step),
        }
    }

    pub(super) fn released(&self, origin: PartitionId) -> Released {
        self.released.get(&origin).cloned().unwrap_or_default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn step(due_ms: u64, end: u64) -> Step {
        Step { due_ms, end: Offset(end) }
    }

    #[test]
    fn step_survives_its_header() {
        let most = (1 << FIELD_BITS) - 1;
        for (origin, step) in
            [(PartitionId(0), step(0, 0)), (CHECKPOINT, step(most, 1)), (PartitionId(7), step(5, most))]
        {
            let (producer, sequence) = step.header(origin);
            assert!(producer.is_scheduler());
            assert_eq!(Step::of_header(producer, sequence), (origin, step));
        }
    }

    #[test]
    fn event_published_after_the_clock_stepped_back_is_not_taken_for_released() {
        let (mut released, key) = (Released::default(), |due_ms, at| Key { due_ms, published: Offset(at) });
        released.add(step(9_000, 10));
        assert!(released.covers(key(9_000, 9)) && !released.covers(key(9_001, 9)) && !released.covers(key(5, 10)));
        released.add(step(100, 20));
        assert!(released.covers(key(9_000, 9)) && released.covers(key(100, 19)) && !released.covers(key(101, 19)));
        released.add(step(9_000, 20));
        assert_eq!(released.0, [step(9_000, 20)]);
    }
}
