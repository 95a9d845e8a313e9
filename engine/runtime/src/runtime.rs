//! Time, randomness and tasks, as the logic sees them.
//!
//! The logic crates reach these through [`Runtime`] alone, so that the simulator can replay a seed exactly.

use std::future::Future;
use std::pin::pin;
use std::time::Duration;

use futures_util::future::{Either, LocalBoxFuture, select};

/// The queue that a task runs in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Queue {
    /// Ticks, votes and heartbeats. Served ahead of the rest, so that load causes no election.
    Consensus,
    /// Everything else.
    Data,
}

/// One core's executor and clocks.
pub trait Runtime {
    /// Time since an arbitrary start. It never steps back, and it runs on while the process is paused.
    fn now(&self) -> Duration;
    /// Milliseconds since 1970. It may step either way.
    fn wall_ms(&self) -> u64;
    /// Random bits, good for jitter and identities but not for secrets.
    fn random(&self) -> u64;
    /// Ends once `duration` has passed on the clock of [`Runtime::now`].
    fn sleep(&self, duration: Duration) -> LocalBoxFuture<'static, ()>;
    /// Lets the other runnable tasks, and ready I/O, go first.
    fn yield_now(&self) -> LocalBoxFuture<'static, ()>;
    /// Runs `task` on this core. The task never starts inside this call.
    fn spawn_in(&self, queue: Queue, task: LocalBoxFuture<'static, ()>);
    /// Runs `job` on another thread. A runtime that has none runs it inside this call.
    fn run_aside(&self, job: Box<dyn FnOnce() + Send>) {
        job();
    }
}

impl dyn Runtime {
    /// Runs `task` on this core, in the data queue.
    pub fn spawn(&self, task: impl Future<Output = ()> + 'static) {
        self.spawn_in(Queue::Data, Box::pin(task));
    }

    /// The output of `work`, which computes for too long to hold up a core. It runs to its end even if this is dropped.
    pub async fn offload<T: Send + 'static>(&self, work: impl FnOnce() -> T + Send + 'static) -> T {
        let (sender, receiver) = futures_channel::oneshot::channel();
        self.run_aside(Box::new(move || drop(sender.send(work()))));
        receiver.await.expect("work on another thread does not panic")
    }

    /// The output of `future`, or `None` if `limit` passes first. A future that is ready at once costs no timer.
    pub async fn timeout<F: Future>(&self, limit: Duration, future: F) -> Option<F::Output> {
        match select(pin!(future), pin!(async { self.sleep(limit).await })).await {
            Either::Left((output, _)) => Some(output),
            Either::Right(_) => None,
        }
    }
}
