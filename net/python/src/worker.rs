//! The Rust SDK's worker, whose handler passes each delivery to Python and waits for its verdict.
//!
//! So the order of keys, the extends and the shutdown are the same code, and go on whoever holds the GIL.

use std::sync::{Arc, Mutex};

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Shared};
use pyo3::prelude::*;
use tokio::sync::{mpsc, oneshot};
use weirline_client::{Delivery, Error};

use crate::consumer::Job;
use crate::runtime::{Owned, Runtime, lock};
use crate::{Operation, error};

/// The reason for a nack, or none for an ack.
type Answer = oneshot::Sender<Option<String>>;

#[pyclass(frozen, module = "weirline._native")]
pub struct Worker(Owned<Running>);

struct Running {
    topic: Arc<str>,
    /// The worker's concurrency bounds it.
    jobs: Arc<tokio::sync::Mutex<mpsc::UnboundedReceiver<(Delivery, Answer)>>>,
    stop: Mutex<Option<oneshot::Sender<()>>>,
    ended: Shared<BoxFuture<'static, Result<(), Error>>>,
}

impl Worker {
    /// Must be called inside the runtime.
    pub fn start(runtime: &'static Runtime, worker: weirline_client::Worker, topic: &str) -> Worker {
        let ((offer, jobs), (stop, stopped)) = (mpsc::unbounded_channel(), oneshot::channel());
        let task = tokio::spawn(worker.run(stopped, move |delivery| {
            let (answer, answered) = oneshot::channel::<Option<String>>();
            drop(offer.send((delivery, answer)));
            async {
                answered.await.unwrap_or_else(|_| Some("the handler was interrupted".to_owned())).map_or(Ok(()), Err)
            }
        }));
        let ended = task.map(|ended| ended.unwrap_or(Err(Error::Closed))).boxed().shared();
        Worker(runtime.own(Running {
            topic: topic.into(),
            jobs: Arc::new(jobs.into()),
            stop: Mutex::new(Some(stop)),
            ended,
        }))
    }
}

#[pymethods]
impl Worker {
    /// The next job with its verdict, or `None` once the worker has ended.
    fn next(&self) -> PyResult<Operation> {
        let (runtime, jobs, topic) = (self.0.runtime, self.0.get()?.jobs.clone(), self.0.get()?.topic.clone());
        Ok(Operation::new(runtime, async move {
            let mut jobs = jobs.lock().await;
            while let Some((delivery, answer)) = jobs.recv().await {
                if !answer.is_closed() {
                    return Ok(Some((Job::new(delivery, topic), Verdict(runtime.own(Mutex::new(Some(answer)))))));
                }
            }
            Ok(None)
        }))
    }

    fn stop(&self) -> PyResult<()> {
        lock(&self.0.get()?.stop).take();
        Ok(())
    }

    fn ended(&self) -> PyResult<Operation> {
        let ended = self.0.get()?.ended.clone();
        Ok(Operation::new(self.0.runtime, async { ended.await.map_err(error::general) }))
    }
}

#[pyclass(frozen, module = "weirline._native")]
pub struct Verdict(Owned<Mutex<Option<Answer>>>);

#[pymethods]
impl Verdict {
    /// Nacks with `reason`, or acks without one.
    fn give(&self, reason: Option<String>) -> PyResult<()> {
        if let Some(answer) = lock(self.0.get()?).take() {
            drop(answer.send(reason));
        }
        Ok(())
    }
}
