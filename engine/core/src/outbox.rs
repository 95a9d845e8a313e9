//! The frames that wait for one lane to a core of another node, with no I/O: a node's links and the simulator's both
//! drain it. They keep their order. When it is full, new frames are dropped.

use std::collections::VecDeque;
use std::time::Duration;

use bytes::Bytes;

use crate::Lane;

/// Far above a batch, because a snapshot of the metadata is one frame too.
pub const MAX_FRAME_BYTES: usize = 1 << 30;
/// What a frame is charged beside its bytes, so that empty ones are bounded too.
const OVERHEAD_BYTES: usize = 128;

pub struct Outbox {
    frames: VecDeque<Waiting>,
    bytes: usize,
    limit_bytes: usize,
}

struct Waiting {
    parts: Vec<Bytes>,
    bytes: usize,
    since: Duration,
}

impl Outbox {
    /// The bulk lane holds `queue_bytes`, and the control lane a quarter of that.
    pub fn new(lane: Lane, queue_bytes: usize) -> Outbox {
        let limit_bytes = if lane == Lane::Control { queue_bytes / 4 } else { queue_bytes };
        Outbox { frames: VecDeque::new(), bytes: 0, limit_bytes }
    }

    /// Whether the frame was taken. One may pass the limit, so that a frame larger than it can still be sent.
    pub fn push(&mut self, parts: Vec<Bytes>, now: Duration) -> bool {
        let bytes = parts.iter().map(Bytes::len).sum::<usize>() + OVERHEAD_BYTES;
        if self.bytes >= self.limit_bytes || bytes > MAX_FRAME_BYTES {
            return false;
        }
        self.bytes += bytes;
        self.frames.push_back(Waiting { parts, bytes, since: now });
        true
    }

    pub fn is_empty(&self) -> bool {
        self.frames.is_empty()
    }

    /// The parts of the oldest frame.
    pub fn pop(&mut self) -> Option<Vec<Bytes>> {
        let frame = self.frames.pop_front()?;
        self.bytes -= frame.bytes;
        Some(frame.parts)
    }

    /// For a link without a connection: frames that have waited too long are of no use to anybody.
    pub fn drop_older_than(&mut self, age: Duration, now: Duration) {
        while self.frames.front().is_some_and(|frame| frame.since + age < now) {
            self.pop();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn frame(mark: u8, bytes: usize) -> Vec<Bytes> {
        vec![vec![mark; bytes].into()]
    }

    fn marks(outbox: &mut Outbox) -> Vec<u8> {
        std::iter::from_fn(|| outbox.pop()).map(|parts| parts[0][0]).collect()
    }

    #[test]
    fn full_lane_drops_new_frames_until_there_is_room() {
        let [mut control, mut bulk] = [Lane::Control, Lane::Bulk].map(|lane| Outbox::new(lane, 4_000));
        assert_eq!([1, 2, 3].map(|mark| bulk.push(frame(mark, 2_000), Duration::ZERO)), [true, true, false]);
        assert_eq!([4, 5].map(|mark| control.push(frame(mark, 2_000), Duration::ZERO)), [true, false]);
        bulk.pop();
        assert!(bulk.push(frame(6, 2_000), Duration::ZERO));
        assert_eq!(marks(&mut bulk), [2, 6]);
    }

    #[test]
    fn only_frames_that_have_waited_too_long_are_dropped() {
        let (mut outbox, seconds) = (Outbox::new(Lane::Bulk, 4_000), Duration::from_secs);
        for at in [1, 2, 3] {
            outbox.push(frame(at, 1), seconds(at.into()));
        }
        outbox.drop_older_than(seconds(2), seconds(5));
        assert_eq!(marks(&mut outbox), [3]);
    }
}
