//! One core's executor: its thread, its two queues, and the [`Runtime`] that the logic sees.
//!
//! Invariant: every executor runs the tick of [`crate::timer`], under a [`crate::watchdog`], for as long as it lives.

use std::cell::Cell;
use std::future::Future;
use std::io;
use std::rc::Rc;
use std::thread::JoinHandle;
use std::time::{Duration, Instant, SystemTime};

use futures_util::future::LocalBoxFuture;
use glommio::{Latency, LocalExecutor, LocalExecutorBuilder, Placement, Shares, TaskQueueHandle};
use weirline_runtime::{Queue, Runtime};

use crate::{cpus, probe, timer};

/// A log filter for what the executor says and nobody can act on: it warns at length when the memlock limit keeps it
/// from registering buffers that we never use.
pub const EXECUTOR_LOG_FILTER: &str = "glommio_ng=error";

/// How long tasks may run before I/O, timers and the other queue get a turn.
const PREEMPT_AFTER: Duration = Duration::from_millis(1);
/// The least that glommio takes. Its registered buffers count against memlock, and the disk does not use them.
const REGISTERED_BYTES: usize = 64 << 10;
/// glommio cancels a timer at each turn, and the kernel looks for it among the polls of all idle connections, in a table
/// whose size follows the ring's. Rings of this depth make that search 8 times shorter, and lock about 300 KiB.
const DEEP_RING_ENTRIES: usize = 1024;
const DEEP_RING_MEMLOCK_BYTES: u64 = 2 << 20;
const CONSENSUS_SHARES: usize = 1000;
const DATA_SHARES: usize = 250;
/// An unoptimised build keeps large futures on the stack.
const STACK_BYTES: usize = 8 << 20;

#[derive(Clone, Copy)]
struct Queues {
    consensus: TaskQueueHandle,
    data: TaskQueueHandle,
}

thread_local! {
    static QUEUES: Cell<Option<Queues>> = const { Cell::new(None) };
}

/// Starts a thread that is pinned to `cpu`, if one is given, and runs `main` as a core. It ends when `main` does.
///
/// A panic in any of its tasks stops the whole process with status 1: a node that lacks a core would hold
/// partitions that nobody serves.
pub fn spawn_core<F>(
    name: String,
    cpu: impl Into<Option<usize>>,
    main: impl FnOnce() -> F + Send + 'static,
) -> io::Result<JoinHandle<F::Output>>
where
    F: Future + 'static,
    F::Output: Send + 'static,
{
    let (cpu, (report, started)) = (cpu.into(), std::sync::mpsc::channel());
    let thread = std::thread::Builder::new().name(name).stack_size(STACK_BYTES).spawn(move || {
        let pin = || cpu.map_or(Ok(()), |cpu| cpus::pin_thread(&[cpu]));
        let executor = match new_executor().and_then(|executor| pin().map(|()| executor)) {
            Ok(executor) => executor,
            Err(error) => {
                let _ = report.send(Err(error));
                // Leaves the thread with no output and no panic message; the caller has the error.
                std::panic::resume_unwind(Box::new(()));
            }
        };
        let _ = report.send(Ok(()));
        let _guard = StopProcessOnPanic;
        run(&executor, async move { main().await })
    })?;
    started.recv().map_err(|_| io::Error::other("the core's thread panicked while starting"))??;
    Ok(thread)
}

/// Makes this thread an unpinned core until `future` ends. For tests and tools.
///
/// # Panics
/// If io_uring is not available, or if a task panics.
pub fn block_on<T>(future: impl Future<Output = T>) -> T {
    run(&new_executor().expect("an io_uring executor should start"), future)
}

fn new_executor() -> io::Result<LocalExecutor> {
    let builder = LocalExecutorBuilder::new(Placement::Unbound).io_memory(REGISTERED_BYTES);
    let has_room = probe::hard_limits().0 / cpus::usable_cpu_count()?.max(1) as u64 >= DEEP_RING_MEMLOCK_BYTES;
    let builder = if has_room { builder.ring_depth(DEEP_RING_ENTRIES) } else { builder };
    let executor = builder.preempt_timer(PREEMPT_AFTER).make()?;
    timer::start(&executor)?;
    Ok(executor)
}

fn run<T>(executor: &LocalExecutor, future: impl Future<Output = T>) -> T {
    let output = executor.run(async {
        // Neither is marked as sensitive to latency: the slice is short already, and the mark would cost a system call
        // for each wake from another core.
        let queue =
            |shares, name| glommio::executor().create_task_queue(Shares::Static(shares), Latency::NotImportant, name);
        QUEUES.set(Some(Queues { consensus: queue(CONSENSUS_SHARES, "consensus"), data: queue(DATA_SHARES, "data") }));
        spawn_in(Queue::Consensus, timer::tick());
        future.await
    });
    timer::stop();
    output
}

struct StopProcessOnPanic;

impl Drop for StopProcessOnPanic {
    fn drop(&mut self) {
        if std::thread::panicking() {
            tracing::error!("a core has died, so the process stops");
            // SAFETY: `_exit` has no precondition. Unlike `exit` it runs no handler beside the other cores.
            unsafe { libc::_exit(1) }
        }
    }
}

/// Runs `task` on this core, in the data queue. The task never starts inside this call.
pub fn spawn(task: impl Future<Output = ()> + 'static) {
    spawn_in(Queue::Data, task);
}

/// Runs `task` on this core, in `queue`. The task never starts inside this call.
pub fn spawn_in(queue: Queue, task: impl Future<Output = ()> + 'static) {
    let queues = QUEUES.get().expect("tasks are spawned on a core");
    let handle = match queue {
        Queue::Consensus => queues.consensus,
        Queue::Data => queues.data,
    };
    glommio::spawn_local_into(task, handle).expect("a core's queues live as long as it does").detach();
}

/// Lets others run if this core's time slice is used up. Otherwise it costs one memory read.
pub async fn yield_if_needed() {
    glommio::yield_if_needed().await;
}

/// This core's executor and clocks.
pub fn runtime() -> Rc<dyn Runtime> {
    Rc::new(CoreRuntime)
}

struct CoreRuntime;

impl Runtime for CoreRuntime {
    fn now(&self) -> Duration {
        // BOOTTIME also runs while the machine is suspended, which a lease has to count.
        let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
        // SAFETY: `time` is a valid place for the result.
        unsafe { libc::clock_gettime(libc::CLOCK_BOOTTIME, &mut time) };
        Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
    }

    fn wall_ms(&self) -> u64 {
        SystemTime::UNIX_EPOCH.elapsed().map_or(0, |since| since.as_millis() as u64)
    }

    fn random(&self) -> u64 {
        // The standard library keys each `RandomState` from the system's randomness, so that two processes that
        // start in the same instant still draw different identities.
        std::hash::BuildHasher::hash_one(&std::hash::RandomState::new(), Instant::now())
    }

    fn sleep(&self, duration: Duration) -> LocalBoxFuture<'static, ()> {
        Box::pin(timer::sleep(duration))
    }

    fn yield_now(&self) -> LocalBoxFuture<'static, ()> {
        Box::pin(async {
            crate::disk::collect_completions();
            glommio::executor().yield_task_queue_now().await;
        })
    }

    fn spawn_in(&self, queue: Queue, task: LocalBoxFuture<'static, ()>) {
        spawn_in(queue, task);
    }

    fn run_aside(&self, job: Box<dyn FnOnce() + Send>) {
        crate::blocking::WORK.push(job).expect("a thread can be started");
    }
}
