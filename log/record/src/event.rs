//! One encoded event, owned or borrowed, and how to read it.
//!
//! Reading decodes only what is asked for. It never panics: on bytes that were trusted wrongly, parts read as empty.

use std::borrow::Cow;
use std::fmt;

use bytes::Bytes;

use crate::layout::{self, Field, Parts};
use crate::media::Media;
use crate::{EventError, Limits, check, time};

/// An attribute's value. URIs, times and binary values are strings, as in the JSON format.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Value<'a> {
    String(&'a str),
    Integer(i32),
    Boolean(bool),
}

/// An event's data, with the form it arrived in, so that it can leave in the same one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Data<'a> {
    #[default]
    Absent,
    /// Content of the type that `datacontenttype` declares, as in the body of a binary-mode request. Unchecked.
    Bytes(&'a [u8]),
    /// The JSON text of a `data` member; a string has its quotes. Unchecked if it came over QUIC.
    Json(&'a [u8]),
    /// The decoded bytes of a `data_base64` member.
    Binary(&'a [u8]),
}

impl<'a> Data<'a> {
    /// The stored bytes; none if the data is absent.
    pub fn bytes(self) -> &'a [u8] {
        match self {
            Data::Absent => &[],
            Data::Bytes(bytes) | Data::Json(bytes) | Data::Binary(bytes) => bytes,
        }
    }

    pub(crate) fn kind(self) -> u8 {
        match self {
            Data::Absent => layout::DATA_ABSENT,
            Data::Bytes(_) => layout::DATA_BYTES,
            Data::Json(_) => layout::DATA_JSON,
            Data::Binary(_) => layout::DATA_BINARY,
        }
    }
}

/// A valid event that owns, or shares, its bytes.
#[derive(Clone, PartialEq, Eq)]
pub struct Event(pub(crate) Bytes);

impl Event {
    /// Checks that `bytes` is exactly one valid event.
    pub fn validate(bytes: Bytes, limits: &Limits) -> Result<Event, EventError> {
        if check::first_event(&bytes, limits)? != bytes.len() {
            return Err(EventError::malformed("more bytes follow the event"));
        }
        Ok(Event(bytes))
    }

    #[inline]
    pub fn view(&self) -> EventRef<'_> {
        EventRef(&self.0)
    }

    pub fn bytes(&self) -> &Bytes {
        &self.0
    }

    pub fn into_bytes(self) -> Bytes {
        self.0
    }
}

/// A valid event in someone else's bytes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct EventRef<'a>(pub(crate) &'a [u8]);

impl<'a> EventRef<'a> {
    #[inline]
    pub fn id(self) -> &'a str {
        as_text(self.parts().id)
    }

    #[inline]
    pub fn source(self) -> &'a str {
        as_text(self.parts().source)
    }

    #[inline]
    pub fn event_type(self) -> &'a str {
        as_text(self.parts().event_type)
    }

    /// Any attribute, the required ones included, by its lower-case name.
    pub fn attribute(self, name: &str) -> Option<Value<'a>> {
        self.field(name).map(as_value)
    }

    /// An attribute of any type as text: `42` and `true` as JSON writes them.
    #[inline]
    pub fn text(self, name: &str) -> Option<&'a str> {
        self.field(name).map(|field| as_text(field.value))
    }

    /// Every attribute: `specversion`, `id`, `source`, `type`, then the others by name.
    pub fn attributes(self) -> impl Iterator<Item = (&'a str, Value<'a>)> {
        self.fields().map(|field| (as_text(field.name), as_value(field)))
    }

    #[inline]
    pub fn partition_key(self) -> Option<&'a str> {
        self.text("partitionkey")
    }

    /// `expirytime` in milliseconds since 1970.
    #[inline]
    pub fn expiry_ms(self) -> Option<u64> {
        self.text("expirytime").and_then(time::parse_rfc3339_ms)
    }

    #[inline]
    pub fn data(self) -> Data<'a> {
        let parts = self.parts();
        match parts.data_kind {
            layout::DATA_ABSENT => Data::Absent,
            layout::DATA_BYTES => Data::Bytes(parts.data),
            layout::DATA_JSON => Data::Json(parts.data),
            _ => Data::Binary(parts.data),
        }
    }

    /// The data as content of its declared type, which is what the body of a binary-mode message holds. It differs
    /// from the stored bytes only for a JSON string under a type other than JSON, which loses its quotes and escapes.
    pub fn content(self) -> Cow<'a, [u8]> {
        match self.data() {
            Data::Json(text) if Media::of(self) != Media::Json => {
                serde_json::from_slice::<String>(text).map_or(text.into(), |string| string.into_bytes().into())
            }
            data => data.bytes().into(),
        }
    }

    #[inline]
    pub fn encoded(self) -> &'a [u8] {
        self.0
    }

    /// A copy that keeps no batch alive.
    pub fn to_event(self) -> Event {
        Event(Bytes::copy_from_slice(self.0))
    }

    pub(crate) fn fields(self) -> impl Iterator<Item = Field<'a>> {
        let parts = self.parts();
        let required = [
            ("specversion", layout::SPEC_VERSION.as_bytes()),
            ("id", parts.id),
            ("source", parts.source),
            ("type", parts.event_type),
        ];
        let as_field = |(name, value): (&'a str, _)| Field { name: name.as_bytes(), kind: layout::STRING, value };
        required.into_iter().map(as_field).chain(parts.optional)
    }

    #[inline]
    fn field(self, name: &str) -> Option<Field<'a>> {
        let is_wanted = |field: &Field<'a>| field.name == name.as_bytes();
        match name {
            "specversion" | "id" | "source" | "type" => self.fields().find(is_wanted),
            _ => self.parts().optional.find(is_wanted),
        }
    }

    #[inline]
    fn parts(self) -> Parts<'a> {
        Parts::of(self.0).unwrap_or_default()
    }
}

#[inline]
pub(crate) fn as_text(bytes: &[u8]) -> &str {
    str::from_utf8(bytes).unwrap_or_default()
}

fn as_value(field: Field<'_>) -> Value<'_> {
    let text = as_text(field.value);
    match field.kind {
        layout::INTEGER => text.parse().map_or(Value::String(text), Value::Integer),
        layout::BOOLEAN => Value::Boolean(text == "true"),
        _ => Value::String(text),
    }
}

impl<'a> From<&'a str> for Value<'a> {
    fn from(text: &'a str) -> Value<'a> {
        Value::String(text)
    }
}

impl<'a> From<&'a String> for Value<'a> {
    fn from(text: &'a String) -> Value<'a> {
        Value::String(text)
    }
}

impl From<i32> for Value<'_> {
    fn from(number: i32) -> Self {
        Value::Integer(number)
    }
}

impl From<bool> for Value<'_> {
    fn from(truth: bool) -> Self {
        Value::Boolean(truth)
    }
}

/// The canonical string encoding of CloudEvents.
impl fmt::Display for Value<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Value::String(text) => text.fmt(f),
            Value::Integer(number) => number.fmt(f),
            Value::Boolean(truth) => truth.fmt(f),
        }
    }
}

/// Shows the size of the data but not its content, which must stay out of logs.
impl fmt::Debug for EventRef<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_map().entries(self.attributes()).entry(&"data_bytes", &self.data().bytes().len()).finish()
    }
}

impl fmt::Debug for Event {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.view().fmt(f)
    }
}
