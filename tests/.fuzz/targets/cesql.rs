//! CloudEvents SQL: whatever compiles is evaluated, without a panic and within the time limit.

#![no_main]

use weirline_filter::FilterLimits;
use weirline_filter::sql::Expression;

libfuzzer_sys::fuzz_target!(|text: &str| {
    if let Ok(expression) = Expression::compile(text, &FilterLimits::default()) {
        let _ = expression.evaluate(weirline_fuzz::sample_event().view());
    }
});
