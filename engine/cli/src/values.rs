//! The values of flags: names, and durations and sizes with their units.

use serde_json::{Map, Value};

type Units = [(&'static str, u64)];

const DURATION_UNITS: &Units = &[("d", 86_400_000), ("h", 3_600_000), ("m", 60_000), ("s", 1000), ("ms", 1)];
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

pub fn duration_ms(text: &str) -> Result<u64, &'static str> {
    quantity(text, DURATION_UNITS).ok_or("give a whole number and a unit, such as 500ms, 30s, 5m, 12h or 7d")
}

/// Milliseconds, or `null` for `none`.
pub fn duration_ms_or_none(text: &str) -> Result<Value, &'static str> {
    if text == "none" { Ok(Value::Null) } else { duration_ms(text).map(Value::from) }
}

/// Bytes, or `null` for `none`.
pub fn bytes_or_none(text: &str) -> Result<Value, &'static str> {
    if text == "none" {
        return Ok(Value::Null);
    }
    let bytes = text.parse().ok().or_else(|| quantity(text, SIZE_UNITS));
    bytes.map(Value::from).ok_or("give a whole number of bytes, one with a unit such as 500MB or 10GiB, or none")
}

pub fn json(text: &str) -> Result<Value, String> {
    serde_json::from_str(text).map_err(|error| format!("not JSON: {error}"))
}

fn quantity(text: &str, units: &Units) -> Option<u64> {
    if text == "0" {
        return Some(0);
    }
    let (number, unit) = text.split_at(text.find(|c: char| !c.is_ascii_digit())?);
    let (_, factor) = units.iter().find(|(name, _)| name.eq_ignore_ascii_case(unit.trim()))?;
    number.parse::<u64>().ok()?.checked_mul(*factor)
}

/// In the largest unit that is exact, so that it can be given back to a flag.
pub fn show_duration(ms: &Value) -> String {
    show(ms, DURATION_UNITS)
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
    fn a_duration_without_a_unit_or_out_of_range_is_refused() {
        for text in ["", "30", "s", "-1s", "1.5s", "1y", "999999999999999d"] {
            assert!(duration_ms(text).is_err(), "{text}");
        }
    }

    #[test]
    fn a_name_cannot_leave_its_path_segment() {
        for text in ["", "..", "a/b", "a?b", "a#b", "a%2Fb", "a b", &"a".repeat(201)] {
            assert!(name(text).is_err(), "{text}");
        }
        assert!(name("Orders.eu_1-a").is_ok());
    }
}
