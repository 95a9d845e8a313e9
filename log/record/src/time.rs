//! RFC 3339 times. The parser is ours because it runs for each ingested event, and because general parsers accept
//! much more of ISO 8601 than CloudEvents allows.

use std::fmt::Write;

use jiff::Timestamp;
use jiff::civil::Date;

/// Milliseconds since 1970, rounded down. An earlier time gives 0, and a leap second counts as the second before it.
pub fn parse_rfc3339_ms(text: &str) -> Option<u64> {
    let time = Time::parse(text.as_bytes())?;
    let date = Date::new(time.year as i16, time.month as i8, time.day as i8).ok()?;
    let seconds = date.duration_since(Date::constant(1970, 1, 1)).as_secs() + time.seconds_from_utc_midnight;
    let digit = |place: usize| time.fraction.get(place).map_or(0, |digit| i64::from(digit - b'0'));
    Some(u64::try_from(seconds * 1000 + digit(0) * 100 + digit(1) * 10 + digit(2)).unwrap_or(0))
}

/// As [`parse_rfc3339_ms`], but rounded up.
pub(crate) fn parse_rfc3339_ms_up(text: &str) -> Option<u64> {
    let has_more = Time::parse(text.as_bytes())?.fraction.iter().skip(3).any(|&digit| digit != b'0');
    Some(parse_rfc3339_ms(text)? + u64::from(has_more))
}

/// The time in UTC with three decimals, such as `2026-01-31T12:00:00.250Z`. Times past the year 9999 are clamped.
pub fn format_rfc3339(ms: u64) -> String {
    let mut text = String::new();
    write_rfc3339(ms, &mut text);
    text
}

/// Appends what [`format_rfc3339`] gives.
pub fn write_rfc3339(ms: u64, out: &mut String) {
    let time = i64::try_from(ms).ok().and_then(|ms| Timestamp::from_millisecond(ms).ok());
    write!(out, "{:.3}", time.unwrap_or(Timestamp::MAX)).expect("a string takes all");
}

#[inline]
pub(crate) fn is_rfc3339(text: &[u8]) -> bool {
    Time::parse(text).is_some()
}

struct Time<'a> {
    year: u32,
    month: u32,
    day: u32,
    seconds_from_utc_midnight: i64,
    fraction: &'a [u8],
}

impl Time<'_> {
    #[inline(always)]
    fn parse(text: &[u8]) -> Option<Time<'_>> {
        let (b, rest) = text.split_first_chunk::<19>()?;
        if !matches!([b[4], b[7], b[10], b[13], b[16]], [b'-', b'-', b'T' | b't', b':', b':']) {
            return None;
        }
        let pair = |at: usize, most| two_digits(b[at], b[at + 1], most);
        let (year, month, day) = (pair(0, 99)? * 100 + pair(2, 99)?, pair(5, 12)?, pair(8, 31)?);
        if month == 0 || day == 0 || (day > 28 && day > days_in_month(year, month)) {
            return None;
        }
        let seconds = pair(11, 23)? * 3600 + pair(14, 59)? * 60 + pair(17, 60)?.min(59);
        let (rest, offset_minutes) = match *rest {
            [ref rest @ .., b'Z' | b'z'] => (rest, 0),
            [ref rest @ .., sign @ (b'+' | b'-'), h0, h1, b':', m0, m1] => {
                let minutes = i64::from(two_digits(h0, h1, 23)? * 60 + two_digits(m0, m1, 59)?);
                (rest, if sign == b'-' { -minutes } else { minutes })
            }
            _ => return None,
        };
        let fraction = match rest {
            [] => rest,
            [b'.', digits @ ..] if !digits.is_empty() && digits.iter().all(u8::is_ascii_digit) => digits,
            _ => return None,
        };
        Some(Time { year, month, day, seconds_from_utc_midnight: i64::from(seconds) - offset_minutes * 60, fraction })
    }
}

#[inline(always)]
fn two_digits(tens: u8, ones: u8, most: u32) -> Option<u32> {
    let (tens, ones) = (u32::from(tens.wrapping_sub(b'0')), u32::from(ones.wrapping_sub(b'0')));
    (ones <= 9 && tens * 10 + ones <= most).then_some(tens * 10 + ones)
}

fn days_in_month(year: u32, month: u32) -> u32 {
    match month {
        2 if year.is_multiple_of(4) && (!year.is_multiple_of(100) || year.is_multiple_of(400)) => 29,
        2 => 28,
        4 | 6 | 9 | 11 => 30,
        _ => 31,
    }
}
