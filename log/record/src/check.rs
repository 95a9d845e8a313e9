//! The rules of a valid event. Every way in (QUIC, JSON, HTTP headers, the builder) ends here, so all agree.
//!
//! This is the ingest hot path: it reads attributes only, never `data`, and allocates only to describe a refusal.

use crate::error::excerpt;
use crate::layout::{self, Field, Header, Parts};
use crate::shape::{Shape, UNNAMED, take_counted, take_varint};
use crate::{Attributes, EventError, Limits, time};

const REQUIRED: [&str; 3] = ["id", "source", "type"];
const CUT_SHORT: &str = "the event is cut short, or its length is wrong";
const BAD_LENGTHS: &str = "the attribute lengths do not add up to the start of the data";
pub(crate) const NOT_A_STRING: &str = "must be a string";
pub(crate) const BAD_NAME: &str = "must be named with 1 to 255 ASCII letters and digits";
pub(crate) const REPEATED: &str = "is given twice (names are folded to lower case)";
pub(crate) const CONTRADICTED: &str = "is given twice, with different values (names are folded to lower case)";
pub(crate) const NOT_UTF8: &str = "is not valid UTF-8";

/// Checks the event that `run` starts with, and returns its length.
#[inline]
pub(crate) fn first_event(run: &[u8], limits: &Limits) -> Result<usize, EventError> {
    let (Some(length), Some(header)) = (layout::first_event_length(run), Header::read(run)) else {
        return Err(EventError::malformed(CUT_SHORT));
    };
    if header.version != layout::VERSION || header.reserved != 0 {
        return Err(unknown_header(header.version));
    }
    event_size(length, limits)?;
    attribute_count(usize::from(header.optional_count) + layout::REQUIRED_ATTRIBUTES, limits)?;
    let mut parts = Parts::of(&run[..length]).ok_or_else(|| EventError::malformed(BAD_LENGTHS))?;
    data_kind(parts.data_kind, parts.data_bytes)?;
    // Nearly all events are short printable ASCII throughout, and then no value needs a look of its own.
    let text = &run[header.text_start()..header.data_start as usize];
    let plain = text.len() <= limits.attribute_value_bytes && is_printable_ascii(text);
    attributes([parts.id, parts.source, parts.event_type], &mut parts.optional, plain, limits)?;
    if !parts.optional.is_spent() {
        return Err(EventError::malformed(BAD_LENGTHS));
    }
    Ok(length)
}

/// Checks an event of a block, whose lengths are known to fit. It has `own` values besides its `id`.
#[inline(always)]
pub(crate) fn row(event: Attributes<'_>, is_first_of_shape: bool, own: u32, limits: &Limits) -> Result<(), EventError> {
    event_size(event.size(), limits)?;
    if is_first_of_shape {
        return first_row(event, limits);
    }
    let mut row = event.row;
    let data = take_varint(&mut row).unwrap_or_default();
    data_kind(data as u8 & 3, (data >> 2) as usize)?;
    required(b"id", take_counted(&mut row).unwrap_or_default(), limits)?;
    let Some(shape) = Shape::of(event.shape).filter(|_| own > 0) else { return Ok(()) };
    for (index, entry) in shape.entries().enumerate().filter(|(_, entry)| entry.is_own) {
        let value = take_counted(&mut row).unwrap_or_default();
        if index < UNNAMED {
            required(REQUIRED[1 + index].as_bytes(), value, limits)?;
        } else {
            value_text(entry.name, value, limits)?;
            optional_attribute(Field { name: entry.name, kind: entry.kind, value })?;
        }
    }
    Ok(())
}

fn first_row(event: Attributes<'_>, limits: &Limits) -> Result<(), EventError> {
    let Parts { id, source, event_type, optional, data_kind: kind, data_bytes } = event.parts();
    attribute_count(optional.table.len() / layout::TABLE_ENTRY_BYTES + layout::REQUIRED_ATTRIBUTES, limits)?;
    data_kind(kind, data_bytes)?;
    attributes([id, source, event_type], optional, false, limits)
}

#[inline(always)]
fn data_kind(kind: u8, data_bytes: usize) -> Result<(), EventError> {
    match kind {
        layout::DATA_ABSENT if data_bytes == 0 => Ok(()),
        layout::DATA_ABSENT => Err(EventError::malformed("the event has data but its data kind is 0 (absent)")),
        layout::DATA_BYTES | layout::DATA_JSON | layout::DATA_BINARY => Ok(()),
        _ => Err(EventError::malformed("the data kind is not 0, 1, 2 or 3")),
    }
}

/// `plain` says that every value is known to be short, printable ASCII.
#[inline(always)]
pub(crate) fn attributes<'a>(
    values: [&[u8]; 3],
    optional: impl Iterator<Item = Field<'a>>,
    plain: bool,
    limits: &Limits,
) -> Result<(), EventError> {
    for (name, value) in REQUIRED.into_iter().zip(values) {
        if plain { not_empty(name.as_bytes(), value) } else { required(name.as_bytes(), value, limits) }?;
    }
    let mut previous: &[u8] = &[];
    for field in optional {
        if !plain {
            value_text(field.name, field.value, limits)?;
        }
        optional_attribute(field)?;
        if !precedes(previous, field.name) {
            let rule = if previous == field.name { REPEATED } else { "is out of order: names must be sorted" };
            return Err(EventError::attribute(field.name, rule));
        }
        previous = field.name;
    }
    Ok(())
}

#[inline(always)]
fn required(name: &[u8], value: &[u8], limits: &Limits) -> Result<(), EventError> {
    not_empty(name, value)?;
    value_text(name, value, limits)
}

#[cold]
fn unknown_header(version: u8) -> EventError {
    if version == layout::VERSION {
        return EventError::malformed("the event header's reserved bytes are not zero");
    }
    EventError::Malformed(format!("event format version {version} is not supported; this build reads version 1"))
}

#[inline]
pub(crate) fn event_size(bytes: usize, limits: &Limits) -> Result<(), EventError> {
    let limit = limits.event_bytes.min(Limits::FORMAT.event_bytes);
    if bytes > limit {
        return Err(EventError::too_large("the event's size in bytes", bytes, limit, "event_bytes"));
    }
    Ok(())
}

#[inline]
pub(crate) fn attribute_count(count: usize, limits: &Limits) -> Result<(), EventError> {
    let limit = limits.attributes.min(Limits::FORMAT.attributes);
    if count > limit {
        return Err(EventError::too_large("the number of attributes", count, limit, "attributes"));
    }
    Ok(())
}

pub(crate) fn value_size(name: &[u8], bytes: usize, limits: &Limits) -> Result<(), EventError> {
    let limit = limits.attribute_value_bytes.min(Limits::FORMAT.attribute_value_bytes);
    if bytes > limit {
        let what = format!("the size in bytes of attribute {:?}", excerpt(name));
        return Err(EventError::too_large(&what, bytes, limit, "attribute_value_bytes"));
    }
    Ok(())
}

/// The CloudEvents `String` type: Unicode without control characters and noncharacters.
#[inline(always)]
fn value_text(name: &[u8], value: &[u8], limits: &Limits) -> Result<(), EventError> {
    let is_short = value.len() <= limits.attribute_value_bytes.min(Limits::FORMAT.attribute_value_bytes);
    if is_short && is_printable_ascii(value) { Ok(()) } else { unusual_text(name, value, limits) }
}

fn unusual_text(name: &[u8], value: &[u8], limits: &Limits) -> Result<(), EventError> {
    value_size(name, value.len(), limits)?;
    let text = str::from_utf8(value).map_err(|_| EventError::attribute(name, NOT_UTF8))?;
    let is_noncharacter = |c: char| matches!(c, '\u{FDD0}'..='\u{FDEF}') || u32::from(c) & 0xFFFE == 0xFFFE;
    if text.chars().any(|c| c.is_control() || is_noncharacter(c)) {
        return Err(EventError::attribute(name, "must not contain a control character or a Unicode noncharacter"));
    }
    Ok(())
}

#[inline]
fn optional_attribute(Field { name, kind, value }: Field<'_>) -> Result<(), EventError> {
    let require = |holds: bool, rule| if holds { Ok(()) } else { Err(EventError::attribute(name, rule)) };
    match kind {
        layout::STRING => {}
        layout::INTEGER => {
            require(is_integer(value), "must be a whole number that fits 32 bits; send others as strings")?
        }
        layout::BOOLEAN => require(matches!(value, b"true" | b"false"), "is a Boolean and must be true or false")?,
        _ => return require(false, "has a type that is not 0, 1 or 2"),
    }
    match name {
        b"time" | b"expirytime" => {
            require(time::is_rfc3339(value), "must be an RFC 3339 time such as 2026-01-31T12:00:00Z")
        }
        b"datacontenttype" => require(is_media_type(value), "must be a media type such as application/json"),
        b"subject" | b"dataschema" => {
            require(kind == layout::STRING, NOT_A_STRING).and_then(|()| not_empty(name, value))
        }
        b"partitionkey" => not_empty(name, value),
        b"id" | b"source" | b"type" | b"specversion" => require(false, REPEATED),
        b"data" => require(false, "is reserved for the event's data"),
        _ => require(is_folded_name(name), BAD_NAME),
    }
}

#[inline]
fn not_empty(name: &[u8], value: &[u8]) -> Result<(), EventError> {
    if value.is_empty() { Err(EventError::attribute(name, "must not be empty")) } else { Ok(()) }
}

#[inline]
fn is_folded_name(name: &[u8]) -> bool {
    (1..=usize::from(u8::MAX)).contains(&name.len())
        && name.iter().fold(true, |valid, b| valid & (b.is_ascii_lowercase() | b.is_ascii_digit()))
}

/// `left < right`. Names mostly differ in the first byte, which is cheaper to see than a call to `memcmp`.
#[inline]
fn precedes(left: &[u8], right: &[u8]) -> bool {
    left.first() < right.first() || left < right
}

/// The integer grammar of JSON, so that the text can be written out unquoted.
fn is_integer(text: &[u8]) -> bool {
    let digits = text.strip_prefix(b"-").unwrap_or(text);
    matches!(digits, [b'0'] | [b'1'..=b'9', ..]) && str::from_utf8(text).is_ok_and(|text| text.parse::<i32>().is_ok())
}

#[inline]
fn is_media_type(text: &[u8]) -> bool {
    text == b"application/json"
        || text.iter().position(|&b| b == b'/' || b == b';').is_some_and(|at| {
            at > 0 && text[at] == b'/' && text.get(at + 1).is_some_and(|&next| next != b';' && next != b' ')
        })
}

/// Free of branches within a block, so that the compiler uses vector instructions.
#[inline]
fn is_printable_ascii(text: &[u8]) -> bool {
    const BLOCK_BYTES: usize = 16;
    let distance = |byte: u8| byte.wrapping_sub(b' ');
    let Some(last) = text.last_chunk::<BLOCK_BYTES>() else {
        return text.iter().all(|&byte| distance(byte) <= distance(b'~'));
    };
    let mut farthest = last.map(distance);
    for block in text.as_chunks::<BLOCK_BYTES>().0 {
        for (lane, &byte) in farthest.iter_mut().zip(block) {
            *lane = (*lane).max(distance(byte));
        }
    }
    farthest.iter().fold(true, |printable, &lane| printable & (lane <= distance(b'~')))
}
