//! The frames that wait for one core of another node, with no I/O: a node's links and the simulator's both drain it.
//!
//! Each lane keeps its order and has its own limit. When a lane is full, its new frames are dropped.

use std::collections::VecDeque;
use std::time::Duration;

use bytes::Bytes;

use crate::Lane;

/// Far above a batch, because a snapshot of the metadata is one frame too.
pub const MAX_FRAME_BYTES: usize = 1 << 30;
/// What a frame is charged beside its bytes, so that empty ones are bounded too.
const OVERHEAD_BYTES: usize = 128;

pub struct Outbox {
    control: Queue,
    bulk: Queue,
}

struct Queue {
    frames: VecDeque<Waiting>,
    bytes: usize,
    limit_bytes: usize,
}

struct Waiting {
    parts: Vec<Bytes>,
    bytes: usize,
    since: Duration,
}

impl Queue {
    fn pop_if(&mut self, condition: impl FnOnce(&mut Waiting) -> bool) -> Option<Waiting> {
        let frame = self.frames.pop_front_if(condition)?;
        self.bytes -= frame.bytes;
        Some(frame)
    }
}

impl Outbox {
    /// The bulk lane holds `limit_bytes`, and the control lane a quarter of that.
    pub fn new(limit_bytes: usize) -> Outbox {
        let queue = |limit_bytes| Queue { frames: VecDeque::new(), bytes: 0, limit_bytes };
        Outbox { control: queue(limit_bytes / 4), bulk: queue(limit_bytes) }
    }

    /// Whether the frame was taken. One may pass the limit, so that a frame larger than it can still be sent.
    pub fn push(&mut self, lane: Lane, parts: Vec<Bytes>, now: Duration) -> bool {
        let (queue, bytes) = (self.queue(lane), parts.iter().map(Bytes::len).sum::<usize>() + OVERHEAD_BYTES);
        if queue.bytes >= queue.limit_bytes || bytes > MAX_FRAME_BYTES {
            return false;
        }
        queue.bytes += bytes;
        queue.frames.push_back(Waiting { parts, bytes, since: now });
        true
    }

    pub fn has_frames(&self, lane: Lane) -> bool {
        let queue = if lane == Lane::Control { &self.control } else { &self.bulk };
        !queue.frames.is_empty()
    }

    /// The lane's oldest frames, until they come to `bytes`: at least one, if any waits.
    pub fn take(&mut self, lane: Lane, bytes: usize) -> impl Iterator<Item = Vec<Bytes>> {
        let (queue, mut taken_bytes) = (self.queue(lane), 0);
        std::iter::from_fn(move || {
            let frame = queue.pop_if(|_| taken_bytes < bytes.max(1))?;
            taken_bytes += frame.bytes;
            Some(frame.parts)
        })
    }

    /// For a link without a connection: frames that have waited too long are of no use to anybody.
    pub fn drop_older_than(&mut self, age: Duration, now: Duration) {
        for queue in [&mut self.control, &mut self.bulk] {
            while queue.pop_if(|frame| frame.since + age < now).is_some() {}
        }
    }

    fn queue(&mut self, lane: Lane) -> &mut Queue {
        if lane == Lane::Control { &mut self.control } else { &mut self.bulk }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn frame(mark: u8, bytes: usize) -> Vec<Bytes> {
        vec![vec![mark; bytes].into()]
    }

    fn marks(outbox: &mut Outbox, lane: Lane, bytes: usize) -> Vec<u8> {
        outbox.take(lane, bytes).map(|parts| parts[0][0]).collect()
    }

    #[test]
    fn full_lane_drops_new_frames_and_leaves_the_other_its_room() {
        let mut outbox = Outbox::new(4_000);
        let mut push = |lane, mark| outbox.push(lane, frame(mark, 2_000), Duration::ZERO);
        assert_eq!([1, 2, 3].map(|mark| push(Lane::Bulk, mark)), [true, true, false]);
        assert_eq!([4, 5].map(|mark| push(Lane::Control, mark)), [true, false]);
        assert_eq!(marks(&mut outbox, Lane::Bulk, 1), [1]);
        assert!(outbox.push(Lane::Bulk, frame(6, 2_000), Duration::ZERO));
        assert_eq!(marks(&mut outbox, Lane::Bulk, usize::MAX), [2, 6]);
    }

    #[test]
    fn only_frames_that_have_waited_too_long_are_dropped() {
        let (mut outbox, seconds) = (Outbox::new(4_000), Duration::from_secs);
        for (lane, at) in [(Lane::Control, 1), (Lane::Bulk, 2), (Lane::Bulk, 3)] {
            outbox.push(lane, frame(at, 1), seconds(at.into()));
        }
        outbox.drop_older_than(seconds(2), seconds(5));
        assert!(!outbox.has_frames(Lane::Control));
        assert_eq!(marks(&mut outbox, Lane::Bulk, usize::MAX), [3]);
    }
}
