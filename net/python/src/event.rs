//! Between dicts and encoded events. What is rare, such as a `datetime` or a `CloudEvent`, goes through `weirline._events`.

use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyBool, PyByteArray, PyBytes, PyDict, PyInt, PyMemoryView, PyString};
use pyo3::{IntoPyObjectExt, intern};
use weirline_client::record::{Data, Event, EventBuilder, EventRef, Limits, Value, json};
use weirline_client::{Error, caused_by};

use crate::consumer::Job;
use crate::error;
use crate::runtime::Runtime;

const HELPERS: &str = "weirline._events";
static PLAIN: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
static DUMPS: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
static LOADS: PyOnceLock<Py<PyAny>> = PyOnceLock::new();

fn invalid(cause: impl ToString) -> PyErr {
    error::rejected(Error::InvalidEvent(cause.to_string()))
}

/// Encodes `event`, in the flow of `cause`. It gets a `specversion` and an `id` if it has none.
pub fn encode(runtime: &Runtime, event: &Bound<'_, PyAny>, cause: Option<&Job>, limits: &Limits) -> PyResult<Event> {
    let direct = event.cast::<PyDict>().ok().map(|dict| encode_plain(runtime, dict, limits)).transpose()?;
    let encoded = match direct.flatten() {
        Some(encoded) => encoded,
        None => {
            let plain = PLAIN.import(event.py(), HELPERS, "plain")?.call1((event,))?;
            encode_plain(runtime, plain.cast()?, limits)?.ok_or_else(|| invalid("it has a member of no known type"))?
        }
    };
    match cause {
        Some(cause) => caused_by(cause.delivery.raw(), encoded.view(), limits).map_err(error::rejected),
        None => Ok(encoded),
    }
}

fn text_of<'a>(text: &'a Bound<'_, PyString>) -> PyResult<&'a str> {
    text.to_str().map_err(|_| invalid("it holds text with an unpaired surrogate"))
}

/// `None` if the dict must be made plain first.
fn encode_plain(runtime: &Runtime, event: &Bound<'_, PyDict>, limits: &Limits) -> PyResult<Option<Event>> {
    let members: Vec<_> = event.iter().collect();
    let (mut builder, mut data) = (EventBuilder::new("", "", "").without("source").without("type"), None);
    let (mut has_id, mut is_typed) = (false, false);
    for (name, value) in &members {
        let Ok(name) = name.cast::<PyString>() else { return Ok(None) };
        let name = text_of(name)?;
        if name == "data" {
            data = Some(value);
            continue;
        }
        if name == "data_base64" || name.bytes().any(|byte| byte.is_ascii_uppercase()) {
            return Ok(None);
        }
        let value = if let Ok(text) = value.cast::<PyString>() {
            Value::String(text_of(text)?)
        } else if value.is_none() {
            continue;
        } else if let Ok(truth) = value.cast::<PyBool>() {
            Value::Boolean(truth.is_true())
        } else if value.is_instance_of::<PyInt>() {
            Value::Integer(value.extract().map_err(|_| invalid(format!("attribute {name:?} does not fit in 32 bits")))?)
        } else {
            return Ok(None);
        };
        has_id |= name == "id";
        is_typed |= name == "datacontenttype";
        builder = builder.attribute(name, value);
    }
    let id = (!has_id).then(|| runtime.new_id());
    if let Some(id) = &id {
        builder = builder.attribute("id", str::from_utf8(id).expect("a UUID is ASCII"));
    }
    let dumped;
    let data = match data.map(|data| (data, data.cast::<PyBytes>())) {
        None => Data::Absent,
        Some((_, Ok(bytes))) if is_typed => Data::Bytes(bytes.as_bytes()),
        Some((_, Ok(bytes))) => Data::Binary(bytes.as_bytes()),
        Some((data, _)) if data.is_instance_of::<PyByteArray>() || data.is_instance_of::<PyMemoryView>() => {
            return Ok(None);
        }
        Some((data, _)) => {
            dumped = DUMPS.import(event.py(), HELPERS, "dumps")?.call1((data,))?;
            Data::Json(text_of(dumped.cast()?)?.as_bytes())
        }
    };
    builder.data(data).build(limits).map(Some).map_err(invalid)
}

/// The event's attributes, and `data` if it has any.
pub fn to_dict<'py>(py: Python<'py>, event: EventRef<'_>, data: &Py<PyAny>) -> PyResult<Bound<'py, PyDict>> {
    let dict = PyDict::new(py);
    for (name, value) in event.attributes() {
        let name = match name {
            "specversion" => intern!(py, "specversion").clone(),
            "id" => intern!(py, "id").clone(),
            "source" => intern!(py, "source").clone(),
            "type" => intern!(py, "type").clone(),
            _ => PyString::new(py, name),
        };
        match value {
            Value::String(text) => dict.set_item(name, text),
            Value::Integer(number) => dict.set_item(name, number),
            Value::Boolean(truth) => dict.set_item(name, truth),
        }?;
    }
    if event.data() != Data::Absent {
        dict.set_item(intern!(py, "data"), data)?;
    }
    Ok(dict)
}

/// The value of the JSON format's `data` member, or `bytes` where that format would use Base64.
pub fn data_of(py: Python<'_>, event: EventRef<'_>) -> PyResult<Py<PyAny>> {
    let load = |json: &[u8]| match str::from_utf8(json) {
        Ok(text) => LOADS.import(py, HELPERS, "loads")?.call1((text,))?.extract::<Option<(Bound<'_, PyAny>,)>>(),
        Err(_) => Ok(None),
    };
    let value = match event.data() {
        Data::Absent => return Ok(py.None()),
        Data::Json(json) => load(json)?.map(|(value,)| value),
        Data::Binary(_) => None,
        Data::Bytes(_) if event.text("datacontenttype") == Some("application/octet-stream") => None,
        // Its media type decides, by the same rule as over HTTP.
        Data::Bytes(_) => {
            let mut whole = Vec::new();
            json::write_event_verbatim(event, &mut whole);
            load(&whole)?.and_then(|(members,)| members.get_item(intern!(py, "data")).ok())
        }
    };
    value.map_or_else(|| PyBytes::new(py, event.data().bytes()).into_py_any(py), |value| Ok(value.unbind()))
}
