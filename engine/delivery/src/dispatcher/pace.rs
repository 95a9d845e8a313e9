//! A stream's window: how many deliveries it may have open, judged by how fast it finishes them.
//!
//! The window holds what the consumer finishes in about twice its own handling time plus a short while. So one that
//! works in parallel gets more each time round, and one that works in turn has a short queue.

use std::time::Duration;

/// The work that may queue at a consumer is this long, or this share of the ack timeout if that is less.
const QUEUE_TIME: Duration = Duration::from_secs(2);
const QUEUE_SHARE: u32 = 8;
/// The most that one round trip multiplies the window by.
const GROWTH: u64 = 4;
/// One to work on, and one at hand.
const LEAST_WINDOW: u64 = 2;
/// A consumer that settles nothing may be gathering a batch, so its window doubles this often, up to this size.
const SILENT_STEP: Duration = Duration::from_millis(100);
const SILENT_WINDOW: u64 = 16;

/// How an attached consumer's window is set.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Pace {
    #[default]
    Adaptive,
    Fixed(u32),
    /// The node's own consumer. It takes only what it can start on, and no event makes it crash or hang.
    Internal,
}

pub(super) struct Allowance {
    size: u64,
    /// How long a delivery takes when it does not queue.
    handling: Duration,
}

impl Default for Allowance {
    fn default() -> Allowance {
        Allowance { size: 1, handling: Duration::ZERO }
    }
}

impl Allowance {
    /// Learns that a delivery was settled `took` after it went out, and `finished` in that time with itself.
    pub fn observe(&mut self, finished: u64, took: Duration, ack_timeout: Duration) {
        if finished == 1 || self.handling.is_zero() || took < self.handling {
            self.handling = took;
        }
        let horizon = self.handling * 2 + QUEUE_TIME.min(ack_timeout / QUEUE_SHARE);
        let fits = (u128::from(finished) * horizon.as_micros() / took.as_micros().max(1)) as u64;
        let size = if took > horizon { fits } else { self.size.max(fits.min(finished * GROWTH)) };
        self.size = size.max(LEAST_WINDOW);
    }

    /// The consumer has taken up all of its `open` deliveries, and asks for more.
    pub fn widen(&mut self, open: u64) {
        self.size = self.size.max(open * 2);
    }

    /// The window of a consumer that has settled nothing for `silence`, and how much longer until it is wider.
    /// One whose deliveries have timed out gets only enough to show that it is alive.
    pub fn after(&self, silence: Duration, has_lapsed: bool) -> (u64, Option<Duration>) {
        let most = self.size.max(if has_lapsed { LEAST_WINDOW } else { SILENT_WINDOW });
        let (mut size, mut grows_at) = (self.size, self.handling * 2 + SILENT_STEP);
        while size < most && grows_at <= silence {
            (size, grows_at) = (most.min(size * 2), grows_at + SILENT_STEP);
        }
        (size, (size < most).then(|| grows_at - silence))
    }
}
