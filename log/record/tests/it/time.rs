//! RFC 3339 times.

use proptest::prelude::*;
use weirline_record::time::{format_rfc3339, parse_rfc3339_ms};

use crate::support::seeded;

#[test]
fn valid_times_give_their_milliseconds() {
    for (text, ms) in [
        ("1970-01-01T00:00:00Z", 0),
        ("1970-01-01t00:00:01.0019z", 1001),
        ("1969-12-31T23:30:00-01:00", 1_800_000),
        ("0000-01-01T00:00:00Z", 0),
        ("2000-02-29T00:00:00+00:00", 951_782_400_000),
        ("2016-12-31T23:59:60Z", 1_483_228_799_000),
        ("9999-12-31T23:59:59.999999999999Z", 253_402_300_799_999),
    ] {
        assert_eq!(parse_rfc3339_ms(text), Some(ms), "{text}");
    }
}

#[test]
fn what_rfc_3339_does_not_allow_is_refused() {
    let dates = ["2026-02-29", "1900-02-29", "2026-04-31", "2026-13-01", "2026-00-01", "2026-01-00", "2026-1-011"];
    let times = ["24:00:00Z", "12:60:00Z", "12:00:61Z", "12:00:00", "12:00Z", "12:00:00.Z", "12:00:00,5Z", "12:0a:00Z"];
    let offsets = ["+0100", "+01", "+24:00", "+01:60", "Z ", "Z[UTC]"];
    let texts = (dates.iter().map(|date| format!("{date}T12:00:00Z")))
        .chain(times.iter().map(|time| format!("2026-01-31T{time}")))
        .chain(offsets.iter().map(|offset| format!("2026-01-31T12:00:00{offset}")));
    for text in texts {
        assert_eq!(parse_rfc3339_ms(&text), None, "{text}");
        assert!(crate::support::minimal().attribute("time", &text).build(&Default::default()).is_err(), "{text}");
    }
}

#[test]
fn formatting_has_three_decimals_and_never_fails() {
    assert_eq!(format_rfc3339(1000), "1970-01-01T00:00:01.000Z");
    assert!(format_rfc3339(u64::MAX).starts_with("9999-"));
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn a_time_in_any_offset_agrees_with_jiff(ms in 0..200_000_000_000_000u64, minutes in -1439..1440) {
        let offset = jiff::tz::Offset::from_seconds(minutes * 60).unwrap();
        let text = jiff::Timestamp::from_millisecond(ms as i64).unwrap().display_with_offset(offset).to_string();
        prop_assert_eq!(parse_rfc3339_ms(&text), Some(ms));
        prop_assert_eq!(parse_rfc3339_ms(&format_rfc3339(ms)), Some(ms));
    }
}
