//! Subscription filters: whatever compiles is matched, without a panic and within the time limit.

#![no_main]

use weirline_filter::{Filter, FilterLimits};

libfuzzer_sys::fuzz_target!(|text: &str| {
    if let Ok(filter) = Filter::compile(text, &FilterLimits::default()) {
        let matches = filter.matches(weirline_fuzz::sample_event().view());
        assert!(matches || !filter.is_empty());
        assert!(filter.check_can_match().is_ok() || !matches);
    }
});
