//! Whether a core stores events so fast that indexing their ids would slow it down.

use std::cell::Cell;
use std::time::Duration;

const PERIOD: Duration = Duration::from_secs(1);
/// A core counts as busy for this long after the rate was last passed, so that a burst leaves one hole and not many.
const CALM_AFTER: Duration = Duration::from_secs(5);

#[derive(Default)]
pub(super) struct Pace {
    most_events: u64,
    /// Since when, and how many.
    counted: Cell<(Duration, u64)>,
    busy_until: Cell<Duration>,
}

impl Pace {
    pub fn new(events_per_s: u64) -> Pace {
        Pace { most_events: events_per_s, ..Pace::default() }
    }

    pub fn count(&self, events: u32, now: Duration) {
        let (since, before) = Some(self.counted.get()).filter(|&(since, _)| now < since + PERIOD).unwrap_or((now, 0));
        self.counted.set((since, before + u64::from(events)));
        if before + u64::from(events) > self.most_events {
            self.busy_until.set(now + CALM_AFTER);
        }
    }

    pub fn is_busy(&self, now: Duration) -> bool {
        self.most_events == 0 || now < self.busy_until.get()
    }
}
