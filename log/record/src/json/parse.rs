//! Reads JSON events in one pass. Members are borrowed from the input, and their number is bounded while reading.

use std::borrow::Cow;
use std::fmt;

use base64::Engine as _;
use base64::engine::{DecodePaddingMode, GeneralPurpose, GeneralPurposeConfig};
use serde::de::{DeserializeSeed, Deserializer, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, de};
use serde_json::value::RawValue;

use crate::error::excerpt;
use crate::{BatchError, Data, Event, EventBuilder, EventError, Limits, check, layout};

const BASE64: GeneralPurpose = GeneralPurpose::new(
    &base64::alphabet::STANDARD,
    GeneralPurposeConfig::new().with_decode_padding_mode(DecodePaddingMode::Indifferent),
);

/// Reads one event in the JSON format.
pub fn parse_event(text: &[u8], limits: &Limits) -> Result<Event, EventError> {
    let mut reader = serde_json::Deserializer::from_slice(without_byte_order_mark(text));
    let event = EventReader { limits }.deserialize(&mut reader).map_err(syntax_error)?;
    reader.end().map_err(syntax_error)?;
    event
}

/// Reads a JSON array of events. The first invalid one refuses them all.
pub fn parse_batch(text: &[u8], limits: &Limits) -> Result<Vec<Event>, BatchError> {
    if text.len() > limits.batch_bytes {
        return Err(BatchError::TooLarge { size: text.len(), limit: limits.batch_bytes });
    }
    let mut reader = serde_json::Deserializer::from_slice(without_byte_order_mark(text));
    let mut refusal = None;
    let events = reader.deserialize_seq(BatchReader { limits, refusal: &mut refusal });
    events
        .and_then(|events| reader.end().map(|()| events))
        .map_err(|error| refusal.unwrap_or_else(|| BatchError::Malformed(cause_and_position(&error))))
}

/// Editors on Windows save one, and `curl --data-binary` sends it along.
fn without_byte_order_mark(text: &[u8]) -> &[u8] {
    text.strip_prefix("\u{FEFF}".as_bytes()).unwrap_or(text)
}

fn syntax_error(error: serde_json::Error) -> EventError {
    EventError::Json { cause: cause_of(&error), line: error.line(), column: error.column().max(1) }
}

fn cause_and_position(error: &serde_json::Error) -> String {
    format!("{} at line {}, column {}", cause_of(error), error.line(), error.column().max(1))
}

/// The message without its position, and cut short, because it can quote the input.
fn cause_of(error: &impl fmt::Display) -> String {
    let message = error.to_string();
    excerpt(message.rsplit_once(" at line ").map_or(message.as_str(), |(cause, _)| cause).as_bytes())
}

struct BatchReader<'a> {
    limits: &'a Limits,
    /// Carries our own error past serde, whose error type holds only text.
    refusal: &'a mut Option<BatchError>,
}

impl<'de> Visitor<'de> for BatchReader<'_> {
    type Value = Vec<Event>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a JSON array of events")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut elements: A) -> Result<Vec<Event>, A::Error> {
        let mut events = Vec::new();
        let cause = loop {
            match elements.next_element_seed(EventReader { limits: self.limits }) {
                Ok(None) => return Ok(events),
                Ok(Some(Ok(event))) => events.push(event),
                Ok(Some(Err(cause))) => break cause,
                Err(error) => break EventError::Malformed(format!("not a JSON event: {}", cause_of(&error))),
            }
        };
        *self.refusal = Some(BatchError::Event { index: events.len() as u32, cause });
        Err(de::Error::custom("an event was refused"))
    }
}

/// Yields an outer error for bad JSON, and an inner one for good JSON that is a bad event.
struct EventReader<'a> {
    limits: &'a Limits,
}

impl<'de> DeserializeSeed<'de> for EventReader<'_> {
    type Value = Result<Event, EventError>;

    fn deserialize<D: Deserializer<'de>>(self, reader: D) -> Result<Self::Value, D::Error> {
        reader.deserialize_map(self)
    }
}

impl<'de> Visitor<'de> for EventReader<'_> {
    type Value = Result<Event, EventError>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a JSON object")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Self::Value, A::Error> {
        let mut members = Members { builder: EventBuilder::blank(), attributes: 0, data: None, data_base64: None };
        let mut outcome = Ok(());
        while let Some((Text(name), value)) = map.next_entry::<Text<'de>, &'de RawValue>()? {
            outcome = outcome.and_then(|()| members.take(name, value.get(), self.limits));
        }
        Ok(outcome.and_then(|()| members.build(self.limits)))
    }
}

/// A JSON string, borrowed unless it has escapes.
#[derive(Deserialize)]
#[serde(transparent)]
struct Text<'a>(#[serde(borrow)] Cow<'a, str>);

struct Members<'a> {
    builder: EventBuilder<'a>,
    attributes: usize,
    data: Option<&'a str>,
    data_base64: Option<Cow<'a, str>>,
}

impl<'a> Members<'a> {
    /// `json` is the member's value as valid JSON text.
    fn take(&mut self, name: Cow<'a, str>, json: &'a str, limits: &Limits) -> Result<(), EventError> {
        let repeated = || EventError::Malformed(format!("the member {name:?} is given twice"));
        if name == "data" {
            return self.data.replace(json).map_or(Ok(()), |_| Err(repeated()));
        }
        if json == "null" {
            return Ok(());
        }
        if name == "data_base64" {
            return self.data_base64.replace(string(&name, json)?).map_or(Ok(()), |_| Err(repeated()));
        }
        let (kind, text) = match json.as_bytes().first() {
            Some(b'"') => (layout::STRING, string(&name, json)?),
            Some(b't' | b'f') => (layout::BOOLEAN, json.into()),
            Some(b'{' | b'[') => {
                return Err(EventError::attribute(&*name, "must be a string, an integer or a boolean"));
            }
            _ => (layout::INTEGER, json.into()),
        };
        self.attributes += 1;
        if check::attribute_count(self.attributes, limits).is_ok() {
            self.builder.add(name, kind, text);
        }
        Ok(())
    }

    fn build(self, limits: &Limits) -> Result<Event, EventError> {
        check::attribute_count(self.attributes, limits)?;
        match (self.data, self.data_base64) {
            (Some(_), Some(_)) => Err(EventError::malformed("an event may have \"data\" or \"data_base64\", not both")),
            (Some(json), None) => self.builder.data(Data::Json(json.as_bytes())).build(limits),
            (None, Some(text)) => {
                let bytes = BASE64
                    .decode(text.as_bytes())
                    .map_err(|error| EventError::Malformed(format!("\"data_base64\" is not Base64: {error}")))?;
                self.builder.data(Data::Binary(&bytes)).build(limits)
            }
            (None, None) => self.builder.build(limits),
        }
    }
}

fn string<'a>(name: &str, json: &'a str) -> Result<Cow<'a, str>, EventError> {
    let Some(inner) = json.strip_prefix('"').and_then(|rest| rest.strip_suffix('"')) else {
        return Err(EventError::attribute(name, check::NOT_A_STRING));
    };
    if !inner.contains('\\') {
        return Ok(inner.into());
    }
    let unescaped = serde_json::from_str::<String>(json);
    unescaped.map(Cow::Owned).map_err(|_| EventError::attribute(name, "must not contain an unpaired surrogate"))
}
