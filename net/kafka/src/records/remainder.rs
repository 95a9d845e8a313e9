//! What is stored of a record beside its event, key and timestamp: its headers, and for a structured event its value.
//!
//! | First byte | Then |
//! |---|---|
//! | There is none | The record has no headers |
//! | Even | It is the first of the headers, as Kafka encodes them. The value is the event's data |
//! | 1 | The value's bytes before the event's data and after it, each with its length; then the headers |
//! | 3 | The same, and the data is not part of the value |

use super::{Headers, varint};

const AROUND_DATA: u8 = 1;
const WITHOUT_DATA: u8 = 3;

/// A record's value, in parts that follow one another.
pub(super) type Parts<'a> = Option<[&'a [u8]; 3]>;

/// For a record whose value is its event's data.
#[inline]
pub(super) fn of_headers(headers: Headers<'_>) -> &[u8] {
    if headers == Headers::NONE { &[] } else { headers.0 }
}

/// For a record whose value is a whole event. Data that stands in it unchanged is not stored twice.
pub(super) fn write_structured(out: &mut Vec<u8>, value: &[u8], data: &[u8], headers: Headers<'_>) {
    let (kind, before, after) = match memchr::memmem::find(value, data) {
        Some(at) => (AROUND_DATA, &value[..at], &value[at + data.len()..]),
        None => (WITHOUT_DATA, value, &[][..]),
    };
    out.clear();
    out.push(kind);
    varint::put_field(out, Some(before));
    varint::put_field(out, Some(after));
    out.extend_from_slice(headers.0);
}

/// The value and the headers of the record whose event has `data`.
#[inline]
pub(super) fn read<'a>(remainder: &'a [u8], data: Option<&'a [u8]>) -> (Parts<'a>, Headers<'a>) {
    let plain = data.map(|data| [data, &[], &[]]);
    match remainder.split_first() {
        None => (plain, Headers::NONE),
        Some((&kind @ (AROUND_DATA | WITHOUT_DATA), mut rest)) => {
            let mut field = || varint::take_field(&mut rest).flatten().unwrap_or_default();
            (Some([field(), data.filter(|_| kind == AROUND_DATA).unwrap_or_default(), field()]), Headers(rest))
        }
        Some(_) => (plain, Headers(remainder)),
    }
}
