//! A Rust future for Python to drive: by blocking without the GIL, or from an event loop that a [`Bell`] wakes.
//!
//! The future is polled on Python's own thread. So dropping it cancels it, and nothing is taken for a caller who has left.

use std::io::{Read, Write};
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Wake, Waker};
use std::thread::Thread;
use std::time::{Duration, Instant};

use futures_util::future::BoxFuture;
use pyo3::IntoPyObjectExt;
use pyo3::exceptions::PyTimeoutError;
use pyo3::prelude::*;
use weirline_client::Error;

use crate::error;
use crate::runtime::{Owned, Runtime, lock};

/// How soon a wait notices Ctrl-C.
const SIGNAL_PERIOD: Duration = Duration::from_millis(50);
const QUIET_PERIOD: Duration = Duration::from_secs(3600);

/// Turns the future's result into an object, once the GIL is held.
type Finish = Box<dyn FnOnce(Python<'_>) -> PyResult<Py<PyAny>> + Send>;

#[pyclass(frozen, module = "weirline._native")]
pub struct Operation(Owned<Mutex<Option<BoxFuture<'static, Finish>>>>);

impl Operation {
    pub fn new<T>(runtime: &'static Runtime, future: impl Future<Output = PyResult<T>> + Send + 'static) -> Operation
    where
        T: for<'py> IntoPyObject<'py> + Send + 'static,
    {
        Operation::with(runtime, future, |py, value| value.into_py_any(py))
    }

    pub fn with<T: Send + 'static>(
        runtime: &'static Runtime,
        future: impl Future<Output = PyResult<T>> + Send + 'static,
        convert: impl FnOnce(Python<'_>, T) -> PyResult<Py<PyAny>> + Send + 'static,
    ) -> Operation {
        let future = async move {
            let result = future.await;
            Box::new(move |py: Python<'_>| convert(py, result?)) as Finish
        };
        Operation(runtime.own(Mutex::new(Some(Box::pin(future)))))
    }

    fn take(&self) -> PyResult<BoxFuture<'static, Finish>> {
        lock(self.0.get()?).take().ok_or_else(|| error::general(Error::Closed))
    }

    fn step(&self, future: &mut BoxFuture<'static, Finish>, waker: &Waker) -> Poll<Finish> {
        let _entered = self.0.runtime.enter();
        future.as_mut().poll(&mut Context::from_waker(waker))
    }
}

#[pymethods]
impl Operation {
    /// Blocks without the GIL. A thread that gets no `signals` is not woken to look for them.
    #[pyo3(signature = (timeout=None, signals=true))]
    pub fn wait(&self, py: Python<'_>, timeout: Option<f64>, signals: bool) -> PyResult<Py<PyAny>> {
        let deadline = timeout.map(|it| error::seconds("timeout", it)).transpose()?.map(|it| Instant::now() + it);
        let (mut future, waker) = (self.take()?, Waker::from(Arc::new(Unparker(std::thread::current()))));
        loop {
            let pause_at = Instant::now() + if signals { SIGNAL_PERIOD } else { QUIET_PERIOD };
            let pause_at = deadline.map_or(pause_at, |deadline| deadline.min(pause_at));
            let finish = py.detach(|| {
                loop {
                    if let Poll::Ready(finish) = self.step(&mut future, &waker) {
                        return Some(finish);
                    }
                    std::thread::park_timeout(pause_at.checked_duration_since(Instant::now())?);
                }
            });
            if let Some(finish) = finish {
                return finish(py);
            }
            py.check_signals()?;
            if deadline == Some(pause_at) {
                return Err(PyTimeoutError::new_err("the wait's timeout has passed"));
            }
        }
    }

    /// The result, in a tuple. Or `None`, and then `bell` rings with `token` when it is worth polling again.
    fn poll(&self, py: Python<'_>, bell: &Bell, token: u64) -> PyResult<Option<(Py<PyAny>,)>> {
        let (mut future, waker) = (self.take()?, Waker::from(Arc::new(Ringer(bell.0.get()?.clone(), token))));
        match self.step(&mut future, &waker) {
            Poll::Ready(finish) => Ok(Some((finish(py)?,))),
            Poll::Pending => {
                *lock(self.0.get()?) = Some(future);
                Ok(None)
            }
        }
    }

    fn cancel(&self) {
        drop(self.take());
    }
}

struct Unparker(Thread);

impl Wake for Unparker {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

/// A socket that is readable while there are tokens of operations to poll.
#[pyclass(frozen, module = "weirline._native")]
pub struct Bell(Owned<Arc<Rung>>);

struct Rung {
    tokens: Mutex<Vec<u64>>,
    reader: UnixStream,
    writer: UnixStream,
}

#[pymethods]
impl Bell {
    #[new]
    fn new() -> PyResult<Bell> {
        let (reader, writer) = UnixStream::pair()?;
        reader.set_nonblocking(true)?;
        Ok(Bell(Runtime::current()?.own(Arc::new(Rung { tokens: Mutex::default(), reader, writer }))))
    }

    fn fileno(&self) -> PyResult<RawFd> {
        Ok(self.0.get()?.reader.as_raw_fd())
    }

    fn take(&self) -> PyResult<Vec<u64>> {
        let rung = self.0.get()?;
        // First, so that a byte which is written meanwhile stays for the token that it stands for.
        let _ = (&rung.reader).read(&mut [0; 64]);
        Ok(std::mem::take(&mut *lock(&rung.tokens)))
    }
}

struct Ringer(Arc<Rung>, u64);

impl Wake for Ringer {
    fn wake(self: Arc<Self>) {
        let is_first = {
            let mut tokens = lock(&self.0.tokens);
            tokens.push(self.1);
            tokens.len() == 1
        };
        if is_first {
            let _ = (&self.0.writer).write_all(&[0]);
        }
    }
}
