//! Small tools for the SDK's background tasks.

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

const FIRST_WAIT: Duration = Duration::from_millis(10);

/// Locks also after a panic elsewhere, so that destructors can still fail what is waiting.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A task that ends when this is dropped.
pub(crate) struct Task(tokio::task::JoinHandle<()>);

impl Task {
    pub fn spawn(task: impl Future<Output = ()> + Send + 'static) -> Task {
        Task(tokio::spawn(task))
    }
}

impl Drop for Task {
    fn drop(&mut self) {
        self.0.abort();
    }
}

/// Waits that double, with jitter, so that many clients do not return to a restarted node in step.
pub(crate) struct Backoff {
    next: Duration,
    longest: Duration,
}

impl Backoff {
    pub fn new(longest: Duration) -> Backoff {
        Backoff { next: FIRST_WAIT, longest }
    }

    pub fn reset(&mut self) {
        self.next = FIRST_WAIT;
    }

    pub fn next_wait(&mut self, random: u64) -> Duration {
        let wait = self.next.mul_f64(0.5 + random as f64 / u64::MAX as f64 / 2.0);
        self.next = (self.next * 2).min(self.longest);
        wait
    }
}
