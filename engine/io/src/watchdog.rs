//! A thread that wakes a core whose tick is overdue.
//!
//! The tick ends glommio's park with runnable tasks, unless the tick is itself one of them: then its timer has fired,
//! nothing has set the next, and the core would sleep until somebody connects. No task can close that gap.

use std::future::poll_fn;
use std::io;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::task::{Poll, Waker};
use std::time::Duration;

use glommio::LocalExecutor;

/// The tick's side. The thread ends soon after it is dropped.
pub(crate) struct Watchdog(Arc<AtomicBool>);

impl Watchdog {
    /// Starts a thread that wakes `executor` after each `interval` without a [`Watchdog::feed`].
    pub(crate) fn start(executor: &LocalExecutor, interval: Duration) -> io::Result<Watchdog> {
        let (fed, waker) = (Arc::new(AtomicBool::new(false)), waker_of(executor));
        let watched = Arc::downgrade(&fed);
        std::thread::Builder::new().name("watchdog".into()).spawn(move || {
            while let Some(fed) = watched.upgrade().map(|fed| fed.swap(false, Ordering::Relaxed)) {
                if !fed {
                    waker.wake_by_ref();
                }
                std::thread::sleep(interval);
            }
        })?;
        Ok(Watchdog(fed))
    }

    pub(crate) fn feed(&self) {
        self.0.store(true, Ordering::Relaxed);
    }
}

/// The waker of a task that does nothing. It exists before the executor runs, which can park before its first task.
fn waker_of(executor: &LocalExecutor) -> Waker {
    let slot = Arc::new(OnceLock::new());
    let filled = slot.clone();
    let idle = poll_fn(move |context| {
        filled.get_or_init(|| context.waker().clone());
        Poll::<()>::Pending
    });
    executor.spawn(idle).detach();
    slot.get().expect("an executor's own spawn polls the task at once").clone()
}
