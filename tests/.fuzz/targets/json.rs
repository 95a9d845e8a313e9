//! The JSON event and batch formats.

#![no_main]

use weirline_fuzz::{LIMITS, check_event};
use weirline_record::json;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    for event in json::parse_batch(input, &LIMITS).into_iter().flatten().chain(json::parse_event(input, &LIMITS)) {
        check_event(event.view());
        let mut text = Vec::new();
        json::write_event_verbatim(event.view(), &mut text);
        assert_eq!(json::parse_event(&text, &LIMITS), Ok(event));
    }
});
