//! Between the events of cloudevents-sdk and encoded events.
//!
//! That crate's type keeps the meaning of an event but not its spelling: it holds `time` in UTC and JSON data as a
//! tree. Use the raw path where bytes must stay as they are.

use std::borrow::Cow;

use cloudevents::event::{AttributeValue, ExtensionValue};
use cloudevents::{AttributesReader, EventBuilder as _, EventBuilderV10};
use weirline_record::{Data, Event, EventBuilder, EventRef, Limits, Value};

use crate::Error;

fn invalid(cause: impl ToString) -> Error {
    Error::InvalidEvent(cause.to_string())
}

/// Whether data of this content type is JSON. In the JSON format, data without a type is.
fn is_json(content_type: Option<&str>) -> bool {
    content_type.is_none_or(|content_type| {
        let essence = content_type.split(';').next().unwrap_or_default().trim().to_ascii_lowercase();
        essence.ends_with("/json") || essence.ends_with("+json")
    })
}

/// Encodes an event as CloudEvents 1.0, and checks it as a server with these limits would.
pub fn to_raw(event: &cloudevents::Event, limits: &Limits) -> Result<Event, Error> {
    let time = event.time().and_then(|time| match serde_json::to_value(time) {
        Ok(serde_json::Value::String(text)) => Some(text),
        _ => None,
    });
    let mut builder = EventBuilder::new(event.id(), event.source(), event.ty());
    let optional = [
        ("datacontenttype", event.datacontenttype()),
        ("dataschema", event.dataschema().map(|url| url.as_str())),
        ("subject", event.subject()),
        ("time", time.as_deref()),
    ];
    for (name, text) in optional {
        if let Some(text) = text {
            builder = builder.attribute(name, text);
        }
    }
    for (name, value) in event.iter_extensions() {
        // The builder would let the later of two such names replace the earlier without a word.
        let own = AttributeValue::from(value);
        if event.iter().any(|(other, its)| other.eq_ignore_ascii_case(name) && its != own) {
            let cause = "is given twice, with different values (names are folded to lower case)";
            return Err(invalid(format!("attribute {name:?} {cause}")));
        }
        let value = match value {
            ExtensionValue::String(text) => Value::String(text),
            ExtensionValue::Boolean(truth) => Value::Boolean(*truth),
            ExtensionValue::Integer(number) => Value::Integer(
                i32::try_from(*number).map_err(|_| invalid(format!("attribute {name:?} does not fit in 32 bits")))?,
            ),
        };
        builder = builder.attribute(name, value);
    }
    let json: Cow<'_, [u8]> = match event.data() {
        Some(cloudevents::Data::Json(value)) => serde_json::to_vec(value).map_err(invalid)?.into(),
        Some(cloudevents::Data::String(text)) if event.datacontenttype().is_none() => {
            serde_json::to_vec(text).map_err(invalid)?.into()
        }
        _ => Cow::default(),
    };
    let data = match event.data() {
        None => Data::Absent,
        Some(_) if !json.is_empty() => Data::Json(&json),
        Some(cloudevents::Data::String(text)) => Data::Bytes(text.as_bytes()),
        Some(cloudevents::Data::Binary(bytes)) => Data::Binary(bytes),
        Some(cloudevents::Data::Json(_)) => Data::Json(&json),
    };
    builder.data(data).build(limits).map_err(invalid)
}

/// Decodes an event. Data that is not valid for its declared type is given as binary.
pub fn from_raw(raw: EventRef<'_>) -> Result<cloudevents::Event, Error> {
    let content_type = raw.text("datacontenttype");
    let mut builder = EventBuilderV10::new().id(raw.id()).source(raw.source()).ty(raw.event_type());
    for (name, value) in raw.attributes() {
        builder = match (name, value) {
            ("specversion" | "id" | "source" | "type" | "datacontenttype" | "dataschema", _) => builder,
            ("subject", Value::String(text)) => builder.subject(text),
            ("time", Value::String(text)) => builder.time(text),
            (_, Value::String(text)) => builder.extension(name, text),
            (_, Value::Integer(number)) => builder.extension(name, i64::from(number)),
            (_, Value::Boolean(truth)) => builder.extension(name, truth),
        };
    }
    let mut event = builder.build().map_err(invalid)?;
    if let Some(schema) = raw.text("dataschema") {
        let url = cloudevents::event::TryIntoUrl::into_url(schema);
        cloudevents::AttributesWriter::set_dataschema(&mut event, Some(url.map_err(invalid)?));
    }
    cloudevents::AttributesWriter::set_datacontenttype(&mut event, content_type);
    let binary = |bytes: &[u8]| cloudevents::Data::Binary(bytes.to_vec());
    let json = |bytes: &[u8]| match serde_json::from_slice(bytes) {
        Ok(serde_json::Value::String(text)) if !is_json(content_type) => cloudevents::Data::String(text),
        Ok(value) => cloudevents::Data::Json(value),
        Err(_) => binary(bytes),
    };
    let data = match raw.data() {
        Data::Absent => return Ok(event),
        Data::Json(bytes) => json(bytes),
        Data::Bytes(bytes) if content_type.is_some() && is_json(content_type) => json(bytes),
        Data::Bytes(bytes) => str::from_utf8(bytes).map_or_else(|_| binary(bytes), cloudevents::Data::from),
        Data::Binary(bytes) => binary(bytes),
    };
    event.set_data_unchecked(data);
    Ok(event)
}
