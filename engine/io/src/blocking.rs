//! Threads for calls that may block, so that no core ever makes one.
//!
//! A pool's queue holds one job for each caller that waits, so it is bounded by the callers' own limits.

use std::collections::VecDeque;
use std::io;
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use futures_channel::oneshot;

use crate::cpus;

const IDLE_EXIT: Duration = Duration::from_secs(30);

/// For the file system. Name resolution has its own pool, so that a dead DNS server cannot stall the log.
pub(crate) static FILES: Pool = Pool::new("weirline-files", 16);
pub(crate) static NAMES: Pool = Pool::new("weirline-names", 8);
/// For long computations, such as compression. They yield to the cores, whose CPUs they share.
pub(crate) static WORK: Pool = Pool::new("weirline-work", 16).nicer_by(5);

/// Runs `read`, which may block on the file system, off the core.
pub async fn off_core<T: Send + 'static>(read: impl FnOnce() -> io::Result<T> + Send + 'static) -> io::Result<T> {
    FILES.run(read).await
}

type Job = Box<dyn FnOnce() + Send>;

pub(crate) struct Pool {
    name: &'static str,
    max_threads: usize,
    niceness: i32,
    state: Mutex<State>,
    work: Condvar,
}

struct State {
    jobs: VecDeque<Job>,
    threads: usize,
    idle: usize,
}

impl Pool {
    const fn new(name: &'static str, max_threads: usize) -> Pool {
        let state = Mutex::new(State { jobs: VecDeque::new(), threads: 0, idle: 0 });
        Pool { name, max_threads, niceness: 0, state, work: Condvar::new() }
    }

    const fn nicer_by(mut self, niceness: i32) -> Pool {
        self.niceness = niceness;
        self
    }

    /// Starts `job` at once. It runs to its end even if the future is dropped.
    pub(crate) fn run<T: Send + 'static, F: FnOnce() -> io::Result<T> + Send + 'static>(
        &'static self,
        job: F,
    ) -> impl Future<Output = io::Result<T>> + use<T, F> {
        let (sender, receiver) = oneshot::channel();
        let queued = self.push(Box::new(move || drop(sender.send(job()))));
        async move {
            queued?;
            receiver.await.map_err(|_| io::Error::other("a blocking call panicked"))?
        }
    }

    pub(crate) fn push(&'static self, job: Job) -> io::Result<()> {
        let mut state = self.lock();
        if state.jobs.len() >= state.idle && state.threads < self.max_threads {
            match std::thread::Builder::new().name(self.name.into()).spawn(|| self.serve()) {
                Ok(_) => state.threads += 1,
                Err(error) if state.threads == 0 => return Err(error),
                Err(_) => {}
            }
        }
        state.jobs.push_back(job);
        drop(state);
        self.work.notify_one();
        Ok(())
    }

    fn serve(&self) {
        // A new thread inherits the pin of the core that made it, and would compete with that core alone.
        let _ = cpus::allowed_cpus().and_then(|all| cpus::pin_thread(&all));
        // SAFETY: it takes no pointer, and on Linux changes only this thread.
        unsafe { libc::nice(self.niceness) };
        let mut state = self.lock();
        loop {
            if let Some(job) = state.jobs.pop_front() {
                drop(state);
                let _ = std::panic::catch_unwind(std::panic::AssertUnwindSafe(job));
                state = self.lock();
                continue;
            }
            state.idle += 1;
            let (guard, wait) = self.work.wait_timeout(state, IDLE_EXIT).unwrap_or_else(PoisonError::into_inner);
            state = guard;
            state.idle -= 1;
            if wait.timed_out() && state.jobs.is_empty() {
                state.threads -= 1;
                return;
            }
        }
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
