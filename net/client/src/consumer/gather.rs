//! When acks that nobody awaits may wait for company. No I/O.
//!
//! Each frame of acks costs the node a replicated write, which at a steady trickle is half of its work. An ack may wait only
//! while that holds no delivery back: the node has said that the subscription does not go by acks, and the stream is busy
//! enough for its window to be far wider than what waits.

use std::time::{Duration, Instant};

pub(super) const LONGEST_WAIT: Duration = Duration::from_millis(10);
/// So many acks go at once.
pub(super) const MOST_EVENTS: u64 = 64;
/// A stream that has settled this many in a second is busy for the next.
const BUSY_EVENTS: u64 = 4 * MOST_EVENTS;
const SECOND: Duration = Duration::from_secs(1);

/// How one connection has been settling.
#[derive(Default)]
pub(super) struct Pace {
    counted_since: Option<Instant>,
    events: u64,
    busy_until: Option<Instant>,
}

impl Pace {
    /// Notes a confirmation of `events`, and what the node said with it.
    pub fn note(&mut self, events: u64, may_gather: bool, now: Instant) {
        if !may_gather {
            *self = Pace::default();
            return;
        }
        if self.counted_since.is_none_or(|since| now > since + SECOND) {
            (self.counted_since, self.events) = (Some(now), 0);
        }
        self.events += events;
        if self.events >= BUSY_EVENTS {
            *self = Pace { busy_until: Some(now + SECOND), ..Pace::default() };
        }
    }

    pub fn lets_acks_wait(&self, now: Instant) -> bool {
        self.busy_until.is_some_and(|until| now < until)
    }
}
