//! Makes an encoded event from attributes and data. It borrows its input, and copies it once, in `build`.

use std::borrow::Cow;

use crate::attributes::as_text;
use crate::error::excerpt;
use crate::layout::{self, Header};
use crate::{Attributes, Data, Event, EventError, EventRef, Limits, Value, check};

#[derive(Clone, Debug, PartialEq)]
struct Attribute<'a> {
    name: Cow<'a, str>,
    kind: u8,
    text: Cow<'a, str>,
}

/// An event in the making. Nothing is checked before [`build`](Self::build).
#[derive(Clone, Debug, Default)]
pub struct EventBuilder<'a> {
    attributes: Vec<Attribute<'a>>,
    data: Data<'a>,
}

impl<'a> EventBuilder<'a> {
    /// A CloudEvents 1.0 event with these required attributes and no data.
    pub fn new(id: &'a str, source: &'a str, event_type: &'a str) -> EventBuilder<'a> {
        let mut builder = EventBuilder::blank();
        for (name, text) in
            [("specversion", layout::SPEC_VERSION), ("id", id), ("source", source), ("type", event_type)]
        {
            builder.add(name.into(), layout::STRING, text.into());
        }
        builder
    }

    /// Sets an attribute, in place of any of the same name. The name is folded to lower case.
    pub fn attribute(self, name: &'a str, value: impl Into<Value<'a>>) -> EventBuilder<'a> {
        let (kind, text) = match value.into() {
            Value::String(text) => (layout::STRING, text.into()),
            Value::Integer(number) => (layout::INTEGER, number.to_string().into()),
            Value::Boolean(truth) => (layout::BOOLEAN, if truth { "true" } else { "false" }.into()),
        };
        let mut builder = self.without(name);
        builder.add(name.into(), kind, text);
        builder
    }

    /// Removes an attribute, if it is there.
    pub fn without(mut self, name: &str) -> EventBuilder<'a> {
        self.attributes.retain(|attribute| !attribute.name.eq_ignore_ascii_case(name));
        self
    }

    pub fn data(mut self, data: Data<'a>) -> EventBuilder<'a> {
        self.data = data;
        self
    }

    /// Encodes the event, if it is valid and within the limits.
    pub fn build(mut self, limits: &Limits) -> Result<Event, EventError> {
        check::attribute_count(self.attributes.len(), limits)?;
        self.fold_and_sort(limits)?;
        let version = self.take_required("specversion")?;
        if version != layout::SPEC_VERSION {
            let version = excerpt(version.as_bytes());
            return Err(EventError::Malformed(format!("specversion {version:?} is not supported; it must be \"1.0\"")));
        }
        let required = [self.take_required("id")?, self.take_required("source")?, self.take_required("type")?];
        Event::validate(self.encode(&required, limits)?.into(), limits)
    }

    /// For the codecs, which must find even `specversion` in their input.
    pub(crate) fn blank() -> EventBuilder<'a> {
        EventBuilder { attributes: Vec::with_capacity(12), data: Data::Absent }
    }

    /// Adds an attribute without replacing, so that `build` refuses a name that is repeated with another value.
    pub(crate) fn add(&mut self, name: Cow<'a, str>, kind: u8, text: Cow<'a, str>) {
        self.attributes.push(Attribute { name, kind, text });
    }

    /// Also establishes that each name and value fits its length field.
    fn fold_and_sort(&mut self, limits: &Limits) -> Result<(), EventError> {
        for Attribute { name, text, .. } in &mut self.attributes {
            if !(1..=usize::from(u8::MAX)).contains(&name.len()) || !name.bytes().all(|b| b.is_ascii_alphanumeric()) {
                return Err(EventError::attribute(name.as_bytes(), check::BAD_NAME));
            }
            if name.bytes().any(|b| b.is_ascii_uppercase()) {
                name.to_mut().make_ascii_lowercase();
            }
            check::value_size(name.as_bytes(), text.len(), limits)?;
        }
        self.attributes.sort_unstable_by(|left, right| left.name.cmp(&right.name));
        self.attributes.dedup();
        match self.attributes.windows(2).find(|pair| pair[0].name == pair[1].name) {
            Some(pair) => Err(EventError::attribute(pair[0].name.as_bytes(), check::CONTRADICTED)),
            None => Ok(()),
        }
    }

    fn take_required(&mut self, name: &'static str) -> Result<Cow<'a, str>, EventError> {
        let position = self.attributes.iter().position(|attribute| attribute.name == name);
        let attribute = self.attributes.remove(position.ok_or(EventError::Missing(name))?);
        if attribute.kind != layout::STRING {
            return Err(EventError::attribute(name, check::NOT_A_STRING));
        }
        Ok(attribute.text)
    }

    fn encode(&self, required: &[Cow<'a, str>; 3], limits: &Limits) -> Result<Vec<u8>, EventError> {
        let optional_bytes = |a: &Attribute<'_>| layout::TABLE_ENTRY_BYTES + a.name.len() + a.text.len();
        let data_start = layout::HEADER_BYTES
            + required.iter().map(|text| text.len()).sum::<usize>()
            + self.attributes.iter().map(optional_bytes).sum::<usize>();
        let length = data_start + self.data.bytes().len();
        check::event_size(length, limits)?;

        let mut out = Vec::with_capacity(length);
        let header = Header {
            length: length as u32,
            version: layout::VERSION,
            data_kind: self.data.kind(),
            optional_count: self.attributes.len() as u16,
            data_start: data_start as u32,
            id_length: required[0].len() as u16,
            source_length: required[1].len() as u16,
            type_length: required[2].len() as u16,
            reserved: 0,
        };
        header.write(&mut out);
        for Attribute { name, kind, text } in &self.attributes {
            let [low, high] = (text.len() as u16).to_le_bytes();
            out.extend_from_slice(&[name.len() as u8, *kind, low, high]);
        }
        for text in required.iter().chain(self.attributes.iter().flat_map(|a| [&a.name, &a.text])) {
            out.extend_from_slice(text.as_bytes());
        }
        out.extend_from_slice(self.data.bytes());
        Ok(out)
    }
}

impl<'a> From<EventRef<'a>> for EventBuilder<'a> {
    fn from(event: EventRef<'a>) -> EventBuilder<'a> {
        EventBuilder::from(event.head()).data(event.data())
    }
}

impl<'a> From<Attributes<'a>> for EventBuilder<'a> {
    fn from(event: Attributes<'a>) -> EventBuilder<'a> {
        let mut builder = EventBuilder::blank();
        for field in event.fields() {
            builder.add(as_text(field.name).into(), field.kind, as_text(field.value).into());
        }
        builder
    }
}
