//! The values of flags: names, times, and durations and sizes with their units.

use std::time::SystemTime;

use serde_json::{Map, Value};
use weirline_node::units;
pub use weirline_node::units::duration_ms;
use weirline_record::time::{format_rfc3339, parse_rfc3339_ms};

type Units = [(&'static str, u64)];

const DURATION_UNITS: &Units =
    &[("y", 31_557_600_000), ("d", 86_400_000), ("h", 3_600_000), ("m", 60_000), ("s", 1000), ("ms", 1)];
const SIZE_UNITS: &Units = &[
    ("TiB", 1 << 40),
    ("TB", 1_000_000_000_000),
    ("GiB", 1 << 30),
    ("GB", 1_000_000_000),
    ("MiB", 1 << 20),
    ("MB", 1_000_000),
    ("KiB", 1 << 10),
    ("kB", 1000),
    ("B", 1),
];

/// A name becomes part of a URL's path, so anything else could address another resource.
pub fn name(text: &str) -> Result<String, &'static str> {
    let valid = text.len() <= 200
        && text.starts_with(|c: char| c.is_ascii_alphanumeric())
        && text.chars().all(|c| c.is_ascii_alphanumeric() || matches!(c, '.' | '_' | '-'));
    let rule = "a name has 1 to 200 letters, digits, '.', '_' and '-', and starts with a letter or a digit";
    valid.then(|| text.to_owned()).ok_or(rule)
}

/// A topic's name, or a pattern, which stands for a subscription over many topics.
pub fn name_or_pattern(text: &str) -> Result<String, &'static str> {
    name(&text.replace('*', "a")).map(|_| text.to_owned())
}

pub fn now_ms() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |since| since.as_millis() as u64)
}

/// `earliest`, `latest` or an RFC 3339 time. A duration stands for the time that long ago, by this machine's clock.
pub fn position(text: &str) -> Result<String, &'static str> {
    if matches!(text, "earliest" | "latest") || parse_rfc3339_ms(text).is_some() {
        return Ok(text.to_owned());
    }
    // Whoever writes 0 means an offset, and would skip every event.
    let ago = duration_ms(text.strip_suffix(" ago").unwrap_or(text)).ok().filter(|_| text != "0");
    let advice =
        "give earliest, latest, a time such as 2030-01-31T12:00:00Z, or a duration such as 1h for that long ago";
    ago.map(|ms| format_rfc3339(now_ms().saturating_sub(ms))).ok_or(advice)
}

/// Milliseconds, or `null` for `none`.
pub fn duration_ms_or_none(text: &str) -> Result<Value, &'static str> {
    if text == "none" { Ok(Value::Null) } else { duration_ms(text).map(Value::from) }
}

/// Bytes, or `null` for `none`.
pub fn bytes_or_none(text: &str) -> Result<Value, &'static str> {
    if text == "none" { Ok(Value::Null) } else { units::bytes(text).map(Value::from) }
}

pub fn json(text: &str) -> Result<Value, String> {
    serde_json::from_str(text).map_err(|error| format!("not JSON: {error}"))
}

/// In the largest unit that is exact, so that it can be given back to a flag.
pub fn show_duration(ms: &Value) -> String {
    show(ms, DURATION_UNITS)
}

/// To the second, or more roughly as it grows.
pub fn show_age(ms: &Value) -> String {
    let Some(ms) = ms.as_u64() else { return "-".to_owned() };
    let pair = DURATION_UNITS[..5].windows(2).find(|pair| ms >= pair[0].1);
    let Some(&[(unit, factor), (smaller, part)]) = pair else { return format!("{}s", ms / 1000) };
    format!("{}{unit}{}{smaller}", ms / factor, ms % factor / part)
}

pub fn show_bytes(bytes: &Value) -> String {
    show(bytes, SIZE_UNITS)
}

fn show(value: &Value, units: &Units) -> String {
    let Some(number) = value.as_u64() else { return "none".to_owned() };
    let unit = units.iter().find(|(_, factor)| number > 0 && number.is_multiple_of(*factor));
    unit.map_or("0".to_owned(), |(name, factor)| format!("{}{name}", number / factor))
}

/// A JSON object of the fields that were given. The server keeps or defaults the others.
pub fn given<'a>(fields: impl IntoIterator<Item = (&'a str, Option<Value>)>) -> Value {
    fields.into_iter().filter_map(|(name, value)| Some((name.to_owned(), value?))).collect::<Map<_, _>>().into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quantities_are_read_and_shown_in_the_same_units() {
        for (text, ms) in [("0", 0), ("1500ms", 1500), ("90s", 90_000), ("5m", 300_000), ("7d", 604_800_000)] {
            assert_eq!((duration_ms(text), show_duration(&ms.into())), (Ok(ms), text.to_owned()));
        }
        for (text, bytes) in [("10GiB", Value::from(10u64 << 30)), ("5MB", 5_000_000.into()), ("none", Value::Null)] {
            assert_eq!((show_bytes(&bytes), bytes_or_none(text)), (text.to_owned(), Ok(bytes)));
        }
    }

    #[test]
    fn a_duration_as_a_position_is_that_long_ago() {
        for text in ["1h30m", "90m ago"] {
            let (before, time, after) = (now_ms(), parse_rfc3339_ms(&position(text).unwrap()).unwrap(), now_ms());
            assert!((before..=after).contains(&(time + 5_400_000)));
        }
        assert!(["0", "17", "yesterday", "2030-01-31"].iter().all(|text| position(text).is_err()));
    }

    #[test]
    fn an_age_has_two_units_at_most() {
        assert_eq!([999, 59_999, 61_000, 93_784_000].map(|ms| show_age(&ms.into())), ["0s", "59s", "1m1s", "1d2h"]);
    }

    #[test]
    fn a_name_cannot_leave_its_path_segment() {
        for text in ["", "..", "a/b", "a?b", "a#b", "a%2Fb", "a b", &"a".repeat(201)] {
            assert!(name(text).is_err(), "{text}");
        }
        assert!(name("Orders.eu_1-a").is_ok());
    }
}
