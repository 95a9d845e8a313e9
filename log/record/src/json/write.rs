//! Writes an event as JSON. The output is valid JSON whatever the data holds: over QUIC nobody has checked it, so
//! data is embedded only after it is found to be one JSON value, and otherwise goes out as `data_base64`.

use base64::Engine as _;
use base64::engine::general_purpose::STANDARD;
use serde::de::IgnoredAny;

use crate::attributes::as_text;
use crate::media::Media;
use crate::{Data, EventRef, layout};

/// Appends the event as one line, without a line end. JSON data that spans lines loses the white space between its
/// tokens; all other data keeps every byte.
pub fn write_event(event: EventRef<'_>, out: &mut Vec<u8>) {
    write(event, out, |json, out| match memchr::memchr2(b'\n', b'\r', json) {
        Some(_) => write_compact(json, out),
        None => out.extend_from_slice(json),
    });
}

/// Appends the event with its JSON data exactly as it came, line breaks included: for output that is not line-based.
pub fn write_event_verbatim(event: EventRef<'_>, out: &mut Vec<u8>) {
    write(event, out, |json, out| out.extend_from_slice(json));
}

fn write(event: EventRef<'_>, out: &mut Vec<u8>, embed: impl FnOnce(&[u8], &mut Vec<u8>)) {
    out.reserve(event.size() + 128);
    for (position, field) in event.fields().enumerate() {
        out.push(if position == 0 { b'{' } else { b',' });
        write_string(as_text(field.name), out);
        out.push(b':');
        match field.kind {
            layout::INTEGER | layout::BOOLEAN => out.extend_from_slice(field.value),
            _ => write_string(as_text(field.value), out),
        }
    }
    let data = event.data();
    let media = match data {
        Data::Json(_) => Media::Json,
        Data::Bytes(_) => Media::of(event),
        Data::Absent | Data::Binary(_) => Media::Other,
    };
    let text = if media == Media::Other { None } else { str::from_utf8(data.bytes()).ok() };
    match text {
        Some(text) if media == Media::Text => {
            out.extend_from_slice(b",\"data\":");
            write_string(text, out);
        }
        Some(json) if serde_json::from_str::<IgnoredAny>(json).is_ok() => {
            out.extend_from_slice(b",\"data\":");
            embed(json.as_bytes(), out);
        }
        _ if matches!(data, Data::Absent) => {}
        _ => {
            out.extend_from_slice(b",\"data_base64\":\"");
            write_base64(data.bytes(), out);
            out.push(b'"');
        }
    }
    out.push(b'}');
}

fn write_string(text: &str, out: &mut Vec<u8>) {
    serde_json::to_writer(out, text).expect("a string is written to memory without fail");
}

fn write_base64(bytes: &[u8], out: &mut Vec<u8>) {
    let start = out.len();
    out.resize(start + bytes.len().div_ceil(3) * 4, 0);
    STANDARD.encode_slice(bytes, &mut out[start..]).expect("four characters were set aside for each three bytes");
}

/// Copies valid JSON without the white space between its tokens.
fn write_compact(json: &[u8], out: &mut Vec<u8>) {
    let (mut in_string, mut escaped) = (false, false);
    for &byte in json {
        match byte {
            _ if escaped => escaped = false,
            b'\\' => escaped = true,
            b'"' => in_string = !in_string,
            b' ' | b'\t' | b'\n' | b'\r' if !in_string => continue,
            _ => {}
        }
        out.push(byte);
    }
}
