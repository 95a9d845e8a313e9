//! The consumer and its deliveries. A delivery decodes only what Python asks for, and settling it only queues a range.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, OnceLock};
use std::task::{Context, Poll, Waker};

use futures_util::StreamExt;
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::types::PyDict;
use weirline_client::{Acker, DeliveryId, Error};

use crate::runtime::{Lifeline, Owned, Runtime, lock};
use crate::{Operation, error, event};

#[pyclass(frozen, module = "weirline._native")]
pub struct Consumer(Owned<(Arc<Shared>, Lifeline)>);

struct Shared {
    stream: Mutex<Option<weirline_client::Consumer>>,
    /// The stream wakes only one reader, so readers take turns.
    turn: tokio::sync::Mutex<()>,
    acker: Acker,
    topic: Arc<str>,
    is_closed: AtomicBool,
}

impl Shared {
    fn poll(&self, context: &mut Context<'_>) -> Poll<PyResult<Option<weirline_client::Delivery>>> {
        let next = lock(&self.stream).as_mut().map_or(Poll::Ready(None), |stream| stream.poll_next_unpin(context));
        next.map(|next| next.transpose().map_err(error::general))
    }

    async fn close(&self) -> Result<u64, Error> {
        self.is_closed.store(true, Ordering::Relaxed);
        let stream = lock(&self.stream).take();
        let flushed = match stream {
            Some(stream) => stream.close().await,
            None => self.acker.flush().await,
        };
        Ok(flushed?.stale)
    }
}

impl Consumer {
    pub fn new(
        runtime: &'static Runtime,
        consumer: weirline_client::Consumer,
        topic: &str,
        subscription: String,
    ) -> Consumer {
        let (acker, stream) = (consumer.acker(), Mutex::new(Some(consumer)));
        let shared = Arc::new(Shared {
            stream,
            turn: tokio::sync::Mutex::default(),
            acker,
            topic: topic.into(),
            is_closed: false.into(),
        });
        let last = shared.clone();
        let lifeline = runtime.close_at_the_end(async move {
            // Whoever has closed it has seen its error.
            let is_unseen = !last.is_closed.load(Ordering::Relaxed);
            let failure = last.close().await.err().filter(|_| is_unseen);
            failure.map_or(Ok(()), |error| Err(format!("the acks of {subscription:?} may be lost: {error}")))
        });
        Consumer(runtime.own((shared, lifeline)))
    }

    fn shared(&self) -> PyResult<&Arc<Shared>> {
        Ok(&self.0.get()?.0)
    }

    fn hand_out(this: &Bound<'_, Consumer>, next: Option<weirline_client::Delivery>) -> PyResult<Option<Py<Delivery>>> {
        let wrap = |delivery: weirline_client::Delivery| {
            let settler = Delivery { consumer: this.clone().unbind(), id: delivery.id() };
            Py::new(
                this.py(),
                PyClassInitializer::from(Job::new(delivery, this.get().shared()?.topic.clone())).add_subclass(settler),
            )
        };
        next.map(wrap).transpose()
    }
}

#[pymethods]
impl Consumer {
    /// A delivery that is already here.
    fn take(this: &Bound<'_, Consumer>) -> PyResult<Option<Py<Delivery>>> {
        let shared = this.get().shared()?;
        let polled = shared.turn.try_lock().map(|_turn| shared.poll(&mut Context::from_waker(Waker::noop())));
        match polled {
            Ok(Poll::Ready(next)) => Consumer::hand_out(this, next?),
            _ => Ok(None),
        }
    }

    /// The next delivery, or `None` at the end.
    fn next(this: &Bound<'_, Consumer>) -> PyResult<Operation> {
        let (runtime, shared, this) = (this.get().0.runtime, this.get().shared()?.clone(), this.clone().unbind());
        let next = async move {
            let _turn = shared.turn.lock().await;
            std::future::poll_fn(|context| shared.poll(context)).await
        };
        Ok(Operation::with(runtime, next, move |py, next| Consumer::hand_out(this.bind(py), next)?.into_py_any(py)))
    }

    fn take_gaps(&self) -> PyResult<Vec<(u32, u64, u64, String)>> {
        let shared = self.shared()?;
        let gaps = lock(&shared.stream).as_ref().map(|stream| stream.take_gaps_by_topic()).unwrap_or_default();
        let named = |topic: Option<String>| topic.unwrap_or_else(|| shared.topic.to_string());
        Ok(gaps.into_iter().map(|(topic, gap)| (gap.partition.0, gap.from.0, gap.to.0, named(topic))).collect())
    }

    fn flush(&self) -> PyResult<Operation> {
        let acker = self.shared()?.acker.clone();
        Ok(Operation::new(self.0.runtime, async move { Ok(acker.flush().await.map_err(error::general)?.stale) }))
    }

    fn close(&self) -> PyResult<Operation> {
        let shared = self.shared()?.clone();
        Ok(Operation::new(self.0.runtime, async move { shared.close().await.map_err(error::general) }))
    }
}

/// An event and the broker's facts about it, as a worker's handler gets them.
#[pyclass(frozen, subclass, module = "weirline")]
pub struct Job {
    pub delivery: weirline_client::Delivery,
    /// The one that its consumer named.
    topic: Arc<str>,
    event: OnceLock<Py<PyDict>>,
    data: OnceLock<Py<PyAny>>,
}

impl Job {
    pub fn new(delivery: weirline_client::Delivery, topic: Arc<str>) -> Job {
        Job { delivery, topic, event: OnceLock::new(), data: OnceLock::new() }
    }
}

/// `make` may let go of the GIL, so it runs outside the cell's lock.
fn cached<T>(cell: &OnceLock<T>, make: impl FnOnce() -> PyResult<T>) -> PyResult<&T> {
    match cell.get() {
        Some(value) => Ok(value),
        None => make().map(|value| cell.get_or_init(|| value)),
    }
}

#[pymethods]
impl Job {
    /// The attributes, and `data` if there is any.
    #[getter]
    fn event(&self, py: Python<'_>) -> PyResult<&Py<PyDict>> {
        cached(&self.event, || Ok(event::to_dict(py, self.delivery.raw(), self.data(py)?)?.unbind()))
    }

    /// The data alone: a JSON value, `bytes`, or `None`.
    #[getter]
    fn data(&self, py: Python<'_>) -> PyResult<&Py<PyAny>> {
        cached(&self.data, || event::data_of(py, self.delivery.raw()))
    }

    #[getter]
    fn topic(&self) -> &str {
        self.delivery.topic().unwrap_or(&self.topic)
    }

    #[getter]
    fn partition(&self) -> u32 {
        self.delivery.partition().0
    }

    #[getter]
    fn offset(&self) -> u64 {
        self.delivery.offset().0
    }

    /// From 1.
    #[getter]
    fn attempt(&self) -> u32 {
        self.delivery.attempt()
    }

    /// The event as a `CloudEvent` of the package `cloudevents`.
    fn cloudevent<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        py.import("weirline._events")?.call_method1("to_cloudevent", (self.event(py)?,))
    }

    fn __repr__(&self) -> String {
        let (event, partition, offset) = (self.delivery.raw(), self.partition(), self.offset());
        format!(
            "<event {:?} of type {:?}, at offset {offset} of partition {partition}>",
            event.id(),
            event.event_type()
        )
    }
}

/// A job that its consumer's caller settles. It keeps the consumer open.
#[pyclass(frozen, extends = Job, module = "weirline")]
pub struct Delivery {
    consumer: Py<Consumer>,
    id: DeliveryId,
}

impl Delivery {
    fn acker(&self) -> PyResult<&Acker> {
        let shared = self.consumer.get().shared()?;
        if shared.is_closed.load(Ordering::Relaxed) { Err(error::general(Error::Closed)) } else { Ok(&shared.acker) }
    }
}

#[pymethods]
impl Delivery {
    /// The event has been handled.
    fn ack(&self) -> PyResult<()> {
        self.acker()?.ack(self.id);
        Ok(())
    }

    /// The attempt failed. The event comes again after `delay` seconds, or else after the subscription's backoff.
    #[pyo3(signature = (reason=None, *, delay=None))]
    fn nack(&self, reason: Option<&str>, delay: Option<f64>) -> PyResult<()> {
        self.acker()?.nack(self.id, delay.map(|delay| error::seconds("delay", delay)).transpose()?, reason);
        Ok(())
    }

    /// Hands the event back with no attempt counted.
    #[pyo3(signature = (*, delay=None))]
    fn release(&self, delay: Option<f64>) -> PyResult<()> {
        self.acker()?.release(self.id, delay.map(|delay| error::seconds("delay", delay)).transpose()?);
        Ok(())
    }

    /// Starts the ack timeout again.
    fn extend(&self) -> PyResult<()> {
        self.acker()?.extend(self.id);
        Ok(())
    }
}
