//! The CloudEvents HTTP binding: binary, structured and batch mode. It knows headers and bodies, but no HTTP library.

use std::borrow::Cow;

use bytes::Bytes;
use percent_encoding::{AsciiSet, CONTROLS, percent_decode, percent_encode};
use thiserror::Error;

use crate::attributes::as_text;
use crate::error::excerpt;
use crate::{BatchError, Data, Event, EventBuilder, EventError, EventRef, Limits, check, json, layout, media};

/// The media type of one event in the JSON format.
pub const STRUCTURED_TYPE: &str = "application/cloudevents+json";
/// The media type of a JSON array of events.
pub const BATCH_TYPE: &str = "application/cloudevents-batch+json";

const HEADER_PREFIX: &str = "ce-";
const CONTENT_TYPE: &str = "content-type";
const DATA_CONTENT_TYPE: &str = "datacontenttype";
/// Bytes outside ASCII are always escaped too.
const ESCAPED: &AsciiSet = &CONTROLS.add(b' ').add(b'"').add(b'%');

/// Why a request holds no acceptable events.
#[derive(Clone, Debug, PartialEq, Eq, Error)]
pub enum DecodeError {
    #[error(transparent)]
    Event(#[from] EventError),
    #[error(transparent)]
    Batch(#[from] BatchError),
    #[error("{found}; send {STRUCTURED_TYPE}, {BATCH_TYPE}, or any other type with the attributes in ce- headers")]
    MediaType { found: String },
}

impl DecodeError {
    /// The HTTP status to answer with: 400, 413 or 415.
    pub fn status(&self) -> u16 {
        match self {
            DecodeError::MediaType { .. } => 415,
            DecodeError::Event(cause) if cause.is_too_large() => 413,
            DecodeError::Batch(cause) if cause.is_too_large() => 413,
            _ => 400,
        }
    }

    /// The position of the refused event, from 0, when one event is at fault.
    pub fn index(&self) -> Option<u32> {
        match self {
            DecodeError::Event(_) => Some(0),
            DecodeError::Batch(cause) => cause.index(),
            DecodeError::MediaType { .. } => None,
        }
    }
}

/// Reads the events of a request, in the mode that its `Content-Type` selects.
pub fn decode<'a>(
    headers: impl IntoIterator<Item = (&'a str, &'a [u8])>,
    body: &[u8],
    limits: &Limits,
) -> Result<Vec<Event>, DecodeError> {
    if body.len() > limits.batch_bytes {
        return Err(BatchError::TooLarge { size: body.len(), limit: limits.batch_bytes }.into());
    }
    let mut content_type = None;
    let mut attributes = Vec::new();
    for (name, value) in headers {
        let value = value.trim_ascii();
        if name.eq_ignore_ascii_case(CONTENT_TYPE) {
            if content_type.replace(value).is_some_and(|earlier| earlier != value) {
                return Err(EventError::malformed("the Content-Type header is given twice").into());
            }
        } else if let Some((prefix, name)) = name.split_at_checked(HEADER_PREFIX.len())
            && prefix.eq_ignore_ascii_case(HEADER_PREFIX)
        {
            attributes.push((name, value));
        }
    }
    let content_type = str::from_utf8(content_type.unwrap_or_default())
        .map_err(|_| EventError::malformed("the Content-Type header is not valid UTF-8"))?;
    let shown = || excerpt(content_type.as_bytes());
    let unsupported = |found| Err(DecodeError::MediaType { found });
    let essence = media::essence(content_type).to_ascii_lowercase();
    match essence.as_str() {
        STRUCTURED_TYPE => Ok(vec![json::parse_event(body, limits)?]),
        BATCH_TYPE => Ok(json::parse_batch(body, limits)?),
        other if other.starts_with("application/cloudevents") => {
            unsupported(format!("the event format {:?} is not supported", shown()))
        }
        "" if attributes.is_empty() => unsupported("the request has no Content-Type and no ce- headers".to_owned()),
        _ if attributes.is_empty() => unsupported(format!("the request is {:?} and has no ce- headers", shown())),
        _ => Ok(vec![decode_binary(&attributes, content_type, body, limits)?]),
    }
}

fn decode_binary(
    attributes: &[(&str, &[u8])],
    content_type: &str,
    body: &[u8],
    limits: &Limits,
) -> Result<Event, EventError> {
    let mut builder = EventBuilder::blank();
    for &(name, value) in attributes {
        let text = decode_value(value).ok_or_else(|| EventError::attribute(name, check::NOT_UTF8))?;
        // The binding forbids this header, but some SDKs send it. It is harmless unless it contradicts.
        if name.eq_ignore_ascii_case(DATA_CONTENT_TYPE) && !content_type.is_empty() {
            if text != content_type {
                return Err(EventError::attribute(DATA_CONTENT_TYPE, "in a ce- header contradicts Content-Type"));
            }
            continue;
        }
        builder.add(name.into(), layout::STRING, text);
    }
    if !content_type.is_empty() {
        builder.add(DATA_CONTENT_TYPE.into(), layout::STRING, content_type.into());
    }
    builder.data(if body.is_empty() { Data::Absent } else { Data::Bytes(body) }).build(limits)
}

/// Unquotes, then percent-decodes once. `None` if the result is not UTF-8.
fn decode_value(value: &[u8]) -> Option<Cow<'_, str>> {
    match unquote(value) {
        Some(inner) => percent_decode(&inner).decode_utf8().ok().map(|text| text.into_owned().into()),
        None => percent_decode(value).decode_utf8().ok(),
    }
}

/// The content of an HTTP quoted-string. Quotes anywhere else are text, as SDKs that do not escape them intend.
fn unquote(value: &[u8]) -> Option<Vec<u8>> {
    let mut bytes = value.strip_prefix(b"\"")?.strip_suffix(b"\"")?.iter().copied();
    let mut inner = Vec::with_capacity(value.len());
    while let Some(byte) = bytes.next() {
        inner.push(match byte {
            b'\\' => bytes.next()?,
            b'"' => return None,
            _ => byte,
        });
    }
    Some(inner)
}

/// The event as a binary-mode message: lower-case header names with their values, and the body. No value holds a
/// control character. Headers carry no types, so integers and booleans become text.
pub fn encode_binary(event: EventRef<'_>) -> (Vec<(String, String)>, Bytes) {
    let mut headers: Vec<_> = event
        .fields()
        .filter(|field| field.name != DATA_CONTENT_TYPE.as_bytes())
        .map(|field| {
            (format!("{HEADER_PREFIX}{}", as_text(field.name)), percent_encode(field.value, ESCAPED).to_string())
        })
        .collect();
    let implied_type = matches!(event.data(), Data::Json(_)).then_some("application/json");
    if let Some(content_type) = event.text(DATA_CONTENT_TYPE).or(implied_type) {
        headers.push((CONTENT_TYPE.to_owned(), content_type.to_owned()));
    }
    (headers, event.content().into_owned().into())
}
