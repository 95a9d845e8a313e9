//! A result that is set once and awaited by any number of tasks. A whole batch of events or acks shares one.

use std::sync::{Mutex, OnceLock};
use std::task::{Context, Poll, Waker};

use crate::lock;

#[derive(Debug)]
pub(crate) struct Once<T> {
    value: OnceLock<T>,
    waiters: Mutex<Vec<Waker>>,
}

impl<T> Default for Once<T> {
    fn default() -> Once<T> {
        Once { value: OnceLock::new(), waiters: Mutex::default() }
    }
}

impl<T> Once<T> {
    pub fn get(&self) -> Option<&T> {
        self.value.get()
    }

    /// Sets the value, unless it is set.
    pub fn resolve(&self, value: T) {
        if self.value.set(value).is_ok() {
            let waiters = std::mem::take(&mut *lock(&self.waiters));
            waiters.into_iter().for_each(Waker::wake);
        }
    }

    /// `place` is the caller's own, at first `None`, so that repeated polls keep one waker.
    pub fn poll(&self, context: &Context<'_>, place: &mut Option<usize>) -> Poll<&T> {
        if let Some(value) = self.get() {
            return Poll::Ready(value);
        }
        let mut waiters = lock(&self.waiters);
        // Checked again under the lock, which `resolve` takes only after it has set the value.
        if let Some(value) = self.get() {
            return Poll::Ready(value);
        }
        match *place {
            Some(place) => waiters[place].clone_from(context.waker()),
            None => {
                *place = Some(waiters.len());
                waiters.push(context.waker().clone());
            }
        }
        Poll::Pending
    }

    pub async fn wait(&self) -> &T {
        let mut place = None;
        std::future::poll_fn(|context| self.poll(context, &mut place)).await
    }
}
