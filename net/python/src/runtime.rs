//! The process's background thread, and what happens to it at a fork and at the exit.
//!
//! A forked child has the parent's objects but not its thread, and their locks may be held for ever. So it never
//! touches them, not even to drop them, and starts a thread of its own.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};

use pyo3::prelude::*;
use tokio::runtime::EnterGuard;
use tokio::sync::{oneshot, watch};

use crate::{Operation, error};

static FORKS: AtomicU64 = AtomicU64::new(0);
/// Locked only under the GIL, as a fork is made.
static CURRENT: Mutex<Option<&'static Runtime>> = Mutex::new(None);

pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

pub struct Runtime {
    tokio: tokio::runtime::Runtime,
    forks: u64,
    /// Changes at the exit. Each producer and consumer holds a receiver until it is closed.
    exit: watch::Sender<()>,
    /// Unused bytes from the system's random source, fetched many at a time.
    random: Mutex<Vec<[u8; 16]>>,
}

impl Runtime {
    pub fn current() -> PyResult<&'static Runtime> {
        let mut current = lock(&CURRENT);
        if let Some(runtime) = current.filter(|runtime| runtime.is_ours()) {
            return Ok(runtime);
        }
        let tokio = tokio::runtime::Builder::new_multi_thread()
            .worker_threads(1)
            .thread_name("weirline")
            .enable_all()
            .build()?;
        let forks = FORKS.load(Ordering::Relaxed);
        let runtime = Runtime { tokio, forks, exit: watch::Sender::new(()), random: Mutex::default() };
        Ok(*current.insert(Box::leak(Box::new(runtime))))
    }

    fn is_ours(&self) -> bool {
        self.forks == FORKS.load(Ordering::Relaxed)
    }

    pub fn check(&self) -> PyResult<()> {
        if self.is_ours() { Ok(()) } else { Err(error::forked()) }
    }

    pub fn enter(&self) -> EnterGuard<'_> {
        self.tokio.enter()
    }

    pub fn own<T>(&'static self, value: T) -> Owned<T> {
        Owned { runtime: self, value: Some(value) }
    }

    /// Runs `close` once the result is dropped or the interpreter exits, which then waits for it. Nobody is left to
    /// raise its error to, so that is printed.
    pub fn close_at_the_end(&self, close: impl Future<Output = Result<(), String>> + Send + 'static) -> Lifeline {
        let (mut exit, (lifeline, dropped)) = (self.exit.subscribe(), oneshot::channel());
        self.tokio.spawn(async move {
            tokio::select! {
                _ = dropped => {}
                _ = exit.changed() => {}
            }
            if let Err(error) = close.await {
                eprintln!("weirline: {error}");
            }
            drop(exit);
        });
        lifeline
    }

    /// A version 4 UUID, in ASCII.
    pub fn new_id(&self) -> [u8; 36] {
        let mut pool = lock(&self.random);
        if pool.is_empty() {
            pool.resize(1024, [0; 16]);
            aws_lc_rs::rand::fill(pool.as_flattened_mut()).expect("the system has a random source");
        }
        let mut bytes = pool.pop().expect("the pool has just been filled");
        (bytes[6], bytes[8]) = ((bytes[6] & 0x0f) | 0x40, (bytes[8] & 0x3f) | 0x80);
        let mut text = [b'-'; 36];
        for (dashes, (from, to)) in [(0, 4), (4, 6), (6, 8), (8, 10), (10, 16)].into_iter().enumerate() {
            let place = &mut text[2 * from + dashes..2 * to + dashes];
            hex::encode_to_slice(&bytes[from..to], place).expect("there are two digits for each byte");
        }
        text
    }
}

pub type Lifeline = oneshot::Sender<()>;

/// A value that only the process that made it may use or drop.
pub struct Owned<T> {
    pub runtime: &'static Runtime,
    value: Option<T>,
}

impl<T> Owned<T> {
    pub fn get(&self) -> PyResult<&T> {
        self.value.as_ref().filter(|_| self.runtime.is_ours()).ok_or_else(error::forked)
    }
}

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        if !self.runtime.is_ours() {
            std::mem::forget(self.value.take());
        }
    }
}

/// To be called in the child of each fork.
#[pyfunction]
pub fn note_fork() {
    FORKS.fetch_add(1, Ordering::Relaxed);
}

/// Closes the producers and consumers that are still open, and ends once their events and acks are durable.
#[pyfunction]
pub fn close_all() -> Option<Operation> {
    let runtime = lock(&CURRENT).filter(|runtime| runtime.is_ours())?;
    runtime.exit.send_replace(());
    Some(Operation::new(runtime, async {
        runtime.exit.closed().await;
        Ok(())
    }))
}
