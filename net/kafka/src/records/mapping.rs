//! The event that a record stands for: its own, if it is in the CloudEvents binding, and otherwise one that is made for it.
//!
//! No record is refused for what its key, value or headers hold. One that claims to be an event and is not valid as one
//! is an ordinary record.

use std::fmt::Write;
use std::ops::Range;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use memchr::memmem::Finder;
use weirline_record::http::STRUCTURED_TYPE;
use weirline_record::{
    BatchError, Data, Draft, EventBuilder, EventError, KafkaBatchBuilder, KafkaFields, Limits, ProducerId, json, time,
};

use super::read::{Destination, Transcoded};
use super::{ATTRIBUTE_PREFIX, CONTENT_TYPE, DATA_CONTENT_TYPE, Headers, Record, remainder};

const RECORD_TYPE: &str = "kafka.record";
const PARTITION_KEY: &str = "partitionkey";
const TIME: &str = "time";
/// What an ordinary record's header may not set, because it is set here or the node would act on it. The attribute of
/// such a header has `kafka` before its name.
const RESERVED: [&str; 11] = [
    "data",
    "deliverafter",
    "expirytime",
    "id",
    PARTITION_KEY,
    "replyto",
    "source",
    "specversion",
    "tenantid",
    TIME,
    "type",
];
const REQUIRED_ATTRIBUTES: usize = 4;
const NAME_BYTES: usize = 250;
/// The end of the year 9999, about.
const LAST_MS: i64 = 253_402_200_000_000;
/// An id is 16 digits for its batch, a hyphen, and the record's place in the batch.
const ID_PREFIX_BYTES: usize = 17;

/// Builds one batch. Its buffers serve for one record after another.
pub(super) struct Mapper<'a> {
    destination: &'a Destination<'a>,
    batch: KafkaBatchBuilder,
    has_stray_key: bool,
    source: String,
    id: String,
    time: (i64, String),
    /// A key that is not text, as text.
    encoded_key: String,
    named: Named<'a>,
    /// Always empty. It keeps the memory for a record's list of attributes.
    spare: Vec<(&'static str, &'static str)>,
    remainder: Vec<u8>,
    spec_version: Finder<'static>,
}

/// The attributes that a record's headers give.
#[derive(Default)]
struct Named<'a> {
    names: String,
    values: Vec<(Range<usize>, &'a str)>,
}

impl<'a> Named<'a> {
    fn clear(&mut self) {
        self.names.clear();
        self.values.clear();
    }

    /// `name` is ASCII.
    fn add(&mut self, name: impl Iterator<Item = u8>, value: &'a str) -> &str {
        let at = self.names.len();
        self.names.extend(name.map(|byte| char::from(byte.to_ascii_lowercase())));
        self.values.push((at..self.names.len(), value));
        &self.names[at..]
    }

    fn prefix_last(&mut self, prefix: &str) {
        if let Some((name, _)) = self.values.last_mut() {
            self.names.insert_str(name.start, prefix);
            name.end += prefix.len();
        }
    }

    /// The last first.
    fn iter(&self) -> impl Iterator<Item = (&str, &str)> {
        self.values.iter().rev().map(|(name, value)| (&self.names[name.clone()], *value))
    }
}

/// `bytes`, if an attribute can have that value.
#[inline]
fn text<'a>(bytes: &'a [u8], limits: &Limits) -> Option<&'a str> {
    let is_barred = |c: char| c.is_control() || matches!(c, '\u{FDD0}'..='\u{FDEF}') || u32::from(c) & 0xFFFE == 0xFFFE;
    let text =
        str::from_utf8(bytes).ok().filter(|text| text.len() <= limits.attribute_value_bytes.min(u16::MAX.into()));
    text.filter(|text| text.bytes().all(|byte| (b' '..=b'~').contains(&byte)) || !text.chars().any(is_barred))
}

/// The `partitionkey` for a key. Keys that are equal must give equal text, since delivery is ordered by it.
#[inline]
fn key_text<'a>(key: Option<&'a [u8]>, encoded: &'a mut String, limits: &Limits) -> Option<&'a str> {
    let key = key.filter(|key| !key.is_empty())?;
    text(key, limits).or_else(|| {
        encoded.replace_range(.., "base64:");
        let room = limits.attribute_value_bytes.min(u16::MAX.into()).saturating_sub(encoded.len()) / 4 * 3;
        BASE64_STANDARD.encode_string(&key[..key.len().min(room)], encoded);
        (room > 0).then_some(encoded.as_str())
    })
}

/// Sorts by name, and keeps the first of each.
fn in_order(attributes: &mut Vec<(&str, &str)>) {
    attributes.sort_by_key(|&(name, _)| name);
    attributes.dedup_by_key(|&mut (name, _)| name);
}

/// The same memory, for texts that live for another time.
fn recycle<'b>(mut list: Vec<(&str, &str)>) -> Vec<(&'b str, &'b str)> {
    list.clear();
    list.into_iter().map(|_| ("", "")).collect()
}

#[inline]
fn fields(record: Record<'_>) -> KafkaFields<'_> {
    KafkaFields { timestamp_ms: record.timestamp_ms, key: record.key, headers: remainder::of_headers(record.headers) }
}

#[inline]
fn data(record: Record<'_>) -> Data<'_> {
    record.value.map_or(Data::Absent, Data::Bytes)
}

/// Whether an event was stored. One that is valid and over a limit is refused, as it is everywhere.
fn is_stored(pushed: Result<(), BatchError>) -> Result<bool, BatchError> {
    pushed.map(|()| true).or_else(|error| if error.is_too_large() { Err(error) } else { Ok(false) })
}

impl<'a> Mapper<'a> {
    pub fn new(destination: &'a Destination<'a>, bytes: usize) -> Mapper<'a> {
        Mapper {
            destination,
            batch: KafkaBatchBuilder::with_capacity(bytes, destination.limits),
            has_stray_key: false,
            source: format!("/kafka/{}", destination.topic),
            id: format!("{:016x}-", destination.random),
            time: (-1, String::new()),
            encoded_key: String::new(),
            named: Named::default(),
            spare: Vec::new(),
            remainder: Vec::new(),
            spec_version: Finder::new(b"\"specversion\""),
        }
    }

    #[inline]
    pub fn push(&mut self, record: Record<'a>) -> Result<(), BatchError> {
        self.note_key(record.key);
        let (mut is_binary, mut is_structured) = (false, false);
        for (name, value) in record.headers.iter() {
            is_binary |= name == b"ce_specversion";
            if name.eq_ignore_ascii_case(CONTENT_TYPE.as_bytes()) {
                let start = value.and_then(|value| value.get(..STRUCTURED_TYPE.len()));
                is_structured = start.is_some_and(|start| start.eq_ignore_ascii_case(STRUCTURED_TYPE.as_bytes()));
            }
        }
        // Version 1 of the CloudEvents SDK for Python sends structured events without their content type.
        let looks_structured = |value: &[u8]| value.starts_with(b"{") && self.spec_version.find(value).is_some();
        let is_event = match record.value {
            Some(value) if is_structured => self.push_structured(record, value)?,
            Some(value) if !is_binary && looks_structured(value) => {
                self.push_structured(record, value).unwrap_or(false)
            }
            _ => is_binary && self.push_binary(record)?,
        };
        if is_event {
            return Ok(());
        }
        // Headers stand for attributes only as far as the event stays valid and within its limits.
        self.push_ordinary(record, record.headers).or_else(|_| self.push_ordinary(record, Headers::NONE))
    }

    pub fn finish(self, producer: ProducerId, sequence: u64) -> Transcoded {
        Transcoded { batch: self.batch.finish(producer, sequence), has_stray_key: self.has_stray_key }
    }

    #[inline]
    fn note_key(&mut self, key: Option<&[u8]>) {
        self.has_stray_key =
            self.has_stray_key || key.is_some_and(|key| !key.is_empty() && (self.destination.is_stray)(key));
    }

    /// `shown` are the headers that become attributes.
    #[inline]
    fn push_ordinary(&mut self, record: Record<'a>, shown: Headers<'a>) -> Result<(), BatchError> {
        let limits = self.destination.limits;
        self.id.truncate(ID_PREFIX_BYTES);
        write!(self.id, "{}", self.batch.count()).expect("a string takes all");
        if self.time.0 != record.timestamp_ms {
            self.time.0 = record.timestamp_ms;
            self.time.1.clear();
            if (0..LAST_MS).contains(&record.timestamp_ms) {
                time::write_rfc3339(record.timestamp_ms as u64, &mut self.time.1);
            }
        }
        self.named.clear();
        let room = limits.attributes.saturating_sub(REQUIRED_ATTRIBUTES + 2);
        let usable =
            shown.iter().filter(|(name, _)| name.len() <= NAME_BYTES && name.iter().any(u8::is_ascii_alphanumeric));
        let usable =
            usable.filter_map(|(name, value)| Some((name, text(value?, limits).filter(|text| !text.is_empty())?)));
        for (name, value) in usable.take(room) {
            match self.named.add(name.iter().copied().filter(u8::is_ascii_alphanumeric), value) {
                "contenttype" if value.contains('/') => self.named.prefix_last("data"),
                name if RESERVED.contains(&name) || name == DATA_CONTENT_TYPE => self.named.prefix_last("kafka"),
                _ => {}
            }
        }
        let mut optional = recycle(std::mem::take(&mut self.spare));
        optional.extend(key_text(record.key, &mut self.encoded_key, limits).map(|key| (PARTITION_KEY, key)));
        optional.extend(Some((TIME, self.time.1.as_str())).filter(|(_, time)| !time.is_empty()));
        if !self.named.values.is_empty() {
            optional.extend(self.named.iter());
            in_order(&mut optional);
        }
        let draft = Draft {
            id: &self.id,
            source: &self.source,
            event_type: RECORD_TYPE,
            optional: &optional,
            data: data(record),
        };
        let pushed = self.batch.push(draft, fields(record));
        self.spare = recycle(optional);
        pushed
    }

    fn push_binary(&mut self, record: Record<'a>) -> Result<bool, BatchError> {
        let (limits, mut required, mut own_key) = (self.destination.limits, [""; REQUIRED_ATTRIBUTES], None);
        self.named.clear();
        for (name, value) in record.headers.iter() {
            let name = match name.strip_prefix(ATTRIBUTE_PREFIX.as_bytes()) {
                None if name.eq_ignore_ascii_case(CONTENT_TYPE.as_bytes()) => DATA_CONTENT_TYPE.as_bytes(),
                None => continue,
                Some(name) => name,
            };
            let Some(value) = value else { continue };
            let (Ok(value), true) = (str::from_utf8(value), name.is_ascii() && name.len() <= u8::MAX.into()) else {
                return Ok(false);
            };
            match [&b"specversion"[..], b"id", b"source", b"type"].iter().position(|required| *required == name) {
                Some(at) => required[at] = value,
                None if self.named.values.len() > limits.attributes => return Ok(false),
                None if self.named.add(name.iter().copied(), value) == PARTITION_KEY => own_key = Some(value),
                None => {}
            }
        }
        let ["1.0", id, source, event_type] = required else { return Ok(false) };
        let mut optional = recycle(std::mem::take(&mut self.spare));
        optional.extend(self.named.iter());
        optional.extend(key_text(record.key, &mut self.encoded_key, limits).map(|key| (PARTITION_KEY, key)));
        in_order(&mut optional);
        let draft = Draft { id, source, event_type, optional: &optional, data: data(record) };
        let is_stored = is_stored(self.batch.push(draft, fields(record)))?;
        self.spare = recycle(optional);
        self.note_key(own_key.filter(|_| is_stored).map(str::as_bytes));
        Ok(is_stored)
    }

    fn push_structured(&mut self, record: Record<'a>, value: &[u8]) -> Result<bool, BatchError> {
        let (limits, index) = (self.destination.limits, self.batch.count());
        let refuse = |cause: EventError| is_stored(Err(BatchError::Event { index, cause }));
        let mut event = match json::parse_event(value, limits) {
            Ok(event) => event,
            Err(cause) => return refuse(cause),
        };
        self.note_key(event.view().partition_key().map(str::as_bytes));
        if let (None, Some(key)) = (event.view().partition_key(), key_text(record.key, &mut self.encoded_key, limits)) {
            event = match EventBuilder::from(event.view()).attribute(PARTITION_KEY, key).build(limits) {
                Ok(event) => event,
                Err(cause) => return refuse(cause),
            };
        }
        remainder::write_structured(&mut self.remainder, value, event.view().data().bytes(), record.headers);
        is_stored(self.batch.push_event(event.view(), KafkaFields { headers: &self.remainder, ..fields(record) }))
    }
}
