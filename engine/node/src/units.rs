//! Durations and sizes as people type them, for flags and files alike.

use bytesize::ByteSize;

const DURATION: &str = "give a duration with its unit, such as 500ms, 30s, 1h30m, 7d or 1y";
const SIZE: &str = "give a whole number of bytes, or a size such as 500MB or 1.5GiB";

/// A year is 365.25 days.
pub fn duration_ms(text: &str) -> Result<u64, &'static str> {
    // A wrong guess at a retention would lose events.
    if text.split(|c: char| !c.is_alphabetic()).any(|unit| unit == "M") {
        return Err("M could be minutes or months; write m or months");
    }
    let duration = humantime::parse_duration(&text.to_lowercase()).or(Err(DURATION))?;
    if !duration.subsec_nanos().is_multiple_of(1_000_000) {
        return Err("a duration must be a whole number of milliseconds");
    }
    duration.as_millis().try_into().or(Err(DURATION))
}

pub fn bytes(text: &str) -> Result<u64, &'static str> {
    let has_lost_its_unit = text.contains('.') && !text.contains(char::is_alphabetic);
    // The parser saturates.
    text.parse().ok().map(|ByteSize(bytes)| bytes).filter(|&bytes| bytes < u64::MAX && !has_lost_its_unit).ok_or(SIZE)
}

/// The number that `text` stands for in a setting whose name gives its unit. `None` for any other setting.
pub fn of_setting(name: &str, text: &str) -> Option<Result<u64, &'static str>> {
    if name.ends_with("_ms") {
        Some(text.parse().or_else(|_| duration_ms(text)))
    } else {
        name.split('_').any(|word| word == "bytes").then(|| bytes(text))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn durations_and_sizes_are_read_as_people_type_them() {
        let durations = ["0", "1500ms", "1.5s", "1h30m", "1h 30min", "7D", "2 weeks", "1y"].map(duration_ms);
        assert_eq!(
            durations,
            [0, 1500, 1500, 5_400_000, 5_400_000, 604_800_000, 1_209_600_000, 31_557_600_000].map(Ok)
        );
        let sizes = ["4096", "128MiB", "128 mib", "1.5GiB", "500MB"].map(bytes);
        assert_eq!(sizes, [4096, 128 << 20, 128 << 20, 3 << 29, 500_000_000].map(Ok));
    }

    #[test]
    fn a_quantity_that_is_unclear_or_out_of_range_is_refused() {
        for text in ["", "30", "s", "-1s", "1,5s", "6M", "1M 2d", "500us", "999999999999999d"] {
            assert!(duration_ms(text).is_err(), "{text}");
        }
        for text in ["", "MiB", "-1", "1.5", "1,5GB", "5 floppies", "99999999EiB"] {
            assert!(bytes(text).is_err(), "{text}");
        }
    }
}
