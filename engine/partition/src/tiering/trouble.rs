//! What keeps failing: when to try it again, and what to tell the operator.

use std::cell::{Cell, RefCell};
use std::time::Duration;

use weirline_core::Core;
use weirline_record::Offset;

use super::store::Failure;

const FIRST_PAUSE: Duration = Duration::from_secs(1);
const MOST_DOUBLINGS: u32 = 3;
/// A store fails now and then, and one failure needs nobody.
const REPORTED_AFTER: u32 = 2;
/// Nothing tries a read again but its reader, who may have left.
const READS_REMEMBERED: Duration = Duration::from_secs(30);

/// The failures in a row of one chore.
#[derive(Default)]
pub(super) struct Trouble {
    failures: Cell<u32>,
    retry_at: Cell<Duration>,
    last: RefCell<Option<Box<Failure>>>,
}

impl Trouble {
    /// Runs `chore`, unless it is pausing after a failure. Both say whether something was done.
    pub async fn attempt(&self, core: &Core, chore: impl Future<Output = Result<bool, Failure>>) -> bool {
        if core.runtime.now() < self.retry_at.get() {
            return false;
        }
        match chore.await {
            Ok(has_worked) => {
                self.clear();
                return has_worked;
            }
            // None is the store's fault.
            Err(Failure::Outdated | Failure::NoAgreement | Failure::Unclaimed) => {}
            Err(failure) => {
                self.failures.update(|failures| failures.saturating_add(1));
                if self.failures.get() == REPORTED_AFTER {
                    tracing::warn!("the archive cannot be used, and is tried again: {failure}");
                }
                self.last.replace(Some(Box::new(failure)));
            }
        }
        let doublings = self.failures.get().saturating_sub(1).min(MOST_DOUBLINGS);
        self.retry_at.set(core.runtime.now() + FIRST_PAUSE * (1 << doublings));
        false
    }

    pub fn clear(&self) {
        self.failures.set(0);
        self.last.take();
    }

    pub fn cause(&self) -> Option<String> {
        self.last.borrow().as_ref().filter(|_| self.failures.get() >= REPORTED_AFTER).map(ToString::to_string)
    }
}

/// The last read of a replica's runs that failed: when, at which offset, and why.
#[derive(Default)]
pub(super) struct ReadTrouble(RefCell<Option<Box<(Duration, Offset, Failure)>>>);

impl ReadTrouble {
    pub fn failed(&self, now: Duration, at: Offset, failure: Failure) {
        if self.cause(now).is_none() {
            tracing::warn!("a read of the archive has failed: {failure}");
        }
        self.0.replace(Some(Box::new((now, at, failure))));
    }

    /// Any answer shows that the store is back. Damage is disproved only by a read of the same place.
    pub fn succeeded(&self, at: Offset) {
        self.0.borrow_mut().take_if(|last| last.1 == at || matches!(last.2, Failure::Store(_)));
    }

    pub fn cause(&self, now: Duration) -> Option<String> {
        self.0.borrow().as_ref().filter(|last| now < last.0 + READS_REMEMBERED).map(|last| last.2.to_string())
    }
}
