//! One core's copy of an allowance for a rate.

use std::time::Duration;

/// How much of its rate a tenant can save up.
const BURST: Duration = Duration::from_secs(1);

/// An allowance, as the moment up to which it has been spent.
#[derive(Default)]
pub(super) struct Bucket {
    rate: u64,
    spent_until: Duration,
}

impl Bucket {
    /// A new rate starts afresh, so that raising it lifts a debt at once.
    pub fn at(&mut self, rate: u64) -> &mut Bucket {
        if self.rate != rate {
            *self = Bucket { rate, spent_until: Duration::ZERO };
        }
        self
    }

    pub fn wait(&self, now: Duration) -> Duration {
        self.spent_until.saturating_sub(now + BURST)
    }

    pub fn charge(&mut self, now: Duration, amount: u64) {
        let nanos = u128::from(amount) * 1_000_000_000 / u128::from(self.rate.max(1));
        self.spent_until = self.spent_until.max(now) + Duration::from_nanos(nanos.try_into().unwrap_or(u64::MAX));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn idle_time_saves_up_one_second_and_no_more() {
        let (mut bucket, now) = (Bucket::default(), Duration::from_secs(1000));
        bucket.at(10).charge(now, 10);
        assert_eq!(bucket.wait(now), Duration::ZERO);
        bucket.charge(now, 1);
        assert_eq!(bucket.wait(now), Duration::from_millis(100));
    }

    #[test]
    fn overdraft_is_paid_back_unless_the_rate_changes() {
        let (mut bucket, now) = (Bucket::default(), Duration::ZERO);
        bucket.at(10).charge(now, 100);
        assert_eq!(bucket.at(10).wait(now), Duration::from_secs(9));
        assert_eq!(bucket.at(1000).wait(now), Duration::ZERO);
    }
}
