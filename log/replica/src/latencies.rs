//! Durations counted in fixed buckets. It is a plain value, so one core fills it with no lock and others add copies up.

use std::time::Duration;

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Latencies {
    /// One for each bound, and a last for what is beyond them all.
    counts: [u64; Latencies::BOUNDS_US.len() + 1],
    sum_us: u64,
}

impl Latencies {
    /// The longest duration of each bucket, in microseconds.
    #[rustfmt::skip]
    pub const BOUNDS_US: [u64; 19] = [
        100, 250, 500, 1_000, 2_500, 5_000, 10_000, 25_000, 50_000, 100_000, 250_000, 500_000,
        1_000_000, 2_500_000, 5_000_000, 10_000_000, 30_000_000, 60_000_000, 300_000_000,
    ];

    pub fn observe(&mut self, duration: Duration, times: u64) {
        let us = u64::try_from(duration.as_micros()).unwrap_or(u64::MAX);
        self.counts[Latencies::BOUNDS_US.partition_point(|&bound| bound < us)] += times;
        self.sum_us = self.sum_us.saturating_add(us.saturating_mul(times));
    }

    pub fn add(&mut self, other: &Latencies) {
        self.counts.iter_mut().zip(other.counts).for_each(|(count, more)| *count += more);
        self.sum_us = self.sum_us.saturating_add(other.sum_us);
    }

    /// Each bucket's own count, not a running total.
    pub fn counts(&self) -> &[u64] {
        &self.counts
    }

    pub fn sum(&self) -> Duration {
        Duration::from_micros(self.sum_us)
    }
}
