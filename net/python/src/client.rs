//! The client: each call checks its arguments at once, and gives an operation for the rest.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use pyo3::IntoPyObjectExt;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use serde_json::value::RawValue;
use weirline_client::record::{Compression, Event, Limits};
use weirline_client::{
    ClientOptions, ConsumerOptions, Error, FoundEvents, Identity, ProducerOptions, ScheduledPage, WorkerOptions,
};

use crate::consumer::{Consumer, Job};
use crate::error::{self, seconds};
use crate::producer::{Position, Producer};
use crate::runtime::{Owned, Runtime};
use crate::worker::Worker;
use crate::{Operation, event};

/// Calls that wait for one check of UDP share its failure.
const FAILED_CHECK_HOLDS: Duration = Duration::from_secs(1);

#[derive(FromPyObject)]
#[pyo3(from_item_all)]
pub struct Options {
    servers: Vec<String>,
    token: Option<String>,
    token_file: Option<PathBuf>,
    tenant: Option<String>,
    ca_file: Option<PathBuf>,
    identity: Option<(PathBuf, PathBuf)>,
    connect_timeout: f64,
}

#[pyfunction]
pub fn connect(options: Options) -> PyResult<Operation> {
    let Options { servers, token, token_file, tenant, ca_file, identity, connect_timeout } = options;
    let identity = identity.map(|(certificate, key)| Identity::from_files(&certificate, &key));
    let (identity, runtime) = (identity.transpose().map_err(error::general)?, Runtime::current()?);
    let connect_timeout = seconds("connect_timeout", connect_timeout)?;
    let options =
        ClientOptions { servers, token, token_file, tenant, ca_file, identity, connect_timeout, ..Default::default() };
    Ok(Operation::new(runtime, async move {
        let client = weirline_client::Client::connect(options).await.map_err(error::general)?;
        Ok(Client(runtime.own(Arc::new(Connected { client, checked: None.into() }))))
    }))
}

fn json(text: String) -> PyResult<Box<RawValue>> {
    RawValue::from_string(text).map_err(|error| PyValueError::new_err(error.to_string()))
}

fn dict_of(py: Python<'_>, event: &Event) -> PyResult<Py<PyAny>> {
    Ok(event::to_dict(py, event.view(), &event::data_of(py, event.view())?)?.into_any().unbind())
}

struct Connected {
    client: weirline_client::Client,
    checked: tokio::sync::Mutex<Option<(Instant, Result<(), Error>)>>,
}

impl Connected {
    /// The client, for a call that needs QUIC. The first makes sure that UDP gets through.
    async fn over_quic(&self) -> Result<&weirline_client::Client, Error> {
        let mut checked = self.checked.lock().await;
        let result = match &*checked {
            Some((at, result)) if result.is_ok() || at.elapsed() < FAILED_CHECK_HOLDS => result.clone(),
            _ => {
                let result = self.client.check_quic().await;
                *checked = Some((Instant::now(), result.clone()));
                result
            }
        };
        result.map(|()| &self.client)
    }
}

#[pyclass(frozen, module = "weirline._native")]
pub struct Client(Owned<Arc<Connected>>);

impl Client {
    fn parts(&self) -> PyResult<(&'static Runtime, Arc<Connected>)> {
        Ok((self.0.runtime, self.0.get()?.clone()))
    }
}

#[pymethods]
impl Client {
    fn create_topic(&self, topic: String, settings: String) -> PyResult<Operation> {
        let ((runtime, this), settings) = (self.parts()?, json(settings)?);
        Ok(Operation::new(runtime, async move {
            Ok(this.client.create_topic(&topic, &settings).await.map_err(error::general)?.to_string())
        }))
    }

    fn create_subscription(&self, topic: String, name: String, settings: String) -> PyResult<Operation> {
        let ((runtime, this), settings) = (self.parts()?, json(settings)?);
        Ok(Operation::new(runtime, async move {
            Ok(this.client.create_subscription(&topic, &name, &settings).await.map_err(error::general)?.to_string())
        }))
    }

    fn set_schema(&self, topic: String, event_type: String, schema: String, force: bool) -> PyResult<Operation> {
        let ((runtime, this), schema) = (self.parts()?, json(schema)?);
        Ok(Operation::new(runtime, async move {
            Ok(this.client.set_schema(&topic, &event_type, &schema, force).await.map_err(error::general)?.to_string())
        }))
    }

    fn delete_schema(&self, topic: String, event_type: String) -> PyResult<Operation> {
        let (runtime, this) = self.parts()?;
        Ok(Operation::new(runtime, async move {
            this.client.delete_schema(&topic, &event_type).await.map_err(error::general)
        }))
    }

    fn delete_topic(&self, topic: String) -> PyResult<Operation> {
        let (runtime, this) = self.parts()?;
        Ok(Operation::new(runtime, async move { this.client.delete_topic(&topic).await.map_err(error::general) }))
    }

    fn delete_subscription(&self, topic: String, name: String) -> PyResult<Operation> {
        let (runtime, this) = self.parts()?;
        let delete = async move { this.client.delete_subscription(&topic, &name).await.map_err(error::general) };
        Ok(Operation::new(runtime, delete))
    }

    fn publish(&self, topic: String, event: &Bound<'_, PyAny>, cause: Option<&Job>) -> PyResult<Operation> {
        let (runtime, this) = self.parts()?;
        let event = event::encode(runtime, event, cause, &Limits::FORMAT)?;
        Ok(Operation::new(runtime, async move {
            let client = this.over_quic().await.map_err(error::rejected)?;
            client.publish_raw(&topic, event.view()).await.map(Position::from).map_err(error::of_publish)
        }))
    }

    fn find(&self, topic: String, id: String, source: Option<String>) -> PyResult<Operation> {
        let (runtime, this) = self.parts()?;
        let found = async move { this.client.find(&topic, &id, source.as_deref()).await.map_err(error::general) };
        Ok(Operation::with(runtime, found, |py, found: FoundEvents| {
            let events =
                found.events.iter().map(|it| dict_of(py, &it.event).map(|event| (it.partition.0, it.offset.0, event)));
            (events.collect::<PyResult<Vec<_>>>()?, found.truncated).into_py_any(py)
        }))
    }

    fn scheduled(&self, topic: String, after: Option<String>) -> PyResult<Operation> {
        let (runtime, this) = self.parts()?;
        let page = async move { this.client.scheduled(&topic, after.as_deref()).await.map_err(error::general) };
        Ok(Operation::with(runtime, page, |py, page: ScheduledPage| {
            let events = page.events.iter().map(|it| dict_of(py, &it.event)).collect::<PyResult<Vec<_>>>()?;
            (events, page.count, page.next).into_py_any(py)
        }))
    }

    fn cancel_scheduled(&self, topic: String, source: String, id: String) -> PyResult<Operation> {
        let (runtime, this) = self.parts()?;
        let cancel = async move { this.client.cancel_scheduled(&topic, &source, &id).await.map_err(error::general) };
        Ok(Operation::new(runtime, cancel))
    }

    fn request(
        &self,
        topic: String,
        event: &Bound<'_, PyAny>,
        cause: Option<&Job>,
        timeout: f64,
    ) -> PyResult<Operation> {
        let ((runtime, this), timeout) = (self.parts()?, seconds("timeout", timeout)?);
        let event = event::encode(runtime, event, cause, &Limits::FORMAT)?;
        let reply =
            async move { this.client.request_raw(&topic, event.view(), timeout).await.map_err(error::of_request) };
        Ok(Operation::with(runtime, reply, |py, reply: Event| dict_of(py, &reply)))
    }

    /// Gives the event, its partition and its offset, or `None`.
    fn get(&self, topic: String, key: String) -> PyResult<Operation> {
        let (runtime, this) = self.parts()?;
        let found = async move { this.client.get_raw(&topic, &key).await.map_err(error::general) };
        Ok(Operation::with(runtime, found, |py, found: Option<weirline_client::KeyEvent<Event>>| {
            let Some(found) = found else { return Ok(py.None()) };
            let event = event::to_dict(py, found.event.view(), &event::data_of(py, found.event.view())?)?;
            pyo3::IntoPyObjectExt::into_py_any((event, found.partition, found.offset), py)
        }))
    }

    fn reply(&self, request: &Job, event: &Bound<'_, PyAny>) -> PyResult<Operation> {
        let (runtime, this) = self.parts()?;
        let (event, request) =
            (event::encode(runtime, event, Some(request), &Limits::FORMAT)?, request.delivery.clone());
        Ok(Operation::new(runtime, async move {
            this.client.reply_raw(request.raw(), event.view()).await.map_err(error::of_publish)
        }))
    }

    #[pyo3(signature = (topic, *, batch_bytes=None, linger=None, buffer_bytes=None, deadline=None, compression=None))]
    fn producer(
        &self,
        topic: String,
        batch_bytes: Option<usize>,
        linger: Option<f64>,
        buffer_bytes: Option<usize>,
        deadline: Option<f64>,
        compression: Option<&str>,
    ) -> PyResult<Operation> {
        let ((runtime, this), mut options) = (self.parts()?, ProducerOptions::default());
        if let Some(name) = compression {
            options.compression = name.parse::<Compression>().map_err(PyValueError::new_err)?;
        }
        options.batch_bytes = batch_bytes.unwrap_or(options.batch_bytes);
        options.linger = linger.map_or(Ok(options.linger), |linger| seconds("linger", linger))?;
        options.buffer_bytes = buffer_bytes.unwrap_or(options.buffer_bytes);
        options.deadline = deadline.map_or(Ok(options.deadline), |deadline| seconds("deadline", deadline))?;
        Ok(Operation::new(runtime, async move {
            let started = async { this.over_quic().await?.producer(&topic, options).await }.await;
            Ok(Producer::new(runtime, started.map_err(error::general)?, topic))
        }))
    }

    #[pyo3(signature = (topic, subscription, *, subscriber=None, max_events=None, prefetch=None))]
    fn consumer(
        &self,
        topic: String,
        subscription: String,
        subscriber: Option<String>,
        max_events: Option<u64>,
        prefetch: Option<u32>,
    ) -> PyResult<Operation> {
        let (runtime, this) = self.parts()?;
        let mut options = ConsumerOptions { subscriber, max_events, ..ConsumerOptions::default() };
        options.prefetch_events = prefetch.unwrap_or(options.prefetch_events);
        Ok(Operation::new(runtime, async move {
            let started = async { this.over_quic().await?.consumer(&topic, &subscription, options).await }.await;
            Ok(Consumer::new(runtime, started.map_err(error::general)?, &topic, subscription))
        }))
    }

    fn worker(
        &self,
        topic: String,
        subscription: String,
        concurrency: u32,
        subscriber: Option<String>,
        grace: f64,
    ) -> PyResult<Operation> {
        let (runtime, this) = self.parts()?;
        let options = WorkerOptions { concurrency, subscriber, grace: seconds("grace", grace)? };
        Ok(Operation::new(runtime, async move {
            let started = async { this.over_quic().await?.worker(&topic, &subscription, options).await }.await;
            Ok(Worker::start(runtime, started.map_err(error::general)?, &topic))
        }))
    }
}
