//! The producer and its receipts. An event that finds room in the buffer costs no wait, and the GIL is kept.

use futures_util::FutureExt;
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;

use crate::consumer::Job;
use crate::runtime::{Lifeline, Owned, Runtime};
use crate::{Operation, error, event};

#[pyclass(frozen, module = "weirline._native")]
pub struct Producer(Owned<(weirline_client::Producer, Lifeline)>);

impl Producer {
    pub fn new(runtime: &'static Runtime, producer: weirline_client::Producer, topic: String) -> Producer {
        let last = producer.clone();
        let close =
            async move { last.close().await.map_err(|error| format!("a publish to {topic:?} failed: {error}")) };
        Producer(runtime.own((producer, runtime.close_at_the_end(close))))
    }
}

#[pymethods]
impl Producer {
    /// A receipt, or an operation that gives one once there is room.
    fn send(&self, py: Python<'_>, event: &Bound<'_, PyAny>, cause: Option<&Job>) -> PyResult<Py<PyAny>> {
        let (runtime, (producer, _)) = (self.0.runtime, self.0.get()?);
        let event = event::encode(runtime, event, cause, &producer.limits())?;
        let receipt = move |sent: Result<_, _>| {
            sent.map(|receipt| Receipt { runtime, receipt: tokio::sync::Mutex::new(receipt) })
                .map_err(error::of_publish)
        };
        // The second try is for an event that has only sealed a batch.
        for _ in 0..2 {
            if let Some(sent) = producer.send_raw(event.view()).now_or_never() {
                return receipt(sent)?.into_py_any(py);
            }
        }
        let producer = producer.clone();
        Operation::new(runtime, async move { receipt(producer.send_raw(event.view()).await) }).into_py_any(py)
    }

    fn flush(&self) -> PyResult<Operation> {
        let producer = self.0.get()?.0.clone();
        Ok(Operation::new(self.0.runtime, async move { producer.flush().await.map_err(error::of_publish) }))
    }

    fn close(&self) -> PyResult<Operation> {
        let producer = self.0.get()?.0.clone();
        Ok(Operation::new(self.0.runtime, async move { producer.close().await.map_err(error::of_publish) }))
    }
}

/// The outcome of an event that a producer has accepted. Dropping it does not withdraw the event.
#[pyclass(frozen, module = "weirline")]
pub struct Receipt {
    runtime: &'static Runtime,
    /// It wakes only one, so those who wait take turns.
    receipt: tokio::sync::Mutex<weirline_client::Receipt>,
}

impl Receipt {
    fn outcome(this: &Bound<'_, Receipt>) -> PyResult<Operation> {
        let (runtime, this) = (this.get().runtime, this.clone().unbind());
        runtime.check()?;
        Ok(Operation::new(runtime, async move {
            let mut receipt = this.get().receipt.lock().await;
            (&mut *receipt).await.map(Position::from).map_err(error::of_publish)
        }))
    }
}

#[pymethods]
impl Receipt {
    /// Blocks until the event is durable, and gives its position.
    #[pyo3(signature = (timeout=None))]
    fn result(this: &Bound<'_, Receipt>, timeout: Option<f64>) -> PyResult<Py<PyAny>> {
        Receipt::outcome(this)?.wait(this.py(), timeout, true)
    }

    fn __await__<'py>(this: &Bound<'py, Receipt>) -> PyResult<Bound<'py, PyAny>> {
        let finishing = this.py().import("weirline._loop")?.call_method1("finish", (Receipt::outcome(this)?,))?;
        finishing.call_method0("__await__")
    }
}

/// Where an event is stored.
#[pyclass(frozen, get_all, eq, hash, module = "weirline")]
#[derive(PartialEq, Eq, Hash)]
pub struct Position {
    partition: u32,
    /// `None` for an event that is scheduled.
    offset: Option<u64>,
    /// The topic's dedup window had seen the event, and this is its first position.
    duplicate: bool,
    /// The event is durable, and waits for its `deliverafter`.
    scheduled: bool,
}

#[pymethods]
impl Position {
    fn __repr__(&self) -> String {
        let duplicate = if self.duplicate { "True" } else { "False" };
        let place = self.offset.map_or("scheduled=True".to_owned(), |offset| format!("offset={offset}"));
        format!("Position(partition={}, {place}, duplicate={duplicate})", self.partition)
    }
}

impl From<weirline_client::Position> for Position {
    fn from(position: weirline_client::Position) -> Position {
        let weirline_client::Position { partition, offset, duplicate, scheduled } = position;
        Position { partition: partition.0, offset: (!scheduled).then_some(offset.0), duplicate, scheduled }
    }
}
