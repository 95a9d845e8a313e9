//! The timetable of a fixed-rate run. Event k is due at k / rate, and belongs to producer k modulo their number.
//!
//! A thread keeps the time, because tokio's timers would add up to two milliseconds to every latency.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::Notify;

/// At high rates, events that fall due within this long are woken for together.
const SHORTEST_SLEEP: Duration = Duration::from_micros(50);

pub struct Pace {
    start: Instant,
    rate: u64,
    alarms: Vec<Notify>,
}

impl Pace {
    /// The thread ends soon after the last reference is dropped.
    pub fn start(start: Instant, rate: u64, producers: usize) -> std::io::Result<Arc<Pace>> {
        let pace = Arc::new(Pace { start, rate, alarms: (0..producers).map(|_| Notify::new()).collect() });
        let weak = Arc::downgrade(&pace);
        std::thread::Builder::new().name("pace".to_owned()).spawn(move || {
            let mut next = 0;
            while let Some(pace) = weak.upgrade() {
                let due = pace.due_by(Instant::now());
                for number in (next..due).take(producers) {
                    pace.alarm(number).notify_one();
                }
                next = due;
                let at = pace.time_of(next);
                drop(pace);
                std::thread::sleep(at.saturating_duration_since(Instant::now()).max(SHORTEST_SLEEP));
            }
        })?;
        Ok(pace)
    }

    pub fn time_of(&self, number: u64) -> Instant {
        self.start + Duration::from_nanos((u128::from(number) * 1_000_000_000).div_ceil(self.rate.into()) as u64)
    }

    /// How many events are due by `now`.
    fn due_by(&self, now: Instant) -> u64 {
        (now.saturating_duration_since(self.start).as_nanos() * u128::from(self.rate) / 1_000_000_000) as u64 + 1
    }

    /// Rings when this event, or another of its producer, has fallen due.
    pub fn alarm(&self, number: u64) -> &Notify {
        &self.alarms[(number % self.alarms.len() as u64) as usize]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_event_is_counted_as_due_from_exactly_its_time() {
        let pace = Pace { start: Instant::now(), rate: 7, alarms: Vec::new() };
        for number in 1..100 {
            assert_eq!(pace.due_by(pace.time_of(number)), number + 1);
            assert_eq!(pace.due_by(pace.time_of(number) - Duration::from_nanos(1)), number);
        }
    }
}
