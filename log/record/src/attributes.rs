//! An event without its data, read in place. It is the same whether or not the data is compressed.
//!
//! Reading decodes only what is asked for. It never panics: on bytes that were trusted wrongly, parts read as empty.

use std::fmt;

use crate::layout::{self, Field, Parts};
use crate::shape::{self, KafkaPart, Shape, name_bit, take_counted, take_varint};
use crate::{BlockError, Event, EventBuilder, KafkaFields, Limits, Value, time};

/// The attribute with the time before which an event stays out of its topic.
pub const DELIVER_AFTER: &str = "deliverafter";

/// The attributes of a valid event, in someone else's bytes.
#[derive(Clone, Copy, Default)]
pub struct Attributes<'a> {
    /// Without a row, this is a whole event of version 1.
    pub(crate) shape: &'a [u8],
    pub(crate) row: &'a [u8],
    /// Has the bit of each optional attribute's name, so that most searches for an absent one end at once.
    pub(crate) names: u32,
    pub(crate) size: u32,
}

impl<'a> Attributes<'a> {
    #[inline]
    pub(crate) fn flat(event: &'a [u8]) -> Attributes<'a> {
        Attributes { shape: event, row: &[], names: u32::MAX, size: event.len() as u32 }
    }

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
    #[inline(always)]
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

    /// The key in a compacted topic: the `partitionkey`, or a Kafka record's key, which that may only stand for. A record
    /// that has both and in which they differ has none.
    pub fn key(self) -> Option<&'a [u8]> {
        let text = self.partition_key();
        let Some(key) = self.kafka().and_then(|kafka| kafka.key) else { return text.map(str::as_bytes) };
        text.is_none_or(|text| text.as_bytes() == key || text.starts_with("base64:")).then_some(key)
    }

    /// `expirytime` in milliseconds since 1970.
    #[inline]
    pub fn expiry_ms(self) -> Option<u64> {
        self.text("expirytime").and_then(time::parse_rfc3339_ms)
    }

    /// `deliverafter` in milliseconds since 1970, rounded up. `None` also if it is no time.
    #[inline]
    pub fn deliver_after_ms(self) -> Option<u64> {
        self.text(DELIVER_AFTER).and_then(time::parse_rfc3339_ms_up)
    }

    /// The bytes of the event by itself, with its data uncompressed. Limits, quotas and credit count these.
    #[inline]
    pub fn size(self) -> usize {
        self.size as usize
    }

    /// Empty data is data too.
    pub fn has_data(self) -> bool {
        self.parts().data_kind != layout::DATA_ABSENT
    }

    /// Uncompressed.
    pub fn data_bytes(self) -> usize {
        self.parts().data_bytes
    }

    /// What the event has besides its attributes and data, if it came as a Kafka record.
    pub fn kafka(self) -> Option<KafkaFields<'a>> {
        let (base_ms, KafkaPart { after_base_ms, key_code, key, headers }) = self.kafka_part()?;
        let key = match key_code {
            shape::KEY_NULL => None,
            shape::KEY_IS_PARTITION_KEY => self.partition_key().map(str::as_bytes),
            _ => Some(key),
        };
        Some(KafkaFields { timestamp_ms: base_ms.wrapping_add(after_base_ms), key, headers })
    }

    /// With the time that it counts from.
    #[inline(always)]
    fn kafka_part(self) -> Option<(i64, KafkaPart<'a>)> {
        let shape = if self.row.is_empty() { None } else { Shape::of(self.shape) };
        let base_ms = shape.filter(|shape| shape.flags & shape::KAFKA != 0)?.base_ms;
        let mut optional = self.parts().optional;
        optional.by_ref().for_each(drop);
        Some((base_ms, KafkaPart::take(&mut optional.own)?))
    }

    /// The length in version 1, which is the size but for a Kafka record's key and headers.
    #[inline(always)]
    pub(crate) fn encoded_bytes(self) -> usize {
        self.size().saturating_sub(self.kafka_part().map_or(0, |(_, part)| part.key.len() + part.headers.len()))
    }

    /// What is left of an event whose block cannot be opened: no data, and the cause as the attribute `dataerror`.
    pub fn without_data(self, cause: &BlockError) -> Event {
        let cause = cause.to_string();
        let build = |builder: EventBuilder<'_>| builder.attribute("dataerror", &cause).build(&Limits::FORMAT);
        // The damage may have reached the attributes.
        build(self.into()).or_else(|_| build(EventBuilder::new("-", "-", "-"))).expect("a cause is plain text")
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

    #[inline(always)]
    fn field(self, name: &str) -> Option<Field<'a>> {
        let is_wanted = |field: &Field<'a>| field.name == name.as_bytes();
        match name {
            "specversion" | "id" | "source" | "type" => self.fields().find(is_wanted),
            _ if self.names & name_bit(name.as_bytes()) == 0 => None,
            _ => self.parts().optional.find(is_wanted),
        }
    }

    #[inline(always)]
    pub(crate) fn parts(self) -> Parts<'a> {
        if self.row.is_empty() { Parts::of(self.shape) } else { self.parts_of_row() }.unwrap_or_default()
    }

    #[inline(always)]
    fn parts_of_row(self) -> Option<Parts<'a>> {
        let mut row = self.row;
        let (data, id) = (take_varint(&mut row)?, take_counted(&mut row)?);
        let mut optional = Shape::of(self.shape)?.fields(row);
        let (source, event_type) = (optional.next()?.value, optional.next()?.value);
        Some(Parts { id, source, event_type, optional, data_kind: data as u8 & 3, data_bytes: (data >> 2) as usize })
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

impl fmt::Debug for Attributes<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_map().entries(self.attributes()).entry(&"data_bytes", &self.data_bytes()).finish()
    }
}
