//! Subscription filters: whatever compiles is matched, without a panic and within the time limit.

#![no_main]

use weirline_filter::{Filter, FilterLimits};

libfuzzer_sys::fuzz_target!(|text: &str| {
    if let Ok(filter) = Filter::compile(text, &FilterLimits::default()) {
        assert!(filter.matches(weirline_fuzz::sample_event().view()) || !filter.is_empty());
    }
});
