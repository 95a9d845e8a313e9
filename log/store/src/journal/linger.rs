//! Whether commits that are in no hurry, such as acks, wait a moment to share the sync of one that is.
//!
//! It pays while publishes come steadily and nobody waits for the acks. So it stops when a wait was in vain, and now and
//! then it tries without: if more acks follow at once, a consumer was being held back.

use std::time::Duration;

pub(super) const LONGEST_WAIT: Duration = Duration::from_millis(2);
const WAITS_BETWEEN_TRIALS: u32 = 16;
const MAX_SKIPS: u32 = 255;

#[derive(Default)]
pub(super) struct Linger {
    /// How many more chances to wait are passed over.
    skips: u32,
    /// How many were, after the last wait that was in vain.
    backoff: u32,
    waits: u32,
    last_write_was_unhurried: bool,
}

impl Linger {
    /// Asked when none of the commits for the next write is in a hurry.
    pub fn should_wait(&mut self) -> bool {
        if self.last_write_was_unhurried {
            self.skips = self.skips.max(WAITS_BETWEEN_TRIALS);
        }
        let waits = self.skips == 0;
        self.skips = self.skips.saturating_sub(1);
        waits
    }

    pub fn note_wait(&mut self, was_joined: bool) {
        self.waits = (self.waits + 1) % WAITS_BETWEEN_TRIALS;
        self.backoff = if was_joined { 0 } else { MAX_SKIPS.min(2 * self.backoff + 1) };
        self.skips = self.backoff.max((self.waits == 0).into());
    }

    pub fn note_write(&mut self, is_unhurried: bool) {
        self.last_write_was_unhurried = is_unhurried;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many of 1,000 acks wait, if a publish follows every so many acks, and whether it ends a wait.
    fn waits(acks_for_a_publish: u32, is_joined: bool) -> usize {
        let (mut linger, mut acks) = (Linger::default(), 0);
        let waited = |_: &u32| {
            let waits = linger.should_wait();
            if waits {
                linger.note_wait(is_joined);
            }
            acks = if waits && is_joined { 0 } else { (acks + 1) % acks_for_a_publish };
            linger.note_write(acks > 0);
            waits
        };
        (0..1_000).filter(waited).count()
    }

    #[test]
    fn acks_wait_for_steady_publishes() {
        assert!(waits(1, true) > 900);
    }

    #[test]
    fn acks_seldom_wait_for_a_publish_that_waits_for_them() {
        assert!(waits(1, false) < 15);
    }

    #[test]
    fn consumer_that_is_catching_up_is_not_held_to_the_pace_of_the_publishes() {
        assert_eq!(waits(4, true), WAITS_BETWEEN_TRIALS as usize);
    }
}
