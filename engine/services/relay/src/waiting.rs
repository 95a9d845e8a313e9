//! The rows that cannot become events, and the keys that wait behind them.
//!
//! Invariant: a key is passed over only as a whole, so its order holds. Forgetting a key is always safe: its oldest row
//! is then read first, and is refused again unless it has been fixed.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

/// More refused rows than this mean a wrong mapping, and end the relay.
pub const MOST_REFUSED: usize = 10_000;
const RETRY_AFTER: Duration = Duration::from_secs(5);
/// So that refused rows, however many, leave most rounds to the others.
const RETRIES_AT_ONCE: usize = 64;
const RETRY_GAP: Duration = Duration::from_secs(1);

/// What waits together.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Group {
    Key(String),
    /// A row without a key, by its address and the transaction that wrote it.
    Row(String),
}

struct Refused {
    report: String,
    /// `None` while it is being tried again.
    since: Option<Instant>,
}

#[derive(Default)]
pub struct Waiting {
    refused: BTreeMap<Group, Refused>,
    last_retry: Option<Instant>,
}

impl Waiting {
    pub fn count(&self) -> usize {
        self.refused.len()
    }

    pub fn holds(&self, group: &Group) -> bool {
        self.refused.get(group).is_some_and(|refused| refused.since.is_some())
    }

    /// Says whether the report is news.
    pub fn refuse(&mut self, group: Group, report: &str, now: Instant) -> bool {
        let earlier = self.refused.insert(group, Refused { report: report.to_owned(), since: Some(now) });
        earlier.is_none_or(|earlier| earlier.report != report)
    }

    /// For a group of which a row was stored. Says whether it had waited.
    pub fn forget(&mut self, group: &Group) -> bool {
        self.refused.remove(group).is_some()
    }

    /// For when no row is pending but those that wait: what was to be tried again has gone.
    pub fn forget_retried(&mut self) {
        self.refused.retain(|_, refused| refused.since.is_some());
    }

    /// Lets the groups that have waited longest be read again.
    pub fn retry_some(&mut self, now: Instant) {
        if self.last_retry.is_some_and(|last| now < last + RETRY_GAP) {
            return;
        }
        self.last_retry = Some(now);
        let is_due = |refused: &&mut Refused| refused.since.is_some_and(|since| since + RETRY_AFTER <= now);
        let mut due: Vec<_> = self.refused.values_mut().filter(is_due).collect();
        due.sort_by_key(|refused| refused.since);
        due.into_iter().take(RETRIES_AT_ONCE).for_each(|refused| refused.since = None);
    }

    /// The keys to pass over, and the rows.
    pub fn lists(&self) -> [Vec<&str>; 2] {
        let [mut keys, mut rows] = [Vec::new(), Vec::new()];
        for (group, _) in self.refused.iter().filter(|(_, refused)| refused.since.is_some()) {
            match group {
                Group::Key(key) => keys.push(&**key),
                Group::Row(row) => rows.push(&**row),
            }
        }
        [keys, rows]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn refused_rows_are_tried_again_a_few_at_a_time_and_reported_once() {
        let (mut waiting, start) = (Waiting::default(), Instant::now());
        let key = |number: usize| Group::Key(format!("{number:03}"));
        assert!((0..100).all(|number| waiting.refuse(key(number), "bad", start)));
        let mut left_at = |now| {
            waiting.retry_some(now);
            waiting.lists()[0].len()
        };
        assert_eq!([start, start + RETRY_AFTER, start + RETRY_AFTER].map(&mut left_at), [100, 36, 36]);
        assert!(!waiting.refuse(key(0), "bad", start + RETRY_AFTER));
        assert!(waiting.refuse(key(1), "bad in another way", start + RETRY_AFTER));
        waiting.retry_some(start + RETRY_AFTER + RETRY_GAP);
        waiting.forget_retried();
        assert_eq!((waiting.count(), &waiting.lists()[0][..]), (2, &["000", "001"][..]));
    }
}
