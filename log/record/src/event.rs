//! One event with its data, owned or borrowed.

use std::borrow::Cow;
use std::fmt;

use bytes::Bytes;

use crate::layout::{self, Field, Header};
use crate::media::Media;
use crate::{Attributes, EventError, KafkaFields, Limits, check};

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

/// A valid event that owns, or shares, its bytes. They are in version 1, which needs no batch.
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
        let data = Header::read(&self.0).and_then(|header| self.0.get(header.data_start as usize..));
        EventRef { head: Attributes::flat(&self.0), data: data.unwrap_or_default() }
    }

    pub fn bytes(&self) -> &Bytes {
        &self.0
    }

    pub fn into_bytes(self) -> Bytes {
        self.0
    }
}

/// A valid event in someone else's bytes.
#[derive(Clone, Copy)]
pub struct EventRef<'a> {
    pub(crate) head: Attributes<'a>,
    pub(crate) data: &'a [u8],
}

impl<'a> EventRef<'a> {
    /// All but the data.
    #[inline]
    pub fn head(self) -> Attributes<'a> {
        self.head
    }

    #[inline]
    pub fn id(self) -> &'a str {
        self.head.id()
    }

    #[inline]
    pub fn source(self) -> &'a str {
        self.head.source()
    }

    #[inline]
    pub fn event_type(self) -> &'a str {
        self.head.event_type()
    }

    /// Any attribute, the required ones included, by its lower-case name.
    #[inline]
    pub fn attribute(self, name: &str) -> Option<Value<'a>> {
        self.head.attribute(name)
    }

    /// An attribute of any type as text: `42` and `true` as JSON writes them.
    #[inline]
    pub fn text(self, name: &str) -> Option<&'a str> {
        self.head.text(name)
    }

    /// Every attribute: `specversion`, `id`, `source`, `type`, then the others by name.
    #[inline]
    pub fn attributes(self) -> impl Iterator<Item = (&'a str, Value<'a>)> {
        self.head.attributes()
    }

    #[inline]
    pub fn partition_key(self) -> Option<&'a str> {
        self.head.partition_key()
    }

    /// `expirytime` in milliseconds since 1970.
    #[inline]
    pub fn expiry_ms(self) -> Option<u64> {
        self.head.expiry_ms()
    }

    /// The bytes that limits, quotas and credit count.
    #[inline]
    pub fn size(self) -> usize {
        self.head.size()
    }

    /// What the event has besides, if it came as a Kafka record.
    #[inline]
    pub fn kafka(self) -> Option<KafkaFields<'a>> {
        self.head.kafka()
    }

    #[inline]
    pub fn data(self) -> Data<'a> {
        match self.head.parts().data_kind {
            layout::DATA_ABSENT => Data::Absent,
            layout::DATA_BYTES => Data::Bytes(self.data),
            layout::DATA_JSON => Data::Json(self.data),
            _ => Data::Binary(self.data),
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

    /// The same event with other data, if that is as long as its own.
    #[inline]
    pub fn with_data(self, data: &'a [u8]) -> Option<EventRef<'a>> {
        (data.len() == self.data.len()).then_some(EventRef { data, ..self })
    }

    /// The event in version 1. One of a block is copied.
    pub fn encoded(self) -> Cow<'a, [u8]> {
        if self.head.row.is_empty() && self.head.shape.as_ptr_range().end == self.data.as_ptr_range().end {
            return self.head.shape.into();
        }
        let mut out = Vec::with_capacity(self.size());
        self.encode(&mut out);
        out.into()
    }

    /// Appends the event in version 1.
    pub fn encode(self, out: &mut Vec<u8>) {
        if self.head.row.is_empty() {
            out.extend_from_slice(&self.head.shape[..self.head.shape.len() - self.data.len()]);
            return out.extend_from_slice(self.data);
        }
        let (parts, length) = (self.head.parts(), self.head.encoded_bytes());
        let header = Header {
            length: length as u32,
            version: layout::VERSION,
            data_kind: parts.data_kind,
            optional_count: (parts.optional.table.len() / layout::TABLE_ENTRY_BYTES) as u16,
            data_start: length.saturating_sub(self.data.len()) as u32,
            id_length: parts.id.len() as u16,
            source_length: parts.source.len() as u16,
            type_length: parts.event_type.len() as u16,
            reserved: 0,
        };
        header.write(out);
        for Field { name, kind, value } in parts.optional {
            let [low, high] = (value.len() as u16).to_le_bytes();
            out.extend_from_slice(&[name.len() as u8, kind, low, high]);
        }
        [parts.id, parts.source, parts.event_type].iter().for_each(|text| out.extend_from_slice(text));
        for Field { name, value, .. } in parts.optional {
            out.extend_from_slice(name);
            out.extend_from_slice(value);
        }
        out.extend_from_slice(self.data);
    }

    /// A copy that keeps no batch alive.
    pub fn to_event(self) -> Event {
        Event(self.encoded().into_owned().into())
    }

    pub(crate) fn fields(self) -> impl Iterator<Item = Field<'a>> {
        self.head.fields()
    }
}

impl<'a> From<EventRef<'a>> for Attributes<'a> {
    fn from(event: EventRef<'a>) -> Attributes<'a> {
        event.head
    }
}

/// By the attributes and the data, however they are encoded.
impl PartialEq for EventRef<'_> {
    fn eq(&self, other: &Self) -> bool {
        self.fields().eq(other.fields()) && self.data() == other.data()
    }
}

impl Eq for EventRef<'_> {}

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
        self.head.fmt(f)
    }
}

impl fmt::Debug for Event {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.view().fmt(f)
    }
}
